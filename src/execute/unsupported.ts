import { WRONG_TYPE } from '../commands/parsing';
import { hasCode, type KeyshardError } from '../errors';
import { destination } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import type { Need } from '../protocol/notes';
import { CANNOT_RUN_ON } from '../protocol/together/core';
import { type Bytes, toBytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import type { Connection } from '../redis/connection';
import { countRefusal } from '../redis/counters';
import { CommandError, ErrorInScript, isReplyError, isUnknownCommand } from '../redis/failures';
import { commandLine, quoted } from '../redis/quoting';
import { slotOf } from '../redis/slots';

/**
 * Marks a call that keyshard turned down, for a move that reads MONITOR. It is followed by the command's name,
 * NEEDS_MARK, and what the call needs.
 */
export const UNSUPPORTED_MARK = 'keyshard:refused:';
export const NEEDS_MARK = ':needs:';

/** What Redis adds to the error of a command that a script ran. Valkey may leave out the SHA1. */
const IN_A_SCRIPT = / script: (?:[0-9a-f]{40}, )?on @user_script:\d+\.$/;

/** Puts an error of keyshard's, or of one of its scripts, into the words that Redis has for the command itself. */
export function asRedisWould(error: unknown): unknown {
  if (hasCode(error, 'WRONG_TYPE')) return new CommandError(WRONG_TYPE, { cause: error });
  const isFromScript = isReplyError(error) && IN_A_SCRIPT.test(error.message);
  return isFromScript ? new ErrorInScript(error.message.replace(IN_A_SCRIPT, '')) : error;
}

/**
 * The error to report for a command that some servers lack, and that has failed with `met`. On a server that lacks
 * it, `met` may speak of a shard, a script or a key's type, so this resolves to the server's own error for the call
 * instead. On any other server it resolves to `met`.
 */
export async function errorOfRecent(
  connection: Connection,
  name: Keyword,
  args: Bytes[],
  met: unknown,
): Promise<unknown> {
  const errorFor = (words: Bytes[]): Promise<unknown> =>
    connection.send(slotOf(args[0]!), name, words).catch((error: unknown) => error);
  const isLacking = isReplyError(met) && isUnknownCommand(await errorFor([]));
  return isLacking ? errorFor(args) : met;
}

/** The codes with which keyshard turns down a call that Redis would have run on a plain key. */
const REFUSING_CODES = [
  'MOVE_IN_PROGRESS',
  'LAYOUT_DAMAGED',
  'NEWER_FORMAT',
  'MAY_EVICT',
  'INDEXED',
  'SLOT_MIGRATING',
] as const;

export function countIfUnsupported(command: string, error: unknown): void {
  if (error instanceof Unsupported) countRefusal(error.commandName, error.code);
  else if (hasCode(error, ...REFUSING_CODES)) countRefusal(command, (error as KeyshardError).code);
}

/** The one error for what cannot work on a sharded key. */
export class Unsupported extends CommandError {
  readonly code = 'UNSUPPORTED';
  /** What would let the call through. */
  needs: Need = 'plain';

  constructor(
    readonly commandName: string,
    readonly key: Bytes,
    why = 'cannot run on it',
    remedy = 'Use commands that work on shards',
    subject = commandName,
  ) {
    const wayOut = `${remedy}, or make it plain again with \`${commandLine('split', key, '--shards 1')}\`.`;
    super(`ERR ${quoted(key)} is sharded, and ${subject} ${why}. ${wayOut}`);
  }
}

const REFUSAL_IN_LUA = new RegExp(`^ERR (.+?)${CANNOT_RUN_ON}("(?:[^"\\\\]|\\\\.)*")`);

/**
 * If `result` is the library's error for something unsupported that it met while running: what that was, and the key.
 */
export function unsupportedInLua(result: unknown): { what: string; key: Bytes } | undefined {
  const [, what, key] = (result instanceof Error && REFUSAL_IN_LUA.exec(result.message)) || [];
  return what === undefined ? undefined : { what, key: toBytes(JSON.parse(key!) as string) };
}

/** The error for a command that shards would take if they were together. */
export function needsThemTogether(name: string, { key, manifest }: Layout, why: string): Unsupported {
  const flags = `--shards ${destination(manifest)!.shards} --together`;
  const remedy = `Bring its shards together with \`${commandLine('split', key.name, flags)}\``;
  const unsupported = new Unsupported(name, key.name, why, remedy);
  unsupported.needs = 'together';
  return unsupported;
}
