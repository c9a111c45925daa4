import { fenceStartOf } from '../collections/checks';
import { reloadLayout, type Whereabouts, whereaboutsIn } from '../collections/layout-cache';
import type { Caller } from '../commands/command';
import { messageOf } from '../errors';
import { FENCE_MARK, kindOf } from '../layout/kinds';
import { KeyNames } from '../layout/names';
import { RELOAD } from '../protocol/lua';
import { staleLayout } from '../protocol/move';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { isSlotMigrating } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { survivingSpelling } from '../redis/spelling';
import { argumentsOf, type Request, type Wire } from './request';
import { allKeysOf } from './traits';
import { randomBytes } from 'node:crypto';

// These have no shebang, so that a replica or a full server takes them whenever it would take the command itself.

/** By this a rehearsal knows to name the command inside. */
export const GUARD_MARK = '-- keyshard';

/** Defines fenceStart(key): the first bytes of the key's fence, or '' if it is not one. */
export const FENCE_START = `
local function fenceStart(key)
  local start = redis.call('TYPE', key).ok == 'string' and redis.call('GETRANGE', key, 0, 63) or ''
  return string.sub(start, 1, ${FENCE_MARK.length}) == '${FENCE_MARK}' and start or ''
end`;

/** KEYS: the command's.  ARGV: the command in full.  Reply: the command's. */
const UNLESS_FENCED = `${GUARD_MARK}${FENCE_START}
for _, key in ipairs(KEYS) do
  if fenceStart(key) ~= '' then return redis.error_reply('${RELOAD} the layout has changed') end
end
return redis.pcall(unpack(ARGV))` as Bytes;

/**
 * Aborts the transaction that follows, by touching a key that it watches, unless every key is as expected.
 * KEYS: that key, then the others.  ARGV: how each one's fence starts, or '' for no fence.  Reply: 1 if all is well.
 */
const TRIP_UNLESS_EXPECTED = `${FENCE_START}
for i = 2, #KEYS do
  if fenceStart(KEYS[i]) ~= ARGV[i - 1] then
    -- After any write, a script may go on when memory is full.
    redis.call('DEL', KEYS[1])
    redis.call('SET', KEYS[1], '')
    redis.call('DEL', KEYS[1])
    return 0
  end
end
return 1` as Bytes;

const TRIPWIRE = `tripwire.${randomBytes(6).toString('hex')}.`;
let tripwires = 0;

const CANNOT_RUN = /^ERR (Wrong number of args|Unknown (Redis |Valkey )?command)/;

/** Lua cannot pass on many more. */
export const MAX_SCRIPT_ARGUMENTS = 3000;

export function sendUnlessFenced<Raw>(
  wire: Wire<Raw>,
  request: Request<Raw>,
  survives: boolean,
): Promise<Raw> {
  const [args, keys] = [argumentsOf(request), allKeysOf(request)];
  const guarded = wire.request(
    'EVAL',
    [UNLESS_FENCED, keys.length, ...keys, request.name, ...args],
    survives ? survivingSpelling('EVAL') : 'EVAL',
  );
  // Such a command cannot run at all, and by itself it gets the error in the usual words.
  return guarded
    .send()
    .catch((error: unknown) =>
      CANNOT_RUN.test(messageOf(error)) ? request.send() : Promise.reject(error as Error),
    );
}

export async function assertNoFence(connection: Connection, keys: readonly Bytes[]): Promise<void> {
  const kinds = await Promise.all(keys.map((key) => kindOf(connection, key)));
  if (kinds.includes('sharded key')) throw staleLayout();
}

/** Otherwise a WATCH on the original client may have aborted the transaction, which must then stay so. */
async function hasChanged(connection: Connection, expected: Map<Bytes, Whereabouts>): Promise<boolean> {
  const differs = async ([key, layout]: [Bytes, Whereabouts]): Promise<boolean> =>
    whereaboutsIn(await reloadLayout(connection, key))?.stored !== layout?.stored;
  return (await fanOutOver([...expected], differs)).includes(true);
}

/**
 * Sends a transaction, from its MULTI to its EXEC, and resolves to each reply. If a key is not as `expected`, none
 * of it is applied, and it rejects with a refusal. On a cluster, keys are only ever expected to be plain.
 */
export async function sendIfExpected<Raw>(
  { wire, caller: { connection } }: { wire: Wire<Raw>; caller: Caller },
  expected: Map<Bytes, Whereabouts>,
  transaction: readonly Request<Raw>[],
  hasWatch = false,
): Promise<(Raw | Error)[]> {
  const keys = [...expected.keys()];
  const names = keys.map((key) => new KeyNames(key));
  const tripwire = names[0]!.companion(TRIPWIRE + String(++tripwires));
  const starts = [...expected.values()].map((layout) => (layout ? fenceStartOf(layout) : NO_BYTES));
  const guard = wire.request('EVAL', [TRIP_UNLESS_EXPECTED, keys.length + 1, tripwire, ...keys, ...starts]);
  // A slot that is migrating turns the guard away. With this, it turns the transaction away too.
  const { isCluster } = connection.client;
  const sent = isCluster ? transaction.toSpliced(1, 0, wire.request('EXISTS', [tripwire])) : transaction;
  const [, verdict, ...replies] = await wire.sendTogether([
    // Redis may read all this in pieces, and run a move's step between the guard and the EXEC.
    wire.request('WATCH', [tripwire, ...names.map(({ manifest }) => manifest)]),
    guard,
    ...sent,
  ]);
  const [probe] = isCluster ? replies.splice(1, 1) : [];
  const last = replies.at(-1)!;
  const items = last instanceof Error ? null : wire.itemsOf(last);
  if (items) return isCluster ? replies.with(-1, wire.list(items.slice(1))) : replies;
  if (![verdict, probe, last].some((reply) => reply instanceof Error && isSlotMigrating(reply))) {
    if (!(verdict instanceof Error) && Number(wire.decode(verdict as Raw)) === 0) throw staleLayout();
    if (!(last instanceof Error) && !hasWatch && (await hasChanged(connection, expected))) {
      throw staleLayout();
    }
    return replies;
  }
  if (hasWatch) throw staleLayout();
  await assertNoFence(connection, keys);
  return wire.sendTogether(transaction);
}
