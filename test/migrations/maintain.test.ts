import assert from 'node:assert/strict';
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Queue, Worker } from 'bullmq';
import { keyStatus, maintain, pauseMove, ShardedHash, withSharding } from '../../src';
import { StoredKey } from '../../src/layout/stored-key';
import { sum } from '../../src/quantities';
import { dataLeft, neverCollecting } from '../support/collecting';
import { scratchFolder } from '../support/children';
import { cli, startCli } from '../support/cli';
import {
  commandsDuring,
  fields,
  fillHash,
  heldSplit,
  phaseOf,
  rejects,
  split,
  SPREAD,
} from '../support/data';
import { migrationFolder, migrator, sourceOf } from '../support/migrations';
import { suite } from '../support/suite';
import { alongside, until } from '../support/wait';

const CARTS = "shardHash({ match: 'cart:*', minSize: 50, shards: 4 })";
/** Only a move to spread shards leaves an old copy to free. */
const SPREAD_CARTS = "shardHash({ match: 'cart:*', minSize: 50, shards: 4, together: false })";

function actionsOf({ actions }: any) {
  return actions.map(({ key, action }: any) => `${key} ${action}`).sort();
}

async function shardsOf(redis: any, ...keys: string[]) {
  return Promise.all(keys.map(async (key) => (await keyStatus(redis, key)).shards));
}

suite('maintain', (test) => {
  test.both('it moves keys that have grown, frees them in time, and down reverts them', async ({ redis }) => {
    const dir = migrationFolder(SPREAD_CARTS, "boundList({ key: 'feed', max: 1, keep: 'head' })");
    const options = { dir, allowDirectCalls: true };
    await Promise.all([
      fillHash(redis, 'cart:1', 60),
      fillHash(redis, 'cart:2', 10),
      fillHash(redis, 'other', 60),
      redis.lpush('feed', 1, 2, 3),
    ]);
    assert.deepEqual(
      actionsOf(await maintain(redis, options)),
      ['null failed'],
      'it may be the wrong ledger',
    );
    await migrator(redis, dir).up();
    await Promise.all([fillHash(redis, 'cart:2', 60), fillHash(redis, 'cart:3', 49)]);

    const reports = await Promise.all([maintain(redis, options), maintain(redis, options)]);
    assert.deepEqual(reports.flatMap(actionsOf), ['cart:2 moved']);
    assert.deepEqual(await shardsOf(redis, 'cart:1', 'cart:2', 'cart:3', 'other'), [4, 4, 1, 1]);
    const freed = await maintain(redis, { ...options, retentionMs: 0 });
    assert.deepEqual([actionsOf(freed), freed.bytesFreed > 1000], [['cart:1 freed', 'cart:2 freed'], true]);

    await migrator(redis, dir).down({ to: 0 });
    assert.deepEqual([await redis.hgetall('cart:2'), await redis.llen('feed')], [fields(60), 3]);
    assert.deepEqual(actionsOf(await maintain(redis, options)), []);
  });

  test.standalone('on one server it moves them in place, with nothing to free', async ({ redis }) => {
    const dir = migrationFolder(CARTS);
    const options = { dir, allowDirectCalls: true, retentionMs: 0 };
    await migrator(redis, dir).up();
    await fillHash(redis, 'cart:1', 60);
    assert.deepEqual(actionsOf(await maintain(redis, options)), ['cart:1 moved']);
    assert.deepEqual([actionsOf(await maintain(redis, options)), await shardsOf(redis, 'cart:1')], [[], [4]]);
    await migrator(redis, dir).down({ to: 0 });
    assert.deepEqual(await redis.hgetall('cart:1'), fields(60));
  });

  test.standalone(
    'a run with nothing to do is a few commands a key, and the journal forgets what is gone',
    async (deployment) => {
      const { redis } = deployment;
      const dir = migrationFolder(CARTS);
      const keys = Array.from({ length: 200 }, (_, id) => `cart:${id}`);
      await Promise.all(keys.map((key) => fillHash(redis, key, 60)));
      await migrator(redis, dir).up();
      await maintain(redis, { dir, retentionMs: 0 });
      const calls = await commandsDuring(deployment, () => maintain(deployment.connect(), { dir }));
      assert.ok(sum(Object.values(calls)) <= 12 * keys.length, JSON.stringify(calls));

      const noted = async () =>
        sum(await Promise.all((await deployment.keys('*journal*')).map((key) => redis.hlen(key))));
      await Promise.all(keys.slice(50).map((key) => new ShardedHash(redis, key).del()));
      // Within the retention, a client may make such a key again with its shards.
      await maintain(redis, { dir });
      assert.equal(await noted(), 200);
      await maintain(redis, { dir, retentionMs: 0 });
      assert.equal(await noted(), 50);
    },
  );

  test.standalone(
    'it re-splits an auto key that has outgrown its shards, and no other',
    async ({ redis }) => {
      const dir = migrationFolder(
        "shardHash({ match: 'h*', shards: 'auto' })",
        "shardHash({ key: 'hand', shards: 2 })",
      );
      await Promise.all(['h', 'hand'].map((key) => fillHash(redis, key, 8000)));
      await migrator(redis, dir).up();
      const grow = (size: number) =>
        Promise.all(['h', 'hand'].map((key) => new ShardedHash(redis, key).hset(fields(size))));
      await grow(18_000);
      assert.deepEqual(actionsOf(await maintain(redis, { dir })), []);
      await grow(22_000);
      assert.deepEqual(
        [actionsOf(await maintain(redis, { dir })), await shardsOf(redis, 'h', 'hand')],
        [['h resplit'], [4, 2]],
      );
    },
  );

  test.standalone(
    'it leaves a key that was rolled back, but not one that was deleted and has grown again',
    async (deployment) => {
      const { redis } = deployment;
      const options = { dir: migrationFolder(CARTS), allowDirectCalls: true, retentionMs: 0 };
      await Promise.all(['cart:merged', 'cart:deleted'].map((key) => fillHash(redis, key, 60)));
      await migrator(redis, options.dir).up();
      await split(redis, 'cart:merged', 1);
      await new ShardedHash(redis, 'cart:deleted').clear();
      await fillHash(redis, 'cart:deleted', 60);
      await maintain(deployment.connect(), options);
      await redis.del(StoredKey.of(redis, 'cart:merged').names.manifest);
      assert.ok(actionsOf(await maintain(deployment.connect(), options)).includes('cart:merged left'));
      assert.deepEqual(await shardsOf(redis, 'cart:merged', 'cart:deleted'), [1, 4]);
    },
  );

  test.standalone('it finishes a move whose runner died, and leaves a paused one', async (deployment) => {
    const { redis } = deployment;
    const dir = migrationFolder(CARTS);
    await migrator(redis, dir).up();
    for (const key of ['cart:dead', 'cart:paused', 'unnamed']) {
      await fillHash(redis, key, 60);
      await heldSplit(deployment, key, 3);
    }
    await pauseMove(redis, 'cart:paused');
    assert.deepEqual(actionsOf(await maintain(redis, { dir, allowDirectCalls: true })), [
      'cart:dead finished',
      'cart:paused left',
    ]);
    assert.deepEqual(
      await Promise.all(['cart:dead', 'cart:paused', 'unnamed'].map((key) => phaseOf(redis, key))),
      ['rest', 'copying', 'copying'],
    );
  });

  test.standalone('it frees what an expired key left', async (deployment) => {
    const { redis } = deployment;
    await deployment.configure('maxmemory', '1gb', 'maxmemory-policy', 'volatile-lru');
    const dir = migrationFolder(CARTS);
    await fillHash(redis, 'cart:1', 60).then(() => redis.expire('cart:1', 1000));
    await migrator(redis, dir).up();
    await new ShardedHash(neverCollecting(deployment.connect()), 'cart:1').pexpire(2100);
    await until('it has expired', async () => (await redis.exists('cart:1')) === 0);
    await maintain(deployment.connect(), { dir, retentionMs: 0 });
    assert.deepEqual(
      (await dataLeft(deployment)).filter((key) => key.startsWith('cart:1')),
      [],
    );
  });

  test.standalone('a damaged key is reported, and the others are looked after', async ({ redis, url }) => {
    const dir = migrationFolder(CARTS);
    await fillHash(redis, 'cart:1', 60);
    await migrator(redis, dir).up();
    await redis.del(StoredKey.of(redis, 'cart:1').names.manifest);
    await fillHash(redis, 'cart:2', 60);
    const { code, stdout } = await cli(url, 'maintain', '--dir', dir, '--rehearse', '50ms', '--prometheus');
    assert.equal(code, 1);
    assert.match(stdout, /keyshard_maintain_keys\{action="moved"\} 1\n[^]*\{action="failed"\} 1\n/);
  });

  test.standalone('with --every it goes on until it is stopped', async ({ redis, url }) => {
    const [dir, file] = [migrationFolder(CARTS), join(scratchFolder(), 'keyshard.prom')];
    await migrator(redis, dir).up();
    const { child, output, result } = startCli(url, [
      'maintain',
      '--dir',
      dir,
      '--every',
      '100ms',
      '--rehearse',
      '50ms',
      '--metrics-file',
      file,
    ]);
    await until('it has run', () => output.stdout.includes('Nothing to do.'));
    await fillHash(redis, 'cart:1', 60);
    await until('it has moved the key', () =>
      output.stdout.includes('cart:1: moved: 60 fields into 4 shards'),
    );
    child.kill('SIGTERM');
    assert.equal((await result).code, 0);
    assert.match(readFileSync(file, 'utf8'), /^keyshard_maintain_ran 1$/m);
  });

  test.both('a named key that is absent beside a near one stops a migration', async (deployment) => {
    const { redis } = deployment;
    await Promise.all(
      ['app:online', 'user:followers', 'visits:2026-01-01'].map((key) => fillHash(redis, key, 10)),
    );
    const up = (call: string, client = redis) =>
      migrator(client, migrationFolder(call), { ledger: `ledger${Math.random()}` }).up();
    const shard = (key: string) => `shardHash({ key: '${key}', shards: 2 })`;
    await rejects(up(shard('online')), 'KEY_NOT_FOUND', /"app:online" does\. .*--key-prefix "app:"/);
    await rejects(
      up(shard('app:online'), deployment.connect({ keyPrefix: 'app:' })),
      'KEY_NOT_FOUND',
      /without the keyPrefix/,
    );
    for (const call of [
      ...['user:follower', 'user:folowers', 'user:follwoers', 'User_Followers'].map(shard),
      "chunkString({ key: 'followers' })",
      "boundList({ key: 'followers', max: 1, keep: 'head' })",
    ])
      await rejects(up(call), 'KEY_NOT_FOUND', /"user:followers" does/);
    await rejects(
      up("shardHash({ match: 'onl*', shards: 2 })"),
      'KEY_NOT_FOUND',
      /with a prefix "app:online" does/,
    );
    assert.equal((await deployment.keys()).length, 3);

    const dir = migrationFolder(shard('visits:2026-01-02'), shard('shop:carts'), shard('carts'));
    assert.equal(
      (
        await cli(deployment.url, 'migrate', 'up', '--dir', dir, '--yes', '--allow-direct-calls')
      ).stdout.match(/was created empty/g)?.length,
      3,
    );
  });

  test.standalone('--key-prefix makes the command line agree with a client', async (deployment) => {
    const app = deployment.connect({ keyPrefix: 'shop:' });
    await fillHash(app, 'online', 100);
    await split(app, 'online', 2, SPREAD);
    const { stdout } = await cli(deployment.url, 'cleanup', 'online', '--key-prefix', 'shop:', '--yes');
    assert.match(stdout, /Freed 1 old copy of shop:online, about \d/);
  });

  test.standalone('from scan to maintain, no request of an application fails', async (deployment) => {
    const dir = scratchFolder();
    const keyshard = (...args: string[]) => cli(deployment.url, ...args, '--key-prefix', 'shop:');
    const run = (...args: string[]) => keyshard(...args, '--dir', dir, '--rehearse', '400ms', '--yes');
    const raw = deployment.connect({ keyPrefix: 'shop:', connectionName: 'shop' });
    const app = withSharding(raw, { keys: ['online', 'cart:*'] });
    const settings = {
      connection: deployment.connect({ maxRetriesPerRequest: null }) as any,
      prefix: 'shop:jobs',
    };
    const [queue, worker] = [
      new Queue('mail', settings),
      new Worker('mail', () => Promise.resolve(), settings),
    ];
    const failures: unknown[] = [];
    worker.on('error', (error) => failures.push(error));
    await fillHash(app, 'online', 500);
    await queue.addBulk(Array.from({ length: 300 }, () => ({ name: 'mail', data: {} })));
    await until('the jobs are done', async () => (await queue.getCompletedCount()) === 300);

    let [requests, reporter] = [0, raw];
    const request = () =>
      Promise.all([
        app.multi().hincrby('online', 'n', 1).expire('online', 600).exec(),
        app.hincrby('cart:1', `item${requests++}`, 1),
        reporter.hlen('online'),
        queue.add('mail', {}),
      ]).catch((error) => failures.push(error));
    const operate = async () => {
      const scan = await keyshard('scan', '--max-elements', '250', '--emit-migrations', dir);
      assert.match(scan.stdout, /shop:jobs:mail:completed.*BullMQ's.*removeOnComplete/);
      assert.deepEqual(
        readdirSync(dir).map((file) => /key: (.*),/.exec(readFileSync(join(dir, file), 'utf8'))![1]),
        ['"online"'],
      );
      writeFileSync(join(dir, '9-carts.ts'), sourceOf(CARTS.replace('50', '5000')));

      const refused = await run('migrate', 'up');
      assert.equal(refused.code, 1);
      assert.match(refused.stderr, /\(name shop\) sent HLEN on "shop:online"/);
      reporter = app;
      assert.equal((await run('migrate', 'up')).code, 0);
      assert.deepEqual(
        (await migrator(raw, dir).status()).map(({ state }) => state),
        ['applied', 'applied'],
      );

      await fillHash(app, 'cart:1', 5000);
      assert.match((await run('maintain')).stdout, /shop:cart:1: moved/);
    };
    await alongside(operate(), 10, request).finally(() => worker.close());
    assert.deepEqual(
      [failures, await app.hget('online', 'n'), await raw.type('online'), await raw.type('cart:1')],
      [[], String(requests), 'string', 'string'],
    );
    assert.equal(await app.hlen('cart:1'), 5000 + requests);

    const [{ warnings }] = (await migrator(
      deployment.redis,
      migrationFolder("shardSortedSet({ key: 'shop:jobs:mail:completed', shards: 2 })"),
    ).plan()) as any;
    assert.match(warnings.join(), /looks like a key of BullMQ, which this would break/);
    await queue.close();
  });
});
