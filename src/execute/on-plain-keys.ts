import type { Guard, Traits } from '../commands/traits';
import { FENCE_MARK } from '../layout/kinds';
import { staleLayout } from '../protocol/move';
import { type Bytes, toBytes } from '../redis/bytes';
import { isReplyError } from '../redis/failures';
import type { Survival } from '../redis/spelling';
import type { CommandWords, Request } from '../redis/transport';
import { assertNoFence, MAX_SCRIPT_ARGUMENTS, resultsIn, sendIfExpected, sendUnlessFenced } from './guards';
import type { Session } from './session';

// Sends a command of the application's to keys that are taken to be plain, in such a way that a fence refuses it.

/**
 * After one of these errors, which applied nothing, the command is sent again outside the transaction that guarded
 * it. A full server refuses in a transaction what it would take alone, and ioredis's `reconnectOnError` hears of a
 * READONLY only as a command's own reply.
 */
const WORTH_SENDING_ALONE = [
  'OOM command not allowed',
  'EXECABORT Transaction discarded because of: OOM',
  "READONLY You can't write",
];

function usualGuard(session: Session<unknown>, command: CommandWords, { guard, isKnown }: Traits): Guard {
  if (!isKnown) {
    const { fitsTransaction } = session.scope.unknownCommands.descriptionOf(command.name);
    return fitsTransaction ? 'transaction' : guard;
  }
  const isTooLongForLua = guard === 'script' && command.args.length > MAX_SCRIPT_ARGUMENTS;
  return isTooLongForLua ? 'transaction' : guard;
}

/**
 * The guard for a command that is about to be sent. While the application has a WATCH, a look takes the place of a
 * transaction, whose EXEC would end that WATCH.
 */
export function guardFor(session: Session<unknown>, command: CommandWords, traits: Traits): Guard {
  const guard = usualGuard(session, command, traits);
  return guard === 'transaction' && session.watches.isAny ? 'look' : guard;
}

/** Whether a command could be guarded by a transaction, which would end a WATCH that was made after it. */
export function maySendExec(session: Session<unknown>, command: CommandWords, traits: Traits): boolean {
  return !traits.isKnown || usualGuard(session, command, traits) === 'transaction';
}

/** Resolves to the reply. With any guard but `look`, the command has been sent when it returns. */
export function sendGuarded<Raw>(
  session: Session<Raw>,
  request: Request<Raw>,
  guard: Guard,
  keys: readonly Bytes[],
  survival: Survival,
): Promise<Raw | Error> {
  switch (guard) {
    case 'error':
      return request.send();
    case 'reply':
      return request.send().then((reply) => unlessFenceText(session, request, reply));
    case 'script':
      return sendUnlessFenced(session, request, survival);
    case 'transaction':
      return sendInTransaction(session, request, keys);
    case 'look':
      return assertNoFence(session.caller.connection, keys).then(() => request.send());
    case 'watch':
      return sendWatch(session, request, keys);
  }
}

/** For MGET: which of the values in its reply are the fences of keys in scope. */
export function fencesAmong<Raw>(
  { relay, scope }: Session<Raw>,
  { args }: CommandWords,
  reply: Raw,
): boolean[] {
  const { replies } = relay;
  return replies
    .itemsOf(reply)!
    .map((value, at) => replies.startsWith(value as Raw, FENCE_MARK) && scope.includes(toBytes(args[at]!)));
}

/** For GET and MGET. */
function unlessFenceText<Raw>(session: Session<Raw>, command: CommandWords, reply: Raw): Raw {
  const hasMetFence =
    command.name === 'GET'
      ? session.relay.replies.startsWith(reply, FENCE_MARK)
      : fencesAmong(session, command, reply).includes(true);
  if (hasMetFence) throw staleLayout();
  return reply;
}

async function sendWatch<Raw>(
  session: Session<Raw>,
  request: Request<Raw>,
  keys: readonly Bytes[],
): Promise<Raw> {
  const { watches, caller } = session;
  const [, reply] = await watches.begin(keys, () =>
    Promise.all([assertNoFence(caller.connection, keys), request.send()]),
  );
  return reply;
}

async function sendInTransaction<Raw>(
  session: Session<Raw>,
  request: Request<Raw>,
  keys: readonly Bytes[],
): Promise<Raw | Error> {
  const { relay } = session;
  const transaction = [relay.prepare('MULTI', []), request, relay.prepare('EXEC', [])];
  const places = new Map(keys.map((key) => [key, null]));
  const replies = await sendIfExpected(session, { places }, transaction);
  const [ofMulti, ofCommand, ofExec] = replies;
  // The user may not send MULTI, so the command has run by itself.
  if (ofMulti instanceof Error) return ofCommand as Raw | Error;
  const failure = [ofCommand, ofExec].find((reply) => reply instanceof Error);
  const reply = failure ?? resultsIn(relay, replies)?.[0];
  // The EXEC was aborted by a WATCH that ioredis itself, or the application on the unwrapped client, had left in
  // force.
  if (reply === undefined) throw staleLayout();
  if (isReplyError(reply, ...WORTH_SENDING_ALONE)) return sendAgainAlone(request);
  if (failure) throw failure;
  return reply;
}

function sendAgainAlone<Raw>(request: Request<Raw>): Promise<Raw> {
  return request.send().catch((error: unknown) => {
    // ioredis takes a script for loaded once it has been written, though the transaction did not run it.
    if (isReplyError(error, 'NOSCRIPT')) return request.send();
    throw error;
  });
}
