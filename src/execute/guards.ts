import { randomBytes } from 'node:crypto';
import { fenceStartOf } from '../collections/checks';
import { reloadLayout, type Whereabouts, whereaboutsIn } from '../collections/layout-cache';
import { allKeysOf, traitsOf } from '../commands/traits';
import { messageOf } from '../errors';
import { kindOf } from '../layout/kinds';
import { KeyNames } from '../layout/names';
import { RELOAD } from '../protocol/lua';
import { staleLayout } from '../protocol/move';
import { COMMAND_LIST, FENCE_START } from '../protocol/together/core';
import { commandList } from '../protocol/together/request';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Arg } from '../redis/command';
import type { Connection, EvalName } from '../redis/connection';
import { CommandError, isReplyError, isSlotMigrating, unlessBlocked } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { type Survival, survivingSpelling } from '../redis/spelling';
import type { Outgoing, Relay, Request } from '../redis/transport';
import { argumentsOf, type Session } from './session';

// A guard keeps a command from acting on a fence as if that were the user's own string. These scripts have no
// shebang, so that a replica or a full server takes them whenever it would take the command itself.

/**
 * The first line of a script that runs a command of the application's. A rehearsal that sees it reports the command
 * inside the script.
 */
export const GUARD_MARK = '-- keyshard';

/**
 * Runs a command unless one of its keys is a fence.
 * KEYS: 1 and up, the command's.  ARGV: 1 the command's name, 2 and up its arguments.
 * Reply: the command's, or a refusal.
 */
const UNLESS_FENCED = `${GUARD_MARK}
${FENCE_START.lua}
for _, key in ipairs(KEYS) do
  if fenceStart(key) ~= '' then return redis.error_reply('${RELOAD} the layout has changed') end
end
return redis.pcall(unpack(ARGV))` as Bytes;

/**
 * The guard of a transaction. Unless every key is as expected and the user may run every command, it aborts the
 * transaction that follows, by touching the *tripwire*: a scratch key that the client has just watched. The first DEL
 * lets the SET run when memory is full, since Redis lets a script go on once it has made any write.
 * KEYS: 1 the tripwire; 2 to n + 1 the user's keys; then the manifests of some of those keys.
 * ARGV: 1 n; 2 to n + 1 how the fence of each of the user's keys must start, or '' for no fence; then what each
 * manifest in KEYS must be; then the commands that Redis cannot check itself because they are inside scripts, as
 * `commandList` writes them.
 * Reply: 1 if all is as expected, 0 if a key is not, and otherwise -1 if a command is denied.
 */
const TRIP_UNLESS_EXPECTED = `${FENCE_START.lua}
${COMMAND_LIST.lua}
local verdict = isDenied(commandsFrom(#KEYS + 1)) and -1 or 1
for i = 2, #KEYS do
  local actual = i <= ARGV[1] + 1 and fenceStart(KEYS[i]) or redis.call('GET', KEYS[i]) or ''
  if actual ~= ARGV[i] then verdict = 0 end
end
if verdict ~= 1 then
  redis.call('DEL', KEYS[1])
  redis.call('SET', KEYS[1], '')
  redis.call('DEL', KEYS[1])
end
return verdict` as Bytes;

/** Redis's reply to EXEC after it has refused to queue one of the transaction's commands. */
export const ABORTED = 'EXECABORT Transaction discarded because of previous errors.';

/** A guard checks only this many words of a command against the ACL. They include the keys of all but the longest. */
const WORDS_FOR_THE_ACL = 16;

/** What a guard makes sure of. */
export interface Expectation {
  readonly places: ReadonlyMap<Bytes, Whereabouts>;
  /** For some of those keys, the manifest as it is stored. */
  readonly manifests?: ReadonlyMap<Bytes, Bytes>;
  /** The transaction's commands that are inside scripts. */
  readonly inScripts?: readonly (readonly Arg[])[];
}

const TRIPWIRE = `tripwire.${randomBytes(6).toString('hex')}.`;
let tripwiresMade = 0;

/** A script's errors for a command that cannot run at all. */
const CANNOT_RUN = /^ERR (Wrong number of args|Unknown (Redis |Valkey )?command)/;

/** The most arguments of a command that is run inside a script. Lua's `unpack` cannot pass on many more. */
export const MAX_SCRIPT_ARGUMENTS = 3000;

/** Sends a command inside a script that looks at its keys first. It rejects with a refusal if one is a fence. */
export function sendUnlessFenced<Raw>(
  { relay, caller }: Session<Raw>,
  request: Request<Raw>,
  survival: Survival,
): Promise<Raw> {
  const keys = allKeysOf(request);
  const args = [UNLESS_FENCED, keys.length, ...keys, request.name, ...argumentsOf(request)];
  const send = (name: EvalName): Promise<Raw> => {
    const spelling = survivingSpelling(name, survival);
    return relay.prepare(name, args, { key: keys[0], spelling, inPlaceOf: request }).send();
  };
  return caller.connection.sendScript({ onlyReads: !traitsOf(request.name).writes }, send, (error) => {
    // A script words these errors in its own way. Sent by itself, the command gets Redis's usual error.
    if (CANNOT_RUN.test(messageOf(error))) return request.send();
    throw error;
  });
}

export async function assertNoFence(connection: Connection, keys: readonly Bytes[]): Promise<void> {
  const kinds = await Promise.all(keys.map((key) => kindOf(connection, key)));
  if (kinds.includes('sharded key')) throw staleLayout();
}

async function hasChanged(connection: Connection, { places, manifests }: Expectation): Promise<boolean> {
  const differs = async ([key, expected]: [Bytes, Whereabouts]): Promise<boolean> => {
    const layout = await reloadLayout(connection, key);
    return (
      whereaboutsIn(layout)?.stored !== expected?.stored ||
      (manifests?.get(key) ?? layout.stored) !== layout.stored
    );
  };
  return (await fanOutOver([...places], differs)).includes(true);
}

/** Rejects with a refusal if a key is not as expected. Keys that are all plain can be looked at while their slot migrates. */
async function assertAsExpected(connection: Connection, expected: Expectation): Promise<void> {
  const { places } = expected;
  if (![...places.values()].some(Boolean)) return assertNoFence(connection, [...places.keys()]);
  if (await hasChanged(connection, expected)) throw staleLayout();
}

/**
 * Does a guard's work with reads alone, for a user who may be denied the guard's script. It watches the keys'
 * manifests, and then looks at the keys. No other EXEC may come before the transaction's own, since it would end that
 * WATCH.
 *
 * It resolves to `expected` with the manifests as they were just before the WATCH. If the transaction is aborted, a
 * comparison with those shows whether a manifest was the cause.
 */
async function watchAndLook<Raw>(
  { relay, caller }: Session<Raw>,
  expected: Expectation,
): Promise<Expectation> {
  const keys = [...expected.places.keys()];
  const names = keys.map((key) => new KeyNames(key).manifest);
  try {
    const [read] = await relay.sendTogether(
      [relay.prepare('MGET', names), relay.prepare('WATCH', names)],
      keys[0],
    );
    await unlessBlocked(assertAsExpected(caller.connection, expected));
    // If the MGET has failed, the transaction goes ahead, and is left to meet the cause itself.
    if (read instanceof Error) return expected;
    const stored = relay.replies.decode(read!) as (Bytes | null)[];
    return { ...expected, manifests: new Map(keys.map((key, at) => [key, stored[at] ?? NO_BYTES])) };
  } catch (error) {
    relay.sendTogether([relay.prepare('UNWATCH', [])], keys[0]).catch(() => undefined);
    throw error;
  }
}

/** Whether all the commands between a MULTI and its EXEC only read, so that it does no harm if they run in vain. */
function onlyReads(transaction: readonly Outgoing<unknown>[]): boolean {
  return transaction.slice(1, -1).every(({ name }) => !traitsOf(name).writes);
}

interface GuardedReplies<Raw> {
  /** The reply of the guard's script. */
  readonly verdict: Raw | Error;
  /** On a cluster, the reply to an extra command in the transaction, which fails if the slot is migrating. */
  readonly probe: Raw | Error | undefined;
  /** The replies to the transaction, from its MULTI to its EXEC. */
  readonly replies: (Raw | Error)[];
}

/** Sends a WATCH, the guard and the transaction, in one round trip. */
async function sendWithTripwire<Raw>(
  { relay, caller }: Session<Raw>,
  { places, manifests = new Map(), inScripts = [] }: Expectation,
  transaction: readonly Outgoing<Raw>[],
): Promise<GuardedReplies<Raw>> {
  const keys = [...places.keys()];
  const names = keys.map((key) => new KeyNames(key));
  tripwiresMade++;
  const tripwire = names[0]!.companion(TRIPWIRE + String(tripwiresMade));
  const starts = [...places.values()].map((layout) => (layout ? fenceStartOf(layout) : NO_BYTES));
  // The manifests are watched too, since Redis may read these commands in pieces, and run a step of a move between
  // the guard and the EXEC.
  const watch = relay.prepare('WATCH', [tripwire, ...names.map(({ manifest }) => manifest)]);
  const guardKeys = [tripwire, ...keys, ...Array.from(manifests.keys(), (key) => new KeyNames(key).manifest)];
  const commands = commandList(inScripts.map((words) => words.slice(0, WORDS_FOR_THE_ACL)));
  const guardArgs = [keys.length, ...starts, ...manifests.values(), ...commands];
  const evalName = caller.connection.evalFor({ onlyReads: onlyReads(transaction) });
  const guard = relay.prepare(evalName, [TRIP_UNLESS_EXPECTED, guardKeys.length, ...guardKeys, ...guardArgs]);
  if (!relay.isCluster) {
    const [, verdict, ...replies] = await relay.sendTogether([watch, guard, ...transaction], keys[0]);
    return { verdict: verdict as Raw | Error, probe: undefined, replies };
  }

  // A slot that is migrating turns the guard away, and the transaction must not run without it. So the transaction
  // gets a probe, a read of the absent tripwire, which such a slot turns away too.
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

interface Circumstances {
  /** The application has a WATCH of its own in force. */
  readonly isUnderWatch?: boolean;
  /** For a transaction that writes: the keys that the user may have no right to write. See `GuardRights`. */
  readonly keysRead?: readonly Bytes[];
  /**
   * The user may be denied the guard on `keysRead`. So the keys are watched and looked at first, and the transaction
   * waits for that.
   */
  readonly looksAhead?: boolean;
}

/**
 * Sends a transaction, from its MULTI to its EXEC, and resolves to each reply. If a key is not as `expected`, none
 * of it is applied, and it rejects with a refusal.
 */
export async function sendIfExpected<Raw>(
  session: Session<Raw>,
  expected: Expectation,
  transaction: readonly Outgoing<Raw>[],
  { isUnderWatch = false, keysRead = [], looksAhead = false }: Circumstances = {},
): Promise<(Raw | Error)[]> {
  const { relay, guardRights } = session;
  const { connection } = session.caller;
  const seen = looksAhead ? await watchAndLook(session, expected) : expected;
  const { verdict, probe, replies } = await sendWithTripwire(session, expected, transaction);
  if (verdict instanceof Error) guardRights.forget();
  else if (looksAhead) guardRights.noteAllowed(keysRead);
  // On a replica the guard cannot touch its key. The transaction has then run, but can only have read.
  if (isReplyError(verdict, 'READONLY')) {
    // The guard tries to write only when it aborts: for a key that has changed, or for a command that the user may
    // not run. A retry would never cure the second.
    const isDenied = Boolean(expected.inScripts?.length) && !(await hasChanged(connection, expected));
    if (isDenied) return replies.with(-1, new CommandError(ABORTED));
    throw staleLayout();
  }
  if (resultsIn(relay, replies)) {
    // The guard also fails for a user who may only read. The keys are then checked afterwards, if the ACL permits.
    const mayHaveMetFence = verdict instanceof Error && onlyReads(transaction);
    if (mayHaveMetFence && (await unlessBlocked(hasChanged(connection, expected)))) throw staleLayout();
    return replies;
  }

  const ofExec = replies.at(-1);
  const migrating = [verdict, probe, ofExec].find(
    (reply) => reply instanceof Error && isSlotMigrating(reply),
  );
  if (migrating instanceof Error) {
    if (isUnderWatch) throw staleLayout();
    const keys = [...expected.places.keys()];
    // Shards cannot be reached until the slot has arrived.
    if ([...expected.places.values()].some(Boolean)) throw migrating;
    await assertNoFence(connection, keys);
    return relay.sendTogether(transaction, keys[0]);
  }
  const found = verdict instanceof Error ? undefined : Number(relay.replies.decode(verdict));
  if (found === -1) return replies.with(-1, new CommandError(ABORTED));
  const hasTripped = found === 0;
  // An abort that the guard did not cause may come from a change of a manifest, and is then a refusal. If no key has
  // changed, it came from a WATCH on the unwrapped client, and must stand.
  const wasAborted = !(ofExec instanceof Error) && !isUnderWatch;
  if (hasTripped || (wasAborted && (await hasChanged(connection, seen)))) throw staleLayout();
  return replies;
}
