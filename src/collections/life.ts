import { restsOnPlain } from '../layout/manifest';
import type { Layout, StoredKey } from '../layout/stored-key';
import { collectionType } from '../protocol/collection-types';
import { noteLayout } from '../protocol/listing';
import { isRefusal, Move, staleLayout } from '../protocol/move';
import { onFence } from '../protocol/resting-scripts';
import { beginDeletion, beginRenewal } from '../protocol/switching';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { assertCurrent, fenceStartOf } from './checks';
import { Collection } from './collection';
import { deleteIfEmpty } from './emptiness';
import { LEASE_MS, reloadLayout } from './layout-cache';
import type { LiveKey } from './live-key';
import { placementOf } from './placement-of';

// Whether a key exists, and for how long.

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

/** It rejects with a refusal if the layout has changed, since the type may have too. */
export async function isEmptyKey(layout: Layout): Promise<boolean> {
  const [answer] = await Promise.all([placementOf(layout).isEmpty(), assertCurrent(layout)]);
  return answer && (layout.manifest.phase !== 'reverting' || (await collectionIn(layout).length()) === 0);
}

async function runOnFence(layout: Layout, { name, args }: TtlChange): Promise<number[]> {
  const { connection, names, name: key } = layout.key;
  return (
    await connection.run<number[]>(onFence, names.slot, [key], [fenceStartOf(layout), name, ...args])
  ).map(Number);
}

/** As TYPE. */
export function typeOfKey(key: LiveKey): Promise<string> {
  return key.follow('read', async (layout) =>
    layout ? ((await isEmptyKey(layout)) ? 'none' : layout.manifest.type!) : key.sendIfPlain<string>('TYPE'),
  );
}

/** As TTL, PTTL, EXPIRETIME or PEXPIRETIME. */
export function readTtl(key: LiveKey, name: Keyword): Promise<number> {
  return key.follow('read', async (layout) => {
    if (!layout) return Number(await key.sendIfPlain(name));
    const [reply] = await runOnFence(layout, { name, args: [] });
    return reply === NO_TTL && (await isEmptyKey(layout)) ? NO_KEY : reply!;
  });
}

/** As UNLINK. The shards are fenced before it returns. */
export function removeKey(key: LiveKey): Promise<number> {
  return key.follow('shrink', async (layout) => {
    if (!layout) return Number(await key.sendIfPlain('UNLINK'));
    const existed = !(await isEmptyKey(layout));
    if (!(await beginDeletion(layout))) throw staleLayout();
    await key.reload();
    return Number(existed);
  });
}

/** Other clients go by the TTL that they last saw, for up to LEASE_MS. During a move each call checks the key itself. */
async function turnAwayCachedLayouts(key: LiveKey): Promise<void> {
  for (let layout = await key.reload(); !restsOnPlain(layout.manifest); layout = await key.reload()) {
    const { manifest } = layout;
    if (manifest.phase === 'closing') return;
    if (manifest.phase === 'rest') {
      if (await beginRenewal(layout, manifest.home!)) return void (await key.reload());
    } else {
      // Some may still take it to be at rest.
      const move = new Move(layout, manifest, collectionType(manifest.type)!);
      const fenced = manifest.phase === 'copying' ? move.frozenLengths() : move.tallies();
      if (await fenced.catch((error: unknown) => (isRefusal(error) ? undefined : Promise.reject(error)))) {
        return;
      }
    }
  }
}

/**
 * After a command has changed the fence's TTL, with the `outcome` of `onFence`. A renewal needs nothing more. Resolves
 * to false if the key was empty, and so has been deleted instead of keeping its new TTL.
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
  if (leftMs < LEASE_MS && (isFirstTtl || leftMs + 1 < before)) await turnAwayCachedLayouts(key);
  else if (isFirstTtl) return !restsOnPlain((await deleteIfEmpty(layout.key, true)).manifest);
  return true;
}

export async function changeFenceTtl(key: LiveKey, layout: Layout, change: TtlChange): Promise<number> {
  const outcome = await runOnFence(layout, change);
  return (await followTtlChange(key, layout, outcome)) ? outcome[0]! : 0;
}

/** After a command that was meant to replace a sharded key, which needs no undoing. */
export async function freeIfReplaced(key: StoredKey): Promise<void> {
  const layout = await key.load();
  const { unfinished } = layout;
  if (unfinished && unfinished.phase !== 'switching') {
    await beginDeletion({ ...layout, manifest: unfinished });
  }
  await reloadLayout(key.connection, key.name);
}

export function changeTtl(key: LiveKey, change: TtlChange): Promise<number> {
  return key.follow('shrink', async (layout) => {
    if (!layout) return Number(await key.sendIfPlain(change.name, change.args));
    // A key with a TTL is deleted when it is emptied.
    if (!layout.ttl && (await isEmptyKey(layout))) return 0;
    return changeFenceTtl(key, layout, change);
  });
}
