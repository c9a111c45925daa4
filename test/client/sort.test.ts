import assert from 'node:assert/strict';
import type { Redis } from 'ioredis';
import { withSharding } from '../../src';
import { CLIENTS } from '../support/clients';
import { digest, heldSplit, split } from '../support/data';
import { type Deployment, startCluster } from '../support/deployment';
import { withProxy } from '../support/keyshard-proxy';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';

const KEYS = { keys: ['{t}cart:*'] };
const [IDS, OUT, TOTAL] = ['{t}ids', '{t}out', '{t}cart:*->total'];
const REFUSED = /"\{t\}cart:9" is sharded, and SORT(_RO)? cannot/;

/** Carts 1 to 3 are in the list, and cart 9 is not. */
async function fillCarts(redis: Redis) {
  await redis.rpush(IDS, 1, 2, 3);
  for (const [id, total] of Object.entries({ 1: 30, 2: 10, 3: 20, 9: 5 }))
    await redis.hset(`{t}cart:${id}`, 'total', total);
}

function bothWays(deployment: Deployment, work: (redis: Redis) => Promise<void>) {
  return withProxy(deployment.url, ['--keys', '{t}cart:*'], async (proxy) => {
    await work(withSharding(deployment.connect(), KEYS));
    await work(proxy.connect());
  });
}

const settled = (call: Promise<unknown>) => call.catch((error: Error) => error.message);

async function worksAsRaw(deployment: Deployment) {
  const raw = deployment.redis;
  await fillCarts(raw);
  await raw.sadd('{t}cart:set', 3, 1, 2);
  await split(raw, '{t}cart:9', 4);
  await bothWays(deployment, async (redis) => {
    for (const args of [
      [IDS, 'BY', TOTAL, 'GET', '#', 'GET', TOTAL, 'GET', '{t}cart:*->absent'],
      [IDS, 'by', TOTAL, 'DESC', 'LIMIT', 0, 2, 'STORE', OUT],
      [IDS, 'GET', TOTAL, 'BOGUS'],
      [IDS, 'GET', '*'],
      ['{t}absent', 'BY', TOTAL],
      ['{t}cart:1', 'BY', TOTAL],
      ['{t}cart:set', 'BY', 'nosort'],
      ['{t}cart:set', 'GET', TOTAL],
    ] as (string | number)[][]) {
      assert.deepEqual(
        await settled(redis.call('sort', ...args)),
        await settled(raw.call('sort', ...args)),
        args.join(' '),
      );
      if (args.includes('nosort') || args.includes('*')) continue;
      const inTransaction = async (client: Redis) =>
        (await client
          .multi()
          .llen(IDS)
          .call('SORT', ...args)
          .exec())!.map(([error, reply]) => error?.message ?? reply);
      const expected = [3, await settled(raw.call('sort', ...args))];
      assert.deepEqual(await inTransaction(redis), expected, args.join(' '));
    }
  });
}

async function readsShardedKeys(deployment: Deployment) {
  const raw = deployment.redis;
  await fillCarts(raw);
  await raw.rpush(IDS, 9);
  const runner = await heldSplit(deployment, '{t}cart:9', 4);
  await bothWays(deployment, async (redis) => {
    const before = await digest(deployment);
    for (const name of ['SORT', 'SORT_RO']) {
      for (const options of [
        ['BY', TOTAL],
        ['get', Buffer.from(TOTAL)],
        ['GET', '{t}cart:*'],
      ]) {
        await assert.rejects(
          redis
            .multi()
            .set(OUT, 1)
            .call(name, IDS, ...options)
            .exec(),
          REFUSED,
        );
      }
    }
    assert.deepEqual(await digest(deployment), before);
    assert.deepEqual(await redis.sort(IDS, 'LIMIT', 0, 2, 'GET', TOTAL), ['30', '10']);
    assert.deepEqual(await redis.sort(IDS, 'BY', TOTAL), ['9', '2', '3', '1']);
    assert.deepEqual(await redis.call('SORT_RO', IDS, 'get', Buffer.from(TOTAL)), ['30', '10', '20', '5']);
    assert.deepEqual(await redis.sort(IDS, 'GET', '{t}cart:*'), [null, null, null, null]);

    // Only the transaction itself leads the sort to the key.
    const results = await redis.multi().rpush(OUT, 9).sort(OUT, 'GET', TOTAL).del(OUT).exec();
    assert.match(results![1]![0]!.message, REFUSED);
  });
  await runner.finish();
}

suite('SORT with patterns', (test) => {
  const onCluster = (binary: any) => startCluster({}, binary);
  test.both('it works as with ioredis while it reads no sharded key', worksAsRaw);
  test.newer('Redis 8', 'on a cluster it works while it reads no sharded key', worksAsRaw, onCluster);
  test.standalone('it reads a sharded key, except in a transaction', readsShardedKeys);
  test.newer('Valkey 9', 'on a cluster it does so too', readsShardedKeys, onCluster);

  test.standalone('it keeps its place among calls that are not awaited', async (deployment) => {
    for (const [title, library, options] of CLIENTS) {
      const redis = withSharding(deployment.connect(options, library), { ...KEYS, shards: 4 });
      await deployment.redis.flushall();
      await redis.rpush(IDS, 1);
      const sort = () => redis.sort(IDS, 'GET', TOTAL);
      const [before, , during, , after] = await Promise.all([
        sort(),
        redis.hset('{t}cart:1', 'total', 1),
        sort(),
        redis.hdel('{t}cart:1', 'total'),
        sort(),
      ]);
      assert.deepEqual([before, during, after], [[null], ['1'], [null]], title);
    }
  });

  test.standalone('it shares a transaction with a WATCH and with a sharded key', async (deployment) => {
    await fillCarts(deployment.redis);
    await split(deployment.redis, '{t}cart:9', 4);
    await bothWays(deployment, async (redis) => {
      for (const isChanged of [true, false]) {
        await redis.hget('{t}cart:9', 'total');
        await redis.watch(OUT);
        if (isChanged) await deployment.redis.set(OUT, 1);
        const results = await redis.multi().hget('{t}cart:9', 'total').sort(IDS, 'BY', TOTAL).exec();
        assert.deepEqual(
          results?.map(([, reply]) => reply),
          isChanged ? undefined : ['5', ['2', '3', '1']],
        );
      }
    });
  });

  test.standalone('it sees a long list as it was at one instant', async (deployment) => {
    const { redis } = deployment;
    await fillCarts(redis);
    await split(redis, '{t}cart:9', 4);
    const ids = Array.from({ length: 1200 }, (_, at) => String(at));
    await redis.del(IDS);
    await redis.rpush(IDS, ...ids);
    const sorting = new Stepper(deployment.connect(), (client) =>
      withSharding(client, KEYS).sort(IDS, 'GET', '#', 'GET', TOTAL),
    );
    // A rotation keeps the elements, and shifts them all.
    for (let step = 0; step < 40; step++)
      await sorting.step().then(() => redis.lmove(IDS, IDS, 'LEFT', 'RIGHT'));
    const sorted = (await sorting.finish()) as string[];
    assert.deepEqual(
      sorted.filter((_, at) => at % 2 === 0),
      ids,
    );
  });
});
