import { hasCode } from '../errors';
import { kindOf } from '../layout/kinds';
import { restsOnPlain } from '../layout/manifest';
import { type Layout, StoredKey } from '../layout/stored-key';
import { Barrier } from '../protocol/barrier';
import { collectionType } from '../protocol/collection-types';
import { finishClosing, finishRevert } from '../protocol/finish';
import { isRefusal, Move } from '../protocol/move';
import { beginRenewal } from '../protocol/switching';
import { beginRevert } from '../protocol/transitions';
import { tended } from '../protocol/upkeep';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { sharingNextRun } from '../redis/shared-runs';
import { reloadLayout } from './layout-cache';
import { placementOf } from './placement-of';

const deletions = sharingNextRun<Layout>();

/** Takes one step towards rest, the quick way: a copy is aborted. */
async function stepToRest(layout: Layout): Promise<void> {
  const { key, manifest } = layout;
  if (manifest.phase === 'copying') return void (await beginRevert(layout, manifest));
  // No old element is left for a failover to lose, so nobody waits for the replicas.
  const barrier = new Barrier(key, undefined, true);
  if (manifest.phase === 'closing') await finishClosing(layout, manifest, barrier);
  else if (manifest.phase === 'reverting') {
    await finishRevert(layout, new Move(layout, manifest, collectionType(manifest.type)!), barrier);
  }
}

async function attemptDeletion(layout: Layout): Promise<'done' | 'again'> {
  const { key, manifest } = layout;
  if (!(await placementOf(layout).isEmpty())) return 'done';
  if (manifest.phase !== 'rest') await stepToRest(layout);
  // A write may come at any moment, so only fences can show that the key is empty.
  else if (await beginRenewal(layout, manifest.home!, { unlessEmpty: true })) {
    return tended(key).then(() => 'done');
  }
  return 'again';
}

/**
 * Deletes a sharded key if it is empty, and resolves to its layout. Without a TTL an empty key is left alone
 * until its name is wanted, so that a queue which drains stays sharded.
 */
export function deleteIfEmpty(key: StoredKey, onlyWithTtl = false): Promise<Layout> {
  const reload = (): Promise<Layout> => reloadLayout(key.connection, key.name);
  return deletions(key.connection, `${onlyWithTtl} ${key.name}` as Bytes, async () => {
    for (let layout = await reload(); ; layout = await reload()) {
      if (restsOnPlain(layout.manifest) || (onlyWithTtl && !layout.ttl)) return layout;
      const outcome = await attemptDeletion(layout).catch((error: unknown) =>
        isRefusal(error) ? 'again' : Promise.reject(error),
      );
      if (outcome === 'done') return reload();
    }
  });
}

/** After a removal that may have been the last. That has been applied, so no failure here is its own. */
export async function deleteIfEmptied(layout: Layout): Promise<void> {
  const { key, manifest } = layout;
  if (restsOnPlain(manifest)) return;
  const leftMs = await key.connection.call<number>('PTTL', key.name).catch(() => 0);
  if (Number(leftMs) < 0) return;
  if (
    await placementOf(layout)
      .isEmpty()
      .catch(() => true)
  ) {
    await deleteIfEmpty(key, true).catch(() => undefined);
  }
}

/** Runs `work` again if a sharded key was in its way that turns out to be empty. For the wrappers of other types. */
export function onceNameIsFree<Result>(
  connection: Connection,
  key: Bytes,
  work: () => Promise<Result>,
): Promise<Result> {
  return work().catch(async (error: unknown) => {
    const isSharded = hasCode(error, 'WRONG_TYPE') && (await kindOf(connection, key)) === 'sharded key';
    if (isSharded && restsOnPlain((await deleteIfEmpty(new StoredKey(connection, key))).manifest)) {
      return work();
    }
    throw error;
  });
}
