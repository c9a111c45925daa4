import { createHistogram, type RecordableHistogram } from 'node:perf_hooks';
import { type BatchObservableResult, metrics } from '@opentelemetry/api';
import { HeavyKeeper } from './heavy-keeper';
import type { LocalTier } from './local-tier';
import type { ReadEvent, Tier } from './options';
import { tell } from './problems';

type Counter = Tier | 'loads' | 'loadErrors' | 'redisErrors' | 'failures';

export interface CacheStats {
  hits: { local: number; replica: number; primary: number };
  /** Reads that the loader answered. */
  misses: number;
  /** Calls of the loader. */
  loads: number;
  loadErrors: number;
  /** Reads answered by the last good value or the fallback. */
  degraded: number;
  /** Reads that rejected. */
  failures: number;
  redisErrors: number;
  /** Of the last minute or two of reads that were not local hits. */
  p95Ms: number;
  p99Ms: number;
  /** This process's most read ids, with counts that halve every ten seconds. */
  topKeys: { id: string; count: number }[];
}

export const TRACKED_KEYS = 32;
const SHOWN_KEYS = 10;
const HALF_LIFE_MS = 10_000;
const LATENCY_WINDOW_MS = 60_000;

const reported = new Set<WeakRef<Telemetry>>();
const providersSeen = new WeakSet<object>();

/** One set of instruments serves every cache, and is made when the application's SDK is sure to be there. */
function registerInstruments(): void {
  const provider = metrics.getMeterProvider();
  if (providersSeen.has(provider)) return;
  providersSeen.add(provider);
  const meter = provider.getMeter('keyshard');
  const reads = meter.createObservableCounter('keyshard.cache.reads', {
    description: 'Reads, by the tier that answered',
  });
  const loads = meter.createObservableCounter('keyshard.cache.loads');
  const degraded = meter.createObservableCounter('keyshard.cache.degraded');
  const errors = meter.createObservableCounter('keyshard.cache.errors');
  const duration = meter.createObservableGauge('keyshard.cache.duration', {
    unit: 'ms',
    description: 'Of reads that were not local hits',
  });
  const topKeys = meter.createObservableGauge('keyshard.cache.top_keys');

  const observe = (result: BatchObservableResult, cache: string, stats: CacheStats): void => {
    for (const [tier, count] of Object.entries({ ...stats.hits, loader: stats.misses })) {
      result.observe(reads, count, { cache, tier });
    }
    for (const [of, count] of Object.entries({
      load: stats.loadErrors,
      redis: stats.redisErrors,
      read: stats.failures,
    })) {
      result.observe(errors, count, { cache, of });
    }
    result.observe(loads, stats.loads, { cache });
    result.observe(degraded, stats.degraded, { cache });
    result.observe(duration, stats.p95Ms, { cache, quantile: '0.95' });
    result.observe(duration, stats.p99Ms, { cache, quantile: '0.99' });
    // By rank, since an SDK keeps every series that it has ever been given.
    for (let rank = 1; rank <= SHOWN_KEYS; rank++) {
      result.observe(topKeys, stats.topKeys[rank - 1]?.count ?? 0, { cache, rank });
    }
  };
  const observeAll = (result: BatchObservableResult): void => {
    for (const reference of reported) {
      const telemetry = reference.deref();
      if (telemetry) observe(result, telemetry.name, telemetry.stats());
    }
  };
  meter.addBatchObservableCallback(observeAll, [reads, loads, degraded, errors, duration, topKeys]);
}

const forgetter = new FinalizationRegistry<WeakRef<Telemetry>>((reference) => reported.delete(reference));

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
  private top = new Map<string, number>();
  private settledAt = performance.now();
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
    (this.sketch ??= new HeavyKeeper(TRACKED_KEYS)).add(id, amount);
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

  /** Folds what has been counted since the last call into the list of top ids. */
  settle(): void {
    if (!reported.has(this.reference)) forgetter.register(this, this.reference);
    reported.add(this.reference);
    registerInstruments();
    this.fold();
  }

  stats(): CacheStats {
    this.fold();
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
    reported.delete(this.reference);
  }

  private fold(): void {
    this.collectLocalHits();
    const now = performance.now();
    const decay = 0.5 ** ((now - this.settledAt) / HALF_LIFE_MS);
    this.settledAt = now;
    const counts = new Map(Array.from(this.top, ([id, count]) => [id, count * decay]));
    for (const [id, count] of this.sketch?.take() ?? []) counts.set(id, (counts.get(id) ?? 0) + count);
    this.top = new Map([...counts].sort((a, b) => b[1] - a[1]).slice(0, 2 * TRACKED_KEYS));
  }
}
