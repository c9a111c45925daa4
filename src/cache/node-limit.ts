import { KeyshardError } from '../errors';
import type { Connection } from '../redis/connection';
import { defineScript, NOW_MS } from '../redis/script';
import type { CacheKeys } from './cache-keys';
import type { NodeCaller } from './node-caller';

/**
 * Takes a block of reads from what is left of a node's limit in this second.
 * KEYS: 1 the node's count.  ARGV: 1 the limit, 2 how many reads are wanted.
 * Reply: how many are granted, and for how many milliseconds.
 */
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

/** This process's share of one node's limit, for one second. */
interface Allowance {
  /** The reads that it may still send. */
  left: number;
  /** The end of the second, on the clock of performance.now(). */
  until: number;
  /** All that it has been granted in this second. */
  granted: number;
  /** The node has no more to grant in this second. */
  isExhausted: boolean;
  asking?: Promise<void>;
}

/** A limit on the reads that all processes send to one node each second. Each takes its share in blocks. */
export class NodeLimit {
  private readonly allowances = new Map<string, Allowance>();

  constructor(
    private readonly connection: Connection,
    private readonly keys: CacheKeys,
    private readonly nodeCaller: NodeCaller,
    private readonly perSecond: number,
  ) {}

  /** Counts one read from the owner of `slot`, or rejects with RATE_LIMITED. */
  async take(slot: number, waitMs: number): Promise<void> {
    const node = this.nodeCaller.topology.ownerOf(slot) ?? { address: 'the server', slot: 0 };
    const allowance = this.allowanceAt(node.address);
    for (;;) {
      if (performance.now() >= allowance.until) {
        allowance.left = 0;
        allowance.granted = 0;
        allowance.isExhausted = false;
      }
      if (allowance.left > 0) {
        allowance.left--;
        return;
      }
      if (allowance.isExhausted) {
        throw new KeyshardError(
          'RATE_LIMITED',
          `${node.address} has had its ${this.perSecond} reads this second. Raise nodeLimit, or localTtlMs.`,
        );
      }
      allowance.asking ??= this.ask(node.slot, allowance, waitMs).finally(() => {
        allowance.asking = undefined;
      });
      await allowance.asking;
    }
  }

  private allowanceAt(address: string): Allowance {
    const allowance = this.allowances.get(address) ?? { left: 0, until: 0, granted: 0, isExhausted: false };
    this.allowances.set(address, allowance);
    return allowance;
  }

  /**
   * Asks Redis for another block of reads. Blocks start small and double, so that a quiet process does not sit on what
   * a busy one needs.
   */
  private async ask(slot: number, allowance: Allowance, waitMs: number): Promise<void> {
    const smallestBlock = Math.max(this.perSecond / 100, 2);
    const largestBlock = this.perSecond / 10;
    const wanted = Math.ceil(Math.min(Math.max(allowance.granted, smallestBlock), largestBlock));
    const send = (): Promise<number[]> =>
      this.connection.runOnce(grant, slot, [this.keys.limit(slot)], [this.perSecond, wanted]);
    const reply = await this.nodeCaller.call(slot, waitMs, send);
    const [granted, forMs] = reply.map(Number) as [number, number];
    allowance.left = granted;
    allowance.until = performance.now() + forMs;
    allowance.granted += granted;
    allowance.isExhausted = granted < wanted;
  }
}
