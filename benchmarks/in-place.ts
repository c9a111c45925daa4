import type { Redis } from 'ioredis';
import { fill } from '../demo/online-users';
import { planSplit } from '../src';
import { formatBytes, formatCount, formatDuration } from '../src/quantities';
import type { Deployment } from '../test/support/deployment';
import { alongside } from '../test/support/wait';
import { atMost, interleave, type Row } from './compare';
import { serverTimes, splitInProcess, usedMemory } from './processes';
import { fillWith } from './sets';

export const KEY = 'big';
export const SIZE = 800_000;
export const SHARDS = 64;
const SAMPLE_EVERY_MS = 5;
const MEGABYTE_VALUES = 200;

type Fill = (redis: Redis) => Promise<unknown>;

const fillHash: Fill = (redis) => fill(redis, KEY, SIZE);

export const fillWithMegabytes: Fill = async (redis) => {
  for (let field = 0; field < MEGABYTE_VALUES; field++) await redis.hset(KEY, field, 'x'.repeat(1_000_000));
};

const CONTENTS: [string, Fill][] = [
  [`a hash of ${formatCount(SIZE)} fields`, fillHash],
  [`a set of ${formatCount(SIZE)} members`, (redis) => fillWith(redis, 'set', KEY, SIZE)],
  [`a sorted set of ${formatCount(SIZE)} members`, (redis) => fillWith(redis, 'zset', KEY, SIZE)],
  [`a hash of ${MEGABYTE_VALUES} values of 1 MB`, fillWithMegabytes],
];

async function againstCopy(deployment: Deployment): Promise<Row> {
  const timed = (together: boolean) => async (): Promise<number> => {
    await deployment.redis.flushall();
    await fillHash(deployment.redis);
    return (await splitInProcess(deployment, { key: KEY, shards: SHARDS, together, rehearseMs: 0 })).ms;
  };
  const rounds = await interleave(3, { inPlace: timed(true), copy: timed(false) }, 0);
  const work = `Split of ${formatCount(SIZE)} fields in place, against a copy`;
  return atMost(work, rounds.ratio('inPlace', 'copy'), 1, 'x', formatDuration(rounds.median('inPlace')));
}

async function* costsOf(deployment: Deployment, label: string, fillKey: Fill): AsyncGenerator<Row> {
  const { redis } = deployment;
  await redis.flushall();
  const empty = await usedMemory(deployment);
  await fillKey(redis);
  const before = await usedMemory(deployment);
  const { forecast } = await planSplit(redis, KEY, { shards: SHARDS, rehearseMs: 0 });

  let peak = before;
  const sample = async (): Promise<void> => {
    peak = Math.max(peak, Number(await deployment.servers[0]!.info('used_memory')));
  };
  const { slowestMs, p99Ms } = await serverTimes(deployment, () =>
    alongside(
      splitInProcess(deployment, { key: KEY, shards: SHARDS, rehearseMs: 0 }),
      SAMPLE_EVERY_MS,
      sample,
    ),
  );
  const planned = formatBytes(forecast!.bytesDuring - forecast!.bytesNow);
  const detail = `${formatBytes(peak - before)} beside ${formatBytes(before - empty)}; the plan said ${planned}`;
  yield atMost(`Spare memory for ${label}`, (100 * (peak - before)) / (before - empty), 15, '%', detail);
  yield atMost('Its slowest command', slowestMs, 10, ' ms', `p99 ${p99Ms.toFixed(2)} ms`);
}

/** Splits whose shards are together. */
export async function* inPlace(deployment: Deployment): AsyncGenerator<Row> {
  yield await againstCopy(deployment);
  for (const [label, fillKey] of CONTENTS) yield* costsOf(deployment, label, fillKey);
}
