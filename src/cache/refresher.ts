import type { Tier } from './events';
import type { FetchOptions } from './source';
import type { Stored } from './stored';

const POLL_WITHOUT_LOCAL_TIER_MS = 1000;

/** Keeps one id loaded in the background, so that no read of it waits. */
export class Refresher {
  private readonly timer: NodeJS.Timeout;
  private readonly stopping = new AbortController();
  private last: { stored: Stored; at: number } | undefined;
  private isRenewing = false;
  private isCopying = false;
  private hasLoaded = false;

  constructor(
    private readonly obtain: (fetchOptions: FetchOptions) => Promise<{ stored: Stored; tier: Tier }>,
    private readonly everyMs: number,
    private readonly ttlMs: number,
    localTtlMs: number,
  ) {
    // Often enough that the local copy is replaced well before it runs out.
    const copyEveryMs = localTtlMs > 0 ? localTtlMs / 3 : POLL_WITHOUT_LOCAL_TIER_MS;
    this.timer = setInterval(() => this.tick(), Math.min(everyMs / 2, copyEveryMs)).unref();
  }

  /** Reloads the entry if it is due. Only one of all the processes does so, and readers get the old value meanwhile. */
  renew(): Promise<unknown> {
    this.isRenewing = true;
    return this.fetch({ maxAgeMs: this.everyMs, skipsReplicas: true }).finally(() => {
      this.isRenewing = false;
    });
  }

  onWrite(): void {
    this.last = undefined;
    this.tick();
  }

  stop(): void {
    clearInterval(this.timer);
    this.stopping.abort();
  }

  /** Failures are counted in the stats, and the next tick tries again. */
  private tick(): void {
    if (!this.isRenewing) this.renew().catch(() => undefined);
    else if (this.hasLoaded && !this.isCopying) this.copy().catch(() => undefined);
  }

  /** Reads the old value again, so that the local copy does not lapse during a slow reload. */
  private copy(): Promise<void> {
    this.isCopying = true;
    return this.fetch({}).finally(() => {
      this.isCopying = false;
    });
  }

  /**
   * Reads the id, which renews the local copy. If Redis is away, the last value that was read stands in for a load,
   * until a reload is due.
   */
  private async fetch(fetchOptions: FetchOptions): Promise<void> {
    const { last } = this;
    const standIn = last && performance.now() - last.at < this.everyMs ? last.stored : undefined;
    const { stored, tier } = await this.obtain({
      ...fetchOptions,
      ttlMs: this.ttlMs,
      signal: this.stopping.signal,
      standIn,
    });
    this.hasLoaded = true;
    if (tier !== 'stale') this.last = { stored, at: performance.now() };
  }
}
