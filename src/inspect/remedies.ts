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

/** It reads the first byte and the last. */
async function isJsonObject(connection: Connection, key: Bytes): Promise<boolean> {
  const byteAt = (at: number): Promise<unknown> =>
    connection
      .call('GETRANGE', key, at, at)
      .catch((error: unknown) => (isReplyError(error) ? '' : Promise.reject(error as Error)));
  return (
    (await Promise.all([byteAt(0), byteAt(-1)]))
      .join('')
      .trim()
      .match(/^\{\}?$/) !== null
  );
}

async function remedyFor(connection: Connection, row: KeyRow, templates: Templates): Promise<Remedy> {
  const { type, layout } = row;
  const key = toBytes(row.key);
  const library = await libraryOf(connection, layout === 'family' ? (`${key}0` as Bytes) : key);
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
    const siblings =
      layout === 'plain' && (await isJsonObject(connection, key)) ? templates.stringsBeside(key) : [];
    if ((await Promise.all(siblings.map((sibling) => isJsonObject(connection, sibling)))).includes(true)) {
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
  const key = toBytes(row.key);
  const [ttl, remedy] = await Promise.all([
    row.layout === 'family' ? -1 : unlessBlocked(connection.call('PTTL', key)),
    remedyFor(connection, row, templates),
  ]);
  const template = toName(templates.templateOf(row.layout === 'family' ? (`${key}0` as Bytes) : key));
  return { ...row, ttlMs: Number(ttl) >= 0 ? Number(ttl) : null, remedy, template };
}
