import { groupBy } from '../protocol/routes';
import { sum } from '../quantities';
import { BATCH_ELEMENTS } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import { fanOutOver } from '../redis/fan-out';
import type { Collection } from './collection';
import type { Urn } from './placement';
import { Scan } from './scan';

const MAX_ROUNDS = 12;

export function randomBelow(limit: number): number {
  return Math.floor(Math.random() * limit);
}

export function shuffled<Item>(items: Item[]): Item[] {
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
    if (placement.isPlain && wanted <= BATCH_ELEMENTS) {
      return placement.query(0, placement.type.random, [count]);
    }

    const urns = await placement.urns();
    const inUrns = sum(urns.map((urn) => urn.size));
    const size = placement.shards ? inUrns : await placement.length();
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
