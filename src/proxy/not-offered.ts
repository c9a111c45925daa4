import { ofWholeCluster } from '../adapters/sockets/keyless-on-cluster';
import { encodeError, orError } from '../adapters/sockets/resp';
import { OF_ONE_NODE, OF_REPLICATION, SUBCOMMANDS_FOR_ANY_NODE } from '../commands/command-lists';
import { optionAt, titleOf, trackingSwitchIn } from '../redis/command-options';
import { CommandError, isReplyError } from '../redis/failures';
import type { CommandWords } from '../redis/transport';

/**
 * If a command concerns only the node that gets it: its name, with the subcommand where that decides. Otherwise
 * undefined.
 */
function ofOneNode({ name, args }: CommandWords): string | undefined {
  const title = titleOf(name, args);
  if (OF_ONE_NODE.has(title)) return title;
  return OF_ONE_NODE.has(name) && !SUBCOMMANDS_FOR_ANY_NODE.has(title) ? name : undefined;
}

/**
 * Turns a MOVED or an ASK into TRYAGAIN, for a command that was still being redirected when the proxy gave up. A
 * redirect would lead the client past the proxy.
 */
export function withoutRedirect(frame: Buffer): Buffer {
  if (!isReplyError(orError(frame), 'MOVED ', 'ASK ')) return frame;
  return encodeError(
    new CommandError('TRYAGAIN The slot is moving between nodes, and the command was not applied.'),
  );
}

/**
 * The error for CLIENT TRACKING with REDIRECT. The proxy makes the invalidations of sharded keys itself, and can send
 * each only on the same connection, behind the reply that it concerns.
 */
function errorIfRedirecting(command: CommandWords): Error | undefined {
  const { args } = command;
  const isRedirecting =
    trackingSwitchIn(command) === 'ON' && args.some((_, at) => optionAt(args, at) === 'REDIRECT');
  if (!isRedirecting) return undefined;
  const why =
    'a cache of a sharded key would go stale. Use RESP3, and take invalidations on the same connection.';
  return new CommandError(`ERR keyshard proxy does not offer CLIENT TRACKING with REDIRECT: ${why}`);
}

/** The error for a command that the proxy does not pass on. */
export function errorIfNotOffered(command: CommandWords, isCluster: boolean): Error | undefined {
  if (OF_REPLICATION.has(command.name)) {
    return new CommandError('ERR keyshard proxy does not carry replication. Connect to Redis directly.');
  }
  const what = isCluster ? ofOneNode(command) : undefined;
  if (what === undefined) return errorIfRedirecting(command);
  const why = 'it concerns one node. Send it to that node directly.';
  return new CommandError(`ERR keyshard proxy does not offer ${what} in front of a cluster: ${why}`);
}

/**
 * As `errorIfNotOffered`, for a command between MULTI and EXEC. A transaction runs on one node, which cannot answer for
 * the whole cluster.
 */
export function errorIfNotOfferedInMulti(command: CommandWords, isCluster: boolean): Error | undefined {
  const what = isCluster ? ofWholeCluster(command) : undefined;
  if (what === undefined) return errorIfNotOffered(command, isCluster);
  const why = 'a transaction runs on one node. Send it outside the transaction.';
  return new CommandError(
    `ERR keyshard proxy does not offer ${what} inside MULTI in front of a cluster: ${why}`,
  );
}
