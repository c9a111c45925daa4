import { generationsInUse } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { sum } from '../quantities';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { unlessBlocked } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { slotOf } from '../redis/slots';
import { isEmptyKey } from './life';

/** MEMORY USAGE over the shards that are in use. `options` is what follows the key. */
export async function memoryUsage(layout: Layout, options: Bytes[]): Promise<number | null> {
  const { key, manifest } = layout;
  if (await isEmptyKey(layout)) return null;
  const names = generationsInUse(manifest).flatMap((generation) => key.names.dataKeys(generation));
  return totalUsage(key.connection, names, options);
}

async function totalUsage(connection: Connection, names: Bytes[], options: Bytes[] = []): Promise<number> {
  const sizes = await fanOutOver(names, (name) =>
    connection.send<number | null>(slotOf(name), 'MEMORY', ['USAGE', name, ...options]),
  );
  return sum(sizes.map(Number));
}

/** The bytes that these keys use, estimated from a few elements of each. Null where MEMORY is blocked. */
export async function memoryOf(connection: Connection, names: Bytes[]): Promise<number | null> {
  return (await unlessBlocked(totalUsage(connection, names))) ?? null;
}
