import { setImmediate as yieldToIo } from 'node:timers/promises';
import type { Bytes } from '../redis/bytes';
import type { Element } from './placement';

// Work on a whole key's elements can take seconds. Done in slices, it lets the process serve others in between.

/** A slice takes a few milliseconds. */
const SLICE = 10_000;

type Compare<Item> = (a: Item, b: Item) => number;

export async function forEachInSlices<Item>(
  items: Iterable<Item>,
  visit: (item: Item, at: number) => unknown,
): Promise<void> {
  let at = 0;
  for (const item of items) {
    visit(item, at);
    at++;
    if (at % SLICE === 0) await yieldToIo();
  }
}

export async function mapInSlices<Item, Result>(
  items: Iterable<Item>,
  change: (item: Item) => Result,
): Promise<Result[]> {
  const results: Result[] = [];
  await forEachInSlices(items, (item) => results.push(change(item)));
  return results;
}

/** As `flatElements`. */
export async function flatInSlices(elements: Iterable<Element>, withValues: boolean): Promise<Bytes[]> {
  const items: Bytes[] = [];
  await forEachInSlices(elements, ([field, value]) =>
    withValues ? items.push(field, value) : items.push(field),
  );
  return items;
}

/** Merges two sorted lists. Of equal items, those of `earlier` come first. */
async function merge<Item>(earlier: Item[], later: Item[], compare: Compare<Item>): Promise<Item[]> {
  const merged = new Array<Item>(earlier.length + later.length);
  let inEarlier = 0;
  for (let at = 0; at < merged.length; at++) {
    const inLater = at - inEarlier;
    const takesEarlier =
      inLater === later.length ||
      (inEarlier < earlier.length && compare(earlier[inEarlier]!, later[inLater]!) <= 0);
    merged[at] = takesEarlier ? earlier[inEarlier]! : later[inLater]!;
    if (takesEarlier) inEarlier++;
    if (at % SLICE === 0) await yieldToIo();
  }
  return merged;
}

/** As `toSorted`: equal items keep their order. */
export async function sortInSlices<Item>(items: readonly Item[], compare: Compare<Item>): Promise<Item[]> {
  const sortPart = async (start: number, end: number): Promise<Item[]> => {
    if (end - start <= SLICE) return items.slice(start, end).sort(compare);
    const middle = Math.floor((start + end) / 2);
    const earlier = await sortPart(start, middle);
    await yieldToIo();
    return merge(earlier, await sortPart(middle, end), compare);
  };
  return sortPart(0, items.length);
}

/** For numbers, and for texts in the order of their bytes. */
export function ascending<Value>(a: Value, b: Value): number {
  return Number(a > b) - Number(a < b);
}
