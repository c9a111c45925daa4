import { amend, type Generation, generationsWithData, type Manifest } from '../layout/manifest';
import type { Layout, StoredKey } from '../layout/stored-key';
import type { Bytes } from '../redis/bytes';
import { fanOut } from '../redis/fan-out';
import { defineScript } from '../redis/script';
import { BASICS, FENCE_MS } from './lua';
import { mayHaveLostShards } from './old-expiry';
import { repeatLostTransfers } from './shard-transfer';

// A gate is a small hash beside each shard. It shows that the shard exists though it is empty, and on a cluster it
// tells a writer whether the key still does. Its field `deadline` is GONE once the key's fence has been found missing.

export const GONE = 'gone';

export interface Mark {
  readonly text: string;
  /** A gate keeps the mark with the highest number. */
  readonly number: number;
}

/**
 * Marks a shard's gate, making it if need be, and takes off any TTL that an earlier release gave the shard.
 * KEYS: 1 data, 2 gate; unless it is at rest, 3 frozen, 4 touched, 5 count.  ARGV: 1 the mark, 2 its number.
 */
const mark = defineScript(
  'frees',
  BASICS,
  `if redis.call('EXISTS', KEYS[2]) == 0 and isFence(KEYS[1]) then return redis.call('PEXPIRE', KEYS[1], ${FENCE_MS}, 'LT') end
local number = tonumber(redis.call('HGET', KEYS[2], 'deadlineNumber') or -1)
if number > tonumber(ARGV[2]) then return end
if number < tonumber(ARGV[2]) then redis.call('HSET', KEYS[2], 'deadline', ARGV[1], 'deadlineNumber', ARGV[2]) end
for _, key in ipairs(KEYS) do redis.call('PERSIST', key) end`,
);

/** The mark of a key that exists. */
export function liveMark({ horizon }: Manifest): Mark {
  return { text: horizon.at === null ? '' : 'held', number: horizon.number };
}

export function markGate(
  key: StoredKey,
  generation: Generation,
  shard: number,
  { text, number }: Mark,
  isAtRest = true,
): Promise<unknown> {
  const { slot, data, gate, frozen, touched, count } = key.names.shardKeys(generation, shard);
  const keys = isAtRest ? [data, gate] : [data, gate, frozen, touched, count];
  return key.connection.run(mark, slot, keys, [text as Bytes, number]);
}

/** Sources come before targets, so that no shard is renamed past the visit. */
export async function markGates(key: StoredKey, manifest: Manifest, mark: Mark): Promise<void> {
  // A new gate would hide that its shard has yet to arrive.
  await repeatLostTransfers(key.connection, manifest.unconfirmed);
  for (const generation of generationsWithData(manifest)) {
    const isAtRest = manifest.phase === 'rest' && generation === manifest.home;
    await fanOut(generation.shards, (shard) => markGate(key, generation, shard, mark, isAtRest));
  }
}

/** For a key that has been created, renamed or restored, or whose shards are to lose their TTL. */
export async function openGates(layout: Layout): Promise<void> {
  const { key, manifest } = layout;
  await markGates(key, manifest, liveMark(manifest));
  if (await mayHaveLostShards(layout)) return;
  await key.swap(
    layout,
    amend(manifest, { horizon: { ...manifest.horizon, isApplied: true, safeUntil: null } }),
  );
}
