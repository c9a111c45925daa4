import { fill, FULL_SIZE } from '../demo/online-users';
import type { OldCopy } from '../src';
import { formatCount, formatDuration } from '../src/quantities';
import type { Deployment } from '../test/support/deployment';
import { atMost, interleave, type Row } from './compare';
import { fillWithMegabytes, KEY, SHARDS, SIZE } from './in-place';
import { serverTimes, splitInProcess } from './processes';

const BY_A_COPY = { key: KEY, together: false, rehearseMs: 0 };

/** Splits of spread shards that free their source as they go. */
export async function* freeing(deployment: Deployment): AsyncGenerator<Row> {
  const { redis } = deployment;
  const timed = (oldCopy: OldCopy) => async (): Promise<number> => {
    await redis.flushall();
    await fill(redis, KEY, SIZE);
    return (await splitInProcess(deployment, { ...BY_A_COPY, shards: SHARDS, oldCopy })).ms;
  };
  const rounds = await interleave(3, { free: timed('free'), keep: timed('keep') }, 0);
  const work = `Split of ${formatCount(SIZE)} fields that frees, against one that keeps`;
  yield atMost(work, rounds.ratio('free', 'keep'), 1.5, 'x', formatDuration(rounds.median('free')));

  const measured = (
    shards: number | 'compact',
  ): ReturnType<typeof serverTimes<{ ms: number; peakBytes: number }>> =>
    serverTimes(deployment, () => splitInProcess(deployment, { ...BY_A_COPY, shards, oldCopy: 'free' }));
  const cases = [
    {
      label: `${formatCount(FULL_SIZE)} fields`,
      shards: 'compact',
      fillKey: () => fill(redis, KEY, FULL_SIZE),
    },
    { label: 'values of 1 MB', shards: SHARDS, fillKey: () => fillWithMegabytes(redis) },
  ] as const;
  for (const { label, shards, fillKey } of cases) {
    await redis.flushall();
    await fillKey();
    const { result, slowestMs, p99Ms } = await measured(shards);
    yield atMost(
      `Runner's peak memory, ${label}`,
      result.peakBytes / 1e6,
      300,
      ' MB',
      formatDuration(result.ms),
    );
    yield atMost('Its slowest command', slowestMs, 10, ' ms', `p99 ${p99Ms.toFixed(2)} ms`);
  }
}
