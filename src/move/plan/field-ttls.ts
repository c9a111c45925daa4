import type { Shards } from '../../collections/shards';
import type { StoredKey } from '../../layout/stored-key';
import { type CollectionType, HASH } from '../../protocol/collection-types';
import { BATCH_BYTES, BATCH_ELEMENTS, inBatches } from '../../redis/batches';
import type { Bytes } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import { CursorWalk, type ReadPage } from '../../redis/cursor-walk';
import { isReplyError } from '../../redis/failures';
import { infoFields, infoOfPrimaries } from '../../redis/nodes';
import { defineScript } from '../../redis/script';
import { bucketScan } from './bucket-scan';
import { refusal } from './preflight';

// A copy would drop per-field TTLs (Redis 7.4, Valkey 9), and frozen keys would change as they ran out.

export const FIELD_TTL_REMEDY =
  'it has per-field TTLs, which keyshard cannot keep. Remove them with HPERSIST first.';

/** False when it is certain that no field has one, which saves asking about each. */
export async function mayHaveFieldTtls(key: StoredKey, type: CollectionType): Promise<boolean> {
  if (type.name !== 'hash') return false;
  const { connection, names } = key;
  try {
    await connection.call('HPEXPIRETIME', names.progress, 'FIELDS', 1, '');
  } catch (error) {
    if (isReplyError(error, 'ERR unknown command')) return false;
    if (!isReplyError(error, 'NOPERM')) throw error;
  }
  return (await infoOfPrimaries(connection, 'KEYSPACE')).some(({ info }) => {
    const database = info?.[`db${connection.database}`];
    const { subexpiry, keys_with_volatile_items } = infoFields(database);
    return !info || (database !== undefined && (subexpiry ?? keys_with_volatile_items) !== '0');
  });
}

export async function anyFieldTtl(
  fields: Bytes[],
  ask: (args: Arg[]) => Promise<number[]>,
): Promise<boolean> {
  for (const batch of inBatches(fields, (field) => field.length)) {
    if ((await ask(['FIELDS', batch.length, ...batch])).some((expiresAt) => expiresAt >= 0)) return true;
  }
  return false;
}

/** KEYS: a hash.  ARGV: cursor, count.  Reply: the next cursor, and for each field '1' if it has a TTL, or else '0'. */
const scanFieldTtls = defineScript(
  'reads',
  bucketScan(HASH),
  `local marks = {}
local cursor = eachBucket(KEYS[1], ARGV[1], tonumber(ARGV[2]), ${BATCH_BYTES}, function(items)
  for at = 1, #items, 2 do
    local expiresAt = redis.call('HPEXPIRETIME', KEYS[1], 'FIELDS', 1, items[at])[1]
    marks[#marks + 1] = expiresAt >= 0 and '1' or '0'
  end
end)
return { cursor, marks }`,
);

/** Asks about every field, where the server has any with a TTL. */
export async function refuseFieldTtls(
  key: StoredKey,
  shards: Shards,
  beforePage: () => Promise<void>,
): Promise<void> {
  const { type } = shards;
  if (!(await mayHaveFieldTtls(key, type))) return;
  const read: ReadPage = (shard, cursor, count, delivery) => {
    const { slot, data } = shards.address(shard);
    return key.connection.run(scanFieldTtls, slot, [data], [cursor, count], delivery);
  };
  const walk = new CursorWalk(key.connection, shards.parts, 1, read);
  while (!walk.isDone) {
    await beforePage();
    const marks = (await walk.next(BATCH_ELEMENTS)).flatMap(({ items }) => items);
    if (marks.some((mark) => mark === '1')) throw refusal(key, FIELD_TTL_REMEDY);
  }
}
