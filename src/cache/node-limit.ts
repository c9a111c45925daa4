import { KeyshardError } from '../errors';
import type { Connection } from '../redis/connection';
import { defineScript, NOW_MS } from '../redis/script';
import type { CacheKeys } from './cache-keys';
import type { Guard } from './guard';

/** KEYS: the node's count.  ARGV: the limit, how many are wanted.  Reply: how many are granted, and for how long. */
const grant = defineScript(
  'frees',
  NOW_MS,
  `local now = nowMs(KEYS[1])
local second = math.floor(now / 1000)
local counted, used = unpack(redis.call('HMGET', KEYS[1], 'second', 'used'))
used = tonumber(counted) == second and tonumber(used) or 0
local granted = math.max(0, math.min(tonumber(ARGV[2]), ARGV[1] - used))
redis.call('HSET', KEYS[1], 'second', second, 'used', used + granted)
redis.call('PEXPIRE', KEYS[1], 2000)
return { granted, 1000 - now % 1000 }`,
);

interface Allowance {
  tokens: number;
  until: number;
  /** How many this process has had in this second. */
  granted: number;
  isExhausted: boolean;
  asking?: Promise<void>;
}

/** A limit on the reads that all processes send to one node each second. Each takes its share in blocks. */
export class NodeLimit {
  private readonly allowances = new Map<string, Allowance>();

  constructor(
    private readonly connection: Connection,
    private readonly keys: CacheKeys,
    private readonly guard: Guard,
    private readonly perSecond: number,
  ) {}

  async take(slot: number, waitMs: number): Promise<void> {
    const node = this.guard.topology.ownerOf(slot) ?? { address: 'the server', slot: 0 };
    const allowance = this.allowances.get(node.address) ?? {
      tokens: 0,
      until: 0,
      granted: 0,
      isExhausted: false,
    };
    this.allowances.set(node.address, allowance);
    for (;;) {
      if (performance.now() >= allowance.until) {
        Object.assign(allowance, { tokens: 0, granted: 0, isExhausted: false });
      }
      if (allowance.tokens > 0) return void allowance.tokens--;
      if (allowance.isExhausted) {
        throw new KeyshardError(
          'RATE_LIMITED',
          `${node.address} has had its ${this.perSecond} reads this second. Raise nodeLimit, or localTtlMs.`,
        );
      }
      await (allowance.asking ??= this.ask(node.slot, allowance, waitMs).finally(
        () => (allowance.asking = undefined),
      ));
    }
  }

  /** Blocks start small and double, so that a quiet process does not sit on what a busy one needs. */
  private async ask(slot: number, allowance: Allowance, waitMs: number): Promise<void> {
    const wanted = Math.ceil(
      Math.min(Math.max(allowance.granted, this.perSecond / 100, 2), this.perSecond / 10),
    );
    const send = (): Promise<number[]> =>
      this.connection.runOnce(grant, slot, [this.keys.limit(slot)], [this.perSecond, wanted]);
    const [granted, forMs] = (await this.guard.call(slot, waitMs, send)).map(Number) as [number, number];
    Object.assign(allowance, {
      tokens: granted,
      until: performance.now() + forMs,
      granted: allowance.granted + granted,
      isExhausted: granted < wanted,
    });
  }
}
