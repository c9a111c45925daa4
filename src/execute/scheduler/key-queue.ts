import Denque from 'denque';
import type { Bytes } from '../../redis/bytes';
import type { Plan } from './task';

/** What a queue needs to know of a call. Numbers rise in the order in which calls were made. */
export interface Queued {
  readonly number: number;
  readonly writes: boolean;
}

/** The calls of one connection on one key: those under way, and those that wait behind them. */
export class KeyQueue<Call extends Queued> {
  /** The highest number among the calls that were made, started, applied, and applied as writes, in that order. */
  latest = 0;
  latestStarted = 0;
  latestApplied = 0;
  latestAppliedWrite = 0;
  private running = 0;
  private runningWrites = 0;
  /** The group of the calls under way, while more may join them. */
  private group: unknown = undefined;
  /** Made only when a call has to wait, which most never do. */
  private waiting: Denque<Call> | undefined = undefined;
  /** Calls that will start again, ahead of `waiting`, once none is under way. */
  private repeating: Call[] | undefined = undefined;

  constructor(readonly key: Bytes) {}

  get isRunningAny(): boolean {
    return this.running > 0;
  }

  get isIdle(): boolean {
    return this.running === 0 && !this.hasWaiting;
  }

  get hasWaiting(): boolean {
    return this.repeating !== undefined || (this.waiting !== undefined && !this.waiting.isEmpty());
  }

  /** The call that is next to start. */
  get next(): Call | undefined {
    return this.repeating ? undefined : this.waiting?.peekFront();
  }

  addWaiting(call: Call): void {
    this.waiting ??= new Denque();
    this.waiting.push(call);
  }

  removeNext(): void {
    this.waiting!.shift();
  }

  /** Whether a call could run beside those under way. */
  admits(call: Call, plan: Plan): boolean {
    const onlyReads = !call.writes && this.runningWrites === 0;
    return this.running === 0 || onlyReads || this.mayJoin(plan);
  }

  begin(call: Call, plan: Plan): void {
    this.group = this.running === 0 || this.mayJoin(plan) ? plan.leads : undefined;
    this.latestStarted = call.number;
    this.running++;
    if (call.writes) this.runningWrites++;
  }

  lead(group: unknown): void {
    this.group = group;
  }

  end(call: Call, wasApplied: boolean): void {
    this.running--;
    if (call.writes) this.runningWrites--;
    if (wasApplied) this.latestApplied = Math.max(this.latestApplied, call.number);
    if (wasApplied && call.writes) this.latestAppliedWrite = Math.max(this.latestAppliedWrite, call.number);
    if (this.running === 0 && this.repeating) this.putRepeatingFirst(this.repeating);
  }

  repeat(call: Call): void {
    this.repeating ??= [];
    this.repeating.push(call);
    this.end(call, false);
  }

  private mayJoin({ follows, leads }: Plan): boolean {
    const { group } = this;
    return group !== undefined && (group === follows || group === leads);
  }

  private putRepeatingFirst(repeating: Call[]): void {
    this.repeating = undefined;
    this.waiting ??= new Denque();
    const latestFirst = repeating.sort((one, other) => other.number - one.number);
    for (const call of latestFirst) this.waiting.unshift(call);
  }
}
