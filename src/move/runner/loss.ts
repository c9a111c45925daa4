import { KeyshardError } from '../../errors';
import type { Layout } from '../../layout/stored-key';
import type { CollectionType } from '../../protocol/collection-types';
import type { Sums } from '../../protocol/finish';
import type { Move } from '../../protocol/move';
import { formatCount, plural, sum } from '../../quantities';
import { infoOfPrimaries, owns } from '../../redis/nodes';

// A move makes no room by evicting, but the writes of others may, and Redis can then pick the move's own keys.
// These functions tell from a finished move's counts whether it did. `atStart` is the size of the key at first.

export function lossOfMove(
  move: Move,
  atStart: number,
  { expected, tallies }: Sums,
): KeyshardError | undefined {
  const arrived = sum(tallies.map(({ settled }) => settled));
  const length = sum(tallies.map((tally) => tally.length));
  // Whatever was evicted, all is there if no client wrote and the size is the same.
  if (length === atStart && tallies.every(({ touched }) => touched === 0)) return undefined;
  const noun = move.type.elementNoun;
  if (arrived > atStart) {
    const again = `${plural(arrived - atStart, noun)} had to be copied again, so writes to them during the move are undone`;
    return lost(move, `${again}. It has ${formatCount(length)} now`);
  }
  // Clients can have deleted only fields that they touched, so a shard that lacks more than those has lost some.
  const isShardShort = tallies.some((tally) => tally.length < tally.settled - tally.touched);
  // Too few arrivals prove a loss only if the source or the target is short too. Otherwise only the counter of arrivals
  // was evicted.
  const isIncomplete = arrived < atStart && (expected < atStart || length < atStart);
  return isShardShort || isIncomplete ? shrunk(move, atStart, length) : undefined;
}

export function lossOfAbort(
  move: Move,
  atStart: number,
  { expected, tallies }: Sums,
): KeyshardError | undefined {
  const length = sum(tallies.map((tally) => tally.length));
  // In an abort, `expected` is how many fields clients have touched. Clients may have deleted every one of them.
  return length < atStart - expected ? shrunk(move, atStart, length) : undefined;
}

/** The sizes of a draining key: the most that it is known to have had, and what it had as this runner's pass began. */
interface Sizes {
  readonly atStart: number;
  readonly atPass: number;
}

/** Given a drain's sizes, and a way to count its elements at its end, it says what was lost. */
type LossWatch = (
  type: CollectionType,
  sizes: Sizes,
  count: () => Promise<number>,
) => Promise<KeyshardError | undefined>;

/** How many keys the node of a drain has evicted. Undefined if INFO does not say. */
async function evictedKeys({ key }: Layout): Promise<number | undefined> {
  const nodes = await infoOfPrimaries(key.connection, 'STATS');
  const count = Number(nodes.find((node) => owns(node, key.names.slot))?.info?.evicted_keys);
  return Number.isNaN(count) ? undefined : count;
}

/**
 * Starts to watch the drain of a cache for evictions. A drain keeps no counts of its own, so the only sign of a loss is
 * that the key has shrunk while its node evicted keys.
 */
export async function watchForLoss(layout: Layout): Promise<LossWatch> {
  const { key, manifest } = layout;
  if (!manifest.cache) return () => Promise.resolve(undefined);
  const before = await evictedKeys(layout);
  return async (type, { atStart, atPass }, count) => {
    const evicted = await evictedKeys(layout);
    // The count of evictions that rules out a loss. If the key shrank before this watch began, any eviction may have
    // been the cause.
    const harmless = atPass < atStart ? 0 : before;
    if (evicted === undefined || evicted === harmless) return undefined;
    const length = await count();
    if (length >= atStart) return undefined;
    return new KeyshardError(
      'DATA_LOST',
      `${key.label} may have lost data during its move: ${sizesIn(type, atStart, length)}, and Redis evicted keys meanwhile. ` +
        'The move is over and the key works. Unless your application removed that many, fill it again from its source.',
    );
  };
}

function sizesIn({ elementNoun }: CollectionType, atStart: number, length: number): string {
  return `it had ${plural(atStart, elementNoun)} when the move began, and has ${formatCount(length)} now`;
}

function shrunk(move: Move, atStart: number, length: number): KeyshardError {
  return lost(move, sizesIn(move.type, atStart, length));
}

function lost({ key, frees }: Move, numbers: string): KeyshardError {
  const cleanup = frees ? '' : `, and run ${key.command('cleanup')}`;
  return new KeyshardError(
    'DATA_LOST',
    `${key.label} lost data during its move: ${numbers}. Redis evicted a part of it, or something deleted one. ` +
      `The move is over and the key works. Fill it again from its source${cleanup}.`,
  );
}
