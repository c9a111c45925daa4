import { randomBytes } from 'node:crypto';
import { LRUCache } from 'lru-cache';
import type { Bytes } from '../redis/bytes';
import { perClient } from '../redis/client-state';
import type { Arg, Delivery } from '../redis/command';
import type { Connection } from '../redis/connection';
import { isConnectionFailure } from '../redis/failures';
import type { Script } from '../redis/script';
import type { KeyNames } from './names';

/** How long Redis keeps a client's record after its last call. A resend that comes later is applied again. */
const MEMORY_MS = 15 * 60_000;
/** How long a record stays after its calls are answered, so that a busy key's is not removed after every call. */
const FORGET_AFTER_MS = 10;

/**
 * Lua that makes a script safe against ioredis's resends. Each client numbers its calls, and Redis keeps the results
 * of those that the client is still waiting for, so memory does not grow with the number of calls. They are kept in
 * the client's record: a sorted set of "<number> <result>", scored by number. Its member 'lowest' is scored just
 * below the lowest number that is still awaited.
 *
 * KEYS, after the script's own: 1 the client's record.
 * ARGV, after the script's own: 1 the call's number, 2 the lowest number that is still awaited.
 * Reply: an error if the client has given up on this call. Otherwise the script goes on.
 *
 * It defines `earlier`, the result of an earlier run of this call or nil, and remember(result), which stores this
 * run's result and returns it.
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

/** Runs a script that includes ONCE, and appends the key and the arguments that ONCE takes. All runs count as one call. */
export type Ticket = <Reply>(script: Script, keys: Bytes[], args: Arg[]) => Promise<Reply>;

/** What a client knows about one of its records in Redis. */
interface RecordUse {
  readonly slot: number;
  /** How many of the calls that use it have not been answered. */
  awaited: number;
  /** The number of the last call that used it. */
  highest: number;
}

/** One client's numbered calls, and its records of them. */
class Calls {
  private readonly id = randomBytes(8).toString('hex');
  /** When each unanswered call was made, by its number, oldest first. */
  private readonly awaitedSince = new Map<number, number>();
  private readonly records = new Map<Bytes, RecordUse>();
  /** Records that were used by a resent or failed call, which may still reach Redis once more. They are left to expire. */
  private readonly inDoubt = new LRUCache<Bytes, true>({ max: 10_000, ttl: MEMORY_MS });
  private lastCall = 0;
  private timer: NodeJS.Timeout | undefined;

  constructor(private readonly connection: Connection) {}

  async make<Result>(
    family: KeyNames,
    slot: number,
    keeping: Keeping,
    send: (ticket: Ticket, delivery: Delivery) => Promise<Result>,
  ): Promise<Result> {
    const { connection } = this;
    const record = family.companion(`once.${this.id}`, slot);
    this.lastCall++;
    const call = this.lastCall;
    const use = this.records.get(record) ?? { slot, awaited: 0, highest: 0 };
    if (keeping !== 'nothing') this.records.set(record, use);
    use.awaited++;
    use.highest = call;
    this.awaitedSince.set(call, performance.now());

    const delivery: Delivery = { sockets: [] };
    const ticket: Ticket = (script, keys, args) =>
      connection.run(script, slot, [...keys, record], [...args, call, this.lowestAwaited], delivery);
    try {
      return await send(ticket, delivery);
    } catch (error) {
      delivery.wasResent ||= isConnectionFailure(error);
      throw error;
    } finally {
      this.awaitedSince.delete(call);
      use.awaited--;
      if (delivery.wasResent) this.inDoubt.set(record, true);
      if (keeping === 'until answered') await this.forget(record, use);
      else this.forgetAllSoon();
    }
  }

  /** The number of the oldest call that is still awaited. One that has waited for MEMORY_MS is given up on. */
  private get lowestAwaited(): number {
    for (const [call, since] of this.awaitedSince) {
      if (performance.now() - since < MEMORY_MS) return call;
      this.awaitedSince.delete(call);
    }
    return this.lastCall;
  }

  private forgetAllSoon(): void {
    if (this.timer || this.records.size === 0) return;
    this.timer = setTimeout(() => this.forgetAll(), FORGET_AFTER_MS).unref();
  }

  private forgetAll(): void {
    this.timer = undefined;
    for (const [record, use] of this.records) void this.forget(record, use);
  }

  /**
   * Empties a record that no call is waiting on. It removes by score, because a DEL that ioredis resent would take
   * the results of later calls too.
   */
  private async forget(record: Bytes, { slot, awaited, highest }: RecordUse): Promise<void> {
    if (awaited > 0) return;
    this.records.delete(record);
    if (this.inDoubt.has(record)) return;
    await this.connection.send(slot, 'ZREMRANGEBYSCORE', [record, '-INF', highest]).catch(() => undefined);
  }
}

/** How long a call's result stays in Redis. A call that remembers no result keeps 'nothing'. */
export type Keeping = 'nothing' | 'until answered' | 'briefly';

const callsOf = perClient((connection) => new Calls(connection));

/**
 * Makes one call that is applied at most once, however often it is resent. `send` runs its scripts through the
 * ticket. The client's record is named after `family`, so that the ACL pattern of the user's keys covers it.
 */
export function exactlyOnce<Result>(
  connection: Connection,
  family: KeyNames,
  slot: number,
  keeping: Keeping,
  send: (ticket: Ticket, delivery: Delivery) => Promise<Result>,
): Promise<Result> {
  return callsOf(connection).make(family, slot, keeping, send);
}
