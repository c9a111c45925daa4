import { sum } from '../../format';
import { BATCH_ELEMENTS } from '../../redis/batches';
import type { Bytes } from '../../redis/bytes';
import { fanOutOver } from '../../redis/fan-out';
import { Move } from '../protocol/move';
import { groupBy, withAnswers } from '../protocol/routes';
import type { Collection } from './collection';
import type { Shards } from './placement';
import { resolve, Scan } from './scan';
import { lengthIn, shardLengths } from './whole';

/** One key to draw from. A draw is with replacement, and may come back short. */
interface Urn {
  readonly size: number;
  draw(count: number): Promise<Bytes[]>;
}

const MAX_ROUNDS = 12;

async function urnsAtRest(shards: Shards): Promise<Urn[]> {
  return (await shardLengths(shards)).map((size, shard) => ({
    size,
    draw: (count) => shards.send(shard, shards.type.random, [-count]),
  }));
}

/** Each present field is in exactly one urn: its source, or else its target's touched set. */
async function urnsWhileCopying(move: Move): Promise<Urn[]> {
  const present = async (fields: Bytes[]): Promise<Bytes[]> =>
    (await resolve(move, fields)).map(([field]) => field);
  const unknownToSource = async (fields: Bytes[]): Promise<Bytes[]> =>
    (
      await withAnswers(move, fields, (found) =>
        Promise.resolve(found.fields.filter((_, at) => found.answers[at] === '')),
      )
    ).flat();

  const sources = (await move.frozenShards()).map(({ length }, shard): Urn => ({
    size: length,
    draw: (count) => move.queryFrozen<Bytes[]>(shard, move.type.random, [-count]).then(present),
  }));
  const targets = (await move.tallies()).map(({ touched }, shard): Urn => ({
    size: touched,
    draw: (count) =>
      move
        .queryTarget<Bytes[]>(shard, 'TOUCHED', 'SRANDMEMBER', [-count])
        .then(unknownToSource)
        .then(present),
  }));
  return [...sources, ...targets];
}

function randomBelow(limit: number): number {
  return Math.floor(Math.random() * limit);
}

function shuffled<Item>(items: Item[]): Item[] {
  for (let i = items.length - 1; i > 0; i--) {
    const j = randomBelow(i + 1);
    [items[i], items[j]] = [items[j]!, items[i]!];
  }
  return items;
}

/** Picks urns in proportion to their sizes, so that every element is as likely as any other. */
async function drawFrom(urns: Urn[], count: number): Promise<Bytes[]> {
  const total = sum(urns.map((urn) => urn.size));
  const tickets = Float64Array.from({ length: count }, () => randomBelow(total)).sort();
  let urn = 0;
  let below = urns[0]!.size;
  const picks = Array.from(tickets, (ticket) => {
    while (ticket >= below) below += urns[++urn]!.size;
    return urn;
  });
  const drawn = await fanOutOver(
    groupBy(picks, (pick) => pick),
    async (same) => {
      const fields: Bytes[] = [];
      for (let left = same.length; left > 0; left -= BATCH_ELEMENTS) {
        fields.push(...(await urns[same[0]!]!.draw(Math.min(left, BATCH_ELEMENTS))));
      }
      return fields;
    },
  );
  return shuffled(drawn.flat());
}

async function allFields(collection: Collection): Promise<Bytes[]> {
  const fields = new Set<Bytes>();
  for await (const page of new Scan(collection).pages()) for (const [field] of page) fields.add(field);
  return [...fields];
}

/** As HRANDFIELD: `count` distinct fields, or -`count` fields that may repeat. */
export function randomFields(collection: Collection, count: number): Promise<Bytes[]> {
  const wanted = Math.abs(count);
  return collection.runWhole('read', async (placement) => {
    const isMoving = placement instanceof Move;
    if (!isMoving && placement.count === 1 && wanted <= BATCH_ELEMENTS)
      return placement.send(0, placement.type.random, [count]);

    const urns = await (isMoving ? urnsWhileCopying(placement) : urnsAtRest(placement));
    const inUrns = sum(urns.map((urn) => urn.size));
    const size = isMoving ? await lengthIn(placement) : inUrns;
    if (size === 0 || inUrns === 0 || wanted === 0) return [];

    // Drawing until there are enough is quick only while repeats and deleted fields are the minority.
    let fields: Bytes[] = [];
    for (let round = 0; round < MAX_ROUNDS && count <= size / 2; round++) {
      fields = fields.concat(await drawFrom(urns, wanted - fields.length + 2 ** round - 1));
      if (count > 0) fields = [...new Set(fields)];
      if (fields.length >= wanted) return fields.slice(0, wanted);
    }
    const all = await allFields(collection);
    if (count > 0 || all.length === 0) return shuffled(all).slice(0, wanted);
    return Array.from({ length: wanted }, () => all[randomBelow(all.length)]!);
  });
}
