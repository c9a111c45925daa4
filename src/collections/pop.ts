import { messageOf } from '../errors';
import { sum } from '../quantities';
import { BATCH_ELEMENTS } from '../redis/batches';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import { fanOut, fanOutOver } from '../redis/fan-out';
import type { Collection } from './collection';
import { removeFields } from './fields';
import { type Element, elementsOf, type RestingPlacement } from './placement';
import { countPerBin, randomBelow, shuffled } from './random';
import { randomFields } from './sample';

/** A pop that failed after it had removed some elements, which would otherwise be lost. */
export class PartialPop extends Error {
  constructor(
    readonly popped: Element[],
    cause: unknown,
  ) {
    super(messageOf(cause), { cause });
  }
}

/**
 * Calls `takeSome` until `count` elements are popped. Each call adds to `popped`, and resolves to whether any may be
 * left.
 */
export async function popUpTo(
  count: number,
  takeSome: (left: number, popped: Element[]) => Promise<boolean>,
): Promise<Element[]> {
  const popped: Element[] = [];
  try {
    let mayHaveMore = true;
    while (mayHaveMore && popped.length < count) mayHaveMore = await takeSome(count - popped.length, popped);
  } catch (error) {
    throw popped.length > 0 ? new PartialPop(popped, error) : error;
  }
  return popped;
}

/** How many of `count` draws, without replacement, fall on each shard. */
function sharesOf(lengths: number[], count: number): number[] {
  const total = sum(lengths);
  if (count >= total) return lengths;
  // Floyd's way of choosing distinct numbers.
  const tickets = new Set<number>();
  for (let top = total - count; top < total; top++) {
    const ticket = randomBelow(top + 1);
    tickets.add(tickets.has(ticket) ? top : ticket);
  }
  return countPerBin(lengths, tickets);
}

/** Each shard pops its share natively, so callers do not race for the same members. Answers whether any may be left. */
async function popAtRest(
  set: Collection,
  shards: RestingPlacement,
  count: number,
  popped: Element[],
): Promise<boolean> {
  const lengths = await shards.lengths();
  const shares = sharesOf(lengths, count);
  await fanOut(shards.parts, async (shard) => {
    for (let due = shares[shard]!; due > 0; due -= BATCH_ELEMENTS) {
      const members = await shards.send<Bytes[]>(shard, 'SPOP', [Math.min(due, BATCH_ELEMENTS)]);
      popped.push(...elementsOf(members, 1));
    }
  });
  const hasEmptiedAShard = shares.some((share, shard) => share > 0 && share === lengths[shard]);
  if (hasEmptiedAShard) await set.deleteAfterLastRemoval();
  return sum(shares) > 0;
}

/**
 * Draws members, and removes each by a command of its own. Callers may draw the same member, and the one whose removal
 * finds it has popped it. Resolves to whether any may be left.
 */
async function popDuringMove(set: Collection, count: number, popped: Element[]): Promise<boolean> {
  const members = await randomFields(set, Math.min(count, BATCH_ELEMENTS));
  await fanOutOver(members, async (member) => {
    if ((await removeFields(set, [member])) > 0) popped.push([member, NO_BYTES]);
  });
  return members.length > 0;
}

/** As SPOP. */
export async function popRandom(set: Collection, count: number): Promise<Element[]> {
  if (count === 0) {
    // It removes nothing, but must still fail on a key of another type.
    await set.length();
    return [];
  }
  const takeSome = (_: number, popped: Element[]): Promise<boolean> =>
    set.runWhole('shrink', ({ shards }) => {
      // Worked out for each attempt, since one that was refused may have taken some.
      const left = count - popped.length;
      return shards ? popAtRest(set, shards, left, popped) : popDuringMove(set, left, popped);
    });
  return shuffled(await popUpTo(count, takeSome));
}
