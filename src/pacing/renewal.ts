/** Keeps a claim in Redis alive in the background, with one request under way at a time. */
export class Renewal {
  private readonly timer: NodeJS.Timeout;
  private sentAt = -Infinity;

  constructor(everyMs: number, renew: () => unknown) {
    const attempt = async (): Promise<void> => {
      // A request that ioredis dropped never settles, so one that is ten periods old is given up on.
      if (performance.now() - this.sentAt < 10 * everyMs) return;
      this.sentAt = performance.now();
      try {
        await renew();
      } catch {
        // Nothing to report: if the failure lasts, the work under the claim meets it too.
      }
      this.sentAt = -Infinity;
    };
    this.timer = setInterval(() => {
      void attempt();
    }, everyMs).unref();
  }

  stop(): void {
    clearInterval(this.timer);
  }
}
