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
 * KEYS: the old name, the new.  ARGV: RENAME or RENAMENX.
 * RENAME would free a big destination on the server's main thread.
 */
const renamePlain = defineScript(
  'frees',
  KIND_OF,
  `local from, to = kindOf(KEYS[1]), kindOf(KEYS[2])
if from == 'sharded key' or (from ~= 'none' and to == 'sharded key') then return redis.error_reply('${RELOAD} the layout has changed') end
if ARGV[1] == 'RENAME' and from ~= 'none' and KEYS[1] ~= KEYS[2] then redis.call('UNLINK', KEYS[2]) end
return redis.pcall(ARGV[1], KEYS[1], KEYS[2])`,
);

export type Renaming = 'renamed' | 'taken' | 'missing';

async function attempt(
  from: LiveKey,
  to: LiveKey,
  ifAbsent: boolean,
): Promise<Renaming | 'moving' | 'again'> {
  if ((await typeOfKey(from)) === 'none') return 'missing';
  if (from.name === to.name) return ifAbsent ? 'taken' : 'renamed';
  const isTaken = (await typeOfKey(to)) !== 'none';
  if (ifAbsent && isTaken) return 'taken';
  const [source, target] = (await Promise.all(
    [from, to].map(({ connection, name }) => tended(new StoredKey(connection, name))),
  )) as [Layout, Layout];
  // Only fences can show that a sharded key is empty, and then the rename is to a plain one.
  if (ifAbsent && !isAbsent(target)) {
    return restsOnPlain(target.manifest) || !isAbsent(await deleteIfEmpty(target.key)) ? 'taken' : 'again';
  }

  const { manifest } = source;
  if (manifest.phase !== 'rest') return 'moving';
  if (!manifest.home && restsOnPlain(target.manifest)) return 'again';
  const hasBegun = manifest.home
    ? await beginRenaming(source, manifest.home, target, { ifAbsent })
    : (await beginReplacing(target, from.name)) === 1;
  if (!hasBegun) return 'again';
  await to.reload();
  await from.reload();
  return 'renamed';
}

/** As RENAME, or RENAMENX. A source that is on the move is waited for. */
export async function renameKey(
  from: LiveKey,
  to: LiveKey,
  ifAbsent: boolean,
  waitMs: number,
): Promise<Renaming> {
  const giveUpAt = performance.now() + waitMs;
  for (;;) {
    try {
      // On a cluster, this is also what refuses names in different slots.
      const reply = await from.connection.run(
        renamePlain,
        from.slot,
        [from.name, to.name],
        [ifAbsent ? 'RENAMENX' : 'RENAME'],
      );
      return Number(reply) === 0 ? 'taken' : 'renamed';
    } catch (error) {
      if (isReplyError(error, 'ERR no such key')) return 'missing';
      if (!isRefusal(error)) throw error;
    }
    const outcome = await attempt(from, to, ifAbsent);
    if (outcome !== 'moving' && outcome !== 'again') return outcome;
    if (outcome === 'again') continue;
    const key = new StoredKey(from.connection, from.name);
    if (performance.now() >= giveUpAt) {
      throw new KeyshardError(
        'MOVE_IN_PROGRESS',
        `${key.label} cannot be renamed until its move ends. See ${key.command('status')}, or raise moveWaitMs.`,
      );
    }
    await sleep(POLL_MS);
  }
}
