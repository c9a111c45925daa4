import { setTimeout as sleep } from 'node:timers/promises';
import { KeyshardError, messageOf } from '../../errors';
import { type Copying, destination, type Manifest } from '../../layout/manifest';
import type { Layout, StoredKey } from '../../layout/stored-key';
import { DEFAULT_MAX_WAIT_MS, type Checkpoint, type PaceOptions, Pacer } from '../../pacing/pacer';
import { isEvicting } from '../../pacing/room';
import { Barrier } from '../../protocol/barrier';
import { finishClosing, finishRevert, repeatLostSwap } from '../../protocol/finish';
import { isRefusal, Move } from '../../protocol/move';
import { dropFinishedRecord, readRecord } from '../../protocol/progress-record';
import { recoverLostSwitch } from '../../protocol/switching';
import { beginRevert } from '../../protocol/transitions';
import { tended } from '../../protocol/upkeep';
import { formatDuration } from '../../quantities';
import { isTransient } from '../../redis/failures';
import { neutralize } from '../../redis/quoting';
import { typeOfLayout } from '../plan/plan';
import { watchedKey } from '../rehearsal/direct-calls';
import { carryingWithRoom } from './carry-back';
import { copyForward } from './forward';
import { Lease } from './lease';
import { lossOfAbort } from './loss';
import { Meter } from './meter';
import { DirectCallsSeen, MoveChanged, type Observers, Supervisor, throwIfInterrupted } from './supervisor';

export interface RunnerOptions extends Observers, PaceOptions {
  /** Go on even if code keeps making calls that the key refuses. By default that aborts the move. */
  allowDirectCalls?: boolean;
  /** @internal See AbortOptions. */
  ignoreReplicas?: boolean;
  /** @internal For a key of a few elements, which must not wait for memory or replicas. */
  ignoreHealth?: boolean;
  /** @internal Its migration watches for old code, for all its keys at once. */
  isWatched?: boolean;
  /** @internal One pacer for several keys that move at once. */
  pacer?: Pacer;
}

/** Looks at a layout, and says whether to stop there, look again, or take the phase's next step. */
export type Decision<Result> = { result: Result } | 'look again' | 'advance';

const RETRY_MS = 200;

/** Drives one key through its phases. It keeps no state that matters, so any number may run or die. */
export class Runner {
  /** Who made it abort the move, if anyone did. */
  directCallers: string | undefined;
  /** The size of the key by its plan, for when all of it is gone before the move could count it. */
  plannedElements = 0;
  /** The size of the key when a move began, by the id of the move's target. */
  private readonly sizesAtStart = new Map<string, number>();
  /** Thrown once the key is at rest, so that it is left working. */
  private loss: KeyshardError | undefined;
  private failingSince: number | undefined;
  private readonly barrier: Barrier;
  private readonly notices = new Set<string>();

  constructor(
    private readonly key: StoredKey,
    private readonly options: RunnerOptions,
  ) {
    this.barrier = new Barrier(key, (notice) => this.noticeOnce(notice), options.ignoreReplicas);
  }

  async drive<Result>(decide: (layout: Layout) => Promise<Decision<Result>>): Promise<Result> {
    const { key, barrier } = this;
    try {
      for (let isFirstLook = true; ; isFirstLook = false) {
        throwIfInterrupted(key, this.options.signal);
        try {
          // No step builds on a swap that the replicas have not got.
          const layout = await barrier.after(() => tended(key));
          if (!isFirstLook && layout.manifest.phase === 'rest') await dropFinishedRecord(key);
          if (this.loss && layout.manifest.phase === 'rest') throw this.loss;
          await this.recallSize(layout.manifest);
          const decision = await decide(layout);
          if (typeof decision === 'object') return decision.result;
          if (decision === 'advance') await this.advance(layout);
          this.failingSince = undefined;
        } catch (error) {
          if (error instanceof MoveChanged) continue;
          if (!isTransient(error)) throw error;
          await this.outwait(error, (this.failingSince ??= performance.now()));
        }
      }
    } finally {
      barrier.close();
    }
  }

  noticeOnce(notice: string): void {
    if (!this.notices.has(notice)) this.options.onNotice?.(notice);
    this.notices.add(notice);
  }

  private async advance(layout: Layout): Promise<void> {
    const { manifest } = layout;
    if (manifest.phase === 'rest') return;
    if (manifest.phase === 'closing') {
      return this.reporting(manifest, (meter) => finishClosing(layout, manifest, this.barrier, meter));
    }
    const move = new Move(layout, manifest, typeOfLayout(layout));
    try {
      if (manifest.phase === 'copying') await this.copy(move, manifest);
      else await this.reporting(manifest, (meter) => this.revert(layout, move, meter));
    } catch (error) {
      if (!isRefusal(error)) throw error;
      const isUnchanged = (await this.key.load()).stored === layout.stored;
      if (isUnchanged && !(await recoverLostSwitch(layout)) && !(await repeatLostSwap(layout, move))) {
        throw this.key.damaged('its shards refuse its manifest');
      }
    }
  }

  private async copy(move: Move, manifest: Manifest & Copying): Promise<void> {
    const { key, options } = this;
    // Old code has been failing since the key was first sharded, so a later move has nothing to watch for.
    const watchesFence = manifest.source.plain && !options.allowDirectCalls && !options.isWatched;
    const supervisor = new Supervisor(
      key,
      manifest.target.id,
      options,
      watchesFence ? watchedKey(key, manifest.type!) : undefined,
    );
    const pacer = options.pacer ?? new Pacer(key.connection, { ...options, onlyReads: options.ignoreHealth });
    const sizeAtStart = (frozen: number): number => {
      // A plain key is never empty.
      const isGone = frozen === 0 && manifest.source.plain;
      const size = this.noteSize(manifest.target.id, frozen);
      return isGone && size === 0 ? Math.max(1, this.plannedElements) : size;
    };
    try {
      this.loss = await copyForward(move, this.barrier, pacer, supervisor, sizeAtStart);
    } catch (error) {
      if (!(error instanceof DirectCallsSeen)) throw error;
      this.directCallers = error.message;
      const now = await tended(key);
      if (now.manifest.phase === 'copying' && now.manifest.target.id === manifest.target.id) {
        await beginRevert(now, now.manifest);
      }
    } finally {
      if (supervisor.meter.handled > 0) this.failingSince = undefined;
      await supervisor.release();
    }
  }

  /** An abort may use all the memory there is, and waits only where it would make Redis evict keys. */
  private async revert(layout: Layout, move: Move, meter: Meter): Promise<void> {
    const { key, options } = this;
    const pacer = new Pacer(key.connection, { maxWaitMs: options.maxWaitMs, ignoreMemory: true });
    const checkpoint: Checkpoint = (waitingFor) => {
      throwIfInterrupted(key, options.signal);
      this.noticeOnce(`Backing off: ${waitingFor}.`);
      return Promise.resolve();
    };
    const carry = (await isEvicting(key.connection)) ? carryingWithRoom(move, pacer, checkpoint) : undefined;
    const sums = await finishRevert(layout, move, this.barrier, meter, carry);
    this.loss = lossOfAbort(move, this.sizesAtStart.get(move.source.id) ?? 0, sums);
  }

  /** Redis may have evicted a part of a cache since an earlier runner counted it. */
  private async recallSize(manifest: Manifest): Promise<void> {
    if (manifest.phase !== 'copying' || !manifest.cache) return;
    const record = await readRecord(this.key, manifest.target.id);
    this.noteSize(manifest.target.id, record?.report.progress?.total ?? 0);
  }

  /** Frozen shards never grow, so the highest count is the true one. */
  private noteSize(moveId: string, elements: number): number {
    const size = Math.max(elements, this.sizesAtStart.get(moveId) ?? 0);
    this.sizesAtStart.set(moveId, size);
    return size;
  }

  /** These steps wait for no other runner. The lease only lets `status` show them. */
  private async reporting(manifest: Manifest, step: (meter: Meter) => Promise<void>): Promise<void> {
    const meter = new Meter(this.options.onProgress ?? (() => undefined));
    const lease = new Lease(this.key, destination(manifest)!.id, () => ({ progress: meter.progress }));
    await step(meter).finally(() => lease.release());
  }

  private async outwait(error: unknown, since: number): Promise<void> {
    const { maxWaitMs = DEFAULT_MAX_WAIT_MS } = this.options;
    const reason = neutralize(messageOf(error));
    const hasEnded = this.key.connection.hasEnded;
    if (hasEnded || performance.now() - since > maxWaitMs) {
      const waited = hasEnded
        ? 'its connection was closed'
        : `Redis kept failing for ${formatDuration(maxWaitMs)}`;
      throw new KeyshardError(
        'MOVE_STOPPED',
        `Work on ${this.key.label} stopped: ${waited} (${reason}). Run the same command again to resume.`,
        { cause: error },
      );
    }
    this.noticeOnce(`Waiting for Redis: ${reason}`);
    await sleep(RETRY_MS);
  }
}
