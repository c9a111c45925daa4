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

const passes = sharingNextRun<void>();
const stateOf = perClient((): { last?: Barrier; failingSince?: number } => ({}));

/** Waits until the replicas have all that was written before this call. `anyKey` is one that the user has the right to. */
export function waitForReplicas(connection: Connection, anyKey: Bytes): Promise<void> {
  return passes(connection, NO_BYTES, async () => {
    const state = stateOf(connection);
    const barrier = new Barrier(new StoredKey(connection, anyKey)).countingStandbys();
    try {
      await barrier.after(() => Promise.resolve());
      state.failingSince = undefined;
    } catch (error) {
      state.failingSince ??= performance.now();
      if (performance.now() - state.failingSince < GIVE_UP_MS) throw error;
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
