import { hasCode } from '../errors';
import { kindOf } from '../layout/kinds';
import {
  type Closing,
  type Common,
  isDraining,
  isMoving,
  type MovingManifest,
  restsOnPlain,
} from '../layout/manifest';
import { type Layout, StoredKey } from '../layout/stored-key';
import { Barrier } from '../protocol/barrier';
import { collectionType } from '../protocol/collection-types';
import { beginDeletionIfEmpty } from '../protocol/drain';
import { finishClosing, finishRevert } from '../protocol/finish';
import { finishFreeingRevert } from '../protocol/freeing';
import { isRefusal, Move } from '../protocol/move';
import { MoveReader } from '../protocol/move-reader';
import { isReadOnlyError } from '../protocol/read-only';
import { beginRenewal } from '../protocol/switching';
import { beginRevert } from '../protocol/transitions';
import { tended } from '../protocol/upkeep';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { sharingNextRun } from '../redis/shared-runs';
import { Draining } from './draining';
import { HomeShards } from './home-shards';
import { reloadLayout } from './layout-cache';
import { MovingParts } from './moving-parts';
import type { Effect } from './placement';
import { unlessRefused } from './refused-layout';

// Redis deletes a key when its last element goes. A sharded key's fence outlives its elements, so keyshard has to
// delete the key itself.

const deletions = sharingNextRun<Layout>();
const looksBeforeWrites = sharingNextRun<void>();

function partsOf(layout: Layout): MovingParts | HomeShards | Draining {
  const { manifest } = layout;
  const type = collectionType(manifest.type)!;
  if (!isMoving(manifest)) return new HomeShards(layout, manifest.home!, type);
  if (manifest.drains) return new Draining(layout, manifest.target.id, type);
  return new MovingParts(new MoveReader(layout, manifest, type));
}

/** False if the key has an element. True proves nothing, since a write may come at any moment. */
function looksEmpty(layout: Layout): Promise<boolean> {
  return partsOf(layout).isEmpty();
}

/** Takes a moving key one step towards rest, the quick way: a copy is aborted. */
async function stepToRest(layout: Layout, manifest: MovingManifest | (Common & Closing)): Promise<void> {
  const { key } = layout;
  // No old element is left for a failover to lose, so nobody waits for the replicas.
  const barrier = Barrier.waived(key);
  if (manifest.phase === 'copying') {
    await beginRevert(layout, manifest);
  } else if (manifest.phase === 'reverting') {
    const finish = manifest.frees ? finishFreeingRevert : finishRevert;
    await finish(layout, new Move(layout, manifest, collectionType(manifest.type)!), barrier);
  } else {
    await finishClosing(layout, manifest, barrier);
  }
}

async function attemptDeletion(layout: Layout): Promise<'done' | 'again'> {
  const { key, manifest } = layout;
  const mayBeEmpty = await unlessRefused(layout, looksEmpty(layout));
  if (mayBeEmpty === undefined) return 'again';
  if (!mayBeEmpty) return 'done';
  if (isDraining(manifest)) {
    if (!(await beginDeletionIfEmpty(layout, manifest))) return 'again';
  } else if (manifest.phase === 'rest') {
    // A renewal renames the shards, which turns all writers away for a moment. Only then is the key surely empty.
    if (!(await beginRenewal(layout, manifest.home!, { unlessEmpty: true }))) return 'again';
  } else {
    await stepToRest(layout, manifest);
    return 'again';
  }
  await tended(key);
  return 'done';
}

/**
 * Deletes a sharded key if it is empty, and resolves to its layout after that. With `onlyWithTtl` a key without a TTL
 * is left alone, so that a queue which drains stays sharded.
 */
export function deleteIfEmpty(key: StoredKey, { onlyWithTtl = false } = {}): Promise<Layout> {
  const reload = (): Promise<Layout> => reloadLayout(key.connection, key.name);
  return deletions(key.connection, `${onlyWithTtl} ${key.name}` as Bytes, async () => {
    for (;;) {
      const layout = await reload();
      if (restsOnPlain(layout.manifest) || (onlyWithTtl && !layout.ttl)) return layout;
      try {
        if ((await attemptDeletion(layout)) === 'done') break;
      } catch (error) {
        if (!isRefusal(error)) throw error;
      }
    }
    return reload();
  });
}

/**
 * Deletes the key if it has a TTL and a removal has just taken its last element. It never rejects, because that removal
 * has been applied.
 */
export async function deleteAfterLastRemoval(layout: Layout): Promise<void> {
  const { key, manifest } = layout;
  if (restsOnPlain(manifest)) return;
  const leftMs = await key.connection.call<number>('PTTL', key.name).catch(() => 0);
  if (Number(leftMs) < 0) return;
  const mayBeEmpty = await looksEmpty(layout).catch(() => true);
  if (mayBeEmpty) await deleteIfEmpty(key, { onlyWithTtl: true }).catch(() => undefined);
}

/**
 * Whether the key has a TTL, and may have been emptied by its fields' TTLs. Redis would have deleted such a key, so a
 * write must check first: otherwise the new fields would inherit the old key's TTL.
 */
export function mayHaveExpiredAway({ manifest, ttl }: Layout): boolean {
  return manifest.fieldTtls === true && ttl !== null;
}

/**
 * Before a write that may add elements: deletes the key if its fields' TTLs have emptied it. Undefined if the call has
 * nothing to wait for. The calls that do wait go on in the order in which they asked.
 */
export function deletingIfExpiredAway(layout: Layout, effect: Effect): Promise<void> | undefined {
  if (effect !== 'grow' || !mayHaveExpiredAway(layout)) return undefined;
  return looksBeforeWrites(layout.key.connection, layout.key.name, () => deleteAfterLastRemoval(layout));
}

/** For a key that has just been given a TTL. Resolves to whether it was empty, and so has been deleted instead. */
export async function deleteInsteadOfExpiring(key: StoredKey): Promise<boolean> {
  const { manifest, ttl } = await deleteIfEmpty(key, { onlyWithTtl: true });
  // A key that a merge has made plain meanwhile has kept its TTL.
  return restsOnPlain(manifest) && !ttl;
}

/** A key's layout, after an attempt to free its name for a call of another type. */
export interface Way {
  readonly layout: Layout;
  /** The key is empty but still sharded, since a replica cannot delete it. A read must take it for absent. */
  readonly countsAsAbsent: boolean;
}

/** As `deleteIfEmpty`, for a call of another type. A call that only reads is not failed by a replica. */
export async function makeWay(key: StoredKey, { writes }: { writes: boolean }): Promise<Way> {
  try {
    return { layout: await deleteIfEmpty(key), countsAsAbsent: false };
  } catch (error) {
    if (writes || !isReadOnlyError(error)) throw error;
  }
  const layout = await reloadLayout(key.connection, key.name);
  if (restsOnPlain(layout.manifest)) return { layout, countsAsAbsent: false };
  const length = await unlessRefused(layout, partsOf(layout).length());
  return length === undefined ? makeWay(key, { writes }) : { layout, countsAsAbsent: length === 0 };
}

/**
 * For the wrappers of other types. Runs `work`, and if that fails on a sharded key that turns out to be empty, deletes
 * the key and runs `work` again.
 *
 * A replica cannot delete the key, so a read passes `ifAbsent`, which gives the result there. `ifAbsent` is called with
 * a name at which there is no key.
 */
export function onceNameIsFree<Result>(
  connection: Connection,
  key: Bytes,
  work: () => Promise<Result>,
  ifAbsent?: (absentName: Bytes) => Result | Promise<Result>,
): Promise<Result> {
  return work().catch(async (error: unknown) => {
    const isSharded = hasCode(error, 'WRONG_TYPE') && (await kindOf(connection, key)) === 'sharded key';
    if (!isSharded) throw error;
    const { layout, countsAsAbsent } = await makeWay(new StoredKey(connection, key), { writes: !ifAbsent });
    if (countsAsAbsent) return ifAbsent!(layout.key.names.absent);
    if (!restsOnPlain(layout.manifest)) throw error;
    return work();
  });
}
