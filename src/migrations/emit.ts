import { createHash } from 'node:crypto';
import { readdir, readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { connectionOf } from '../adapters/connection-of';
import { ObservedCollection } from '../collections/observed';
import { inDatabase } from '../inspect/databases';
import type { KeyRow, Limits, ScanReport } from '../inspect/scan-report';
import { MAX_SHARDS } from '../layout/routing';
import { fullestShard } from '../move/plan/memory-model';
import { CANDIDATE_COUNTS, recommendShards, ROOM_TO_GROW } from '../move/plan/shard-count';
import { packingLimits, surveyShape } from '../move/plan/survey';
import { collectionType } from '../protocol/collection-types';
import { formatBytes, plural } from '../quantities';
import { type Bytes, toBytes, toName } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Connection } from '../redis/connection';
import { safeJson } from '../redis/quoting';
import { isMigrationFile } from './files';
import { type Kind, migrationSource, timestamp, writeMigration } from './template';

export interface Emitted {
  key: string | Buffer;
  /** Undefined if no migration fits, or the folder already has this one; `note` then says so. */
  path?: string;
  note?: string;
}

/** A migration file, before it has a name. */
interface Draft {
  kind: Kind;
  /** The key, or the prefix of objects. */
  subject: string | Buffer;
  options: string[];
  note?: string;
}

/** A key's name as source code. A name may have any bytes, so it goes into a file only in this way, and never in a comment. */
function literal(name: string | Buffer): string {
  return typeof name === 'string'
    ? safeJson(JSON.stringify(name))
    : `Buffer.from('${name.toString('hex')}', 'hex')`;
}

/**
 * The source code for the option `shards`. It is 'auto' where possible, since `maintain` keeps that up to date. It is a
 * number if 'auto' would give too few shards: for the scan's own limits, or to be more than the key has now.
 */
async function shardCount(connection: Connection, row: KeyRow, limits: Limits): Promise<string> {
  const type = collectionType(row.type)!;
  const { elements, bytes } = row;
  const shape = await surveyShape(new ObservedCollection(connection, toBytes(row.key), type));
  const packing = await packingLimits(connection, type.name);
  const auto = recommendShards({ ...shape, elements: elements! }, packing).shards;
  // A few large elements fall less evenly than many small ones, so bytes get twice the room.
  const fits = (count: number): boolean =>
    fullestShard(elements! * ROOM_TO_GROW, count) <= limits.maxElements &&
    ((bytes ?? 0) * ROOM_TO_GROW * 2) / count <= limits.maxBytes;
  const atLeast = Math.max(auto, row.layout === 'sharded' ? row.shards! + 1 : 2);
  const count = CANDIDATE_COUNTS.find((candidate) => candidate >= atLeast && fits(candidate)) ?? MAX_SHARDS;
  return count === auto ? "'auto'" : String(count);
}

/**
 * Turns the row of a family that was sharded by hand into a row for each member that is over a limit. One migration
 * with a pattern would not do, because it would also match other keys whose names start the same way.
 */
function oneByOne(row: KeyRow): KeyRow[] {
  const member = (number: number): KeyRow => ({
    ...row,
    ...row.fullestShard,
    layout: 'plain',
    key: toName(`${toBytes(row.key)}${number}` as Bytes),
  });
  return row.bigShards?.map(member) ?? [row];
}

/** The migration for one finding, or a sentence that says why there is none. */
async function draftFor(connection: Connection, row: KeyRow, limits: Limits): Promise<Draft | string> {
  const { migration: kind, text } = row.remedy!;
  if (!kind) return text;
  // The client that runs the file adds its own prefix.
  const name = toBytes(row.key).slice(connection.prefix.length) as Bytes;
  const subject = toName(kind === 'splitObjects' ? (name.slice(0, name.lastIndexOf(':')) as Bytes) : name);
  if (subject.length === 0) return 'A migration cannot name an empty key. Rename it first.';
  const draft = (options: string[], note?: string): Draft => ({
    kind,
    subject,
    note,
    options: [
      `${kind === 'splitObjects' ? 'prefix' : 'key'}: ${literal(subject)},`,
      `database: ${row.database},`,
      ...options,
    ],
  });
  if (kind === 'boundList') {
    return draft(
      [
        'max: undefined, // how many elements to keep; the rest are discarded',
        "keep: undefined, // 'head' if LPUSH fills it, 'tail' if RPUSH does",
      ],
      'It discards data, so fill in max and keep. Delete the file if the list is a queue.',
    );
  }
  if (kind === 'trimStream') {
    return draft(
      ['maxLength: undefined, // or maxAgeMs; older entries go for good'],
      'It discards data, so fill in maxLength or maxAgeMs.',
    );
  }
  if (kind === 'splitObjects') {
    return draft(
      ['hot: [], // the fields that are read or changed most, as in your SplitObject'],
      'Fill in the hot fields.',
    );
  }
  const options = kind === 'chunkString' ? [] : [`shards: ${await shardCount(connection, row, limits)},`];
  const hasSiblings = toBytes(row.template ?? '').includes('*');
  if (!hasSiblings) return draft(options);
  return draft(
    options,
    'To take in like keys that grow later, put match and minSize in place of key, and run `keyshard maintain`.',
  );
}

function filesIn(folder: string): Promise<string[]> {
  return readdir(folder).catch(() => []);
}

/** The database that the folder's files are for, if they say. */
async function databaseOf(folder: string, files: string[]): Promise<number | undefined> {
  for (const file of files.filter(isMigrationFile)) {
    const named = /\bdatabase: (\d+)/.exec(await readFile(join(folder, file), 'utf8'));
    if (named) return Number(named[1]);
  }
  return undefined;
}

/** Writes a migration file for each finding of a scan. It changes nothing in Redis, and overwrites no file. */
export async function emitMigrations(
  client: RedisClient,
  { bigKeys, limits, databases }: ScanReport,
  folder: string,
): Promise<Emitted[]> {
  const emitted: Emitted[] = [];
  const present = await filesIn(folder);
  const usualDatabase = databases.length === 1 ? bigKeys[0]?.database : 0;
  const databaseAtTop = (await databaseOf(folder, present)) ?? usualDatabase;
  for (const database of new Set(bigKeys.map((row) => row.database))) {
    // Each database has a ledger of its own, so its files need a folder of their own.
    const subfolder = `db${database}`;
    const isAtTop = database === databaseAtTop && !present.includes(subfolder);
    const ownFolder = isAtTop ? folder : join(folder, subfolder);
    const rows = bigKeys.filter((row) => row.database === database);
    const emit = (connection: Connection): Promise<Emitted[]> =>
      emitInto(ownFolder, connection, rows, limits);
    emitted.push(...(await inDatabase(connectionOf(client), database, emit)));
  }
  return emitted;
}

/** A file's name after its timestamp. It is the same for the same finding, so that a second scan writes no second file. */
function fileNameOf({ subject, kind }: Draft, row: KeyRow): string {
  const words = toBytes(subject).replace(/[^A-Za-z0-9]+/g, '-');
  const slug = words.slice(0, 40).replace(/^-|-$/g, '');
  const hash = createHash('sha256').update(subject).update(`${kind} ${row.shards}`).digest('hex');
  return `${slug || 'key'}-${hash.slice(0, 8)}.ts`;
}

function sourceOf({ kind, options }: Draft, { elements, bytes }: KeyRow): string {
  const sizes: string[] = [];
  if (elements !== null) sizes.push(plural(elements, 'element'));
  if (bytes !== null) sizes.push(formatBytes(bytes));
  const comment = `// Found by keyshard scan: ${sizes.join(', ')}. Deploy keyshard to all code that uses it before this runs.`;
  return `${comment}\n${migrationSource(kind, options)}`;
}

async function emitInto(
  folder: string,
  connection: Connection,
  bigKeys: KeyRow[],
  limits: Limits,
): Promise<Emitted[]> {
  const existing = await filesIn(folder);
  const stamp = timestamp();
  const emitted: Emitted[] = [];
  for (const row of bigKeys.flatMap(oneByOne)) {
    const { key } = row;
    const draft = await draftFor(connection, row, limits);
    if (typeof draft === 'string') {
      emitted.push({ key, note: draft });
      continue;
    }
    const name = fileNameOf(draft, row);
    const earlier = existing.find((file) => file.endsWith(name));
    if (earlier) {
      emitted.push({ key, note: `The folder already has ${earlier}.` });
      continue;
    }
    const file = `${stamp}-${name}`;
    existing.push(file);
    const path = await writeMigration(folder, file, sourceOf(draft, row));
    emitted.push({ key, path, note: draft.note });
  }
  return emitted;
}
