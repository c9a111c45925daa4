import { isOneServer } from '../layout/hidden-shards';
import { fenceStartFor } from '../layout/kinds';
import {
  type Draining,
  freshGeneration,
  generationsWithData,
  isDraining,
  type Manifest,
  onDeletion,
  type Phase,
  revise,
} from '../layout/manifest';
import { type Layout, StoredKey } from '../layout/stored-key';
import { listShardedKey } from '../protocol/listing';
import { DELETED_FENCE_MS } from '../protocol/lua';
import { staleLayout } from '../protocol/move';
import { leaveNewName } from '../protocol/new-names';
import { dropping, toBeApplied } from '../protocol/switching';
import type { ScriptKey } from '../protocol/together/request';
import { revertId } from '../protocol/transitions';
import { tended } from '../protocol/upkeep';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { fanOutOver } from '../redis/fan-out';
import { whereaboutsIn } from './layout-cache';

// A script that renames a sharded key cannot write a manifest. So before the script runs, the client prepares an
// *arrival* for each sharded key that may end up at a new name: the manifest that the new name would then have.

export type Rename = readonly [from: Bytes, to: Bytes];

/** A drain of the same shape in new generations. As in any drain, the ids of its two ends are related by `revertId`. */
function drainLike({ phase, source, target }: Draining): Draining {
  const { id } = freshGeneration(1);
  const sourceId = phase === 'copying' ? revertId(id) : id;
  const targetId = phase === 'copying' ? id : revertId(id);
  return { phase, drains: true, source: { ...source, id: sourceId }, target: { ...target, id: targetId } };
}

function phaseLike(manifest: Manifest): Phase {
  if (isDraining(manifest)) return drainLike(manifest);
  const { home } = manifest as Extract<Manifest, { phase: 'rest' }>;
  return { phase: 'rest', home: freshGeneration(home!.shards, home!) };
}

/**
 * The manifest that a name gets when a sharded key is renamed to it. `arriving` is the manifest of that key, and
 * `replaced` is the one that the name has now.
 */
function manifestOnArrival(arriving: Manifest, replaced: Manifest): Manifest {
  return revise(replaced, phaseLike(arriving), {
    ...onDeletion(replaced),
    type: arriving.type,
    cache: arriving.cache,
    fieldTtls: arriving.fieldTtls,
    horizon: toBeApplied(arriving.horizon, replaced.horizon),
    lastShards: null,
    dropped: dropping(replaced, generationsWithData(replaced), DELETED_FENCE_MS),
  });
}

/** For each name, the sharded keys that may end up there if `renames` are made in order. */
function originsByName(keys: readonly ScriptKey[], renames: readonly Rename[]): Map<Bytes, Set<Layout>> {
  const layouts = new Map(keys.map(({ name, layout }) => [name, layout]));
  const origins = new Map<Bytes, Set<Layout>>();
  for (const [from, to] of renames) {
    const own = layouts.get(from);
    const arriving = [...(own ? [own] : []), ...(origins.get(from) ?? [])];
    if (arriving.length > 0 && from !== to) {
      origins.set(to, new Set([...(origins.get(to) ?? []), ...arriving]));
    }
  }
  return origins;
}

/**
 * Finds out whether the service limits a script to one slot, unless that is known. If it turns out to, this rejects
 * with a refusal, so that the rename is planned again.
 */
async function learnOfSlots({ connection, names }: StoredKey): Promise<void> {
  if (connection.obeysSlots) return;
  await isOneServer(connection, names);
  if (connection.obeysSlots) throw staleLayout();
}

/**
 * Returns `keys`, with the arrivals added to each name that `renames` may bring a sharded key to. Rejects with a
 * refusal if the layout of such a name has changed.
 */
export function withArrivals(
  connection: Connection,
  keys: readonly ScriptKey[],
  renames: readonly Rename[],
): Promise<ScriptKey[]> {
  const origins = originsByName(keys, renames);
  return fanOutOver(keys, async (key): Promise<ScriptKey> => {
    const arriving = [...(origins.get(key.name) ?? [])];
    if (arriving.length === 0) return key;
    const current = await tended(new StoredKey(connection, key.name));
    if (whereaboutsIn(current)?.stored !== key.layout?.stored) throw staleLayout();
    await learnOfSlots(current.key);
    await listShardedKey(current.key, arriving[0]!.ttl?.deadline ?? null);
    const moving = arriving.filter(({ manifest }) => isDraining(manifest));
    // The new name is left as a hint for the move's runner. Failing to leave it must not fail the application's call.
    await fanOutOver(moving, (layout) => leaveNewName(layout.key, key.name).catch(() => undefined));
    const arrivals = arriving.map(({ stored, manifest }) => ({
      from: fenceStartFor(stored),
      manifest: manifestOnArrival(manifest, current.manifest),
    }));
    return { ...key, renames: { stored: current.stored, arrivals } };
  });
}
