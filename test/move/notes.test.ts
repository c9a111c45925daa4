import assert from 'node:assert/strict';
import type { Redis } from 'ioredis';
import { forgetCalls, keyStatus, Migrator, planSplit, scanKeys, splitKey, withSharding } from '../../src';
import { isLike, likenessOf } from '../../src/layout/likeness';
import type { Bytes } from '../../src/redis/bytes';
import { cli } from '../support/cli';
import { commandsDuring, fields, fillHash, rejects, split } from '../support/data';
import { type Deployment, replicaInSync, startStandalone } from '../support/deployment';
import { withProxy } from '../support/keyshard-proxy';
import { migrationFolder } from '../support/migrations';
import { HOST } from '../support/server';
import { suite } from '../support/suite';
import { alongside, until } from '../support/wait';

const CARTS = { keys: ['cart:*'] };
const UNREHEARSED = { shards: 4, rehearseMs: 0 };
const RESERVE = "return redis.call('HSET', KEYS[1], ARGV[1], 'reserved')";
const BIG_CARTS = `shardHash({ match: 'cart:*', minSize: 50, shards: 4 })`;

function checkoutOn(client: Redis, options = CARTS) {
  const app: any = withSharding(client, options);
  app.defineCommand('reserve', { numberOfKeys: 1, lua: RESERVE });
  return app;
}

async function notesOn({ redis }: Deployment, key: string, count = 1) {
  await until('the notes', async () => (await keyStatus(redis, key)).notes?.length === count);
  return (await keyStatus(redis, key)).notes!;
}

function untilRefusalShows({ redis }: Deployment, key: string) {
  return until('the refusal', async () => (await keyStatus(redis, key)).refusals);
}

/** It does not rehearse, so only notes can tell it of a caller. */
async function maintained({ redis }: Deployment, call = BIG_CARTS) {
  const migrator = new Migrator(redis, { dir: migrationFolder(call), rehearseMs: 0 });
  await migrator.up();
  return async () => (await migrator.maintain()).actions.filter(({ action }) => action !== 'freed');
}

suite('notes of calls that a sharded key would refuse', (test) => {
  test('keys are alike if their names differ only in an id', () => {
    const cases = [
      ['cart:17', 'cart:*', 'cart:*', 'cart:alice', 'cart:17:lock'],
      ['user:bob:cart', 'user:*', 'user:*:*', 'user:7:cart', 'user:7'],
      ['user:7:cart', 'user:*', 'user:*:cart', 'user:bob:cart', 'user:7:session'],
      ['app:cart:{42}', 'app:*', 'app:cart:*', 'app:cart:7', 'app:session:7'],
      [
        'tenant:acme:cart:12',
        'tenant:*:cart:*',
        'tenant:*:cart:*',
        'tenant:globex:cart:3',
        'tenant:acme:user:3',
      ],
      ['alice:cart', '*:cart', '*:cart', 'bob:cart', 'alice:profile'],
      ['user_7_cart', 'user_*_cart', 'user_*_cart', 'user_bob_cart', 'user_7_profile'],
      ['cart123', '*', 'cart*', 'cart456', 'drivers'],
      ['cart:alice', '*', 'cart:*', 'cart:bob', 'carts:bob'],
      ['drivers', '*', 'drivers', 'drivers', 'riders'],
      ['user:online', 'user:online', 'user:online', 'user:online', 'user:scores'],
    ];
    for (const prefix of ['', 'shop:'] as Bytes[]) {
      for (const [key, glob, like, alike, unlike] of cases) {
        const found = likenessOf((prefix + key) as Bytes, ['*', glob!], prefix).like;
        assert.equal(found, prefix + like);
        assert.deepEqual(
          [key, alike, unlike].map((name) => isLike((prefix + name) as Bytes, found)),
          [true, true, false],
          key,
        );
      }
    }
  });

  test.both('a job that ends at once has left its note, or its refusal', async (deployment) => {
    const { redis } = deployment;
    const job = async (call: (app: any) => Promise<unknown>) => {
      const app = checkoutOn(await deployment.connectAs('~cart:* +@all'));
      await call(app).catch(() => undefined);
      app.disconnect();
    };
    await Promise.all([fillHash(redis, 'cart:1', 3), fillHash(redis, 'cart:2', 3)]);
    await job((app) => app.dump('cart:404'));
    await job((app) => app.multi().object('ENCODING', 'cart:1').exec());
    const { notes } = await keyStatus(redis, 'cart:1');
    assert.deepEqual(notes?.map(({ command }) => command).sort(), ['DUMP', 'OBJECT in MULTI']);
    await split(redis, 'cart:2', 4);
    await job((app) => app.dump('cart:2'));
    assert.equal((await keyStatus(redis, 'cart:2')).refusals?.length, 1);
  });

  test.cluster(
    'shards that are together are not spread from under a script or a transaction',
    async (deployment) => {
      const { redis } = deployment;
      await fillHash(redis, 'cart:1', 60);
      await split(redis, 'cart:1', 4, { together: true });
      const calls = [
        (app: any) => app.reserve('cart:1', 'a'),
        (app: any) => app.multi().hlen('cart:1').exec(),
      ];
      for (const call of calls) {
        await call(checkoutOn(deployment.connect()));
        await rejects(
          planSplit(redis, 'cart:1', { ...UNREHEARSED, together: false }),
          'MOVE_REFUSED',
          /leave out --spread/,
        );
        await forgetCalls(redis, 'cart:1');
      }
    },
  );

  test.standalone('a scan gives the notes no template', async (deployment) => {
    await fillHash(deployment.redis, 'cart:1', 3);
    await checkoutOn(deployment.connect()).reserve('cart:1', 'a');
    const { templates } = await scanKeys(deployment.redis);
    assert.deepEqual(
      [(await deployment.keys('*:notes')).length, templates.map(({ template }) => template)],
      [1, ['cart:*']],
    );
  });

  test.standalone('a plan says when it may not read the notes, or they are full', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'cart:1', 3);
    await checkoutOn(deployment.connect()).reserve('cart:1', 'a');
    const noticesFor = async (client: Redis) =>
      (await planSplit(client, 'cart:1', UNREHEARSED)).notices.join();
    assert.match(await noticesFor(await deployment.connectAs('~cart:* +@all')), /may not read all the notes/);
    assert.doesNotMatch(await noticesFor(await deployment.connectAs('~cart:* ~*:ks*:notes +@all')), /notes/);
    await redis.hset((await deployment.keys('*:notes'))[0]!, fields(1000));
    assert.match(await noticesFor(redis), /can leave no more/);
  });

  test.both('a note names the call and its client, has no value, and is written once', async (deployment) => {
    const app = checkoutOn(deployment.connect({ connectionName: 'checkout' }));
    await Promise.all([fillHash(app, 'cart:1', 3), fillHash(app, 'cart:2', 3)]);
    await app.reserve('cart:1', 'SECRET');
    const [{ at, ...note }] = (await notesOn(deployment, 'cart:2')) as any;
    assert.deepEqual(note, {
      command: 'EVALSHA',
      needs: 'together',
      script: 'reserve',
      client: 'checkout',
      like: 'cart:*',
    });
    assert.ok(Math.abs(Date.now() - at) < 60_000);
    const [hash] = await deployment.keys('*:notes');
    assert.doesNotMatch(JSON.stringify(await deployment.redis.hgetall(hash!)), /SECRET|reserved/);
    assert.ok((await deployment.redis.ttl(hash!)) > 30 * 86_400);
    assert.deepEqual((await deployment.keys('cart:*')).sort(), ['cart:1', 'cart:2']);

    await deployment.redis.del(hash!);
    const sent = await commandsDuring(deployment, () => app.reserve('cart:2', 'f1'));
    assert.deepEqual([sent['client|getname'], sent.hset], [undefined, 1]);
    assert.deepEqual(await deployment.keys('*:notes'), []);
  });

  test.both('ordinary calls, and calls on other types, leave none', async (deployment) => {
    const app = checkoutOn(deployment.connect());
    await app.multi().hset('cart:1', 'a', 1).expire('cart:1', 100).exec();
    await Promise.all([app.hgetall('cart:1'), app.set('cart:count', 1), app.del('cart:2')]);
    await app.eval("return redis.call('INCR', KEYS[1])", 1, 'cart:count');
    await app.dump('cart:count');
    await app.dump('cart:1');
    assert.deepEqual(
      (await notesOn(deployment, 'cart:1')).map(({ command }) => command),
      ['DUMP'],
    );
  });

  test.standalone('a key that the call makes, or deletes, counts too', async (deployment) => {
    const app = checkoutOn(deployment.connect());
    await Promise.all([fillHash(app, 'cart:1', 3), fillHash(app, 'cart:2', 3)]);
    await app.reserve('cart:3', 'a');
    await app.multi().dump('cart:2').del('cart:2').exec();
    const commands = (await notesOn(deployment, 'cart:1', 3)).map(({ command }) => command);
    assert.deepEqual(commands.sort(), ['DEL in MULTI', 'DUMP in MULTI', 'EVALSHA']);
  });

  test.cluster('a noted script keeps the shards of like keys together', async (deployment) => {
    const { redis } = deployment;
    const app = checkoutOn(deployment.connect());
    const maintain = await maintained(deployment);
    await app.reserve('cart:1', 'a');
    await notesOn(deployment, 'cart:1');
    for (const key of ['cart:2', 'cart:3', 'other:2']) await fillHash(redis, key, 60);

    await rejects(
      splitKey(redis, 'cart:2', { ...UNREHEARSED, together: false }),
      'MOVE_REFUSED',
      /script reserve.*leave out --spread/,
    );
    assert.equal((await planSplit(redis, 'other:2', UNREHEARSED)).together, false);
    const { stdout } = await cli(deployment.url, 'split', 'cart:2', '--shards', 4, '--rehearse', 0, '--yes');
    assert.match(
      stdout,
      /not spread +keys like "cart:\*" got EVALSHA \(script reserve\), by a client with no name at 20/,
    );
    const { bigKeys } = await scanKeys(redis, { match: 'cart:3', maxElements: 50 });
    assert.match(bigKeys[0]!.remedy!.text, /Its shards will be together, since .*reserve/);
    assert.deepEqual(
      (await maintain()).map(({ key, action }) => [key, action]),
      [['cart:3', 'moved']],
    );
    assert.deepEqual([await app.reserve('cart:2', 'a'), await app.reserve('cart:3', 'a')], [1, 1]);
  });

  test.cluster("a migration's rehearsal lets a noted script pass", async (deployment) => {
    const app = checkoutOn(deployment.connect());
    await fillHash(app, 'cart:1', 60);
    await app.reserve('cart:1', 'a');
    await notesOn(deployment, 'cart:1');
    const migrator = new Migrator(deployment.redis, { dir: migrationFolder(BIG_CARTS), rehearseMs: 300 });
    await alongside(migrator.up(), 20, () => app.reserve('cart:1', 'a'));
    assert.equal((await keyStatus(deployment.redis, 'cart:1')).together, true);
  });

  test.both(
    'a call that no shards take leaves like keys alone, until it is forgotten',
    async (deployment) => {
      const { redis } = deployment;
      const app = checkoutOn(deployment.connect({ connectionName: 'export' }));
      await Promise.all([fillHash(app, 'cart:1', 3), fillHash(app, 'cart:2', 60)]);
      await app.dump('cart:1');
      await notesOn(deployment, 'cart:2');
      const why = /keys like "cart:\*" got DUMP, by export at .*keyshard forget cart:2/;

      await rejects(splitKey(redis, 'cart:2', UNREHEARSED), 'MOVE_REFUSED', why);
      assert.equal((await planSplit(redis, 'cart:2', { shards: 4, allowDirectCalls: true })).action, 'move');
      const [named] = await new Migrator(redis, {
        dir: migrationFolder(`shardHash({ key: 'cart:2', shards: 4 })`),
        rehearseMs: 0,
      }).plan();
      assert.match(named!.refusal!, why);
      const maintain = await maintained(deployment);
      const [left, ...others] = await maintain();
      assert.deepEqual([left!.action, why.test(left!.detail), others], ['left', true, []]);
      const { remedy } = (await scanKeys(redis, { maxElements: 50 })).bigKeys[0]!;
      assert.deepEqual(
        [remedy!.migration, /^Do not split it yet: .*DUMP/.test(remedy!.text)],
        [undefined, true],
      );
      assert.match(
        (await cli(deployment.url, 'status', 'cart:2')).stdout,
        /note +keys like .*DUMP.*needs a plain key/,
      );

      assert.match((await cli(deployment.url, 'forget', 'cart:2', '--yes')).stdout, /Forgot 1 call\./);
      assert.deepEqual(
        (await maintain()).map(({ action }) => action),
        ['moved'],
      );
    },
  );

  test.standalone(
    'a key that a call reaches without naming it is noted, and stays plain',
    async (deployment) => {
      const { redis } = deployment;
      const maintain = await maintained(deployment);
      await Promise.all([fillHash(redis, 'cart:7', 60), redis.rpush('ids', 7)]);
      const byId = "return redis.call('HGET', 'cart:' .. ARGV[1], 'f1')";
      const calls = [
        (app: any) => app.multi().sort('ids', 'GET', 'cart:*->f1').exec(),
        (app: any) => app.eval("return redis.call('SORT', KEYS[1], 'GET', 'cart:*->f1')", 1, 'ids'),
        (app: any) => app.eval("return redis.call('HGET', 'cart:7', 'f1')", 0),
        (app: any) => app.eval("return redis.call('HGET', ARGV[1], 'f1')", 0, 'cart:7'),
        (app: any) => app.eval(byId, 0, 7),
        (app: any) => app.eval(byId, 1, 'cart:8', 7),
        (app: any) => app.multi().eval(byId, 0, 7).exec(),
        (app: any) =>
          app.eval(
            "local key = ARGV[1] .. redis.call('LINDEX', KEYS[1], 0) return redis.call('HGET', key, 'f1')",
            1,
            'ids',
            'cart:',
          ),
      ];
      for (const call of calls) {
        await forgetCalls(redis, 'cart:7');
        assert.match(String(await call(checkoutOn(deployment.connect()))), /v1/);
        const actions = (await maintain()).map(({ action }) => action);
        assert.deepEqual(actions, ['left'], String(call));
      }
      await split(redis, 'cart:7', 4);
      for (const call of calls) {
        const outcome = await call(checkoutOn(deployment.connect())).catch(String);
        assert.doesNotMatch(String(outcome), /v1/, String(call));
      }
    },
  );

  test.standalone(
    'a call that reaches keys in a way that survives a split is not noted',
    async (deployment) => {
      const { redis } = deployment;
      await Promise.all([fillHash(redis, 'cart:7', 60), redis.rpush('ids', 7)]);
      const app = checkoutOn(deployment.connect());
      const calls = [
        () => app.sort('ids', 'GET', 'cart:*->f1'),
        () => app.eval("return redis.call('HGET', 'cart:' .. ARGV[1], 'f1')", 1, 'cart:7', 7),
        () => app.eval("return redis.call('TTL', 'cart:' .. ARGV[1])", 0, 7),
        () => app.eval("return redis.call('HGET', KEYS[1] .. ':log', 'cart:7')", 1, 'cart:7'),
      ];
      const replies = () => Promise.all(calls.map((call) => call()));
      const before = await replies();
      await splitKey(redis, 'cart:7', UNREHEARSED);
      assert.deepEqual(await replies(), before);
    },
  );

  test.standalone(
    "under a migration's pattern, a word before the id may be an id too",
    async (deployment) => {
      const { redis } = deployment;
      const maintain = await maintained(deployment);
      await fillHash(redis, 'cart:acme:12', 3);
      await checkoutOn(deployment.connect()).dump('cart:acme:12');
      await Promise.all(['cart:globex:34', 'cart:globex:34:log'].map((key) => fillHash(redis, key, 60)));
      const [left, moved] = (await maintain()).sort((one, other) => one.action.localeCompare(other.action));
      assert.deepEqual([left!.key, left!.action, moved!.action], ['cart:globex:34', 'left', 'moved']);
      assert.match(left!.detail, /got DUMP.*keyshard forget 'cart:acme:\*'/);
      await forgetCalls(redis, 'cart:acme:*');
      assert.equal((await maintain())[0]!.action, 'moved');
    },
  );

  test.both('a refused call shows everywhere, and maintain undoes only its own split', async (deployment) => {
    const { redis, url } = deployment;
    const maintain = await maintained(deployment);
    await Promise.all(['cart:1', 'cart:2', 'cart:3'].map((key) => fillHash(redis, key, 60)));
    await maintain();
    await split(redis, 'cart:2', 8);
    const app = checkoutOn(deployment.connect({ connectionName: 'export' }));
    for (const key of ['cart:1', 'cart:2']) {
      await assert.rejects(app.dump(key), { code: 'UNSUPPORTED' });
      await untilRefusalShows(deployment, key);
    }

    const [one, all, metrics, scan, scanMetrics] = await Promise.all([
      cli(url, 'status', 'cart:1'),
      cli(url, 'status'),
      cli(url, 'status', '--prometheus'),
      cli(url, 'scan'),
      cli(url, 'scan', '--prometheus'),
    ]);
    assert.match(one.stdout, /refused +DUMP, by export at .*keyshard split cart:1 --shards 1/);
    assert.match(all.stdout, /cart:2 .*refused DUMP.*\ncart:3 [^r]*rest[^r]*\n/);
    assert.match(metrics.stdout, /keyshard_last_refusal_timestamp_seconds\{key="cart:1"\} \d{10}\n/);
    assert.match(scan.stdout, /Refusing calls\n[^]*cart:1 +DUMP, by export[^]*2 sharded keys refused a call/);
    assert.deepEqual([scan.code, /keyshard_refusing_keys 2\n/.test(scanMetrics.stdout)], [1, true]);

    await fillHash(redis, 'cart:4', 60);
    const outcomes = async () =>
      (await maintain()).map(({ key, action }) => `${String(key)} ${action}`).sort();
    assert.deepEqual(await outcomes(), ['cart:1 undone', 'cart:2 failed', 'cart:4 left']);
    assert.deepEqual([await redis.hlen('cart:1'), typeof (await app.dump('cart:1'))], [60, 'string']);
    assert.equal((await keyStatus(redis, 'cart:1')).refusals, undefined);
    await forgetCalls(redis, 'cart:2');
    assert.deepEqual(await outcomes(), ['cart:1 left', 'cart:4 moved']);
  });

  test.cluster('a refusal by spread shards names --together, and ends with them', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'cart:1', 60);
    await split(redis, 'cart:1', 4);
    const app = checkoutOn(deployment.connect());
    await assert.rejects(app.multi().hset('cart:1', 'a', 1).hlen('cart:1').exec(), { code: 'UNSUPPORTED' });
    await untilRefusalShows(deployment, 'cart:1');
    assert.match((await keyStatus(redis, 'cart:1')).refusals![0]!.remedy, /--shards 4 --together/);
    await split(redis, 'cart:1', 4, { together: true });
    assert.equal((await keyStatus(redis, 'cart:1')).refusals, undefined);
  });

  test.standalone(
    "the notes of a limited user, a keyPrefix and the proxy's clients are all found",
    async (deployment) => {
      const { redis } = deployment;
      await Promise.all(['cart:1', 'shop:v2:cart:1', 'box:1'].map((key) => fillHash(redis, key, 3)));
      await checkoutOn(await deployment.connectAs('~cart:* +@all')).dump('cart:1');
      await checkoutOn(deployment.connect({ keyPrefix: 'shop:v2:' })).dump('cart:1');
      await withProxy(deployment.url, ['--keys', 'box:*'], async (proxy) => {
        await proxy.connect({ connectionName: 'php' }).dump('box:1');
        assert.equal((await notesOn(deployment, 'box:1'))[0]!.client, 'php');
      });
      assert.equal((await notesOn(deployment, 'cart:1'))[0]!.like, 'cart:*');
      assert.equal((await notesOn(deployment, 'shop:v2:cart:1'))[0]!.like, 'shop:v2:cart:*');
    },
  );

  test.on(
    startStandalone,
    'a client that cannot write a note goes on without, and a full server takes one',
    async (deployment) => {
      const { redis } = deployment;
      await fillHash(redis, 'cart:1', 3);
      const replica = await startStandalone([`replicaof ${HOST} ${redis.options.port}`]);
      try {
        await replicaInSync(replica.servers[0]!);
        const errors: string[] = [];
        const reconnectOnError = (error: Error) => errors.push(error.message) < 0;
        const clients = [
          replica.connect({ reconnectOnError }),
          await deployment.connectAs('~* +@all -hset'),
          await deployment.connectAs('~* +@all -client -pexpire'),
        ];
        for (const client of clients) {
          const app = checkoutOn(client);
          assert.equal(await app.eval_ro("return redis.call('HLEN', KEYS[1])", 1, 'cart:1'), 3);
          await Promise.all([app.ping(), app.ping().then(() => app.ping())]);
        }
        assert.deepEqual([errors, await deployment.keys('*:notes')], [[], []]);
      } finally {
        await replica.stop();
      }
      await deployment.configure('maxmemory', 1);
      await checkoutOn(deployment.connect()).dump('cart:1');
      await notesOn(deployment, 'cart:1');
    },
  );

  test.standalone('keys that are all unlike cost few notes, and the notes stay small', async (deployment) => {
    const { redis } = deployment;
    const names = Array.from(
      { length: 600 },
      (_, at) => `${at.toString(26).replace(/\d/g, (digit) => 'QRSTUVWXYZ'[+digit]!)}:x:y`,
    );
    await Promise.all([...names, 'cart:1'].map((name) => redis.hset(name, 'a', 1)));
    const app = checkoutOn(deployment.connect(), { keys: ['*'] });
    await Promise.all(names.map((name) => app.dump(name)));
    const hash = await until('notes', async () => (await deployment.keys('*:notes'))[0]);
    await app.ping();
    assert.ok((await redis.hlen(hash)) < names.length / 2);

    // A full hash makes room by dropping what is too old to count.
    await redis.del(hash);
    await redis.hset(
      hash,
      Object.fromEntries(Array.from({ length: 1000 }, (_, at) => [`old${at}`, '[1,"",null]'])),
    );
    await checkoutOn(deployment.connect()).dump('cart:1');
    await notesOn(deployment, 'cart:1');
    assert.ok((await redis.hlen(hash)) < 1000);
  });

  test.both(
    'the rehearsal does not tell an upgraded client to upgrade, or to override it',
    async (deployment) => {
      const { redis } = deployment;
      await Promise.all([fillHash(redis, 'cart:1', 3), redis.set('cart:bits', 'x')]);
      // This user cannot leave notes, so the rehearsal is what sees it.
      const app = checkoutOn(await deployment.connectAs('~* +@all -pexpire'));
      const refusalOf = (planning: Promise<unknown>, call: () => Promise<unknown>) =>
        alongside(planning, 20, call).then(
          (plans: any) => plans[0].refusal,
          (error) => error.message,
        );
      const plan = (options = {}) => planSplit(redis, 'cart:1', { shards: 4, rehearseMs: 300, ...options });
      const chunking = new Migrator(redis, {
        dir: migrationFolder(`chunkString({ key: 'cart:bits' })`),
        rehearseMs: 300,
      });
      const cases: [string, RegExp][] = [
        [
          await refusalOf(plan(), () => app.dump('cart:1')),
          /That DUMP comes through keyshard, but no sharded key takes it/,
        ],
        [
          await refusalOf(plan({ together: false }), () => app.reserve('cart:1', 'a')),
          /needs the shards together/,
        ],
        [
          await refusalOf(chunking.plan(), () => app.getbit('cart:bits', 1)),
          /works only through ChunkedString/,
        ],
      ];
      for (const [message, advice] of cases) {
        assert.match(message, advice);
        assert.doesNotMatch(message, /has to go through withSharding|allow-direct-calls/);
      }
      assert.match(
        await refusalOf(plan(), () => redis.hlen('cart:1')),
        /has to go through withSharding.*allow-direct-calls/,
      );
    },
  );
});
