import type { Shards } from '../../collections/shards';
import type { StoredKey } from '../../layout/stored-key';
import { type CollectionType, HASH } from '../../protocol/collection-types';
import { knowsFieldTtls } from '../../protocol/field-ttls';
import { BATCH_BYTES, BATCH_ELEMENTS } from '../../redis/batches';
import { CursorWalk, type ReadPage } from '../../redis/cursor-walk';
import { infoFields, infoOfPrimaries } from '../../redis/nodes';
import { defineScript } from '../../redis/script';
import { bucketScan } from './bucket-scan';

// Whether the fields of a hash have TTLs of their own. Such a hash changes by itself, so its move can keep no old copy.

/** False if it is certain that no field has a TTL, which saves asking about each field. */
export async function mayHaveFieldTtls(key: StoredKey, type: CollectionType): Promise<boolean> {
  if (type.name !== 'hash' || !(await knowsFieldTtls(key))) return false;
  const { connection } = key;
  const nodes = await infoOfPrimaries(connection, 'KEYSPACE');
  return nodes.some(({ info }) => {
    if (!info) return true;
    const database = info[`db${connection.database}`];
    if (database === undefined) return false;
    // Redis and Valkey each have a name of their own for the number of hashes with such fields.
    const { subexpiry, keys_with_volatile_items } = infoFields(database);
    return (subexpiry ?? keys_with_volatile_items) !== '0';
  });
}

/**
 * Scans a hash for fields with a TTL.
 * KEYS: 1 the hash.  ARGV: 1 the cursor, 2 about how many fields to look at.
 * Reply: the next cursor, and for each field '1' if it has a TTL, or else '0'.
 */
const scanFieldTtls = defineScript(
  'reads',
  bucketScan(HASH),
  `local marks = {}
local cursor = eachBucket(KEYS[1], ARGV[1], tonumber(ARGV[2]), ${BATCH_BYTES}, function(items)
  for at = 1, #items, 2 do
    local expiresAt = redis.call('HPEXPIRETIME', KEYS[1], 'FIELDS', 1, items[at])[1]
    marks[#marks + 1] = expiresAt ~= -1 and '1' or '0'
  end
end)
return { cursor, marks }`,
);

/** Whether a field of the hash has a TTL. It has to ask about every field, unless the server has no such field at all. */
export async function hasFieldTtls(
  key: StoredKey,
  shards: Shards,
  beforePage: () => Promise<void>,
): Promise<boolean> {
  const { type } = shards;
  if (!(await mayHaveFieldTtls(key, type))) return false;
  const read: ReadPage = (shard, cursor, count, delivery) => {
    const { slot, data } = shards.address(shard);
    return key.connection.run(scanFieldTtls, slot, [data], [cursor, count], delivery);
  };
  const walk = new CursorWalk(key.connection, shards.parts, 1, read);
  while (!walk.isDone) {
    await beforePage();
    const marks = (await walk.next(BATCH_ELEMENTS)).flatMap(({ items }) => items);
    if (marks.some((mark) => mark === '1')) return true;
  }
  return false;
}
