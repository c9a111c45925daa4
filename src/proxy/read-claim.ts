import { setTimeout as sleep } from 'node:timers/promises';
import type { ReadMemory } from '../redis/transport';
import type { ClientMemory } from './reply-memory';
import type { Leave } from './turnstile';

/** About what an element takes in Node's heap beside its own bytes, while it is being gathered. */
const BYTES_PER_ELEMENT = 150;
/** A read that takes no more than this never waits for another client's. */
const SMALL_READ_BYTES = 2_000_000;
/** A big read that has not ended by then lets the next one begin, since it may be waiting for a node that hangs. */
const TURN_MS = 5000;
/** How long a big read waits for other clients to take their replies. */
const ROOM_WAIT_MS = 10_000;
const LOOK_AGAIN_MS = 20;

/** The memory of one command whose reply the proxy puts together, such as an HGETALL of a sharded key. */
export class ReadClaim implements ReadMemory {
  private held = 0;
  private placeAmongOwn: Promise<Leave> | undefined;
  private placeAmongAll: Promise<Leave> | undefined;
  private isReleased = false;

  constructor(private readonly client: ClientMemory) {}

  async reserve(elements: number, bytes: number): Promise<void> {
    const total = elements * BYTES_PER_ELEMENT + bytes;
    // What could never fit is refused at once.
    if (total > this.client.shared.limit) this.take(elements, bytes);
    if (this.isReleased) return;
    this.placeAmongOwn ??= this.client.reads.enter();
    await this.placeAmongOwn;
    if (total > SMALL_READ_BYTES && !this.isReleased) {
      // The bytes have been read already, and stay in memory during the wait.
      if (!this.placeAmongAll) this.take(0, bytes);
      this.placeAmongAll ??= this.waitForTurn();
      await this.placeAmongAll;
      await this.waitForRoom(total);
    }
    this.take(elements, bytes);
  }

  take(elements: number, bytes: number): void {
    const total = elements * BYTES_PER_ELEMENT + bytes;
    const more = total - this.held;
    if (more <= 0 || this.isReleased) return;
    const refusal = total > SMALL_READ_BYTES ? this.client.refusalOf(total, more) : undefined;
    if (refusal) throw refusal;
    this.client.add(more);
    this.held = total;
  }

  release(): void {
    this.isReleased = true;
    this.client.add(-this.held);
    this.held = 0;
    void this.placeAmongOwn?.then((leave) => leave());
    void this.placeAmongAll?.then((leave) => leave());
  }

  /** Nothing is read from Redis for a client that is behind with its replies, so it would only keep the others waiting. */
  private async waitForTurn(): Promise<Leave> {
    const { client } = this;
    for (;;) {
      while (client.isSlow) await sleep(LOOK_AGAIN_MS);
      const leave = await client.shared.bigReads.enter();
      if (!client.isSlow) return leavingInTime(leave);
      leave();
    }
  }

  private async waitForRoom(total: number): Promise<void> {
    const giveUpAt = performance.now() + ROOM_WAIT_MS;
    const lacksRoom = (): boolean =>
      total > this.held && this.client.refusalOf(total, total - this.held) !== undefined;
    while (lacksRoom() && performance.now() < giveUpAt) await sleep(LOOK_AGAIN_MS);
  }
}

function leavingInTime(leave: Leave): Leave {
  const timer = setTimeout(leave, TURN_MS);
  return () => {
    clearTimeout(timer);
    leave();
  };
}
