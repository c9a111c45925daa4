import { randomBytes } from 'node:crypto';
import { KeyshardError } from '../errors';
import { type Manifest, revise } from '../layout/manifest';
import { SWAP } from '../layout/manifest-scripts';
import { StoredKey, swapArgs } from '../layout/stored-key';
import { listShardedKey } from '../protocol/listing';
import { beginRenaming, onComeback } from '../protocol/switching';
import { cleanRetired } from '../protocol/transitions';
import { tended } from '../protocol/upkeep';
import type { Bytes } from '../redis/bytes';
import { serverTime } from '../redis/nodes';
import { defineScript } from '../redis/script';

/** A key whose deadline has passed comes back for this long, so that it can be given another. */
const LEAST_TTL_MS = 60_000;

/**
 * KEYS: then a spare name.  ARGV: then the key's deadline, or -1.
 * Reply: 0 if the manifest has changed, 2 if what was at the key has gone to the spare name, otherwise 1.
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

export async function hasRemains(key: StoredKey, { remains }: Manifest): Promise<boolean> {
  return (
    remains !== null &&
    (remains.until === null || remains.until > (await serverTime(key.connection, key.names.slot)))
  );
}

export async function retireRemains(key: StoredKey): Promise<void> {
  for (let layout = await tended(key); layout.manifest.remains; layout = await tended(key)) {
    await cleanRetired(layout);
  }
}

/** Undoes a raw DEL. Resolves to where it put what had been written to the key since, if anything had. */
export async function restoreRemains(key: StoredKey): Promise<Bytes | undefined> {
  const aside = new StoredKey(key.connection, key.names.companion(`aside.${randomBytes(4).toString('hex')}`));
  for (let outcome = 0; ;) {
    const layout = await tended(key);
    const { manifest } = layout;
    if (outcome === 1) return undefined;
    if (outcome === 2) return tended(aside).then(() => aside.name);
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

    const { deadline } = manifest.remains!;
    const soonest = (await serverTime(key.connection, key.names.slot)) + LEAST_TTL_MS;
    const comeback = { ...manifest.remains!, deadline: deadline && Math.max(deadline, soonest) };
    await listShardedKey(key, comeback.deadline);
    if (manifest.home) {
      outcome = (await beginRenaming(layout, manifest.home, await aside.load(), { ifAbsent: true, comeback }))
        ? 2
        : 0;
    } else {
      const next = revise(manifest, comeback.phase, onComeback(manifest, comeback));
      outcome = Number(
        await key.run(comeBack, [...swapArgs(layout, next), comeback.deadline ?? -1], [aside.name]),
      );
    }
  }
}
