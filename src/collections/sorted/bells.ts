import { KeyNames } from '../../layout/names';
import { SORTED_SET } from '../../protocol/collection-types';
import { SideConnection } from '../../protocol/collector/side-connection';
import type { Bytes } from '../../redis/bytes';
import { perDatabase } from '../../redis/client-state';
import type { Connection } from '../../redis/connection';
import { isConnectionFailure } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';
import { defineScript } from '../../redis/script';
import { slotOf } from '../../redis/slots';
import { withDeadline } from '../../waiting';
import { Collection } from '../collection';
import { typeOfKey } from '../life';
import { LiveKey } from '../live-key';

// Redis cannot block a client on a sharded key. So a waiting pop blocks on the key's *bell*, a sorted set that is
// nearly always absent. A second connection looks at the key, and *rings* the bell when there is something to pop.
// Redis still keeps the timeout, and the order of the waiting clients.
//
// A client that is woken for nothing loses its place in that order. So the rings are counted in a key beside the bell,
// and all clients together ring no more often than the key has elements.

/** A waiter wakes about this long after its element has come, at most. */
const LOOK_EVERY_MS = 60;
const LAST_LOOK_MS = 500;

/**
 * Gives a bell a member, which wakes the client that has waited longest. The TTL is for a caller that dies before its DEL.
 * KEYS: 1 the bell.  Reply: nil.
 */
const ring = defineScript(
  'frees',
  `redis.call('ZADD', KEYS[1], 0, '')
redis.call('PEXPIRE', KEYS[1], 1000)`,
);

/**
 * Changes the count of rings that have not led to a pop yet. The TTL is for a caller that dies in between.
 * KEYS: 1 the count.  ARGV: 1 the change.  Reply: the new count.
 */
const countRings = defineScript(
  'frees',
  `local count = redis.call('INCRBY', KEYS[1], ARGV[1])
if count <= 0 then redis.call('DEL', KEYS[1]) else redis.call('PEXPIRE', KEYS[1], 250, 'NX') end
return count`,
);

async function addRings(connection: Connection, bell: Bytes, change: 1 | -1): Promise<number> {
  return Number(await connection.run(countRings, slotOf(bell), [`${bell}:rings` as Bytes], [change]));
}

/** Resolves to whether a client was waiting. */
async function wakeOne(connection: Connection, bell: Bytes): Promise<boolean> {
  const [, unheard] = await Promise.all([
    connection.run(ring, slotOf(bell), [bell]),
    connection.call('DEL', bell),
  ]);
  return Number(unheard) === 0;
}

/** Resolves to whether the key has elements. */
async function ringIfFilled(connection: Connection, key: Bytes, bell: Bytes): Promise<boolean> {
  if ((await typeOfKey(new LiveKey(connection, key))) !== 'zset') return false;
  const rings = await addRings(connection, bell, 1);
  // The length is read after the count. So if a ring has been taken off the count, its pop shows in the length.
  const length = await new Collection(connection, key, SORTED_SET).length();
  const hasWoken = rings <= length && (await wakeOne(connection, bell));
  if (!hasWoken) await addRings(connection, bell, -1);
  return length > 0;
}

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

  /**
   * Call it once a client that `bell` woke has tried to pop. It takes that ring off the count, and looks again, since
   * there may be elements for the next client in line.
   */
  async passOn(bell: Bytes): Promise<void> {
    const connection = this.side.get();
    if (connection) await addRings(connection, bell, -1).catch(() => undefined);
    await this.look();
  }

  /** As `look`, but it gives up soon. Resolves to whether it has found a key with elements. */
  findsAny(): Promise<boolean> {
    return withDeadline(this.look(), LAST_LOOK_MS, () => new Error('late')).catch(() => false);
  }

  /** Rings for each key that has elements, and resolves to whether there was one. It never rejects: the next look tries again. */
  private async look(): Promise<boolean> {
    const connection = this.side.get();
    if (!connection) return false;
    try {
      const areFilled = await fanOutOver([...this.bells], ([key, bell]) =>
        ringIfFilled(connection, key, bell),
      );
      return areFilled.includes(true);
    } catch (error) {
      if (isConnectionFailure(error)) this.side.discard(connection);
      return false;
    }
  }
}
