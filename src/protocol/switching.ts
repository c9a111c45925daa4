import { createHash } from 'node:crypto';
import {
  awaitsReplicas,
  type Common,
  type Dropped,
  freshGeneration,
  type Generation,
  generationsInUse,
  generationsWithData,
  type Horizon,
  lastFew,
  type Manifest,
  NO_HORIZON,
  onDeletion,
  PLAIN,
  type Remains,
  restsOnPlain,
  revise,
  type Switching,
  type Transfer,
} from '../layout/manifest';
import { type Layout, type StoredKey, swapArgs } from '../layout/stored-key';
import { type Bytes, toBuffer } from '../redis/bytes';
import { fanOut, fanOutOver } from '../redis/fan-out';
import { collectorOf } from './collector/collector';
import { beginRename, beginReplacement, endSwitch } from './lifecycle-scripts';
import { leftoversOf, listShardedKey } from './listing';
import { DELETED_FENCE_MS, FENCE_MS } from './lua';
import {
  endShards,
  fatesOf,
  mayBeLostAlone,
  repeatLostTransfers,
  transferShards,
  unconfirmedInto,
} from './shard-transfer';
import { freeGenerations } from './transitions';

// Deleting, replacing and renaming a sharded key. Each is a *switch*: it starts with one swap of the manifest to
// `switching`, and whoever meets that finishes it before going on. So it takes effect at one instant for all clients.

/**
 * How long the fences of a deleted key's shards stay. Several generations mean that the key had a move. A move's
 * scripts check only the shards, and not whether the key exists, so their fences must outlast any process that stalls.
 */
function fenceMsFor(ended: readonly Generation[]): number {
  return ended.length > 1 ? FENCE_MS : DELETED_FENCE_MS;
}

/** A manifest's `dropped`, with some more. */
export function dropping({ dropped }: Common, more: readonly Generation[], fenceMs = FENCE_MS): Dropped[] {
  const added = more.filter(({ id }) => !dropped.some((generation) => generation.id === id));
  return [...dropped, ...added.map((generation) => ({ ...generation, fenceMs }))];
}

function nameInHex(key: StoredKey): string {
  return toBuffer(key.name).toString('hex');
}

/** The renaming of one key's shards into a generation of the same key or another. */
export function transferBetween(from: Layout, old: Generation, to: Layout, next: Generation): Transfer {
  return {
    from: { key: nameInHex(from.key), generation: old },
    to: { key: nameInHex(to.key), generation: next },
  };
}

/** The generation that shards are renamed into. Its id follows from the old one's, as earlier releases expect. */
function successorOf({ id, shards, together }: Generation): Generation {
  const nextId = createHash('sha1').update(id).digest('hex').slice(0, 12);
  return { id: nextId, shards, plain: false, gated: true, together };
}

/**
 * A copy of `horizon` that makes the next client mark every gate again. Its number is higher than that of either
 * argument.
 */
export function toBeApplied(horizon: Horizon, above = horizon): Horizon {
  return { ...horizon, number: Math.max(horizon.number, above.number) + 1, isApplied: false };
}

/** The manifest that starts to delete a key. */
export function deletion(manifest: Manifest): Common & Switching {
  const outgoing = generationsWithData(manifest);
  return revise(
    manifest,
    { phase: 'switching', outgoing, transfer: null, then: PLAIN },
    onDeletion(manifest),
  );
}

export function beginDeletion(layout: Layout): Promise<boolean> {
  return layout.key.swap(layout, deletion(layout.manifest));
}

/** Starts to replace a sharded key by a plain one. Resolves to false if either has changed. */
export async function beginReplacing(layout: Layout, plainKey: Bytes): Promise<boolean> {
  const { key, manifest } = layout;
  const keys = [key.names.companion('incoming'), plainKey];
  const reply = await key.run(beginReplacement, swapArgs(layout, deletion(manifest)), keys);
  return Number(reply) === 1;
}

/** Starts a *renewal*: the shards of a key at rest are renamed into a new generation, which turns away every cached layout. */
export function beginRenewal(
  layout: Layout,
  home: Generation,
  purpose: Pick<Switching, 'unlessEmpty' | 'recovers'> = {},
): Promise<boolean> {
  const { manifest } = layout;
  // A switch that a failover lost may have used the successor's id already.
  const next = purpose.recovers ? freshGeneration(home.shards, home) : successorOf(home);
  const transfer = transferBetween(layout, home, layout, next);
  const phase = {
    phase: 'switching',
    outgoing: [],
    transfer,
    then: { phase: 'rest', home: next },
    ...purpose,
  } as const;
  const changes = { horizon: toBeApplied(manifest.horizon), cleaned: lastFew(...manifest.cleaned, home) };
  return layout.key.swap(layout, revise(manifest, phase, changes));
}

/**
 * Recovers from a deletion or a rename whose swap a failover has lost. Call it when shards refuse a manifest that has
 * not changed. A key at rest gets its shards back if they all still exist. Otherwise the deletion is repeated. Resolves
 * to false if no shard shows such a deletion or rename.
 */
export async function recoverLostSwitch(layout: Layout): Promise<boolean> {
  const { key, manifest } = layout;
  const fatesByGeneration = await fanOutOver(generationsInUse(manifest), (generation) =>
    fatesOf(key, generation),
  );
  const fates = fatesByGeneration.flat();
  if (fates.every((fate) => fate === 'in place')) return false;
  if (manifest.phase === 'rest' && !fates.includes('freed')) {
    await beginRenewal(layout, manifest.home!, { recovers: true });
  } else {
    await beginDeletion(layout);
  }
  return true;
}

/**
 * Starts to rename a key at rest. With `comeback`, the old name is not left free: the remains of the key that had it
 * before are restored there.
 */
export async function beginRenaming(
  from: Layout,
  home: Generation,
  to: Layout,
  { ifAbsent, comeback }: { ifAbsent: boolean; comeback?: Remains },
): Promise<boolean> {
  const { type, cache, fieldTtls, horizon, retired } = from.manifest;
  const next = successorOf(home);
  const transfer = transferBetween(from, home, to, next);
  const earlier = unconfirmedInto(from.manifest, home);
  const leaving = revise(
    from.manifest,
    { phase: 'switching', outgoing: retired, transfer, then: comeback?.phase ?? PLAIN },
    { ...onDeletion(from.manifest), ...(comeback && onComeback(from.manifest, comeback)) },
  );
  const arriving = revise(
    to.manifest,
    {
      phase: 'switching',
      outgoing: generationsWithData(to.manifest),
      transfer,
      then: { phase: 'rest', home: next },
    },
    {
      ...onDeletion(to.manifest),
      type,
      cache,
      fieldTtls,
      horizon: toBeApplied(horizon, to.manifest.horizon),
      lastShards: null,
      unconfirmed: [...to.manifest.unconfirmed, ...(earlier ? [earlier] : [])],
    },
  );
  const args = [
    ...swapArgs(from, leaving),
    ...swapArgs(to, arriving),
    comeback?.deadline ?? -1,
    Number(ifAbsent),
  ];
  await listShardedKey(to.key, from.ttl?.deadline ?? null);
  return Number(await from.key.run(beginRename, args, [to.key.name, to.key.names.manifest])) === 1;
}

/**
 * The changes to a manifest whose remains are restored. Their gates were marked as gone with a higher number, so the
 * new mark's must be higher still.
 */
export function onComeback(manifest: Common, { type, until }: Remains): Partial<Common> {
  const horizon = { ...NO_HORIZON, number: manifest.horizon.number + 2, isApplied: false, safeUntil: until };
  return { type, horizon, remains: null, ended: [], lastShards: null };
}

/**
 * Whether a generation that a switch has just filled is empty. No client writes to it until the switch ends, so this is
 * exact.
 */
async function isEmpty(key: StoredKey, generation: Generation): Promise<boolean> {
  const exists = (shard: number): Promise<number> =>
    key.connection.call('EXISTS', key.names.shard(generation, shard).data);
  const counts = await fanOut(generation.shards, exists);
  return counts.every((count) => Number(count) === 0);
}

/**
 * The transfers that a failover could still lose once this switch has ended. A chain of them is kept as one, from its
 * first name to its last, since the fences between them lead the way.
 */
function unconfirmedAfter(manifest: Common & Switching, key: StoredKey): readonly Transfer[] {
  const { transfer, unconfirmed } = manifest;
  if (!transfer || !mayBeLostAlone(key.connection, transfer)) return unconfirmed;
  const earlier = unconfirmedInto(manifest, transfer.from.generation);
  const others = unconfirmed.filter((other) => other !== earlier);
  const isArriving = transfer.to.key === nameInHex(key);
  return isArriving ? [...others, { from: (earlier ?? transfer).from, to: transfer.to }] : others;
}

/**
 * Turns callers away from generations that have ended, and resolves to the manifest's next `dropped`.
 *
 * On one server it frees them at once, since the replicas get the swap first. On a cluster a failover could lose the
 * swap alone, so the generations are listed as dropped, and their fences stay until the replicas have the swap. If a
 * rename has replaced the key, its data stays as long, since that comes back if the rename is undone.
 */
async function endGenerations(
  key: StoredKey,
  manifest: Common,
  ended: readonly Generation[],
  { isRename }: { isRename: boolean },
): Promise<readonly Dropped[]> {
  const { connection, names } = key;
  if (!connection.isCluster) {
    await freeGenerations(key, ended, fenceMsFor(ended));
    return manifest.dropped;
  }
  const isReplaced = isRename || Number(await connection.call('EXISTS', names.companion('incoming'))) === 1;
  await endShards(key, ended, { keepsData: isReplaced });
  return dropping(manifest, ended, fenceMsFor(ended));
}

/** Takes the steps of a switch that is under way. Several callers may do so at once. */
export async function finishSwitch(layout: Layout, manifest: Common & Switching): Promise<void> {
  const { key } = layout;
  const { connection } = key;
  const { outgoing, transfer, then, unlessEmpty, recovers = false } = manifest;
  await repeatLostTransfers(connection, manifest.unconfirmed);
  const dropped = await endGenerations(key, manifest, outgoing, { isRename: transfer !== null });
  if (transfer) await transferShards(connection, transfer, { followsFences: recovers });
  const unconfirmed = unconfirmedAfter(manifest, key);
  const next = revise(manifest, then, { dropped, unconfirmed });

  if (unlessEmpty && (await isEmpty(key, transfer!.to.generation))) {
    const droppedNext = await endGenerations(key, next, [transfer!.from.generation], { isRename: true });
    await key.swap(layout, { ...deletion(next), dropped: droppedNext });
    return;
  }
  const keys = [key.names.companion('incoming'), key.names.progress];
  await key.swap(layout, next, endSwitch, keys, [Number(restsOnPlain(then))]);
  if (awaitsReplicas(next)) collectorOf(connection).collectSoon(leftoversOf(key));
}
