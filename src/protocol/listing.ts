import { awaitsReplicas, destination, hasLeftovers } from '../layout/manifest';
import { type Layout, namesNothing, type StoredKey } from '../layout/stored-key';
import { collectorOf, listerOf } from './collector/collector';
import type { Appointment, Subject } from './collector/entries';

// What the index holds for a sharded key: an entry for its life, and one while an earlier life has left something.

export const COLLECTION = 'collection';
export const LEFTOVERS = 'leftovers';

export function lifeOf({ name }: StoredKey): Subject {
  return { kind: COLLECTION, key: name };
}

export function leftoversOf({ name }: StoredKey): Subject {
  return { kind: LEFTOVERS, key: name };
}

/** When the collector should next see to what earlier lives have left, if they have left anything. */
export function whenLeftoversAreDue({ manifest }: Layout): Appointment | null {
  if (!hasLeftovers(manifest)) return null;
  return { at: awaitsReplicas(manifest) ? 0 : (manifest.remains!.freeAt ?? 0), reason: 'overdue' };
}

/** Comes before a key's first shard. */
export function listShardedKey(key: StoredKey, deadline: number | null): Promise<void> {
  return collectorOf(key.connection).listNew(lifeOf(key), deadline);
}

/** Keeps the index true to what a client has seen of a key that it uses. */
export function noteLayout(
  layout: Layout,
  deadline = layout.ttl?.deadline ?? null,
): Promise<void> | undefined {
  const { key, manifest } = layout;
  const lister = listerOf(key.connection);
  const home = destination(manifest);
  if (home) return lister.noteAlive(lifeOf(key), { life: home.id, deadline });
  return namesNothing(manifest) && lister.hasSeen(lifeOf(key)) ? lister.noteGone(lifeOf(key)) : undefined;
}
