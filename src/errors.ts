/** Stable codes; docs/errors.md gives the cause and remedy of each. */
export type ErrorCode =
  | 'INVALID_ARGUMENT'
  | 'INVALID_VALUE'
  | 'WRONG_TYPE'
  | 'KEY_NOT_FOUND'
  | 'TOO_LARGE'
  | 'NOT_EXPIRING'
  | 'MAY_EVICT'
  | 'NEWER_FORMAT'
  | 'LAYOUT_DAMAGED'
  | 'MOVE_IN_PROGRESS'
  | 'MOVE_REFUSED'
  | 'MOVE_STOPPED'
  | 'MOVE_ABORTED'
  | 'NO_MOVE'
  | 'INTERRUPTED'
  | 'BELOW_FLOOR'
  | 'BAD_MIGRATION'
  | 'MIGRATION_EDITED'
  | 'IRREVERSIBLE'
  | 'LOAD_FAILED'
  | 'OVERLOADED'
  | 'RATE_LIMITED'
  | 'VERSION_GONE'
  | 'SLOT_MIGRATING'
  | 'REDIS_ERROR'
  | 'UNAVAILABLE'
  | 'OUTCOME_UNKNOWN';

export class KeyshardError extends Error {
  override readonly name: string = 'KeyshardError';

  constructor(
    readonly code: ErrorCode,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

export function hasCode(error: unknown, ...codes: ErrorCode[]): boolean {
  return error instanceof KeyshardError && codes.includes(error.code);
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
