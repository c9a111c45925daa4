import { setTimeout as sleep } from 'node:timers/promises';
import { KeyshardError } from '../../errors';
import { type Copying, destination, type Draining, isFreeing } from '../../layout/manifest';
import type { StoredKey } from '../../layout/stored-key';
import type { Checkpoint } from '../../pacing/pacer';
import type { Bookmark, Progress } from '../../protocol/progress-record';
import { tended } from '../../protocol/upkeep';
import { neutralize } from '../../redis/quoting';
import { describeCallers } from '../rehearsal/advice';
import { Backstop } from '../rehearsal/backstop';
import type { Watched } from '../rehearsal/direct-calls';
import { Lease } from './lease';
import { Meter } from './meter';

export interface Observers {
  /** Stops the work between two batches, leaving it safe to resume. */
  signal?: AbortSignal;
  onProgress?: (progress: Progress) => void;
  /** What could not be checked, and why the runner is waiting. */
  onNotice?: (notice: string) => void;
}

/** Thrown to leave a step whose move has ended or changed phase; the runner then looks again. */
export class MoveChanged extends Error {}

/** Thrown when code without keyshard keeps calling the key that is being moved. Its message says who. */
export class DirectCallsSeen extends Error {}

const NAP_MS = 50;
const TEND_MS = 1000;
const REPEAT_NOTICE_MS = 10_000;

export function throwIfInterrupted(key: StoredKey, signal: AbortSignal | undefined): void {
  if (!signal?.aborted) return;
  throw new KeyshardError(
    'INTERRUPTED',
    `Interrupted. ${key.label} works and no write is lost. Run the same command again to resume, or ${key.command('abort')} to go back.`,
  );
}

/** Watches for all that can delay or end a runner's work on one move: an operator, another runner, and failing direct calls. */
export class Supervisor {
  readonly meter: Meter;
  /** How far the copy has come. It is stored with the lease, so that the next runner can resume there. */
  bookmark: Bookmark | undefined;
  private tendedAt = performance.now();
  private readonly lease: Lease;
  private readonly backstop: Backstop | undefined;
  private readonly noticedAt = new Map<string, number>();

  constructor(
    private readonly key: StoredKey,
    private readonly move: Copying | Draining,
    private readonly observers: Observers,
    watched: Watched | undefined,
  ) {
    this.meter = new Meter(observers.onProgress ?? (() => undefined));
    this.lease = new Lease(key, move.target.id, () => {
      const { progress } = this.meter;
      return progress && { progress, bookmark: this.bookmark };
    });
    if (watched) this.backstop = new Backstop(key.connection, watched, (notice) => this.notify(notice));
  }

  /** Waits for the lease, and picks up where the last runner left off. */
  async takeOver(): Promise<void> {
    await this.lease.renew();
    await this.checkpoint(null);
    this.bookmark = this.lease.record?.report.bookmark;
  }

  readonly checkpoint: Checkpoint = async (waitingFor) => {
    for (;;) {
      throwIfInterrupted(this.key, this.observers.signal);
      if (!this.lease.record) throw new MoveChanged();
      await this.tendKey();
      if (await this.backstop?.poll()) throw new DirectCallsSeen(describeCallers(this.backstop!.callers));
      const ownReason = this.reasonToWait();
      this.reportWaiting(ownReason ?? waitingFor);
      if (!ownReason) return;
      await sleep(NAP_MS);
    }
  };

  /** Waits until no direct call has failed for a while, and checks the lease once more. After the commit, no abort is possible. */
  async untilSafeToCommit(): Promise<void> {
    while (this.backstop && !this.backstop.isQuiet) {
      await this.checkpoint(null);
      await sleep(NAP_MS);
    }
    await this.lease.renew();
    await this.checkpoint(null);
  }

  release(): Promise<void> {
    this.backstop?.stop();
    return this.lease.release();
  }

  /**
   * Loads the layout now and then, since there may be no client to notice a raw command that deletes the key or changes
   * its TTL. Throws MoveChanged if the move has ended, or has been told to free its source.
   */
  private async tendKey(): Promise<void> {
    if (performance.now() - this.tendedAt < TEND_MS) return;
    this.tendedAt = performance.now();
    const { manifest } = await tended(this.key);
    const isSameMove = destination(manifest)?.id === this.move.target.id;
    if (!isSameMove || isFreeing(manifest) !== isFreeing(this.move)) throw new MoveChanged();
  }

  private reasonToWait(): string | undefined {
    const { record, isOurs } = this.lease;
    if (record?.paused) return `the move is paused until ${this.key.command('resume')}`;
    return isOurs ? undefined : `another runner has the move (${neutralize(record?.runner ?? 'unknown')})`;
  }

  private reportWaiting(waitingFor: string | null): void {
    if (waitingFor !== null && waitingFor !== this.meter.waitingFor) {
      this.notify(`Backing off: ${waitingFor}.${this.remedyFor(waitingFor)}`);
    }
    this.meter.wait(waitingFor);
  }

  /** A copy that has run out of room can go on by freeing its source. */
  private remedyFor(waitingFor: string): string {
    const { key, move } = this;
    if (move.drains || move.frees || !waitingFor.startsWith('memory')) return '';
    const flags = `--shards ${move.target.shards} --old-copy free`;
    return ` To free the old copy as the move goes, run ${key.command('split', flags)}.`;
  }

  private notify(notice: string): void {
    if (performance.now() - (this.noticedAt.get(notice) ?? -Infinity) < REPEAT_NOTICE_MS) return;
    this.noticedAt.set(notice, performance.now());
    this.observers.onNotice?.(notice);
  }
}
