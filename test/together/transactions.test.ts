import assert from 'node:assert/strict';
import { keyStatus, withSharding } from '../../src';
import { slotOf } from '../../src/redis/slots';
import { collectForDays, dataLeft } from '../support/collecting';
import { fields, fillHash, split } from '../support/data';
import { Deployment, replicaInSync } from '../support/deployment';
import { HOST, Server } from '../support/server';
import { beginSlotMigration } from '../support/slots';
import { suite } from '../support/suite';
import { until } from '../support/wait';
import { atRest, fillBoard, fillSet, type Layout, LAYOUTS, PLAIN, SHARDED, Twins } from './twins';

const fillCart = (raw: any, key: string) => fillHash(raw, key, 400);

/** The results of a transaction, with errors as their messages and the first reply in order. */
const withFirstSorted = (results: any[]) =>
  results.map(([error, reply], at) => error?.message ?? (at === 0 ? reply.toSorted() : reply));
const withMessages = (results: any[]) => results.map(([error, reply]) => error?.message ?? reply);

/** The transactions that applications most often run on a big key. */
async function runUsualTransactions(deployment: Deployment, layout: Layout) {
  const twins = new Twins(deployment);
  await twins.make('cart', layout, fillCart);
  await twins.make('tags', layout, fillSet(400));
  await twins.make(
    'board',
    layout,
    fillBoard(400, (at) => at % 50),
  );
  await twins.make('window', layout, fillBoard(400));

  await twins.agree((client, at) => client.multi().hset(`${at}cart`, 'new', 1).hlen(`${at}cart`).exec());
  await twins.agree((client, at) =>
    client.multi().zincrby(`${at}board`, 7, 'm3').zrevrank(`${at}board`, 'm3').exec(),
  );
  await twins.agree((client, at) =>
    client
      .multi()
      .zinterstore(`${at}both`, 3, `${at}board`, `${at}window`, `${at}tags`, 'WEIGHTS', 1000, 1, 0)
      .zrevrange(`${at}both`, 0, 9, 'WITHSCORES')
      .del(`${at}both`)
      .exec(),
  );
  await twins.agree((client, at) =>
    client
      .multi()
      .zremrangebyscore(`${at}window`, 0, 149)
      .zadd(`${at}window`, 400, 'now')
      .zcard(`${at}window`)
      .pexpire(`${at}window`, 60_000)
      .incr(`${at}outside`)
      .exec(),
  );
  await twins.agree(
    (client, at) => client.multi().smembers(`${at}tags`).del(`${at}tags`).exists(`${at}tags`).exec(),
    withFirstSorted,
  );
  await twins.agree((client, at) =>
    client
      .multi()
      .expire(`${at}cart`, 100)
      .del(`${at}cart`)
      .hset(`${at}cart`, fields(30))
      .ttl(`${at}cart`)
      .exec(),
  );
  await twins.agree(async (client, at) => [
    await client.hgetall(`${at}cart`),
    await client.exists(`${at}tags`, `${at}both`),
    await client.zrange(`${at}window`, 0, -1),
    await client.ttl(`${at}window`),
  ]);
}

async function withReplica() {
  const primary = await Server.start();
  const replica = await Server.start([`replicaof ${HOST} ${primary.port}`]);
  await replicaInSync(replica);
  return new Deployment('standalone', [primary, replica]);
}

suite('transactions on shards that are together', (test) => {
  for (const [when, layout] of LAYOUTS) {
    test.both(`give Redis's replies ${when}`, (deployment) => runUsualTransactions(deployment, layout));
  }

  test.standalone(
    "give Redis's replies on one server if the shards are spread, as 0.2.0 left them",
    (deployment) =>
      runUsualTransactions(deployment, ({ redis }, key) => split(redis, key, 8, { together: false })),
  );

  test.cluster('are refused on spread shards, with the way out and nothing applied', async (deployment) => {
    const twins = new Twins(deployment);
    await twins.make('cart', ({ redis }, key) => split(redis, key, 8), fillCart);
    const key = `${SHARDED}cart`;
    await assert.rejects(twins.client.multi().hset(key, 'new', 1).hlen(key).exec(), {
      code: 'UNSUPPORTED',
      message: /--together/,
    });
    assert.equal(await twins.client.hlen(key), 400);
  });

  for (const [when, layout] of LAYOUTS) {
    test.standalone(`scan a key from end to end ${when}`, async (deployment) => {
      const twins = new Twins(deployment);
      await twins.make('tags', layout, fillSet(700));
      await twins.agree(async (client, at) => {
        const seen = new Set<string>();
        let cursor = '0';
        do {
          const results: any = await client
            .multi()
            .sscan(`${at}tags`, cursor, 'COUNT', 50)
            .scard(`${at}tags`)
            .exec();
          cursor = results[0][1][0];
          for (const member of results[0][1][1]) seen.add(member);
        } while (cursor !== '0');
        return [...seen].sort();
      });
    });
  }

  test.standalone('see a key to their end if its deadline falls while they run', async (deployment) => {
    const twins = new Twins(deployment);
    const outlastDeadline = `local function now() local time = redis.call('TIME') return time[1] * 1000 + time[2] / 1000 end
      local deadline = now() + 30
      while now() <= deadline do end`;
    // The second has a plain key among its operands, so that its commands cannot share a script.
    for (const operand of ['joined', 'other']) {
      await twins.make(operand, atRest, fillSet(50));
      await twins.agree(async (client, at) => {
        const key = at + operand;
        const results = await client
          .multi()
          .sadd(key, 'first')
          .pexpire(key, 20)
          .eval(outlastDeadline, 0)
          .sintercard(2, key, operand === 'other' ? '{t}:absent' : key)
          .sadd(key, 'first', 'second')
          .scard(key)
          .exec();
        await until('the key has expired', async () => (await client.exists(key)) === 0, 2000);
        return withMessages(results!);
      });
    }
  });

  test.standalone('fail a scan with a bad count, whichever shards are empty', async (deployment) => {
    const twins = new Twins(deployment);
    await twins.make('one', atRest, (raw, key) => raw.hset(key, 'hello', 1));
    await twins.agree(
      (client, at) =>
        client.multi().hscan(`${at}one`, 0, 'COUNT', 0).hincrbyfloat(`${at}one`, 'n', 'inf').exec(),
      withMessages,
    );
  });

  test.both('rename keys in a chain, and a failed command leaves the rest to run', async (deployment) => {
    const twins = new Twins(deployment);
    await twins.make('a', atRest, fillCart);
    await twins.make('b', atRest, fillSet(300));
    await twins.agree(
      (client, at) =>
        client
          .multi()
          .expire(`${at}a`, 1000)
          .rename(`${at}a`, `${at}swap`)
          .rename(`${at}b`, `${at}a`)
          .rename(`${at}swap`, `${at}b`)
          .hlen(`${at}a`)
          .rename(`${at}swap`, `${at}a`)
          .hset(`${at}b`, 'new', 1)
          .exec(),
      withMessages,
    );
    await twins.agree(async (client, at) => [
      await client.scard(`${at}a`),
      await client.hgetall(`${at}b`),
      await client.ttl(`${at}a`),
      (await client.ttl(`${at}b`)) > 900,
      await client.exists(`${at}swap`),
    ]);
    await twins.agree((client, at) => client.del(`${at}a`, `${at}b`));
    await collectForDays(twins.raw);
    assert.deepEqual(await dataLeft(deployment), []);
  });

  test.both(
    'keep their place before a later call when the server has forgotten their script',
    async (deployment) => {
      const twins = new Twins(deployment);
      await twins.make('cart', atRest, fillCart);
      await twins.agree(async (client, at) => {
        const key = `${at}cart`;
        await client.hlen(key);
        await deployment.onPrimaries((admin) => admin.script('FLUSH'));
        const first = client.multi().hset(key, 'f1', 'first').hlen(key).exec();
        await new Promise(setImmediate);
        return Promise.all([first, client.hset(key, 'f1', 'second', 'f2', 'second'), client.hget(key, 'f1')]);
      });
    },
  );

  test.standalone('are refused whole if memory is full, unless they only remove', async (deployment) => {
    const twins = new Twins(deployment);
    await twins.make('cart', atRest, fillCart);
    await deployment.configure('maxmemory', 1);
    await twins.agree((client, at) =>
      client
        .multi()
        .hdel(`${at}cart`, 'f1')
        .hset(`${at}cart`, 'new', 1)
        .exec()
        .catch((error) => error.message),
    );
    await deployment.configure('maxmemory', 0);
    await twins.agree((client, at) => client.hgetall(`${at}cart`));
  });

  test.standalone('are refused whole if the user may not run one of their commands', async (deployment) => {
    const twins = new Twins(deployment);
    await twins.make('cart', atRest, fillCart);
    const limited = withSharding(await deployment.connectAs('~* +@all -hlen'), { keys: [`${SHARDED}*`] });
    const key = `${SHARDED}cart`;
    await assert.rejects(limited.multi().hset(key, 'new', 1).hlen(key).exec(), /EXECABORT/);
    assert.equal(await twins.client.hexists(key, 'new'), 0);
  });

  test.on(withReplica, 'read on a replica, and are refused there if they write', async (deployment) => {
    const twins = new Twins(deployment);
    await twins.make('cart', atRest, fillCart);
    await deployment.replicated();
    const replica = withSharding(deployment.connect({ port: deployment.servers[1]!.port }), {
      keys: ['{t}*'],
    });
    for (const key of [`${PLAIN}cart`, `${SHARDED}cart`]) {
      assert.deepEqual(withMessages((await replica.multi().hlen(key).hget(key, 'f7').exec())!), [400, 'v7']);
      await assert.rejects(replica.multi().hlen(key).hset(key, 'new', 1).exec(), /EXECABORT/);
    }
  });

  test.cluster('wait while their slot migrates, and then see every shard', async (deployment) => {
    const twins = new Twins(deployment);
    await twins.make('cart', atRest, fillCart);
    const key = `${SHARDED}cart`;
    await deployment.onPrimaries((admin) => admin.config('RESETSTAT'));
    const finish = await beginSlotMigration(deployment, slotOf(key as any));
    const results = twins.client.multi().hset(key, 'new', 1).hlen(key).exec();
    const length = twins.client.hlen(key);
    await until('it has met the migrating slot', async () =>
      /TRYAGAIN|ASK/.test((await deployment.onPrimaries((admin) => admin.info('errorstats'))).join()),
    );
    await finish();
    assert.deepEqual([withMessages((await results)!), await length], [[1, 401], 401]);
    assert.equal((await keyStatus(twins.raw, key)).together, true);
  });
});
