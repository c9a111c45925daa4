import { sum } from '../../quantities';
import { BATCH_ELEMENTS } from '../../redis/batches';
import { type Bytes, NO_BYTES } from '../../redis/bytes';
import { fanOut, fanOutOver } from '../../redis/fan-out';
import { type Element, elementsOf, type Placement } from '../placement';
import { compareScored, flatPairs, type Scored, scored, scoreValue } from './scores';
import { ORDERED_PAGE } from './scripts';

/** Part of a sorted set, and the direction to read it in. A window by rank is the whole set. */
export interface Window {
  readonly by: 'rank' | 'score' | 'lex';
  readonly min: Bytes;
  readonly max: Bytes;
  readonly isReversed: boolean;
}

export function wholeSet(isReversed: boolean): Window {
  return { by: 'rank', min: NO_BYTES, max: NO_BYTES, isReversed };
}

/** How many of a part's elements in the window come up to some element, and how many after it. */
interface Counts {
  readonly passed: number;
  readonly remaining: number;
}

/** How far one part has been read, in a merge of all parts. */
interface PartReader {
  readonly part: number;
  lastRead: Scored | undefined;
  /** What has been read and not yet given out. It is in reverse, so that the next one is popped. */
  buffer: Scored[];
  hasMore: boolean;
}

/** A place in the window: so many elements on from `after`, or from the start if that is undefined. */
interface Place {
  readonly after: Element | undefined;
  readonly skip: number;
}

/** Below this many elements a shard, reading them is cheaper than searching. */
const SEEK_UNTIL = 32;
/** The most elements that a merge keeps in all its buffers. */
const MAX_BUFFERED = 100_000;
/** A shard is asked for this many standard deviations over its share, so that a second request is rare. */
const DEVIATIONS = 3.5;

/** The elements of a window in order, over all parts. It holds one page of each at a time. */
export class Ordered {
  /** At rest no element is in two parts, so parts can be counted instead of walked. */
  private readonly isCountable: boolean;

  constructor(
    private readonly placement: Placement,
    private readonly window: Window,
  ) {
    this.isCountable = placement.shards !== undefined;
  }

  async count(): Promise<number> {
    const { by, min, max } = this.window;
    const { placement } = this;
    if (by === 'rank') return placement.length();
    if (this.isCountable) {
      const command = by === 'lex' ? 'ZLEXCOUNT' : 'ZCOUNT';
      const countIn = (part: number): Promise<number> =>
        placement.query(part, command, [min, max]).then(Number);
      return sum(await fanOut(placement.parts, countIn));
    }
    let count = 0;
    for await (const page of this.pages(Infinity)) count += page.length;
    return count;
  }

  /** How many come before `element`. During a move it has to read them all. */
  async rankOf(element: Element): Promise<number> {
    if (this.isCountable) {
      const opposite = new Ordered(this.placement, { ...this.window, isReversed: !this.window.isReversed });
      const counts = await opposite.counts(element);
      return sum(counts.map(({ remaining }) => remaining));
    }
    let rank = 0;
    for await (const page of this.pages(Infinity)) {
      rank += page.filter((other) => this.compare(other, element) < 0 && other[0] !== element[0]).length;
      if (this.compare(page.at(-1)!, element) >= 0) break;
    }
    return rank;
  }

  /** Up to `count` elements, from `offset` on. */
  async *slice(offset: number, count: number): AsyncGenerator<Element[]> {
    if (count === 0) {
      // A key that is only taken to be plain may be of another type, and must be refused.
      if (this.placement.isPlain) await this.placement.length();
      return;
    }
    const place = await this.seek(offset);
    if (!place) return;
    let { skip } = place;
    for await (const page of this.pages(skip + count, place.after)) {
      if (page.length > skip) yield page.slice(skip);
      skip = Math.max(0, skip - page.length);
    }
  }

  /** Merges the parts, from `after` on. No part is asked for more than `wanted` in all. */
  async *pages(wanted: number, after?: Element): AsyncGenerator<Element[]> {
    const readers = Array.from({ length: this.placement.parts }, (_, part): PartReader => ({
      part,
      lastRead: after && scored(after),
      buffer: [],
      hasMore: true,
    }));
    let left = wanted;
    while (left > 0) {
      const size = this.bufferSizeFor(left);
      const { shrinkingParts } = this.placement;
      await (shrinkingParts ? this.topUpInTurn(readers, shrinkingParts, size) : this.topUp(readers, size));

      const frontier = this.frontierOf(readers);
      const page = this.takeUpTo(frontier, readers).slice(0, left);
      if (page.length > 0) yield page;
      if (!frontier) return;
      left -= page.length;
    }
  }

  /** Gives those of `readers` that are running low up to `size` elements. */
  private async topUp(readers: PartReader[], size: number): Promise<void> {
    const runningLow = readers.filter(({ hasMore, buffer }) => hasMore && buffer.length < size / 2);
    await fanOutOver(runningLow, (reader) => this.refill(reader, size - reader.buffer.length));
  }

  /**
   * As `topUp`, for a placement whose first parts hand elements to the later ones. The shrinking parts are read first.
   * The growing parts may still gain elements beyond that point, so what is read of them beyond it is dropped, and read
   * again later.
   */
  private async topUpInTurn(readers: PartReader[], shrinkingParts: number, size: number): Promise<void> {
    const shrinking = readers.slice(0, shrinkingParts);
    const growing = readers.slice(shrinkingParts);
    await this.topUp(shrinking, size);
    const limit = this.frontierOf(shrinking);
    if (!limit) return this.topUp(growing, size);

    const evenShare = Math.ceil((size * shrinking.length) / growing.length);
    await this.topUp(growing, Math.min(size, evenShare + SEEK_UNTIL));
    for (const reader of growing) {
      if (reader.hasMore && this.order(reader.lastRead!, limit) <= 0) continue;
      reader.buffer = reader.buffer.filter((element) => this.order(element, limit) <= 0);
      reader.lastRead = limit;
      reader.hasMore = true;
    }
  }

  /** How many elements to have at hand from each part, when `left` are still wanted. */
  private bufferSizeFor(left: number): number {
    const { parts } = this.placement;
    const evenShare = left / parts;
    const likelyShare = this.isCountable ? evenShare + DEVIATIONS * Math.sqrt(evenShare) + 1 : Infinity;
    return Math.ceil(Math.min(left, BATCH_ELEMENTS, likelyShare, MAX_BUFFERED / parts + 1));
  }

  /** The earliest point up to which a part has been read. Nothing unread comes before it. Undefined once all is read. */
  private frontierOf(readers: PartReader[]): Scored | undefined {
    let frontier: Scored | undefined;
    for (const { hasMore, lastRead } of readers) {
      if (hasMore && (!frontier || this.order(lastRead!, frontier) < 0)) frontier = lastRead;
    }
    return frontier;
  }

  /** Takes all that comes up to `frontier` out of the buffers, in order. During a move two parts may have one member. */
  private takeUpTo(frontier: Scored | undefined, readers: PartReader[]): Element[] {
    const ready: Scored[] = [];
    for (const { buffer } of readers) {
      while (buffer.length > 0 && (!frontier || this.order(buffer.at(-1)!, frontier) <= 0)) {
        ready.push(buffer.pop()!);
      }
    }
    ready.sort((a, b) => this.order(a, b));
    const elements = ready.map(({ element }) => element);
    return elements.filter(([member], at) => member !== elements[at - 1]?.[0]);
  }

  /** Below 0 if `a` comes first in the window's direction. */
  compare(a: Element, b: Element): number {
    return this.order(scored(a), scored(b));
  }

  private order(a: Scored, b: Scored): number {
    const order = compareScored(a, b);
    return this.window.isReversed ? -order : order;
  }

  /** Reads `count` elements of one part, from `skip` elements past `after`. */
  private async page(
    part: number,
    after: Element | undefined,
    skip: number,
    count: number,
  ): Promise<Counts & { items: Bytes[] }> {
    const { by, min, max, isReversed } = this.window;
    const args = [Number(isReversed), by as Bytes, min, max, skip, count, ...(after ?? [])];
    const [passed, remaining, items] = await this.placement.query<[number, number, Bytes[]]>(
      part,
      ORDERED_PAGE,
      args,
    );
    return { passed: Number(passed), remaining: Number(remaining), items };
  }

  /** For each part, how many of its elements come up to `after`, and how many after it. */
  private counts(after: Element | undefined): Promise<Counts[]> {
    return fanOut(this.placement.parts, (part) => this.page(part, after, 0, 0));
  }

  /** A first page needs no search, and so no script. */
  private firstPage(part: number, count: number): Promise<unknown> {
    const { by, min, max, isReversed } = this.window;
    if (by === 'rank') {
      return this.placement.query(part, isReversed ? 'ZREVRANGE' : 'ZRANGE', [0, count - 1, 'WITHSCORES']);
    }
    const command = isReversed ? 'ZREVRANGEBYSCORE' : 'ZRANGEBYSCORE';
    const ends = isReversed ? [max, min] : [min, max];
    return this.placement.query(part, command, [...ends, 'WITHSCORES', 'LIMIT', 0, count]);
  }

  private async nextItems(
    { part, lastRead }: PartReader,
    count: number,
  ): Promise<{ items: Bytes[]; remaining: number }> {
    if (lastRead || this.window.by === 'lex') return this.page(part, lastRead?.element, 0, count);
    return { items: flatPairs(await this.firstPage(part, count)), remaining: Infinity };
  }

  private async refill(reader: PartReader, count: number): Promise<void> {
    const { items, remaining } = await this.nextItems(reader, count);
    let found = elementsOf(items, 2).map(scored);
    reader.hasMore = found.length === count && remaining > count;
    reader.lastRead = found.at(-1) ?? reader.lastRead;
    if (this.placement.mayBeStale(reader.part)) {
      // A member whose score has changed is left out here. Another part has it, at its new place.
      const current = new Map(await this.placement.current(items));
      found = found.filter(
        ({ element: [member], value }) => current.has(member) && scoreValue(current.get(member)!) === value,
      );
    }
    reader.buffer = found.reverse().concat(reader.buffer);
  }

  /**
   * Finds a place shortly before `offset`, without reading all that comes before it. Undefined if the offset is past
   * the end.
   *
   * Members are dealt to the shards at random, so the element at the matching depth of one shard is a good guess.
   * Counting the elements up to the guess in all shards shows how good it is. That count runs from the start of the
   * window, so that removals at the far end cannot mislead it.
   */
  private async seek(offset: number): Promise<Place | undefined> {
    const isFar = ({ skip }: Place): boolean => this.isCountable && skip > SEEK_UNTIL * this.placement.parts;
    let place: Place = { after: undefined, skip: offset };
    if (!isFar(place)) return place;

    let counts = await this.counts(undefined);
    // The distance of the next guess is divided by this. It doubles after each guess that overshoots or gains nothing.
    let caution = 1;
    while (isFar(place)) {
      const remaining = counts.map((part) => part.remaining);
      if (place.skip >= sum(remaining)) return undefined;
      const guess = await this.guessElement(place.after, place.skip / caution, remaining);
      if (!guess) break;
      const countsAtGuess = await this.counts(guess);
      const skip = offset - sum(countsAtGuess.map(({ passed }) => passed));
      if (skip < 0 || skip >= place.skip) {
        caution *= 2;
      } else {
        place = { after: guess, skip };
        counts = countsAtGuess;
        caution = 1;
      }
    }
    return place;
  }

  /** An element that is likely to be a little under `distance` past `after`. It comes from the part with the most `remaining`. */
  private async guessElement(
    after: Element | undefined,
    distance: number,
    remaining: number[],
  ): Promise<Element | undefined> {
    const most = remaining.reduce((a, b) => Math.max(a, b));
    const expectedDepth = (most * distance) / sum(remaining);
    const depth = Math.floor(expectedDepth - 2 * Math.sqrt(expectedDepth));
    if (depth < 0) return undefined;
    const { items } = await this.page(remaining.indexOf(most), after, depth, 1);
    return elementsOf(items, 2)[0];
  }
}
