import type { Bytes } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import type { Collection } from '../collection';
import { valuesOf } from '../fields';
import { type Element, flatElements, type Placement } from '../placement';
import { bytesOf, type ReadLimit, SMALL_KEY } from '../read-all';
import { Ordered, wholeSet, type Window } from './ordered';
import { flatPairs } from './scores';

export interface Range {
  readonly window: Window;
  /** Ranks as in ZRANGE, where negative ones count from the end; or an offset and a count within the window. */
  readonly extent: { start: number; stop: number } | { offset: number; count: number };
}

/** The most elements that a range can have, whatever the set holds. */
export function boundOf({ extent }: Range): number {
  if ('offset' in extent) return extent.count;
  const { start, stop } = extent;
  if (start < 0 === stop < 0) return stop - start + 1;
  return start < 0 ? Math.min(-start, stop + 1) : Infinity;
}

/** The range's pages in order. During a change of layout, or of a member's score, a member may come twice. */
export async function* pagesOf(placement: Placement, { window, extent }: Range): AsyncGenerator<Element[]> {
  if ('offset' in extent) {
    return void (yield* new Ordered(placement, window).slice(extent.offset, extent.count));
  }
  const { start, stop } = extent;
  const size = start < 0 || stop < -1 ? await placement.length() : Infinity;
  const offset = start < 0 ? Math.max(0, size + start) : start;
  yield* new Ordered(placement, window).slice(
    offset,
    Math.max(0, (stop < 0 ? size + stop : stop) - offset + 1),
  );
}

/** An open-ended range of a plain key, by one native command with a bound added. Undefined if it hit that bound. */
async function readIfSmall(
  plain: Placement,
  { window, extent }: Range,
  withScores: boolean,
): Promise<Bytes[] | undefined> {
  const { by, min, max, isReversed } = window;
  const width = withScores ? 2 : 1;
  let args: Arg[];
  if ('offset' in extent) {
    if (extent.offset > SMALL_KEY) return undefined;
    args = [
      ...(isReversed ? [max, min] : [min, max]),
      by === 'lex' ? 'BYLEX' : 'BYSCORE',
      'LIMIT',
      extent.offset,
      SMALL_KEY + 1,
    ];
  } else args = [0, SMALL_KEY];
  if (isReversed) args.push('REV');
  if (withScores) args.push('WITHSCORES');
  const reply = await plain.query<Bytes[]>(0, 'ZRANGE', args);
  const items = withScores ? flatPairs(reply) : reply;
  const size = items.length / width;
  if (size > SMALL_KEY) return undefined;
  if ('offset' in extent) return items.slice(0, extent.count * width);
  const [start, stop] = [extent.start, extent.stop].map((rank) => (rank < 0 ? size + rank : rank));
  return items.slice(Math.max(0, start!) * width, Math.max(0, stop! + 1) * width);
}

/** Members, each followed by its score if that is asked for. */
export function readRange(
  collection: Collection,
  range: Range,
  withScores: boolean,
  limit: ReadLimit,
): Promise<Bytes[]> {
  return collection.runWhole('read', async (placement) => {
    const small = placement.isPlain && (await readIfSmall(placement, range, withScores));
    if (small) {
      limit(small.length / (withScores ? 2 : 1), bytesOf(small));
      return small;
    }
    // The last few of one direction are the first few of the other.
    const { window, extent } = range;
    const flipped: Range | false = 'start' in extent &&
      extent.start < 0 &&
      extent.stop < 0 && {
        window: wholeSet(!window.isReversed),
        extent: { start: -extent.stop - 1, stop: -extent.start - 1 },
      };
    const found = new Map<Bytes, Bytes>();
    let bytes = 0;
    for await (const page of pagesOf(placement, flipped || range)) {
      for (const [member, score] of page) {
        if (!found.has(member)) bytes += (found.set(member, score), member.length);
      }
      limit(found.size, bytes);
    }
    return flatElements(flipped ? [...found].reverse() : found, withScores);
  });
}

export function countInWindow(collection: Collection, window: Window): Promise<number> {
  return collection.runWhole('read', (placement) => new Ordered(placement, window).count());
}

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
