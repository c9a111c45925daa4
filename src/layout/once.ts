import { randomBytes } from 'node:crypto';
import type { Bytes } from '../redis/bytes';
import type { Arg } from '../redis/command';
import type { Connection } from '../redis/connection';
import type { KeyNames } from './names';

/** A resend that comes later than this after the client's last such call is applied again. */
const MEMORY_MS = 15 * 60_000;

/**
 * Makes a script safe against ioredis's resends. Each client numbers its calls, and Redis keeps the results
 * of those that the client is still waiting for, so memory does not grow with the number of calls.
 * KEYS, last: the client's record.  ARGV, last two: the call's number, the lowest that is still awaited.
 *
 * `earlier` is the result of an earlier run of this call. One that was given up on is never run.
 */
export const ONCE = `
local record, call, lowest = KEYS[#KEYS], ARGV[#ARGV - 1], ARGV[#ARGV]
if tonumber(call) < tonumber(redis.call('ZSCORE', record, 'lowest') or 0) then
  return redis.error_reply('ERR this call was given up on')
end
local earlier = redis.call('ZRANGEBYSCORE', record, call, call)[1]
earlier = earlier and string.sub(earlier, #call + 2)
local function remember(result)
  redis.call('ZADD', record, 'GT', lowest - 0.5, 'lowest', call, call .. ' ' .. result)
  redis.call('ZREMRANGEBYSCORE', record, '-inf', '(' .. (lowest - 1) .. '.5')
  redis.call('PEXPIRE', record, ${MEMORY_MS})
  return result
end`;

export interface Ticket {
  /** The last key and the last arguments of a script in `slot` that includes ONCE. */
  forSlot(slot: number): { key: Bytes; args: Arg[] };
}

class Calls {
  readonly id = randomBytes(8).toString('hex');
  readonly awaitedSince = new Map<number, number>();
  last = 0;

  get lowestAwaited(): number {
    for (const [call, since] of this.awaitedSince) {
      if (performance.now() - since < MEMORY_MS) return call;
      this.awaitedSince.delete(call);
    }
    return this.last;
  }
}

const callsByConnection = new WeakMap<Connection, Calls>();

/** The record is named after `family`, so that the ACL pattern of the user's keys covers it. */
export async function exactlyOnce<Result>(
  connection: Connection,
  family: KeyNames,
  send: (ticket: Ticket) => Promise<Result>,
): Promise<Result> {
  const calls = callsByConnection.get(connection) ?? new Calls();
  callsByConnection.set(connection, calls);
  const call = ++calls.last;
  calls.awaitedSince.set(call, performance.now());
  try {
    return await send({
      forSlot: (slot) => ({
        // A single server needs only one record for all slots.
        key: family.companion(`once.${calls.id}`, connection.client.isCluster ? slot : 0),
        args: [call, calls.lowestAwaited],
      }),
    });
  } finally {
    calls.awaitedSince.delete(call);
  }
}
