import assert from 'node:assert/strict';
import type { Redis } from 'ioredis';
import { withSharding } from '../../src';
import { fillHash, halfSplit, manifestOf, split } from '../support/data';
import { withProxy } from '../support/keyshard-proxy';
import { suite } from '../support/suite';
import { fillSet, LAYOUTS, SHARDED, Twins } from './twins';

type Change = (client: Redis, key: string) => Promise<unknown>;

const CHANGES: Change[] = [
  (client, key) => client.scard(key),
  (client, key) => client.sadd(key, 'new'),
  (client, key) => client.sadd(key, 'new'),
  (client, key) => client.srem(key, 'absent', 'absent too'),
  (client, key) => client.srem(key, 'm1'),
  (client, key) => client.sadd(`${key}:other`, 'x'),
  (client, key) => client.smove(key, `${key}:other`, 'm2'),
  (client, key) => client.multi().sadd(key, 'newer').scard(key).exec(),
  (client, key) => client.eval('return redis.call("SADD", KEYS[1], "newest")', 1, key),
  (client, key) => client.eval('return redis.call("SCARD", KEYS[1])', 1, key),
  (client, key) => client.expire(key, 1000),
  (client, key) => client.persist(key),
  (client, key) => client.del(key),
  (client, key) => client.sadd(key, 'again'),
];

suite('WATCH on shards that are together', (test) => {
  for (const [when, layout] of LAYOUTS) {
    test.both(`a transaction is aborted exactly when Redis would abort it, ${when}`, async (deployment) => {
      const twins = new Twins(deployment);
      await twins.make('tags', layout, fillSet(600));
      const other = withSharding(deployment.connect(), { keys: [`${SHARDED}*`] });
      for (const change of CHANGES) {
        await twins.agree(async (client, start) => {
          await client.watch(`${start}tags`, '{t}unrelated');
          await change(other, `${start}tags`);
          return [String(change), await client.multi().scard(`${start}tags`).set('{t}done', 1).exec()];
        });
      }
    });
  }

  test.both('no step of a move aborts a transaction', async (deployment) => {
    await fillHash(deployment.redis, 'cart', 3000);
    const runner = await halfSplit(deployment, 'cart', 8, { together: true });
    const client = withSharding(deployment.connect(), { keys: ['cart'] });
    const { target } = await manifestOf(deployment.redis, 'cart');
    const moved = async () => {
      const shards = await deployment.keys(`*:${target.id}:?`);
      return (await Promise.all(shards.map((shard) => deployment.redis.hlen(shard)))).join();
    };
    await client.watch('cart');
    const before = await moved();
    await runner.stepUntil(async () => (await moved()) !== before);
    assert.deepEqual(await client.multi().hset('cart', 'f1', 'mine').exec(), [[null, 0]]);
    await runner.finish();
  });

  test.both('retry loops lose no update through a split and a merge', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'cart', 5000);
    await withProxy(deployment.url, ['--keys', 'cart'], async (proxy) => {
      const clients = [
        proxy.connect(),
        ...[1, 2].map(() => withSharding(deployment.connect(), { keys: ['cart'] })),
      ];
      let isMoving = true;
      let done = 0;
      const keepAdding = async (client: Redis) => {
        while (isMoving) {
          await client.watch('cart');
          const old = Number(await client.hget('cart', 'n'));
          if (
            await client
              .multi()
              .hset('cart', 'n', old + 1)
              .exec()
          )
            done++;
        }
      };
      const move = async () => {
        for (const shards of [16, 3, 1]) await split(redis, 'cart', shards, { together: true });
      };
      await Promise.all([...clients.map(keepAdding), move().finally(() => (isMoving = false))]);
      assert.ok(done > 0);
      assert.equal(await redis.hget('cart', 'n'), String(done));
    });
  });

  test.standalone('thousands of shards are watched, in batches', async (deployment) => {
    await fillHash(deployment.redis, 'cart', 10);
    await split(deployment.redis, 'cart', 3000);
    const [client, other] = [1, 2].map(() => withSharding(deployment.connect(), { keys: ['cart'] })) as [
      Redis,
      Redis,
    ];
    for (const field of ['f1', 'f2', 'f3']) {
      await client.watch('cart');
      await other.hset('cart', field, 'theirs');
      assert.equal(await client.multi().hset('cart', field, 'mine').exec(), null);
    }
  });

  test.cluster(
    'a transaction that is refused or discarded ends the WATCH on its own node',
    async (deployment) => {
      const { redis } = deployment;
      const client = withSharding(deployment.connect(), { keys: ['*:big'] });
      const endings = [
        (tag: string) =>
          assert.rejects(client.multi().hset(`${tag}:big`, 'f1', 1).hlen(`${tag}:big`).exec(), {
            code: 'UNSUPPORTED',
          }),
        () => Promise.all([client.multi({ pipeline: false }), client.discard()]),
      ];
      // One tag for each node.
      for (const tag of ['{a}', '{b}', '{c}']) {
        await fillHash(redis, `${tag}:big`, 10);
        await split(redis, `${tag}:big`, 2, { together: false });
        await client.hlen(`${tag}:big`);
        for (const end of endings) {
          await client.watch(`${tag}:watched`);
          await end(tag);
          await client.exists(`${tag}:big`);
          await redis.incr(`${tag}:watched`);
          assert.deepEqual(await client.multi().set(`${tag}:other`, 1).exec(), [[null, 'OK']], tag);
        }
      }
    },
  );
});
