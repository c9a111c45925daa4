import { LRUCache } from 'lru-cache';
import { perClient } from '../../redis/client-state';
import { isTransient } from '../../redis/failures';

/** A node that has answered nothing for this long counts as away, until it does. */
const SILENCE_MS = 250;
const AWAY_AFTER_A_FAILURE_MS = 5000;

/** Undefined if `request` takes longer than SILENCE_MS, or fails as one to a node that is down does. */
export function unlessSlowOrFailing<Result>(request: Promise<Result>): Promise<Result | undefined> {
  return new Promise((resolve, reject) => {
    // If it was this process that stalled, the reply is waiting in the socket, and is read before an immediate runs.
    const timer = setTimeout(() => setImmediate(resolve, undefined), SILENCE_MS);
    request
      .finally(() => clearTimeout(timer))
      .then(resolve, (error: Error) => (isTransient(error) ? resolve(undefined) : reject(error)));
  });
}

/** Which slots' nodes have failed one client a moment ago, or keep it waiting. Buckets there are tried last. */
export class Absence {
  private readonly failed = new LRUCache<number, true>({
    maxSize: 10_000,
    sizeCalculation: () => 1,
    ttl: AWAY_AFTER_A_FAILURE_MS,
  });
  private readonly awaited = new Map<number, { calls: number; since: number }>();
  private readonly silent = new Set<number>();

  constructor(private readonly isCluster: boolean) {}

  /** Surer than `isAway`: a request that `unlessSilent` gave up on is still unanswered. */
  isSilent(slot: number): boolean {
    return this.silent.has(slot);
  }

  /**
   * For a caller that another node has just answered: undefined if the node of `slot` is down or silent.
   * A single server has no other node, so it is always waited for.
   */
  async unlessSilent<Reply>(slot: number, request: Promise<Reply>): Promise<Reply | undefined> {
    if (!this.isCluster) return request;
    const reply = await unlessSlowOrFailing(request);
    if (reply === undefined) {
      this.silent.add(slot);
      const forget = (): boolean => this.silent.delete(slot);
      request.then(forget, forget);
    }
    return reply;
  }

  isAway(slot: number): boolean {
    return (
      this.failed.has(slot) || performance.now() - (this.awaited.get(slot)?.since ?? Infinity) > SILENCE_MS
    );
  }

  async watching<Reply>(slot: number, request: Promise<Reply>): Promise<Reply> {
    const wait = this.awaited.get(slot) ?? { calls: 0, since: performance.now() };
    this.awaited.set(slot, wait);
    wait.calls++;
    try {
      return await request;
    } catch (error) {
      if (isTransient(error)) this.failed.set(slot, true);
      throw error;
    } finally {
      wait.since = performance.now();
      if (--wait.calls === 0) this.awaited.delete(slot);
    }
  }
}

export const absenceOf = perClient(({ isCluster }) => new Absence(isCluster));
