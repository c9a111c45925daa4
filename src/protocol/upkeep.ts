import { setTimeout as sleep } from 'node:timers/promises';
import { KeyshardError } from '../errors';
import { isDraining, restsOnPlain } from '../layout/manifest';
import type { Layout, LoadOptions, StoredKey } from '../layout/stored-key';
import { unlessLocked } from '../pacing/lock';
import { bury } from './burial';
import { openGates } from './gates';
import { liftHorizon, mayHaveLostShards, outlivesShards, upgradeDeadline } from './old-expiry';
import { isReadOnlyError } from './read-only';
import { beginDeletion, finishSwitch } from './switching';

// A raw command, an expiry, an earlier release or a killed process may leave a key with work to be done: a *chore*.
// Whoever loads the key's layout does it.

type Chore = () => Promise<unknown>;

/** How long a call on a replica waits for a chore that it cannot do without, and that only the primary can do. */
const REPLICA_WAIT_MS = 2000;
const REPLICA_POLL_MS = 10;

function choreOf(layout: Layout): Chore | undefined {
  const { unfinished, manifest } = layout;
  if (unfinished?.phase === 'switching') return () => finishSwitch(layout, unfinished);
  if (unfinished) return () => bury(layout, unfinished);

  const shardsHaveTtl = typeof manifest.horizon.at === 'number';
  if (restsOnPlain(manifest) || (manifest.horizon.isApplied && !shardsHaveTtl)) return undefined;
  if (manifest.format === 1) return () => upgradeDeadline(layout);
  return async () => {
    if (await mayHaveLostShards(layout)) return beginDeletion(layout);
    return shardsHaveTtl ? liftHorizon(layout) : openGates(layout);
  };
}

/** Whether calls would be right even if the layout's chore were left undone. */
function choreCanWait(layout: Layout): boolean {
  const { unfinished, manifest } = layout;
  if (unfinished) return unfinished.phase !== 'switching';
  return manifest.format > 1 && !outlivesShards(layout);
}

/** Does chores until none is left. Resolves to undefined instead if another process has the key's upkeep lock. */
function doChores(key: StoredKey): Promise<Layout | undefined> {
  return unlessLocked(key.connection, key.names.companion('upkeep'), async () => {
    for (;;) {
      const layout = await key.load();
      const chore = choreOf(layout);
      if (!chore) return layout;
      await chore();
    }
  });
}

/** Does the key's chores, and resolves to its layout after that. */
export async function tend(found: Layout): Promise<Layout> {
  let layout = found;
  while (choreOf(layout)) {
    layout = (await doChores(found.key)) ?? (await found.key.load());
  }
  return layout;
}

/** Loads a layout, and tends it. */
export async function tended(key: StoredKey): Promise<Layout> {
  return tend(await key.load());
}

/**
 * Loads a layout for a client's calls, and tries to do the key's chores. A chore that can wait is left undone if it
 * fails, or if another process has the upkeep lock.
 */
export async function loadForCalls(key: StoredKey, options: LoadOptions): Promise<Layout> {
  let layout = await key.load(options);
  while (choreOf(layout)) {
    if (choreCanWait(layout)) return (await doChores(key).catch(() => undefined)) ?? layout;
    try {
      layout = (await doChores(key)) ?? (await key.load());
    } catch (error) {
      if (!isReadOnlyError(error)) throw error;
      return readableOnReplica(layout);
    }
  }
  return layout;
}

/**
 * Whether a switch is under way that keeps a read from finding the shards. The switch that starts a drain does not,
 * since the library finds those shards under either name.
 */
function hidesShards({ unfinished, manifest }: Layout): boolean {
  return unfinished?.phase === 'switching' && !isDraining(manifest);
}

/**
 * A layout for a caller who cannot do chores: a replica, or a read-only user. While the key is halfway through a switch
 * or may be missing shards, this waits for someone else to do them, and throws if that takes too long.
 */
async function readableOnReplica(found: Layout): Promise<Layout> {
  const { key } = found;
  const giveUpAt = performance.now() + REPLICA_WAIT_MS;
  let layout = found;
  while (hidesShards(layout) || (await mayHaveLostShards(layout))) {
    if (performance.now() > giveUpAt) {
      throw new KeyshardError(
        'UNAVAILABLE',
        `${key.label} is halfway through a deletion or a rename, which a replica cannot finish, nor a user who may only read. Check that the replica is in sync, or use the key once on the primary, as a user who may write.`,
      );
    }
    await sleep(REPLICA_POLL_MS);
    layout = await key.load();
  }
  return layout;
}
