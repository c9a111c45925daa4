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

// A key's fence is gone. If it expired or was evicted, its shards go too. If a raw command removed it, that may have
// been a mistake, so they stay for a day.

/** The key's deadline as last noted: null if it had no TTL, and 0 if it is to count as expired. */
async function lastKnownDeadline({ key }: Layout, { horizon }: Manifest): Promise<number | null> {
  const entry = await indexOf(key.connection).find(lifeOf(key));
  // A key of an earlier release is in no index, so its manifest decides. That release freed the shards of a key with a
  // held horizon as soon as its fence was gone, so such a key counts as expired.
  if (!entry) return horizon.at === 'held' ? 0 : horizon.deadline;
  if (entry.reason === 'overdue') return 0;
  return entry.reason === 'deadline' ? entry.at : null;
}

async function isPastRestoring(
  { key }: Layout,
  old: Manifest,
  deadline: number | null,
  now: number,
): Promise<boolean> {
  if (old.cache || (old.horizon.safeUntil ?? Infinity) < now + CLOCK_SKEW_MS) return true;
  return deadline !== null && (deadline <= now || (await mayHaveEvicted(key.connection)));
}

/** `old` is the manifest as it is stored. */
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
  const displaced = [...old.retired, ...(old.remains ? generationsInUse(old.remains.phase) : [])];
  const next = { ...manifest, remains, dropped: dropping(manifest, displaced) };
  if (await key.swap(layout, next)) {
    await listerOf(key.connection).list(
      leftoversOf(key),
      whenLeftoversAreDue({ ...layout, manifest: next })!,
    );
  }
}
