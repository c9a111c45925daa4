import { LRUCache } from 'lru-cache';
import { KeyshardError } from '../../errors';
import { perClient } from '../../redis/client-state';
import { isTransient } from '../../redis/failures';
import { withDeadline } from '../../waiting';

/** A node that has answered nothing for this long counts as away, until it answers. */
const SILENCE_MS = 250;
const AWAY_AFTER_A_FAILURE_MS = 5000;

function tooSlow(): KeyshardError {
  return new KeyshardError('UNAVAILABLE', `Redis did not answer within ${SILENCE_MS} ms.`);
}

/**
 * The result of `request`. Undefined if it takes longer than SILENCE_MS, or fails with a transient error, as when the
 * node is down.
 */
export async function unlessSlowOrFailing<Result>(request: Promise<Result>): Promise<Result | undefined> {
  try {
    return await withDeadline(request, SILENCE_MS, tooSlow);
  } catch (error) {
    if (isTransient(error)) return undefined;
    throw error;
  }
}

/** One client's requests to a slot that are still unanswered. */
interface Wait {
  calls: number;
  /** When the wait began, or a request last ended. */
  since: number;
}

/**
 * Knows, by slot, which nodes have just failed one client or keep it waiting. Buckets there are tried last, so that
 * a node which is down does not stop the takes from the others.
 */
export class Absence {
  private readonly failed = new LRUCache<number, true>({
    maxSize: 10_000,
    sizeCalculation: () => 1,
    ttl: AWAY_AFTER_A_FAILURE_MS,
  });
  private readonly awaited = new Map<number, Wait>();
  private readonly silent = new Set<number>();

  constructor(private readonly isCluster: boolean) {}

  /** Whether a request that `unlessSilent` gave up on is still unanswered. That is surer evidence than `isAway`. */
  isSilent(slot: number): boolean {
    return this.silent.has(slot);
  }

  /**
   * The reply to `request`, or undefined if the node of `slot` is down or silent. It is for a caller that can do without
   * that node. A single server is always waited for, since there is no other.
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

  /** Whether the slot's node has failed in the last few seconds, or has answered nothing for SILENCE_MS. */
  isAway(slot: number): boolean {
    if (this.failed.has(slot)) return true;
    const wait = this.awaited.get(slot);
    return wait !== undefined && performance.now() - wait.since > SILENCE_MS;
  }

  /** Passes on the outcome of a request to `slot`, and learns from it for `isAway`. */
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
      wait.calls--;
      if (wait.calls === 0) this.awaited.delete(slot);
    }
  }
}

export const absenceOf = perClient(({ isCluster }) => new Absence(isCluster));
