import { destination, hasLeftovers, restsOnPlain } from '../layout/manifest';
import { DAY_MS } from '../layout/manifest-scripts';
import { type Layout, namesNothing, StoredKey } from '../layout/stored-key';
import { abortStoredKey } from '../move/abort';
import { cleanupStoredKey } from '../move/cleanup';
import { isBeingAborted } from '../move/plan/plan';
import { Split } from '../move/split';
import { collectDue, listIfUnknown } from '../protocol/collector/whole-index';
import { leftoversOf, lifeOf } from '../protocol/listing';
import { readRecord } from '../protocol/progress-record';
import type { Bytes } from '../redis/bytes';
import { fanOutOver } from '../redis/fan-out';
import { serverTime } from '../redis/nodes';
import { defineScript } from '../redis/script';
import type { Journal } from './journal';
import type { MigrationContext } from './migration';

// What `maintain` does for keys that have been sharded.

const WEEK_MS = 7 * DAY_MS;
/** The suffix that marks, in the journal, a key that was merged or whose move was aborted. */
const ROLLED_BACK = ' rolled back';
/**
 * Marks, in the journal, a key that was plain until `maintain` split it. The shard count that it got follows the mark.
 */
const SPLIT_BY_MAINTAIN = ' split by maintain into ';

/** Finishes a move whose runner has died. Resolves to undefined if it did, or else to why it left the move alone. */
export async function finishAbandoned(
  { key, manifest }: Layout,
  context: MigrationContext,
  beforeResuming: () => Promise<void>,
): Promise<string | undefined> {
  const target = destination(manifest)!;
  const record = await readRecord(key, target.id);
  if (record?.paused) return 'its move is paused';
  if (record?.runner) return 'another runner is moving it';
  const options = context.runnerOptions(key.name);
  if (isBeingAborted(manifest)) {
    await abortStoredKey(key, options);
  } else {
    await beforeResuming();
    await new Split(key, { ...options, shards: target.shards }).run();
  }
  return undefined;
}

/**
 * Notes when a key's old copies were first seen, even on a server that is full.
 * KEYS: 1 the note.  ARGV: 1 the time now, 2 the note's TTL in milliseconds.  Reply: the time of an earlier note, or nil.
 */
const noteFirstSeen = defineScript(
  'frees',
  `return redis.call('SET', KEYS[1], ARGV[1], 'NX', 'GET', 'PX', ARGV[2])`,
);

/**
 * Frees a key's old copies once they have been kept for `retentionMs`, and resolves to their size in bytes, or to
 * undefined if none is due. A manifest does not say when a move ended, so the time counts from the first call that saw
 * the copies.
 */
export async function freeWhenDue(
  { key, manifest }: Layout,
  retentionMs: number,
): Promise<number | undefined> {
  const newest = manifest.retired.at(-1);
  // The shards that a raw DEL left can be restored for a day. A cleanup would free those too, so it waits until they
  // are gone.
  if (!newest || manifest.remains) return undefined;
  const { connection, names } = key;
  const firstSeenKey = names.companion(`kept.${newest.id}`);
  const now = await serverTime(connection, names.slot);
  const ttlMs = retentionMs + WEEK_MS;
  const firstSeen = await connection.run<Bytes | null>(
    noteFirstSeen,
    names.slot,
    [firstSeenKey],
    [now, ttlMs],
  );
  const keptMs = firstSeen === null ? 0 : now - Number(firstSeen);
  if (keptMs < retentionMs) return undefined;
  const { bytesFreed } = await cleanupStoredKey(key);
  await connection.call('UNLINK', firstSeenKey);
  return bytesFreed ?? 0;
}

/**
 * Makes sure that a key is in the collector's index. The index may lack a key that an earlier release sharded, or not
 * know of a TTL that a raw command set.
 */
export async function keepListed({ key, manifest, ttl }: Layout): Promise<void> {
  if (!namesNothing(manifest)) await listIfUnknown(key.connection, lifeOf(key), ttl?.deadline ?? null);
  if (hasLeftovers(manifest)) await listIfUnknown(key.connection, leftoversOf(key), null);
}

/** Runs the collector on the index of the keys whose names begin with `start`. The client's keyPrefix is added here. */
export function collectFor({ connection, pacer, checkpoint }: MigrationContext, start: Bytes): Promise<void> {
  const betweenBatches = (): Promise<void> => pacer.untilDue(0, checkpoint, 'none');
  return collectDue(connection, (connection.prefix + start) as Bytes, { betweenBatches });
}

/**
 * Whether a key was deleted `ms` ago or more, or so long ago that its manifest has expired. While the manifest lasts,
 * a client may make the key again with its shards, and `down` must then still know of it.
 */
async function hasBeenGoneFor(key: StoredKey, ms: number): Promise<boolean> {
  const { connection, name, names } = key;
  if (Number(await connection.call('EXISTS', name)) === 1) return false;
  // A manifest gets a TTL of a day once it names no data, so what is left of that tells how long ago that was.
  const leftMs = Number(await connection.call('PTTL', names.manifest));
  return leftMs === -2 || (leftMs >= 0 && DAY_MS - leftMs >= ms);
}

/** Forgets the keys that have been gone for `retentionMs`. A key that was merged is remembered, so that it stays plain. */
export async function pruneJournal(
  { connection, journal, checkpoint }: MigrationContext,
  retentionMs: number,
): Promise<void> {
  for await (const notes of journal.pages()) {
    await checkpoint(null);
    await fanOutOver(notes, async ([name, note]) => {
      const key = new StoredKey(connection, name);
      if (note.endsWith(ROLLED_BACK)) await syncRollback(await key.load(), journal);
      else if (await hasBeenGoneFor(key, retentionMs)) await journal.forget(name);
    });
  }
}

/**
 * Resolves to whether a key has been rolled back: it is plain because it was merged or its move was aborted, and not
 * because it is new.
 * The manifest shows a rollback only for a while, so this also marks the key's note in the journal. It removes the mark
 * once the key is sharded again.
 */
export async function syncRollback(
  { key, manifest, stored, keyType }: Layout,
  journal: Journal,
): Promise<boolean> {
  if (manifest.phase !== 'rest' || keyType === 'none') return false;
  const note = (await journal.get(key.name)) ?? '';
  const isNoted = note.endsWith(ROLLED_BACK);
  if (manifest.home) {
    if (isNoted) await journal.set(key.name, note.slice(0, -ROLLED_BACK.length));
    return false;
  }
  if (isNoted) return true;
  // A key with no note or no manifest shows no rollback. An empty note counts as none: `down` left it, and `up` has run
  // again since.
  if (note === '' || stored === '') return false;
  // Shards that have been freed are a sign of a merge only if the key has not been deleted since.
  const freed = manifest.ended.length === 0 ? manifest.cleaned : [];
  const wasSharded = [...manifest.retired, ...freed].some(({ shards }) => shards > 1);
  if (!wasSharded) return false;
  await journal.set(key.name, note.split(SPLIT_BY_MAINTAIN, 1)[0] + ROLLED_BACK);
  return true;
}

/**
 * The journal's note for a plain key that `maintain` has split into `shards` shards. It starts with 1, the count that
 * `down` goes back to, even if an earlier key of the same name had more.
 */
function ownNote(shards: number): string {
  return `1${SPLIT_BY_MAINTAIN}${shards}`;
}

/** Whether the key has its shards from `maintain`, and nobody has changed their number since. */
export async function isOwnSplit({ key, manifest }: Layout, journal: Journal): Promise<boolean> {
  return (await journal.get(key.name)) === ownNote(destination(manifest)?.shards ?? 1);
}

/**
 * Records in the journal that `maintain` is giving a key `shards` shards, so that it may undo the split later. It does
 * nothing if someone else sharded the key. Call it before the move.
 */
export async function noteIfOwnSplit(layout: Layout, shards: number, journal: Journal): Promise<void> {
  const isOwn = restsOnPlain(layout.manifest) || (await isOwnSplit(layout, journal));
  if (isOwn) await journal.set(layout.key.name, ownNote(shards));
}
