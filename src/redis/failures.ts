import { KeyshardError, messageOf } from '../errors';
import type { Bytes } from './bytes';
import type { Delivery } from './command';
import { neutralize, quoted } from './quoting';

/**
 * An error that keyshard makes where Redis itself would have given one. It has the name that ioredis gives Redis's
 * errors, and its `cause` may say more.
 */
export class CommandError extends Error {
  override readonly name = 'ReplyError';
}

/** An error that Redis gave one of the commands in a script. */
export class ErrorInScript extends CommandError {}

/** Whether it is an error reply from Redis. If `prefixes` are given, its message must start with one of them. */
export function isReplyError(error: unknown, ...prefixes: string[]): error is Error {
  if (!(error instanceof Error) || error.name !== 'ReplyError') return false;
  return prefixes.length === 0 || prefixes.some((prefix) => error.message.startsWith(prefix));
}

export function rethrow(error: unknown): never {
  throw error;
}

/** The server lacks a command that it was sent. */
export function isUnknownCommand(error: unknown): boolean {
  return isReplyError(error, 'ERR unknown command');
}

/** The transport gave up on a slot that is migrating. The command was not applied. */
export function isSlotMigrating(error: unknown): boolean {
  return /^(Too many Cluster redirections\. Last error: \w+: )?(TRYAGAIN|ASK|MOVED) /.test(messageOf(error));
}

const fromTransport = new WeakSet<object>();

/** A lost connection has no error class of its own, so a transport notes each error with which it fails a command. */
export function noteCommandFailure(error: Error): void {
  fromTransport.add(error);
}

export function isConnectionFailure(error: unknown): boolean {
  return fromTransport.has(error as object) && !isReplyError(error);
}

/** How the proxy's error begins for a command that it could not send. */
export const PROXY_CANNOT_CONNECT = 'ERR keyshard proxy cannot reach Redis';

/** A failure that a reconnect, a failover or the end of a rebalance cures. */
export function isTransient(error: unknown): boolean {
  if (error instanceof KeyshardError) return error.code === 'SLOT_MIGRATING' || error.code === 'UNAVAILABLE';
  return (
    isConnectionFailure(error) ||
    isReplyError(
      error,
      'LOADING',
      'READONLY',
      'CLUSTERDOWN',
      'MASTERDOWN',
      'BUSY ',
      'UNBLOCKED',
      'NOREPLICAS',
      PROXY_CANNOT_CONNECT,
    )
  );
}

/** Resolves to undefined where an ACL or a managed service blocks the command, or the server lacks it. */
export async function unlessBlocked<T>(request: Promise<T>): Promise<T | undefined> {
  try {
    return await request;
  } catch (error) {
    if (isReplyError(error, 'NOPERM', 'ERR')) return undefined;
    throw error;
  }
}

/** Resolves to undefined where the key is of another type. */
export async function unlessWrongType<T>(request: Promise<T>): Promise<T | undefined> {
  try {
    return await request;
  } catch (error) {
    if (isReplyError(error, 'WRONGTYPE')) return undefined;
    throw error;
  }
}

/** Gives a failure from the transport a code, and names the key. */
export function explain(error: unknown, key: Bytes, effect: 'read' | 'write'): unknown {
  const reason = neutralize(messageOf(error));
  if (isReplyError(error)) {
    return new KeyshardError('REDIS_ERROR', `${reason} (key ${quoted(key)})`, { cause: error });
  }
  if (!isConnectionFailure(error)) return error;
  return effect === 'read'
    ? new KeyshardError('UNAVAILABLE', `Redis did not answer for ${quoted(key)} (${reason}). Try again.`, {
        cause: error,
      })
    : outcomeUnknown(key, error);
}

export function unreachableNode(address: string): KeyshardError {
  return new KeyshardError(
    'UNAVAILABLE',
    `The node at ${address} cannot be reached. Try again when it is back.`,
  );
}

export function outcomeUnknown(key: Bytes, cause: unknown): KeyshardError {
  return new KeyshardError(
    'OUTCOME_UNKNOWN',
    `Outcome unknown: Redis did not answer a write to ${quoted(key)} (${neutralize(messageOf(cause))}). Read the key before repeating it.`,
    { cause },
  );
}

export function explained<Result>(
  key: Bytes,
  effect: 'read' | 'write',
  work: () => Promise<Result>,
): Promise<Result> {
  return work().catch((error: unknown) => {
    throw explain(error, key, effect);
  });
}

/**
 * Throws UNSUPPORTED_SERVER if a script's error shows that the server is too old or lacks EVAL, and rethrows any other
 * error. Redis 6 takes a script's `#!lua` line for a syntax error.
 */
export function refuseOldServer(error: unknown): never {
  if (!isReplyError(error) || !/unexpected symbol near '#'|^ERR unknown command .eval/i.test(error.message)) {
    throw error;
  }
  throw new KeyshardError(
    'UNSUPPORTED_SERVER',
    'This server cannot run the scripts: keyshard needs Redis 7.0 or later, or Valkey, with EVAL.',
  );
}

/**
 * Whether a command that failed is sure not to have been applied, because its node could not be reached.
 *
 * The error must be CLUSTERDOWN, or a failure of the connection other than a timeout. And every socket that the command
 * was written to must still be open, which shows that its server answered by turning the command away. The delivery
 * must have been given a `sockets` list.
 */
export function neverArrived(error: unknown, { sockets }: Delivery): boolean {
  if (isReplyError(error, 'CLUSTERDOWN')) return !sockets!.some(({ destroyed }) => destroyed);
  return (
    isConnectionFailure(error) &&
    !/timed out/.test(messageOf(error)) &&
    !sockets!.some(({ destroyed }) => destroyed)
  );
}
