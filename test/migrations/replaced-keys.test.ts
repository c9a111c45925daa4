import assert from 'node:assert/strict';
import { BoundedList, ChunkedString, deleteKey, Migrator } from '../../src';
import { fillHash, keysWithoutTtl } from '../support/data';
import { migrationFolder, migrator } from '../support/migrations';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const CARTS = "shardHash({ match: 'c:*', shards: 2 })";

suite('migrations and keys that change under them', (test) => {
  test.standalone('a key that becomes another type during the rehearsal is left alone', async ({ redis }) => {
    await Promise.all(['c:set', 'c:string', 'c:hash'].map((key) => fillHash(redis, key, 10)));
    // They are copied from another database, so the rehearsal takes it for no caller.
    const other = redis.duplicate({ db: 1 });
    await Promise.all([other.sadd('c:set', 'a'), other.set('c:string', 'a')]);
    const up = new Migrator(redis, { dir: migrationFolder(CARTS), rehearseMs: 2000 }).up();
    await until('it rehearses', async () => String(await redis.client('LIST')).includes('cmd=monitor'));
    await Promise.all(['c:set', 'c:string'].map((key) => other.copy(key, key, 'DB', 0, 'REPLACE')));
    await up.finally(() => other.disconnect());
    assert.deepEqual(
      [await redis.smembers('c:set'), await redis.get('c:string'), await redis.type('c:hash')],
      [['a'], 'a', 'string'],
    );
  });

  test.standalone(
    'down leaves a key that was made again plain, and cleanup frees a deleted one',
    async (deployment) => {
      const { redis } = deployment;
      await Promise.all(['c:1', 'c:2'].map((key) => fillHash(redis, key, 10)));
      const migrations = migrator(redis, migrationFolder(CARTS, "shardHash({ match: 'c:*', shards: 4 })"));
      await migrations.up();
      await deleteKey(redis, 'c:1', { purge: true }).then(() => redis.hset('c:1', 'a', 1));
      await redis.del('c:2');
      await migrations.down();
      assert.equal(await redis.hget('c:1', 'a'), '1');
      await migrations.down().then(() => migrations.cleanup());
      assert.deepEqual(
        (await keysWithoutTtl(deployment)).filter((key) => key.startsWith('c:')),
        ['c:1'],
      );
    },
  );

  test.standalone(
    'boundList does not pass over a list whose earlier cut is still set aside',
    async ({ redis }) => {
      const fill = () => redis.rpush('feed', ...Array(20).keys());
      const migrations = migrator(redis, migrationFolder("boundList({ key: 'feed', max: 5, keep: 'head' })"));
      await fill().then(() => migrations.up());
      await redis.del('feed').then(() => migrations.down());
      await fill().then(() => migrations.up());
      assert.equal(await redis.llen('feed'), 5);
    },
  );

  test.standalone('down adds nothing to a list that was deleted and made again', async (deployment) => {
    const { redis } = deployment;
    const lists = ['l:new', 'l:popped', 'l:trimmed', 'l:turned'];
    for (const list of lists) await redis.rpush(list, ...'abcde');
    const migrations = migrator(redis, migrationFolder("boundList({ match: 'l:*', max: 3, keep: 'head' })"));
    await migrations.up();
    await redis.multi().del('l:new').lpush('l:new', 'x').lpop('l:popped').rpop('l:trimmed').exec();
    await new BoundedList(redis, 'l:turned', { max: 3 }).lpush('z', 'y', 'x');

    const { skipped } = (await migrations.down())[0]!;
    const contents = await Promise.all(lists.map((list) => redis.lrange(list, 0, -1)));
    assert.deepEqual(
      contents.map((elements) => elements.join('')),
      ['x', 'bcde', 'abde', 'xyzde'],
    );
    assert.deepEqual(
      skipped.map(({ key }) => key),
      ['l:new'],
    );
    assert.match(skipped[0]!.reason, /^it is a new list.*stays at l:new.*:cut\./);
    await migrations.cleanup();
    assert.deepEqual(await deployment.keys('l:*'), lists);
  });

  test.standalone('down leaves what an earlier chunkString chunked, and only that', async ({ redis }) => {
    const sizes = { 'blob:1': 100, 'blob:2': 100, 'blob:3': 5000 };
    for (const [key, size] of Object.entries(sizes)) await redis.set(key, 'a'.repeat(size));
    const calls = ["key: 'blob:1'", "match: 'blob:*', minSize: 1000", "match: 'blob:*', minSize: 10"];
    const migrations = migrator(redis, migrationFolder(...calls.map((call) => `chunkString({ ${call} })`)));
    await migrations.up().then(() => migrations.down());
    assert.deepEqual(await Promise.all(Object.keys(sizes).map((key) => redis.type(key))), [
      'list',
      'string',
      'list',
    ]);
  });

  test.standalone('chunkString decides nothing for keys outside its pattern', async ({ redis }) => {
    await redis.mset('cache:report', 'a', 'cache:news', 'a', 'cache:menu', 'a');
    await migrator(redis, migrationFolder("chunkString({ match: 'cache:rep*', minSize: 0 })")).up();
    await new ChunkedString(redis, 'cache:motd').set('hello');
    assert.equal(await redis.get('cache:motd'), 'hello');
  });
});
