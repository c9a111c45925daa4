/** Work that waits for a connection. It all starts in one step, in its order, so that nothing later gets ahead of it. */
export class WaitingLine {
  private readonly waiting: { start(): void; fail(error: unknown): void }[] = [];

  join<Result>(work: () => Promise<Result>): Promise<Result> {
    return new Promise((resolve, reject) => {
      this.waiting.push({ start: () => resolve(work()), fail: reject });
    });
  }

  start(): void {
    for (const waiter of this.waiting.splice(0)) waiter.start();
  }

  fail(error: unknown): void {
    for (const waiter of this.waiting.splice(0)) waiter.fail(error);
  }
}
