import assert from 'node:assert/strict';
import { cleanupKey, diagnoseKey, keyStatus, repairKey, scanKeys, ShardedHash } from '../../src';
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

  test.standalone('status warns of a shard that has lost only its data', async (deployment) => {
    const { redis, url } = deployment;
    await new ShardedHash(redis, 'h', { shards: 6 }).hset(fields(600));
    assert.doesNotMatch((await cli(url, 'status', 'h')).stdout, /warning/);
    await redis.del((await shardKeys(deployment, 'h', 3)).data);
    assert.match((await cli(url, 'status', 'h')).stdout, /a shard is empty beside full ones/);
  });
});
