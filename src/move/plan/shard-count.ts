import { MAX_SHARDS } from '../../layout/routing';
import { formatCount, plural } from '../../quantities';
import {
  fullestShard,
  packableShare,
  type PackingLimits,
  type Shape,
  tableBytesPerElement,
} from './memory-model';

export const MAX_SHARD_ELEMENTS = 10_000;
export const MAX_SHARD_BYTES = 10_000_000;
/** A shard count is chosen for a key of this many times its present size. */
export const ROOM_TO_GROW = 1.5;

export interface Recommendation {
  readonly shards: number;
  readonly reason: string;
}

const POWERS_OF_TWO = Array.from({ length: Math.log2(MAX_SHARDS) + 1 }, (_, power) => 2 ** power);

/** Powers of two and the counts halfway between, so that a small change in size keeps the same answer. */
export const CANDIDATE_COUNTS: readonly number[] = POWERS_OF_TWO.flatMap((count) => [
  count,
  count * 1.5,
]).filter((count) => Number.isInteger(count) && count <= MAX_SHARDS);

/** `auto` is the fewest shards under the limits, and `compact` the fewest that stay listpacks. */
export type ShardRule = 'auto' | 'compact';

export function isShardRule(shards: unknown): shards is ShardRule {
  return shards === 'auto' || shards === 'compact';
}

/** The fewest of `counts` (ascending) that meet the rule after growth. */
export function recommendShards(
  shape: Shape,
  limits: PackingLimits,
  rule: ShardRule = 'auto',
  counts = CANDIDATE_COUNTS,
): Recommendation {
  const grown = shape.elements * ROOM_TO_GROW;
  const fewestHolding = (most: number): number | undefined =>
    counts.find((count) => fullestShard(grown, count) <= most);
  const afterGrowth = `after growing by ${Math.round((ROOM_TO_GROW - 1) * 100)}%`;
  const mostByBytes = Math.floor(MAX_SHARD_BYTES / tableBytesPerElement(shape));
  const most = Math.max(1, Math.min(MAX_SHARD_ELEMENTS - 1, mostByBytes));
  const fewestSmall = fewestHolding(most);
  if (fewestSmall === undefined) {
    const shards = counts.at(-1)!;
    return {
      shards,
      reason: `Even ${plural(shards, 'shard')} will pass ${plural(most, 'element')} each ${afterGrowth}.`,
    };
  }
  const canPackAll = packableShare(shape, limits) === 1;
  const fewestPacked = canPackAll ? fewestHolding(Math.min(most, limits.entries)) : undefined;
  const isPacked = rule === 'compact' && fewestPacked !== undefined;
  const shards = isPacked ? fewestPacked : fewestSmall;
  const goal = isPacked
    ? `stay packed (listpacks of up to ${formatCount(limits.entries)} elements, which save memory)`
    : `stay under ${formatCount(MAX_SHARD_ELEMENTS)} elements and 10 MB`;
  const calls = { hash: 'hlen', set: 'scard', zset: 'zcard, a range or a rank' }[shape.type];
  const reason =
    shards === 1
      ? `It stays small as one key, even ${afterGrowth}.`
      : `${plural(shards, 'shard')} are the fewest that ${goal} ${afterGrowth}. Each ${calls} will send ${formatCount(shards)} commands.`;
  if (rule === 'compact' && !isPacked) {
    return { shards, reason: `These elements cannot all be packed on this server. ${reason}` };
  }
  return { shards, reason };
}
