import type { StoredKey } from '../layout/stored-key';
import type { Bytes } from '../redis/bytes';
import { MARKER, Partition } from '../structures/object/partition';

/** The other keys that hold the data of a split object. */
export async function companionsOf(key: StoredKey): Promise<Bytes[]> {
  const { connection, names } = key;
  const isList = (await connection.call<Bytes>('TYPE', key.name)) === 'list';
  const marker = isList ? await connection.call<Bytes | null>('LINDEX', key.name, 0) : null;
  return marker?.startsWith(MARKER)
    ? Partition.fromMarker(marker, key.label).parts.map((part) => names.companion(`part.${part}`))
    : [];
}
