import assert from 'node:assert/strict';
import {
  abortMove,
  BoundedList,
  chunkString,
  cleanupKey,
  deleteKey,
  keyStatus,
  scanKeys,
  ShardedCounter,
  ShardedHash,
} from '../../src';
import { StoredKey } from '../../src/layout/stored-key';
import {
  digest,
  evict,
  fields,
  fillHash,
  halfSplit,
  keysWithoutTtl,
  manifestOf,
  rejects,
  split,
  SPREAD,
} from '../support/data';
import { startProxy } from '../support/proxy';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const EVICTING = ['maxmemory', '100mb', 'maxmemory-policy', 'allkeys-lru'];

suite('eviction', (test) => {
  test.both('one node that may evict is enough to refuse', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 10);
    await deployment.servers.at(-1)!.admin.call('CONFIG', 'SET', ...EVICTING);
    const before = await digest(deployment);
    await rejects(split(redis, 'h', 4), 'MAY_EVICT', /allkeys-lru.*--cache/);
    await rejects(
      new ShardedHash(deployment.connect(), 'new', { shards: 4 }).hset('f', 'v'),
      'MAY_EVICT',
      /cache: true/,
    );
    assert.deepEqual(await digest(deployment), before);
    assert.equal(await new ShardedHash(redis, 'plain').hset('f', 'v'), 1);
  });

  test.standalone('a volatile policy refuses nothing, nor does any with no limit', async (deployment) => {
    const { redis } = deployment;
    await Promise.all(['a', 'b', 'ttl'].map((key) => fillHash(redis, key, 10)));
    await redis.expire('ttl', 100);
    await deployment.configure('maxmemory', '100mb', 'maxmemory-policy', 'volatile-lru');
    for (const key of ['a', 'ttl']) assert.equal((await split(redis, key, 4)).shards, 4);
    await deployment.configure('maxmemory', 0, 'maxmemory-policy', 'allkeys-lru');
    await split(redis, 'b', 4);
  });

  test.both('a cache puts back an evicted manifest, and goes whole with its fence', async (deployment) => {
    const { redis } = deployment;
    await deployment.configure(...EVICTING);
    const contents = await fillHash(redis, 'h', 100);
    await split(redis, 'h', 4, { cache: true });
    await redis.del(StoredKey.of(redis, 'h').names.manifest);
    const hash = new ShardedHash(deployment.connect(), 'h');
    assert.deepEqual(await hash.hgetall(), contents);
    await redis.del('h');
    assert.deepEqual(await hash.hgetall(), {});
    // A reload beside the call may be the one that frees it.
    await until('all that is left has a TTL', async () => (await keysWithoutTtl(deployment)).length === 0);
  });

  test.standalone(
    'under a volatile policy a key with a TTL is evicted whole, and cleanup frees the rest',
    async (deployment) => {
      const { redis } = deployment;
      await deployment.configure('maxmemory', '100mb', 'maxmemory-policy', 'volatile-lru');
      const hash = new ShardedHash(redis, 'h', { shards: 16 });
      await Promise.all([hash.hset(fields(2000)), hash.expire(1000)]);
      assert.deepEqual(await keysWithoutTtl(deployment), (await deployment.keys('h?*')).sort());

      await deployment.configure('maxmemory', 1);
      await until('the key is evicted', async () => (await redis.exists('h')) === 0);
      await deployment.configure('maxmemory', '100mb');
      assert.deepEqual(
        (await scanKeys(redis)).awaitingCleanup.map(({ key }) => key),
        ['h'],
      );
      await cleanupKey(redis, 'h');
      assert.equal(await hash.hlen(), 0);
      await until('all that is left has a TTL', async () => (await keysWithoutTtl(deployment)).length === 0);
    },
  );

  test.standalone(
    'a cache works, and its copy ends, whichever key is evicted during it',
    async (deployment) => {
      const { redis } = deployment;
      for (const role of ['gate', 'frozen', 'touched', 'count', 'manifest', 'progress', '[0-9]']) {
        await new ShardedHash(deployment.connect(), 'h', { ...SPREAD, shards: 2, cache: true }).hset(
          fields(600),
        );
        const runner = await halfSplit(deployment, 'h', 3, SPREAD);
        const hash = new ShardedHash(deployment.connect(), 'h');
        await hash.hset('f1', 'new');
        await redis.del(await deployment.keys(`*:${role}`));
        await hash.hset('f2', 'new');
        assert.equal(await hash.hget('f2'), 'new');
        if (['frozen', '[0-9]'].includes(role)) await rejects(runner.finish(), 'DATA_LOST');
        else await runner.finish();
        const { phase, home } = await manifestOf(redis, 'h');
        assert.deepEqual([phase, home.shards], ['rest', 3]);
        await redis.flushall();
      }
    },
  );

  test.standalone('so does one that is moving in place', async (deployment) => {
    const { redis } = deployment;
    for (const role of ['gate', 'count', 'manifest', 'progress', '[0-9]']) {
      await new ShardedHash(deployment.connect(), 'h', { shards: 2, cache: true }).hset(fields(2000));
      const runner = await halfSplit(deployment, 'h', 3);
      await runner.stepUntil(async () => (await deployment.keys('*:count')).length);
      const hash = new ShardedHash(deployment.connect(), 'h');
      await hash.hset('f1', 'new');
      await evict(deployment, await deployment.keys(`*:${role}`));
      await hash.hset('f2', 'new');
      assert.equal(await hash.hget('f2'), 'new');
      if (role === '[0-9]') await rejects(runner.finish(), 'DATA_LOST');
      else await runner.finish();
      const { phase, home } = await manifestOf(redis, 'h');
      assert.deepEqual([phase, home.shards, await hash.hlen()], ['rest', 3, role === '[0-9]' ? 1 : 2000]);
      await redis.flushall();
    }
  });

  test.standalone('a key stays a cache until it is plain again', async (deployment) => {
    const { redis } = deployment;
    await deployment.configure(...EVICTING);
    await fillHash(redis, 'h', 10);
    await split(redis, 'h', 4, { cache: true });
    await split(redis, 'h', 2);
    await split(redis, 'h', 1);
    await rejects(split(redis, 'h', 4), 'MAY_EVICT');
  });

  test.standalone('a cache keeps working while Redis really evicts', async (deployment) => {
    const { redis } = deployment;
    const hash = new ShardedHash(redis, 'h', { shards: 8, cache: true });
    await hash.hset(fields(100));
    await split(redis, 'h', 4);
    const used = Number(await deployment.servers[0]!.info('used_memory'));
    // Valkey frees evicted keys in the background by default, and refuses the flood while that lags.
    await deployment.configure('lazyfree-lazy-eviction', 'no');
    await deployment.configure('maxmemory', used + 3_000_000, 'maxmemory-policy', 'allkeys-random');
    for (let round = 0; round < 25; round++) {
      await Promise.all(
        Array.from({ length: 50 }, (_, index) => redis.set(`flood:${round}:${index}`, 'x'.repeat(20_000))),
      );
      const fresh = new ShardedHash(deployment.connect(), 'h', { shards: 8, cache: true });
      await fresh.hset('f', round);
      assert.ok([String(round), null].includes(await fresh.hget('f')));
    }
    assert.ok(Number(await deployment.servers[0]!.info('evicted_keys')) > 500);
    await deployment.configure('maxmemory', 0);
    await new ShardedHash(deployment.connect(), 'h', { shards: 8, cache: true }).hset('f', 'v');
    assert.equal((await keyStatus(redis, 'h')).cache, true);
  });

  test.standalone(
    "a policy of an unknown name is refused, in an imitation of a service's INFO",
    async (deployment) => {
      await fillHash(deployment.redis, 'h', 10);
      const proxy = await startProxy(deployment.site.ports[0]!);
      proxy.editsReply = (reply) => reply.replace('policy:noeviction', 'policy:optimistic');
      const redis = deployment.connect({ port: proxy.port });
      await rejects(split(redis, 'h', 4), 'MAY_EVICT', /optimistic/);
      await rejects(new ShardedHash(redis, 'new', { shards: 4 }).hset('f', 'v'), 'MAY_EVICT');
      proxy.close();
    },
  );

  test.newer('Redis 8', 'the policies of newer servers are known', async (deployment) => {
    await fillHash(deployment.redis, 'h', 10);
    await deployment.configure('maxmemory', '100mb', 'maxmemory-policy', 'allkeys-lrm');
    await rejects(split(deployment.redis, 'h', 4), 'MAY_EVICT');
    await deployment.configure('maxmemory-policy', 'volatile-lrm');
    assert.equal((await split(deployment.redis, 'h', 4)).shards, 4);
  });

  test.standalone('a counter with several buckets is refused too', async (deployment) => {
    const { redis } = deployment;
    await deployment.configure(...EVICTING);
    await rejects(new ShardedCounter(redis, 'c', { buckets: 8 }).add(8), 'MAY_EVICT', /cache: true/);
    assert.deepEqual(await deployment.keys(), []);
    await new ShardedCounter(redis, 'one').add(8);
    await new ShardedCounter(redis, 'c', { buckets: 8, cache: true }).add(8);
  });

  test.standalone("the text 'false' turns nothing on", async ({ redis }) => {
    const no: any = 'false';
    for (const call of [
      () => new ShardedHash(redis, 'h', { cache: no }),
      () => new ShardedHash(redis, 'h', { assumeNoEviction: no }),
      () => new ShardedCounter(redis, 'c', { cache: no }),
      () => new BoundedList(redis, 'l', { max: 1, unique: no }),
      () => split(redis, 'h', 2, { cache: no }),
      () => split(redis, 'h', 2, { allowDirectCalls: no }),
      () => chunkString({ key: 'k', cache: no }),
      () => deleteKey(redis, 'h', { purge: no }),
      () => abortMove(redis, 'h', { ignoreReplicas: no }),
    ])
      await rejects(call, 'INVALID_ARGUMENT', /must be true or false/);
  });
});
