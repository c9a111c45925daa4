import { setTimeout as sleep } from 'node:timers/promises';
import { KeyshardError } from '../errors';
import { KIND_OF } from '../layout/kinds';
import { restsOnPlain } from '../layout/manifest';
import { type Layout, StoredKey } from '../layout/stored-key';
import { RELOAD } from '../protocol/lua';
import { isRefusal } from '../protocol/move';
import { beginRenaming, beginReplacing } from '../protocol/switching';
import { tended } from '../protocol/upkeep';
import { isReplyError } from '../redis/failures';
import { defineScript } from '../redis/script';
import { isAbsent } from './creation';
import { deleteIfEmpty } from './emptiness';
import { typeOfKey } from './life';
import type { LiveKey } from './live-key';

const POLL_MS = 50;

/**
 * Renames a plain key, and refuses if either key is sharded. It unlinks the destination first, since RENAME would free
 * a big one on the server's main thread.
 * KEYS: 1 the old name, 2 the new.
 * ARGV: 1 RENAME or RENAMENX.
 * Reply: the command's.
 */
const renameUnlessSharded = defineScript(
  'frees',
  KIND_OF,
  `local from, to = kindOf(KEYS[1]), kindOf(KEYS[2])
if from == 'sharded key' or (from ~= 'none' and to == 'sharded key') then return redis.error_reply('${RELOAD} the layout has changed') end
if ARGV[1] == 'RENAME' and from ~= 'none' and KEYS[1] ~= KEYS[2] then redis.call('UNLINK', KEYS[2]) end
return redis.pcall(ARGV[1], KEYS[1], KEYS[2])`,
);

export type Renaming = 'renamed' | 'taken' | 'missing';

/** Rejects with a refusal if either key is sharded. On a cluster, this is also what refuses names in different slots. */
export async function renamePlain(from: LiveKey, to: LiveKey, ifAbsent: boolean): Promise<Renaming> {
  const command = ifAbsent ? 'RENAMENX' : 'RENAME';
  try {
    const reply = await from.connection.run(renameUnlessSharded, from.slot, [from.name, to.name], [command]);
    return Number(reply) === 0 ? 'taken' : 'renamed';
  } catch (error) {
    if (isReplyError(error, 'ERR no such key')) return 'missing';
    throw error;
  }
}

function tendedLayoutOf({ connection, name }: LiveKey): Promise<Layout> {
  return tended(new StoredKey(connection, name));
}

/** One try at a rename of which either end is sharded. 'again' means that a key has changed meanwhile. */
async function renameSharded(
  from: LiveKey,
  to: LiveKey,
  ifAbsent: boolean,
): Promise<Renaming | 'moving' | 'again'> {
  if ((await typeOfKey(from)) === 'none') return 'missing';
  if (from.name === to.name) return ifAbsent ? 'taken' : 'renamed';
  const isTaken = (await typeOfKey(to)) !== 'none';
  if (ifAbsent && isTaken) return 'taken';

  const [fromLayout, toLayout] = await Promise.all([tendedLayoutOf(from), tendedLayoutOf(to)]);
  if (ifAbsent && !isAbsent(toLayout)) {
    if (restsOnPlain(toLayout.manifest)) return 'taken';
    // The new name is a sharded key that looked empty. Only a successful `deleteIfEmpty` proves that it is empty.
    return isAbsent(await deleteIfEmpty(toLayout.key)) ? 'again' : 'taken';
  }

  const { manifest } = fromLayout;
  if (manifest.phase !== 'rest') return 'moving';
  if (!manifest.home && restsOnPlain(toLayout.manifest)) return 'again';
  const hasBegun = manifest.home
    ? await beginRenaming(fromLayout, manifest.home, toLayout, { ifAbsent })
    : await beginReplacing(toLayout, from.name);
  if (!hasBegun) return 'again';
  // Loading each layout finishes its side of the rename.
  await to.reload();
  await from.reload();
  return 'renamed';
}

function stillMoving({ connection, name }: LiveKey): KeyshardError {
  const key = new StoredKey(connection, name);
  return new KeyshardError(
    'MOVE_IN_PROGRESS',
    `${key.label} cannot be renamed until its move ends. See ${key.command('status')}, or raise moveWaitMs.`,
  );
}

/** As RENAME, or with `ifAbsent` as RENAMENX. If `from` is on the move, it waits up to `waitMs` for the move to end. */
export async function renameKey(
  from: LiveKey,
  to: LiveKey,
  ifAbsent: boolean,
  waitMs: number,
): Promise<Renaming> {
  const giveUpAt = performance.now() + waitMs;
  for (;;) {
    const outcome = await renamePlain(from, to, ifAbsent).catch((error: unknown) => {
      if (!isRefusal(error)) throw error;
      return renameSharded(from, to, ifAbsent);
    });
    if (outcome === 'again') continue;
    if (outcome !== 'moving') return outcome;
    if (performance.now() >= giveUpAt) throw stillMoving(from);
    await sleep(POLL_MS);
  }
}
