import { BATCH_ELEMENTS } from '../../redis/batches';
import type { Bytes } from '../../redis/bytes';
import type { Collection } from '../collection';
import { onFields } from '../fields';
import { type Element, elementsOf, type FieldCommand, fieldOf, type Placement } from '../placement';
import { popUpTo } from '../pop';
import { shuffled } from '../random';
import { Ordered, wholeSet, type Window } from './ordered';
import { boundOf, readRange } from './ranges';
import { compareScored, scoreValue } from './scores';
import { REMOVE_IF_FEW, REMOVE_IF_UNCHANGED } from './scripts';

const REMOVE: FieldCommand = { name: REMOVE_IF_UNCHANGED, effect: 'shrink' };
/** A plain key loses up to this many in one native command. */
const FEW = 2000;
/** A caller that has lost a race picks among this many times more of the lowest. */
const SPREAD = 3;

/** A member whose score has changed since it was read stays: it may have left the range. */
function removeIfUnchanged(
  collection: Collection,
  elements: Element[],
  onRemoved: (element: Element) => void,
): Promise<void> {
  return onFields<number[]>(collection, REMOVE, {
    fields: elements.map(fieldOf),
    argsFor: (indexes) => indexes.flatMap((at) => elements[at]!),
    onReply: (reply, indexes) =>
      indexes.forEach((index, at) => Number(reply[at]) === 1 && onRemoved(elements[index]!)),
  });
}

async function removePages(
  collection: Collection,
  { by, min, max }: Window,
  pagesIn: (placement: Placement, removed: number) => AsyncIterable<Element[]>,
): Promise<number> {
  let removed = 0;
  await collection.runWhole('shrink', async (placement) => {
    const atOnce =
      placement.isPlain && removed === 0
        ? await placement.shards!.send<number | null>(0, REMOVE_IF_FEW, [FEW, by as Bytes, min, max])
        : null;
    if (atOnce !== null) removed = Number(atOnce);
    else {
      for await (const page of pagesIn(placement, removed)) {
        await removeIfUnchanged(collection, page, () => removed++);
      }
    }
  });
  return removed;
}

export function removeWindow(collection: Collection, window: Window): Promise<number> {
  return removePages(collection, window, (placement) => new Ordered(placement, window).pages(Infinity));
}

async function elementAt(placement: Placement, rank: number): Promise<Element | undefined> {
  for await (const [element] of new Ordered(placement, wholeSet(rank < 0)).slice(
    rank < 0 ? -rank - 1 : rank,
    1,
  )) {
    return element;
  }
  return undefined;
}

/**
 * The elements at the two ends of a range of ranks. Each is counted from the end that its rank names, which is
 * the end that a trim keeps: so a trim that runs beside this one cannot make it cut deeper.
 */
async function endsOf(
  placement: Placement,
  start: number,
  stop: number,
): Promise<[from?: Element, to?: Element] | null> {
  const from = start === 0 ? undefined : await elementAt(placement, start);
  const to = stop === -1 ? undefined : await elementAt(placement, stop);
  return (!from && start > 0) || (!to && stop < -1) ? null : [from, to];
}

/** As ZREMRANGEBYRANK. */
export function removeRanks(collection: Collection, [min, max]: [Bytes, Bytes]): Promise<number> {
  const [start, stop] = [Number(min), Number(max)];
  const most = boundOf({ window: wholeSet(false), extent: { start, stop } });
  /** Kept across a change of layout, since ranks shift as members go. */
  let ends: [Element?, Element?] | null | undefined;
  return removePages(collection, { ...wholeSet(false), min, max }, async function* (placement, removed) {
    if (ends === undefined) ends = await endsOf(placement, start, stop);
    if (!ends) return;
    const [[from, to], ordered] = [ends, new Ordered(placement, wholeSet(false))];
    const isInside = (element: Element): boolean => !to || ordered.compare(element, to) <= 0;
    if (most <= removed || (from && !isInside(from))) return;
    const takesFrom = from !== undefined && removed === 0;
    if (takesFrom) yield [from];
    for await (const page of ordered.pages(most - removed - Number(takesFrom), from)) {
      yield page.filter(isInside);
      if (!isInside(page.at(-1)!)) return;
    }
  });
}

/**
 * As ZPOPMIN or ZPOPMAX. If all who lost the lowest member went for the next, n callers would need n² tries. So
 * with each loss a caller picks at random among more of the lowest.
 */
export async function popEnd(collection: Collection, count: number, isReversed: boolean): Promise<Element[]> {
  const lowest = async (wanted: number): Promise<Element[]> =>
    elementsOf(
      await readRange(
        collection,
        { window: wholeSet(isReversed), extent: { start: 0, stop: wanted - 1 } },
        true,
        () => undefined,
      ),
      2,
    );
  let [spread, candidates] = [1, [] as Element[]];
  const popped = await popUpTo(count, async (left, popped) => {
    const wanted = Math.min(left, BATCH_ELEMENTS);
    if (candidates.length === 0) candidates = await lowest(spread === 1 ? wanted : 2 * BATCH_ELEMENTS);
    if (candidates.length === 0) return false;
    const hasSeenAll = wanted * spread >= candidates.length;
    const chosen = new Set(shuffled(candidates.slice(0, wanted * spread)).slice(0, wanted));
    candidates = hasSeenAll ? [] : candidates.filter((candidate) => !chosen.has(candidate));
    const before = popped.length;
    await removeIfUnchanged(collection, [...chosen], (element) => popped.push(element));
    if (popped.length - before < chosen.size) spread = hasSeenAll && spread > 1 ? SPREAD : spread * SPREAD;
    return true;
  });
  const direction = isReversed ? -1 : 1;
  return popped.sort(([a, x], [b, y]) => direction * compareScored(a, scoreValue(x), b, scoreValue(y)));
}
