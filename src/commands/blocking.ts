import { peekLayout, reloadLayout, whereaboutsIn } from '../collections/layout-cache';
import { bellOf, Lookout } from '../collections/sorted/bells';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { isReplyError } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import type { Reply } from '../redis/replies';
import { slotOf } from '../redis/slots';
import { type Invocation, runAlone } from './atomic';
import type { Waiting } from './command';
import { normalized } from './replies';

// A blocking pop. Redis itself does the blocking, on the plain keys and on each key's bell: a sorted set that is
// given a member when the key has something to pop. A plain key needs a bell too, since it may be split while the
// client waits.

/** The keys that one blocking command waits on. */
interface Block {
  /** The user's keys that Redis pops from itself. */
  readonly plain: Bytes[];
  /** For each of the user's keys, the bell that stands for it. */
  readonly bells: Map<Bytes, Bytes>;
}

function isPlain(connection: Connection, key: Bytes): boolean {
  return peekLayout(connection, key) === null;
}

/**
 * Chooses the keys to block on. Redis may pop only from the keys before the first sharded one, since a later key must
 * not be served while that one has elements.
 *
 * Where one command must stay in one slot, a key in another slot than the first key shares the first key's bell. If
 * all the keys are plain, they are sent as they are, and Redis applies its own rule about slots.
 */
function blockFor(connection: Connection, keys: readonly Bytes[]): Block {
  const firstSharded = keys.findIndex((key) => !isPlain(connection, key));
  const isInReach = (key: Bytes): boolean =>
    firstSharded < 0 || !connection.obeysSlots || slotOf(key) === slotOf(keys[0]!);
  const firstOutOfReach = keys.findIndex((key, at) => at === firstSharded || !isInReach(key));
  return {
    plain: keys.slice(0, firstOutOfReach < 0 ? undefined : firstOutOfReach),
    bells: new Map(keys.map((key) => [key, bellOf(isInReach(key) ? key : keys[0]!)])),
  };
}

class WaitingPop {
  private readonly connection: Connection;
  private readonly endsAt: number;
  /** The bell that has woken this pop. It is kept until the pop has been tried, and the next waiter is then told. */
  private woken: { readonly lookout: Lookout; readonly bell: Bytes } | undefined;

  constructor(
    private readonly invocation: Invocation,
    private readonly waiting: Waiting,
  ) {
    this.connection = invocation.caller.connection;
    this.endsAt = performance.now() + waiting.timeoutMs;
  }

  async run(): Promise<Reply> {
    const { connection, invocation } = this;
    const { keys } = this.waiting;
    for (;;) {
      const hasSharded = !keys.every((key) => isPlain(connection, key));
      const popping = hasSharded ? runAlone(invocation) : Promise.resolve(null);
      const popped = await popping.finally(() => this.passOn());
      if (popped !== null) return popped;
      const block = blockFor(connection, keys);
      const lookout = new Lookout(connection, block.bells);
      const reply = await this.block(block, lookout);
      // The time is up, but an element may have come since the last look. The null may also be the Redis client's
      // own, if it has given up on a connection that is stuck.
      if (reply === null) return hasSharded && (await lookout.findsAny()) ? runAlone(invocation) : null;
      if (reply !== 'look again') return reply;
    }
  }

  private passOn(): void {
    void this.woken?.lookout.passOn(this.woken.bell);
    this.woken = undefined;
  }

  /**
   * Blocks once. Resolves to what was popped, to null once the time is up, or to 'look again' if the keys have to be
   * checked afresh, as after a bell has rung.
   */
  private async block({ plain, bells }: Block, lookout: Lookout): Promise<Reply | 'look again'> {
    const { connection, invocation } = this;
    const allBells = [...new Set(bells.values())];
    lookout.start();
    try {
      const reply = await this.send([...plain, ...allBells]);
      const bell = (reply as Reply[] | null)?.[0] as Bytes;
      if (!allBells.includes(bell)) return reply;
      this.woken = { lookout, bell };
      await this.areAnySharded(plain);
      return 'look again';
    } catch (error) {
      if (isReplyError(error, 'WRONGTYPE') && (await this.areAnySharded(plain))) return 'look again';
      const isAllPlain = plain.length >= bells.size;
      const mayUseBells = !isReplyError(error, 'NOPERM');
      // A user who is denied the bells cannot use a sharded key either, so the plain keys are enough.
      if (!mayUseBells && isAllPlain) return await this.send(plain);
      const hasJustLearnt = !connection.obeysSlots && connection.learnsOfSlots(error);
      if (hasJustLearnt) return 'look again';
      // No key is sharded now, but the WRONGTYPE may have come from a fence that was there a moment ago. A pop that
      // does not block tells that from a key of another type.
      if (isReplyError(error, 'WRONGTYPE')) return (await runAlone(invocation)) ?? 'look again';
      throw error;
    } finally {
      lookout.stop();
    }
  }

  private async send(keys: readonly Bytes[]): Promise<Reply> {
    const { name, call } = this.invocation;
    const { waiting } = this;
    const leftMs = waiting.timeoutMs === 0 ? 0 : Math.max(1, Math.ceil(this.endsAt - performance.now()));
    const args = waiting.argsFor(keys, String(leftMs / 1000) as Bytes);
    return normalized(call.shape, await this.connection.send(slotOf(keys[0]!), name, args));
  }

  /** Loads the layouts of keys that were taken to be plain, which also corrects the client's cache. */
  private async areAnySharded(keys: readonly Bytes[]): Promise<boolean> {
    const layouts = await fanOutOver(keys, (key) => reloadLayout(this.connection, key));
    return layouts.some(whereaboutsIn);
  }
}

/** Runs a blocking pop that has its keys to itself. */
export function popOrWait(invocation: Invocation, waiting: Waiting): Promise<Reply> {
  return new WaitingPop(invocation, waiting).run();
}
