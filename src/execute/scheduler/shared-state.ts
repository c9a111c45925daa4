import type { Turn, TurnObserver } from './turn';

/** A batch of turns that use a shared state, which other turns can wait for as a whole. */
class Cohort implements TurnObserver {
  /** How many of its turns have not ended, plus one until the cohort before it has ended. */
  left = 0;
  /** The turns that wait for this cohort to end. Once there are any, later users go into a new cohort. */
  readonly waiting: Turn[] = [];
  next: Cohort | undefined = undefined;

  onEnd(): void {
    // A loop, since thousands of cohorts may have only been waiting for this one.
    let cohort = this.countDown();
    while (cohort) cohort = cohort.countDown();
  }

  /** Gives the next cohort if this one has just ended. */
  private countDown(): Cohort | undefined {
    this.left--;
    if (this.left > 0) return undefined;
    const { next } = this;
    if (this.waiting.length > 0) for (const turn of this.waiting.splice(0)) turn.resume();
    return next;
  }
}

/**
 * Something about a connection that many calls rely on and a few change, such as its database. A call that changes
 * it waits for those before it, and those after it wait for that call. Calls that only use it do not wait for each other.
 */
export class SharedState implements TurnObserver {
  private changer: Turn | undefined;
  private users = new Cohort();

  get isChanging(): boolean {
    return this.changer !== undefined;
  }

  get isIdle(): boolean {
    return this.changer === undefined && this.users.left === 0;
  }

  usedBy(turn: Turn): void {
    if (this.changer) turn.waitUntilEnd(this.changer);
    if (this.users.waiting.length > 0) this.beginCohort();
    this.users.left++;
    turn.observedBy(this.users);
  }

  changedBy(turn: Turn): void {
    if (this.changer) turn.waitUntilEnd(this.changer);
    this.awaitedBy(turn);
    this.changer = turn;
    turn.observedBy(this);
  }

  /** Makes `turn` wait for every present user. Later users do not wait for it. */
  awaitedBy(turn: Turn): void {
    if (this.users.left === 0) return;
    this.users.waiting.push(turn);
    turn.delay();
  }

  onEnd(turn: Turn): void {
    if (turn === this.changer) this.changer = undefined;
  }

  private beginCohort(): void {
    const next = new Cohort();
    next.left = 1;
    this.users.next = next;
    this.users = next;
  }
}
