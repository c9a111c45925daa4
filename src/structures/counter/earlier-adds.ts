import type { Bytes } from '../../redis/bytes';
import { perDatabase } from '../../redis/client-state';
import type { Connection } from '../../redis/connection';

// An add takes more round trips than a take, which may therefore overtake it. So a take that finds too little
// waits for the adds that its client made before it, and looks again.

const addsUnderWay = perDatabase(() => new Map<Bytes, Promise<void>>());

export function noteAdd(connection: Connection, key: Bytes, add: Promise<void>): void {
  const adds = addsUnderWay(connection);
  const earlier = adds.get(key);
  const all: Promise<void> = Promise.allSettled([earlier, add]).then(() => {
    const isStillTheLast = adds.get(key) === all;
    if (isStillTheLast) adds.delete(key);
  });
  adds.set(key, all);
}

/** Resolves when the adds that are now under way have ended. Undefined if there are none. */
export function earlierAdds(connection: Connection, key: Bytes): Promise<void> | undefined {
  return addsUnderWay(connection).get(key);
}
