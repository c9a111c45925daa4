import type { Wish } from './source';

const FALLBACK_POLL_MS = 1000;

/** Keeps one id loaded in the background, so that no read of it waits. */
export class Refresher {
  private readonly timer: NodeJS.Timeout;
  private isRenewing = false;
  private isCopying = false;

  constructor(
    private readonly fetch: (wish: Wish) => Promise<unknown>,
    private readonly everyMs: number,
    private readonly ttlMs: number,
    localTtlMs: number,
  ) {
    // Often enough that the local copy is replaced well before it runs out.
    this.timer = setInterval(
      () => this.tick(),
      Math.min(everyMs / 2, localTtlMs / 3 || FALLBACK_POLL_MS),
    ).unref();
  }

  /** Reloads the entry if it is due, in one process of the fleet. Readers keep the old value meanwhile. */
  renew(): Promise<unknown> {
    this.isRenewing = true;
    return this.fetch({ maxAgeMs: this.everyMs, ttlMs: this.ttlMs, skipsReplicas: true }).finally(
      () => (this.isRenewing = false),
    );
  }

  /** Failures are counted in the stats, and the next tick tries again. */
  tick(): void {
    if (!this.isRenewing) return void this.renew().catch(() => undefined);
    if (this.isCopying) return;
    // A slow reload must not let the local copy lapse.
    this.isCopying = true;
    void this.fetch({ ttlMs: this.ttlMs })
      .catch(() => undefined)
      .finally(() => (this.isCopying = false));
  }

  stop(): void {
    clearInterval(this.timer);
  }
}
