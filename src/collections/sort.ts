import { collectionType, HASH } from '../protocol/collection-types';
import { BATCH_ELEMENTS } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import type { SortPattern } from '../redis/command-options';
import type { Connection } from '../redis/connection';
import { hasCode } from '../errors';
import { FENCE_MARK } from '../layout/kinds';
import { unlessWrongType } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { Collection } from './collection';
import { valuesOf } from './fields';
import type { LiveKey } from './live-key';
import { bytesOf, readAll, type ReadLimit } from './read-all';
import { wholeSet } from './sorted/ordered';
import { readRange } from './sorted/ranges';

// What a SORT reads: the elements of its key, and the values that its patterns lead to.

/**
 * Reads a list in one command, as SORT itself does. Pages would miss or repeat elements if the list changed between
 * them. The first page only shows how much memory the whole will need.
 */
async function readList({ connection, name }: LiveKey, limit: ReadLimit): Promise<Bytes[]> {
  const [length, firstPage] = await Promise.all([
    connection.call('LLEN', name).then(Number),
    connection.call<Bytes[]>('LRANGE', name, 0, BATCH_ELEMENTS - 1),
  ]);
  const reserve = async (count: number, bytes: number): Promise<void> => {
    limit(count, 0);
    await limit.memory?.reserve(count, bytes);
  };
  let elements = firstPage;
  if (firstPage.length === BATCH_ELEMENTS) {
    await reserve(length, Math.ceil((bytesOf(firstPage) * length) / BATCH_ELEMENTS));
    elements = await connection.call<Bytes[]>('LRANGE', name, 0, -1);
  }
  await reserve(elements.length, bytesOf(elements));
  return elements;
}

/** The elements of a key of that `type`, in the key's own order if it has one. */
export function elementsToSort(key: LiveKey, type: string, limit: ReadLimit): Promise<Bytes[]> {
  if (type === 'list') return readList(key, limit);
  const collection = new Collection(
    key.connection,
    key.name,
    collectionType(type === 'zset' ? type : 'set')!,
  );
  if (type !== 'zset') return readAll(collection, limit);
  return readRange(collection, { window: wholeSet(false), extent: { start: 0, stop: -1 } }, false, limit);
}

async function stringAt(connection: Connection, name: Bytes): Promise<Bytes | null> {
  const value = await unlessWrongType(connection.call<Bytes | null>('GET', name));
  return !value?.startsWith(FENCE_MARK) ? (value ?? null) : null;
}

async function fieldAt(connection: Connection, name: Bytes, field: Bytes): Promise<Bytes | null> {
  try {
    const [value] = await valuesOf(new Collection(connection, name, HASH), [field]);
    return value!;
  } catch (error) {
    if (hasCode(error, 'WRONG_TYPE')) return null;
    throw error;
  }
}

/**
 * For each element, the value that the pattern leads to, in a plain key or a sharded one. A key of another type has none.
 * `onValue` may throw to stop a read that has grown too large.
 */
export function valuesByPattern(
  connection: Connection,
  { start, end, field }: SortPattern,
  elements: readonly Bytes[],
  onValue: (value: Bytes | null) => void,
): Promise<(Bytes | null)[]> {
  const lookUp = async (element: Bytes): Promise<Bytes | null> => {
    const name = (start + element + end) as Bytes;
    const value = await (field === undefined ? stringAt(connection, name) : fieldAt(connection, name, field));
    onValue(value);
    return value;
  };
  return fanOutOver(elements, lookUp, BATCH_ELEMENTS);
}
