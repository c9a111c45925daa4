import { connectionOf } from '../adapters/connection-of';
import { onlyKnownOptions } from '../arguments';
import { isAbsent } from '../collections/creation';
import { ObservedCollection } from '../collections/observed';
import { hasCode, messageOf } from '../errors';
import {
  type CollectionName,
  destination,
  isDraining,
  type Manifest,
  restsOnPlain,
} from '../layout/manifest';
import { parseCompanion } from '../layout/names';
import { type Layout, StoredKey } from '../layout/stored-key';
import { onKey } from '../move/on-key';
import type { OldCopy } from '../move/plan/forecast';
import { type RefusedCall, refusedCallsWithRemedies } from '../move/plan/noted-needs';
import { missingKey, oldCopyOf } from '../move/plan/plan';
import { hasRemains } from '../move/remains';
import { collectionType } from '../protocol/collection-types';
import { NoIndex } from '../protocol/collector/key-index';
import { allEntries, countDue } from '../protocol/collector/whole-index';
import { COLLECTION } from '../protocol/listing';
import { assertNoShardMissing, countEvictedShards } from '../protocol/missing-shards';
import { type Note, notesOn } from '../protocol/notes';
import { type Progress, readRecord } from '../protocol/progress-record';
import { sum } from '../quantities';
import { type Bytes, toName } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Connection } from '../redis/connection';
import { isReplyError } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { KeyspaceWalk } from '../redis/keyspace';
import { COUNTER } from '../structures/counter/state';
import { CHUNKED_STRING } from '../structures/string/stored-string';
import { structureOf } from '../structures/structure-of';

/** A key is listed if it has a companion with one of these suffixes, or an entry of one of these kinds in the index. */
const LISTED_SUFFIXES = ['manifest', 'chunks', 'counter'];
const LISTED_KINDS = [COLLECTION, CHUNKED_STRING, COUNTER];
/** Lets the server leave out most keys that have none of those suffixes. */
const LISTED_PATTERN = '*:ks*:[mc]*' as Bytes;
const STATUSES_AT_ONCE = 4;

export interface KeyStatus {
  key: string | Buffer;
  type: string;
  phase: Manifest['phase'];
  /**
   * The shard count now, or at the end of the move under way. 1 is a plain key. For other structures, the number of
   * chunks, parts or buckets.
   */
  shards: number;
  /** Only for a sharded hash, set or sorted set: its shards are in one slot, or will be at the end of the move under way. */
  together?: boolean;
  /** Only for a chunked string. */
  bytes?: number;
  /** Whether the key has a TTL. */
  expiring: boolean;
  cache: boolean;
  /** Only for a cache that has lost shards, which Redis may evict: how many are known to be missing. */
  missingShards?: number;
  /** When the key expires, in epoch milliseconds. Null if it has no TTL. */
  deadline: number | null;
  copiesAwaitingCleanup: number;
  /**
   * Set if one of the copies that await cleanup is the shards that a raw DEL or SET left behind. `repairKey` can
   * restore the key from them.
   */
  restorable?: true;
  /** Only if there are any: the calls that its shards have refused in the last week, newest first. */
  refusals?: RefusedCall[];
  /**
   * The calls that clients have noted on keys like this one, and that some sharded keys would refuse. Only `keyStatus`
   * gives them, and only for a plain key.
   */
  notes?: Note[];
  /** Only at rest. */
  size?: { elements: number; emptiestShard: number; fullestShard: number };
  /** Only during a move. `runner` names the live runner, if there is one. */
  move?: {
    fromShards: number;
    /** Each batch is moved in one step, so there is never a second copy. */
    inPlace: boolean;
    oldCopy: OldCopy;
    paused: boolean;
    runner: string | null;
    progress: Progress | null;
  };
}

export interface UnreadableKey {
  key: string | Buffer;
  phase: 'unreadable';
  problem: string;
}

export function keyStatus(client: RedisClient, key: string | Buffer): Promise<KeyStatus> {
  return onKey(client, key, async (stored) => {
    const status = await statusOf(stored);
    const isPlain = status.together === undefined && collectionType(status.type) !== undefined;
    const notes = isPlain ? await notesOn(stored, status.type) : [];
    return notes.length > 0 ? { ...status, notes } : status;
  });
}

async function statusOf(key: StoredKey): Promise<KeyStatus> {
  const layout = await key.load();
  const found = restsOnPlain(layout.manifest) ? await structureOf(key) : undefined;
  await found?.assertWhole();
  const structure = found?.hasEnded ? undefined : found;
  const { manifest } = layout;
  const restorable = await isRestorable(layout);
  const copiesAwaitingCleanup = manifest.retired.length + Number(restorable);
  if (!structure && isAbsent(layout) && copiesAwaitingCleanup === 0) throw missingKey(key);
  await assertNoShardMissing(layout);
  const missingShards = await countEvictedShards(layout);
  const refusals = await refusedCallsWithRemedies(layout);
  const deadline = deadlineOf(layout);
  const home = destination(manifest);
  const type = structure?.type ?? typeOf(layout);
  return {
    key: toName(key.name),
    type,
    phase: manifest.phase,
    shards: structure?.pieces ?? home?.shards ?? 1,
    ...(home && !home.plain && { together: home.together === true }),
    bytes: structure?.bytes,
    expiring: deadline !== null,
    cache: manifest.cache,
    ...(missingShards > 0 && { missingShards }),
    deadline,
    copiesAwaitingCleanup,
    ...(restorable && { restorable }),
    ...(refusals.length > 0 && { refusals }),
    ...(manifest.phase === 'rest' ? { size: await sizeOf(key, type) } : { move: await moveOf(layout) }),
  };
}

/**
 * Whether the key has ended but its shards are still there. However many they are, they count as one copy that awaits
 * cleanup.
 */
async function isRestorable({ key, manifest, unfinished }: Layout): Promise<boolean> {
  const hasShardsOfEndedKey = unfinished !== undefined && unfinished.phase !== 'switching';
  return hasShardsOfEndedKey || hasRemains(key, manifest);
}

/** In format 1 the manifest has the key's deadline. Later formats keep it as the TTL of the key itself. */
function deadlineOf({ manifest, ttl }: Layout): number | null {
  if (ttl) return ttl.deadline;
  return manifest.format === 1 ? manifest.horizon.deadline : null;
}

function typeOf({ manifest, keyType }: Layout): string {
  const isPlain = restsOnPlain(manifest) && keyType !== 'none';
  return isPlain ? keyType : (manifest.type as CollectionName);
}

async function sizeOf(key: StoredKey, typeName: string): Promise<KeyStatus['size']> {
  const type = collectionType(typeName);
  if (!type) return undefined;
  const collection = new ObservedCollection(key.connection, key.name, type);
  const lengths = await collection.run('read', async ({ shards }) => shards?.lengths(), { fresh: true });
  if (!lengths) return undefined;
  return {
    elements: sum(lengths),
    emptiestShard: lengths.reduce((a, b) => Math.min(a, b)),
    fullestShard: lengths.reduce((a, b) => Math.max(a, b)),
  };
}

async function moveOf({ key, manifest }: Layout): Promise<KeyStatus['move']> {
  if (manifest.phase === 'rest') return undefined;
  const record = await readRecord(key, destination(manifest)!.id);
  const runner = record?.runner ?? null;
  let progress = record?.report.progress ?? null;
  // A dead runner's last report still says how far it came, but nothing is moving.
  if (progress && !runner) progress = { ...progress, rate: 0, timeLeftMs: null, waitingFor: null };
  const source = manifest.phase === 'closing' ? manifest.outgoing.at(-1)! : manifest.source;
  return {
    fromShards: source.shards,
    inPlace: isDraining(manifest),
    oldCopy: oldCopyOf(manifest),
    paused: record?.paused ?? false,
    runner,
    progress,
  };
}

export interface ListOptions {
  /** Read the index in place of scanning the keyspace. It lacks keys that only an earlier release has used. */
  fromIndex?: boolean;
  /**
   * List only the keys whose names start with this. With `fromIndex`, it is required of a Redis user whose ACL covers
   * only such keys.
   */
  start?: string;
}

async function namesInKeyspace(connection: Connection): Promise<Bytes[]> {
  const names: Bytes[] = [];
  for await (const page of new KeyspaceWalk(connection, { match: LISTED_PATTERN }).pages()) {
    for (const companion of page.map(parseCompanion)) {
      if (companion && LISTED_SUFFIXES.includes(companion.suffix)) names.push(companion.key);
    }
  }
  return names;
}

async function namesInIndex(connection: Connection, start: Bytes): Promise<Bytes[]> {
  const entries = await allEntries(connection, start);
  return entries.filter(({ kind }) => LISTED_KINDS.includes(kind)).map(({ key }) => key);
}

/** Every sharded key, chunked string and counter, by full name. */
export async function listKeys(
  client: RedisClient,
  options: ListOptions = {},
): Promise<(KeyStatus | UnreadableKey)[]> {
  onlyKnownOptions('listKeys', options, ['fromIndex', 'start']);
  const connection = connectionOf(client);
  const start = connection.fullKey(options.start ?? '');
  // A scan of the keyspace misses a key that has lost its manifest, so the index is read as well.
  const found = options.fromIndex
    ? await namesInIndex(connection, start)
    : [
        ...(await namesInKeyspace(connection)),
        ...((await unlessDenied(namesInIndex(connection, start))) ?? []),
      ];
  const names = new Set(found.filter((name) => name.startsWith(start)));
  const statuses = await fanOutOver(
    [...names].sort(),
    (name) => statusOrProblem(new StoredKey(connection, name)),
    STATUSES_AT_ONCE,
  );
  return statuses.filter((status) => status !== undefined);
}

/** How many keys the collector is due to look at. Null if this user may not read their index. */
export async function countAwaitingCollection(client: RedisClient, start = ''): Promise<number | null> {
  const connection = connectionOf(client);
  return unlessDenied(countDue(connection, connection.fullKey(start)));
}

/** Resolves to the result of a read of the index, or to null if this user has no access to the index. */
async function unlessDenied<Result>(reading: Promise<Result>): Promise<Result | null> {
  try {
    return await reading;
  } catch (error) {
    if (error instanceof NoIndex || isReplyError(error, 'NOPERM')) return null;
    throw error;
  }
}

/** A key's status, or why it cannot be read. Undefined if the key is gone. */
async function statusOrProblem(key: StoredKey): Promise<KeyStatus | UnreadableKey | undefined> {
  try {
    return await statusOf(key);
  } catch (error) {
    if (hasCode(error, 'KEY_NOT_FOUND')) return undefined;
    if (!hasCode(error, 'LAYOUT_DAMAGED', 'NEWER_FORMAT')) throw error;
    return { key: toName(key.name), phase: 'unreadable', problem: messageOf(error) };
  }
}
