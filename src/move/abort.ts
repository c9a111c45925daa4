import { onlyKnownOptions } from '../arguments';
import { KeyshardError } from '../errors';
import { destination, hasEnded, type Manifest, mentions } from '../layout/manifest';
import type { Layout, StoredKey } from '../layout/stored-key';
import { hasClosedShard } from '../protocol/finish';
import { beginRevert, revertId } from '../protocol/transitions';
import type { RedisClient } from '../redis/client';
import { assertExists, onKey } from './on-key';
import { typeOfLayout } from './plan/plan';
import { shortageOfAbort } from './plan/resume';
import { finishUnderNewNames } from './runner/renamed';
import { type Decision, Runner } from './runner/runner';
import type { Observers } from './runner/supervisor';

export interface AbortOptions extends Observers {
  /** Do not wait for replicas. A failover during the abort may then lose data from before the move. */
  ignoreReplicas?: boolean;
}

export interface AbortResult {
  /** False if no move was under way. */
  aborted: boolean;
  shards: number;
  /** Old copies that `cleanupKey` would free, such as the aborted move's partial one. */
  copiesAwaitingCleanup: number;
}

/** Takes a moving key back to its old layout, with every write. It needs no help from the runner. */
export function abortMove(
  client: RedisClient,
  key: string | Buffer,
  options: AbortOptions = {},
): Promise<AbortResult> {
  return onKey(client, key, async (stored) => {
    onlyKnownOptions('abortMove', options, ['ignoreReplicas', 'signal', 'onProgress', 'onNotice']);
    return abortStoredKey(stored, options);
  });
}

export function abortStoredKey(key: StoredKey, options: AbortOptions): Promise<AbortResult> {
  /** The target of the move that this call set out to abort. It never touches a later move. */
  let moveId: string | undefined;
  return new Runner(key, options).drive(async (layout): Promise<Decision<AbortResult>> => {
    const { manifest } = layout;
    assertExists(layout);
    const place = destination(manifest);
    const shards = place?.shards ?? 1;
    moveId ??= currentMoveId(manifest);
    if (moveId === undefined) return endedIn(layout, { aborted: false });

    if (manifest.phase !== 'rest' && place!.id === revertId(moveId)) return 'advance';
    // A drain's source has the id `revertId(moveId)` from the start. So that id in the manifest shows an abort only if
    // the move is no longer copying.
    const isCopying = manifest.phase === 'copying' && manifest.target.id === moveId;
    // Renames may have taken the move to other names. Their aborts must end too, even if this key's own has.
    const renamed = isCopying ? undefined : await finishUnderNewNames(key, { options, onlyAborts: true });
    if (!isCopying && mentions(manifest, revertId(moveId))) return endedIn(layout, { aborted: true });
    if (renamed) return endedIn(renamed.layout, { aborted: true });
    const wasFlushed = !mentions(manifest, moveId);
    const wasDeleted = hasEnded(manifest, moveId) || hasEnded(manifest, revertId(moveId));
    if (wasFlushed || wasDeleted) return endedIn(layout, { aborted: false });

    if (!isCopying || (!manifest.drains && (await hasClosedShard(layout, manifest.target)))) {
      const finish = key.command('split', `--shards ${shards}`);
      throw new KeyshardError(
        'MOVE_REFUSED',
        `It is too late to abort: the move of ${key.label} is verified. Finish it with ${finish}, then split it back.`,
      );
    }
    const mustCarryAll = manifest.drains || manifest.frees;
    const shortage = mustCarryAll && (await shortageOfAbort(key, manifest, typeOfLayout(layout)));
    if (shortage) {
      const finish = key.command('split', `--shards ${shards}`);
      throw new KeyshardError(
        'MOVE_REFUSED',
        `The move of ${key.label} was not aborted: ${shortage} Or finish it, with ${finish}.`,
      );
    }
    await beginRevert(layout, manifest);
    return 'look again';
  });
}

function endedIn({ manifest }: Layout, { aborted }: { aborted: boolean }): Decision<AbortResult> {
  const shards = destination(manifest)?.shards ?? 1;
  return { result: { aborted, shards, copiesAwaitingCleanup: manifest.retired.length } };
}

/** The id of the move that is under way or being aborted, which is the id of its target generation. */
function currentMoveId(manifest: Manifest): string | undefined {
  switch (manifest.phase) {
    case 'rest':
      return undefined;
    case 'copying':
      return manifest.target.id;
    case 'reverting':
      return manifest.source.id;
    case 'closing': {
      // The end of an abort has two outgoing generations: the move's source, then its target.
      const [, abortedTarget] = manifest.outgoing;
      return (abortedTarget ?? manifest.home).id;
    }
  }
}
