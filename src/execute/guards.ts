import { randomBytes } from 'node:crypto';
import { fenceStartOf } from '../collections/checks';
import { reloadLayout, type Whereabouts, whereaboutsIn } from '../collections/layout-cache';
import { allKeysOf } from '../commands/traits';
import { messageOf } from '../errors';
import { FENCE_MARK, kindOf } from '../layout/kinds';
import { KeyNames } from '../layout/names';
import { RELOAD } from '../protocol/lua';
import { staleLayout } from '../protocol/move';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { isReplyError, isSlotMigrating } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { survivingSpelling } from '../redis/spelling';
import type { Outgoing, Relay, Request } from '../redis/transport';
import { argumentsOf, type Session } from './session';

// A guard keeps a command from acting on a fence as if that were the user's own string. These scripts have no
// shebang, so that a replica or a full server takes them whenever it would take the command itself.

/** Starts a script that runs a command of the application's. By this a rehearsal knows to name the command inside. */
export const GUARD_MARK = '-- keyshard';

/** Defines fenceStart(key): the first bytes of the key's fence, or '' if it is not one. */
export const FENCE_START = `
local function fenceStart(key)
  local start = redis.call('TYPE', key).ok == 'string' and redis.call('GETRANGE', key, 0, 63) or ''
  return string.sub(start, 1, ${FENCE_MARK.length}) == '${FENCE_MARK}' and start or ''
end`;

/**
 * Runs a command unless one of its keys is a fence.
 * KEYS: 1 and up, the command's.  ARGV: 1 the command's name, 2 and up its arguments.  Reply: the command's.
 */
const UNLESS_FENCED = `${GUARD_MARK}${FENCE_START}
for _, key in ipairs(KEYS) do
  if fenceStart(key) ~= '' then return redis.error_reply('${RELOAD} the layout has changed') end
end
return redis.pcall(unpack(ARGV))` as Bytes;

/**
 * Aborts the transaction that follows, by touching a key that it watches, unless every key is as expected. The first
 * DEL is there because a script that has made any write may go on when memory is full.
 * KEYS: 1 the key to touch, 2 and up the user's keys.
 * ARGV: 1 and up, how the fence of each of the user's keys must start, or '' for no fence.
 * Reply: 1 if all is as expected, or else 0.
 */
const TRIP_UNLESS_EXPECTED = `${FENCE_START}
for i = 2, #KEYS do
  if fenceStart(KEYS[i]) ~= ARGV[i - 1] then
    redis.call('DEL', KEYS[1])
    redis.call('SET', KEYS[1], '')
    redis.call('DEL', KEYS[1])
    return 0
  end
end
return 1` as Bytes;

const TRIPWIRE = `tripwire.${randomBytes(6).toString('hex')}.`;
let tripwiresMade = 0;

/** A script's errors for a command that cannot run at all. */
const CANNOT_RUN = /^ERR (Wrong number of args|Unknown (Redis |Valkey )?command)/;

/** Lua cannot pass on many more. */
export const MAX_SCRIPT_ARGUMENTS = 3000;

/** Sends a command inside a script that looks at its keys first. It rejects with a refusal if one is a fence. */
export function sendUnlessFenced<Raw>(
  { relay }: Session<Raw>,
  request: Request<Raw>,
  survives: boolean,
): Promise<Raw> {
  const keys = allKeysOf(request);
  const args = [UNLESS_FENCED, keys.length, ...keys, request.name, ...argumentsOf(request)];
  const spelling = survives ? survivingSpelling('EVAL') : 'EVAL';
  const guarded = relay.prepare('EVAL', args, { key: keys[0], spelling });
  return guarded.send().catch((error: unknown) => {
    // By itself it gets the error in the usual words.
    if (CANNOT_RUN.test(messageOf(error))) return request.send();
    throw error;
  });
}

export async function assertNoFence(connection: Connection, keys: readonly Bytes[]): Promise<void> {
  const kinds = await Promise.all(keys.map((key) => kindOf(connection, key)));
  if (kinds.includes('sharded key')) throw staleLayout();
}

async function hasChanged(connection: Connection, expected: Map<Bytes, Whereabouts>): Promise<boolean> {
  const differs = async ([key, layout]: [Bytes, Whereabouts]): Promise<boolean> =>
    whereaboutsIn(await reloadLayout(connection, key))?.stored !== layout?.stored;
  return (await fanOutOver([...expected], differs)).includes(true);
}

interface GuardedReplies<Raw> {
  /** The guard's own. */
  readonly verdict: Raw | Error;
  /** On a cluster, that of a command which shows whether the transaction's slot is migrating. */
  readonly probe: Raw | Error | undefined;
  /** Those of the transaction, from its MULTI to its EXEC. */
  readonly replies: (Raw | Error)[];
}

/** Sends a WATCH, the guard and the transaction, in one round trip. */
async function sendWithTripwire<Raw>(
  { relay }: Session<Raw>,
  expected: Map<Bytes, Whereabouts>,
  transaction: readonly Outgoing<Raw>[],
): Promise<GuardedReplies<Raw>> {
  const keys = [...expected.keys()];
  const names = keys.map((key) => new KeyNames(key));
  tripwiresMade++;
  const tripwire = names[0]!.companion(TRIPWIRE + String(tripwiresMade));
  const starts = [...expected.values()].map((layout) => (layout ? fenceStartOf(layout) : NO_BYTES));
  // Redis may read all this in pieces, and run a step of a move between the guard and the EXEC.
  const watch = relay.prepare('WATCH', [tripwire, ...names.map(({ manifest }) => manifest)]);
  const guard = relay.prepare('EVAL', [TRIP_UNLESS_EXPECTED, keys.length + 1, tripwire, ...keys, ...starts]);
  if (!relay.isCluster) {
    const [, verdict, ...replies] = await relay.sendTogether([watch, guard, ...transaction], keys[0]);
    return { verdict: verdict as Raw | Error, probe: undefined, replies };
  }

  // A slot that is migrating turns the guard away. With the probe, it turns the transaction away too.
  const probed = transaction.toSpliced(1, 0, relay.prepare('EXISTS', [tripwire]));
  const [, verdict, ...replies] = await relay.sendTogether([watch, guard, ...probed], keys[0]);
  const [probe] = replies.splice(1, 1);
  const results = resultsIn(relay, replies);
  if (results) replies.splice(-1, 1, relay.replies.list(results.slice(1)));
  return { verdict: verdict as Raw | Error, probe, replies };
}

/** The results of a transaction's commands, from the replies to all of it. Null if it did not run. */
export function resultsIn<Raw>(relay: Relay<Raw>, replies: readonly (Raw | Error)[]): (Raw | Error)[] | null {
  const ofExec = replies.at(-1)!;
  return ofExec instanceof Error ? null : relay.replies.itemsOf(ofExec);
}

/**
 * Sends a transaction, from its MULTI to its EXEC, and resolves to each reply. If a key is not as `expected`, none
 * of it is applied, and it rejects with a refusal. On a cluster, keys are only ever expected to be plain.
 */
export async function sendIfExpected<Raw>(
  session: Session<Raw>,
  expected: Map<Bytes, Whereabouts>,
  transaction: readonly Outgoing<Raw>[],
  isUnderWatch = false,
): Promise<(Raw | Error)[]> {
  const { relay } = session;
  const { connection } = session.caller;
  const { verdict, probe, replies } = await sendWithTripwire(session, expected, transaction);
  // On a replica the guard cannot touch its key. The transaction has then run, but can only have read.
  if (isReplyError(verdict, 'READONLY')) throw staleLayout();
  if (resultsIn(relay, replies)) return replies;

  const ofExec = replies.at(-1);
  if ([verdict, probe, ofExec].some((reply) => reply instanceof Error && isSlotMigrating(reply))) {
    if (isUnderWatch) throw staleLayout();
    const keys = [...expected.keys()];
    await assertNoFence(connection, keys);
    return relay.sendTogether(transaction, keys[0]);
  }
  const hasTripped = !(verdict instanceof Error) && Number(relay.replies.decode(verdict)) === 0;
  // If no key has changed either, it was a WATCH on the original client that aborted it, and that must stand.
  const wasAborted = !(ofExec instanceof Error) && !isUnderWatch;
  if (hasTripped || (wasAborted && (await hasChanged(connection, expected)))) throw staleLayout();
  return replies;
}
