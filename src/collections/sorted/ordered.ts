import { sum } from '../../quantities';
import { BATCH_ELEMENTS } from '../../redis/batches';
import { type Bytes, NO_BYTES } from '../../redis/bytes';
import { fanOut, fanOutOver } from '../../redis/fan-out';
import { type Element, elementsOf, type Placement } from '../placement';
import { compareScored, flatPairs, scoreValue } from './scores';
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

interface Scored {
  readonly element: Element;
  readonly value: number;
}

interface Cursor {
  readonly part: number;
  after: Scored | undefined;
  /** In reverse, so that the next one is popped. */
  buffer: Scored[];
  hasMore: boolean;
}

/** Below this many elements a shard, reading them is cheaper than searching. */
const SEEK_UNTIL = 32;
const MAX_HELD_ELEMENTS = 100_000;
/** A shard is asked for this many deviations over its share, so that a second request is rare. */
const DEVIATIONS = 3.5;

function scored(element: Element): Scored {
  return { element, value: scoreValue(element[1]) };
}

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
      return sum(
        await fanOut(placement.parts, (part) => placement.query(part, command, [min, max]).then(Number)),
      );
    }
    let count = 0;
    for await (const page of this.pages(Infinity)) count += page.length;
    return count;
  }

  /** How many come before `element`. During a move this costs that many. */
  async rankOf(element: Element): Promise<number> {
    if (this.isCountable) {
      const opposite = new Ordered(this.placement, { ...this.window, isReversed: !this.window.isReversed });
      return sum((await opposite.counts(element)).map(({ remaining }) => remaining));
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
    // A key that is only taken to be plain may be of another type, and must be refused.
    if (count === 0) return void (this.placement.isPlain && (await this.placement.length()));
    const [after, toSkip] = await this.seek(offset);
    let skip = toSkip;
    if (skip === Infinity) return;
    for await (const page of this.pages(skip + count, after)) {
      if (page.length > skip) yield page.slice(skip);
      skip = Math.max(0, skip - page.length);
    }
  }

  /** Merges the parts. No part is asked for more than `wanted` in all. */
  async *pages(wanted: number, after?: Element): AsyncGenerator<Element[]> {
    const { parts } = this.placement;
    const cursors = Array.from({ length: parts }, (_, part): Cursor => ({
      part,
      after: after && scored(after),
      buffer: [],
      hasMore: true,
    }));
    for (let left = wanted; left > 0;) {
      const share = this.isCountable ? left / parts + DEVIATIONS * Math.sqrt(left / parts) + 1 : Infinity;
      const size = Math.ceil(Math.min(left, BATCH_ELEMENTS, share, MAX_HELD_ELEMENTS / parts + 1));
      const low = cursors.filter(({ hasMore, buffer }) => hasMore && buffer.length < size / 2);
      await fanOutOver(low, (cursor) => this.refill(cursor, size - cursor.buffer.length));

      // Nothing unread can come before the earliest point up to which a part has been read.
      let horizon: Scored | undefined;
      for (const { hasMore, after } of cursors) {
        if (hasMore && (!horizon || this.order(after!, horizon) < 0)) horizon = after;
      }
      const ready: Scored[] = [];
      for (const { buffer } of cursors) {
        while (buffer.length > 0 && (!horizon || this.order(buffer.at(-1)!, horizon) <= 0)) {
          ready.push(buffer.pop()!);
        }
      }
      const page = ready
        .sort((a, b) => this.order(a, b))
        .filter(({ element }, at) => element[0] !== ready[at - 1]?.element[0])
        .slice(0, left)
        .map(({ element }) => element);
      if (page.length > 0) yield page;
      left = horizon ? left - page.length : 0;
    }
  }

  compare(a: Element, b: Element): number {
    return this.order(scored(a), scored(b));
  }

  private order(a: Scored, b: Scored): number {
    const order = compareScored(a.element[0], a.value, b.element[0], b.value);
    return this.window.isReversed ? -order : order;
  }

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

  private counts(after: Element | undefined): Promise<Counts[]> {
    return fanOut(this.placement.parts, (part) => this.page(part, after, 0, 0));
  }

  /** A first page needs no search, and so no script. */
  private firstPage(part: number, count: number): Promise<unknown> {
    const { by, min, max, isReversed } = this.window;
    if (by === 'rank') {
      return this.placement.query(part, isReversed ? 'ZREVRANGE' : 'ZRANGE', [0, count - 1, 'WITHSCORES']);
    }
    const [command, from, to] = isReversed
      ? (['ZREVRANGEBYSCORE', max, min] as const)
      : (['ZRANGEBYSCORE', min, max] as const);
    return this.placement.query(part, command, [from, to, 'WITHSCORES', 'LIMIT', 0, count]);
  }

  private async refill(cursor: Cursor, count: number): Promise<void> {
    const { part, after } = cursor;
    const { items, remaining = Infinity } =
      after || this.window.by === 'lex'
        ? await this.page(part, after?.element, 0, count)
        : { items: flatPairs(await this.firstPage(part, count)) };
    let found = elementsOf(items, 2).map(scored);
    cursor.hasMore = found.length === count && remaining > count;
    cursor.after = found.at(-1) ?? after;
    if (this.placement.mayBeStale(part)) {
      const current = new Map(await this.placement.current(items));
      found = found.filter(
        ({ element: [member], value }) => current.has(member) && scoreValue(current.get(member)!) === value,
      );
    }
    cursor.buffer = found.reverse().concat(cursor.buffer);
  }

  /**
   * An element shortly before `offset`, and how many more to skip: Infinity if the offset is past the end.
   * Shards are alike, so a few guesses find it. It counts from the start of the window, so that removals at
   * the far end cannot mislead it.
   */
  private async seek(offset: number): Promise<[after: Element | undefined, skip: number]> {
    let [after, skip, caution]: [Element | undefined, number, number] = [undefined, offset, 1];
    const isFar = (): boolean => this.isCountable && skip > SEEK_UNTIL * this.placement.parts;
    for (let counts = isFar() ? await this.counts(after) : []; isFar();) {
      const remaining = counts.map((part) => part.remaining);
      const [total, most] = [sum(remaining), remaining.reduce((a, b) => Math.max(a, b))];
      if (skip >= total) return [after, Infinity];
      const expected = (most * skip) / total / caution;
      const index = Math.floor(expected - 2 * Math.sqrt(expected));
      const [pivot]: Element[] =
        index < 0 ? [] : elementsOf((await this.page(remaining.indexOf(most), after, index, 1)).items, 2);
      if (!pivot) break;
      const atPivot = await this.counts(pivot);
      const left = offset - sum(atPivot.map(({ passed }) => passed));
      if (left < 0 || left >= skip) caution *= 2;
      else [after, skip, counts, caution] = [pivot, left, atPivot, 1];
    }
    return [after, skip];
  }
}
