import assert from 'node:assert/strict';
import {
  ChunkedString,
  cleanupKey,
  diagnoseKey,
  keyStatus,
  repairKey,
  scanKeys,
  ShardedCounter,
  ShardedHash,
  SplitObject,
} from '../../src';
import { StoredKey } from '../../src/layout/stored-key';
import { cli } from '../support/cli';
import { fields, fillHash, manifestOf, rejects, split } from '../support/data';
import type { Deployment } from '../support/deployment';
import { suite } from '../support/suite';

async function shardKeys({ redis }: Deployment, key: string, shard: number) {
  return StoredKey.of(redis, key).names.shardKeys((await manifestOf(redis, key)).home, shard);
}

async function exitCodes({ url }: Deployment, key: string) {
  const commands = [['status', key], ['status'], ['scan'], ['repair', key, '--yes']];
  return Promise.all(commands.map(async (command) => (await cli(url, ...command)).code));
}

async function assertDamaged({ redis }: Deployment, key: string, problem: RegExp) {
  await rejects(keyStatus(redis, key), 'LAYOUT_DAMAGED', problem);
  await rejects(repairKey(redis, key), 'LAYOUT_DAMAGED', problem);
}

suite('shards that are missing', (test) => {
  test.both(
    'a lost shard is reported until its loss is accepted, and an empty one is not',
    async (deployment) => {
      const { redis } = deployment;
      await fillHash(redis, 'moved', 600);
      await split(redis, 'moved', 6).then(() => cleanupKey(redis, 'moved'));
      await new ShardedHash(redis, 'created', { shards: 6 }).hset(fields(600));
      await new ShardedHash(redis, 'sparse', { shards: 6 }).hset('only', 1);
      assert.deepEqual((await scanKeys(redis)).damagedKeys, []);

      for (const key of ['moved', 'created']) {
        const { data, gate } = await shardKeys(deployment, key, 3);
        await redis.del(data, gate);
        // Writes make the shard's data anew, which must not hide the loss.
        await new ShardedHash(redis, key).hset(fields(60));
        await rejects(
          keyStatus(redis, key),
          'LAYOUT_DAMAGED',
          /1 of its 6 shards is missing.*:3".*--accept-delete/,
        );
        await rejects(repairKey(redis, key, { choice: 'restore' }), 'LAYOUT_DAMAGED', /missing/);
        await rejects(split(redis, key, 8), 'LAYOUT_DAMAGED', /missing/);
      }
      assert.deepEqual(await exitCodes(deployment, 'moved'), [1, 1, 1, 1]);
      assert.equal((await scanKeys(redis)).damagedKeys.length, 2);

      for (const key of ['moved', 'created']) await repairKey(redis, key, { choice: 'accept-delete' });
      assert.deepEqual((await scanKeys(redis)).damagedKeys, []);
      assert.equal((await diagnoseKey(redis, 'moved')).damage, null);
    },
  );

  test.standalone(
    'a fence that was copied by itself is not repaired into an empty key',
    async (deployment) => {
      const { redis, url } = deployment;
      await fillHash(redis, 'h', 600);
      await split(redis, 'h', 6);
      const fence = await redis.dumpBuffer('h');
      await redis.flushall();
      await redis.restore('h', 0, fence);
      const { code, stderr } = await cli(url, 'repair', 'h', '--yes');
      assert.deepEqual([code, /none of its 6 shards is here/.test(stderr)], [1, true]);
      await rejects(new ShardedHash(deployment.connect(), 'h').hlen(), 'LAYOUT_DAMAGED');
    },
  );

  test.both(
    'a counter that has lost a bucket is reported, and a bucket not yet used is not',
    async (deployment) => {
      const { redis } = deployment;
      const counter = new ShardedCounter(redis, 'stock', { buckets: 4 });
      const everyBucketAndLedger = '*:[bio][unu][cbt]*';
      for (const lost of ['*bucket.0', '*inbox', '*bucket.2', '*outbox.2', everyBucketAndLedger]) {
        await counter.clear();
        await counter.add(1);
        assert.equal((await diagnoseKey(redis, 'stock')).damage, null);
        await counter.add(100);
        for (const key of await deployment.keys(`stock${lost}`)) await redis.del(key);
        await assertDamaged(deployment, 'stock', /lost at least 1 of its 4 buckets/);
      }
      assert.equal((await scanKeys(redis)).damagedKeys.length, 1);
      await redis.set('stock', 5);
      assert.equal((await diagnoseKey(redis, 'stock')).damage, null);

      await new ShardedCounter(redis, 'cache', { buckets: 4, cache: true }).add(100);
      for (const key of await deployment.keys('cache*bucket*')) await redis.del(key);
      assert.equal((await diagnoseKey(redis, 'cache')).damage, null);
    },
  );

  test.standalone(
    'a string without a chunk and an object without its cold part are reported',
    async (deployment) => {
      const { redis } = deployment;
      await new ChunkedString(redis, 'text', { createAs: 'chunked' }).set('x'.repeat(700_000));
      await redis.del(await deployment.keys('text*:chunk.*.0'));
      await assertDamaged(deployment, 'text', /chunks is gone/);
      assert.deepEqual(await exitCodes(deployment, 'text'), [1, 1, 1, 1]);

      const parts = { deal: { fields: ['deal'], ttlMs: 500_000 } };
      await new SplitObject<any, any, any>(redis, 'p', { hot: ['n'], parts }).set(1, { n: 0, deal: 5 });
      await redis.del(await deployment.keys('p:1*part.deal'));
      assert.equal((await diagnoseKey(redis, 'p:1')).damage, null);
      await redis.del(await deployment.keys('p:1*part.cold'));
      await assertDamaged(deployment, 'p:1', /its cold part is gone/);
    },
  );

  test.standalone('the missing shards of a cache are counted, and are no error', async (deployment) => {
    const { redis, url } = deployment;
    await fillHash(redis, 'h', 600);
    await split(redis, 'h', 4, { cache: true });
    await cleanupKey(redis, 'h');
    await redis.del((await shardKeys(deployment, 'h', 0)).gate);
    assert.equal((await keyStatus(redis, 'h')).missingShards, undefined);
    for (const shard of [0, 1, 2, 3]) {
      const { data, gate } = await shardKeys(deployment, 'h', shard);
      await redis.del(data, gate);
      assert.equal((await keyStatus(redis, 'h')).missingShards, shard + 1);
    }
    const [status, repair] = await Promise.all([cli(url, 'status', 'h'), cli(url, 'repair', 'h')]);
    assert.deepEqual([status.code, repair.code], [0, 0]);
    assert.match(status.stdout, /missing:? +4 of its 4 shards/);
    assert.match(repair.stdout, /is missing 4 shards/);
  });

  test.standalone('status warns of a shard that has lost only its data', async (deployment) => {
    const { redis, url } = deployment;
    await new ShardedHash(redis, 'h', { shards: 6 }).hset(fields(600));
    assert.doesNotMatch((await cli(url, 'status', 'h')).stdout, /warning/);
    await redis.del((await shardKeys(deployment, 'h', 3)).data);
    assert.match((await cli(url, 'status', 'h')).stdout, /a shard is empty beside full ones/);
  });
});
