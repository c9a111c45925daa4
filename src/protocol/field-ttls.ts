import { amend, restsOnPlain } from '../layout/manifest';
import type { StoredKey } from '../layout/stored-key';
import type { Bytes } from '../redis/bytes';
import { isReplyError, isUnknownCommand } from '../redis/failures';
import { tended } from './upkeep';

// Since Redis 7.4 and Valkey 9, a field of a hash may have a TTL of its own. A move carries the field's deadline with its
// value, so each copy of a field expires at the same millisecond, and one that has expired cannot come back.

/** HPEXPIRETIME's reply for a field that does not exist. */
export const NO_FIELD = -2;

/** Whether the server of a key has per-field TTLs. */
export async function knowsFieldTtls({ connection, names }: StoredKey): Promise<boolean> {
  try {
    await connection.call('HPEXPIRETIME', names.absent, 'FIELDS', 1, '');
  } catch (error) {
    if (isUnknownCommand(error)) return false;
    if (!isReplyError(error, 'NOPERM')) throw error;
  }
  return true;
}

/** The entry for a value, in the form that entries.ts describes. `deadline` is a reply of HPEXPIRETIME. */
export function entryOf(value: Bytes, deadline: number): Bytes {
  return (deadline >= 0 ? `@${deadline}=${value}` : `=${value}`) as Bytes;
}

/** Notes in a sharded hash's manifest that one of its fields has a TTL. */
export async function markFieldTtls(key: StoredKey): Promise<void> {
  for (;;) {
    const layout = await tended(key);
    const { manifest } = layout;
    if (manifest.fieldTtls || restsOnPlain(manifest) || manifest.type !== 'hash') return;
    if (await key.swap(layout, amend(manifest, { fieldTtls: true }))) return;
  }
}
