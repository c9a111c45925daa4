import { setTimeout as sleep } from 'node:timers/promises';
import { invalidArgument } from '../arguments';
import { KeyshardError } from '../errors';
import { formatDuration } from '../quantities';
import type { Connection } from '../redis/connection';
import { isReplyError, unlessBlocked } from '../redis/failures';
import { primaries } from '../redis/nodes';
import type { BatchQueue, BatchSizer } from './batch-sizer';
import { type Concerns, Health, type MemoryNeed } from './health';
import { type Load, Room } from './room';

export interface PaceOptions {
  /** Elements a second. By default as fast as the servers' health allows. */
  rate?: number;
  /** How long to wait for an unhealthy or unreachable server before stopping. Default 300,000. */
  maxWaitMs?: number;
}

/** Called before each batch and while waiting. It throws to stop the work, or blocks to pause it. */
export type Checkpoint = (waitingFor: string | null) => Promise<void>;

/** A checkpoint that only watches `signal`. `outcome` says what an interruption leaves. */
export function stopOn(signal: AbortSignal | undefined, outcome: string): Checkpoint {
  return () =>
    signal?.aborted
      ? Promise.reject(new KeyshardError('INTERRUPTED', `Interrupted. ${outcome}`))
      : Promise.resolve();
}

interface PacerOptions extends PaceOptions {
  /** For work that frees memory or takes none, and so must go on while memory is short. */
  ignoreMemory?: boolean;
  /** Do not wait for replicas that lag. */
  ignoreLag?: boolean;
  /** For work that adds neither data nor replication lag, so that the servers' health is not watched. */
  onlyReads?: boolean;
}

export const DEFAULT_MAX_WAIT_MS = 300_000;
const HEALTH_EVERY_MS = 250;
/** The longest sleep between two calls of the checkpoint. */
const NAP_MS = 100;
/** The rest after each batch, on a server that other clients use too. */
const SHARED_REST_MS = 1;
/** A key with fewer elements than this is tiny: its batches are too small to delay anybody. */
export const TINY_KEY_ELEMENTS = 20;
/** So many batches of tiny keys may be under way at once. Together they are still less than one full batch. */
const TINY_KEY_QUEUES = 4;
/** A server counts as slow once its batches take longer than this on average, and until they are down to half of it. */
const SLOW_MS = 8;
/** A slow server gets this many milliseconds of rest for each one of work. */
const REST_PER_SLOW_MS = 3;
/** Under a low rate batches are made smaller, so that the work does not come in bursts. */
const BATCHES_PER_SECOND_AT_LEAST = 10;

export function checkPaceOptions({ rate, maxWaitMs }: PaceOptions): void {
  if (rate !== undefined && !(typeof rate === 'number' && rate >= 1)) {
    throw invalidArgument('rate must be 1 or more elements a second.');
  }
  if (maxWaitMs !== undefined && !(maxWaitMs >= 0)) throw invalidArgument('maxWaitMs must be 0 or more.');
}

/** Decides when bulk work may send its next batch. The application's latency comes before its speed. */
export class Pacer {
  readonly rate: number;
  private readonly maxWaitMs: number;
  private readonly health: Health | undefined;
  private readonly room: Room;
  private concerns: Concerns = {};
  private healthCheckedAt = -Infinity;
  /** When the rate allows the next batch. */
  private nextBatchAt = 0;
  private networkMs: number | undefined;
  /** A moving average of the time that batches spend on the server. */
  private latencyMs = 0;
  private isSlow = false;
  private nextTinyKeyQueue = 0;
  /** By queue: resolves when its last batch, and the rest after that, are over. */
  private readonly queueEnds = new Map<string, Promise<unknown>>();

  constructor(
    private readonly connection: Connection,
    { rate, maxWaitMs, ignoreMemory = false, ignoreLag = false, onlyReads }: PacerOptions,
  ) {
    this.rate = rate ?? Infinity;
    this.maxWaitMs = maxWaitMs ?? DEFAULT_MAX_WAIT_MS;
    if (!onlyReads) this.health = new Health(connection, { ignoreMemory, ignoreLag });
    this.room = new Room(connection, { mayFillUp: ignoreMemory });
  }

  /** How many elements the next batch should have. */
  sizeFrom(sizer: BatchSizer): number {
    return Math.min(sizer.size, Math.ceil(this.rate / BATCHES_PER_SECOND_AT_LEAST));
  }

  /**
   * Waits until the servers' health and the rate allow a batch. `elements` is what the batch counts against the rate.
   * `need` is what it does to memory on the nodes at `addresses`, or on every node if none are given.
   */
  async untilDue(
    elements: number,
    checkpoint: Checkpoint,
    need: MemoryNeed = 'adds data',
    addresses?: readonly string[],
  ): Promise<void> {
    await this.untilHealthy(checkpoint, need, addresses);
    const now = performance.now();
    // Time lost to a pause or a slow batch is not made up in a burst.
    const earliest = this.isSlow ? now + this.latencyMs * REST_PER_SLOW_MS : now - NAP_MS;
    const startAt = Math.max(this.nextBatchAt, earliest);
    this.nextBatchAt = startAt + (elements / this.rate) * 1000;
    const waitingFor = this.isSlow ? `server latency is over ${SLOW_MS} ms` : null;
    await checkpoint(waitingFor);
    while (performance.now() < startAt) {
      await sleep(Math.min(NAP_MS, startAt - performance.now()));
      await checkpoint(waitingFor);
    }
  }

  /** Makes the next wait go by a new reading of the servers' health. */
  lookAgain(): void {
    this.healthCheckedAt = -Infinity;
  }

  /** Sends a batch once it cannot make Redis evict keys. */
  async sendWhenItFits<Result>(
    load: Load,
    checkpoint: Checkpoint,
    send: () => Promise<Result>,
  ): Promise<Result> {
    const since = performance.now();
    let shortage = await this.room.claim(load);
    while (shortage) {
      await this.backOff(shortage, since, checkpoint);
      shortage = await this.room.claim(load);
    }
    try {
      return await send();
    } finally {
      this.room.noteAnswered(load);
    }
  }

  /** As `sendWhenItFits`, for a caller that sends the batch itself, and waits for its reply before it asks again. */
  untilItFits(load: Load, checkpoint: Checkpoint): Promise<void> {
    return this.sendWhenItFits(load, checkpoint, () => Promise.resolve());
  }

  /** Sends a batch that is safe to repeat, and learns from how long it took. */
  async timed<Result>(
    sizer: BatchSizer,
    send: () => Promise<Result>,
    sizeOf: (result: Result) => number,
    checkpoint: Checkpoint,
  ): Promise<Result> {
    this.networkMs ??= await this.measureNetwork();
    const firstTriedAt = performance.now();
    for (;;) {
      try {
        return await this.enqueue(sizer.queue, () => this.measure(sizer, send, sizeOf));
      } catch (error) {
        if (!isReplyError(error, 'OOM')) throw error;
        await this.backOff('memory is full', firstTriedAt, checkpoint);
      }
    }
  }

  /** Sends a batch after those before it in its queue. Keys that move at the same time share a pacer, and so its queues. */
  private enqueue<Result>(wanted: BatchQueue, send: () => Promise<Result>): Promise<Result> {
    const queue = this.chooseQueue(wanted);
    const previous = this.queueEnds.get(queue) ?? Promise.resolve();
    const batch = previous.then(send);
    const rest = (): Promise<void> | undefined => (queue === 'shared' ? sleep(SHARED_REST_MS) : undefined);
    this.queueEnds.set(queue, batch.then(rest, rest));
    return batch;
  }

  /**
   * On an idle server, reads and writes overlap, each in its own queue. Beside other traffic they share one queue,
   * which rests after each batch. Tiny keys have queues of their own, since rests would take most of their time.
   */
  private chooseQueue(wanted: BatchQueue): string {
    if (wanted === 'tiny key') {
      this.nextTinyKeyQueue = (this.nextTinyKeyQueue + 1) % TINY_KEY_QUEUES;
      return `tiny key ${this.nextTinyKeyQueue}`;
    }
    return this.health?.isShared ? 'shared' : wanted;
  }

  private async measure<Result>(
    sizer: BatchSizer,
    send: () => Promise<Result>,
    sizeOf: (result: Result) => number,
  ): Promise<Result> {
    const startedAt = performance.now();
    const result = await send();
    sizer.lastMs = performance.now() - startedAt;
    const ms = Math.max(0, sizer.lastMs - Math.max(this.networkMs!, sizer.floorMs));
    sizer.record(sizeOf(result), ms);
    // Capped, so that one stall of this process does not pass for a slow server.
    this.latencyMs += (Math.min(ms, SLOW_MS * 5) - this.latencyMs) / 8;
    this.isSlow = this.latencyMs > (this.isSlow ? SLOW_MS / 2 : SLOW_MS);
    return result;
  }

  private async untilHealthy(
    checkpoint: Checkpoint,
    need: MemoryNeed,
    addresses?: readonly string[],
  ): Promise<void> {
    const since = performance.now();
    for (;;) {
      if (performance.now() - this.healthCheckedAt >= HEALTH_EVERY_MS) {
        this.healthCheckedAt = performance.now();
        this.concerns = (await this.health?.concerns()) ?? {};
      }
      const { lag, memory } = this.concerns;
      const ofNodes = (addresses ?? [...(memory?.keys() ?? [])]).map(
        (address) => memory?.get(address)?.[need],
      );
      const concern = lag ?? ofNodes.find(Boolean);
      if (!concern) return;
      await this.backOff(concern, since, checkpoint);
    }
  }

  /** Reports `reason` and sleeps for a moment. It throws if the wait that began at `since` has lasted too long. */
  private async backOff(reason: string, since: number, checkpoint: Checkpoint): Promise<void> {
    if (performance.now() - since > this.maxWaitMs) {
      throw new KeyshardError(
        'MOVE_STOPPED',
        `Stopped after waiting ${formatDuration(this.maxWaitMs)}: ${reason}. Fix that, then run the same command again.`,
      );
    }
    await checkpoint(reason);
    await sleep(NAP_MS);
  }

  /** The round trip to the farthest primary, which is no load on any server. */
  private async measureNetwork(): Promise<number> {
    let farthest = 0;
    for (const node of await primaries(this.connection)) {
      let quickest = Infinity;
      for (let probe = 0; probe < 3; probe++) {
        const startedAt = performance.now();
        await unlessBlocked(this.connection.send(node, 'PING', []));
        quickest = Math.min(quickest, performance.now() - startedAt);
      }
      farthest = Math.max(farthest, quickest);
    }
    return farthest;
  }
}
