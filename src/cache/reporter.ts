import type { Coherence } from './coherence';
import { HeavyKeeper } from './heavy-keeper';
import type { Routes } from './routes';
import type { SharedTier } from './shared-tier';
import { type Telemetry, TRACKED_KEYS } from './telemetry';

const TICK_MS = 250;
/** A process with no reads to report still wants the routes, but less often. */
const QUIET_EXCHANGE_MS = 1000;

/**
 * A cache's periodic work: it reports this process's reads to Redis, brings back the routes, updates the telemetry and
 * checks the subscription. A tick follows use, so an idle cache has no timer.
 */
export class Reporter {
  private sketch: HeavyKeeper | undefined;
  private timer: NodeJS.Timeout | undefined;
  private exchangedAt = -Infinity;
  private isExchanging = false;

  constructor(
    private readonly routes: Routes,
    private readonly shared: SharedTier,
    private readonly telemetry: Telemetry,
    private readonly coherence: Pick<Coherence<unknown>, 'check'>,
  ) {}

  countRedisRead(id: string): void {
    this.sketch ??= new HeavyKeeper(TRACKED_KEYS);
    this.sketch.add(id);
    this.wake();
  }

  wake(): void {
    this.timer ??= setTimeout(() => this.tick(), TICK_MS).unref();
  }

  stop(): void {
    clearTimeout(this.timer);
  }

  private tick(): void {
    this.timer = undefined;
    this.telemetry.update();
    this.coherence.check();
    const reads = this.sketch?.take() ?? [];
    const isDue = reads.length > 0 || performance.now() - this.exchangedAt >= QUIET_EXCHANGE_MS;
    if (this.isExchanging || !isDue) return;
    this.isExchanging = true;
    this.exchangedAt = performance.now();
    // A failure is ignored. Reads work without new routes, and they report any trouble with Redis themselves.
    void this.routes
      .exchange({ reads, usage: this.shared.takeUsage() })
      .catch(() => undefined)
      .finally(() => {
        this.isExchanging = false;
      });
  }
}
