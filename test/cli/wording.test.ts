import assert from 'node:assert/strict';
import { cli } from '../support/cli';
import { fillHash, halfSplit } from '../support/data';
import { migrationFolder, migrator } from '../support/migrations';
import { suite } from '../support/suite';

suite('what the CLI says of old copies', (test) => {
  test.standalone('status tells of no copy during a move in place', async (deployment) => {
    await fillHash(deployment.redis, 'h', 600);
    const runner = await halfSplit(deployment, 'h', 4);
    const { stdout } = await cli(deployment.url, 'status', 'h');
    assert.match(stdout, /phase +moving\n[^]*old copy +none is kept\n/);
    await runner.finish();
  });

  test.standalone('only a migration that has kept something awaits cleanup', async ({ url, redis }) => {
    await Promise.all([fillHash(redis, 'a', 10), fillHash(redis, 'b', 10), redis.rpush('long', 1, 2)]);
    await redis.set('o:1', '{"n":1}');
    const dir = migrationFolder(
      "shardHash({ key: 'a', shards: 2 })",
      "boundList({ key: 'none', max: 1, keep: 'head' })",
      "splitObjects({ prefix: 'o', hot: ['n'] })",
      "shardHash({ key: 'b', shards: 2, together: false })",
      "boundList({ key: 'long', max: 1, keep: 'head' })",
    );
    const plan = await cli(url, 'migrate', 'plan', '--dir', dir, '--allow-direct-calls', '--step', 2);
    assert.match(plan.stdout, /Left untouched: none: it does not exist/);
    const awaiting = async () =>
      (await migrator(redis, dir).status()).map(({ awaitsCleanup }) => awaitsCleanup);
    await migrator(redis, dir).up();
    assert.deepEqual(await awaiting(), [false, false, false, true, true]);
    await migrator(redis, dir).down({ to: 0 });
    assert.deepEqual(await awaiting(), [false, false, false, true, false]);
  });
});
