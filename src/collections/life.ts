import { isDraining, isUndoingACopy, type MovingManifest, restsOnPlain } from '../layout/manifest';
import type { Layout, StoredKey } from '../layout/stored-key';
import { collectionType } from '../protocol/collection-types';
import { markFieldTtls } from '../protocol/field-ttls';
import { noteLayout } from '../protocol/listing';
import { Move, staleLayout } from '../protocol/move';
import { replyAfterUpgrade } from '../protocol/old-expiry';
import { onFence } from '../protocol/resting-scripts';
import { beginDeletion, beginRenewal } from '../protocol/switching';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { relaying } from '../redis/script';
import { assertCurrent, fenceStartOf } from './checks';
import { Collection } from './collection';
import { deleteInsteadOfExpiring } from './emptiness';
import { LEASE_MS, NOT_LOADED, peekLayout, reloadLayout } from './layout-cache';
import type { LiveKey } from './live-key';
import { placementOf } from './placement-of';
import { unlessRefused } from './refused-layout';

// Whether a key exists, and for how long.

/** TTL's replies for a key that does not exist, and for one that does not expire. */
export const NO_KEY = -2;
const NO_TTL = -1;

/** A command of the EXPIRE family, or PERSIST. `args` follow the key. */
export interface TtlChange {
  readonly name: Keyword;
  readonly args: readonly Bytes[];
}

function collectionIn({ key, manifest }: Layout): Collection {
  return new Collection(key.connection, key.name, collectionType(manifest.type)!);
}

/**
 * Whether a sharded key has no elements. Rejects with a refusal if the layout has changed, since the key may then be of
 * another type.
 */
export async function isEmptyKey(layout: Layout): Promise<boolean> {
  const [looksEmpty] = await Promise.all([placementOf(layout).isEmpty(), assertCurrent(layout)]);
  if (!looksEmpty || !isUndoingACopy(layout.manifest)) return looksEmpty;
  // During a revert, only a count can confirm it.
  return (await collectionIn(layout).length()) === 0;
}

/** Resolves to the reply of `onFence`. */
async function runOnFence(layout: Layout, { name, args }: TtlChange): Promise<number[]> {
  const { connection, names, name: key } = layout.key;
  const outcome = await connection.run<number[]>(
    relaying(onFence, name),
    names.slot,
    [key],
    [fenceStartOf(layout), name, ...args],
  );
  return outcome.map(Number);
}

/** As TYPE. */
export function typeOfKey(key: LiveKey): Promise<string> {
  return key.follow('read', async (layout) => {
    if (!layout) return key.sendIfPlain<string>('TYPE');
    return (await isEmptyKey(layout)) ? 'none' : layout.manifest.type!;
  });
}

/** As TTL, PTTL, EXPIRETIME or PEXPIRETIME. */
export function readTtl(key: LiveKey, name: Keyword): Promise<number> {
  return key.follow('read', async (layout) => {
    if (!layout) return Number(await key.sendIfPlain(name));
    const [reply] = await runOnFence(layout, { name, args: [] });
    const mayBeEmpty = reply === NO_TTL || layout.manifest.fieldTtls;
    if (mayBeEmpty && (await isEmptyKey(layout))) return NO_KEY;
    if (reply !== NO_TTL) return reply!;
    return (await replyAfterUpgrade(layout, name)) ?? NO_TTL;
  });
}

/** As UNLINK. The shards are fenced before it returns. */
export function removeKey(key: LiveKey): Promise<number> {
  return key.follow('shrink', async (layout) => {
    if (!layout) return Number(await key.sendIfPlain('UNLINK'));
    const existed = !(await isEmptyKey(layout));
    if (!(await beginDeletion(layout))) throw staleLayout();
    // Loading the layout finishes the deletion.
    await key.reload();
    return Number(existed);
  });
}

/** Fences every shard that the key had before its move. Resolves to false if the move has gone on to another phase. */
async function fenceOldShards(layout: Layout, manifest: MovingManifest): Promise<boolean> {
  const move = new Move(layout, manifest, collectionType(manifest.type)!);
  const visit: Promise<unknown> = move.isReverting ? move.tallies() : move.sourceSizes();
  return (await unlessRefused(layout, visit)) !== undefined;
}

/**
 * Makes every other client load the layout again. Otherwise each would go by the TTL that it last saw, for up to
 * LEASE_MS.
 *
 * At rest, a renewal gives the shards new names. During a move, clients that know of the move check the key with each
 * call, so it is enough to fence the old shards against the clients that do not. A drain fenced them as it began.
 */
async function turnAwayCachedLayouts(key: LiveKey): Promise<void> {
  for (;;) {
    const layout = await key.reload();
    const { manifest } = layout;
    if (restsOnPlain(manifest) || manifest.phase === 'closing' || isDraining(manifest)) return;
    if (manifest.phase !== 'rest') {
      if (await fenceOldShards(layout, manifest)) return;
    } else if (await beginRenewal(layout, manifest.home!)) {
      // Loading the layout finishes the renewal.
      await key.reload();
      return;
    }
  }
}

/**
 * Does what has to follow a change of the fence's TTL. `outcome` is the reply of `onFence`. Extending a TTL needs no
 * work on the shards. Resolves to false if the key was empty, and so has been deleted instead of keeping its new TTL.
 */
export async function followTtlChange(key: LiveKey, layout: Layout, outcome: number[]): Promise<boolean> {
  const [, before, leftMs, deadline] = outcome as [number, number, number, number];
  if (leftMs === before) return true;
  await noteLayout(layout, leftMs === NO_TTL ? null : Math.max(0, deadline));
  if (leftMs === NO_TTL) {
    await key.reload();
    return true;
  }
  const isFirstTtl = before === NO_TTL;
  const wasCut = isFirstTtl || leftMs + 1 < before;
  if (wasCut && leftMs < LEASE_MS) {
    await turnAwayCachedLayouts(key);
    return true;
  }
  if (!isFirstTtl && !layout.manifest.fieldTtls) return true;
  return !(await deleteInsteadOfExpiring(layout.key));
}

/**
 * Records in a sharded key's manifest that a field has just been given a TTL. It never rejects, because the command
 * that gave the TTL has been applied.
 */
export async function noteFieldTtls(key: StoredKey): Promise<void> {
  const { connection, name } = key;
  const known = peekLayout(connection, name);
  if (known === null || (known !== NOT_LOADED && known.manifest.fieldTtls)) return;
  await markFieldTtls(key)
    .then(() => reloadLayout(connection, name))
    .catch(() => undefined);
}

/** Runs a TTL command on a sharded key's fence, and resolves to its reply. */
export async function changeFenceTtl(key: LiveKey, layout: Layout, change: TtlChange): Promise<number> {
  const outcome = await runOnFence(layout, change);
  return (await followTtlChange(key, layout, outcome)) ? outcome[0]! : 0;
}

/** Runs a TTL command on a key in any layout, and resolves to its reply. */
export function changeTtl(key: LiveKey, change: TtlChange): Promise<number> {
  return key.follow('shrink', async (layout) => {
    if (!layout) return Number(await key.sendIfPlain(change.name, change.args));
    // A key with a TTL is deleted as soon as a command empties it. So it can be empty only if its fields expired.
    const mayBeEmpty = !layout.ttl || layout.manifest.fieldTtls;
    if (mayBeEmpty && (await isEmptyKey(layout))) return 0;
    return changeFenceTtl(key, layout, change);
  });
}
