import { sum } from '../../format';
import type { Placement } from '../../move/access/placement';
import { type Element, elementsOf, resolve } from '../../move/access/scan';
import { ORDERED_PAGE } from '../../move/protocol/collection-types';
import { Move } from '../../move/protocol/move';
import { BATCH_ELEMENTS } from '../../redis/batches';
import type { Bytes } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import { fanOut, fanOutOver } from '../../redis/fan-out';
import { scoreValue } from './scores';

/** A range of scores, and the direction to read it in. */
export interface Window {
  readonly min: Bytes;
  readonly max: Bytes;
  readonly isReversed: boolean;
}

export const EVERY_SCORE = { min: '-inf' as Bytes, max: '+inf' as Bytes };

interface Page {
  /** How many elements of the window come after the starting point. */
  readonly remaining: number;
  readonly elements: Element[];
}

/** One sorted key: a shard, a frozen source or a target. */
interface Run {
  page(after: Element | undefined, skip: number, count: number): Promise<Page>;
  /** Drops what a source holds that is no longer true. */
  confirm?(elements: Element[]): Promise<Element[]>;
}

interface Cursor {
  readonly run: Run;
  after: Element | undefined;
  /** In reverse, so that the next one is popped. */
  buffer: Element[];
  hasMore: boolean;
}

/** Below this many elements a shard, reading them is cheaper than searching. */
const SEEK_UNTIL = 32;
const MAX_HELD_ELEMENTS = 100_000;

/** By score, then by bytes, as Redis orders them. */
function compare([memberA, scoreA]: Element, [memberB, scoreB]: Element): number {
  const [a, b] = [scoreValue(scoreA), scoreValue(scoreB)];
  return a !== b ? (a < b ? -1 : 1) : memberA === memberB ? 0 : memberA < memberB ? -1 : 1;
}

function runsOf(placement: Placement, { min, max, isReversed }: Window): Run[] {
  const run = (ask: (args: Arg[]) => Promise<[number, Bytes[]]>, confirm?: Run['confirm']): Run => ({
    confirm,
    async page(after, skip, count) {
      const [remaining, items] = await ask([Number(isReversed), min, max, skip, count, ...(after ?? [])]);
      return { remaining: Number(remaining), elements: elementsOf(items, 2) };
    },
  });
  const each = (count: number, make: (shard: number) => Run): Run[] =>
    Array.from({ length: count }, (_, shard) => make(shard));
  if (!(placement instanceof Move))
    return each(placement.count, (shard) => run((args) => placement.send(shard, ORDERED_PAGE, args)));

  const confirm = async (elements: Element[]): Promise<Element[]> => {
    const present = new Map(
      await resolve(
        placement,
        elements.map(([member]) => member),
      ),
    );
    return elements.filter(
      ([member, score]) => present.has(member) && scoreValue(present.get(member)!) === scoreValue(score),
    );
  };
  return [
    ...each(placement.source.shards, (shard) =>
      run((args) => placement.queryFrozen(shard, ORDERED_PAGE, args), confirm),
    ),
    ...each(placement.target.shards, (shard) =>
      run((args) => placement.queryTarget(shard, 'DATA', ORDERED_PAGE, args)),
    ),
  ];
}

/** The elements of a window in order, over all shards. It holds one page of each at a time. */
export class Ordered {
  private readonly runs: Run[];
  /** At rest no element is in two runs, so runs can be counted instead of walked. */
  private readonly isCountable: boolean;

  constructor(
    placement: Placement,
    private readonly window: Window,
  ) {
    this.runs = runsOf(placement, window);
    this.isCountable = !(placement instanceof Move);
  }

  /** How many come after `after`, or how many there are. */
  async count(after?: Element): Promise<number> {
    if (this.isCountable) return sum(await this.remaining(after));
    let count = 0;
    for await (const page of this.pages(Infinity, after)) count += page.length;
    return count;
  }

  /** How many come before `element`. During a move this costs that many. */
  async rankOf(element: Element, opposite: Ordered): Promise<number> {
    if (this.isCountable) return opposite.count(element);
    let rank = 0;
    for await (const page of this.pages(Infinity)) {
      rank += page.filter((other) => this.order(other, element) < 0 && other[0] !== element[0]).length;
      if (this.order(page.at(-1)!, element) >= 0) break;
    }
    return rank;
  }

  /** Up to `count` elements, from `offset` on. */
  async *slice(offset: number, count: number): AsyncGenerator<Element[]> {
    if (count === 0) return;
    const [after, toSkip] = await this.seek(offset);
    let skip = toSkip;
    if (skip === Infinity) return;
    for await (const page of this.pages(skip + count, after)) {
      if (page.length > skip) yield page.slice(skip);
      skip = Math.max(0, skip - page.length);
    }
  }

  private order(a: Element, b: Element): number {
    return this.window.isReversed ? compare(b, a) : compare(a, b);
  }

  private remaining(after: Element | undefined): Promise<number[]> {
    return fanOutOver(this.runs, async (run) => (await run.page(after, 0, 0)).remaining);
  }

  /**
   * An element shortly before `offset`, and how many more to skip: Infinity if the offset is past the end.
   * Shards are alike, so a few guesses find it.
   */
  private async seek(offset: number): Promise<[after: Element | undefined, skip: number]> {
    let [after, skip, caution]: [Element | undefined, number, number] = [undefined, offset, 1];
    const isFar = (): boolean => this.isCountable && skip > SEEK_UNTIL * this.runs.length;
    for (let remaining = isFar() ? await this.remaining(after) : []; isFar();) {
      const [total, most] = [sum(remaining), remaining.reduce((a, b) => Math.max(a, b))];
      if (skip >= total) return [after, Infinity];
      const expected = (most * skip) / total / caution;
      const index = Math.floor(expected - 2 * Math.sqrt(expected));
      const [pivot]: Element[] =
        index < 0 ? [] : (await this.runs[remaining.indexOf(most)]!.page(after, index, 1)).elements;
      if (!pivot) break;
      const afterPivot = await this.remaining(pivot);
      const passed = total - sum(afterPivot);
      if (passed > skip || passed <= 0) caution *= 2;
      else [after, skip, remaining, caution] = [pivot, skip - passed, afterPivot, 1];
    }
    return [after, skip];
  }

  /** Merges the runs. No run is asked for more than `wanted` in all. */
  private async *pages(wanted: number, after?: Element): AsyncGenerator<Element[]> {
    const cursors = this.runs.map((run): Cursor => ({ run, after, buffer: [], hasMore: true }));
    for (let left = wanted; left > 0;) {
      const fairShare = Math.ceil((2 * left) / cursors.length) + 16;
      const size = Math.min(
        left,
        BATCH_ELEMENTS,
        this.isCountable ? fairShare : Infinity,
        Math.ceil(MAX_HELD_ELEMENTS / cursors.length) + 1,
      );
      await fanOut(cursors.length, (index) => refill(cursors[index]!, size));

      // Nothing unread can come before the earliest point up to which a run has been read.
      const [horizon] = cursors
        .filter(({ hasMore }) => hasMore)
        .map((cursor) => cursor.after!)
        .sort((a, b) => this.order(a, b));
      const ready: Element[] = [];
      for (const { buffer } of cursors)
        while (buffer.length > 0 && (!horizon || this.order(buffer.at(-1)!, horizon) <= 0))
          ready.push(buffer.pop()!);
      const page = ready
        .sort((a, b) => this.order(a, b))
        .filter((element, at) => element[0] !== ready[at - 1]?.[0])
        .slice(0, left);
      if (page.length > 0) yield page;
      left = horizon ? left - page.length : 0;
    }
  }
}

async function refill(cursor: Cursor, size: number): Promise<void> {
  if (!cursor.hasMore || cursor.buffer.length >= size / 2) return;
  const { remaining, elements } = await cursor.run.page(cursor.after, 0, size - cursor.buffer.length);
  cursor.hasMore = remaining > elements.length;
  cursor.after = elements.at(-1) ?? cursor.after;
  cursor.buffer = ((await cursor.run.confirm?.(elements)) ?? elements).reverse().concat(cursor.buffer);
}
