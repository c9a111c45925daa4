import { formatBytes } from '../quantities';
import { type Bytes, toBytes, toName } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { isReplyError, unlessBlocked } from '../redis/failures';
import { CHUNK_BYTES } from '../structures/string/chunks';
import { libraryOf } from './libraries';
import type { KeyRow, Remedy } from './scan-report';
import type { Templates } from './templates';

const SHARDED_BY: Partial<Record<string, Remedy['migration']>> = {
  hash: 'shardHash',
  set: 'shardSet',
  zset: 'shardSortedSet',
};

/** Empty if the server refuses, as it does when the key is no longer a string. */
async function byteAt(connection: Connection, key: Bytes, at: number): Promise<string> {
  try {
    return await connection.call<Bytes>('GETRANGE', key, at, at);
  } catch (error) {
    if (isReplyError(error)) return '';
    throw error;
  }
}

/** A guess from the first byte and the last, which may be white space. */
async function isJsonObject(connection: Connection, key: Bytes): Promise<boolean> {
  const [first, last] = await Promise.all([byteAt(connection, key, 0), byteAt(connection, key, -1)]);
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

/** The name of a real key of the row. A family's row has only the stem, so it is that of its first member. */
function exampleKeyOf({ key, layout }: KeyRow): Bytes {
  return layout === 'family' ? (`${toBytes(key)}0` as Bytes) : toBytes(key);
}

async function remedyFor(connection: Connection, row: KeyRow, templates: Templates): Promise<Remedy> {
  const { type, layout } = row;
  const key = exampleKeyOf(row);
  const library = await libraryOf(connection, key);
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
    return { migration: 'boundList', text: 'Bound it with boundList, if its old elements may go.' };
  }
  if (type === 'stream') {
    return { migration: 'trimStream', text: 'Trim it with trimStream, and give XADD a MAXLEN or MINID.' };
  }
  const { bytes, elements } = row.fullestShard ?? row;
  if (type === 'string') {
    if (layout === 'plain' && (await isOneOfJsonObjects(connection, key, templates))) {
      return {
        migration: 'splitObjects',
        text: 'It is a JSON object among its like. Part its hot fields from the rest with splitObjects.',
      };
    }
    return bytes! > CHUNK_BYTES
      ? { migration: 'chunkString', text: 'Chunk it with chunkString.' }
      : { text: `Chunks are ${formatBytes(CHUNK_BYTES)}, so they would be no smaller.` };
  }
  const migration = SHARDED_BY[type];
  if (!migration) return { text: `There is no migration for a ${type}.` };
  if (elements === 1) return { text: 'A single element is over the limit, and sharding cannot split that.' };
  return {
    migration,
    text: `${layout === 'sharded' ? 'Give it more shards' : 'Shard it'} with ${migration} or keyshard split.`,
  };
}

/** A finding, with its TTL and its remedy. */
export async function diagnosed(connection: Connection, row: KeyRow, templates: Templates): Promise<KeyRow> {
  const key = exampleKeyOf(row);
  const [ttl, remedy] = await Promise.all([
    row.layout === 'family' ? undefined : unlessBlocked(connection.call('PTTL', key)),
    remedyFor(connection, row, templates),
  ]);
  const ttlMs = Number(ttl) >= 0 ? Number(ttl) : null;
  return { ...row, ttlMs, remedy, template: toName(templates.templateOf(key)) };
}
