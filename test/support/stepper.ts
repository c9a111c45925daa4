import type { Redis } from 'ioredis';

/**
 * Lets a test take some work one Redis command at a time. The work gets a client whose commands reach the
 * real server only when `step` lets them.
 */
export class Stepper<Result> {
  readonly outcome: Promise<Result>;
  isDone = false;
  private readonly held: (() => Promise<unknown>)[] = [];
  private isFree = false;
  private wake = () => {};

  constructor(redis: Redis, work: (client: Redis) => Promise<Result>) {
    const sendCommand = (command: any) => {
      if (this.isFree) return redis.sendCommand(command);
      this.held.push(() => (redis.sendCommand(command) as Promise<unknown>).catch(() => undefined));
      this.wake();
      return command.promise;
    };
    this.outcome = work(Object.create(redis, { sendCommand: { value: sendCommand, writable: true } }));
    this.outcome
      .catch(() => undefined)
      .finally(() => {
        this.isDone = true;
        this.wake();
      })
      .catch(() => undefined);
  }

  /** As `step`, but leaves off when the work is waiting for something other than Redis. */
  async stepWhileBusy(count: number, pick: number) {
    for (let taken = 0; taken < count; taken++) {
      await new Promise(setImmediate);
      if (this.held.length > 0) await this.step(1, pick);
    }
  }

  /** `pick` chooses among commands that are waiting at the same time. */
  async step(count = 1, pick = 0) {
    for (let taken = 0; taken < count; taken++) {
      while (this.held.length === 0 && !this.isDone)
        await new Promise<void>((resolve) => (this.wake = resolve));
      if (this.held.length === 0) return;
      await this.held.splice(pick % this.held.length, 1)[0]!();
    }
  }

  async stepUntil(condition: () => Promise<unknown>) {
    while (!(await condition())) {
      if (this.isDone)
        throw new Error('The work ended first', {
          cause: await this.outcome.catch((error: unknown) => error),
        });
      await this.step();
    }
  }

  finish() {
    this.isFree = true;
    for (const send of this.held.splice(0)) void send();
    return this.outcome;
  }
}
