import assert from 'node:assert/strict';
import type { Redis } from 'ioredis';
import { json, ShardedSortedSet, withSharding } from '../../src';
import { commandsDuring, halfSplit, split } from '../support/data';
import type { Deployment } from '../support/deployment';
import { withProxy } from '../support/keyshard-proxy';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const KEYS = ['{q}*', 'far'];

async function blockedClients(deployment: Deployment) {
  const counts = await Promise.all(
    (await deployment.primaries()).map((server) => server.info('blocked_clients')),
  );
  return counts.reduce((total, count) => total + Number(count), 0);
}

const untilBlocked = (deployment: Deployment, count: number) =>
  until(`${count} clients are blocked`, async () => (await blockedClients(deployment)) === count);

const connect = (deployment: Deployment, options = {}) =>
  withSharding(deployment.connect(), { keys: KEYS, ...options });

/** Leaves a sharded key that is empty. */
async function drained(deployment: Deployment, key: string, together: boolean) {
  const client = connect(deployment, { shards: 8, together });
  await client.zadd(key, 0, 'first');
  await client.zpopmin(key);
  return client;
}

suite('blocking pops', (test) => {
  test.both('a plain key is not served ahead of a sharded one that comes before it', async (deployment) => {
    const producer = await drained(deployment, '{q}high', true);
    const waiting = connect(deployment).bzpopmin('{q}high', '{q}low', 0);
    await untilBlocked(deployment, 1);
    await producer.zadd('{q}high', 1, 'urgent');
    await producer.zadd('{q}low', 1, 'later');
    assert.deepEqual(await waiting, ['{q}high', 'urgent', '1']);
  });

  test.standalone(
    "a wait ends with null at ioredis's blockingTimeout, and on a key that became a string",
    async (deployment) => {
      const producer = await drained(deployment, '{q}jobs', true);
      const guarded = withSharding(deployment.connect({ blockingTimeout: 200 }), { keys: KEYS });
      assert.equal(await guarded.bzpopmin('{q}jobs', 0), null);
      guarded.disconnect();
      await untilBlocked(deployment, 0);

      const waiting = connect(deployment).bzpopmin('{q}jobs', 1);
      await untilBlocked(deployment, 1);
      await producer.set('{q}jobs', 'text');
      assert.equal(await waiting, null);
    },
  );

  for (const together of [true, false]) {
    const on = `on ${together ? 'together' : 'spread'} shards`;

    test.both(
      `waiters are served in turn, each with the end that it asked for, ${on}`,
      async (deployment) => {
        const producer = await drained(deployment, '{q}jobs', together);
        const pops: ((client: Redis) => Promise<unknown>)[] = [
          (client) => client.bzpopmin('{q}none', '{q}jobs', 0),
          (client) => client.bzpopmax('{q}jobs', 0),
          (client) => client.bzmpop(0, 1, '{q}jobs', 'MIN', 'COUNT', 2),
        ];
        const waiting = [];
        for (const pop of pops) {
          waiting.push(pop(connect(deployment)));
          await untilBlocked(deployment, waiting.length);
        }
        await producer.zadd('{q}jobs', 1, 'a');
        assert.deepEqual(await waiting[0], ['{q}jobs', 'a', '1']);
        await producer.zadd('{q}jobs', 2, 'b');
        assert.deepEqual(await waiting[1], ['{q}jobs', 'b', '2']);
        await producer.zadd('{q}jobs', 3, 'c');
        assert.deepEqual(await waiting[2], ['{q}jobs', [['c', '3']]]);
        await until('no bell is left', async () => (await deployment.keys('*:bell*')).length === 0);
      },
    );

    test.both(`a plain key beside them wakes it too, and a timeout ends it, ${on}`, async (deployment) => {
      await drained(deployment, '{q}jobs', together);
      const client = connect(deployment);
      const waiting = client.bzpopmin('{q}jobs', '{q}plain', 0);
      await untilBlocked(deployment, 1);
      await deployment.redis.zadd('{q}plain', 1, 'a');
      assert.deepEqual(await waiting, ['{q}plain', 'a', '1']);
      assert.equal(await client.bzpopmax('{q}jobs', 0.05), null);
      assert.equal(await client.bzmpop(0.05, 2, '{q}plain', '{q}jobs', 'MAX'), null);
    });

    test.both(`a key may be made sharded while a client waits on it, ${on}`, async (deployment) => {
      const waiting = connect(deployment).bzpopmin('{q}jobs', 0);
      await untilBlocked(deployment, 1);
      await connect(deployment, { shards: 8, together }).zadd('{q}jobs', 1, 'a');
      assert.deepEqual(await waiting, ['{q}jobs', 'a', '1']);
      assert.equal(await deployment.redis.type('{q}jobs'), 'string');
    });

    test.both(`each member goes to one waiter, through moves, ${on}`, async (deployment) => {
      const producer = await drained(deployment, '{q}jobs', together);
      const taken: string[] = [];
      const work = async (client: Redis) => {
        for (;;) {
          const [, member] = (await client.bzpopmin('{q}jobs', 0))!;
          if (member.startsWith('stop')) return;
          taken.push(member);
        }
      };
      const workers = Promise.all([1, 2, 3].map(() => work(connect(deployment))));
      await untilBlocked(deployment, 3);
      const jobs = Array.from({ length: 90 }, (_, at) => `job${at}`);
      for (const [round, shards] of [3, 16, 1].entries()) {
        const produce = async () => {
          for (const job of jobs.slice(30 * round, 30 * round + 30)) await producer.zadd('{q}jobs', 1, job);
        };
        await Promise.all([produce(), split(deployment.redis, '{q}jobs', shards, { together })]);
      }
      await until('all jobs are taken', () => taken.length >= jobs.length);
      await producer.zadd('{q}jobs', 1, 'stop1', 1, 'stop2', 1, 'stop3');
      await workers;
      assert.deepEqual(taken.sort(), jobs.sort());
    });

    test.both(`it waits while a move stands still, ${on}`, async (deployment) => {
      await deployment.redis.zadd(
        '{q}jobs',
        ...Array.from({ length: 600 }, (_, at) => [at, `m${at}`]).flat(),
      );
      const runner = await halfSplit(deployment, '{q}jobs', 4, { together });
      const producer = connect(deployment);
      await producer.zremrangebyrank('{q}jobs', 0, -1);
      const waiting = connect(deployment).bzpopmax('{q}jobs', 0);
      await untilBlocked(deployment, 1);
      await producer.zadd('{q}jobs', 1, 'a');
      assert.deepEqual(await waiting, ['{q}jobs', 'a', '1']);
      await runner.finish();
    });
  }

  test.cluster('its keys may be in several slots if one is sharded', async (deployment) => {
    await drained(deployment, '{q}jobs', false);
    const client = connect(deployment);
    await client.zcard('{q}jobs');
    const waiting = client.bzpopmin('{q}jobs', 'far', 0);
    await untilBlocked(deployment, 1);
    await deployment.redis.zadd('far', 1, 'a');
    assert.deepEqual(await waiting, ['far', 'a', '1']);
    await assert.rejects(client.bzpopmin('{q}plain', 'far', 0), /CROSSSLOT/);
  });

  test.standalone(
    'a look at shards that are together takes a few commands, however many they are',
    async (deployment) => {
      const producer = connect(deployment, { shards: 400 });
      await producer.zadd('{q}jobs', 0, 'first');
      await producer.zpopmin('{q}jobs');
      const waiting = connect(deployment).bzpopmin('{q}jobs', 0);
      await untilBlocked(deployment, 1);
      const looks = async () =>
        /cmdstat_exists:calls=(\d+)/.exec(await deployment.redis.info('commandstats'))?.[1];
      const calls = await commandsDuring(deployment, () =>
        until('it has looked', async () => Number(await looks()) >= 3),
      );
      assert.ok(calls.zcard! < 400, `${calls.zcard} ZCARDs`);
      await producer.zadd('{q}jobs', 1, 'a');
      await waiting;
    },
  );

  test.standalone('a wrapper waits too, and decodes what it gets', async (deployment) => {
    const options = { shards: 4, codec: json<{ id: number }>() };
    const waiting = new ShardedSortedSet(deployment.connect(), '{q}jobs', options).bzpopmin(0);
    await untilBlocked(deployment, 1);
    await new ShardedSortedSet(deployment.redis, '{q}jobs', options).zadd(5, { id: 1 });
    assert.deepEqual(await waiting, ['{q}jobs', { id: 1 }, '5']);
  });

  test.both('a client of the proxy that leaves while it waits takes nothing with it', async (deployment) => {
    const producer = await drained(deployment, '{q}jobs', false);
    await withProxy(deployment.url, ['--keys', '{q}*'], async (proxy) => {
      const leaving = proxy.connect();
      leaving.bzpopmin('{q}jobs', 0).catch(() => undefined);
      await untilBlocked(deployment, 1);
      leaving.disconnect();
      await untilBlocked(deployment, 0);
      const waiting = proxy.connect().bzpopmin('{q}jobs', 0);
      await untilBlocked(deployment, 1);
      await producer.zadd('{q}jobs', 1, 'a');
      assert.deepEqual(await waiting, ['{q}jobs', 'a', '1']);
    });
  });

  test.standalone(
    "a user who may not touch keyshard's keys still waits on a plain one",
    async (deployment) => {
      const waiting = withSharding(await deployment.connectAs('~far +@all'), { keys: KEYS }).bzpopmin(
        'far',
        0,
      );
      await untilBlocked(deployment, 1);
      await deployment.redis.zadd('far', 1, 'a');
      assert.deepEqual(await waiting, ['far', 'a', '1']);
    },
  );
});
