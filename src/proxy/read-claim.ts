import { setTimeout as sleep } from 'node:timers/promises';
import { hasCode, KeyshardError } from '../errors';
import type { ReadMemory } from '../redis/transport';
import type { ClientMemory } from './reply-memory';
import type { Leave, Turnstile } from './turnstile';

/** About what an element takes in Node's heap beside its own bytes, while it is being gathered. */
const BYTES_PER_ELEMENT = 150;
/** A read that takes more than this is a big one. Big reads go one at a time. */
const SMALL_READ_BYTES = 2_000_000;
/**
 * How long a read keeps a place that all clients share. It then lets the next read in, since it may be waiting for a
 * node that hangs.
 */
const ADMISSION_MS = 5000;
/** How long a big read waits for other clients to take their replies. */
const ROOM_WAIT_MS = 10_000;
const LOOK_AGAIN_MS = 20;

/**
 * The memory of one command whose reply the proxy puts together, such as an HGETALL of a sharded key.
 *
 * The command may need a place in three turnstiles, always in this order: its client's `reads`, which admits one read
 * of that client; `begunReads`, which limits the reads whose size is not known yet; and `bigReads`, which admits one
 * big read in the whole proxy.
 */
export class ReadClaim implements ReadMemory {
  private held = 0;
  private placeInClient: Promise<Leave> | undefined;
  private placeToBegin: Promise<Leave> | undefined;
  private admission: Promise<Leave> | undefined;
  private isQueued = false;
  private isReleased = false;

  /** A command that `onlyReads` is given up once its client has gone. */
  constructor(
    private readonly client: ClientMemory,
    private readonly onlyReads: boolean,
  ) {}

  /**
   * Waits until a read in pages may begin. No memory is counted during the wait, or the reads in the queue could take
   * the room that the first of them needs.
   */
  async begin(elements: number): Promise<void> {
    if (elements * BYTES_PER_ELEMENT <= SMALL_READ_BYTES && !this.admission) {
      await this.reserve(0, 0);
      if (this.isReleased) return;
      this.placeToBegin ??= this.enter(this.client.shared.begunReads);
      await this.placeToBegin;
    }
    await this.reserve(elements, 0);
  }

  async reserve(elements: number, bytes: number): Promise<void> {
    const { client } = this;
    const total = elements * BYTES_PER_ELEMENT + bytes;
    // What could never fit is refused at once.
    if (total > client.shared.limit) this.take(elements, bytes);
    if (this.isReleased) return;
    this.placeInClient ??= client.reads.enter();
    await this.placeInClient;
    if (total > SMALL_READ_BYTES && !this.isReleased) {
      // The bytes have been read already, and stay in memory during the wait.
      if (!this.admission) this.count(bytes);
      this.admission ??= this.waitForAdmission();
      await this.admission;
      await this.waitForRoom(total);
    }
    this.take(elements, bytes);
  }

  take(elements: number, bytes: number): void {
    if (this.isAbandoned) throw new KeyshardError('INTERRUPTED', 'The client has gone.');
    const total = elements * BYTES_PER_ELEMENT + bytes;
    const noRoom = this.errorIfNoRoomFor(total);
    if (noRoom) throw noRoom;
    this.count(total);
  }

  release(): void {
    this.isReleased = true;
    this.client.add(-this.held);
    this.held = 0;
    giveBack(this.placeInClient);
    giveBack(this.placeToBegin);
    giveBack(this.admission);
  }

  private get isAbandoned(): boolean {
    return this.onlyReads && this.client.isGone;
  }

  private count(total: number): void {
    if (total <= this.held || this.isReleased) return;
    this.client.add(total - this.held);
    this.held = total;
  }

  private errorIfNoRoomFor(total: number): Error | undefined {
    const isFree = total <= this.held || total <= SMALL_READ_BYTES;
    return isFree ? undefined : this.client.errorIfOverLimit(total, total - this.held);
  }

  private async waitForAdmission(): Promise<Leave> {
    const leave = await this.enter(this.client.shared.bigReads);
    giveBack(this.placeToBegin);
    return leave;
  }

  /**
   * Takes a place in a shared turnstile, at a time when the client is not behind with its replies. Nothing is read from
   * Redis for a client that is behind, so its read would only keep the others waiting.
   */
  private async enter(turnstile: Turnstile): Promise<Leave> {
    for (;;) {
      while (this.client.isSlow) await sleep(LOOK_AGAIN_MS);
      this.isQueued = true;
      const leave = await turnstile.enter();
      this.isQueued = false;
      if (!this.client.isSlow) return this.leavingInTime(leave);
      leave();
    }
  }

  /**
   * Makes sure that a place is given back after ADMISSION_MS. That is put off while this read is queued for its next place.
   */
  private leavingInTime(leave: Leave): Leave {
    const leaveNow = (): void => {
      clearInterval(timer);
      leave();
    };
    const timer = setInterval(() => {
      if (!this.isQueued) leaveNow();
    }, ADMISSION_MS);
    return leaveNow;
  }

  /**
   * Waits, up to ROOM_WAIT_MS, for other clients to free memory. Waiting for this client's own memory would not help.
   * The client had caught up when this read was admitted, so whatever it still holds is queued behind a reply that is
   * not ready, such as this one.
   */
  private async waitForRoom(total: number): Promise<void> {
    const giveUpAt = performance.now() + ROOM_WAIT_MS;
    const isHeldByOthers = (): boolean => hasCode(this.errorIfNoRoomFor(total), 'OVERLOADED');
    while (!this.isAbandoned && isHeldByOthers() && performance.now() < giveUpAt) {
      await sleep(LOOK_AGAIN_MS);
    }
  }
}

function giveBack(place: Promise<Leave> | undefined): void {
  void place?.then((leave) => leave());
}
