import { type EvictionOptions, refuseEviction } from '../layout/eviction';
import { isOneServer } from '../layout/hidden-shards';
import { freshGeneration, NO_HORIZON, restsOnPlain, revise } from '../layout/manifest';
import { create } from '../layout/manifest-scripts';
import { refuseUnfitCreation } from '../layout/server-fitness';
import type { Layout, StoredKey } from '../layout/stored-key';
import type { CollectionType } from '../protocol/collection-types';
import { collectorOf } from '../protocol/collector/collector';
import { listShardedKey } from '../protocol/listing';
import { tended } from '../protocol/upkeep';

/** How to make a key that is to be sharded from its first write. */
export interface Creation extends EvictionOptions {
  readonly shards: number;
  /** By default they are together on one server, and spread anywhere else. */
  readonly together?: boolean;
}

/** How to make a deleted key again, if it is next written as the same type. */
export interface Recreation extends Creation {
  readonly type: string;
}

export function isAbsent(layout: Layout): boolean {
  return layout.keyType === 'none' && restsOnPlain(layout.manifest);
}

/**
 * How to make a deleted sharded key again: with as many shards as it had, placed as they were. Undefined for any other
 * key. The server's eviction policy is not checked again, since it was when the key first got its shards.
 */
export function recreationOf(layout: Layout): Recreation | undefined {
  const { lastShards, type, cache, ended } = layout.manifest;
  if (lastShards === null || !isAbsent(layout)) return undefined;
  const together = ended.at(-1)?.together === true;
  return { shards: lastShards, together, type: type!, cache, assumeNoEviction: true };
}

/** Makes an absent key sharded, unless someone else creates it first. */
export async function createSharded(key: StoredKey, type: CollectionType, creation: Creation): Promise<void> {
  const [layout] = await Promise.all([tended(key), refuseEviction(key.connection, key.label, creation)]);
  if (!isAbsent(layout)) return;
  const together = creation.together ?? (await isOneServer(key.connection, key.names));
  const home = freshGeneration(creation.shards, { together });
  await refuseUnfitCreation(layout, type.name, home);
  const { manifest } = layout;
  await listShardedKey(key, null);
  // Marking the horizon as not applied makes the next client that loads the key give each shard its gate.
  const horizon = { ...NO_HORIZON, number: manifest.horizon.number, isApplied: false };
  const cache = creation.cache ?? false;
  const changes = { type: type.name, cache, fieldTtls: undefined, horizon, lastShards: null };
  const next = revise(manifest, { phase: 'rest', home }, changes);
  await collectorOf(key.connection).withRoom(() => key.swap(layout, next, create));
}
