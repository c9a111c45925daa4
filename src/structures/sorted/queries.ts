import type { Collection } from '../../move/access/collection';
import { countOnFields, type FieldCommand, onField } from '../../move/access/fields';
import type { Element } from '../../move/access/scan';
import { lengthIn } from '../../move/access/whole';
import { REMOVE_IF_UNCHANGED } from '../../move/protocol/collection-types';
import type { Bytes } from '../../redis/bytes';
import { EVERY_SCORE, Ordered, type Window } from './ordered';
import type { Range } from './range-arguments';

// Calls on a sorted set that visit every shard.

const REMOVE: FieldCommand = { name: REMOVE_IF_UNCHANGED, effect: 'shrink' };

/** `checkSize` throws when a result has grown too large. */
export function readRange(
  collection: Collection,
  { window, extent }: Omit<Range, 'withScores'>,
  checkSize: (elements: number, bytes: number) => void,
): Promise<Element[]> {
  return collection.runWhole('read', async (placement) => {
    let [offset, count, isFlipped] =
      'offset' in extent ? [extent.offset, extent.count, false] : [0, 0, false];
    if ('start' in extent) {
      // The last few of one direction are the first few of the other.
      isFlipped = extent.start < 0 && extent.stop < 0;
      const [start, stop] = isFlipped ? [-extent.stop - 1, -extent.start - 1] : [extent.start, extent.stop];
      const size = start < 0 || stop < 0 ? await lengthIn(placement) : Infinity;
      offset = start < 0 ? Math.max(0, size + start) : start;
      count = Math.max(0, (stop < 0 ? size + stop : stop) - offset + 1);
    }
    // A member whose score changes meanwhile could be met twice.
    const found = new Map<Bytes, Bytes>();
    let bytes = 0;
    for await (const page of new Ordered(placement, {
      ...window,
      isReversed: window.isReversed !== isFlipped,
    }).slice(offset, count)) {
      for (const [member, score] of page)
        if (!found.has(member)) bytes += (found.set(member, score), member.length);
      checkSize(found.size, bytes);
    }
    return isFlipped ? [...found].reverse() : [...found];
  });
}

export function countInRange(collection: Collection, window: Window): Promise<number> {
  return collection.runWhole('read', (placement) => new Ordered(placement, window).count());
}

export function rankOf(collection: Collection, element: Element, isReversed: boolean): Promise<number> {
  return collection.runWhole('read', (placement) => {
    const [forward, backward] = [isReversed, !isReversed].map(
      (reversed) => new Ordered(placement, { ...EVERY_SCORE, isReversed: reversed }),
    );
    return forward!.rankOf(element, backward!);
  });
}

/** A member whose score has changed since it was read stays: it may have left the range. */
export async function removeIfUnchanged(collection: Collection, [member, score]: Element): Promise<boolean> {
  return Number(await onField(collection, REMOVE, member, [member, score])) === 1;
}

export async function removeRange(collection: Collection, window: Window): Promise<number> {
  let removed = 0;
  await collection.runWhole('shrink', async (placement) => {
    for await (const page of new Ordered(placement, window).slice(0, Infinity)) {
      const count = await countOnFields(collection, REMOVE, {
        fields: page.map(([member]) => member),
        argsFor: (indexes) => indexes.flatMap((at) => page[at]!),
      });
      removed += count;
    }
  });
  return removed;
}
