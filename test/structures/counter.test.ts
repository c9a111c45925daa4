import assert from 'node:assert/strict';
import { ShardedCounter } from '../../src';
import { sum } from '../../src/quantities';
import { digest, rejects } from '../support/data';
import { startProxy } from '../support/proxy';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
import { until } from '../support/wait';

suite('ShardedCounter', (test) => {
  test.cluster('spreads over the primaries, never oversells, and sells the last one', async (deployment) => {
    const { redis } = deployment;
    const counters = [{}, { buckets: 9 }, {}].map(
      (options) => new ShardedCounter(deployment.connect(), 'stock', options),
    );
    assert.deepEqual(
      [await counters[1]!.take(), await counters[1]!.total(), await deployment.keys()],
      [false, 0, []],
    );
    await redis.set('stock', 10);
    await counters[0]!.add(90);
    assert.deepEqual(
      await deployment.onPrimaries(
        async (admin) => (await admin.keys('stock*')).filter((key) => key.includes('bucket')).length,
      ),
      [1, 1, 1],
    );

    const takes = await Promise.all(Array.from({ length: 300 }, (_, at) => counters[at % 3]!.take()));
    assert.deepEqual([takes.filter(Boolean).length, await counters[1]!.total()], [100, 0]);
    for (let round = 0; round < 10; round++)
      assert.equal(await counters[0]!.add().then(() => counters[1]!.take()), true);

    await counters[0]!.add(9);
    assert.deepEqual(
      [await counters[1]!.take(10), await counters[1]!.take(8), await counters[1]!.total()],
      [false, true, 1],
    );
    await counters[0]!.add(29);
    const sold = (
      await Promise.all(Array.from({ length: 20 }, (_, at) => counters[at % 3]!.take(11)))
    ).filter(Boolean).length;
    assert.ok(sold <= 2 && (await counters[0]!.total()) === 30 - sold * 11);
    await counters[0]!.clear();
    assert.equal(await counters[2]!.total(), 0);
  });

  test.standalone('a take or an add that ioredis resends applies once', async (deployment) => {
    const proxy = await startProxy(deployment.site.ports[0]!);
    const counter = new ShardedCounter(
      deployment.connect({ port: proxy.port, retryStrategy: () => 1 }),
      'stock',
    );
    for (const [at, call] of [() => counter.add(5), () => counter.take(2), () => counter.take(3)].entries()) {
      proxy.losesReplyTo = (request) => proxy.repliesLost === at && request.includes(':once.');
      assert.notEqual(await call(), false);
      assert.deepEqual([proxy.repliesLost, await counter.total()], [at + 1, [5, 3, 0][at]]);
    }
    proxy.close();
  });

  test.cluster('it counts in full after a flush, and a key with a TTL expires whole', async (deployment) => {
    const { redis } = deployment;
    const totalOf = (key: string) => new ShardedCounter(deployment.connect(), key).total();
    const counter = new ShardedCounter(redis, 'stock');
    await counter.add(99);
    await deployment.onPrimaries((admin) => admin.flushall());
    await counter.add(99);
    await redis.set('brief', 100, 'EX', 1000);
    await new ShardedCounter(redis, 'brief').add(99);
    assert.deepEqual([await totalOf('stock'), await totalOf('brief')], [99, 199]);
    assert.ok((await redis.ttl('brief')) > 900);
    await redis.pexpire('brief', 0);
    assert.equal(await totalOf('brief'), 0);
  });

  test.standalone('a take sees an add that had to wait for its turn', async (deployment) => {
    const { redis } = deployment;
    const counter = new ShardedCounter(redis, 'stock', { buckets: 2 });
    await counter.add(0);
    // It holds the connection up for longer than the buckets stay known.
    const stall = redis.blpop('nothing', 1.1);
    const [, , , isTaken] = await Promise.all([stall, counter.total(), counter.add(1), counter.take(1)]);
    assert.equal(isTaken, true);
  });

  test.standalone('refuses bad amounts, and a key that is no count', async (deployment) => {
    const { redis } = deployment;
    await redis.mset('text', 'keep', 'debt', -5);
    const before = await digest(deployment);
    const counter = new ShardedCounter(redis, 'stock');
    for (const amount of [-1, 1.5, NaN])
      for (const call of ['add', 'take'] as const) await rejects(counter[call](amount), 'INVALID_ARGUMENT');
    for (const call of ['add', 'total', 'clear'] as const)
      await rejects(new ShardedCounter(redis, 'text')[call](), 'INVALID_VALUE');
    await rejects(new ShardedCounter(redis, 'debt', { buckets: 2 }).add(4), 'INVALID_VALUE');
    assert.deepEqual(await digest(deployment), before);
  });

  test.cluster(
    'a take that stops at any step loses no stock, and hides none from others',
    async (deployment) => {
      const other = new ShardedCounter(deployment.redis, 'stock');
      let stoppedHalfway = 0;
      // A take visits the buckets in a random order, so one pass over its steps may not stop inside a transfer.
      for (let steps = 1, isOver = false; !isOver || stoppedHalfway === 0; steps = isOver ? 1 : steps + 1) {
        await other.clear().then(() => other.add(9));
        const take = new Stepper(deployment.connect(), (client) =>
          new ShardedCounter(client, 'stock').take(8),
        );
        await take.step(steps);
        const total = await other.total();
        isOver = total === 1;
        const inBuckets = await Promise.all(
          (await deployment.keys('stock*'))
            .filter((key) => key.includes('bucket'))
            .map((key) => deployment.redis.get(key)),
        );
        if (sum(inBuckets.map(Number)) < total) stoppedHalfway++;
        assert.equal(total, isOver ? 1 : 9);
        if (steps % 2) for (let left = total; left > 0; left--) assert.equal(await other.take(), true);
        else assert.equal(await other.take(total), true);
        // The stopped take wakes up after its stock is sold.
        assert.deepEqual([await take.finish(), await other.total(), await other.take()], [isOver, 0, false]);
      }
    },
  );

  test.cluster('rival takes that gather sell all that can be sold', async (deployment) => {
    const counters = [1, 2, 3, 4].map(
      () => new ShardedCounter(deployment.connect(), 'stock', { buckets: 7 }),
    );
    for (let round = 0; round < 10; round++) {
      await counters[0]!.clear().then(() => counters[0]!.add(35));
      const takes = await Promise.all(Array.from({ length: 12 }, (_, at) => counters[at % 4]!.take(11)));
      assert.deepEqual([takes.filter(Boolean).length, await counters[1]!.total()], [3, 2]);
    }
  });

  test.both('records of calls go once the calls are answered', async (deployment) => {
    const { redis } = deployment;
    await Promise.all(Array.from({ length: 200 }, (_, at) => new ShardedCounter(redis, `c:${at}`).add(3)));
    await until('none is left', async () => (await deployment.keys('*:once.*')).length === 0);
  });

  test.both(
    'cannot be pushed past the largest safe integer, and can be cleared from there',
    async (deployment) => {
      const { redis } = deployment;
      const counter = new ShardedCounter(redis, 'big');
      for (let round = 0; round < 3; round++) {
        await counter.add(Number.MAX_SAFE_INTEGER);
        for (const one of [counter, new ShardedCounter(deployment.connect(), 'big')])
          await rejects(one.add(5), 'INVALID_VALUE', /largest safe integer/);
        assert.deepEqual(
          [
            await counter.total(),
            await counter.take(Number.MAX_SAFE_INTEGER - 1),
            await counter.take(),
            await counter.take(),
          ],
          [Number.MAX_SAFE_INTEGER, true, true, false],
        );
      }
      await redis.set('big', '9007199254740999');
      await rejects(counter.total(), 'INVALID_VALUE', /clear it/);
      assert.equal(await counter.clear().then(() => counter.total()), 0);
    },
  );

  test.both(
    'simultaneous huge adds never pass the limit, and a refused one applies nothing',
    async (deployment) => {
      const counters = [1, 2, 3].map(() => new ShardedCounter(deployment.connect(), 'big', { buckets: 4 }));
      const huge = 2 ** 52 - 1;
      for (const counter of counters) await counter.add(0);
      // Two huge adds and one small one fill it exactly.
      const amounts = [huge, 1, huge, huge, 1, huge, 1, huge, 1];
      for (let round = 0; round < 5; round++) {
        const outcomes = await Promise.allSettled(amounts.map((amount, at) => counters[at % 3]!.add(amount)));
        for (const outcome of outcomes)
          if (outcome.status === 'rejected') assert.equal(outcome.reason.code, 'INVALID_VALUE');
        const added = sum(amounts.filter((_, at) => outcomes[at]!.status === 'fulfilled'));
        assert.ok(added >= huge && Number.isSafeInteger(added));
        assert.equal(await counters[0]!.total(), added);
        assert.equal(await counters[1]!.take(added), true);
      }
      await counters[0]!.add(Number.MAX_SAFE_INTEGER - 2);
      const together = await Promise.allSettled([1, 5, 1].map((amount) => counters[0]!.add(amount)));
      assert.deepEqual(
        together.map(({ status }) => status),
        ['fulfilled', 'rejected', 'fulfilled'],
      );
    },
  );
});
