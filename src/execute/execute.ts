import type { Caller } from '../commands/command';
import { COMMANDS, keyIndexes } from '../commands/table';
import { collectorOf } from '../protocol/collector/collector';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import type { Reply, Shape } from '../redis/replies';
import type { EndSpan } from '../redis/transport';
import { schedulerOf } from './scheduler/scheduler';
import { TableCall } from './table-call';

// How the typed wrappers run the commands of the table.

type Resolve = (reply: Reply, shape: Shape) => void;
type Reject = (error: unknown) => void;

function endingSpan(endSpan: EndSpan, resolve: Resolve, reject: Reject): [Resolve, Reject] {
  return [
    (reply, shape) => {
      endSpan();
      resolve(reply, shape);
    },
    (error) => {
      endSpan(error);
      reject(error);
    },
  ];
}

/**
 * Runs a command of the table, after the calls that this client has already made on its keys. It rejects as Redis
 * would, or with a KeyshardError for what Redis has no word for.
 *
 * If the arguments are still being encoded, `ready` resolves to them, and the call keeps its place in the order
 * meanwhile. `args` must then have at least the keys.
 */
export function submit(
  caller: Caller,
  name: Keyword,
  args: Bytes[],
  resolve: Resolve,
  reject: Reject,
  ready?: Promise<Bytes[]>,
): void {
  const { connection } = caller;
  const command = COMMANDS.get(name)!;
  const named = keyIndexes(command, args).map((at) => args[at]!);
  const keys = named.length > 1 ? [...new Set(named)] : named;
  collectorOf(connection).noteCall(args[0] ?? []);
  const endSpan =
    keys[0] === undefined ? undefined : connection.transport.startSpan?.(name.toLowerCase(), keys[0]);
  if (endSpan) [resolve, reject] = endingSpan(endSpan, resolve, reject);

  const task = new TableCall(command.effect, resolve, reject);
  try {
    if (!ready) task.prepare(caller, name, args, command);
  } catch (error) {
    reject(error);
    return;
  }
  const turn = schedulerOf(connection).run(task, keys);
  void ready
    ?.then((all) => task.prepare(caller, name, all))
    .catch((error: unknown) => task.failWith(error))
    .then(() => turn.reconsider());
}

export function execute(
  caller: Caller,
  name: Keyword,
  args: Bytes[],
  ready?: Promise<Bytes[]>,
): Promise<Reply> {
  return new Promise((resolve, reject) => submit(caller, name, args, resolve, reject, ready));
}
