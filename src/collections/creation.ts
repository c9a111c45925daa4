import { type EvictionOptions, refuseEviction } from '../layout/eviction';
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
}

/** How to make a deleted key again, if it is next written as the same type. */
export interface Recreation extends Creation {
  readonly type: string;
}

export function isAbsent(layout: Layout): boolean {
  return layout.keyType === 'none' && restsOnPlain(layout.manifest);
}

/** A deleted key comes back with the shards that it had. The server was checked when it first got them. */
export function recreationOf(layout: Layout): Recreation | undefined {
  const { lastShards, type, cache } = layout.manifest;
  if (lastShards === null || !isAbsent(layout)) return undefined;
  return { shards: lastShards, type: type!, cache, assumeNoEviction: true };
}

/** Makes an absent key sharded, unless someone else creates it first. */
export async function createSharded(key: StoredKey, type: CollectionType, creation: Creation): Promise<void> {
  const [layout] = await Promise.all([tended(key), refuseEviction(key.connection, key.label, creation)]);
  if (!isAbsent(layout)) return;
  await refuseUnfitCreation(layout, type.name, creation.shards);
  const { manifest } = layout;
  await listShardedKey(key, null);
  // A horizon that is not applied has whoever loads the key next give each shard its gate.
  const horizon = { ...NO_HORIZON, number: manifest.horizon.number, isApplied: false };
  const changes = { type: type.name, cache: creation.cache ?? false, horizon, lastShards: null };
  const next = revise(manifest, { phase: 'rest', home: freshGeneration(creation.shards) }, changes);
  await collectorOf(key.connection).withRoom(() => key.swap(layout, next, create));
}
