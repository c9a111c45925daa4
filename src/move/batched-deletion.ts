import { BatchSizer } from '../pacing/batch-sizer';
import type { Checkpoint, Pacer } from '../pacing/pacer';
import { isEvicting } from '../pacing/room';
import { type CollectionType, collectionType } from '../protocol/collection-types';
import { BATCH_BYTES, BATCH_ELEMENTS, inBatches } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import type { Arg } from '../redis/command';
import type { Connection } from '../redis/connection';
import { CursorWalk, fieldsOf, type ReadPage, type ScanReply } from '../redis/cursor-walk';
import { defineScript, type Script } from '../redis/script';
import { slotOf } from '../redis/slots';
import { bucketScan } from './plan/bucket-scan';

/** Empties one Redis key, a batch at a time. */
interface Remover {
  isDone(): boolean;
  /** Removes up to about `count` elements, and resolves to how many went. */
  remove(count: number): Promise<number>;
}

/**
 * Scans a collection, and leaves its values out.
 * KEYS: 1 the collection.  ARGV: 1 the cursor, 2 about how many fields to read.  Reply: the next cursor, and the fields.
 */
function scanFields(type: CollectionType): Script {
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

/**
 * Reads pages of fields. A reply full of values could make Redis evict keys, so on a server that evicts, a script
 * leaves the values out. The script more than doubles the server's work for a deletion, so other servers get a plain
 * scan.
 */
async function fieldReader(connection: Connection, name: Bytes, type: CollectionType): Promise<ReadPage> {
  const slot = slotOf(name);
  if (await isEvicting(connection)) {
    const script = scanFields(type);
    return (_shard, cursor, count, delivery) =>
      connection.run(script, slot, [name], [cursor, count], delivery);
  }
  return async (_shard, cursor, count, delivery) => {
    const args: Arg[] = [name, cursor, 'COUNT', count];
    const [next, items] = await connection.send<ScanReply>(slot, type.scan, args, delivery);
    return [next, fieldsOf(items, type.scanWidth)];
  };
}

async function collectionRemover(
  connection: Connection,
  name: Bytes,
  type: CollectionType,
): Promise<Remover> {
  // One walk serves all batches: scanning from 0 again and again finds only emptied buckets.
  const walk = new CursorWalk(connection, 1, 1, await fieldReader(connection, name, type));
  return {
    isDone: () => walk.isDone,
    async remove(count) {
      const [page] = await walk.next(count);
      const fields = page?.items ?? [];
      for (const batch of inBatches(fields, (field) => field.length)) {
        await connection.call(type.remove, name, ...batch);
      }
      return fields.length;
    },
  };
}

/** Trims a list or a stream from its start. It ends after as many elements as there were at first, however fast more are added. */
async function trimmingRemover(
  connection: Connection,
  name: Bytes,
  type: 'list' | 'stream',
): Promise<Remover> {
  let left = Number(await connection.call(type === 'list' ? 'LLEN' : 'XLEN', name));
  return {
    isDone: () => left === 0,
    async remove(count) {
      const taken = Math.min(left, count);
      left -= taken;
      if (type === 'list') await connection.call('LTRIM', name, taken, -1);
      else await connection.call('XTRIM', name, 'MAXLEN', left);
      return taken;
    },
  };
}

async function removerFor(connection: Connection, name: Bytes): Promise<Remover | undefined> {
  const typeName = await connection.call<string>('TYPE', name);
  if (typeName === 'list' || typeName === 'stream') return trimmingRemover(connection, name, typeName);
  const type = collectionType(typeName);
  return type && collectionRemover(connection, name, type);
}

/** Removes a key's elements in paced batches. It leaves strings, and so fences, alone. */
export async function deleteInBatches(
  connection: Connection,
  name: Bytes,
  pacer: Pacer,
  checkpoint: Checkpoint,
): Promise<void> {
  const remover = await removerFor(connection, name);
  if (!remover) return;
  const sizer = new BatchSizer(BATCH_ELEMENTS);
  const removeBatch = (): Promise<number> => remover.remove(pacer.sizeFrom(sizer));
  await pacer.untilDue(0, checkpoint);
  while (!remover.isDone()) {
    const removed = await pacer.timed(sizer, removeBatch, (count) => count, checkpoint);
    // A batch's size is known only afterwards, so that is when it counts against the rate.
    await pacer.untilDue(removed, checkpoint);
  }
}
