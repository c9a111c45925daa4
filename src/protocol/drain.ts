import { fenceStartFor } from '../layout/kinds';
import {
  type Common,
  type Draining,
  type Generation,
  lastFew,
  type Manifest,
  NO_HORIZON,
  PLAIN,
  revise,
} from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import type { Bytes } from '../redis/bytes';
import type { Arg } from '../redis/command';
import { START } from '../redis/cursor-walk';
import type { CollectionType } from './collection-types';
import { listShardedKey } from './listing';
import { DELETED_FENCE_MS } from './lua';
import { deletion, dropping, toBeApplied, transferBetween } from './switching';
import * as scripts from './together/drain-scripts';
import { keysThatWaitForTheSlot } from './together/request';
import { type Publication, revertId } from './transitions';

// A move in place, or *drain*, is for shards that one script can reach. Each step takes a batch out of the source and
// puts it in the target, so every element is in exactly one part at every instant. An abort swaps the two ends.
//
// No client ever sends a command straight to a shard of either end: the source gets new names as the drain begins.
// Each function here resolves to false, or rejects with a refusal, if the key has changed.

type DrainingManifest = Common & Draining;

/** Where the next step starts. It only saves time: any position is safe. */
export interface DrainPosition {
  readonly shard: number;
  readonly cursor: Bytes;
}

export interface DrainStep {
  readonly position: DrainPosition;
  readonly moved: number;
  readonly bytes: number;
}

export const START_OF_DRAIN: DrainPosition = { shard: 0, cursor: START };

/**
 * The source of a drain into `target`: a generation in the key's slot, with as many shards as `home`, or with one for a
 * plain key. It has the id that an abort goes back to, so an abort only has to swap the two ends.
 */
function sourceFor(home: Generation | null, target: Generation): Generation {
  const id = revertId(target.id);
  if (!home) return { id, shards: 1, plain: true, gated: true };
  return { id, shards: home.shards, plain: false, gated: true, together: true };
}

/** Starts a drain from `home`, which is null for a plain key. */
export async function beginDrain(
  layout: Layout,
  home: Generation | null,
  { type, target, cache, fieldTtls }: Publication,
): Promise<boolean> {
  const { key, manifest } = layout;
  const source = sourceFor(home, target);
  const draining: Draining = { phase: 'copying', drains: true, source, target };
  const changes = { type: type.name, cache, fieldTtls, lastShards: null };
  if (home) {
    const transfer = transferBetween(layout, home, layout, source);
    const phase = { phase: 'switching', outgoing: [], transfer, then: draining } as const;
    return key.swap(
      layout,
      revise(manifest, phase, { ...changes, cleaned: lastFew(...manifest.cleaned, home) }),
    );
  }
  await listShardedKey(key, layout.ttl?.deadline ?? null);
  const horizon = { ...NO_HORIZON, number: manifest.horizon.number };
  const next = revise(manifest, draining, { ...changes, horizon });
  const keys = [key.names.shard(source, 0).data];
  return key.swap(layout, next, scripts.publishFromPlain, keys, [type.name as Bytes]);
}

/** The prefix and the shard count of the source, and then of the target. */
function bothEnds({ key }: Layout, { source, target }: Draining): Arg[] {
  return [key.names.prefixOf(source), source.shards, key.names.prefixOf(target), target.shards];
}

/** The name of the key that counts a source's empty shards. */
function emptyShardsOf({ key }: Layout, source: Generation): Bytes {
  return key.names.shardKeys(source, 0).count;
}

/** Moves about `count` elements. The drain is complete once the position is past the source's last shard. */
export async function takeStep(
  layout: Layout,
  manifest: DrainingManifest,
  type: CollectionType,
  step: { from: DrainPosition; count: number; mayBeLarge: boolean },
): Promise<DrainStep> {
  const { connection, name, names } = layout.key;
  const { from, count, mayBeLarge } = step;
  const keys = [name, emptyShardsOf(layout, manifest.source), ...keysThatWaitForTheSlot(connection, names)];
  const args = [
    fenceStartFor(layout.stored),
    ...bothEnds(layout, manifest),
    from.shard,
    from.cursor,
    count,
    Number(mayBeLarge),
  ];
  const [shard, cursor, moved, bytes] = await connection.run<[number, Bytes, number, number]>(
    scripts.stepFor(type),
    names.slot,
    keys,
    args,
  );
  return { position: { shard: Number(shard), cursor }, moved: Number(moved), bytes: Number(bytes) };
}

function manifestAfter(manifest: DrainingManifest): Manifest {
  const { phase, source, target, horizon } = manifest;
  // A move's id is that of its first target, and a runner that wakes up late looks for it in `cleaned`.
  const cleaned = [...(phase === 'reverting' ? [source] : []), ...(target.plain ? [target] : [])];
  const changes = {
    cleaned: lastFew(...manifest.cleaned, ...cleaned),
    // The source's shards are gone, but they may have gates.
    dropped: dropping(manifest, source.plain ? [] : [source], DELETED_FENCE_MS),
  };
  if (target.plain) return revise(manifest, PLAIN, changes);
  return revise(manifest, { phase: 'rest', home: target }, { ...changes, horizon: toBeApplied(horizon) });
}

/** Makes the target the key's home, if the source is empty. */
export function endDrain(layout: Layout, manifest: DrainingManifest): Promise<boolean> {
  const { key } = layout;
  const { source, target } = manifest;
  const args: Arg[] = [
    emptyShardsOf(layout, source),
    source.shards,
    emptyShardsOf(layout, target),
    target.plain ? key.names.shard(target, 0).data : '',
  ];
  const keys = keysThatWaitForTheSlot(key.connection, key.names);
  return key.swap(layout, manifestAfter(manifest), scripts.endDrain, keys, args);
}

/** Starts to delete a draining key, if it has no elements. */
export function beginDeletionIfEmpty(layout: Layout, manifest: DrainingManifest): Promise<boolean> {
  const { key } = layout;
  const keys = keysThatWaitForTheSlot(key.connection, key.names);
  return key.swap(layout, deletion(manifest), scripts.swapIfEmpty, keys, bothEnds(layout, manifest));
}
