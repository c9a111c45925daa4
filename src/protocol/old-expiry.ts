import { amend } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import type { Keyword } from '../redis/command';
import { serverTime } from '../redis/nodes';
import { swapWithDeadline } from './lifecycle-scripts';

// Releases 0.1.0 and 0.2.0 gave each shard a TTL a little past its key's: the *horizon*.
// These steps take it off, in a way that 0.2.0 goes along with.

/** How far the clocks of a cluster's nodes are allowed to differ. */
export const CLOCK_SKEW_MS = 1000;

/** Whether the key may live longer than some shard of it. */
export function outlivesShards({ manifest: { horizon }, ttl }: Layout): boolean {
  return horizon.safeUntil !== null && (ttl?.deadline ?? Infinity) > horizon.safeUntil;
}

/** Whether some shard may have expired already. Such a key is deleted, since a key is never served in part. */
export async function mayHaveLostShards(layout: Layout): Promise<boolean> {
  if (!outlivesShards(layout)) return false;
  const { key, manifest } = layout;
  const now = await serverTime(key.connection, key.names.slot);
  return now + CLOCK_SKEW_MS > manifest.horizon.safeUntil!;
}

/**
 * Sets the horizon to 'held', which tells 0.2.0 to give the shards no TTL. `openGates` then takes off the TTL that they
 * have.
 */
export async function liftHorizon(layout: Layout): Promise<void> {
  const { key, manifest } = layout;
  const horizon = {
    ...manifest.horizon,
    at: 'held',
    number: manifest.horizon.number + 1,
    isApplied: false,
  } as const;
  await key.swap(layout, amend(manifest, { horizon }));
}

/**
 * Upgrades a manifest of format 1, which has the key's deadline, by giving that deadline to the fence. A deadline that
 * has passed is dropped: in that format, what was written after the deadline has no TTL.
 */
export async function upgradeDeadline(layout: Layout): Promise<void> {
  const { key, manifest } = layout;
  const { deadline, number } = manifest.horizon;
  const isAhead = deadline !== null && deadline > (await serverTime(key.connection, key.names.slot));
  const horizon = { ...manifest.horizon, number: number + 1, safeUntil: isAhead ? deadline : null };
  const next = amend(manifest, { horizon });
  if (isAhead) await key.swap(layout, next, swapWithDeadline, [], [deadline]);
  else await key.swap(layout, next);
}

/**
 * What TTL, PTTL, EXPIRETIME or PEXPIRETIME would answer once `upgradeDeadline` had run. It is for a replica, where
 * that step cannot run. Undefined if the step would give the fence no deadline.
 */
export async function replyAfterUpgrade(
  { key, manifest, ttl }: Layout,
  name: Keyword,
): Promise<number | undefined> {
  const { deadline } = manifest.horizon;
  if (manifest.format !== 1 || deadline === null || ttl) return undefined;
  const leftMs = deadline - (await serverTime(key.connection, key.names.slot));
  if (leftMs <= 0) return undefined;
  const replies: Partial<Record<Keyword, number>> = {
    TTL: Math.round(leftMs / 1000),
    PTTL: leftMs,
    EXPIRETIME: Math.round(deadline / 1000),
    PEXPIRETIME: deadline,
  };
  return replies[name];
}
