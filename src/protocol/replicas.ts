import { isReplyError } from '../redis/failures';

/** The server is a replica, and has refused a write. Nothing was applied. */
export function isReplicaRefusal(error: unknown): boolean {
  return isReplyError(error, 'READONLY');
}

/** Catches the failure of a step that a reader takes on the side. On a replica, the read goes on without that step. */
export function ignoreOnReplica(error: unknown): void {
  if (!isReplicaRefusal(error)) throw error;
}
