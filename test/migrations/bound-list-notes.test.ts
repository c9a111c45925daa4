import assert from 'node:assert/strict';
import { commandsDuring } from '../support/data';
import { migrationFolder, migrator } from '../support/migrations';
import { suite } from '../support/suite';

const LISTS = ['l:1', 'l:2', 'l:3'];

suite("boundList's journal", (test) => {
  test.standalone("each list's note is read once, after a revert too", async (deployment) => {
    const { redis } = deployment;
    for (const list of LISTS) await redis.rpush(list, 'a', 'b', 'c');
    const migrations = migrator(redis, migrationFolder("boundList({ match: 'l:*', max: 1, keep: 'head' })"));

    for (const run of ['first run', 'run after a revert']) {
      const calls = await commandsDuring(deployment, () => migrations.up());
      assert.equal(calls.hget, LISTS.length, run);
      for (const list of LISTS) assert.deepEqual(await redis.lrange(list, 0, -1), ['a'], run);

      await migrations.down();
      for (const list of LISTS) assert.deepEqual(await redis.lrange(list, 0, -1), ['a', 'b', 'c'], run);
    }
  });
});
