import { messageOf } from '../../errors';
import { isReplyError, isTransient } from '../../redis/failures';
import { neutralize } from '../../redis/quoting';
import { isReadOnlyError } from '../read-only';
import { NoIndex } from './key-index';

const PAUSE_AFTER_A_DENIAL_MS = 60_000;
/** A replica may be a primary a moment later. */
const PAUSE_ON_A_REPLICA_MS = 5000;

/** Whether the Redis user lacks a right. Inside a script that error has no code of its own, so it is known by its text. */
export function isDenial(error: unknown): boolean {
  if (error instanceof NoIndex || isReplyError(error, 'NOPERM', 'NOAUTH')) return true;
  return isReplyError(error) && /ACL failure|can't (run|access)/.test(error.message);
}

/**
 * Takes the collector's failures, which never fail a call. A client that may not write stops collecting for a while.
 * Any other failure that is not transient gives one warning.
 */
export class Setbacks {
  private pausedUntil = 0;
  private hasWarned = false;

  get isPaused(): boolean {
    return performance.now() < this.pausedUntil;
  }

  note(error: unknown): void {
    // NoIndex concerns one key's index, and the user may well have the right to others.
    if (error instanceof NoIndex) return;
    if (isDenial(error)) this.pausedUntil = performance.now() + PAUSE_AFTER_A_DENIAL_MS;
    else if (isReadOnlyError(error)) this.pausedUntil = performance.now() + PAUSE_ON_A_REPLICA_MS;
    else if (!isTransient(error)) this.warn(error);
  }

  warn(error: unknown): void {
    if (this.hasWarned) return;
    this.hasWarned = true;
    const message = `keyshard cannot free what expired keys leave behind: ${neutralize(messageOf(error))}`;
    process.emitWarning(message, { code: 'KEYSHARD_NOT_COLLECTED' });
  }
}
