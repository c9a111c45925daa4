import { createHistogram } from 'node:perf_hooks';
import { fanOut } from '../redis/fan-out';

export interface Speed {
  perSecond: number;
  p50Ms: number;
  p99Ms: number;
}

/** Keeps `inFlight` calls going for `durationMs`. */
export async function measureSpeed(
  call: () => Promise<unknown>,
  inFlight: number,
  durationMs: number,
  signal?: AbortSignal,
): Promise<Speed> {
  const micros = createHistogram();
  const startedAt = performance.now();
  const keepCalling = async (): Promise<void> => {
    let before = performance.now();
    do {
      await call();
      const after = performance.now();
      micros.record(Math.max(1, Math.round((after - before) * 1000)));
      before = after;
    } while (before - startedAt < durationMs && !signal?.aborted);
  };
  await fanOut(inFlight, keepCalling, inFlight);
  return {
    perSecond: Math.round((micros.count * 1000) / (performance.now() - startedAt)),
    p50Ms: micros.percentile(50) / 1000,
    p99Ms: micros.percentile(99) / 1000,
  };
}

export async function timeOf(work: () => Promise<unknown>): Promise<number> {
  const startedAt = performance.now();
  await work();
  return performance.now() - startedAt;
}

export function median(numbers: readonly number[]): number {
  const sorted = numbers.toSorted((a, b) => a - b);
  // These two are the same number if the count is odd.
  const lower = sorted[Math.floor((sorted.length - 1) / 2)]!;
  const upper = sorted[Math.floor(sorted.length / 2)]!;
  return (lower + upper) / 2;
}
