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

// A hash whose fields have TTLs of their own (Redis 7.4, Valkey 9) cannot be moved: the copy would drop the TTLs,
// and the frozen shards would change as they ran out.

export const FIELD_TTL_REMEDY =
  'it has per-field TTLs, which keyshard cannot keep. Remove them with HPERSIST first.';

/** False when it is certain that no field has one, which saves asking about each. */
export async function mayHaveFieldTtls(key: StoredKey, type: CollectionType): Promise<boolean> {
  if (type.name !== 'hash') return false;
  const { connection, names } = key;
  try {
    // The key and the field do not matter. This only shows whether the server has the command.
    await connection.call('HPEXPIRETIME', names.progress, 'FIELDS', 1, '');
  } catch (error) {
    if (isReplyError(error, 'ERR unknown command')) return false;
    if (!isReplyError(error, 'NOPERM')) throw error;
  }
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

/** `ask` sends HPEXPIRETIME, with the given arguments after its key. */
export async function anyFieldTtl(
  fields: Bytes[],
  ask: (args: Arg[]) => Promise<number[]>,
): Promise<boolean> {
  for (const batch of inBatches(fields, (field) => field.length)) {
    const deadlines = await ask(['FIELDS', batch.length, ...batch]);
    if (deadlines.some((deadline) => deadline >= 0)) return true;
  }
  return false;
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
    marks[#marks + 1] = expiresAt >= 0 and '1' or '0'
  end
end)
return { cursor, marks }`,
);

/** Throws if a field of the hash has a TTL. It has to ask about every field, unless the server has no such field at all. */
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
