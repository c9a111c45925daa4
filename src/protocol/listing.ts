import { awaitsReplicas, destination, hasLeftovers } from '../layout/manifest';
import { type Layout, namesNothing, type StoredKey } from '../layout/stored-key';
import { collectorOf, listerOf } from './collector/collector';
import type { Appointment, Subject } from './collector/entries';

// A sharded key's entries in the collector's index. The key has one entry for its *life*, the time from its creation to
// its end. It has a second for as long as an earlier life has left something to free.

/** The kinds of those two entries. They are stored format. */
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
  if (awaitsReplicas(manifest)) return { at: 0, reason: 'overdue' };
  return { at: manifest.remains!.freeAt ?? 0, reason: 'overdue' };
}

/**
 * Lists a key in the index. Call it before the key's first shard is written, or a caller that is killed could leak the
 * shard.
 */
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
  const hasEnded = namesNothing(manifest) && lister.hasSeen(lifeOf(key));
  return hasEnded ? lister.noteGone(lifeOf(key)) : undefined;
}
