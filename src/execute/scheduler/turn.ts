import type { KeyQueue } from './key-queue';
import type { Plan, Task, TurnControl } from './task';

/** The scheduler, as a turn sees it. */
export interface Starter {
  /** Starts the turn soon, if nothing is in its way. */
  consider(turn: Turn): void;
  /** Something has changed in the queue, so its next call may be able to start. */
  advance(queue: KeyQueue<Turn>): void;
}

/** Orders turns by something other than their keys, and so has to hear what becomes of them. */
export interface TurnObserver {
  /** Just before a turn is planned. It may put the turn off, by `delay`. */
  beforeStart?(turn: Turn): void;
  onSent?(turn: Turn): void;
  onEnd(turn: Turn): void;
}

/** A call's place in the order. It waits for earlier calls on its keys, and for any other earlier call that it is told to. */
export class Turn implements TurnControl {
  readonly writes: boolean;
  /** Just before this turn, its sequence confirmed that the cached layouts of its keys are right. */
  isConfirmed = false;
  /** It has ended, or has sent all that it applies. */
  isOnItsWay = false;
  /** The queue that last kept the turn from starting. Until that queue gives way, no change in another can help. */
  private obstacle: KeyQueue<Turn> | undefined = undefined;
  /** Its latest plan. Undefined while an earlier call waits ahead of it, since it is not planned until then. */
  private plan: Plan | undefined = undefined;
  private isWaiting = false;
  private delays = 0;
  /** Later calls have been allowed to go on without waiting for its reply. */
  private hasLetOthersGo = false;
  private observers: TurnObserver[] | undefined = undefined;
  private untilSent: Turn[] | undefined = undefined;
  private untilEnd: Turn[] | undefined = undefined;

  constructor(
    private readonly starter: Starter,
    readonly number: number,
    readonly task: Task,
    readonly queues: readonly KeyQueue<Turn>[],
  ) {
    this.writes = task.writes;
    for (const queue of queues) queue.latest = number;
  }

  get isFirst(): boolean {
    return this.queues.every((queue) => !queue.isRunningAny);
  }

  get isLast(): boolean {
    return this.queues.every((queue) => queue.latest === this.number);
  }

  get isFollowed(): boolean {
    return this.hasLetOthersGo || this.queues.some((queue) => queue.latestStarted > this.number);
  }

  get wasOvertaken(): boolean {
    const { number, writes } = this;
    return this.queues.some((queue) => (writes ? queue.latestApplied : queue.latestAppliedWrite) > number);
  }

  observedBy(observer: TurnObserver): void {
    this.observers ??= [];
    this.observers.push(observer);
  }

  /** Puts this turn off until `earlier` ends, which it must not have done yet. */
  waitUntilEnd(earlier: Turn): void {
    earlier.untilEnd ??= [];
    earlier.untilEnd.push(this);
    this.delay();
  }

  /** Puts this turn off until `earlier` has ended or been sent for good. Neither may have happened yet. */
  waitUntilSent(earlier: Turn): void {
    earlier.untilSent ??= [];
    earlier.untilSent.push(this);
    this.delay();
  }

  /** It does not start until there has been a `resume` for each `delay`. */
  delay(): void {
    this.delays++;
  }

  resume(): void {
    this.delays--;
    if (this.delays === 0) this.starter.consider(this);
  }

  /** For a new turn: starts it at once if nothing is in its way, and says whether it did. */
  startAtOnce(): boolean {
    if (this.delays > 0 || this.queues.some(hasWaiting) || !this.choosePlan()) return false;
    this.begin();
    return true;
  }

  /** Queues a new turn that could not start at once. */
  joinQueues(): void {
    this.isWaiting = true;
    for (const queue of this.queues) queue.addWaiting(this);
  }

  /** Starts a turn that is waiting in its queues, if nothing is in its way any more. */
  startIfFree(): void {
    if (!this.isWaiting || this.delays > 0 || this.isStillObstructed) return;
    this.plan = undefined;
    if (this.findsObstacle((queue) => queue.next !== this) || !this.choosePlan()) return;
    this.isWaiting = false;
    for (const queue of this.queues) queue.removeNext();
    this.begin();
    this.advanceQueues();
  }

  sent(): void {
    this.isOnItsWay = true;
    const mayStillBeRefused = !this.isConfirmed && (this.task.keysInDoubt?.length ?? 0) > 0;
    if (mayStillBeRefused || !this.observers) return;
    for (const observer of this.observers) observer.onSent?.(this);
    this.releaseUntilSent();
  }

  lead(group: unknown): void {
    for (const queue of this.queues) queue.lead(group);
    if (group !== undefined) this.advanceQueues();
  }

  repeat(): void {
    this.isWaiting = true;
    this.obstacle = undefined;
    for (const queue of this.queues) queue.repeat(this);
    this.advanceQueues();
    this.starter.consider(this);
  }

  end(wasApplied = false): void {
    this.isOnItsWay = true;
    for (const queue of this.queues) queue.end(this, wasApplied);
    if (this.observers) for (const observer of this.observers) observer.onEnd(this);
    this.advanceQueues();
    this.releaseUntilSent();
    if (this.untilEnd) for (const later of this.untilEnd) later.resume();
  }

  reconsider(): void {
    this.starter.consider(this);
  }

  /** For a sequence, which has let a later call go ahead of this one's reply. */
  noteFollowed(): void {
    this.hasLetOthersGo = true;
  }

  /**
   * Whether the last obstacle is still in the way, which spares a call on several keys a look at all its queues. It
   * is always false for a call on one key, which is planned afresh each time.
   */
  private get isStillObstructed(): boolean {
    const { obstacle, plan } = this;
    if (!obstacle || this.queues.length === 1) return false;
    return obstacle.next !== this || (plan !== undefined && !obstacle.admits(this, plan));
  }

  /** True if the task is ready, and its plan lets it run beside the calls that are under way. */
  private choosePlan(): boolean {
    if (this.observers) for (const observer of this.observers) observer.beforeStart?.(this);
    const plan = this.delays === 0 ? this.task.plan(this) : undefined;
    if (!plan) return false;
    this.plan = plan;
    return !this.findsObstacle((queue) => !queue.admits(this, plan));
  }

  /**
   * Whether any queue is in the way. Of several, a random one is kept as the obstacle. A call on thousands of keys is
   * then looked at only a few times, in whatever order its keys come free.
   */
  private findsObstacle(isInTheWay: (queue: KeyQueue<Turn>) => boolean): boolean {
    this.obstacle = undefined;
    if (!this.queues.some(isInTheWay)) return false;
    const obstacles = this.queues.filter(isInTheWay);
    this.obstacle = obstacles[Math.floor(Math.random() * obstacles.length)];
    return true;
  }

  private begin(): void {
    for (const queue of this.queues) queue.begin(this, this.plan!);
    this.task.start(this);
  }

  private advanceQueues(): void {
    for (const queue of this.queues) this.starter.advance(queue);
  }

  private releaseUntilSent(): void {
    const { untilSent } = this;
    if (!untilSent) return;
    this.untilSent = undefined;
    this.noteFollowed();
    for (const later of untilSent) later.resume();
  }
}

function hasWaiting(queue: KeyQueue<Turn>): boolean {
  return queue.hasWaiting;
}
