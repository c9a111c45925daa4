import { WRONG_TYPE } from '../commands/parsing';
import { hasCode } from '../errors';
import { type Bytes, toBytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { CommandError } from '../redis/failures';
import { commandLine, quoted } from '../redis/quoting';

/** By this a rehearsal, which reads MONITOR, knows of a call that keyshard refused. The command's name follows it. */
export const REFUSAL_MARK = 'keyshard:refused:';

/** Puts keyshard's error for a key of the wrong type into Redis's words. */
export function asRedisWould(error: unknown): unknown {
  return hasCode(error, 'WRONG_TYPE') ? new CommandError(WRONG_TYPE, { cause: error }) : error;
}

/** The one error for what cannot work on a sharded key. */
export class Unsupported extends CommandError {
  readonly code = 'UNSUPPORTED';

  constructor(
    private readonly commandName: string,
    private readonly key: Bytes,
    why = 'cannot run on it',
    remedy = 'Use commands that work on shards',
  ) {
    const wayOut = `${remedy}, or make it plain again with \`${commandLine('split', key, '--shards 1')}\`.`;
    super(`ERR ${quoted(key)} is sharded, and ${commandName} ${why}. ${wayOut}`);
  }

  /**
   * A move watches the server's count of WRONGTYPE errors for callers that it breaks. The server has seen nothing of
   * this call, so the fence is made to give one.
   */
  tellServer(connection: Connection): void {
    connection.call('HEXISTS', this.key, toBytes(REFUSAL_MARK + this.commandName)).catch(() => undefined);
  }
}
