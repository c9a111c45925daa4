import { amend } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { serverTime } from '../redis/nodes';
import { swapWithDeadline } from './lifecycle-scripts';

// Releases 0.1.0 and 0.2.0 gave shards a TTL. These steps take it off, in a way that 0.2.0 goes along with.

export const CLOCK_SKEW_MS = 1000;

/** The key may live longer than some shard. */
export function outlivesShards({ manifest: { horizon }, ttl }: Layout): boolean {
  return horizon.safeUntil !== null && (ttl?.deadline ?? Infinity) > horizon.safeUntil;
}

/** Some shard may have expired already, and a key is never served in part. */
export async function mayHaveLostShards(layout: Layout): Promise<boolean> {
  if (!outlivesShards(layout)) return false;
  const { key, manifest } = layout;
  return (await serverTime(key.connection, key.names.slot)) + CLOCK_SKEW_MS > manifest.horizon.safeUntil!;
}

/** To 0.2.0, a horizon that is held means that the shards must have no TTL. `openGates` then takes it off. */
export async function holdHorizon(layout: Layout): Promise<void> {
  const { key, manifest } = layout;
  const horizon = {
    ...manifest.horizon,
    at: 'held',
    number: manifest.horizon.number + 1,
    isApplied: false,
  } as const;
  await key.swap(layout, amend(manifest, { horizon }));
}

/** Hands a format 1 deadline to the fence. In that format, what was written after the deadline has no TTL. */
export async function upgradeDeadline(layout: Layout): Promise<void> {
  const { key, manifest } = layout;
  const { deadline, number } = manifest.horizon;
  const isAhead = deadline !== null && deadline > (await serverTime(key.connection, key.names.slot));
  const horizon = { ...manifest.horizon, number: number + 1, safeUntil: isAhead ? deadline : null };
  const next = amend(manifest, { horizon });
  await (isAhead ? key.swap(layout, next, swapWithDeadline, [], [deadline]) : key.swap(layout, next));
}
