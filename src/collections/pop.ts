import { messageOf } from '../errors';
import { sum } from '../quantities';
import { BATCH_ELEMENTS } from '../redis/batches';
import { NO_BYTES } from '../redis/bytes';
import { fanOut, fanOutOver } from '../redis/fan-out';
import type { Collection } from './collection';
import { removeFields } from './fields';
import { type Element, elementsOf, type Placement } from './placement';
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

/** Repeats `takeSome`, which adds to `popped` and answers whether any may be left. */
export async function popUpTo(
  count: number,
  takeSome: (left: number, popped: Element[]) => Promise<boolean>,
): Promise<Element[]> {
  const popped: Element[] = [];
  try {
    while (popped.length < count && (await takeSome(count - popped.length, popped)));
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

/** As SPOP. At rest each shard pops natively, so callers do not race for the same members. */
export function popRandom(set: Collection, count: number): Promise<Element[]> {
  const takeSome = async (placement: Placement, left: number, popped: Element[]): Promise<boolean> => {
    const { shards } = placement;
    if (!shards) {
      const members = await randomFields(set, Math.min(left, BATCH_ELEMENTS));
      await fanOutOver(
        members,
        async (member) => (await removeFields(set, [member])) && popped.push([member, NO_BYTES]),
      );
      return members.length > 0;
    }
    const lengths = await shards.lengths();
    const shares = sharesOf(lengths, left);
    await fanOut(shards.parts, async (shard) => {
      for (let due = shares[shard]!; due > 0; due -= BATCH_ELEMENTS) {
        popped.push(...elementsOf(await shards.send(shard, 'SPOP', [Math.min(due, BATCH_ELEMENTS)]), 1));
      }
    });
    if (shares.some((share, shard) => share > 0 && share === lengths[shard])) await set.deleteIfEmptied();
    return sum(shares) > 0;
  };
  // A count of 0 removes nothing, but minds the key's type.
  if (count === 0) return set.length().then(() => []);
  // After a refusal, some may have been taken already.
  return popUpTo(count, (_, popped) =>
    set.runWhole('shrink', (placement) => takeSome(placement, count - popped.length, popped)),
  ).then(shuffled);
}
