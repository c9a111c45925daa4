import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { keyStatus, ShardedSet, ShardedSortedSet } from '../../src';
import { sum } from '../../src/quantities';
import { split } from '../support/data';
import { startStandalone } from '../support/deployment';
import { suite } from '../support/suite';
import type { CommandLine } from './arguments';
import { tableDriver } from './drivers';
import { judge } from './judge';

// The model test's keys are small. These are big enough for pages, batches and searches.

const numbers = (count: number, first = 0) => Array.from({ length: count }, (_, at) => `m${first + at}`);

suite('commands on big keys', (test) => {
  test.both('they give the replies of Redis, on any mix of plain and sharded keys', async (deployment) => {
    const reference = await startStandalone();
    const oracle = reference.connect({ protocol: 2, stringNumbers: true });
    const scored = (members: string[], scale: number) =>
      members.flatMap((member, at) => [String(((at * 7919) % 1009) * scale), member]);
    const lines: string[] = [
      ...['SINTER', 'SUNION', 'SDIFF'].flatMap((name) => [
        `${name} s1 s2`,
        `${name}STORE s3 s1 s2`,
        'SMEMBERS s3',
      ]),
      'SINTERCARD 2 s1 s2 LIMIT 700',
      'SDIFFSTORE s1 s1 s2',
      'SMEMBERS s1',
      ...['ZINTER', 'ZUNION'].flatMap((name) => [
        `${name} 2 z1 z2 WEIGHTS 0.3 2 WITHSCORES`,
        `${name}STORE z3 2 z1 s2`,
        'ZRANGE z3 0 -1 WITHSCORES',
      ]),
      'ZDIFF 2 z1 z2 WITHSCORES',
      'ZRANGESTORE z3 z1 100 900 BYSCORE LIMIT 50 2500',
      'ZRANGE z3 -2400 -3 REV',
      'ZRANGEBYLEX lex [m2 (m7 LIMIT 600 2100',
      'ZREMRANGEBYLEX lex (m1 [m8',
      'ZREMRANGEBYRANK z1 0 -1501',
      'ZREMRANGEBYRANK z2 700 3100',
      'ZPOPMAX z2 600',
      'ZMPOP 2 none z1 MIN COUNT 900',
      'SPOP s2 2700',
      ...['z1', 'z2', 'lex'].map((key) => `ZRANGE ${key} 0 -1 WITHSCORES`),
    ];
    try {
      for (const sharded of [[], ['s1', 'z1', 'lex'], ['s2', 's3', 'z2', 'z3']]) {
        await Promise.all([oracle.flushall(), deployment.onPrimaries((admin) => admin.flushall())]);
        const redis = deployment.connect();
        for (const client of [oracle, redis]) {
          await Promise.all([
            client.sadd('s1', numbers(4000)),
            client.sadd('s2', numbers(3000, 2500)),
            client.sadd('s3', 'old'),
          ]);
          for (const [key, members, scale] of [
            ['z1', numbers(4000), 1],
            ['z2', numbers(4000, 1500), 0.1],
            ['lex', numbers(4000), 0],
            ['z3', ['old'], 1],
          ] as const)
            await client.zadd(key, ...scored([...members], scale));
        }
        for (const key of sharded) await split(redis, key, 5);
        for (const text of lines) {
          const line = text.split(' ') as CommandLine;
          await judge(oracle, line, (await Promise.allSettled([tableDriver(redis)(line)]))[0]);
        }
        for (const key of sharded) assert.equal((await keyStatus(redis, key)).shards, 5);
        assert.deepEqual(await deployment.keys('*draft*'), []);
      }
    } finally {
      await reference.stop();
    }
  });

  test.both('concurrent trims by rank cut no more than one would', async (deployment) => {
    for (const shards of [1, 8]) {
      const boards = Array.from(
        { length: 12 },
        () => new ShardedSortedSet(deployment.connect(), `z${shards}`, { shards }),
      );
      await boards[0]!.zadd(numbers(12_000).flatMap((member, at) => [at, member]));
      // The delays make each trim start at another step of the others. Any order must pass.
      const lowCut = await Promise.all(
        boards.map((board, at) => sleep(at).then(() => board.zremrangebyrank(0, -6001))),
      );
      const highCut = await Promise.all(
        boards.map((board, at) => sleep(at).then(() => board.zremrangebyrank(1000, -1))),
      );
      assert.deepEqual(
        [sum(lowCut), sum(highCut), await boards[0]!.zrange(0, -1)],
        [6000, 5000, numbers(1000, 6000)],
      );
    }
  });

  test.both(
    'opposite moves lose no member, and rival stores leave one of the results',
    async (deployment) => {
      const [one, other] = [deployment.connect(), deployment.connect()];
      const set = (redis: any, key: string) => new ShardedSet(redis, key, { shards: 4 });
      const members = numbers(40);
      await Promise.all([
        set(one, 'a').sadd(members),
        set(one, 'b').sadd(members),
        one.sadd('x', 1, 2),
        one.sadd('y', 3, 4),
      ]);
      await Promise.all(
        members.flatMap((member) => [set(one, 'a').smove('b', member), set(other, 'b').smove('a', member)]),
      );
      assert.deepEqual((await set(one, 'a').sunion('b')).sort(), members.sort());
      for (let round = 0; round < 10; round++) {
        await Promise.all([set(one, 'a').sunionstore('x'), set(other, 'a').sunionstore('y')]);
        assert.match((await set(one, 'a').smembers()).sort().join(), /^(1,2|3,4)$/);
      }
    },
  );

  test.cluster(
    'callers that race to move the same members move each once, and lose none',
    async (deployment) => {
      const sources = Array.from(
        { length: 4 },
        () => new ShardedSet(deployment.connect({ keyPrefix: 'p:' }), 'from', { shards: 4 }),
      );
      await sources[0]!.sadd(numbers(40));
      const moved = await Promise.all(
        sources.flatMap((set, at) => numbers(40).map((member) => set.smove(`to${at % 2}`, member))),
      );
      const arrived = await Promise.all(['p:to0', 'p:to1'].map((key) => deployment.redis.smembers(key)));
      assert.deepEqual(
        [sum(moved), arrived.flat().sort(), await sources[0]!.exists()],
        [40, numbers(40).sort(), 0],
      );
    },
  );
});
