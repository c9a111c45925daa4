import { randomBytes } from 'node:crypto';
import { KeyshardError } from '../errors';
import { type Manifest, type Remains, revise } from '../layout/manifest';
import { SWAP } from '../layout/manifest-scripts';
import { type Layout, StoredKey, swapArgs } from '../layout/stored-key';
import { listShardedKey } from '../protocol/listing';
import { beginRenaming, onComeback } from '../protocol/switching';
import { cleanRetired } from '../protocol/transitions';
import { tended } from '../protocol/upkeep';
import type { Bytes } from '../redis/bytes';
import { serverTime } from '../redis/nodes';
import { defineScript } from '../redis/script';

// A raw DEL or SET removes only a sharded key's fence. The shards that it leaves are the key's "remains".

/** A restored key that had a TTL lives for at least this long, so that there is time to give it another. */
const LEAST_TTL_MS = 60_000;

/**
 * Puts a deleted key's fence back, and renames whatever has been written to the key since.
 * KEYS: 1 the user's key, 2 its manifest, 3 a spare name.
 * ARGV: 1 the manifest as read, 2 '1' if the key's fence has it too, 3 the next manifest, 4 when that expires,
 * 5 the key's deadline, or -1.
 * Reply: 0 if the manifest is not as read, 2 if the spare name was used, otherwise 1.
 */
const comeBack = defineScript(
  'frees',
  SWAP,
  `local isTaken = typeOf(key) ~= 'none'
if isTaken then redis.call('RENAME', key, KEYS[3]) end
store(true)
setDeadline(key, ARGV[5])
return isTaken and 2 or 1`,
);

/** The outcomes of `comeBack`, in the order of its replies. */
const OUTCOMES = ['manifest changed', 'restored', 'set aside'] as const;
type Outcome = (typeof OUTCOMES)[number];

/** Whether a deleted key's shards are still there, so that it can be restored. */
export async function hasRemains(key: StoredKey, { remains }: Manifest): Promise<boolean> {
  if (remains === null) return false;
  return remains.until === null || remains.until > (await serverTime(key.connection, key.names.slot));
}

/** Accepts a raw DEL: the key can no longer be restored, and its shards become an old copy. */
export async function retireRemains(key: StoredKey): Promise<void> {
  let layout = await tended(key);
  while (layout.manifest.remains) {
    await cleanRetired(layout);
    layout = await tended(key);
  }
}

/** Undoes a raw DEL. Resolves to where it put what had been written to the key since, if anything had. */
export async function restoreRemains(key: StoredKey): Promise<Bytes | undefined> {
  const aside = new StoredKey(key.connection, key.names.companion(`aside.${randomBytes(4).toString('hex')}`));
  let outcome: Outcome;
  do {
    outcome = await tryRestoring(await tended(key), aside);
  } while (outcome === 'manifest changed');
  // A rename of shards has only begun, and tending both keys finishes it.
  await tended(key);
  if (outcome === 'restored') return undefined;
  await tended(aside);
  return aside.name;
}

async function tryRestoring(layout: Layout, aside: StoredKey): Promise<Outcome> {
  const { key, manifest } = layout;
  if (!(await hasRemains(key, manifest))) {
    throw new KeyshardError(
      'KEY_NOT_FOUND',
      `${key.label} cannot be restored: its shards have expired, or were freed to make room.`,
    );
  }
  if (manifest.phase !== 'rest') {
    throw new KeyshardError(
      'MOVE_IN_PROGRESS',
      `${key.label} has been made again, and is on the move. Run ${key.command('abort')} first.`,
    );
  }

  const comeback = await withTimeToLive(key, manifest.remains!);
  await listShardedKey(key, comeback.deadline);
  if (manifest.home) {
    // The key has been made again with shards, so those are renamed to make way.
    const hasBegun = await beginRenaming(layout, manifest.home, await aside.load(), {
      ifAbsent: true,
      comeback,
    });
    return hasBegun ? 'set aside' : 'manifest changed';
  }
  const next = revise(manifest, comeback.phase, onComeback(manifest, comeback));
  const reply = await key.run(comeBack, [...swapArgs(layout, next), comeback.deadline ?? -1], [aside.name]);
  return OUTCOMES[Number(reply)]!;
}

/** Puts off a deadline that has passed, or is about to. */
async function withTimeToLive(key: StoredKey, remains: Remains): Promise<Remains> {
  if (!remains.deadline) return remains;
  const soonest = (await serverTime(key.connection, key.names.slot)) + LEAST_TTL_MS;
  return { ...remains, deadline: Math.max(remains.deadline, soonest) };
}
