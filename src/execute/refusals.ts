import { WRONG_TYPE } from '../commands/parsing';
import { hasCode } from '../errors';
import { destination } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { type Bytes, toBytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import type { Connection } from '../redis/connection';
import { CommandError, ErrorInScript, isReplyError, isUnknownCommand } from '../redis/failures';
import { commandLine, quoted } from '../redis/quoting';
import { slotOf } from '../redis/slots';

/** By this a rehearsal, which reads MONITOR, knows of a call that keyshard refused. The command's name follows it. */
export const REFUSAL_MARK = 'keyshard:refused:';

/** What Redis adds to the error of a command that a script ran. */
const IN_A_SCRIPT = / script: [0-9a-f]{40}, on @user_script:\d+\.$/;

/** Puts an error of keyshard's, or of one of its scripts, into the words that Redis has for the command itself. */
export function asRedisWould(error: unknown): unknown {
  if (hasCode(error, 'WRONG_TYPE')) return new CommandError(WRONG_TYPE, { cause: error });
  const isFromScript = isReplyError(error) && IN_A_SCRIPT.test(error.message);
  return isFromScript ? new ErrorInScript(error.message.replace(IN_A_SCRIPT, '')) : error;
}

/**
 * For a command that some servers lack, and that has failed with `met`. That error may speak of a shard or a script, or of a
 * key's type. If this server lacks the command, it resolves to the server's own error for the call instead.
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

/** The one error for what cannot work on a sharded key. */
export class Unsupported extends CommandError {
  readonly code = 'UNSUPPORTED';

  constructor(
    private readonly commandName: string,
    private readonly key: Bytes,
    why = 'cannot run on it',
    remedy = 'Use commands that work on shards',
    subject = commandName,
  ) {
    const wayOut = `${remedy}, or make it plain again with \`${commandLine('split', key, '--shards 1')}\`.`;
    super(`ERR ${quoted(key)} is sharded, and ${subject} ${why}. ${wayOut}`);
  }

  /**
   * A move watches the server's count of WRONGTYPE errors for callers that it breaks. The server has seen nothing of
   * this call, so the fence is made to give one.
   */
  tellServer(connection: Connection): void {
    connection.call('HEXISTS', this.key, toBytes(REFUSAL_MARK + this.commandName)).catch(() => undefined);
  }
}

/** The error for a command that shards would take if they were together. */
export function needsThemTogether(name: string, { key, manifest }: Layout, why: string): Unsupported {
  const flags = `--shards ${destination(manifest)!.shards} --together`;
  const remedy = `Bring its shards together with \`${commandLine('split', key.name, flags)}\``;
  return new Unsupported(name, key.name, why, remedy);
}
