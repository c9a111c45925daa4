import assert from 'node:assert/strict';
import {
  ChunkedString,
  diagnoseKey,
  keyStatus,
  listKeys,
  repairKey,
  ShardedCounter,
  ShardedHash,
  ShardedSet,
  SplitObject,
  withSharding,
} from '../../src';
import { connectionOf } from '../../src/adapters/connection-of';
import { collectorOf } from '../../src/protocol/collector/collector';
import { indexOf } from '../../src/protocol/collector/key-index';
import { sum } from '../../src/quantities';
import type { Bytes } from '../../src/redis/bytes';
import { cli } from '../support/cli';
import {
  collectForDays,
  DAY_MS,
  dataLeft,
  isIndex,
  leftovers,
  neverCollecting,
  runCollector,
} from '../support/collecting';
import { commandsDuring, fields, fillHash, halfSplit, split } from '../support/data';
import { type Deployment, startStandalone } from '../support/deployment';
import { withProxy } from '../support/keyshard-proxy';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const KEYS = ['k:hash', 'k:object', 'k:text', 'k:stock'];
/** Long enough that a key is complete, and its maker gone, before it expires. */
const BRIEF_TTL_MS = 1200;

/** One key of each kind, made by a client that then leaves. */
async function makeEachKind(deployment: Deployment, ttlMs?: number, client = deployment.connect()) {
  const hash = new ShardedHash(client, 'k:hash', { shards: 4 });
  await hash.hset(fields(50));
  if (ttlMs) await hash.pexpire(ttlMs);
  await new SplitObject<any, 'n'>(client, 'k', { hot: ['n'], ttlMs, createAs: 'split' }).set('object', {
    n: 1,
    rest: 2,
  });
  await new ChunkedString(client, 'k:text', { ttlMs, createAs: 'chunked' }).set('x'.repeat(400_000));
  if (ttlMs) await client.set('k:stock', 0, 'PX', ttlMs);
  await new ShardedCounter(client, 'k:stock', { buckets: 3 }).add(30);
  await client.quit();
}

function gone({ redis }: Deployment, keys: string[]) {
  return until(
    'the keys have expired',
    async () => sum(await Promise.all(keys.map((key) => redis.exists(key)))) === 0,
  );
}

/** Repeats `call` until no data is left. */
function untilCollected(deployment: Deployment, call: () => Promise<unknown>, limitMs = 10_000) {
  return until(
    'the data is freed',
    () => call().then(async () => (await dataLeft(deployment)).length === 0),
    limitMs,
  );
}

suite('the collector', (test) => {
  test.on(startStandalone, 'a client that logs in by a command collects too', async (deployment) => {
    const username = await deployment.addUser('~* &* +@all');
    const maker = neverCollecting(deployment.connect());
    await Promise.all([maker.ping(), dataLeft(deployment)]);
    await maker.call('ACL', 'SETUSER', 'default', 'resetpass', '>unknown');
    const client = withSharding(deployment.connect({ protocol: 2, enableReadyCheck: false }), {
      keys: ['k:*'],
    });
    await client.auth(username, 'secret');
    await assert.rejects(client.auth(username, 'wrong'), /WRONGPASS/);
    const hash = new ShardedHash(maker, 'k:hash', { shards: 4 });
    await hash.hset(fields(50));
    // A copy to another database needs a second connection too.
    assert.equal(await client.copy('k:hash', 'copy', 'DB', 1), 1);
    await hash.pexpire(50);
    await untilCollected(deployment, () => client.get('k:other'));
  });

  test.both('a client in use frees what expired keys of every kind have left', async (deployment) => {
    await makeEachKind(deployment, BRIEF_TTL_MS);
    await gone(deployment, KEYS);
    const client = withSharding(deployment.connect(), { keys: ['k:*'] });
    await untilCollected(deployment, () => client.get('unrelated'));
    await collectForDays(deployment.redis);
    assert.deepEqual(await leftovers(deployment), []);
    // What is left of a key that nobody missed goes within a minute.
    const lasting = await Promise.all(
      (await deployment.keys('k:hash*')).map((key) => deployment.redis.pttl(key)),
    );
    assert.ok(Math.max(...lasting) <= 60_000);
  });

  test.both('the proxy collects by itself, as the user that its client was', async (deployment) => {
    const rules = '~k:* +@all';
    const username = await deployment.addUser(rules);
    const own = await deployment.addUser('+@connection +cluster +info');
    const url = deployment.url.replace('//', `//${own}:secret@`);
    await withProxy(url, ['--keys', 'k:*', '--shards', 4], async (proxy) => {
      const client = proxy.connect({ username, password: 'secret' });
      await client.multi().hset('k:1', 'a', 1).pexpire('k:1', 2100).exec();
      await client.quit();
      await untilCollected(deployment, () => Promise.resolve());
    });
  });

  test.standalone('a user who may touch only some keys has an index among them', async (deployment) => {
    const rules = '~k:* +@read +@write +@scripting +@transaction +@connection -@dangerous +info +time';
    await makeEachKind(deployment, BRIEF_TTL_MS, await deployment.connectAs(rules));
    assert.ok((await deployment.keys()).every((key) => key.startsWith('k:')));
    const hash = new ShardedHash(await deployment.connectAs(rules), 'k:other');
    await untilCollected(deployment, () => hash.hget('f'), 15_000);
  });

  test.standalone('all that a client with a keyPrefix writes has that prefix', async (deployment) => {
    await makeEachKind(deployment, undefined, deployment.connect({ keyPrefix: 'app:' }));
    const keys = await deployment.keys();
    assert.deepEqual([keys.some(isIndex), keys.filter((key) => !key.startsWith('app:'))], [true, []]);
  });

  test.both('what a raw DEL or RENAME left stays for a day, and no longer', async (deployment) => {
    const { redis } = deployment;
    const others = KEYS.slice(1);
    await makeEachKind(deployment);
    await redis.del('k:hash');
    for (const key of others) await redis.rename(key, `{${key}}away`);
    const connection = connectionOf(redis);
    await until('samples have found them', async () => {
      collectorOf(connection).round([connection.prefix]);
      const lists = (await deployment.keys()).filter(isIndex);
      const drawn = await Promise.all(lists.map((list) => indexOf(connection).sample(list as Bytes, 10)));
      return drawn.flat().length === 0;
    });
    await runCollector(redis, DAY_MS - 60_000);
    await repairKey(redis, 'k:hash', { choice: 'restore' });
    for (const key of others) await redis.rename(`{${key}}away`, key);
    assert.deepEqual(
      [
        await new ShardedHash(redis, 'k:hash').hgetall(),
        await new SplitObject<any, 'n'>(redis, 'k', { hot: ['n'] }).get('object'),
        await new ChunkedString(redis, 'k:text').get(),
        await new ShardedCounter(redis, 'k:stock').total(),
      ],
      [fields(50), { n: 1, rest: 2 }, 'x'.repeat(400_000), 30],
    );

    for (const key of KEYS) await redis.del(key);
    await collectForDays(redis, 1);
    assert.deepEqual(await leftovers(deployment), []);
  });

  test.both(
    'a raw DEL of a key with a TTL can be undone, under a volatile policy too',
    async (deployment) => {
      const { redis } = deployment;
      await deployment.configure('maxmemory', '1gb', 'maxmemory-policy', 'volatile-lru');
      await deployment.onPrimaries((admin) => admin.config('RESETSTAT'));
      await makeEachKind(deployment, 500_000);
      await redis.del('k:hash');
      await repairKey(redis, 'k:hash', { choice: 'restore' });
      assert.deepEqual(
        [await new ShardedHash(redis, 'k:hash').hlen(), (await redis.ttl('k:hash')) > 490],
        [50, true],
      );
    },
  );

  test.both('a key that stays empty for a day goes, unless a client uses it', async (deployment) => {
    const { redis } = deployment;
    for (const key of ['idle', 'used']) {
      const set = new ShardedSet(deployment.connect(), key, { shards: 4 });
      await set.sadd('a').then(() => set.srem('a'));
    }
    await runCollector(redis, DAY_MS + 1000);
    assert.equal((await keyStatus(redis, 'idle')).shards, 4);
    await new ShardedSet(redis, 'used').scard();
    await runCollector(redis, 2 * DAY_MS + 2000);
    assert.deepEqual([await redis.exists('idle'), await redis.exists('used')], [0, 1]);
    await collectForDays(redis, 3);
    assert.deepEqual(await leftovers(deployment), []);
  });

  test.both('a key that ends during a move, or after a merge, leaves nothing', async (deployment) => {
    const { redis } = deployment;
    for (const key of ['moving', 'merged'])
      await fillHash(redis, key, 700).then(() => redis.expire(key, 1000));
    await halfSplit(deployment, 'moving', 3);
    await split(redis, 'merged', 3).then(() => split(redis, 'merged', 1));
    for (const key of ['moving', 'merged']) await redis.del(key);
    await collectForDays(redis);
    assert.deepEqual(await leftovers(deployment), []);
  });

  test.both(
    'one that is killed at any step is finished by the next, beside a new key',
    async (deployment) => {
      const { redis } = deployment;
      for (let steps = 1, isOver = false; !isOver; steps += 3) {
        const client = deployment.connect();
        const hash = new ShardedHash(client, 'h', { shards: 2 });
        await Promise.all([hash.hset(fields(20)), hash.pexpire(50_000)]);
        client.disconnect();
        await redis.del('h');
        const killed = new Stepper(redis, (stepped) => runCollector(stepped, 60_000));
        await killed.step(steps);
        isOver = killed.isDone;
        // Saves waiting for the dead collector's lock.
        for (const lock of await deployment.keys('*:upkeep')) await redis.del(lock);
        const next = new ShardedHash(deployment.connect(), 'h', { shards: 2 });
        await next.hset('new', steps);
        await collectForDays(redis);
        assert.deepEqual(
          [await next.hgetall(), (await diagnoseKey(redis, 'h')).damage],
          [{ new: String(steps) }, null],
        );
        await next.del();
        await collectForDays(redis, 7);
        assert.deepEqual(await leftovers(deployment), [], `after ${steps} steps`);
      }
    },
  );

  test.standalone(
    'a round with nothing due is a few commands, however many keys there are',
    async (deployment) => {
      const objects = new SplitObject<any, 'n'>(deployment.redis, 'p', {
        hot: ['n'],
        ttlMs: 500_000,
        createAs: 'split',
      });
      await Promise.all(Array.from({ length: 2000 }, (_, id) => objects.set(id, { n: 1 })));
      const client = deployment.connect();
      await client.ping();
      const connection = connectionOf(client);
      const calls = await commandsDuring(deployment, async () => {
        for (let round = 0; round < 20; round++) {
          collectorOf(connection).round([connection.prefix]);
          await client.ping();
        }
      });
      const { ping, hello, client: _client, ...own } = calls;
      assert.deepEqual([ping, hello, _client, own.eval], [20, undefined, undefined, undefined]);
      assert.ok(own.pexpiretime! > 0 && sum(Object.values(own)) <= 5 * 20 + 1, JSON.stringify(calls));
    },
  );

  test.standalone('its second connection ends with the client', async (deployment) => {
    await makeEachKind(deployment, BRIEF_TTL_MS);
    const client = deployment.connect({ connectionName: 'collecting' });
    const connections = async () =>
      String(await deployment.redis.client('LIST')).split('name=collecting').length - 1;
    await untilCollected(deployment, () => new ShardedHash(client, 'other').hget('f'));
    assert.equal(await connections(), 2);
    await client.quit();
    await until('both have ended', async () => (await connections()) === 0, 2000);
  });

  test.standalone('status finds keys through the index, and says how many are due', async (deployment) => {
    const { redis, url } = deployment;
    await makeEachKind(deployment);
    let listed: any[] = [];
    const calls = await commandsDuring(
      deployment,
      async () => (listed = await listKeys(redis, { fromIndex: true })),
    );
    assert.deepEqual([listed, listed.length, calls.scan], [await listKeys(redis), 3, undefined]);

    const client = deployment.connect();
    await new ChunkedString(client, 'brief', { ttlMs: BRIEF_TTL_MS, createAs: 'chunked' })
      .set('x')
      .then(() => client.quit());
    await gone(deployment, ['brief']);
    const { keys, awaitingCollection } = JSON.parse(
      (await cli(url, 'status', '--from-index', 'k:t', '--json')).stdout,
    );
    assert.deepEqual([keys.map(({ key }: any) => key), awaitingCollection], [['k:text'], 1]);
  });
});
