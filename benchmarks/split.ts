import { setTimeout as sleep } from 'node:timers/promises';
import { fill, FULL_SIZE } from '../demo/online-users';
import { planSplit } from '../src';
import { timeOf } from '../src/bench/load';
import { shardOf } from '../src/layout/routing';
import { formatBytes, formatCount, formatDuration } from '../src/quantities';
import { toBytes } from '../src/redis/bytes';
import { kill } from '../test/support/children';
import { cli } from '../test/support/cli';
import type { Deployment } from '../test/support/deployment';
import { atMost, interleave, type Row } from './compare';
import { answerOf, serverTimes, splitInProcess, start, usedMemory } from './processes';

const KEY = 'big';
const SHARDS = 512;

async function refill(deployment: Deployment, size: number): Promise<void> {
  await deployment.redis.flushall();
  await fill(deployment.redis, KEY, size);
}

/** What a team would write by hand: unpaced, and unsafe under writes. */
async function textbookCopy({ redis }: Deployment): Promise<void> {
  let cursor = '0';
  do {
    const [next, items] = await redis.hscan(KEY, cursor, 'COUNT', 500);
    const pipeline = redis.pipeline();
    for (let i = 0; i < items.length; i += 2)
      pipeline.hset(`copy:${shardOf(toBytes(items[i]!), SHARDS)}`, items[i]!, items[i + 1]!);
    await pipeline.exec();
    cursor = next;
  } while (cursor !== '0');
}

/** As an operator runs it: with the start of the process, the plan and the watch for old code. */
export async function* cliSplitSpeed(deployment: Deployment): AsyncGenerator<Row> {
  const size = 800_000;
  const timed = (work: () => Promise<unknown>) => () => refill(deployment, size).then(() => timeOf(work));
  const split = async (): Promise<void> => {
    const { code, stderr } = await cli(
      deployment.url,
      'split',
      KEY,
      '--shards',
      'auto',
      '--yes',
      '--rehearse',
      '0',
    );
    if (code !== 0) throw new Error(stderr);
  };
  const rounds = await interleave(
    3,
    { ours: timed(split), textbook: timed(() => textbookCopy(deployment)) },
    0,
  );
  const work = `Split of ${formatCount(size)} fields through the CLI, against the same loop`;
  yield atMost(work, rounds.ratio('ours', 'textbook'), 1.2, 'x', formatDuration(rounds.median('ours')));
}

export async function* splitSpeed(deployment: Deployment): AsyncGenerator<Row> {
  const afterRefill = (work: () => Promise<number>) => () => refill(deployment, FULL_SIZE).then(work);
  const times: Awaited<ReturnType<typeof serverTimes>>[] = [];
  const ours = afterRefill(async () => {
    const measured = await serverTimes(deployment, () =>
      splitInProcess(deployment, { key: KEY, shards: SHARDS }),
    );
    times.push(measured);
    return measured.result.ms;
  });
  const rounds = await interleave(
    3,
    { ours, textbook: afterRefill(() => timeOf(() => textbookCopy(deployment))) },
    0,
  );
  const work = `Split of ${formatCount(FULL_SIZE)} fields into ${SHARDS} shards, against an HSCAN and HSET loop`;
  yield atMost(work, rounds.ratio('ours', 'textbook'), 1.2, 'x', formatDuration(rounds.median('ours')));
  yield atMost(
    'Server time per command of those splits, p99',
    Math.max(...times.map(({ p99Ms }) => p99Ms)),
    2,
    ' ms',
  );
  const over = times.reduce((count, { over10Ms }) => count + over10Ms, 0);
  yield atMost(
    'Server time of the slowest command',
    Math.max(...times.map(({ slowestMs }) => slowestMs)),
    10,
    ' ms',
    `${over} over 10 ms`,
  );
}

export async function* splitMemory(deployment: Deployment): AsyncGenerator<Row> {
  for (const size of [300_000, FULL_SIZE, 2 * FULL_SIZE]) {
    await deployment.redis.flushall();
    const empty = await usedMemory(deployment);
    await refill(deployment, size);
    const plain = (await usedMemory(deployment)) - empty;
    const { shards, forecast } = await planSplit(deployment.redis, KEY, { shards: 'compact' });
    const { ms, peakBytes } = await splitInProcess(deployment, { key: KEY, shards: 'compact' });
    const pace = `${formatDuration(ms)}, ${((ms * 1000) / size).toFixed(1)} µs a field`;
    yield atMost(
      `Runner's peak memory, ${formatCount(size)} fields into ${formatCount(shards)} shards`,
      peakBytes / 1e6,
      300,
      ' MB',
      pace,
    );
    if (size !== FULL_SIZE) continue;
    const after = (await usedMemory(deployment)) - empty;
    yield atMost(
      'Memory after that split, against the plain hash',
      after / plain,
      0.65,
      'x',
      `${formatBytes(after)} of ${formatBytes(plain)}`,
    );
    yield atMost('Error of its memory forecast', Math.abs(forecast!.bytesAfter / after - 1) * 100, 15, '%');
  }
}

export async function* splitLatency(deployment: Deployment): AsyncGenerator<Row> {
  await refill(deployment, FULL_SIZE);
  const probe = start('probe-process', { site: deployment.site, key: KEY, size: FULL_SIZE });
  const p99Over = async (work: Promise<unknown>): Promise<Record<'onKey' | 'other', number>> => {
    await work;
    probe.send('report');
    return answerOf(probe);
  };
  await p99Over(sleep(2000));
  const before = await p99Over(sleep(5000));
  const during = await p99Over(splitInProcess(deployment, { key: KEY, shards: SHARDS }));
  await kill(probe);
  const rise = (work: string, of: 'onKey' | 'other', target: number): Row =>
    atMost(
      work,
      during[of] - before[of],
      target,
      ' ms',
      `${before[of].toFixed(2)} to ${during[of].toFixed(2)} ms`,
    );
  yield rise('Rise in p99 of 2,000 calls a second on the key during a split', 'onKey', 5);
  yield rise("Rise in another client's p99 during a split", 'other', 3);
}
