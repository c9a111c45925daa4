import { LRUCache } from 'lru-cache';
import { onlyKnownOptions, wholeNumber } from '../arguments';
import { KeyshardError } from '../errors';
import { sum } from '../format';
import { KeyNames } from '../layout/names';
import { exactlyOnce, ONCE } from '../layout/once';
import type { Bytes } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import { Connection } from '../redis/connection';
import { explained } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { quoted } from '../redis/quoting';
import { defineScript, type Script } from '../redis/script';
import { type Bucket, bucketKeys, createBucketSlots, readBucketSlots } from './counter-buckets';

export interface ShardedCounterOptions {
  /** Up to 256, for a counter that has none yet. Default: one for each primary. */
  buckets?: number;
}

const MAX_BUCKETS = 256;

/** KEYS: a bucket, the once record.  ARGV: the amount, then those of ONCE. */
const ADD = `if earlier then return end
redis.call('INCRBY', KEYS[1], ARGV[1])
remember('')`;
const addTo = defineScript('grows', ONCE, ADD);
/** What a take has gathered in vain must go back even when memory is full. */
const giveBack = defineScript('frees', ONCE, ADD);

/**
 * KEYS: a bucket, the once record.  ARGV: the amount, '1' to accept less, then those of ONCE.
 * Reply: how many were taken, and how many the bucket had.
 */
const takeFrom = defineScript(
  'frees',
  ONCE,
  `if earlier then return { earlier, 0 } end
local stored, wanted = redis.call('GET', KEYS[1]) or '0', tonumber(ARGV[1])
if not string.match(stored, '^%-?%d+$') then return redis.error_reply('ERR value is not an integer') end
local available = math.max(0, tonumber(stored))
local taken = string.format('%.0f', (available >= wanted or ARGV[2] == '1') and math.min(wanted, available) or 0)
if taken ~= '0' then
  redis.call('DECRBY', KEYS[1], taken)
  remember(taken)
end
return { taken, available }`,
);

/** The slots never change, but after a flush they are chosen anew, so they are read again each second. */
const knownBuckets = new WeakMap<Connection, LRUCache<string, Bucket[]>>();

/** A count whose writes are spread over the primaries, for flash-sale stock. It never goes below zero. */
export class ShardedCounter {
  private readonly connection: Connection;
  private readonly names: KeyNames;
  private readonly bucketCount: number | undefined;

  constructor(client: RedisClient, key: string | Buffer, options: ShardedCounterOptions = {}) {
    onlyKnownOptions('ShardedCounter', options, ['buckets']);
    this.connection = Connection.of(client);
    this.names = new KeyNames(this.connection.fullKey(key));
    this.bucketCount =
      options.buckets === undefined ? undefined : wholeNumber('buckets', options.buckets, 1, MAX_BUCKETS);
  }

  /** Spreads `amount` evenly over the buckets. Each share applies once, even if ioredis resends it. */
  add(amount = 1): Promise<void> {
    return explained(this.names.key, 'write', async () => {
      wholeNumber('The amount to add', amount, 0);
      const buckets = rotated(await this.buckets(true));
      const shareOf = (index: number): number =>
        Math.floor(amount / buckets.length) + Number(index < amount % buckets.length);
      await fanOutOver([...buckets.entries()].slice(0, amount), ([index, bucket]) =>
        this.once(addTo, bucket, [shareOf(index)]),
      );
    });
  }

  /** Exact when no write overlaps it. */
  total(): Promise<number> {
    return explained(this.names.key, 'read', async () => {
      const counts = await fanOutOver(await this.buckets(false), ({ slot, key }) =>
        this.connection.send<Bytes | null>(slot, 'GET', [key]),
      );
      const total = sum(counts.map((count) => (/^-?\d+$/.test(count ?? '0') ? Number(count) : NaN)));
      if (Number.isSafeInteger(total)) return total;
      throw new KeyshardError(
        'INVALID_VALUE',
        `${quoted(this.names.key)} does not hold a safe integer. Check the key name.`,
      );
    });
  }

  /** Takes all of `amount` or nothing. False, "sold out", comes only after every bucket has been tried. */
  take(amount = 1): Promise<boolean> {
    return explained(this.names.key, 'write', async () => {
      wholeNumber('The amount to take', amount, 1);
      const buckets = rotated(await this.buckets(false));
      let available = 0;
      for (const bucket of buckets) {
        const [taken, had] = (await this.once<number[]>(takeFrom, bucket, [amount, 0])).map(Number) as [
          number,
          number,
        ];
        if (taken > 0) return true;
        available += had;
      }
      return available >= amount && this.gather(await this.buckets(false), amount);
    });
  }

  /** Sets it to zero. */
  clear(): Promise<void> {
    return explained(this.names.key, 'write', async () => {
      // This fails on a key that is no counter, which UNLINK would delete.
      await this.total();
      await fanOutOver(await this.buckets(false), ({ slot, key }) =>
        this.connection.send(slot, 'UNLINK', [key]),
      );
    });
  }

  /** For an amount that no single bucket has. All callers go in the same order, so that one of them gets it. */
  private async gather(buckets: Bucket[], amount: number): Promise<boolean> {
    const held: [Bucket, number][] = [];
    let missing = amount;
    try {
      for (const bucket of buckets) {
        const taken = Number((await this.once<number[]>(takeFrom, bucket, [missing, 1]))[0]);
        if (taken > 0) held.push([bucket, taken]);
        if ((missing -= taken) === 0) return true;
      }
      return false;
    } finally {
      if (missing > 0) await fanOutOver(held, ([bucket, taken]) => this.once(giveBack, bucket, [taken]));
    }
  }

  private once<Reply>(script: Script, { slot, key }: Bucket, args: number[]): Promise<Reply> {
    return exactlyOnce(this.connection, this.names, (ticket) => {
      const record = ticket.forSlot(slot);
      return this.connection.run(script, slot, [key, record.key], [...args, ...record.args]);
    });
  }

  /** Until its first `add`, a counter is only the user's key. That is not remembered: another client may add. */
  private async buckets(mayCreate: boolean): Promise<Bucket[]> {
    const { connection, names } = this;
    const known = knownBuckets.get(connection) ?? new LRUCache<string, Bucket[]>({ max: 10_000, ttl: 1000 });
    knownBuckets.set(connection, known);
    const name = `${connection.database} ${names.key}`;
    const cached = known.get(name);
    if (cached) return cached;
    const slots =
      (await readBucketSlots(connection, names)) ??
      (mayCreate ? await createBucketSlots(connection, names, this.bucketCount) : undefined);
    const buckets = bucketKeys(names, slots ?? [names.slot]);
    if (slots) known.set(name, buckets);
    return buckets;
  }
}

function rotated(buckets: Bucket[]): Bucket[] {
  const start = Math.floor(Math.random() * buckets.length);
  return [...buckets.slice(start), ...buckets.slice(0, start)];
}
