import { mayHaveEvicted } from '../layout/eviction';
import { generationsInUse, type Manifest, phaseOf, type Remains } from '../layout/manifest';
import { DAY_MS } from '../layout/manifest-scripts';
import type { Layout } from '../layout/stored-key';
import { serverTime } from '../redis/nodes';
import { listerOf } from './collector/collector';
import { indexOf } from './collector/key-index';
import { GONE, markGates } from './gates';
import { leftoversOf, lifeOf, whenLeftoversAreDue } from './listing';
import { CLOCK_SKEW_MS } from './old-expiry';
import { beginDeletion, dropping } from './switching';

// What to do when a sharded key's fence is found gone. If the fence expired or was evicted, the shards are deleted too.
// If a raw command removed it, that may have been a mistake, so the shards stay for a day, as the key's *remains*.

/** The key's deadline as last noted: null if it had no TTL, and 0 if it is to count as expired. */
async function lastKnownDeadline({ key }: Layout, { horizon }: Manifest): Promise<number | null> {
  const entry = await indexOf(key.connection).find(lifeOf(key));
  // A key of an earlier release is in no index, so its manifest decides. If the horizon there is 'held', that release
  // would free the shards as soon as the fence was gone, so the key counts as expired.
  if (!entry) return horizon.at === 'held' ? 0 : horizon.deadline;
  if (entry.reason === 'overdue') return 0;
  return entry.reason === 'deadline' ? entry.at : null;
}

/** Whether the key ended by itself, or may have lost shards. Either way there is nothing to keep. */
async function isPastRestoring(
  { key }: Layout,
  old: Manifest,
  deadline: number | null,
  now: number,
): Promise<boolean> {
  const shardsMayHaveExpired = (old.horizon.safeUntil ?? Infinity) < now + CLOCK_SKEW_MS;
  if (old.cache || shardsMayHaveExpired) return true;
  if (deadline === null) return false;
  return deadline <= now || mayHaveEvicted(key.connection);
}

/** Deletes the shards of a key whose fence is gone, or keeps them as its remains. `old` is the manifest as it is stored. */
export async function bury(layout: Layout, old: Manifest): Promise<void> {
  const { key, manifest } = layout;
  const [now, deadline] = await Promise.all([
    serverTime(key.connection, key.names.slot),
    lastKnownDeadline(layout, old),
  ]);
  if (await isPastRestoring(layout, old, deadline, now)) {
    await beginDeletion({ ...layout, manifest: old });
    return;
  }
  await markGates(key, { ...old, retired: [] }, { text: GONE, number: manifest.horizon.number });
  await key.connection.call('UNLINK', key.names.progress);
  const remains: Remains = {
    type: old.type!,
    phase: phaseOf(old),
    deadline,
    until: null,
    freeAt: now + DAY_MS,
  };
  // A manifest has room for one set of remains, so any earlier ones are given up, and the old copies with them.
  const displaced = [...old.retired, ...(old.remains ? generationsInUse(old.remains.phase) : [])];
  const next = { ...manifest, remains, dropped: dropping(manifest, displaced) };
  if (!(await key.swap(layout, next))) return;
  const due = whenLeftoversAreDue({ ...layout, manifest: next })!;
  await listerOf(key.connection).list(leftoversOf(key), due);
}
