import { createHistogram, type RecordableHistogram } from 'node:perf_hooks';
import { type ReadEvent, tell, type Tier } from './events';
import { HeavyKeeper } from './heavy-keeper';
import type { LocalTier } from './local-tier';
import { startMetering, stopMetering } from './metrics';
import { type CacheStats, SHOWN_KEYS } from './stats';

type Counter = Tier | 'loads' | 'loadErrors' | 'redisErrors' | 'failures';

/** How many of the most read ids a sketch follows. */
export const TRACKED_KEYS = 32;
const HALF_LIFE_MS = 10_000;
const LATENCY_WINDOW_MS = 60_000;

/** One cache's counts, latencies and most read ids. */
export class Telemetry {
  private readonly counts: Record<Counter, number> = {
    local: 0,
    replica: 0,
    primary: 0,
    loader: 0,
    stale: 0,
    fallback: 0,
    loads: 0,
    loadErrors: 0,
    redisErrors: 0,
    failures: 0,
  };
  private readonly reference = new WeakRef<Telemetry>(this);
  private sketch: HeavyKeeper | undefined;
  /** The most read ids with their decaying counts, highest first. */
  private top = new Map<string, number>();
  private topUpdatedAt = performance.now();
  /** Two overlapping windows at most, the newer one first. */
  private latencies: { since: number; micros: RecordableHistogram }[] = [];

  constructor(
    readonly name: string,
    private readonly local: Pick<LocalTier<unknown>, 'entriesHit'>,
    private readonly onEvent: ((event: ReadEvent) => unknown) | undefined,
    private readonly sampleRate: number,
  ) {}

  count(counter: Counter, amount = 1): void {
    this.counts[counter] += amount;
  }

  collectLocalHits(): void {
    for (const entry of this.local.entriesHit.splice(0)) {
      this.countReads(entry.id, 'local', entry.hits);
      entry.hits = 0;
    }
  }

  countReads(id: string, tier: Tier | 'failures', amount: number): void {
    this.counts[tier] += amount;
    this.sketch ??= new HeavyKeeper(TRACKED_KEYS);
    this.sketch.add(id, amount);
  }

  time(ms: number): void {
    const now = performance.now();
    if (now - (this.latencies[0]?.since ?? -Infinity) > LATENCY_WINDOW_MS) {
      this.latencies = [
        { since: now, micros: createHistogram({ highest: 2 ** 36, figures: 2 }) },
        ...this.latencies.slice(0, 1),
      ];
    }
    // The older histogram goes on recording, so that percentiles never rest on a few fresh samples.
    for (const { micros } of this.latencies) micros.record(Math.max(1, Math.round(ms * 1000)));
  }

  sample(id: string, tier: Tier, durationMs: number): void {
    if (!this.onEvent || Math.random() >= this.sampleRate) return;
    tell(this.onEvent, { template: `${this.name}:*`, id, tier, durationMs });
  }

  /** Brings the list of top ids up to date, and makes sure that the cache shows in the metrics. */
  update(): void {
    startMetering(this.reference);
    this.updateTop();
  }

  stats(): CacheStats {
    this.updateTop();
    const { local, replica, primary, loader, stale, fallback, loads, loadErrors, redisErrors, failures } =
      this.counts;
    const percentile = (rank: number): number => (this.latencies.at(-1)?.micros.percentile(rank) ?? 0) / 1000;
    const topKeys = [...this.top]
      .slice(0, SHOWN_KEYS)
      .map(([id, count]) => ({ id, count: Math.round(count) }));
    return {
      hits: { local, replica, primary },
      misses: loader,
      loads,
      loadErrors,
      degraded: stale + fallback,
      failures,
      redisErrors,
      p95Ms: percentile(95),
      p99Ms: percentile(99),
      topKeys,
    };
  }

  close(): void {
    stopMetering(this.reference);
  }

  private updateTop(): void {
    this.collectLocalHits();
    const now = performance.now();
    const decay = 0.5 ** ((now - this.topUpdatedAt) / HALF_LIFE_MS);
    this.topUpdatedAt = now;
    const counts = new Map(Array.from(this.top, ([id, count]) => [id, count * decay]));
    for (const [id, count] of this.sketch?.take() ?? []) counts.set(id, (counts.get(id) ?? 0) + count);
    this.top = new Map([...counts].sort((a, b) => b[1] - a[1]).slice(0, 2 * TRACKED_KEYS));
  }
}
