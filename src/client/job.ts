import { NOT_LOADED, peekLayout, type Whereabouts, whereaboutsIn } from '../collections/layout-cache';
import { LiveKey } from '../collections/live-key';
import { asRedisWould, ON_PLAIN } from '../execute/execute';
import type { Layout } from '../layout/stored-key';
import { RELOAD } from '../protocol/lua';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { isReplyError } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { Lane, type Turn } from '../execute/turns';
import { Unsupported } from './request';

export type Places = Map<Bytes, Whereabouts>;

/** Lets a job say whether later jobs on its key may be sent before it has its reply. */
export interface Overlap {
  /** This job has been sent, so later jobs may follow it. */
  begin(): void;
  /** Holds later jobs back again. Returns true if none has come yet, so that repeating this job keeps the order. */
  end(): boolean;
}

/** A command or a transaction, on keys that may be sharded. */
export interface Job {
  readonly keys: readonly Bytes[];
  /** It sends before it returns, and answers the application unless it rejects. */
  onPlain(): Promise<unknown>;
  onSharded(places: Places, overlap?: Overlap): Promise<unknown>;
  /** On one key at rest, it sends all that it applies at one instant. The next such job need not wait for the reply. */
  readonly mayOverlap?: boolean;
  /** Whether an error of `onPlain` may be a fence's doing. */
  mayBeFence(error: unknown): boolean;
  fail(error: unknown): void;
}

/** A job's place in one key's lane. */
class Share implements Turn {
  number = 0;
  next: Turn | undefined = undefined;
  group: unknown = undefined;
  readonly writes = true;

  constructor(
    readonly lane: Lane,
    private readonly run: JobRun,
  ) {}

  isReady(): boolean {
    this.group = this.run.chooseGroup();
    return true;
  }

  start(): void {
    this.run.startShare();
  }
}

/** On keys that are taken to be plain, a job goes at once, among other native calls. Otherwise it has its keys to itself. */
export class JobRun {
  private readonly shares: Share[] = [];
  private waiting: number;
  private isNative: boolean;
  private overlapsOn: Layout | undefined = undefined;
  private refusal: unknown = undefined;

  constructor(
    private readonly connection: Connection,
    private readonly job: Job,
    private readonly onEnd: () => void,
    mayBeNative = true,
  ) {
    this.isNative =
      mayBeNative &&
      job.keys.every((key) => Lane.isOpen(connection, key, ON_PLAIN) && peekLayout(connection, key) === null);
    this.waiting = job.keys.length;
  }

  enter(): void {
    for (const key of this.job.keys) {
      const share = new Share(Lane.of(this.connection, key), this);
      this.shares.push(share);
      share.lane.enter(share);
    }
  }

  chooseGroup(): unknown {
    if (this.isNative) return ON_PLAIN;
    const { connection, job } = this;
    const layout = job.mayOverlap && this.refusal === undefined ? peekLayout(connection, job.keys[0]!) : null;
    this.overlapsOn = layout !== NOT_LOADED && layout?.manifest.phase === 'rest' ? layout : undefined;
    return this.overlapsOn?.manifest;
  }

  startShare(): void {
    if (--this.waiting > 0) return;
    if (this.overlapsOn) return this.runOverlapping(this.overlapsOn);
    if (!this.isNative) {
      return void this.runAlone().then(
        () => this.end(false),
        (error: unknown) => this.fail(error),
      );
    }
    this.job.onPlain().then(
      () => this.end(true),
      (error: unknown) => (this.job.mayBeFence(error) ? this.sendBack(error) : this.fail(error)),
    );
  }

  /** A fence that refuses one such job refuses the later ones too, and the lane repeats them in order. */
  private runOverlapping(layout: Layout): void {
    const [share] = this.shares as [Share];
    const { lane } = share;
    const overlap: Overlap = {
      begin: () => lane.openGroup(share),
      end: () => {
        lane.closeGroup();
        return lane.isLast(share);
      },
    };
    lane.closeGroup();
    this.job.onSharded(new Map([[layout.key.name, layout]]), overlap).then(
      () => this.end(false),
      (error: unknown) => (isReplyError(error, RELOAD) ? this.sendBack(error) : this.fail(error)),
    );
  }

  private sendBack(refusal: unknown): void {
    [this.refusal, this.isNative, this.waiting] = [refusal, false, this.shares.length];
    for (const share of this.shares) share.lane.sendBack(share);
  }

  private async runAlone(): Promise<void> {
    const { connection, job } = this;
    for (let plainRefusals = Number(this.refusal !== undefined); ;) {
      const keys = job.keys.map((name) => new LiveKey(connection, name));
      const isFresh = this.refusal !== undefined || keys.some((key) => key.peek() === NOT_LOADED);
      const layouts = isFresh ? await fanOutOver(keys, (key) => key.reload(), 256) : undefined;
      const places: Places = new Map(
        keys.map((key, at) => [
          key.name,
          layouts ? whereaboutsIn(layouts[at]!) : (key.peek() as Whereabouts),
        ]),
      );
      const isPlain = [...places.values()].every((place) => place === null);
      if (isPlain && plainRefusals > 0 && this.refusalStands(layouts!, plainRefusals)) throw this.refusal;
      try {
        return void (await (isPlain ? job.onPlain() : job.onSharded(places)));
      } catch (error) {
        if (!(isPlain ? job.mayBeFence(error) : isReplyError(error, RELOAD))) throw error;
        [this.refusal, plainRefusals] = [error, isPlain ? plainRefusals + 1 : 0];
      }
    }
  }

  /** For keys that turn out to be plain. One that has been sharded may have been a fence a moment ago. */
  private refusalStands(layouts: Layout[], times: number): boolean {
    if (this.shares.some((share) => share.lane.hasOvertaken(share))) return true;
    return !isReplyError(this.refusal, RELOAD) && (times > 1 || layouts.every(({ stored }) => stored === ''));
  }

  private fail(error: unknown): void {
    if (error instanceof Unsupported) error.tellServer(this.connection);
    this.job.fail(asRedisWould(error));
    this.end(false);
  }

  private end(wasNative: boolean): void {
    for (const share of this.shares) share.lane.leave(share, wasNative);
    this.onEnd();
  }
}
