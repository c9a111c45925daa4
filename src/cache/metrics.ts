import { type BatchObservableResult, metrics } from '@opentelemetry/api';
import { type CacheStats, SHOWN_KEYS } from './stats';

export interface MeteredCache {
  readonly name: string;
  stats(): CacheStats;
}

/** Weak, so that a cache which is dropped without `close` does not stay in memory. */
const metered = new Set<WeakRef<MeteredCache>>();
const forgetter = new FinalizationRegistry<WeakRef<MeteredCache>>((reference) => metered.delete(reference));
const providersSeen = new WeakSet<object>();

/** Shows a cache's stats as OpenTelemetry metrics. Call it after each spell of use: the SDK may have started since. */
export function startMetering(reference: WeakRef<MeteredCache>): void {
  if (!metered.has(reference)) forgetter.register(reference.deref()!, reference);
  metered.add(reference);
  registerInstruments();
}

export function stopMetering(reference: WeakRef<MeteredCache>): void {
  metered.delete(reference);
}

/** Makes one set of instruments for each provider, which serves every cache. */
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
    result.observe(errors, stats.loadErrors, { cache, of: 'load' });
    result.observe(errors, stats.redisErrors, { cache, of: 'redis' });
    result.observe(errors, stats.failures, { cache, of: 'read' });
    result.observe(loads, stats.loads, { cache });
    result.observe(degraded, stats.degraded, { cache });
    result.observe(duration, stats.p95Ms, { cache, quantile: '0.95' });
    result.observe(duration, stats.p99Ms, { cache, quantile: '0.99' });
    // Labelled by rank and not by id, since an SDK keeps every series that it has ever been given.
    for (let rank = 1; rank <= SHOWN_KEYS; rank++) {
      result.observe(topKeys, stats.topKeys[rank - 1]?.count ?? 0, { cache, rank });
    }
  };
  const observeAll = (result: BatchObservableResult): void => {
    for (const reference of metered) {
      const cache = reference.deref();
      if (cache) observe(result, cache.name, cache.stats());
    }
  };
  meter.addBatchObservableCallback(observeAll, [reads, loads, degraded, errors, duration, topKeys]);
}
