import { destination, hasLeftovers } from '../layout/manifest';
import { DAY_MS } from '../layout/manifest-scripts';
import { type Layout, namesNothing, StoredKey } from '../layout/stored-key';
import { abortStoredKey } from '../move/abort';
import { cleanupStoredKey } from '../move/cleanup';
import { Split } from '../move/split';
import { collectDue, listIfUnknown } from '../protocol/collector/whole-index';
import { leftoversOf, lifeOf } from '../protocol/listing';
import { readRecord } from '../protocol/progress-record';
import type { Bytes } from '../redis/bytes';
import { fanOutOver } from '../redis/fan-out';
import { serverTime } from '../redis/nodes';
import type { Journal } from './journal';
import type { MigrationContext } from './migration';

// What `maintain` does for keys that have been sharded.

const WEEK_MS = 7 * 86_400_000;

/** Resolves to why it left the move alone, or to undefined once it has finished it. */
export async function finishAbandoned(
  { key, manifest }: Layout,
  context: MigrationContext,
  beforeResuming: () => Promise<void>,
): Promise<string | undefined> {
  const place = destination(manifest)!;
  const record = await readRecord(key, place.id);
  if (record?.paused) return 'its move is paused';
  if (record?.runner) return 'another runner is moving it';
  const options = context.runnerOptions(key.name);
  if (manifest.phase === 'reverting' || (manifest.phase === 'closing' && manifest.outgoing.length > 1)) {
    await abortStoredKey(key, options);
  } else await beforeResuming().then(() => new Split(key, { ...options, shards: place.shards }).run());
  return undefined;
}

/**
 * Frees old copies once they have been kept for `retentionMs`, and resolves to their size. A manifest does not say
 * when a move ended, so the time counts from the first call that saw them.
 */
export async function freeWhenDue(
  { key, manifest }: Layout,
  retentionMs: number,
): Promise<number | undefined> {
  const newest = manifest.retired.at(-1);
  // What a raw DEL left can be restored for its day, and a cleanup would free that too.
  if (!newest || manifest.remains) return undefined;
  const { connection, names } = key;
  const [note, now] = [names.companion(`kept.${newest.id}`), await serverTime(connection, names.slot)];
  const since = await connection.call<Bytes | null>(
    'SET',
    note,
    now,
    'NX',
    'GET',
    'PX',
    retentionMs + WEEK_MS,
  );
  if (now - Number(since ?? now) < retentionMs) return undefined;
  const { bytesFreed } = await cleanupStoredKey(key);
  await connection.call('UNLINK', note);
  return bytesFreed ?? 0;
}

/** Lists a key of an earlier release, or one whose TTL a raw command has cut. */
export async function keepListed({ key, manifest, ttl }: Layout): Promise<void> {
  if (!namesNothing(manifest)) await listIfUnknown(key.connection, lifeOf(key), ttl?.deadline ?? null);
  if (hasLeftovers(manifest)) await listIfUnknown(key.connection, leftoversOf(key), null);
}

/** Runs the collector on the index of the keys that start with `start`, without the client's prefix. */
export function collectFor({ connection, pacer, checkpoint }: MigrationContext, start: Bytes): Promise<void> {
  const betweenBatches = (): Promise<void> => pacer.turn(0, checkpoint);
  return collectDue(connection, (connection.prefix + start) as Bytes, { betweenBatches });
}

/** For a day, a client may make a deleted key again with its shards, and `down` must then still know of it. */
async function hasBeenGoneFor(key: StoredKey, ms: number): Promise<boolean> {
  const { connection, name, names } = key;
  if (Number(await connection.call('EXISTS', name)) === 1) return false;
  // A manifest has a TTL, of a day, from when it names nothing more.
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
      if (note.endsWith(ROLLED_BACK)) await isRolledBack(await key.load(), journal);
      else if (await hasBeenGoneFor(key, retentionMs)) await journal.forget(name);
    });
  }
}

const ROLLED_BACK = ' rolled back';

/**
 * Whether a key is plain because it was merged, or its move aborted, and not because it is new. Its manifest shows
 * that only for a while, so the journal is told, until the key is sharded again.
 */
export async function isRolledBack(
  { key, manifest, stored, keyType }: Layout,
  journal: Journal,
): Promise<boolean> {
  if (manifest.phase !== 'rest' || keyType === 'none') return false;
  const note = (await journal.get(key.name)) ?? '';
  const isNoted = note.endsWith(ROLLED_BACK);
  if (manifest.home) {
    return isNoted ? journal.set(key.name, note.slice(0, -ROLLED_BACK.length)).then(() => false) : false;
  }
  const copies =
    stored === '' ? [] : [...manifest.retired, ...(manifest.ended.length === 0 ? manifest.cleaned : [])];
  // An empty note is that of `down`, after which `up` has run again.
  if (isNoted || note === '' || !copies.some(({ shards }) => shards > 1)) return isNoted;
  await journal.set(key.name, note + ROLLED_BACK);
  return true;
}
