import {
  amend,
  type Common,
  type Copying,
  type Draining,
  freshGeneration,
  type Generation,
  generationsInUse,
  isFreeing,
  lastFew,
  type Manifest,
  type MovingManifest,
  NO_HORIZON,
  PLAIN,
  type Reverting,
  revise,
} from '../layout/manifest';
import type { Layout, StoredKey } from '../layout/stored-key';
import type { Bytes } from '../redis/bytes';
import { fanOut } from '../redis/fan-out';
import { type CollectionType, collectionType } from './collection-types';
import { listShardedKey } from './listing';
import * as scripts from './lifecycle-scripts';
import { FENCE_MS } from './lua';
import { Move } from './move';

// The steps that take a move from one phase to the next. Any process may take any of them, at any time after seeing its
// phase. One that swaps the manifest resolves to false if someone else changed it first.

/** Steps on every shard share the server with live traffic, so few are in flight. */
export const STEPS_IN_FLIGHT = 16;

export interface Publication {
  readonly type: CollectionType;
  readonly target: Generation;
  readonly cache: boolean;
  readonly fieldTtls?: true;
  /** For a copy: it frees its source as it goes. */
  readonly frees?: true;
}

/** Starts a copy from `home`, which is null for a plain key. */
export async function publish(
  layout: Layout,
  home: Generation | null,
  publication: Publication,
): Promise<boolean> {
  const { key, manifest } = layout;
  const { type, target, cache, fieldTtls, frees } = publication;
  const source = home ?? freshGeneration(1);
  // A plain key's manifest may still note a TTL that its old copies have. No shard of this move has one.
  const horizon = home ? manifest.horizon : { ...NO_HORIZON, number: manifest.horizon.number };
  const next = revise(
    manifest,
    { phase: 'copying', source, target, frees },
    { type: type.name, cache, fieldTtls, horizon, lastShards: null },
  );
  if (home) return key.swap(layout, next);
  await listShardedKey(key, layout.ttl?.deadline ?? null);
  const { data, gate, frozen } = key.names.shardKeys(source, 0);
  const script = frees ? scripts.publishFreeingFromPlain : scripts.publishFromPlain;
  return key.swap(layout, next, script, [data, gate, frozen], [type.name as Bytes]);
}

/** The id of the generation that an aborted move goes back to. */
export function revertId(abortedId: string): string {
  return `${abortedId}r`;
}

/**
 * Aborts a move. The new generation's id follows from the aborted one's. So if a failover loses this swap after shards
 * have adopted their origin, repeating it finds the same shards again. A drain only swaps its two ends, since its
 * source has that id already.
 */
export async function beginRevert(layout: Layout, manifest: Common & (Copying | Draining)): Promise<boolean> {
  const { source, target, drains } = manifest;
  if (drains) {
    const turned: Draining = { phase: 'reverting', drains, source: target, target: source };
    return layout.key.swap(layout, revise(manifest, turned));
  }
  const { frees } = manifest;
  // A revert's readers look at the copy's target before its source, so no field may still be freed from the source. A
  // field that passed across between the two reads would be missed.
  if (frees) await new Move(layout, manifest, collectionType(manifest.type)!).stopFreeing(STEPS_IN_FLIGHT);
  const back = { ...source, id: revertId(target.id) };
  const reverting: Reverting = { phase: 'reverting', origin: source, source: target, target: back, frees };
  return layout.key.swap(layout, revise(manifest, reverting));
}

/**
 * How the manifest lists the generations that a move has left. Normally they become old copies. If the move freed them,
 * only their gates remain, so they are listed as dropped, for the collector.
 */
function afterMove(
  manifest: Manifest,
  outgoing: readonly Generation[],
): Pick<Common, 'retired' | 'dropped' | 'cleaned'> {
  const { retired, dropped, cleaned } = manifest;
  if (!isFreeing(manifest)) return { retired: [...retired, ...outgoing], dropped, cleaned };
  const emptied = outgoing.map((generation) => ({ ...generation, fenceMs: FENCE_MS }));
  return { retired, dropped: [...dropped, ...emptied], cleaned: lastFew(...cleaned, ...outgoing) };
}

/** Makes the move's target the key's home. Call it only after the sums have been found equal, or the sources empty. */
export function commit(layout: Layout, manifest: MovingManifest): Promise<boolean> {
  const { key } = layout;
  const { source, target, frees } = manifest;
  const outgoing = manifest.phase === 'reverting' ? [manifest.origin, source] : [source];
  if (!target.plain) {
    return key.swap(layout, revise(manifest, { phase: 'closing', home: target, outgoing, frees }));
  }

  const { data, gate, touched, count } = key.names.shardKeys(target, 0);
  const left = afterMove(manifest, outgoing);
  const next = revise(manifest, PLAIN, { ...left, cleaned: lastFew(...left.cleaned, target) });
  return key.swap(layout, next, scripts.restOnPlain, [data, gate, touched, count]);
}

/** Makes a shard of a committed move ready for native commands. */
export async function closeShard(key: StoredKey, home: Generation, shard: number): Promise<void> {
  const { slot, data, gate, touched, count } = key.names.shardKeys(home, shard);
  await key.connection.run(scripts.close, slot, [data, gate, touched, count]);
}

/** Ends a move that has left `outgoing`. Call it only after every shard is closed. */
export function comeToRest(
  layout: Layout,
  home: Generation,
  outgoing: readonly Generation[],
): Promise<boolean> {
  const { key, manifest } = layout;
  return key.swap(layout, revise(manifest, { phase: 'rest', home }, afterMove(manifest, outgoing)));
}

/** Frees every shard, and leaves fences that stay for `fenceMs`. */
export async function freeGenerations(
  key: StoredKey,
  generations: readonly Generation[],
  fenceMs: number,
  inFlight?: number,
): Promise<void> {
  for (const generation of generations) {
    const cleanShard = (shard: number): Promise<unknown> => {
      const { slot, data, gate, frozen, touched, count } = key.names.shardKeys(generation, shard);
      return key.connection.run(scripts.clean, slot, [data, gate, frozen, touched, count], [fenceMs]);
    };
    await fanOut(generation.shards, cleanShard, inFlight);
  }
}

/** Frees the retired generations and any remains, and takes them off the list. */
export async function cleanRetired(layout: Layout): Promise<boolean> {
  const { key, manifest } = layout;
  const { retired, remains } = manifest;
  // Remains become old copies in a step of their own, so that nobody restores what is half freed.
  if (remains) {
    const allRetired = [...retired, ...generationsInUse(remains.phase)];
    return key.swap(layout, amend(manifest, { remains: null, retired: allRetired }));
  }
  await freeGenerations(key, retired, FENCE_MS, STEPS_IN_FLIGHT);
  const cleaned = lastFew(...manifest.cleaned, ...retired);
  return key.swap(layout, amend(manifest, { retired: [], cleaned }));
}
