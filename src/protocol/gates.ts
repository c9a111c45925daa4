import { amend, type Generation, generationsWithData, type Manifest } from '../layout/manifest';
import type { Layout, StoredKey } from '../layout/stored-key';
import type { Bytes } from '../redis/bytes';
import { fanOut } from '../redis/fan-out';
import { defineScript } from '../redis/script';
import { BASICS, FENCE_MS } from './lua';
import { mayHaveLostShards } from './old-expiry';
import { repeatLostTransfers } from './shard-transfer';

// A *gate* is a small hash beside each shard. It shows that the shard exists even while the shard is empty. On a
// cluster its *mark* also tells a writer whether the key still exists. The mark is stored in a field named `deadline`.

/** The mark of a key whose fence has been found missing. */
export const GONE = 'gone';

export interface Mark {
  readonly text: string;
  /** A gate keeps the mark with the highest number, so a late caller changes nothing. */
  readonly number: number;
}

/**
 * Marks a shard's gate, making the gate if need be, and takes off any TTL that an earlier release gave the shard. If
 * only a fence is left of the shard, it just makes sure that the fence expires.
 * KEYS: 1 data, 2 gate; unless the shard is at rest, also 3 frozen, 4 touched, 5 count.
 * ARGV: 1 the mark's text, 2 its number.
 * Reply: nothing of use.
 */
const setMark = defineScript(
  'frees',
  BASICS,
  `local data, gate = KEYS[1], KEYS[2]
if redis.call('EXISTS', gate) == 0 and isFence(data) then return redis.call('PEXPIRE', data, ${FENCE_MS}, 'LT') end
local old = tonumber(redis.call('HGET', gate, 'deadlineNumber') or -1)
local new = tonumber(ARGV[2])
if old > new then return end
if old < new then redis.call('HSET', gate, 'deadline', ARGV[1], 'deadlineNumber', ARGV[2]) end
for _, key in ipairs(KEYS) do redis.call('PERSIST', key) end`,
);

/** The mark of a key that exists. */
export function liveMark({ horizon }: Manifest): Mark {
  return { text: horizon.at === null ? '' : 'held', number: horizon.number };
}

/** Marks one shard's gate, and takes off its TTL. A shard that is not at rest has more keys, which lose their TTL too. */
export function markGate(
  key: StoredKey,
  generation: Generation,
  shard: number,
  { text, number }: Mark,
  { isAtRest = true } = {},
): Promise<unknown> {
  const { slot, data, gate, frozen, touched, count } = key.names.shardKeys(generation, shard);
  const keys = isAtRest ? [data, gate] : [data, gate, frozen, touched, count];
  return key.connection.run(setMark, slot, keys, [text as Bytes, number]);
}

/**
 * Marks every gate of a key. Sources come before targets: an abort renames a source's data into a target, so in the
 * other order that data could be missed.
 */
export async function markGates(key: StoredKey, manifest: Manifest, mark: Mark): Promise<void> {
  // A missing gate is how a lost rename is noticed, so those are repeated before any gate is made.
  await repeatLostTransfers(key.connection, manifest.unconfirmed);
  for (const generation of generationsWithData(manifest)) {
    const isAtRest = manifest.phase === 'rest' && generation === manifest.home;
    await fanOut(generation.shards, (shard) => markGate(key, generation, shard, mark, { isAtRest }));
  }
}

/**
 * Marks every gate as live, and notes that in the manifest. This is needed after a key is created, renamed or restored,
 * and to take off the TTLs that an earlier release gave its shards.
 */
export async function openGates(layout: Layout): Promise<void> {
  const { key, manifest } = layout;
  await markGates(key, manifest, liveMark(manifest));
  if (await mayHaveLostShards(layout)) return;
  const horizon = { ...manifest.horizon, isApplied: true, safeUntil: null };
  await key.swap(layout, amend(manifest, { horizon }));
}
