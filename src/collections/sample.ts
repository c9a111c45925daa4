import { sum } from '../quantities';
import { BATCH_ELEMENTS } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import { fanOutOver } from '../redis/fan-out';
import type { Collection } from './collection';
import { fieldOf, type Urn } from './placement';
import { countPerBin, randomBelow, shuffled } from './random';
import { Scan } from './scan';

const MAX_ROUNDS = 12;

/** Hears of fields as they are read. It may throw to stop a read that has grown too large. */
type OnFields = (fields: Bytes[]) => void;

/** Draws from each urn in proportion to its size, so that every element is as likely as any other. */
async function drawFrom(urns: Urn[], count: number, onFields?: OnFields): Promise<Bytes[]> {
  const sizes = urns.map((urn) => urn.size);
  const total = sum(sizes);
  const tickets = Float64Array.from({ length: count }, () => randomBelow(total));
  const shares = countPerBin(sizes, tickets);
  const chosenUrns = [...urns.keys()].filter((at) => shares[at]! > 0);
  const drawn = await fanOutOver(chosenUrns, async (at) => {
    const fields: Bytes[] = [];
    for (let left = shares[at]!; left > 0; left -= BATCH_ELEMENTS) {
      const batch = await urns[at]!.draw(Math.min(left, BATCH_ELEMENTS));
      onFields?.(batch);
      fields.push(...batch);
    }
    return fields;
  });
  return shuffled(drawn.flat());
}

async function allFields(collection: Collection, onFields?: OnFields): Promise<Bytes[]> {
  const fields = new Set<Bytes>();
  for await (const page of new Scan(collection).pages()) {
    onFields?.(page.map(fieldOf));
    for (const [field] of page) fields.add(field);
  }
  return [...fields];
}

/** As HRANDFIELD: `count` distinct fields, or -`count` fields that may repeat. */
export function randomFields(collection: Collection, count: number, onFields?: OnFields): Promise<Bytes[]> {
  const wanted = Math.abs(count);
  return collection.runWhole('read', async (placement) => {
    if (placement.isPlain && wanted <= BATCH_ELEMENTS) {
      return placement.query(0, placement.type.random, [count]);
    }

    const urns = await placement.urns();
    const inUrns = sum(urns.map((urn) => urn.size));
    // During a move the urns also hold fields that have been deleted.
    const size = placement.shards ? inUrns : await placement.length();
    if (size === 0 || inUrns === 0 || wanted === 0) return [];

    // Drawing until there are enough is quick only while repeats and deleted fields are the minority.
    let fields: Bytes[] = [];
    for (let round = 0; round < MAX_ROUNDS && count <= size / 2; round++) {
      const spare = 2 ** round - 1;
      fields = fields.concat(await drawFrom(urns, wanted - fields.length + spare, onFields));
      if (count > 0) fields = [...new Set(fields)];
      if (fields.length >= wanted) return fields.slice(0, wanted);
    }
    const all = await allFields(collection, onFields);
    if (count > 0 || all.length === 0) return shuffled(all).slice(0, wanted);
    return Array.from({ length: wanted }, () => all[randomBelow(all.length)]!);
  });
}
