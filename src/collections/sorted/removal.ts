import { BATCH_ELEMENTS } from '../../redis/batches';
import type { Bytes } from '../../redis/bytes';
import type { Collection } from '../collection';
import { onFields } from '../fields';
import { type Element, type FieldCommand, fieldOf, type Placement } from '../placement';
import { popUpTo } from '../pop';
import { shuffled } from '../random';
import { Ordered, wholeSet, type Window } from './ordered';
import { boundOf, type Range, readInOrder } from './ranges';
import { compareScored, scored } from './scores';
import { REMOVE_IF_FEW, REMOVE_IF_UNCHANGED } from './scripts';

const REMOVE: FieldCommand = { name: REMOVE_IF_UNCHANGED, effect: 'shrink' };
/** A plain key loses up to this many in one native command. */
const FEW = 2000;
/** Each time that a pop loses a race, its pool of candidates grows by this factor. */
const POOL_GROWTH = 3;

/** The first and the last element of a range of ranks. Either is undefined where the range runs to the end of the set. */
interface Ends {
  readonly from: Element | undefined;
  readonly to: Element | undefined;
}

/** Removes elements that were read earlier. A member whose score has changed since stays: it may have left the range. */
function removeIfUnchanged(
  collection: Collection,
  elements: Element[],
  onRemoved: (element: Element) => void,
): Promise<void> {
  const onReply = (wasRemoved: number[], indexes: number[]): void => {
    for (const [at, index] of indexes.entries()) {
      if (Number(wasRemoved[at]) === 1) onRemoved(elements[index]!);
    }
  };
  return onFields(collection, REMOVE, {
    fields: elements.map(fieldOf),
    argsFor: (indexes) => indexes.flatMap((at) => elements[at]!),
    onReply,
  });
}

/**
 * Removes a range of a plain key by one command, unless it is too long: it then resolves to undefined. It rejects with a
 * refusal if the key is not plain.
 */
export async function removeFewOfPlain(
  collection: Collection,
  { by, min, max }: Window,
): Promise<number | undefined> {
  const plain = collection.placementIn(null).shards!;
  const removed = await plain.send(0, REMOVE_IF_FEW, [FEW, by as Bytes, min, max]);
  return removed === null ? undefined : Number(removed);
}

/**
 * Removes a range, and resolves to how many elements went. `pagesIn` lists them, and is asked again after a change of
 * layout, with the number removed so far.
 */
async function removePages(
  collection: Collection,
  pagesIn: (placement: Placement, removed: number) => AsyncIterable<Element[]>,
): Promise<number> {
  let removed = 0;
  const countRemoval = (): void => {
    removed++;
  };
  return collection.runWhole('shrink', async (placement) => {
    // A range that reads nothing must still fail on a plain key of another type.
    if (placement.isPlain) await placement.length();
    for await (const page of pagesIn(placement, removed)) {
      await removeIfUnchanged(collection, page, countRemoval);
    }
    return removed;
  });
}

/** As ZREMRANGEBYSCORE or ZREMRANGEBYLEX. */
export function removeWindow(collection: Collection, window: Window): Promise<number> {
  return removePages(collection, (placement) => new Ordered(placement, window).pages(Infinity));
}

/** A negative rank counts from the end. */
async function elementAt(placement: Placement, rank: number): Promise<Element | undefined> {
  const isFromEnd = rank < 0;
  const offset = isFromEnd ? -rank - 1 : rank;
  for await (const [element] of new Ordered(placement, wholeSet(isFromEnd)).slice(offset, 1)) return element;
  return undefined;
}

/**
 * The elements at the two ends of a range of ranks, or 'empty' if the range lies outside the set.
 *
 * A negative rank is counted from the end of the set, and any other from the start. That is the side which a trim
 * keeps, so another trim that runs at the same time cannot make this one cut deeper.
 */
async function endsOf(placement: Placement, start: number, stop: number): Promise<Ends | 'empty'> {
  const from = start === 0 ? undefined : await elementAt(placement, start);
  const to = stop === -1 ? undefined : await elementAt(placement, stop);
  const startsPastTheEnd = !from && start > 0;
  const stopsBeforeTheStart = !to && stop < -1;
  return startsPastTheEnd || stopsBeforeTheStart ? 'empty' : { from, to };
}

/** As ZREMRANGEBYRANK. */
export function removeRanks(collection: Collection, [min, max]: [Bytes, Bytes]): Promise<number> {
  const start = Number(min);
  const stop = Number(max);
  const ascending = wholeSet(false);
  const most = boundOf({ window: ascending, extent: { start, stop } });
  // Found once, and kept across a change of layout, since ranks shift as members go.
  let ends: Ends | 'empty' | undefined;

  async function* pagesIn(placement: Placement, removed: number): AsyncGenerator<Element[]> {
    ends ??= await endsOf(placement, start, stop);
    if (ends === 'empty') return;
    const { from, to } = ends;
    const ordered = new Ordered(placement, ascending);
    const isInside = (element: Element): boolean => !to || ordered.compare(element, to) <= 0;
    let left = most - removed;
    if (left <= 0 || (from && !isInside(from))) return;
    // The pages start after `from`, so `from` is removed as a page of its own.
    if (from && removed === 0) {
      yield [from];
      left--;
    }
    for await (const page of ordered.pages(left, from)) {
      yield page.filter(isInside);
      if (!isInside(page.at(-1)!)) return;
    }
  }

  return removePages(collection, pagesIn);
}

async function firstElements(collection: Collection, count: number, isReversed: boolean): Promise<Element[]> {
  const range: Range = { window: wholeSet(isReversed), extent: { start: 0, stop: count - 1 } };
  const noLimit = (): void => undefined;
  return collection.runWhole('read', (placement) => readInOrder(placement, range, noLimit));
}

/**
 * As ZPOPMIN or ZPOPMAX. Callers race for the first members. If every loser went for the very next member, n callers
 * would need n² tries. So after each loss a caller picks at random from a larger pool of the first members.
 */
export async function popEnd(collection: Collection, count: number, isReversed: boolean): Promise<Element[]> {
  // How many times more candidates the caller picks among than it wants.
  let poolFactor = 1;
  let candidates: Element[] = [];

  const takeSome = async (left: number, popped: Element[]): Promise<boolean> => {
    const wanted = Math.min(left, BATCH_ELEMENTS);
    if (candidates.length === 0) {
      candidates = await firstElements(
        collection,
        poolFactor === 1 ? wanted : 2 * BATCH_ELEMENTS,
        isReversed,
      );
    }
    if (candidates.length === 0) return false;

    const pool = candidates.slice(0, wanted * poolFactor);
    const isPoolAll = pool.length === candidates.length;
    const chosen = new Set(shuffled(pool).slice(0, wanted));
    candidates = isPoolAll ? [] : candidates.filter((candidate) => !chosen.has(candidate));

    const before = popped.length;
    await removeIfUnchanged(collection, [...chosen], (element) => popped.push(element));
    const hasLostSome = popped.length - before < chosen.size;
    // Candidates that are read afresh are less contested, so the pool starts small again for them.
    if (hasLostSome) poolFactor = isPoolAll && poolFactor > 1 ? POOL_GROWTH : poolFactor * POOL_GROWTH;
    return true;
  };

  const popped = await popUpTo(count, takeSome);
  const direction = isReversed ? -1 : 1;
  return popped.sort((a, b) => direction * compareScored(scored(a), scored(b)));
}
