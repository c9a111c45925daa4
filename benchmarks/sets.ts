import type { Redis } from 'ioredis';
import { fieldAt } from '../demo/online-users';
import { ShardedSet, ShardedSortedSet } from '../src';
import { formatDuration } from '../src/quantities';
import { split } from '../test/support/data';
import type { Deployment } from '../test/support/deployment';
import { type Call, interleave, MISSED, type Row, throughput } from './compare';
import { type Case, type Connect, overLoopback, scattered, SIZE, wrapperCases } from './floors';

export async function fillWith(redis: Redis, type: 'set' | 'zset', key: string, size: number): Promise<void> {
  for (let start = 0; start < size; start += 2000) {
    const indexes = Array.from({ length: 2000 }, (_, offset) => start + offset);
    if (type === 'set') {
      await redis.sadd(key, indexes.map(fieldAt));
    } else {
      const scoresAndMembers = indexes.flatMap((index) => [(index * 7919) % 100_003, fieldAt(index)]);
      await redis.zadd(key, ...scoresAndMembers);
    }
  }
}

/** A set and a sorted set in 64 shards, against the same data in one key each. */
export async function setCases({ redis }: Deployment, connect: Connect): Promise<Case[]> {
  for (const type of ['set', 'zset'] as const) {
    for (const key of [type, `raw ${type}`]) await fillWith(redis, type, key, SIZE);
    await split(redis, type, 64);
  }
  const set = new ShardedSet(connect(), 'set');
  const board = new ShardedSortedSet(connect(), 'zset');
  return [
    ...wrapperCases(
      connect,
      'sismember',
      (index) => set.sismember(scattered(index)),
      (raw, index) => raw.sismember('raw set', scattered(index)),
    ),
    ...wrapperCases(
      connect,
      'sadd',
      (index) => set.sadd(scattered(index)),
      (raw, index) => raw.sadd('raw set', scattered(index)),
    ),
    ...wrapperCases(
      connect,
      'zscore',
      (index) => board.zscore(scattered(index)),
      (raw, index) => raw.zscore('raw zset', scattered(index)),
    ),
    ...wrapperCases(
      connect,
      'zincrby',
      (index) => board.zincrby(1, scattered(index)),
      (raw, index) => raw.zincrby('raw zset', 1, scattered(index)),
    ),
  ];
}

export async function* setCalls(deployment: Deployment): AsyncGenerator<Row> {
  yield* overLoopback(await setCases(deployment, (options) => deployment.connect(options)));
}

export const SORTED_QUERY_COLUMNS = ['Shards', 'Top 100', 'Rank', '100 from the middle'];

/** Over this many shards, the top 100 and a rank may take at most so many times as long as on one raw key. */
const TARGETS = { shards: 64, top100: 6, rank: 10 };

/** A cell of the table: the query's time, and how many times longer that is than the raw query's. */
async function queryCell(ours: Call, raw: Call, highestRatio = Infinity): Promise<string> {
  const rounds = await interleave(5, {
    ours: () => throughput(ours, 1, 100),
    raw: () => throughput(raw, 1, 100),
  });
  const ratio = rounds.ratio('raw', 'ours');
  const cell = `${formatDuration(1000 / rounds.median('ours'))} (${ratio.toFixed(ratio < 20 ? 1 : 0)}x)`;
  return ratio <= highestRatio ? cell : cell + MISSED;
}

/** Yields the cells of each row, under SORTED_QUERY_COLUMNS. */
export async function* sortedQueries(deployment: Deployment): AsyncGenerator<string[]> {
  const { redis } = deployment;
  for (const key of ['board', 'raw']) await fillWith(redis, 'zset', key, SIZE);
  const board = new ShardedSortedSet(deployment.connect(), 'board');
  for (const shards of [1, 16, 64, 256]) {
    await split(redis, 'board', shards);
    const top = await queryCell(
      () => board.zrevrange(0, 99, 'WITHSCORES'),
      () => redis.zrevrange('raw', 0, 99, 'WITHSCORES'),
      shards === TARGETS.shards ? TARGETS.top100 : Infinity,
    );
    const rank = await queryCell(
      (index) => board.zrevrank(scattered(index)),
      (index) => redis.zrevrank('raw', scattered(index)),
      shards === TARGETS.shards ? TARGETS.rank : Infinity,
    );
    const middle = await queryCell(
      () => board.zrevrange(SIZE / 2, SIZE / 2 + 99),
      () => redis.zrevrange('raw', SIZE / 2, SIZE / 2 + 99),
    );
    yield [String(shards), top, rank, middle];
  }
}
