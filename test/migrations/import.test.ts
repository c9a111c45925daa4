import assert from 'node:assert/strict';
import { deleteKey, keyStatus, ShardedHash, ShardedSet, ShardedSortedSet } from '../../src';
import { digest, fields, rejects } from '../support/data';
import type { Deployment } from '../support/deployment';
import { migrationFolder, migrator } from '../support/migrations';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';

const IMPORT = "importShards({ key: 'key', count: 16, shards: 5 })";

async function shardByHand({ redis }: Deployment) {
  const contents = fields(600);
  await Promise.all(
    Object.entries(contents).map(([field, value], at) => redis.hset(`key:${at % 15}`, field, value)),
  );
  return contents;
}

suite('importShards', (test) => {
  test.both('copies a family, keeps it until cleanup, and can go back until then', async (deployment) => {
    const { redis } = deployment;
    const contents = await shardByHand(deployment);
    const [migrations, before] = [migrator(redis, migrationFolder(IMPORT)), await digest(deployment)];
    assert.match((await migrations.plan())[0]!.others[0]!.summary, /600 fields from 15 keys into 5 shards/);
    assert.deepEqual(await digest(deployment), before);
    await migrations
      .up()
      .then(() => migrations.down())
      .then(() => migrations.cleanup());
    assert.deepEqual(await digest(deployment), before);

    await migrations.up();
    const hash = new ShardedHash(deployment.connect(), 'key');
    assert.deepEqual(
      [await hash.hgetall(), (await keyStatus(redis, 'key')).shards, await redis.hlen('key:3')],
      [contents, 5, 40],
    );
    await hash.hset('new', 1);
    await rejects(migrations.down(), 'IRREVERSIBLE', /written to since/);
    await redis.hset('key:15', 'late', 1);
    await rejects(migrations.cleanup(), 'MOVE_REFUSED', /"key:15" has changed/);
    await redis.del('key:15');
    await migrations.cleanup();
    assert.deepEqual([await deployment.keys('key:*'), await hash.hlen()], [[], 601]);
    await rejects(migrations.down(), 'IRREVERSIBLE', /cleanup/);
  });

  test.standalone(
    'a source that changes meanwhile fails it, and a second run succeeds',
    async (deployment) => {
      const { redis } = deployment;
      const [contents, dir] = [await shardByHand(deployment), migrationFolder(IMPORT)];
      const run = new Stepper(deployment.connect(), (client) => migrator(client, dir).up());
      await run.stepUntil(async () => (await new ShardedHash(redis, 'key').hlen()) > 200);
      await redis.hset('key:0', 'f0', 'v1');
      await rejects(run.finish(), 'MOVE_STOPPED', /"key:0" changed meanwhile/);
      assert.equal(await redis.exists('key'), 0);
      await migrator(redis, dir).up();
      assert.deepEqual(await new ShardedHash(deployment.connect(), 'key').hgetall(), {
        ...contents,
        f0: 'v1',
      });
    },
  );

  test.standalone('a write to the new key meanwhile fails it, and is kept', async (deployment) => {
    const [hash, dir] = [new ShardedHash(deployment.redis, 'key'), migrationFolder(IMPORT)];
    await shardByHand(deployment);
    const run = new Stepper(deployment.connect(), (client) => migrator(client, dir).up());
    await run.stepUntil(async () => (await hash.hlen()) > 200);
    await hash.hset('theirs', 1);
    await rejects(run.finish(), 'MOVE_STOPPED', /something else is writing/);
    await rejects(migrator(deployment.redis, dir).up(), 'IRREVERSIBLE', /written to since.*--purge/);
    assert.equal(await hash.hget('theirs'), '1');
    await deleteKey(deployment.redis, 'key', { purge: true });
    await migrator(deployment.redis, dir).up();
    assert.equal(await hash.hlen(), 600);
  });

  test.standalone('a client that has not met the new key can revert it', async (deployment) => {
    await shardByHand(deployment);
    const dir = migrationFolder(IMPORT);
    await migrator(deployment.redis, dir).up();
    await migrator(deployment.connect(), dir).down();
    assert.equal(await deployment.redis.exists('key'), 0);
  });

  test.standalone('never removes the only copy', async (deployment) => {
    const { redis } = deployment;
    await shardByHand(deployment);
    const migrations = migrator(redis, migrationFolder(IMPORT));
    await migrations.up();
    await redis.del('key:3');
    await rejects(migrations.down(), 'IRREVERSIBLE', /only copy/);
    await deleteKey(redis, 'key', { purge: true });
    await rejects(migrations.cleanup(), 'MOVE_REFUSED', /only copy/);
  });

  test.standalone('refuses what it could not import whole', async (deployment) => {
    const { redis } = deployment;
    const obstacles: [string[], string, RegExp][] = [
      [['HSET', 'key', 'theirs', '1'], 'MOVE_REFUSED', /already exists/],
      [['HSET', 'key:16', 'more', '1'], 'MOVE_REFUSED', /Raise count/],
      [['SADD', 'key:15', 'a'], 'MOVE_REFUSED', /hash, set/],
      [['EXPIRE', 'key:1', '100'], 'MOVE_REFUSED', /TTL/],
      [['HSET', 'key:1', 'f0', 'stale'], 'MOVE_STOPPED', /1 field appeared in more than one/],
    ];
    for (const [[command, ...args], code, message] of obstacles) {
      await redis.flushall();
      await shardByHand(deployment);
      await redis.call(command!, ...args);
      await rejects(migrator(deployment.connect(), migrationFolder(IMPORT)).up(), code, message);
      assert.equal(await redis.hget('key', 'theirs'), args[0] === 'key' ? '1' : null);
    }
  });

  test.cluster(
    'imports sets and sorted sets by name, which shardSet and shardSortedSet then move and move back',
    async ({ redis }) => {
      await Promise.all([
        redis.sadd('s_a', 1, 2),
        redis.sadd('s_b', 3),
        redis.zadd('z_a', 0.1, 'x'),
        redis.zadd('z_b', '-inf', 'y'),
      ]);
      const imports = ['s', 'z'].map(
        (key) => `importShards({ key: '${key}', from: ['${key}_a', '${key}_b'], shards: 'auto' })`,
      );
      const migrations = migrator(
        redis,
        migrationFolder(
          ...imports,
          "shardSet({ key: 's', shards: 3 })",
          "shardSortedSet({ match: 'z', shards: 3 })",
        ),
      );
      await migrations.up();
      assert.deepEqual(
        [
          (await new ShardedSet(redis, 's').smembers()).sort(),
          await new ShardedSortedSet(redis, 'z').zrange(0, -1),
          await redis.type('z'),
        ],
        [['1', '2', '3'], ['y', 'x'], 'string'],
      );
      await migrations.down({ step: 2 });
      assert.deepEqual([await redis.scard('s'), Number(await redis.zscore('z', 'x'))], [3, 0.1]);
    },
  );
});
