import { setTimeout as sleep } from 'node:timers/promises';
import { connectionOf } from '../adapters/connection-of';
import { LEASE_MS } from '../collections/layout-cache';
import { hasCode, KeyshardError } from '../errors';
import { FENCE, kindOf } from '../layout/kinds';
import { restsOnPlain } from '../layout/manifest';
import { parseCompanion } from '../layout/names';
import { type Layout, namesNothing, StoredKey } from '../layout/stored-key';
import { Pacer, stopOn } from '../pacing/pacer';
import type { IndexEntry } from '../protocol/collector/entries';
import { indexOf } from '../protocol/collector/key-index';
import { allEntries } from '../protocol/collector/whole-index';
import { leftoversOf, lifeOf } from '../protocol/listing';
import { NOTES_SUFFIX } from '../protocol/notes';
import { sum } from '../quantities';
import { type Bytes, toName } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Connection } from '../redis/connection';
import { explained, unlessBlocked } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { escapeGlob, KeyspaceWalk } from '../redis/keyspace';
import { defineScript } from '../redis/script';
import { slotOf } from '../redis/slots';
import { FORM_SUFFIX } from '../structures/rollout';
import { cleanupStoredKey } from './cleanup';

// Removes what keyshard still keeps for keys that are plain again. Left alone, all of it expires within a week.

export interface PurgeResult {
  /** How many of keyshard's own Redis keys were removed. */
  removed: number;
  /** How many old copies were freed. */
  freed: number;
  /** Keys that were left as they are, because they are sharded, moving or damaged. */
  left: (string | Buffer)[];
}

const KEYS_AT_ONCE = 16;
/** What a split object or a chunked string is once it has been converted back. */
const NATIVE_FORMS = ['string', 'hash'];
/** A shard's own name. It is a fence once the shard has been moved away. */
const SHARD = /^[0-9a-f]{12}r?:\d+$/;
/** The keys that never hold an element. */
const BOOKKEEPING = /^([0-9a-f]{12}r?:\d+:(gate|count)|kept\..+|manifest|progress|refused|renamed)$/;

/**
 * Removes the fence that a shard has left, and never a shard with data.
 * KEYS: 1 a shard.
 * Reply: 1 if it was a fence and has been removed, otherwise 0.
 */
const removeFence = defineScript(
  'frees',
  `if redis.pcall('GETRANGE', KEYS[1], 0, ${FENCE.length - 1}) ~= '${FENCE}' then return 0 end
return redis.call('UNLINK', KEYS[1])`,
);

/**
 * Removes a manifest, unless it has changed.
 * KEYS: 1 the manifest, 2 and up, other keys in its slot that go with it.  ARGV: 1 the manifest as read, or ''.
 * Reply: how many keys were removed.
 */
const removeManifest = defineScript(
  'frees',
  `if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
return redis.call('UNLINK', unpack(KEYS))`,
);

/** What a scan has found of keyshard's own keys. */
interface Found {
  /** By the user's key: the names of its shards and its bookkeeping, each with its suffix. */
  readonly byKey: Map<Bytes, Map<Bytes, string>>;
  readonly notes: Set<Bytes>;
  /** The keys that say which form new objects and strings get. */
  readonly forms: Set<Bytes>;
  /** The user's keys that have anything else beside them. */
  readonly owners: Set<Bytes>;
}

async function findCompanions(
  connection: Connection,
  start: Bytes,
  signal: AbortSignal | undefined,
): Promise<Found> {
  const found: Found = { byKey: new Map(), notes: new Set(), forms: new Set(), owners: new Set() };
  const pacer = new Pacer(connection, { onlyReads: true });
  const checkpoint = stopOn(signal, 'Run the same command again.');
  // A companion's name has a tag before the key's first brace.
  const match = `${escapeGlob(start.split('{', 1)[0] as Bytes)}*:ks*` as Bytes;
  for await (const page of new KeyspaceWalk(connection, { match }).pages()) {
    await pacer.untilDue(0, checkpoint);
    for (const name of page) {
      const companion = parseCompanion(name);
      if (!companion?.key.startsWith(start)) continue;
      const { key, suffix } = companion;
      if (suffix === NOTES_SUFFIX) found.notes.add(name);
      else if (suffix === FORM_SUFFIX) found.forms.add(name);
      else found.owners.add(key);
      if (!SHARD.test(suffix) && !BOOKKEEPING.test(suffix)) continue;
      found.byKey.set(key, (found.byKey.get(key) ?? new Map<Bytes, string>()).set(name, suffix));
    }
  }
  return found;
}

/** Frees a plain key's old copies, and resolves to its layout after that. Undefined if the key has to be left alone. */
async function freedIfPlain(key: StoredKey, result: PurgeResult): Promise<Layout | undefined> {
  try {
    const found = await key.load();
    // What a raw DEL left may be the only copy of the data.
    if (!restsOnPlain(found.manifest) || found.unfinished || found.manifest.remains) return undefined;
    if (namesNothing(found.manifest)) return found;
    const { freed } = await cleanupStoredKey(key);
    result.freed += freed;
    const layout = await key.load();
    return namesNothing(layout.manifest) ? layout : undefined;
  } catch (error) {
    if (hasCode(error, 'LAYOUT_DAMAGED', 'NEWER_FORMAT')) return undefined;
    throw error;
  }
}

/**
 * Removes a plain key's `companions` and its manifest. Resolves to how many keys it removed, or to undefined if the key
 * no longer has `layout`.
 *
 * The companions were found after `layout` was loaded. So if the key still has that layout, none of them belongs to a
 * later move, which would have names of its own.
 */
async function removeCompanions(
  layout: Layout,
  companions: ReadonlyMap<Bytes, string>,
): Promise<number | undefined> {
  const { connection, names } = layout.key;
  if ((await layout.key.load()).stored !== layout.stored) return undefined;
  const last = [names.manifest, names.progress, names.refused];
  const remove = ([name, suffix]: [Bytes, string]): Promise<unknown> =>
    SHARD.test(suffix) ? connection.run(removeFence, slotOf(name), [name]) : connection.call('UNLINK', name);
  const removed = await fanOutOver(
    [...companions].filter(([name]) => !last.includes(name)),
    remove,
  );
  removed.push(await connection.run(removeManifest, names.slot, last, [layout.stored]));
  await unlistIfPlain(layout.key);
  return sum(removed.map(Number));
}

/**
 * Takes a key with no manifest out of the collector's index. A split lists its key before it writes the manifest, so
 * this may remove the listing of a split that is just starting. That is safe, since every client that uses a sharded
 * key lists it again.
 */
async function unlistIfPlain(key: StoredKey): Promise<void> {
  if ((await key.load()).stored !== '') return;
  for (const subject of [lifeOf(key), leftoversOf(key)]) await indexOf(key.connection).remove(subject);
}

/**
 * Removes what belongs to no one key: the notes, the forms that a reverted migration has set, and the index's entries
 * for keys that were converted back. Resolves to how many notes and forms it removed.
 */
async function removeShared(connection: Connection, { notes, forms, owners }: Found): Promise<number> {
  const remove = async (name: Bytes): Promise<number> => {
    const isInUse = forms.has(name) && (await connection.call('GET', name)) === 'new';
    return isInUse ? 0 : Number((await unlessBlocked(connection.call('UNLINK', name))) ?? 0);
  };
  const unlistIfNative = async (entry: IndexEntry): Promise<void> => {
    const isNative = !owners.has(entry.key) && NATIVE_FORMS.includes(await kindOf(connection, entry.key));
    if (isNative) await indexOf(connection).remove(entry);
  };
  await fanOutOver(await allEntries(connection, connection.prefix), unlistIfNative, KEYS_AT_ONCE);
  return sum(await fanOutOver([...notes, ...forms], remove));
}

async function purge(
  connection: Connection,
  only: Bytes | undefined,
  signal: AbortSignal | undefined,
): Promise<PurgeResult> {
  const result: PurgeResult = { removed: 0, freed: 0, left: [] };
  const start = only ?? connection.prefix;
  const candidates =
    only === undefined ? [...(await findCompanions(connection, start, signal)).byKey.keys()] : [only];
  const load = (name: Bytes): Promise<Layout | undefined> =>
    freedIfPlain(new StoredKey(connection, name), result);
  const layouts = await fanOutOver(candidates, load, KEYS_AT_ONCE);
  result.left = candidates.filter((_, at) => !layouts[at]).map(toName);
  if (only !== undefined && result.left.length > 0) return result;

  // The fences must stay while a client may still go by the old layout, which is for one lease at most.
  if (layouts.some(Boolean)) await sleep(LEASE_MS);
  const found = await findCompanions(connection, start, signal);
  const purgeOne = async (layout: Layout): Promise<void> => {
    const removed = await removeCompanions(layout, found.byKey.get(layout.key.name) ?? new Map());
    if (removed === undefined) result.left.push(toName(layout.key.name));
    else result.removed += removed;
  };
  await fanOutOver(
    layouts.filter((layout) => layout !== undefined),
    purgeOne,
    KEYS_AT_ONCE,
  );
  if (only === undefined && result.left.length === 0) result.removed += await removeShared(connection, found);
  return result;
}

/**
 * Frees the old copies of a key that is plain again, and removes all else that keyshard keeps for it. With no `key` it does
 * so for every such key, and removes the clients' notes too if no key is sharded any more. It never touches the data.
 */
export async function purgeLeftovers(
  client: RedisClient,
  key?: string | Buffer,
  { signal }: { signal?: AbortSignal } = {},
): Promise<PurgeResult> {
  const connection = connectionOf(client);
  const only = key === undefined ? undefined : StoredKey.of(client, key);
  const result = await explained(only?.name ?? connection.prefix, 'read', () =>
    purge(connection, only?.name, signal),
  );
  if (!only || result.left.length === 0) return result;
  throw new KeyshardError(
    'MOVE_REFUSED',
    `${only.label} is not a plain key at rest, so nothing was purged. ${only.command('status')} says what it is, and ${only.command('split', '--shards 1')} makes it plain.`,
  );
}
