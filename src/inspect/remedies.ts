import { StoredKey } from '../layout/stored-key';
import { libraryOf } from '../move/plan/libraries';
import { describeNotes } from '../move/plan/noted-needs';
import { notesOn } from '../protocol/notes';
import { formatBytes } from '../quantities';
import { type Bytes, toBytes, toName } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { unlessBlocked } from '../redis/failures';
import { CHUNK_BYTES } from '../structures/string/chunks';
import type { KeyRow, Remedy } from './scan-report';
import { bytesOf, contentOf } from './string-content';
import type { Templates } from './templates';

const SHARDED_BY: Partial<Record<string, Remedy['migration']>> = {
  hash: 'shardHash',
  set: 'shardSet',
  zset: 'shardSortedSet',
};

/**
 * Guesses from its first and last byte whether a string is a JSON object. The last may be white space, such as a final
 * newline.
 */
async function isJsonObject(connection: Connection, key: Bytes): Promise<boolean> {
  const [first, last] = await Promise.all([bytesOf(connection, key, 0, 0), bytesOf(connection, key, -1, -1)]);
  const ends = (first + last).trim();
  return ends === '{}' || ends === '{';
}

/** Whether the key is a JSON object, and so is another whose name differs only in its id. */
async function isOneOfJsonObjects(
  connection: Connection,
  key: Bytes,
  templates: Templates,
): Promise<boolean> {
  if (!(await isJsonObject(connection, key))) return false;
  const siblings = templates.stringsBeside(key);
  const areObjects = await Promise.all(siblings.map((sibling) => isJsonObject(connection, sibling)));
  return areObjects.includes(true);
}

/**
 * The name of a Redis key that stands for the row. A family's row has only the stem of its names, so its member 0 is
 * used.
 */
function exampleKeyOf({ key, layout }: KeyRow): Bytes {
  return layout === 'family' ? (`${toBytes(key)}0` as Bytes) : toBytes(key);
}

const UNCHUNKABLE = {
  HyperLogLog: 'It is a HyperLogLog, which stays under 13 kB. Leave it as it is.',
  'maybe a bitmap':
    'It may be a bitmap, which must not be chunked: keep one key for each range of offsets. If it is only ever read and written whole, chunkString fits.',
  'maybe a log':
    'It may get APPEND or SETRANGE, which no chunked string takes: keep a log in a list or a stream. If it is only ever read and written whole, chunkString fits.',
};

async function remedyForString(connection: Connection, row: KeyRow, templates: Templates): Promise<Remedy> {
  const key = exampleKeyOf(row);
  const bytes = (row.fullestShard ?? row).bytes!;
  const content = row.layout === 'chunked' ? 'document' : await contentOf(connection, key, bytes);
  if (content !== 'document') return { text: UNCHUNKABLE[content] };
  if (row.layout === 'plain' && (await isOneOfJsonObjects(connection, key, templates))) {
    return {
      migration: 'splitObjects',
      text: 'It is a JSON object among its like. Part its hot fields from the rest with splitObjects.',
    };
  }
  return bytes > CHUNK_BYTES
    ? { migration: 'chunkString', text: 'Chunk it with chunkString.' }
    : { text: `Chunks are ${formatBytes(CHUNK_BYTES)}, so they would be no smaller.` };
}

async function remedyForCollection(connection: Connection, row: KeyRow): Promise<Remedy> {
  const { type, layout } = row;
  const migration = SHARDED_BY[type];
  if (!migration) return { text: `There is no migration for a ${type}.` };
  if ((row.fullestShard ?? row).elements === 1) {
    return { text: 'A single element is over the limit, and sharding cannot split that.' };
  }
  const how = `with ${migration} or keyshard split.`;
  if (layout === 'sharded') return { migration, text: `Give it more shards ${how}` };

  const notes = await notesOn(new StoredKey(connection, exampleKeyOf(row)), type);
  const needPlain = notes.filter(({ needs }) => needs === 'plain');
  if (needPlain.length > 0) {
    return { text: `Do not split it yet: ${describeNotes(needPlain)}, and no sharded key takes that.` };
  }
  const placement = notes.length > 0 ? ` Its shards will be together, since ${describeNotes(notes)}.` : '';
  return { migration, text: `Shard it ${how}${placement}` };
}

async function remedyFor(connection: Connection, row: KeyRow, templates: Templates): Promise<Remedy> {
  const { type, layout } = row;
  const library = await libraryOf(connection, exampleKeyOf(row));
  if (library) {
    return {
      library: library.name,
      text: `It is ${library.name}'s, and must not be split. ${library.remedy}`,
    };
  }
  if (layout === 'object') {
    return { text: 'A part of this split object is big. Move some of its fields to another part.' };
  }
  if (type === 'list') {
    return {
      migration: 'boundList',
      text: 'If it is a queue, add consumers. Bound it with boundList only if its old elements may go.',
    };
  }
  if (type === 'stream') {
    return { migration: 'trimStream', text: 'Trim it with trimStream, and give XADD a MAXLEN or MINID.' };
  }
  return type === 'string'
    ? remedyForString(connection, row, templates)
    : remedyForCollection(connection, row);
}

/** Adds to the row of a key that is over a limit its TTL, its remedy and its template. */
export async function diagnosed(connection: Connection, row: KeyRow, templates: Templates): Promise<KeyRow> {
  const key = exampleKeyOf(row);
  const [ttl, remedy] = await Promise.all([
    row.layout === 'family' ? undefined : unlessBlocked(connection.call('PTTL', key)),
    remedyFor(connection, row, templates),
  ]);
  const ttlMs = Number(ttl) >= 0 ? Number(ttl) : null;
  return { ...row, ...(ttl !== undefined && { ttlMs }), remedy, template: toName(templates.templateOf(key)) };
}
