import { KeyNames } from '../../layout/names';
import { SideConnection } from '../../protocol/collector/side-connection';
import type { Bytes } from '../../redis/bytes';
import { perDatabase } from '../../redis/client-state';
import type { Connection } from '../../redis/connection';
import { isConnectionFailure } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';
import { defineScript } from '../../redis/script';
import { typeOfKey } from '../life';
import { LiveKey } from '../live-key';

// Redis cannot block a client on a sharded key. So a waiting pop blocks on the key's *bell*, a sorted set that is nearly
// always absent, and a second connection looks at the key and *rings* that when there is something to pop. Redis still
// keeps the timeout, and the order of those who wait.

/** A waiter wakes about this long after its element has come, at most. */
const LOOK_EVERY_MS = 60;

/**
 * Gives a bell a member, which wakes the client that has waited longest. The TTL is for a caller that dies before its DEL.
 * KEYS: 1 the bell.  Reply: nil.
 */
const ring = defineScript(
  'frees',
  `redis.call('ZADD', KEYS[1], 0, '')
redis.call('PEXPIRE', KEYS[1], 1000)`,
);

const sideOf = perDatabase((connection: Connection) => new SideConnection(connection, connection.database));

export function bellOf(key: Bytes): Bytes {
  return new KeyNames(key).companion('bell');
}

/** Looks at some keys for a client that waits. `bells` says which bell to ring for each. */
export class Lookout {
  private readonly side: SideConnection;
  private timer: NodeJS.Timeout | undefined;

  constructor(
    connection: Connection,
    private readonly bells: ReadonlyMap<Bytes, Bytes>,
  ) {
    this.side = sideOf(connection);
  }

  /** Keeps looking until `stop`. */
  start(): void {
    const timer = setTimeout(() => {
      void this.look().then(() => this.timer === timer && timer.refresh());
    }, LOOK_EVERY_MS);
    this.timer = timer.unref();
  }

  stop(): void {
    clearTimeout(this.timer);
    this.timer = undefined;
  }

  /** Rings for each key that has elements. It never rejects: the next look tries again. */
  async look(): Promise<void> {
    const connection = this.side.get();
    if (!connection) return;
    const ringIfFilled = async ([key, bell]: [Bytes, Bytes]): Promise<void> => {
      if ((await typeOfKey(new LiveKey(connection, key))) !== 'zset') return;
      const { slot } = new KeyNames(bell);
      await Promise.all([connection.run(ring, slot, [bell]), connection.send(slot, 'DEL', [bell])]);
    };
    await fanOutOver([...this.bells], ringIfFilled).catch((error: unknown) => {
      if (isConnectionFailure(error)) this.side.discard(connection);
    });
  }
}
