import { DAY_MS } from '../layout/manifest-scripts';
import type { StoredKey } from '../layout/stored-key';
import type { Bytes } from '../redis/bytes';
import { defineScript } from '../redis/script';

// A key that is renamed during a move in place takes its move along, but its runner knows only the old name. So the
// client first records the new name beside the old one. That is only a hint: the rename may never be applied.

/** KEYS: 1 the set of new names.  ARGV: 1 a name.  Reply: nil. */
const add = defineScript(
  'frees',
  `redis.call('SADD', KEYS[1], ARGV[1])
redis.call('PEXPIRE', KEYS[1], ${DAY_MS})`,
);

export async function leaveNewName({ connection, names }: StoredKey, newName: Bytes): Promise<void> {
  await connection.run(add, names.slot, [names.renamed], [newName]);
}

/** Removes one of the names that the key may have been given. Null if there is none left. */
export function takeNewName({ connection, names }: StoredKey): Promise<Bytes | null> {
  return connection.call('SPOP', names.renamed);
}
