import { isReplyError } from '../redis/failures';

/** A write was refused, because the server is a replica or the user may only read. Nothing was applied. */
export function isWriteRefusal(error: unknown): boolean {
  return isReplyError(error, 'READONLY', 'NOPERM');
}

/** Catches the failure of a step that a reader takes on the side. Where it may not write, the read goes on without that step. */
export function ignoreIfReadOnly(error: unknown): void {
  if (!isWriteRefusal(error)) throw error;
}
