import { setTimeout as sleep } from 'node:timers/promises';
import { invalidArgument } from '../arguments';
import { KeyshardError } from '../errors';
import { formatDuration } from '../quantities';
import type { Connection } from '../redis/connection';
import { isReplyError, unlessBlocked } from '../redis/failures';
import { primaries } from '../redis/nodes';
import type { BatchSizer } from './batch-sizer';
import { type Concerns, Health } from './health';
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

export const DEFAULT_MAX_WAIT_MS = 300_000;
const HEALTH_EVERY_MS = 250;
const NAP_MS = 100;
const SHARED_REST_MS = 1;
export const SCRAP_ELEMENTS = 20;
/** Together they hold less than one batch. */
const SCRAP_LANES = 4;
const SLOW_MS = 8;
const REST_PER_SLOW_MS = 3;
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
  private nextTurnAt = 0;
  private networkMs: number | undefined;
  private latencyMs = 0;
  private isSlow = false;
  private scraps = 0;
  private readonly lastBatches = new Map<string, Promise<unknown>>();

  constructor(
    private readonly connection: Connection,
    options: PaceOptions & { ignoreMemory?: boolean; onlyReads?: boolean },
  ) {
    this.rate = options.rate ?? Infinity;
    this.maxWaitMs = options.maxWaitMs ?? DEFAULT_MAX_WAIT_MS;
    if (!options.onlyReads) this.health = new Health(connection, !options.ignoreMemory);
    this.room = new Room(connection, options.ignoreMemory ?? false);
  }

  sizeFrom(sizer: BatchSizer): number {
    return Math.min(sizer.size, Math.ceil(this.rate / BATCHES_PER_SECOND_AT_LEAST));
  }

  /** Waits until a batch may go. `elements` is what it counts against the rate. A batch that adds no data does not wait for memory. */
  async turn(elements: number, checkpoint: Checkpoint, addsData = true): Promise<void> {
    await this.untilHealthy(checkpoint, addsData);
    const now = performance.now();
    // Time lost to a pause or a slow batch is not made up in a burst.
    const startAt = Math.max(
      this.nextTurnAt,
      this.isSlow ? now + this.latencyMs * REST_PER_SLOW_MS : now - NAP_MS,
    );
    this.nextTurnAt = startAt + (elements / this.rate) * 1000;
    const waitingFor = this.isSlow ? `server latency is over ${SLOW_MS} ms` : null;
    await checkpoint(waitingFor);
    while (performance.now() < startAt) {
      await sleep(Math.min(NAP_MS, startAt - performance.now()));
      await checkpoint(waitingFor);
    }
  }

  /** Sends a batch once it cannot make Redis evict keys. */
  async withRoom<Result>(load: Load, checkpoint: Checkpoint, send: () => Promise<Result>): Promise<Result> {
    const since = performance.now();
    for (let reason; (reason = await this.room.claim(load));) await this.hold(reason, since, checkpoint);
    try {
      return await send();
    } finally {
      this.room.settle(load);
    }
  }

  /** Sends a batch that is safe to repeat, and learns from how long it took. */
  async timed<Result>(
    sizer: BatchSizer,
    send: () => Promise<Result>,
    sizeOf: (result: Result) => number,
    checkpoint: Checkpoint,
  ): Promise<Result> {
    this.networkMs ??= await this.measureNetwork();
    for (const firstTriedAt = performance.now(); ;) {
      const lane = this.laneOf(sizer);
      // Keys that move at the same time share a pacer, and take turns: one batch of each lane at a time.
      const batch = (this.lastBatches.get(lane) ?? Promise.resolve()).then(() =>
        this.measure(sizer, send, sizeOf),
      );
      // Beside other traffic it is one batch at a time, with a rest after each but the scraps of small keys.
      const rest = (isScrap = false): Promise<void> | undefined =>
        lane === 'shared' && !isScrap ? sleep(SHARED_REST_MS) : undefined;
      this.lastBatches.set(
        lane,
        batch.then(
          (result) => rest(sizeOf(result) < Math.min(SCRAP_ELEMENTS, sizer.size / 4)),
          () => rest(),
        ),
      );
      try {
        return await batch;
      } catch (error) {
        if (!isReplyError(error, 'OOM')) throw error;
        await this.hold('memory is full', firstTriedAt, checkpoint);
      }
    }
  }

  private laneOf({ lane }: BatchSizer): string {
    if (lane === 'scraps') return `scraps ${this.scraps++ % SCRAP_LANES}`;
    return this.health?.isShared ? 'shared' : lane;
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

  private async untilHealthy(checkpoint: Checkpoint, addsData: boolean): Promise<void> {
    for (const since = performance.now(); ;) {
      if (performance.now() - this.healthCheckedAt >= HEALTH_EVERY_MS) {
        this.healthCheckedAt = performance.now();
        this.concerns = (await this.health?.concerns()) ?? {};
      }
      const concern = this.concerns.lag ?? (addsData ? this.concerns.memory : undefined);
      if (!concern) return;
      await this.hold(concern, since, checkpoint);
    }
  }

  private async hold(reason: string, since: number, checkpoint: Checkpoint): Promise<void> {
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
