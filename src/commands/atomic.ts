import { withArrivals } from '../collections/arrivals';
import {
  NOT_LOADED,
  peekLayout,
  reloadLayout,
  type Whereabouts,
  whereaboutsIn,
} from '../collections/layout-cache';
import { followChanges } from '../collections/life-changes';
import { MEMORY_USE } from '../collections/placement';
import { hasCode } from '../errors';
import { destination, isDraining } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { isRefusal } from '../protocol/move';
import { LIBRARY } from '../protocol/together/library';
import {
  isTogether,
  namesToPass,
  requestFor,
  type ScriptKey,
  sendRequest,
} from '../protocol/together/request';
import { BATCH_ELEMENTS } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { fanOutOver } from '../redis/fan-out';
import type { Reply } from '../redis/replies';
import { slotOf } from '../redis/slots';
import { type Call, type Caller, checkSize } from './command';
import { RENAMES } from './command-lists';
import { normalized } from './replies';
import { COMMANDS, keyIndexes, typeOfCommand } from './table';

// Outside a transaction, a call on shards that are together is one script of the library, and so is atomic. A call
// that would keep the server busy for over about a millisecond runs in steps instead, as it would on spread shards.

/**
 * Up to this many names of shards are cheap enough to pass to any script. It is also as many shards as a command such
 * as DEL or ZRANGE may work on in one script.
 */
export const FEW_NAMES = 256;

/** A call, and the words that it was prepared from. */
export interface Invocation {
  readonly caller: Caller;
  readonly name: Keyword;
  readonly args: Bytes[];
  readonly call: Call;
}

/**
 * How many of a key's shards count against the limit of one script. During a drain none do, since a script is then
 * the only way to reach the key.
 */
function shardsToCount(layout: Whereabouts): number {
  return !layout || isDraining(layout.manifest) ? 0 : destination(layout.manifest)!.shards;
}

/** Whether a call on keys in these places, of which some are sharded, may go as one script. */
export function fitsOneScript({ name, call }: Invocation, places: readonly Whereabouts[]): boolean {
  if (call.needsBatches || call.translate || call.beyondScripts || places.length > BATCH_ELEMENTS) {
    return false;
  }
  const { mostShards } = LIBRARY.get(name)!;
  let shards = 0;
  for (const layout of places) {
    if (!layout) continue;
    if (!isTogether(layout) || namesToPass(layout) > FEW_NAMES || shardsToCount(layout) > mostShards) {
      return false;
    }
    shards += shardsToCount(layout);
  }
  // Two keys of the largest size, as in a rename, are still one call.
  return shards <= 2 * mostShards;
}

/** Sends the script before it returns, and resolves to the call's reply or error. It rejects with a refusal if a key has changed. */
function sendScript({ caller, name, args }: Invocation, keys: readonly ScriptKey[]): Promise<Reply | Error> {
  const { connection } = caller;
  const use = MEMORY_USE[COMMANDS.get(name)!.effect];
  const request = requestFor(connection, { mode: 'CALL', use }, keys, [[name, ...args]]);
  return sendRequest(connection, request).then(({ results, changes }) => {
    const result = results[0] as Reply | Error;
    return changes.length === 0 ? result : followChanges(connection, keys, changes).then(() => result);
  });
}

/**
 * Sends a call on one key as a script, before it returns. The call must fit one script, and its work must be bounded,
 * since nothing here handles a TOOBIG.
 */
export function sendAsScript(invocation: Invocation, layout: Layout): Promise<Reply> {
  return sendScript(invocation, [{ name: layout.key.name, layout }]).then((result) => {
    if (result instanceof Error) throw result;
    return result;
  });
}

function keysOf({ name, args }: Invocation): Bytes[] {
  const named = keyIndexes(COMMANDS.get(name)!, args).map((at) => args[at]!);
  return named.length > 1 ? [...new Set(named)] : named;
}

function ignoreWrongType(error: unknown): void {
  if (!hasCode(error, 'WRONG_TYPE')) throw error;
}

/** Whether a wrapper's command on a key of any type, such as DEL, has to find out first that the type is its own. */
function mustCheckType({ caller, name }: Invocation, own: Whereabouts): boolean {
  const { onlyType } = caller;
  return onlyType !== undefined && !typeOfCommand(name) && own?.manifest.type !== onlyType.name;
}

/**
 * Makes one try at running the call as a script, and resolves to its reply in a list. Undefined means that the call
 * has to run in steps. That includes a command that failed in the script, since the steps word the error for the
 * caller.
 */
async function tryScript(
  invocation: Invocation,
  names: Bytes[],
  places: Whereabouts[],
): Promise<[Reply] | undefined> {
  const { caller, name, args, call } = invocation;
  const { connection } = caller;
  const spansSlots = connection.obeysSlots && new Set(names.map(slotOf)).size > 1;
  const isAnySharded = places.some((place) => place !== null);
  if (!isAnySharded || spansSlots || mustCheckType(invocation, places[0]!)) return undefined;
  if (!fitsOneScript(invocation, places)) return undefined;

  let keys = names.map((key, at): ScriptKey => ({ name: key, layout: places[at]! }));
  if (RENAMES.has(name)) keys = await withArrivals(connection, keys, [[args[0]!, args[1]!]]);
  const result = await sendScript(invocation, keys);
  if (result instanceof Error) return undefined;
  const reply = normalized(call.shape, result);
  if (COMMANDS.get(name)!.effect === 'read' && !LIBRARY.get(name)!.isBounded) {
    checkSize(caller, call.shape, reply);
  }
  return [reply];
}

/**
 * Finds where the keys are, and runs the call there: as a script if possible, and otherwise in steps. `isStale` says
 * that the cached layouts have just led to a refusal, and must be loaded again.
 */
async function runWhereKeysAre(invocation: Invocation, names: Bytes[], isStale: boolean): Promise<Reply> {
  const { caller, call } = invocation;
  const { connection } = caller;
  const { destination: created } = call;
  if (created?.creation && created.peek() === null) {
    await created.afterRefusal(null, 'grow').catch(ignoreWrongType);
  }
  const placeOf = async (key: Bytes): Promise<Whereabouts> => {
    const known = isStale ? NOT_LOADED : peekLayout(connection, key);
    return known === NOT_LOADED ? whereaboutsIn(await reloadLayout(connection, key)) : known;
  };
  const places = await fanOutOver(names, placeOf, BATCH_ELEMENTS);
  try {
    const outcome = await tryScript(invocation, names, places);
    if (outcome) return outcome[0];
  } catch (error) {
    if (!isRefusal(error) && !connection.learnsOfSlots(error)) throw error;
    return runWhereKeysAre(invocation, names, true);
  }
  return call.run();
}

/** Runs a call atomically if it can, and otherwise in steps. No conflicting call of this client may be under way. */
export function runAlone(invocation: Invocation): Promise<Reply> {
  const { caller, call } = invocation;
  const names = keysOf(invocation);
  if (names.some((key) => peekLayout(caller.connection, key) !== null)) {
    return runWhereKeysAre(invocation, names, false);
  }
  if (!call.whilePlain) return call.run();
  return call.whilePlain().catch((error: unknown) => {
    if (!isRefusal(error)) throw error;
    return runWhereKeysAre(invocation, names, true);
  });
}
