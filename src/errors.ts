/** Stable codes; docs/what-if.md gives the cause and remedy of each. */
export type ErrorCode =
  | 'INVALID_ARGUMENT'
  | 'INVALID_VALUE'
  | 'WRONG_TYPE'
  | 'KEY_NOT_FOUND'
  | 'TOO_LARGE'
  | 'MAY_EVICT'
  | 'INDEXED'
  | 'NEWER_FORMAT'
  | 'LAYOUT_DAMAGED'
  | 'MOVE_IN_PROGRESS'
  | 'MOVE_REFUSED'
  | 'MOVE_STOPPED'
  | 'MOVE_ABORTED'
  | 'DATA_LOST'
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
  | 'STORE_FAILED'
  | 'SLOT_MIGRATING'
  | 'UNSUPPORTED_CLIENT'
  | 'UNSUPPORTED_SERVER'
  | 'REDIS_ERROR'
  | 'UNAVAILABLE'
  | 'OUTCOME_UNKNOWN';

export class KeyshardError extends Error {
  override readonly name: string = 'KeyshardError';
  /** Set only when a pop fails halfway: the elements that it had already removed, in the form of its usual result. */
  declare popped?: unknown[];
  /**
   * Set only when a split or a scan is refused because a cluster slot is half migrated: shell commands that put the
   * slot back.
   */
  declare commands?: string[];
  /** Set only when a split is refused after its plan was made: that plan, a `SplitPlan`. */
  declare plan?: object;

  constructor(
    readonly code: ErrorCode,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

/**
 * Adds to the error of a failed pop the `count` elements that it had already removed, so that they are not lost.
 * The property is not enumerable, so logging the error shows none of them.
 */
export function withPopped(error: unknown, popped: unknown[], count = popped.length): unknown {
  if (count === 0) return error;
  const code = error instanceof KeyshardError ? error.code : 'REDIS_ERROR';
  const message = `${messageOf(error)} The pop had already removed ${count}; they are in this error's \`popped\`.`;
  const failure = new KeyshardError(code, message, { cause: error });
  Object.defineProperty(failure, 'popped', { value: popped });
  return failure;
}

export function hasCode(error: unknown, ...codes: ErrorCode[]): boolean {
  return error instanceof KeyshardError && codes.includes(error.code);
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
