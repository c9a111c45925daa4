import assert from 'node:assert/strict';
import {
  ChunkedString,
  deleteKey,
  findHotKeys,
  HotCache,
  keyStatus,
  ShardedCounter,
  ShardedHash,
  SplitObject,
} from '../../src';
import { keysBesideIndex } from '../support/collecting';
import { cli } from '../support/cli';
import { commandsDuring, fillHash, halfSplit, rejects, split } from '../support/data';
import type { Deployment } from '../support/deployment';
import { suite } from '../support/suite';
import { until } from '../support/wait';

async function under<T>(traffic: () => Promise<unknown>, work: () => Promise<T>) {
  let isOver = false;
  const load = (async () => {
    while (!isOver) await traffic();
  })();
  return work().finally(() => ((isOver = true), load));
}

/** A server that has HOTKEYS answers with it, so the other sources are tested as a user who may not call it. */
async function withoutHotkeys(deployment: Deployment, rules = '') {
  const [known] = (await deployment.redis.call('COMMAND', 'INFO', 'hotkeys')) as unknown[];
  const username = await deployment.addUser(`~* &* +@all ${known ? '-hotkeys' : ''} ${rules}`);
  return {
    url: deployment.url.replace('//', `//${username}:secret@`),
    redis: deployment.connect({ username, password: 'secret' }),
  };
}

suite('keyshard hot', (test) => {
  test.cluster(
    'MONITOR tells reads from writes, with shares and the command mix, and then stops',
    async (deployment) => {
      const { redis, url } = await withoutHotkeys(deployment);
      const odd = Buffer.from('a" "\\\n\xff', 'latin1');
      const traffic = () =>
        Promise.all([
          redis.get('read'),
          redis.get('read'),
          redis.get('read'),
          redis.set(odd, 'stored-secret'),
        ]);
      const { code, stdout } = await under(traffic, () =>
        cli(url, 'hot', '--monitor', 0.5, '--max-rate', 10, '--json'),
      );
      const { sources, hotKeys, nodes, commands } = JSON.parse(stdout);
      assert.deepEqual(
        [code, sources, hotKeys.length, nodes.length, commands[0].name],
        [1, ['MONITOR'], 2, 3, 'GET'],
      );
      assert.deepEqual(
        [hotKeys[0].key, hotKeys[0].writesPerSecond, hotKeys[1].keyBase64, hotKeys[1].readsPerSecond],
        ['read', 0, odd.toString('base64'), 0],
      );
      assert.ok(
        hotKeys[0].shareOfNode > 0.7 &&
          Math.max(...nodes.map(({ share }: any) => share)) > 0.7 &&
          !stdout.includes('stored-secret'),
      );
      await findHotKeys(redis, { monitorMs: 50 });
      await until(
        'no monitor is left',
        async () => !/flags=O/.test((await deployment.onPrimaries((admin) => admin.client('LIST'))).join()),
      );
      await rejects(findHotKeys(redis, { monitorMs: 30_001 }), 'INVALID_ARGUMENT', /30,000/);
    },
  );

  test.both(
    'uses LFU counters and HotCache reports, and neither MONITOR nor CONFIG SET',
    async (deployment) => {
      const { redis } = await withoutHotkeys(deployment);
      await deployment.configure('maxmemory-policy', 'volatile-lfu');
      await Promise.all([redis.set('popular', 'a'), redis.set('quiet', 'b')]);
      await Promise.all(Array.from({ length: 3000 }, () => redis.get('popular')));
      const cache = new HotCache(deployment.connect(), 'product', { load: () => 1, localTtlMs: 0 });
      const calls = await commandsDuring(deployment, async () => {
        const { sources, hotKeys } = await under(
          () => cache.get('888'),
          () => findHotKeys(redis, { windowMs: 1800 }),
        );
        assert.deepEqual(
          [sources, hotKeys[0]!.key, hotKeys[0]!.cacheReadsPerSecond! > 10],
          [['LFU counters', 'HotCache reports'], 'product:888', true],
        );
        assert.deepEqual(
          hotKeys.filter(({ partOf, lfuCounter }) => !partOf && lfuCounter).map(({ key }) => key),
          ['popular'],
        );
      });
      assert.deepEqual([calls.monitor, calls['config|set']], [undefined, undefined]);
    },
  );

  test.standalone('says what is blocked', async (deployment) => {
    await deployment.configure('maxmemory-policy', 'volatile-lfu');
    await deployment.redis.set('key', 1);
    const { url } = await withoutHotkeys(deployment, '-monitor -object');
    const { code, stdout } = await cli(url, 'hot', '--monitor', 0.1, '--window', 0.1);
    assert.match(stdout, /Nodes[^]*MONITOR is blocked[^]*LFU counters were not read[^]*No source/);
    assert.equal(code, 0);
  });
});

suite('keyshard delete', (test) => {
  test.both('removes every type, at once or in batches', async (deployment) => {
    const { redis } = deployment;
    const items = Array.from({ length: 3000 }, (_, at) => `i${at}`);
    for (const batches of [false, true]) {
      await Promise.all([
        fillHash(redis, 'hash', 3000),
        redis.sadd('set', items),
        redis.zadd('zset', ...items.flatMap((item) => [1, item])),
        redis.rpush('list', ...items),
        redis.eval(`for i = 1, 3000 do redis.call('XADD', KEYS[1], '*', 'a', i) end`, 1, 'stream'),
        redis.set('string', 'x'),
        new SplitObject(redis, 'object', { hot: ['a'] }).set(1, { a: 1, b: 2 }),
        new ChunkedString(redis, 'chunked').set('x'.repeat(700_000)),
        new ShardedCounter(deployment.connect(), 'counter', { buckets: 4 }).add(8),
      ]);
      const calls = await commandsDuring(deployment, async () => {
        for (const key of [
          'hash',
          'set',
          'zset',
          'list',
          'stream',
          'string',
          'object:1',
          'chunked',
          'counter',
        ])
          assert.deepEqual(await deleteKey(redis, key, { batches, purge: key === 'counter' }), {
            key,
            deleted: true,
          });
      });
      assert.deepEqual(
        [
          await keysBesideIndex(deployment).then((keys) => keys.filter((key) => !key.includes(':once.'))),
          calls.del,
        ],
        // This one belongs to the prefix, not to the object.
        [['object:{10315}:ks:form'], undefined],
      );
      for (const command of ['hdel', 'srem', 'zrem', 'ltrim', 'xtrim'])
        assert.equal((calls[command] ?? 0) > 5, batches, command);
    }
    assert.equal((await deleteKey(redis, 'none')).deleted, false);
    const counter = new ShardedCounter(deployment.connect(), 'stock', { buckets: 4 });
    await counter
      .add(8)
      .then(() => deleteKey(redis, 'stock'))
      .then(() => counter.add(100));
    assert.equal(await new ShardedCounter(redis, 'stock').total(), 100);
  });

  test.both(
    'deletes a sharded key, even mid-move, and --purge leaves nothing to expire',
    async (deployment) => {
      const { redis, url } = deployment;
      await fillHash(redis, 'h', 2000);
      await redis.expire('h', 1000);
      await split(redis, 'h', 4);
      const runner = await halfSplit(deployment, 'h', 8);
      const client = new ShardedHash(deployment.connect(), 'h');
      await client.hset('during', 1);
      assert.equal((await cli(url, 'delete', 'h')).code, 2);
      assert.equal((await cli(url, 'delete', 'h', '--batches', '--yes')).code, 0);
      await rejects(runner.finish(), 'KEY_NOT_FOUND', /deleted/);
      await client.hset('after', 1);
      const { shards, copiesAwaitingCleanup } = await keyStatus(redis, 'h');
      assert.deepEqual(
        [
          await client.hgetall(),
          await client.ttl(),
          shards,
          copiesAwaitingCleanup,
          await deployment.keys('*:frozen'),
        ],
        [{ after: '1' }, -1, 4, 0, []],
      );

      await redis.del('h');
      assert.equal((await cli(url, 'delete', 'h', '--purge', '--yes')).code, 0);
      assert.deepEqual(await deployment.keys(), []);
    },
  );
});
