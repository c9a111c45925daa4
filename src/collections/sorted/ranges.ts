import { sum } from '../../quantities';
import type { Bytes } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import type { Collection } from '../collection';
import { valuesOf } from '../fields';
import { flatInSlices, forEachInSlices, mapInSlices, sortInSlices } from '../in-slices';
import { type Element, flatElements, type Placement } from '../placement';
import {
  bytesOf,
  FIRST_PAGE,
  makeRoom,
  onlyOnMemory,
  readInPages,
  type ReadLimit,
  SMALL_KEY,
} from '../read-all';
import { Ordered, wholeSet, type Window } from './ordered';
import { compareScored, flatPairs, type Scored, scored } from './scores';
import { spellAsServer } from './spelling';
import { windowTest } from './window-test';

export interface Range {
  readonly window: Window;
  /** Ranks as in ZRANGE, where negative ones count from the end; or an offset and a count within the window. */
  readonly extent: { start: number; stop: number } | { offset: number; count: number };
}

/** The most elements that a range can have, whatever the set holds. */
export function boundOf({ extent }: Range): number {
  if ('offset' in extent) return extent.count;
  const { start, stop } = extent;
  const isStartFromEnd = start < 0;
  const isStopFromEnd = stop < 0;
  if (isStartFromEnd === isStopFromEnd) return stop - start + 1;
  return isStartFromEnd ? Math.min(-start, stop + 1) : Infinity;
}

/** A rank as counted from the start, given one that may count from the end. */
function fromStart(rank: number, size: number): number {
  return rank < 0 ? size + rank : rank;
}

/** An extent as an offset and a count, in a window of `size` elements. */
function offsetAndCountOf(extent: Range['extent'], size: number): { offset: number; count: number } {
  if ('offset' in extent) return extent;
  const offset = Math.max(0, fromStart(extent.start, size));
  return { offset, count: Math.max(0, fromStart(extent.stop, size) - offset + 1) };
}

/** The range's pages in order. During a change of layout, or of a member's score, a member may come twice. */
export async function* pagesOf(placement: Placement, { window, extent }: Range): AsyncGenerator<Element[]> {
  const ordered = new Ordered(placement, window);
  if ('offset' in extent) {
    yield* ordered.slice(extent.offset, extent.count);
    return;
  }
  const { start, stop } = extent;
  // A range that runs to the end needs no count.
  const size = start < 0 || stop < -1 ? await placement.length() : Infinity;
  const { offset, count } = offsetAndCountOf(extent, size);
  yield* ordered.slice(offset, count);
}

/**
 * The arguments, after the key, of a ZRANGE that covers the range if the key is small. It asks for SMALL_KEY + 1
 * elements, so that a full reply shows that there may be more.
 */
function boundedRangeArgs({ window, extent }: Range, withScores: boolean): Arg[] {
  const { by, min, max, isReversed } = window;
  const args: Arg[] = [];
  if ('offset' in extent) {
    const ends = isReversed ? [max, min] : [min, max];
    args.push(...ends, by === 'lex' ? 'BYLEX' : 'BYSCORE', 'LIMIT', extent.offset, SMALL_KEY + 1);
  } else {
    args.push(0, SMALL_KEY);
  }
  if (isReversed) args.push('REV');
  if (withScores) args.push('WITHSCORES');
  return args;
}

/** Reads a range of a plain key by one native command with a bound added. Undefined if it hit that bound. */
async function readIfSmall(
  plain: Placement,
  range: Range,
  withScores: boolean,
): Promise<Bytes[] | undefined> {
  const { extent } = range;
  if ('offset' in extent && extent.offset > SMALL_KEY) return undefined;
  const reply = await plain.query<Bytes[]>(0, 'ZRANGE', boundedRangeArgs(range, withScores));
  const items = withScores ? flatPairs(reply) : reply;
  const width = withScores ? 2 : 1;
  const size = items.length / width;
  if (size > SMALL_KEY) return undefined;
  if ('offset' in extent) return items.slice(0, extent.count * width);
  const first = Math.max(0, fromStart(extent.start, size));
  const end = Math.max(0, fromStart(extent.stop, size) + 1);
  return items.slice(first * width, end * width);
}

/**
 * If both ranks count from the end, gives the same elements as a range in the other direction. That range counts from
 * the start, so it can be read without counting the set.
 */
function flippedIfAtEnd({ window, extent }: Range): Range | undefined {
  if ('offset' in extent || extent.start >= 0 || extent.stop >= 0) return undefined;
  return {
    window: wholeSet(!window.isReversed),
    extent: { start: -extent.stop - 1, stop: -extent.start - 1 },
  };
}

/** A range that has at least this share of a big set is read by a scan. */
const SHARE_WORTH_A_SCAN = 1 / 4;

/** How many elements a range has, if that makes it worth a scan. */
async function sizeIfWorthAScan(placement: Placement, range: Range): Promise<number | undefined> {
  if (boundOf(range) <= SMALL_KEY) return undefined;
  const { window, extent } = range;
  const [size, inWindow] = await Promise.all([
    placement.length(),
    window.by === 'rank' ? undefined : new Ordered(placement, window).count(),
  ]);
  const { offset, count } = offsetAndCountOf(extent, size);
  const elements = Math.min(count, (inWindow ?? size) - offset);
  return elements > SMALL_KEY && elements >= size * SHARE_WORTH_A_SCAN ? elements : undefined;
}

/**
 * Reads a range by a scan and a sort. Pages in order of score would miss a member whose score falls from an unread page
 * into one that has been read, and a scan misses none.
 */
async function readByScan(
  placement: Placement,
  { window, extent }: Range,
  { memory }: ReadLimit,
): Promise<Element[]> {
  const limit = onlyOnMemory(memory);
  const all = await readInPages(placement, { limit, withValues: true, firstCount: FIRST_PAGE });
  const isInWindow = windowTest(window);
  const unsorted: Scored[] = [];
  await forEachInSlices(all, (element) => {
    const candidate = scored(element);
    if (isInWindow(candidate)) unsorted.push(candidate);
  });
  const inWindow = await sortInSlices(unsorted, compareScored);
  if (window.isReversed) inWindow.reverse();
  const { offset, count } = offsetAndCountOf(extent, inWindow.length);
  return mapInSlices(inWindow.slice(offset, offset + count), ({ element }) => element);
}

/** Reads a range a page at a time, in order. */
export async function readInOrder(placement: Placement, range: Range, limit: ReadLimit): Promise<Element[]> {
  const flipped = flippedIfAtEnd(range);
  const found = new Map<Bytes, Bytes>();
  let bytes = 0;
  for await (const page of pagesOf(placement, flipped ?? range)) {
    for (const [member, score] of page) {
      if (found.has(member)) continue;
      found.set(member, score);
      bytes += member.length;
    }
    await makeRoom(limit, found.size, bytes);
  }
  return flipped ? [...found].reverse() : [...found];
}

/** Members, each followed by its score if that is asked for. */
export function readRange(
  collection: Collection,
  range: Range,
  withScores: boolean,
  limit: ReadLimit,
): Promise<Bytes[]> {
  return collection.runWhole('read', async (placement) => {
    const size = await sizeIfWorthAScan(placement, range);
    if (size === undefined) return flatElements(await readInOrder(placement, range, limit), withScores);
    limit(size, 0);
    const elements = await readByScan(placement, range, limit);
    limit(elements.length, sum(await mapInSlices(elements, ([member]) => member.length)));
    // A scan may spell a score differently.
    if (withScores) await spellAsServer(collection, elements);
    return flatInSlices(elements, withScores);
  });
}

/** As `readRange`, by one command if the set is small. It rejects with a refusal if the set is not plain. */
export async function readRangeOfPlain(
  collection: Collection,
  range: Range,
  withScores: boolean,
  limit: ReadLimit,
): Promise<Bytes[]> {
  const small = await readIfSmall(collection.placementIn(null), range, withScores);
  if (!small) return readRange(collection, range, withScores, limit);
  limit(small.length / (withScores ? 2 : 1), bytesOf(small));
  return small;
}

/** As ZCOUNT or ZLEXCOUNT. */
export function countInWindow(collection: Collection, window: Window): Promise<number> {
  return collection.runWhole('read', (placement) => new Ordered(placement, window).count());
}

/** As ZRANK or ZREVRANK, with the score. */
export async function rankOf(
  collection: Collection,
  member: Bytes,
  isReversed: boolean,
): Promise<[rank: number, score: Bytes] | null> {
  const [score] = await valuesOf(collection, [member]);
  if (!score) return null;
  const rank = await collection.runWhole('read', (placement) =>
    new Ordered(placement, wholeSet(isReversed)).rankOf([member, score]),
  );
  return [rank, score];
}
