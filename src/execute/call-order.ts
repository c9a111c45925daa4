import type { Reach } from '../commands/traits';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { confirmLayouts } from './fence-checks';
import { type Scheduler, schedulerOf } from './scheduler/scheduler';
import { Sequence } from './scheduler/sequence';
import { SharedState } from './scheduler/shared-state';
import type { Task } from './scheduler/task';
import type { Turn } from './scheduler/turn';

/** What a call of the application's has to keep its order with. */
export interface Ordering {
  /** All its keys, in scope or not, each once. */
  readonly keys: readonly Bytes[];
  readonly reach: Reach;
  /**
   * What the call does to the application's WATCHes. One that may send an EXEC 'uses' them, since that would end
   * them.
   */
  readonly watches?: 'uses' | 'begins' | 'ends' | undefined;
  /** The pipeline or proxy client that it comes from. */
  readonly sequence?: Sequence | undefined;
}

function mayBlock(reach: Reach): boolean {
  return reach === 'blocks' || reach === 'earlier writes';
}

/** Tells the scheduler what each call of one drop-in client, or of one client of the proxy, has to wait for. */
export class CallOrder {
  private readonly scheduler: Scheduler;
  /** The connection's database, user and mode. Every call uses them. */
  private readonly settings = new SharedState();
  private readonly watches = new SharedState();
  /** Tracks the writes that could not be sent at once. A listing of keys, such as SCAN, waits for them. */
  private readonly unsentWrites = new SharedState();
  /**
   * Tracks every call that cannot block. A call that may block waits for them, since they could still need its
   * connection. It is not tracked itself, since it may never end.
   */
  private readonly finiteCalls = new SharedState();
  private watchesToBegin = 0;

  constructor(private readonly connection: Connection) {
    this.scheduler = schedulerOf(connection);
  }

  get isChangingSettings(): boolean {
    return this.settings.isChanging;
  }

  get isChangingWatches(): boolean {
    return this.watches.isChanging;
  }

  /** The application has called WATCH, and that call has not ended yet. */
  get isWatchComing(): boolean {
    return this.watchesToBegin > 0;
  }

  /** Undefined on a cluster, since only a single server can keep an order across keys. */
  newSequence(): Sequence | undefined {
    const { connection } = this;
    return connection.isCluster ? undefined : new Sequence((keys) => confirmLayouts(connection, keys));
  }

  /** Whether a call with this reach would have to wait for nothing, as long as none of its keys is busy. */
  isClearFor(reach: Reach): boolean {
    if (this.isAlone(reach)) return this.settings.isIdle;
    return !this.settings.isChanging && (!mayBlock(reach) || this.finiteCalls.isIdle);
  }

  isBusy(key: Bytes): boolean {
    return this.scheduler.isBusy(key);
  }

  run(task: Task, ordering: Ordering): void {
    const turn = this.scheduler.run(task, ordering.keys, (made) => this.order(made, ordering));
    if (task.writes && ordering.reach === 'keys' && !turn.isOnItsWay) this.unsentWrites.usedBy(turn);
  }

  /**
   * Runs `step`, and starts none of its calls before it has made them all. A sequence then sees them all in advance.
   */
  asOneBatch(step: () => void): void {
    this.scheduler.asOneBatch(step);
  }

  /**
   * Whether a call waits for all earlier calls, and all later ones wait for it. On one server that goes for a
   * blocking pop or read too, since Redis would keep the later ones waiting in any case.
   */
  private isAlone(reach: Reach): boolean {
    return reach === 'connection' || (reach === 'blocks' && !this.connection.isCluster);
  }

  private order(turn: Turn, { reach, watches, sequence }: Ordering): void {
    const isAlone = this.isAlone(reach);
    if (isAlone) this.settings.changedBy(turn);
    else this.settings.usedBy(turn);
    if (reach === 'all keys') this.unsentWrites.awaitedBy(turn);
    if (mayBlock(reach)) this.finiteCalls.awaitedBy(turn);
    else this.finiteCalls.usedBy(turn);
    if (watches === 'uses') this.watches.usedBy(turn);
    else if (watches) this.watches.changedBy(turn);
    if (watches === 'begins') this.countWatch(turn);
    sequence?.add(turn, isAlone || mayBlock(reach));
  }

  private countWatch(turn: Turn): void {
    const onEnd = (): void => {
      this.watchesToBegin--;
    };
    this.watchesToBegin++;
    turn.observedBy({ onEnd });
  }
}
