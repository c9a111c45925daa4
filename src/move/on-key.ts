import { type Layout, StoredKey } from '../layout/stored-key';
import type { RedisClient } from '../redis/client';
import { explained } from '../redis/failures';
import { missingKey } from './plan/plan';

/** Runs one of the public functions on a key, and turns Redis's errors into keyshard's own. */
export async function onKey<Result>(
  client: RedisClient,
  name: string | Buffer,
  work: (key: StoredKey) => Promise<Result>,
): Promise<Result> {
  const key = StoredKey.of(client, name);
  return explained(key.name, 'read', () => work(key));
}

export function assertExists(layout: Layout): void {
  if (layout.keyType === 'none' && layout.stored === '') throw missingKey(layout.key);
}
