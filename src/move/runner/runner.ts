import { setTimeout as sleep } from 'node:timers/promises';
import { KeyshardError, messageOf } from '../../errors';
import {
  type Common,
  type Copying,
  destination,
  type Draining,
  isDraining,
  isFreeing,
  type Manifest,
  type MovingManifest,
} from '../../layout/manifest';
import type { Layout, StoredKey } from '../../layout/stored-key';
import { DEFAULT_MAX_WAIT_MS, type Checkpoint, type PaceOptions, Pacer } from '../../pacing/pacer';
import { isEvicting } from '../../pacing/room';
import { Barrier } from '../../protocol/barrier';
import { endDrain } from '../../protocol/drain';
import { finishClosing, finishRevert, repeatLostSwap } from '../../protocol/finish';
import { confirmLeftovers } from '../../protocol/leftovers';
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
import { DrainPass } from './drain-pass';
import { copyForward } from './forward';
import { freeBack, freeForward } from './freeing';
import { Lease } from './lease';
import { lossOfAbort, watchForLoss } from './loss';
import { Meter } from './meter';
import { needOfMove } from './pacing';
import { DirectCallsSeen, MoveChanged, type Observers, Supervisor, throwIfInterrupted } from './supervisor';

export interface RunnerOptions extends Observers, PaceOptions {
  /** Go on even if code keeps making calls that the key refuses. By default that aborts the move. */
  allowDirectCalls?: boolean;
  /** @internal See AbortOptions. */
  ignoreReplicas?: boolean;
  /** @internal For a key of a few elements, which must not wait for memory or replicas. */
  ignoreHealth?: boolean;
  /** @internal The runner need not watch for direct calls, because a migration does so for all its keys at once. */
  isWatched?: boolean;
  /** @internal One pacer for several keys that move at once. */
  pacer?: Pacer;
}

/** What a runner is to do about a layout: stop with a result, load the layout again, or take the phase's next step. */
export type Decision<Result> = { result: Result } | 'look again' | 'advance';

const RETRY_MS = 200;

function unlessRefusal(error: unknown): void {
  if (!isRefusal(error)) throw error;
}

/**
 * Handles an error from a decision. A decision may measure shards that another runner retires meanwhile, so a refusal
 * is no failure if the manifest has changed.
 */
async function lookAgainIfMovedOn({ key, stored }: Layout, error: unknown): Promise<'look again'> {
  if (!isRefusal(error) || (await key.load()).stored === stored) throw error;
  return 'look again';
}

/** Drives one key through its phases. It keeps no state that matters, so any number may run or die. */
export class Runner {
  /** Describes the callers whose failing calls made this runner abort the move, if any did. */
  directCallers: string | undefined;
  /** The size of the key by its plan, for when all of it is gone before the move could count it. */
  plannedElements = 0;
  /** The size of the key when a move began, by the id of the move's target. */
  private readonly sizesAtStart = new Map<string, number>();
  /** The error for data that the move lost. It is thrown only once the key is at rest, so that the key is left working. */
  private loss: KeyshardError | undefined;
  /** When the present run of passing failures, such as those of a failover, began. */
  private failingSince: number | undefined;
  private readonly barrier: Barrier;
  private readonly notices = new Set<string>();

  constructor(
    private readonly key: StoredKey,
    private readonly options: RunnerOptions,
  ) {
    this.barrier = new Barrier(key, {
      onNotice: (notice) => this.noticeOnce(notice),
      isWaived: options.ignoreReplicas,
    });
  }

  /** Loads the key's layout and acts on what `decide` says of it, until that gives a result. It waits out passing failures. */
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
          const decision = await decide(layout).catch((error: unknown) => lookAgainIfMovedOn(layout, error));
          if (typeof decision === 'object') return decision.result;
          if (decision === 'advance') await this.advance(layout);
          this.failingSince = undefined;
        } catch (error) {
          if (error instanceof MoveChanged) continue;
          if (!isTransient(error)) throw error;
          this.failingSince ??= performance.now();
          await this.outwait(error, this.failingSince);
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
      await this.reporting(manifest, (meter) => finishClosing(layout, manifest, this.barrier, meter));
    } else if (manifest.drains) {
      // The key's fence is all that refuses a step of a drain, and it does so only if the manifest has moved on.
      await this.drain(layout, manifest).catch(unlessRefusal);
    } else {
      await this.advanceCopy(layout, manifest);
    }
    if (isDraining(manifest) || isFreeing(manifest)) await this.freeGates();
  }

  /** Once the key is at rest, frees the gates that its emptied source has left, rather than leave them to the collector. */
  private async freeGates(): Promise<void> {
    const layout = await this.barrier.after(() => tended(this.key));
    if (layout.manifest.phase === 'rest') await confirmLeftovers(layout);
  }

  private async advanceCopy(layout: Layout, manifest: MovingManifest): Promise<void> {
    const move = new Move(layout, manifest, typeOfLayout(layout));
    try {
      if (manifest.phase === 'copying') await this.copy(move, manifest);
      else await this.reporting(manifest, (meter) => this.revert(layout, move, meter));
    } catch (error) {
      if (!isRefusal(error)) throw error;
      await this.recoverFromRefusal(layout, move);
    }
  }

  /** Shards refuse a step if the manifest has moved on, or if a failover has lost a change of it that they have seen. */
  private async recoverFromRefusal(layout: Layout, move: Move): Promise<void> {
    const current = await this.key.load();
    if (current.stored !== layout.stored) return;
    if (await recoverLostSwitch(layout)) return;
    if (await repeatLostSwap(layout, move)) return;
    throw this.key.damaged('its shards refuse its manifest');
  }

  /** Runs the forward steps of a move under its lease, and aborts the move if direct calls on the key keep failing. */
  private async supervising(
    manifest: Common & (Copying | Draining),
    steps: (supervisor: Supervisor) => Promise<void>,
  ): Promise<void> {
    const { key, options } = this;
    const { source, target, type } = manifest;
    // Only the move of a plain key can break direct calls. On a key that was sharded before, they are failing already.
    const watchesFence = source.plain && !options.allowDirectCalls && !options.isWatched;
    const watched = watchesFence ? watchedKey(key, type!, { together: target.together === true }) : undefined;
    const supervisor = new Supervisor(key, manifest, options, watched);
    try {
      await steps(supervisor);
    } catch (error) {
      if (!(error instanceof DirectCallsSeen)) throw error;
      this.directCallers = error.message;
      const now = await tended(key);
      if (now.manifest.phase === 'copying' && now.manifest.target.id === target.id) {
        await beginRevert(now, now.manifest);
      }
    } finally {
      if (supervisor.meter.handled > 0) this.failingSince = undefined;
      await supervisor.release();
    }
  }

  private pacerFor({ ignoreMemory }: { ignoreMemory: boolean }): Pacer {
    const { key, options } = this;
    return (
      options.pacer ??
      new Pacer(key.connection, { ...options, ignoreMemory, onlyReads: options.ignoreHealth })
    );
  }

  /** An abort may go past 90% of maxmemory. It waits only where it would overfill a node, or make Redis evict keys. */
  private pacingOfAbort(): { pacer: Pacer; checkpoint: Checkpoint } {
    const { key, options } = this;
    const pacer = new Pacer(key.connection, {
      maxWaitMs: options.maxWaitMs,
      ignoreMemory: true,
      ignoreLag: options.ignoreReplicas,
      onlyReads: options.ignoreHealth,
    });
    const checkpoint: Checkpoint = (waitingFor) => {
      throwIfInterrupted(key, options.signal);
      if (waitingFor !== null) this.noticeOnce(`Backing off: ${waitingFor}.`);
      return Promise.resolve();
    };
    return { pacer, checkpoint };
  }

  private copy(move: Move, manifest: Manifest & Copying): Promise<void> {
    const sizeAtStart = (frozen: number): number => this.sizeAtStart(manifest, frozen);
    return this.supervising(manifest, async (supervisor) => {
      const pacer = this.pacerFor({ ignoreMemory: move.frees });
      const goForward = move.frees ? freeForward : copyForward;
      this.loss = await goForward(move, this.barrier, pacer, supervisor, sizeAtStart);
    });
  }

  private async revert(layout: Layout, move: Move, meter: Meter): Promise<void> {
    const { pacer, checkpoint } = this.pacingOfAbort();
    const atStart = this.sizesAtStart.get(move.source.id) ?? 0;
    if (move.frees) {
      const pacing = { pacer, checkpoint, need: needOfMove(move.manifest) };
      // The size is good only for the first attempt. An abort frees the record of which fields clients deleted, so a
      // later attempt would take those deletions for a loss.
      this.sizesAtStart.delete(move.source.id);
      this.loss = await freeBack(layout, move, { barrier: this.barrier, pacing, meter }, atStart);
      return;
    }
    const isCareful = await isEvicting(this.key.connection);
    const carry = isCareful ? carryingWithRoom(move, pacer, checkpoint) : undefined;
    const sums = await finishRevert(layout, move, this.barrier, meter, carry);
    this.loss = lossOfAbort(move, atStart, sums);
  }

  /** Takes a move in place, or its abort, to its end. */
  private async drain(layout: Layout, manifest: Common & Draining): Promise<void> {
    const type = typeOfLayout(layout);
    const watch = await watchForLoss(layout);
    const finish = async (pass: DrainPass, atPass: number): Promise<void> => {
      const atStart =
        manifest.phase === 'copying'
          ? this.sizeAtStart(manifest, atPass)
          : this.noteSize(manifest.source.id, atPass);
      const loss = await watch(type, { atStart, atPass }, async () => (await pass.count()).moved);
      if (await endDrain(layout, manifest)) this.loss = loss;
    };
    if (manifest.phase === 'reverting') {
      const { pacer, checkpoint } = this.pacingOfAbort();
      const pass = new DrainPass(layout, manifest, type, pacer);
      return this.reporting(manifest, async (meter) => finish(pass, await pass.run(meter, checkpoint)));
    }
    return this.supervising(manifest, async (supervisor) => {
      const pass = new DrainPass(layout, manifest, type, this.pacerFor({ ignoreMemory: true }));
      await supervisor.takeOver();
      const atPass = await pass.run(supervisor.meter, supervisor.checkpoint);
      await supervisor.untilSafeToCommit();
      await finish(pass, atPass);
    });
  }

  /**
   * Takes a cache's size from an earlier runner's progress record, since Redis may have evicted a part of the key after
   * that count.
   */
  private async recallSize(manifest: Manifest): Promise<void> {
    if (manifest.phase !== 'copying' || !manifest.cache) return;
    const record = await readRecord(this.key, manifest.target.id);
    this.noteSize(manifest.target.id, record?.report.progress?.total ?? 0);
  }

  /** The size of the key when its move began, given what has just been counted. */
  private sizeAtStart({ source, target }: Copying | Draining, counted: number): number {
    const size = this.noteSize(target.id, counted);
    // A plain key is never empty, so if nothing was counted then all of it has been lost.
    return source.plain && size === 0 ? Math.max(1, this.plannedElements) : size;
  }

  /** Keeps the highest count, since a lower one may have been taken after a loss. */
  private noteSize(moveId: string, elements: number): number {
    const size = Math.max(elements, this.sizesAtStart.get(moveId) ?? 0);
    this.sizesAtStart.set(moveId, size);
    return size;
  }

  /** Runs a step that any number of runners may take at once. It takes the lease only so that `status` can show its progress. */
  private async reporting(manifest: Manifest, step: (meter: Meter) => Promise<void>): Promise<void> {
    const meter = new Meter(this.options.onProgress ?? (() => undefined));
    const lease = new Lease(this.key, destination(manifest)!.id, () => ({ progress: meter.progress }));
    await step(meter).finally(() => lease.release());
  }

  /** Sleeps before the next attempt, or gives up if Redis has been failing for too long. */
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
