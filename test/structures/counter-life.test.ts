import assert from 'node:assert/strict';
import type { Redis } from 'ioredis';
import { deleteKey, keyStatus, ShardedCounter, withSharding } from '../../src';
import { connectionOf } from '../../src/adapters/connection-of';
import { KeyNames } from '../../src/layout/names';
import { listerOf } from '../../src/protocol/collector/collector';
import type { Bytes } from '../../src/redis/bytes';
import { freeEndedCounter } from '../../src/structures/counter/life';
import { neverCollecting, runCollector } from '../support/collecting';
import { commandsDuring, keysWithoutTtl, rejects } from '../support/data';
import { type Deployment, startCluster } from '../support/deployment';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const NAMES = new KeyNames('stock' as Bytes);
const RECORD = NAMES.companion('counter');
const DAY_MS = 24 * 3_600_000;

const counterOn = (redis: Redis, key = 'stock') => new ShardedCounter(redis, key, { buckets: 3 });
const free = async (redis: Redis) =>
  (await freeEndedCounter(connectionOf(redis), NAMES)).record ? 'alive' : 'freed';
const recordOf = async (redis: Redis) => JSON.parse((await redis.get(RECORD))!);

/** What is left for good. The records of calls have a TTL, and go at any moment. */
async function leftovers(deployment: Deployment) {
  return (await keysWithoutTtl(deployment)).filter((key) => !key.includes(':once.'));
}

async function expire(redis: Redis) {
  await redis.pexpire('stock', 1);
  await until('the key has expired', async () => (await redis.exists('stock')) === 0);
}

/** As 0.1.0 and 0.2.0 stored it, with 20 in each bucket but the first. 0.1.0 could leave that one absent. */
async function storeOldCounter(redis: Redis, first?: number) {
  const slots = [NAMES.slot, 7000, 14_000];
  await redis.set(RECORD, JSON.stringify({ format: 1, slots }));
  if (first !== undefined) await redis.set('stock', first);
  const others = [1, 2].map((index) => NAMES.companion(`bucket.${index}`, slots[index]));
  for (const bucket of others) await redis.set(bucket, 20);
  return others;
}

async function endGrace(redis: Redis) {
  await redis.set(RECORD, JSON.stringify({ ...(await recordOf(redis)), convertsAt: Date.now() - 1 }));
}

/** Stops `work` after 1, 2, 3… commands, runs `meanwhile`, and lets it finish. `check` gets its result. */
async function atEveryStep<Result>(
  deployment: Deployment,
  setUp: () => Promise<unknown>,
  work: (client: Redis) => Promise<Result>,
  meanwhile: () => Promise<unknown>,
  check: (result: Result) => unknown,
) {
  const client = deployment.connect();
  for (let steps = 1, isOver = false; !isOver; steps++) {
    await deployment.onPrimaries((admin) => admin.flushall());
    await setUp();
    const stepper = new Stepper(client, work);
    await stepper.step(steps);
    isOver = stepper.isDone;
    await meanwhile();
    await check(await stepper.finish());
  }
}

suite("a ShardedCounter's life", (test) => {
  test.both('it ends with its key, for every call of a client that knew it', async (deployment) => {
    const { redis } = deployment;
    const dropIn = withSharding(deployment.connect(), { keys: ['stock'] });
    const counter = counterOn(deployment.connect());
    const endings: [() => Promise<unknown>, number][] = [
      [() => redis.del('stock'), 0],
      [() => dropIn.del('stock'), 0],
      [() => deleteKey(redis, 'stock'), 0],
      [() => counterOn(redis).clear(), 0],
      [() => expire(redis), 0],
      [() => dropIn.set('stock', 0), 0],
      [() => redis.set('stock', 7), 7],
    ];
    for (const [end, left] of endings) {
      const afterEnding = async <Result>(call: () => Promise<Result>) => {
        await counter.add(1000);
        await end();
        return call();
      };
      assert.equal(await afterEnding(() => counter.total()), left);
      assert.deepEqual(await deployment.keys('*bucket*'), []);
      assert.equal(await afterEnding(() => counter.take(8)), false);
      assert.equal(await afterEnding(() => counter.take(7)), left === 7);
      const calls = () => Promise.all([counter.add(100), counter.take(90), counter.total()]);
      assert.deepEqual(await afterEnding(calls), [undefined, true, left + 10]);
    }
  });

  test.both('only its key has a TTL, and no raw read gives a part of the count', async (deployment) => {
    const { redis } = deployment;
    await redis.set('stock', 10, 'PXAT', 5e12);
    await counterOn(redis).add(90);
    assert.equal(await redis.pexpiretime('stock'), 5e12);
    for (const bucket of await deployment.keys('*bucket*')) assert.equal(await redis.pttl(bucket), -1);
    await assert.rejects(redis.get('stock'), /WRONGTYPE/);
    await assert.rejects(redis.incr('stock'), /WRONGTYPE/);
    const { type, shards, deadline } = await keyStatus(redis, 'stock');
    assert.deepEqual([type, shards, deadline], ['counter', 3, 5e12]);
    await redis.persist('stock');
    assert.equal(await counterOn(redis).total(), 100);
    await redis.del('stock');
    await rejects(keyStatus(redis, 'stock'), 'KEY_NOT_FOUND');
  });

  test.standalone(
    'one bucket is a plain integer, as is a key with a TTL where Redis evicts',
    async (deployment) => {
      const { redis } = deployment;
      await new ShardedCounter(redis, 'stock').add(5);
      await deployment.configure('maxmemory', '1gb', 'maxmemory-policy', 'allkeys-lru');
      await redis.set('brief', 1, 'EX', 1000);
      await counterOn(deployment.connect(), 'brief').add(5);
      assert.deepEqual(
        [await redis.incr('stock'), await redis.get('brief'), await free(redis)],
        [6, '6', 'alive'],
      );
      await redis.del('stock');
      assert.deepEqual([await free(redis), await leftovers(deployment)], ['freed', []]);
    },
  );

  test.both('one bucket is fixed only until the key is deleted', async ({ redis }) => {
    const single = new ShardedCounter(redis, 'stock', { buckets: 1 });
    for (const end of [() => redis.del('stock'), () => single.clear(), () => expire(redis)]) {
      await single.add(5);
      await counterOn(redis).add(5);
      assert.equal(await redis.get('stock'), '10');
      await end();
      await counterOn(redis).add(8);
      assert.deepEqual([(await keyStatus(redis, 'stock')).shards, await single.total()], [3, 8]);
      await end();
    }
  });

  test.standalone('a cache goes on after any of its keys is evicted', async (deployment) => {
    const { redis } = deployment;
    const counter = new ShardedCounter(redis, 'stock', { buckets: 3, cache: true });
    for (const evicted of ['*:counter', '*inbox', '*bucket.0', '*outbox.1', '*bucket.1']) {
      await counter.clear();
      await counter.add(30);
      await redis.del(await deployment.keys(evicted));
      const left = await counter.total();
      await counter.add(30);
      assert.deepEqual([left < 30, await counter.take(left + 30), await counter.take()], [true, true, false]);
    }
  });

  test.standalone('a renamed marker gives an error or the right count', async ({ redis }) => {
    await counterOn(redis).add(30);
    await counterOn(redis, 'other').add(60);
    await redis.rename('stock', 'other');
    for (const call of ['add', 'take', 'total'] as const)
      await rejects(counterOn(redis, 'other')[call](), 'LAYOUT_DAMAGED', /RENAME/);
    await redis.rename('other', 'stock');
    assert.equal(await counterOn(redis).total(), 30);
    await redis.rename('stock', 'other');
    assert.equal(await counterOn(redis).total(), 0);
    await redis.rename('other', 'stock');
    await rejects(counterOn(redis).total(), 'LAYOUT_DAMAGED');
    await counterOn(redis).clear();
    assert.equal(await counterOn(redis).total(), 0);
  });

  for (const form of ['new', 'old']) {
    const store = async (redis: Redis) => {
      if (form === 'old') await storeOldCounter(redis, 20);
      else await counterOn(redis).add(60);
      await counterOn(redis).total();
    };

    test.standalone(`a late call cannot harm the next life, in the ${form} form`, async (deployment) => {
      const { redis } = deployment;
      const setUp = () => store(redis);
      const recreate = () => redis.del('stock').then(() => counterOn(redis).add(100));
      const total = () => counterOn(redis).total();
      await atEveryStep(
        deployment,
        setUp,
        (client) => counterOn(client).add(9),
        recreate,
        async () => assert.ok([100, 109].includes(await total())),
      );
      await atEveryStep(
        deployment,
        setUp,
        (client) => counterOn(client).take(50),
        recreate,
        async (isTaken) => assert.ok(isTaken && [100, 50].includes(await total())),
      );
      await atEveryStep(
        deployment,
        setUp,
        (client) => counterOn(client).total(),
        recreate,
        (seen) => assert.ok([60, 100].includes(seen)),
      );
      const setUpEnded = () => setUp().then(() => redis.del('stock'));
      await atEveryStep(deployment, setUpEnded, free, recreate, async () => assert.equal(await total(), 100));
    });

    test.standalone(`anyone can finish freeing it, in the ${form} form`, async (deployment) => {
      const { redis } = deployment;
      const setUp = async () => {
        await store(redis);
        assert.equal(await free(redis), 'alive');
        await redis.del('stock');
        if (form === 'old') await endGrace(redis);
      };
      const freeAll = async () =>
        assert.deepEqual([await free(redis), await leftovers(deployment)], ['freed', []]);
      await atEveryStep(deployment, setUp, free, freeAll, async (outcome) =>
        assert.deepEqual([outcome, await leftovers(deployment)], ['freed', []]),
      );
    });
  }

  test.standalone(
    'a late first add neither harms the next life nor leaves a bucket behind',
    async (deployment) => {
      const { redis } = deployment;
      const nothing = () => Promise.resolve();
      const add = (client: Redis) => counterOn(client).add(9);
      const recreate = () => redis.del('stock').then(() => counterOn(redis).add(100));
      await atEveryStep(deployment, nothing, add, recreate, async () =>
        assert.ok([100, 109].includes(await counterOn(redis).total())),
      );
      const remove = () => redis.del('stock').then(() => free(redis));
      await atEveryStep(deployment, nothing, add, remove, async () => {
        if (await redis.exists('stock')) assert.equal(await counterOn(redis).total(), 9);
        else assert.deepEqual(await leftovers(deployment), []);
      });
    },
  );

  test.both(
    'an old counter opens whole, keeps its form for a day, and is then converted',
    async (deployment) => {
      const { redis } = deployment;
      const [bucket] = await storeOldCounter(redis);
      const counter = counterOn(redis);
      assert.equal(await counter.total(), 40);
      const { format, convertsAt } = await recordOf(redis);
      assert.ok(format === 1 && Math.abs(convertsAt - Date.now() - DAY_MS) < 60_000);
      await counter.add(30);
      // This is how 0.2.0 adds.
      await redis.incrby(bucket!, 5);
      assert.deepEqual(
        [await redis.get('stock'), await counter.take(45), await counter.total()],
        ['10', true, 30],
      );

      await redis.pexpireat('stock', 5e12);
      await endGrace(redis);
      assert.deepEqual(
        [await counter.total(), (await recordOf(redis)).format, await redis.pexpiretime('stock')],
        [30, 2, 5e12],
      );
      await rejects(counter.add(Number.MAX_SAFE_INTEGER - 29), 'INVALID_VALUE');
      await counter.add(Number.MAX_SAFE_INTEGER - 30);
      await redis.set('stock', 0);
      assert.deepEqual([await counter.take(), await leftovers(deployment)], [false, ['stock']]);
    },
  );

  test.both('an old counter ends with its key, and stays in that form for the day', async (deployment) => {
    const { redis } = deployment;
    const [bucket] = await storeOldCounter(redis, 20);
    const counter = counterOn(redis);
    await counter.total();
    await expire(redis);
    assert.deepEqual(
      [await counter.take(), await free(redis), await leftovers(deployment)],
      [false, 'alive', [RECORD]],
    );
    await redis.incrby(bucket!, 5);
    await redis.set('stock', 0, 'NX');
    assert.equal(await counter.total(), 5);
    await redis.del('stock');
    await counter.add(100);
    assert.deepEqual([await counter.total(), (await recordOf(redis)).format], [100, 1]);
  });

  test.both(
    'an old counter with real stock has ended if its key went before it was met',
    async (deployment) => {
      const { redis } = deployment;
      const reader = counterOn(await deployment.connectAs('~* +@all -@write'));
      for (const end of [() => redis.del('stock'), () => expire(redis)]) {
        for (const bucket of await storeOldCounter(redis, 250)) await redis.set(bucket, 250);
        await end();
        assert.equal(await reader.total(), 0);
        assert.deepEqual([await counterOn(redis).take(), await counterOn(redis).total()], [false, 0]);
        await until(
          'its buckets are freed',
          async () => (await deployment.keys('stock*bucket*')).length === 0,
        );
      }
    },
  );

  test.both(
    'the collector converts an old counter when its day ends, whatever its TTL',
    async (deployment) => {
      const { redis } = deployment;
      await storeOldCounter(redis, 20);
      await redis.pexpireat('stock', 5e12);
      await new ShardedCounter(redis, 'stock', { cache: true }).total();
      await runCollector(redis, DAY_MS - 60_000);
      assert.equal(await redis.type('stock'), 'string');
      await runCollector(redis, DAY_MS + 60_000);
      assert.match((await redis.lindex('stock', 0))!, /"cache":true/);
      assert.deepEqual([await counterOn(redis).total(), await redis.pexpiretime('stock')], [60, 5e12]);
      await redis.set('stock', 0);
      assert.equal(await counterOn(redis).total(), 0);
    },
  );

  test.standalone('a conversion loses and repeats nothing of a call under way', async (deployment) => {
    const { redis } = deployment;
    const setUp = () => storeOldCounter(redis, 20).then(() => counterOn(redis).total());
    const convert = () => endGrace(redis).then(() => counterOn(redis).total());
    const totalIs = (due: number) => async () => assert.equal(await counterOn(redis).total(), due);
    await atEveryStep(deployment, setUp, (client) => counterOn(client).add(9), convert, totalIs(69));
    await atEveryStep(deployment, setUp, (client) => counterOn(client).take(50), convert, totalIs(10));
  });

  test.standalone(
    'a client that may only read gets the count of an old or an ended counter',
    async (deployment) => {
      const { redis } = deployment;
      const reader = counterOn(await deployment.connectAs('~* +@all -@write'));
      await storeOldCounter(redis);
      assert.equal(await reader.total(), 40);
      await counterOn(redis).add(1);
      await redis.del('stock');
      assert.equal(await reader.total(), 0);
    },
  );

  test.extended.standalone(
    'a user who is denied any one command is told so, and changes no count',
    async (deployment) => {
      const setUps = {
        integer: (redis: Redis) => redis.set('stock', 60),
        'one bucket': (redis: Redis) => new ShardedCounter(redis, 'stock').add(60),
        spread: (redis: Redis) => counterOn(redis).add(60),
        old: (redis: Redis) => storeOldCounter(redis, 20),
        due: async (redis: Redis) => {
          await storeOldCounter(redis, 20);
          await counterOn(redis).total();
          await endGrace(redis);
        },
      };
      const calls: [(counter: ShardedCounter) => Promise<unknown>, number][] = [
        [(counter) => counter.total(), 0],
        [(counter) => counter.add(9), 9],
        [(counter) => counter.take(1), -1],
        [(counter) => counter.take(50), -50],
      ];
      const commands = `decrby exists get getrange hdel hget hincrby hmget hset hsetnx incrby lindex pexpire pexpireat
      pexpiretime pttl rpush sadd set sismember srem type unlink zadd zrangebyscore zremrangebyscore zscore`;
      for (const command of commands.split(/\s+/)) {
        for (const [form, setUp] of Object.entries(setUps)) {
          for (const [call, change] of calls) {
            const admin = neverCollecting(deployment.connect());
            const user = neverCollecting(await deployment.connectAs(`~* +@all -${command}`));
            // A user who may not write the index would warn of that each time.
            listerOf(connectionOf(user)).isOff = true;
            await admin.flushall();
            await setUp(admin);
            await admin.pexpireat('stock', 5e12);
            let due = 60;
            try {
              await call(counterOn(user));
              due += change;
            } catch (error: any) {
              assert.match(`${error.code} ${error.message}`, /^REDIS_ERROR .*(NOPERM|can't run|ACL)/);
            }
            const left = [await counterOn(admin).total(), await admin.pexpiretime('stock')];
            assert.deepEqual([command, form, ...left], [command, form, due, 5e12]);
            await Promise.all([admin.quit(), user.quit()]);
          }
        }
      }
      const denied = counterOn(await deployment.connectAs('~* +@all -rpush'), 'other');
      await rejects(denied.add(5), 'REDIS_ERROR', /may not run RPUSH.*Grant it by ACL/);
    },
  );

  test.cluster("one client's concurrent takes share the read of the key", async (deployment) => {
    const counter = counterOn(deployment.redis);
    await counter.add(3000);
    const calls = await commandsDuring(deployment, () =>
      Promise.all(Array.from({ length: 200 }, () => counter.take())),
    );
    assert.deepEqual([calls.decrby, calls.lindex], [200, 1]);
  });

  test.on(
    startCluster,
    "without the key's node, takes go on until the deadline and no longer",
    async (deployment) => {
      const { redis } = deployment;
      const counter = counterOn(redis);
      await counter.add(3000);
      const holders = await deployment.onPrimaries((admin) => admin.keys('stock'));
      const { process: node } = deployment.servers[holders.findIndex((keys) => keys.length > 0)]!;
      await redis.pexpire('stock', 1500);
      const expiresAt = performance.now() + 1500;
      await counter.total();

      node.kill('SIGSTOP');
      const early: Promise<boolean>[] = [];
      const late: Promise<boolean>[] = [];
      let sold = 0;
      await until('some takes were made after the deadline', () => {
        const take = counter.take();
        if (performance.now() > expiresAt) late.push(take);
        else early.push(take.finally(() => sold++));
        return late.length === 10;
      }).finally(() => node.kill('SIGCONT'));
      assert.ok(sold > 0);
      assert.deepEqual(new Set(await Promise.all(late)), new Set([false]));
      await Promise.all(early);
    },
  );
});
