import { isReplyError } from '../redis/failures';

/** Whether a write failed because the server is a replica or the user may only read. Nothing was applied. */
export function isReadOnlyError(error: unknown): boolean {
  return isReplyError(error, 'READONLY', 'NOPERM');
}

/**
 * A `catch` handler for a write that a reader makes on the side. If the reader may not write, the read goes on without
 * it.
 */
export function ignoreIfReadOnly(error: unknown): void {
  if (!isReadOnlyError(error)) throw error;
}
