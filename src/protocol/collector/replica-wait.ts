import { StoredKey } from '../../layout/stored-key';
import { type Bytes, NO_BYTES } from '../../redis/bytes';
import { perClient } from '../../redis/client-state';
import type { Connection } from '../../redis/connection';
import { sharingNextRun } from '../../redis/shared-runs';
import { Barrier } from '../barrier';

/**
 * Once barriers have failed for this long, the collector goes on without the replicas. By default a cluster promotes no
 * replica that is over about three minutes behind.
 */
const GIVE_UP_MS = 600_000;

/**
 * If two failures are further apart than this, the replicas may have caught up in between. The second failure then
 * starts a new outage.
 */
const LONGEST_GAP_MS = 120_000;

/** A time during which every wait for the replicas has failed. */
export class Outage {
  private startedAt = 0;
  private lastFailedAt = -Infinity;

  /** Records a failure at the time `now`, and says whether the outage has lasted for GIVE_UP_MS. */
  isLongAfterFailure(now: number): boolean {
    if (now - this.lastFailedAt > LONGEST_GAP_MS) this.startedAt = now;
    this.lastFailedAt = now;
    return now - this.startedAt >= GIVE_UP_MS;
  }
}

const passes = sharingNextRun<void>();
const stateOf = perClient((): { last?: Barrier; outage?: Outage } => ({}));

/** Waits until the replicas have all that was written before this call. `anyKey` is one that the user has the right to. */
export function waitForReplicas(connection: Connection, anyKey: Bytes): Promise<void> {
  return passes(connection, NO_BYTES, async () => {
    const state = stateOf(connection);
    const barrier = new Barrier(new StoredKey(connection, anyKey)).countingStandbys();
    try {
      await barrier.after(() => Promise.resolve());
      state.outage = undefined;
    } catch (error) {
      state.outage ??= new Outage();
      if (!state.outage.isLongAfterFailure(performance.now())) throw error;
    } finally {
      // The newest barrier is left open, so that the next one finds its connection ready.
      state.last?.close();
      state.last = barrier;
      if (connection.hasEnded) barrier.close();
    }
  });
}

/** Closes the connection that `waitForReplicas` has left open. */
export function stopWaitingForReplicas(connection: Connection): void {
  stateOf(connection).last?.close();
}
