import { BatchSizer } from '../pacing/batch-sizer';
import type { Checkpoint, Pacer } from '../pacing/pacer';
import { isEvicting } from '../pacing/room';
import { type CollectionType, collectionType } from '../protocol/collection-types';
import { BATCH_BYTES, BATCH_ELEMENTS, inBatches } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { CursorWalk, fieldsOf, type ReadPage, type ScanReply } from '../redis/cursor-walk';
import { defineScript, type Script } from '../redis/script';
import { slotOf } from '../redis/slots';
import { bucketScan } from './plan/bucket-scan';

/** Removes up to `count` elements. Resolves to how many went, or to null once there is no more to do. */
type RemoveBatch = (count: number) => Promise<number | null>;

/** KEYS: the key.  ARGV: cursor, count.  Reply: as a scan's, with the fields alone. */
function readFields(type: CollectionType): Script {
  return defineScript(
    'reads',
    bucketScan(type),
    `local fields = {}
local cursor = eachBucket(KEYS[1], ARGV[1], tonumber(ARGV[2]), ${BATCH_BYTES}, function(items)
  for i = 1, #items, ${type.scanWidth} do fields[#fields + 1] = items[i] end
end)
return { cursor, fields }`,
  );
}

/** Reads pages of fields. A reply full of values could make Redis evict keys, so where it evicts a script leaves them out. */
async function fieldReader(connection: Connection, name: Bytes, type: CollectionType): Promise<ReadPage> {
  const slot = slotOf(name);
  if (await isEvicting(connection)) {
    const script = readFields(type);
    return (_, cursor, count, delivery) => connection.run(script, slot, [name], [cursor, count], delivery);
  }
  return async (_, cursor, count, delivery) => {
    const [next, items] = await connection.send<ScanReply>(
      slot,
      type.scan,
      [name, cursor, 'COUNT', count],
      delivery,
    );
    return [next, fieldsOf(items, type.scanWidth)];
  };
}

async function removerFor(
  connection: Connection,
  name: Bytes,
  typeName: string,
): Promise<RemoveBatch | undefined> {
  const type = collectionType(typeName);
  if (type) {
    // The cursor is carried along: scanning from 0 again and again finds only emptied buckets.
    const walk = new CursorWalk(connection, 1, 1, await fieldReader(connection, name, type));
    return async (count) => {
      if (walk.isDone) return null;
      const fields = (await walk.next(count))[0]?.items ?? [];
      for (const batch of inBatches(fields, (field) => field.length)) {
        await connection.call(type.remove, name, ...batch);
      }
      return fields.length;
    };
  }
  if (typeName !== 'list' && typeName !== 'stream') return undefined;
  let left: number | undefined;
  return async (count) => {
    left ??= Number(await connection.call(typeName === 'list' ? 'LLEN' : 'XLEN', name));
    if (left === 0) return null;
    const taken = Math.min(left, count);
    left -= taken;
    await (typeName === 'list'
      ? connection.call('LTRIM', name, taken, -1)
      : connection.call('XTRIM', name, 'MAXLEN', left));
    return taken;
  };
}

/** Removes a key's elements in paced batches. It leaves strings, and so fences, alone. */
export async function drain(
  connection: Connection,
  name: Bytes,
  pacer: Pacer,
  checkpoint: Checkpoint,
): Promise<void> {
  const removeBatch = await removerFor(connection, name, await connection.call<Bytes>('TYPE', name));
  const sizer = new BatchSizer(BATCH_ELEMENTS);
  for (let removed: number | null = 0; removeBatch && removed !== null;) {
    await pacer.turn(removed, checkpoint);
    removed = await pacer.timed(
      sizer,
      () => removeBatch(pacer.sizeFrom(sizer)),
      (count) => count ?? 0,
      checkpoint,
    );
  }
}
