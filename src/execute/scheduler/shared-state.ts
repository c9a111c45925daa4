import type { Turn, Watcher } from './turn';

/**
 * Something about a connection that many calls rely on and a few change, such as its database. A call that changes
 * it waits for those before it, and those after it wait for that call. Calls that only use it do not wait for each other.
 */
export class SharedState implements Watcher {
  private changer: Turn | undefined;
  /** Since `changer`. */
  private readonly users = new Set<Turn>();

  get isChanging(): boolean {
    return this.changer !== undefined;
  }

  get isIdle(): boolean {
    return this.changer === undefined && this.users.size === 0;
  }

  usedBy(turn: Turn): void {
    if (this.changer) turn.waitUntilEnd(this.changer);
    this.users.add(turn);
    turn.watchedBy(this);
  }

  changedBy(turn: Turn): void {
    if (this.changer) turn.waitUntilEnd(this.changer);
    this.handUsersTo(turn);
    this.changer = turn;
    turn.watchedBy(this);
  }

  /** Makes `turn` wait for every present user, and stand for them all from now on. Later users do not wait for it. */
  awaitedBy(turn: Turn): void {
    this.handUsersTo(turn);
    this.usedBy(turn);
  }

  onEnd(turn: Turn): void {
    if (turn === this.changer) this.changer = undefined;
    else this.users.delete(turn);
  }

  private handUsersTo(turn: Turn): void {
    for (const user of this.users) turn.waitUntilEnd(user);
    this.users.clear();
  }
}
