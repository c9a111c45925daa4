import assert from 'node:assert/strict';
import type { Redis } from 'ioredis';
import {
  ChunkedString,
  Migrator,
  planSplit,
  scanKeys,
  ShardedHash,
  splitKey,
  SplitObject,
  withSharding,
} from '../../src';
import { connectionOf } from '../../src/adapters/connection-of';
import { DirectCalls } from '../../src/move/rehearsal/direct-calls';
import { cli } from '../support/cli';
import { digest, fillHash, heldSplit, rejects } from '../support/data';
import { type Deployment, replicaInSync, startStandalone } from '../support/deployment';
import { withProxy } from '../support/keyshard-proxy';
import { migrationFolder } from '../support/migrations';
import { HOST } from '../support/server';
import { suite } from '../support/suite';
import { alongside } from '../support/wait';

const BRIEF = { shards: 4, rehearseMs: 400 };

/** The commands that a rehearsal of "h" lists while `traffic` goes on. By default its user cannot read the notes, which would refuse the split first. */
async function listed(deployment: Deployment, traffic: () => Promise<unknown>, placement = {}, user?: Redis) {
  const redis = user ?? (await deployment.connectAs('~h* ~names ~ids +@all'));
  const callers = await alongside(planSplit(redis, 'h', { ...BRIEF, ...placement }), 10, traffic).then(
    () => [],
    (error) => error.callers ?? Promise.reject(error as Error),
  );
  return [...new Set(callers.map(({ command }: any) => command))].sort();
}

function migratorOf({ redis }: Deployment, ...calls: string[]) {
  return new Migrator(redis, { dir: migrationFolder(...calls), rehearseMs: 400 });
}

suite('rehearsal', (test) => {
  test.both('a direct caller refuses the move, is named, and never fails', async (deployment) => {
    await fillHash(deployment.redis, 'h', 100);
    const [old, before] = [deployment.connect({ connectionName: 'reports' }), await digest(deployment)];
    const { code, stdout, stderr } = await alongside(
      cli(deployment.url, 'split', 'h', '--shards', 4, '--rehearse', '500ms', '--yes'),
      20,
      () => old.hexists('h', 'SECRET'),
    );
    assert.equal(code, 1);
    assert.match(stderr, /127\.0\.0\.1:\d+ \(name reports\) sent HEXISTS on "h", \d+ times/);
    assert.doesNotMatch(stdout + stderr, /SECRET/);
    await rejects(
      alongside(splitKey(deployment.redis, 'h', BRIEF), 20, () => old.hget('h', 'f1')),
      'MOVE_REFUSED',
    );
    assert.deepEqual(await digest(deployment), before);
    assert.match(
      (await cli(deployment.url, 'split', 'h', '--shards', 4, '--rehearse', '0.2', '--dry-run')).stdout,
      /rehearsal +no caller that would break, in 200 ms/,
    );
  });

  test.standalone('a direct DUMP is not sent to withSharding, which would refuse it', async (deployment) => {
    await fillHash(deployment.redis, 'h', 100);
    const old = deployment.connect();
    const planning = alongside(planSplit(deployment.redis, 'h', BRIEF), 20, () => old.dump('h'));
    await rejects(planning, 'MOVE_REFUSED', /times?\. Even through keyshard, no sharded key takes DUMP/);
  });

  test.standalone('calls on look-alikes crowd out no real caller', async ({ redis }) => {
    await Promise.all([redis.hset('cart:1', 'a', 1), redis.set('cart:1:lock', 1)]);
    const calls = new DirectCalls(connectionOf(redis), {
      matches: () => true,
      types: ['hash'],
      staysNative: true,
    });
    for (let port = 0; port < 1100; port++)
      calls.see({ database: 0, client: `h:${port}`, words: ['get', 'cart:1:lock'] });
    calls.see({ database: 0, client: 'h:2000', words: ['hget', 'cart:1', 'a'] });
    assert.deepEqual(
      [(await calls.callers(false)).map(({ command }) => command), calls.hasLeftSomeOut],
      [['HGET'], true],
    );
  });

  test.both('what a sharded key would take is not listed', async (deployment) => {
    await fillHash(deployment.redis, 'h', 100);
    const [redis, hash] = [
      withSharding(deployment.connect(), { keys: ['h'] }),
      new ShardedHash(deployment.connect(), 'h'),
    ];
    await withProxy(deployment.url, ['--keys', 'h'], async (proxy) => {
      const clients = [redis, proxy.connect()];
      const traffic = () =>
        Promise.all([
          ...clients.flatMap((client) => [
            client.hgetall('h'),
            client.expire('h', 1000),
            client.pipeline().hlen('h').hset('h', 'a', 1).exec(),
            client.multi().hincrby('h', 'a', 1).expire('h', 1000).exec(),
          ]),
          hash.hkeys(),
          hash.hincrby('n', 1),
          hash.ttl(),
          deployment.redis.expire('h', 1000),
          deployment.redis.hset('other', 'h', 'h'),
          scanKeys(deployment.redis),
        ]);
      assert.deepEqual(await listed(deployment, traffic), []);
      assert.deepEqual(await listed(deployment, () => clients[1]!.dump('h')), ['DUMP']);
    });
  });

  test.both(
    "an upgraded client's raw calls, scripts and wide transactions are listed",
    async (deployment) => {
      await fillHash(deployment.redis, 'h', 100);
      const raw = deployment.connect();
      const redis = withSharding(raw, { keys: ['h'] });
      const traffic = async () => {
        await Promise.all([
          redis.hget('h', 'f1'),
          raw.hstrlen('h', 'f1'),
          redis.eval("return redis.call('HGET', KEYS[1], 'f1')", 1, 'h'),
          redis.dump('h'),
          redis.multi().hlen('h').exec(),
          redis.multi().hexists('h', 'f1').hexists('h', 'f2').exec(),
        ]);
        await redis
          .watch('h')
          .then((): unknown => (redis.isCluster ? redis.multi().ttl('{h}x').exec() : redis.unwatch()));
      };
      // Shards that are together take scripts, WATCH and any transaction.
      assert.deepEqual(await listed(deployment, traffic, { together: true }), ['DUMP', 'HSTRLEN']);
      assert.deepEqual(await listed(deployment, traffic, { together: false }), [
        'DUMP',
        'EVAL',
        ...(redis.isCluster ? ['HEXISTS in MULTI'] : []),
        'HLEN in MULTI',
        'HSTRLEN',
        'WATCH',
      ]);
    },
  );

  test.standalone(
    'a script that does not declare its key is listed, and another database is not',
    async (deployment) => {
      await fillHash(deployment.redis, 'h', 100);
      const [old, elsewhere] = [deployment.connect(), deployment.connect({ db: 1 })];
      assert.deepEqual(
        await listed(deployment, () =>
          Promise.all([old.eval("redis.call('HLEN', 'h')", 0), elsewhere.hlen('h')]),
        ),
        ['EVAL'],
      );
      const upgraded: any = withSharding(deployment.connect(), { keys: ['h', 'other'] });
      upgraded.defineCommand('count', { numberOfKeys: 1, lua: "return redis.call('HLEN', KEYS[1])" });
      assert.deepEqual(await listed(deployment, () => upgraded.count('h')), []);
      assert.deepEqual(await listed(deployment, () => upgraded.eval("redis.call('HLEN', 'h')", 1, 'other')), [
        'EVAL with an undeclared key',
      ]);
      assert.deepEqual(await listed(deployment, () => upgraded.eval("redis.call('DUMP', KEYS[1])", 1, 'h')), [
        'EVAL',
      ]);
    },
  );

  test.standalone('a SORT that reads the key through a pattern is listed', async (deployment) => {
    const raw = deployment.connect();
    await fillHash(raw, 'h', 100);
    await Promise.all([raw.rpush('names', 'h'), raw.rpush('ids', 1)]);
    for (const redis of [raw, withSharding(deployment.connect(), { keys: ['h'] })]) {
      const reading = () =>
        Promise.all([
          redis.sort('names', 'BY', '*->f1', 'ALPHA'),
          redis.call('sort_ro', 'ids', 'get', 'h*->f1'),
        ]);
      const elsewhere = () => redis.sort('ids', 'BY', 'other:*->f1', 'GET', '*->f1', 'GET', 'h');
      const inTransaction = () => redis.multi().sort('names', 'BY', '*->f1', 'ALPHA').exec();
      assert.deepEqual(await listed(deployment, reading), redis === raw ? ['SORT', 'SORT_RO'] : []);
      assert.deepEqual(await listed(deployment, inTransaction), ['SORT in MULTI']);
      assert.deepEqual(await listed(deployment, elsewhere), []);
    }
  });

  test.standalone('a SORT is listed for a migration of many keys', async (deployment) => {
    const raw = deployment.connect();
    await Promise.all([raw.hset('cart:1', 'total', 1), raw.rpush('names', 'cart:1')]);
    const migrator = migratorOf(deployment, "shardHash({ match: 'cart:*', shards: 2 })");
    const refusalOf = async (key: string, pattern: string) =>
      (await alongside(migrator.plan(), 10, () => raw.sort(key, 'BY', pattern)))[0]!.refusal;
    assert.match(
      (await refusalOf('ids', 'cart:*->total'))!,
      /sent SORT on "cart:\*".*has to go through withSharding/,
    );
    assert.match((await refusalOf('names', '*->total'))!, /sent SORT on "cart:1"/);
    assert.ok(!(await refusalOf('names', 'cart:*:weight')));
  });

  test.standalone('an upgraded SORT that is refused during the move aborts it', async (deployment) => {
    await fillHash(deployment.redis, 'h', 3000);
    await deployment.redis.rpush('names', 'h');
    const runner = await heldSplit(deployment, 'h', 4, { allowDirectCalls: false, rehearseMs: 0 });
    const late = withSharding(deployment.connect(), { keys: ['h'] });
    const sort = () =>
      late
        .multi()
        .sort('names', 'BY', 'nosort', 'GET', '*->f1')
        .exec()
        .catch(() => undefined);
    await rejects(alongside(runner.finish(), 50, sort), 'MOVE_ABORTED', /sent SORT on "h"/);
  });

  test.standalone('a direct SORT that appears during the move aborts it', async (deployment) => {
    await fillHash(deployment.redis, 'h', 3000);
    await deployment.redis.rpush('names', 'h');
    const runner = await heldSplit(deployment, 'h', 4, { allowDirectCalls: false, rehearseMs: 0 });
    const sort = () => deployment.redis.sort('names', 'BY', 'nosort', 'GET', '*->f1');
    await rejects(alongside(runner.finish(), 50, sort), 'MOVE_ABORTED', /sent SORT on "h"/);
  });

  test.standalone('a reader on a replica is listed, and its primary is not', async (deployment) => {
    const replica = await startStandalone([`replicaof ${HOST} ${deployment.site.ports[0]}`]);
    await fillHash(deployment.redis, 'h', 100);
    await replicaInSync(replica.servers[0]!).then(() => deployment.replicated());
    const upgraded = withSharding(deployment.connect(), { keys: ['h'] });
    // The replica gets an HSET for it.
    const traffic = () => Promise.all([replica.redis.hlen('h'), upgraded.hincrbyfloat('h', 'sum', 0.5)]);
    assert.deepEqual(await listed(deployment, traffic, {}, deployment.redis).finally(() => replica.stop()), [
      'HLEN',
    ]);
  });

  test.standalone('a busy server is watched in part, and the plan says so', async (deployment) => {
    await fillHash(deployment.redis, 'h', 100);
    const flood = () => deployment.redis.eval("for i = 1, 3000 do redis.call('GET', 'other') end", 0);
    const { notices } = await alongside(planSplit(deployment.connect(), 'h', BRIEF), 0, flood);
    assert.match(notices.join(), /which is busy, it was watched for only/);
  });

  test.standalone('where MONITOR is blocked, the plan says so before it asks', async (deployment) => {
    await fillHash(deployment.redis, 'h', 100);
    const url = deployment.url.replace('//', `//${await deployment.addUser('~* +@all -monitor')}:secret@`);
    for (const args of [
      ['split', 'h', '--shards', 4],
      ['migrate', 'up', '--dir', migrationFolder("shardHash({ key: 'h', shards: 4 })")],
    ]) {
      const { code, stdout } = await cli(url, ...args);
      assert.equal(code, 2);
      assert.match(stdout, /Nobody has checked that every caller .* MONITOR is blocked/);
    }
  });

  test.standalone('objects and strings are rehearsed, all in one look', async (deployment) => {
    const { redis } = deployment;
    await Promise.all([
      redis.set('p:1', '{"stock":1}'),
      redis.set('blob', 'x'),
      redis.hset('cart:1', 'a', 1),
      redis.set('cart:1:lock', 1),
    ]);
    const migrator = migratorOf(
      deployment,
      "splitObjects({ prefix: 'p', hot: ['stock'] })",
      "chunkString({ key: 'blob' })",
      "shardHash({ match: 'cart:*', shards: 2 })",
    );
    const [app, dropIn] = [deployment.connect(), withSharding(deployment.connect(), { keys: ['*'] })];
    const upgraded = () =>
      Promise.all([
        new SplitObject<any, string>(app, 'p', { hot: ['stock'] }).get(1),
        new ChunkedString(app, 'blob').get(),
        dropIn.hgetall('cart:1'),
        app.get('cart:1:lock'),
        app.set('cart:2:lock', 1),
      ]);
    const forgotten = () => Promise.all([dropIn.get('p:1'), app.get('blob'), app.hgetall('cart:7')]);

    await redis.config('RESETSTAT');
    const refusals = (await alongside(migrator.plan(), 10, forgotten)).map(
      ({ refusal }) => /sent (\w+ on \S+),/.exec(refusal!)?.[1],
    );
    assert.deepEqual(refusals, ['GET on "p:1"', 'GET on "blob"', 'HGETALL on "cart:7"']);
    assert.match(await redis.info('commandstats'), /cmdstat_monitor:calls=1,/);
    await rejects(alongside(migrator.up(), 10, forgotten), 'MOVE_REFUSED');
    assert.deepEqual(
      (await migrator.status()).map(({ state }) => state),
      ['pending', 'pending', 'pending'],
    );
    assert.deepEqual(
      (await alongside(migrator.up(), 10, upgraded)).map(({ changed }) => changed),
      [1, 1, 1],
    );
  });

  test.standalone('a caller that appears during a migration of many keys stops it', async (deployment) => {
    const { redis } = deployment;
    await Promise.all(Array.from({ length: 300 }, (_, id) => redis.set(`p:${id}`, '{"stock":1}')));
    const migrator = new Migrator(deployment.connect(), {
      dir: migrationFolder("splitObjects({ prefix: 'p', hot: ['stock'] })"),
      rehearseMs: 0,
      rate: 30,
    });
    let id = 0;
    const late = () => Promise.allSettled(Array.from({ length: 100 }, () => redis.get(`p:${id++ % 300}`)));
    await rejects(alongside(migrator.up(), 50, late), 'MOVE_STOPPED', /sent GET on "p:\d+".*migrate down/);
  });

  test.both(
    'an upgraded caller that is refused during the move aborts it, and is named',
    async (deployment) => {
      await fillHash(deployment.redis, 'h', 3000);
      const runner = await heldSplit(deployment, 'h', 4, { allowDirectCalls: false, rehearseMs: 0 });
      const late = withSharding(deployment.connect({ connectionName: 'checkout' }), { keys: ['h'] });
      const lua = () => late.eval(`redis.call('DUMP', KEYS[1]) return redis.call('HLEN', KEYS[1])`, 1, 'h');
      await rejects(
        alongside(runner.finish(), 50, () => Promise.allSettled([lua(), late.multi().hlen('h').exec()])),
        'MOVE_ABORTED',
        /\(name checkout\) sent EVAL on "h"/,
      );
      assert.equal(await lua(), 3000);
    },
  );

  test.standalone('a scan during a move does not abort it', async (deployment) => {
    await fillHash(deployment.redis, 'h', 3000);
    const runner = await heldSplit(deployment, 'h', 4, { allowDirectCalls: false, rehearseMs: 0 });
    const busy = () =>
      Promise.all([scanKeys(deployment.redis), deployment.redis.hget(`x`, 'f').catch(() => undefined)]);
    await deployment.redis.set('x', 'y');
    assert.equal((await alongside(runner.finish(), 50, busy)).shards, 4);
  });
});
