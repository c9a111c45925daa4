import { forgetNotes } from '../protocol/notes';
import type { RedisClient } from '../redis/client';
import { onKey } from './on-key';

/**
 * Removes the notes that clients have left about keys like this one, and the record of the calls that it has refused. It
 * resolves to how many there were. A client that still makes such a call notes it again within ten minutes.
 */
export function forgetCalls(client: RedisClient, key: string | Buffer): Promise<number> {
  return onKey(client, key, forgetNotes);
}
