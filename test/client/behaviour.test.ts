import assert from 'node:assert/strict';
import type { Redis } from 'ioredis';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { Queue, QueueEvents, Worker } from 'bullmq';
import { Command } from 'ioredis';
import { RateLimiterRedis } from 'rate-limiter-flexible';
import { keyStatus, ShardedHash, withSharding } from '../../src';
import { COMMANDS } from '../../src/commands/table';
import { keysOf } from '../../src/redis/command-keys';
import { slotOf } from '../../src/redis/slots';
import {
  commandsDuring,
  digest,
  fields,
  fillHash,
  halfSplit,
  heldSplit,
  rejects,
  split,
  SPREAD,
} from '../support/data';
import type { Deployment } from '../support/deployment';
import { startProxy } from '../support/proxy';
import { beginSlotMigration } from '../support/slots';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const KEYS = { keys: ['{t}big', '{t}cart:*'] };
const [BIG, CART, OTHER] = ['{t}big', '{t}cart:1', '{t}other'];

async function withBigKey(deployment: Deployment, count = 100) {
  const redis = withSharding(deployment.connect(), KEYS);
  await fillHash(redis, BIG, count);
  await split(deployment.redis, BIG, 8);
  return redis;
}

function values(results: any) {
  return results.map(([error, value]: any) => error?.message ?? value);
}

suite('withSharding', (test) => {
  test.standalone('it refuses bad options, and a client that is wrapped already', async ({ redis }) => {
    for (const options of [
      undefined,
      {},
      { keys: 'a' },
      { keys: [null] },
      { keys: ['a'], shards: 0 },
      { keys: ['a'], key: 'b' },
    ])
      await rejects(() => withSharding(redis, options as any), 'INVALID_ARGUMENT');
    await rejects(() => withSharding({} as any, KEYS), 'INVALID_ARGUMENT');
    await rejects(() => withSharding(withSharding(redis, KEYS), KEYS), 'INVALID_ARGUMENT', /one call/);
  });

  test.both(
    'a key outside the scope, and a plain one inside it, cost the command alone',
    async (deployment) => {
      const redis = withSharding(deployment.connect(), KEYS);
      await redis.ping();
      await deployment.onPrimaries(() => redis.get(OTHER));
      const calls = await commandsDuring(deployment, async () => {
        await redis.set(OTHER, 'x');
        await redis.expire(OTHER, 100);
        await redis.hset(CART, fields(20_000));
        assert.equal(Object.keys(await redis.hgetall(CART)).length, 20_000);
      });
      assert.deepEqual(calls, { set: 1, expire: 1, hset: 1, hgetall: 1 });
    },
  );

  test.both('a plain key keeps Lua, WATCH, MULTI, blocking pops and the rest', async (deployment) => {
    const redis = withSharding(deployment.connect(), KEYS);
    const rival = deployment.connect();
    assert.equal(await redis.eval("return redis.call('ZADD', KEYS[1], 1, 'a', 2, 'b')", 1, CART), 2);
    assert.deepEqual(await redis.call('sort', CART, 'ALPHA', 'DESC'), ['b', 'a']);
    assert.equal(await redis.restore('{t}cart:2', 0, await redis.dumpBuffer(CART)), 'OK');
    assert.deepEqual(values(await redis.multi().del('{t}cart:2').zrange(CART, 0, -1).set(OTHER, 1).exec()), [
      1,
      ['a', 'b'],
      'OK',
    ]);
    assert.deepEqual(await redis.call('bitfield', '{t}cart:3', 'SET', 'u8', 0, 7, 'GET', 'u8', 0), [0, 7]);

    for (const isChanged of [true, false]) {
      await redis.watch(CART);
      assert.equal(await redis.eval('return 1', 1, CART), 1);
      if (isChanged) await rival.zadd(CART, 3, 'c');
      assert.deepEqual(await redis.multi().zrem(CART, 'a', 'b', 'c').exec(), isChanged ? null : [[null, 3]]);
    }
    const popped = redis.bzpopmin(CART, 10);
    await until('the pop blocks', async () =>
      (await deployment.onPrimaries((admin) => admin.info('clients'))).join().includes('blocked_clients:1'),
    );
    await rival.zadd(CART, 5, 'late');
    assert.deepEqual(await popped, [CART, 'late', '5']);
  });

  test.both('what cannot work on a sharded key is refused, and changes nothing', async (deployment) => {
    await withBigKey(deployment);
    await deployment.redis.zadd(CART, 1, 'a');
    const runner = await heldSplit(deployment, CART, 3);
    const before = await digest(deployment);
    const lines = [
      ['FCALL', 'checkout', 1, BIG],
      ['DUMP', BIG],
      ['DUMP', CART],
      ['RESTORE', BIG, 0, 'x', 'REPLACE'],
      ['OBJECT', 'ENCODING', BIG],
      ['MOVE', CART, 1],
    ] as [string, ...string[]][];
    for (const [name, ...args] of lines) {
      // The first call knows nothing of the key, and the second does.
      const redis = withSharding(deployment.connect(), KEYS);
      for (let time = 0; time < 2; time++)
        await assert.rejects(redis.call(name, ...args), {
          name: 'ReplyError',
          code: 'UNSUPPORTED',
          message: new RegExp(`^ERR "\\{t\\}(big|cart:1)" is sharded, and ${name} cannot.*--shards 1`),
        });
    }
    assert.deepEqual(await digest(deployment), before);
    await runner.finish();
  });

  test.standalone("SCAN and KEYS in a transaction hide keyshard's keys", async (deployment) => {
    const redis = await withBigKey(deployment);
    const listing = () => redis.multi().keys('*').scan(0, 'COUNT', 1000);
    assert.deepEqual(values(await listing().exec()), [[BIG], ['0', [BIG]]]);
    assert.deepEqual(values(await listing().del(BIG).exec()), [[BIG], ['0', [BIG]], 1]);
  });

  test.both('key commands take any mix of keys', async (deployment) => {
    const redis = await withBigKey(deployment);
    await Promise.all([redis.set(OTHER, 'x'), redis.hset(CART, 'a', 1)]);
    const all = [BIG, CART, OTHER, '{t}none'];
    assert.deepEqual(
      await Promise.all([
        redis.mget(all),
        redis.exists(all),
        redis.del(all),
        redis.exists(all),
        redis.get(OTHER),
      ]),
      [[null, null, 'x', null], 3, 3, 0, null],
    );
    assert.deepEqual(
      await Promise.all(
        (redis.isCluster ? (redis as any).nodes() : [redis]).map((node: any) => node.randomkey()),
      ).then((keys) => keys.filter(Boolean)),
      [],
    );
  });

  test.both('a whole read has no limit, and the wrappers take this client', async (deployment) => {
    const redis = await withBigKey(deployment, 120_000);
    assert.equal((await redis.hkeys(BIG)).length, 120_000);
    assert.ok((await redis.memory('USAGE', BIG))! > 120_000 * 12);
    assert.equal(await new ShardedHash(redis, BIG).hget('f7'), 'v7');
  });

  test.both('`shards` creates a key sharded, from a transaction too', async (deployment) => {
    const redis = withSharding(deployment.connect(), { ...KEYS, shards: 4 });
    await Promise.all([
      redis.sadd(BIG, 'a'),
      redis.multi().hset(CART, 'a', 1).expire(CART, 100).exec(),
      redis.sadd(OTHER, 'a'),
    ]);
    const shards = await Promise.all(
      [BIG, CART, OTHER].map(async (key) => (await keyStatus(redis, key)).shards),
    );
    assert.deepEqual([shards, await redis.ttl(CART)], [[4, 4, 1], 100]);
  });

  test.standalone('an absurd count of keys gets the error of Redis', async (deployment) => {
    const redis = await withBigKey(deployment);
    await assert.rejects(redis.eval('return 1', 2 ** 31, CART), /Number of keys can't be greater/);
    for (const name of ['ZUNION', 'SINTERCARD', 'LMPOP', 'ZMPOP'])
      await assert.rejects(
        redis.call(name, 2 ** 31, CART, 'MIN'),
        /^ReplyError: ERR (syntax|Number of keys)/,
      );
    assert.deepEqual(keysOf(['eval', 'script', '1e12', 'a']), ['a']);
  });

  test.both(
    'overrides, patches and transformers apply once, as on the original client',
    async (deployment) => {
      await withBigKey(deployment);
      const client = Object.assign(deployment.connect(), { ping: () => Promise.resolve('PONG') });
      const redis = withSharding(client, KEYS);
      const hget = Reflect.get(client, 'hget');
      client.hget = async function (this: any, key: string, field: string) {
        return `seen ${await hget.call(this, key, field)}`;
      };
      Command.setArgumentTransformer('pexpireat', ([key, at]) => [key, Number(at) + 1]);
      try {
        for (const key of [BIG, CART]) {
          await redis.multi().hset(key, 'a', 1).pexpireat(key, 5e12).exec();
          assert.deepEqual([await redis.hget(key, 'a'), await redis.pexpiretime(key)], ['seen 1', 5e12 + 1]);
          await redis.pexpireat(key, 6e12);
          assert.equal(await redis.pexpiretime(key), 6e12 + 1);
        }
      } finally {
        Command.setArgumentTransformer('pexpireat', (args) => args);
      }
    },
  );

  test.both('a later call does not overtake one that also names a sharded key', async (deployment) => {
    await deployment.redis.sadd(BIG, 'a', 'b');
    await split(deployment.redis, BIG, 3);
    const redis = withSharding(deployment.connect(), KEYS);
    await redis.sadd(CART, 'c');
    const results = await redis
      .pipeline()
      .sunionstore(OTHER, BIG, CART)
      .sadd(CART, 'd')
      .scard(OTHER)
      .sinterstore(OTHER, BIG)
      .scard(OTHER)
      .exec();
    assert.deepEqual(values(results), [3, 1, 3, 2, 2]);
  });

  test.cluster('a pipeline may span nodes', async (deployment) => {
    const redis = await withBigKey(deployment);
    const batch = redis.pipeline();
    for (let n = 0; n < 30; n++) batch.incr(`k${n % 10}`).hincrby(BIG, `n${n % 10}`, 1);
    assert.deepEqual(
      values(await batch.exec()),
      Array.from({ length: 60 }, (_, at) => Math.floor(at / 20) + 1),
    );
  });

  test.standalone(
    'transactions stay atomic with other keys through a split, a resplit and a merge',
    async (deployment) => {
      await fillHash(deployment.redis, BIG, 3000, () => '0');
      const clients = [0, 1, 2].map(() => withSharding(deployment.connect(), KEYS));
      let [isOver, transfers] = [false, 0];
      const work = async (redis: any, lane: number) => {
        for (let n = 0; !isOver; n++, transfers++) {
          const [from, to] = [`f${n % 7}`, `f${7 + lane}`];
          await redis.multi().hincrby(BIG, from, -1).hincrby(BIG, to, 1).incr(OTHER).expire(BIG, 1000).exec();
          const [counts, total] = values(
            await redis
              .multi()
              .hmget(BIG, Object.keys(fields(10)))
              .get(OTHER)
              .exec(),
          );
          const sum = (list: string[]) => list.reduce((all, count) => all + Number(count), 0);
          assert.deepEqual([sum(counts), sum(counts.slice(7))], [0, Number(total)]);
        }
      };
      const moves = async () => {
        for (const shards of [8, 3, 1]) await split(deployment.redis, BIG, shards);
      };
      await Promise.all([...clients.map(work), moves().finally(() => (isOver = true))]);
      assert.equal(Number(await deployment.redis.get(OTHER)), transfers);
    },
  );

  test.both('transactions that are not awaited keep their order through a move', async (deployment) => {
    const redis = await withBigKey(deployment, 2000);
    let [isOver, count] = [false, 0];
    const move = split(deployment.redis, BIG, 3).finally(() => (isOver = true));
    while (!isOver) {
      const batch = Array.from({ length: 20 }, () =>
        redis.multi().hincrby(BIG, 'n', 1).expire(BIG, 1000).exec(),
      );
      for (const results of await Promise.all(batch)) assert.deepEqual(values(results), [++count, 1]);
    }
    await move;
  });

  test.both(
    'a transaction that meets the start of a move is applied once, or under WATCH not at all',
    async (deployment) => {
      const [redis, watcher] = [0, 1].map(() => withSharding(deployment.connect(), KEYS));
      await fillHash(redis!, BIG, 2000, () => '0');
      await watcher!.watch(BIG);
      const runner = await halfSplit(deployment, BIG, 4);
      assert.deepEqual(values(await redis!.multi().hincrby(BIG, 'f1', 1).expire(BIG, 100).exec()), [1, 1]);
      assert.equal(await watcher!.multi().hincrby(BIG, 'f1', 1).exec(), null);
      await runner.finish();
      assert.deepEqual([await watcher!.hget(BIG, 'f1'), (await redis!.ttl(BIG)) > 50], ['1', true]);
    },
  );

  test.standalone('an EXPIRE gives 1, at whichever of its steps a merge ends', async (deployment) => {
    const { redis } = deployment;
    const calls = [
      (client: Redis) => withSharding(client, KEYS).expire(BIG, 1000),
      (client: Redis) => new ShardedHash(client, BIG).expire(1000),
    ];
    await fillHash(redis, BIG, 10);
    for (const call of calls) {
      for (let steps = 1; steps < 8; steps++) {
        await redis.persist(BIG);
        await split(redis, BIG, 2);
        const expiring = new Stepper<number>(deployment.connect(), call);
        await expiring.step(steps);
        await split(redis, BIG, 1);
        assert.deepEqual(
          [await expiring.finish(), (await redis.ttl(BIG)) > 900],
          [1, true],
          `${steps} steps`,
        );
      }
    }
  });

  test.standalone(
    'a transaction that Redis reads in two pieces is whole, whatever comes between',
    async (deployment) => {
      const { redis: raw, site } = deployment;
      const network = await startProxy(site.ports[0]!);
      const redis = withSharding(deployment.connect({ port: network.port }), KEYS);
      const beat = () => redis.multi().incr(OTHER).hincrby(BIG, 'n', 1).expire(BIG, 1000).exec();
      try {
        await beat();
        for (const [at, shards] of [4, 2, 1].entries()) {
          network.cut = { before: 'exec', between: () => split(raw, BIG, shards) };
          assert.deepEqual([values(await beat()), network.cut], [[at + 2, at + 2, 1], undefined]);
        }
        network.cut = { before: 'eXEC', between: () => split(raw, BIG, 3) };
        await assert.rejects(redis.eval("return redis.call('APPEND', KEYS[1], 'x')", 1, BIG), /WRONGTYPE/);
        assert.equal(await redis.hget(BIG, 'n'), '4');
        network.cut = { before: 'exec', between: () => raw.del(BIG) };
        assert.deepEqual([values(await beat()), await redis.hgetall(BIG)], [[5, 1, 1], { n: '1' }]);

        const original = deployment.connect();
        await original.watch(OTHER).then(() => raw.incr(OTHER));
        await raw.hset(CART, 'a', 1);
        for (const shards of [2, 1]) await split(raw, CART, shards);
        assert.equal(await withSharding(original, KEYS).multi().hset(CART, 'a', 2).exec(), null);
      } finally {
        network.close();
      }
    },
  );

  test.standalone(
    'a TTL command in a transaction sees whether the key is empty at that instant',
    async (deployment) => {
      const network = await startProxy(deployment.site.ports[0]!);
      const options = { ...KEYS, shards: 4 };
      const [redis, rival] = [{ port: network.port }, {}].map((where) =>
        withSharding(deployment.connect(where), options),
      );
      const play = async (client: any, key: string, change: string, interleaves: boolean) => {
        await client
          .multi()
          .hset(key, 'a', 1, change === 'hdel' ? 'z' : 'a', 1)
          .pexpireat(key, 6e12)
          .exec();
        const between = () =>
          (interleaves ? rival : client).call(change, key, 'z', ...(change === 'hset' ? [1] : []));
        if (interleaves) network.cut = { before: 'exec', between };
        else await between();
        const replies = await client
          .multi()
          .hdel(key, 'a')
          .pexpireat(key, 5e12)
          .hget(key, 'z')
          .hset(key, 'b', 1)
          .exec();
        return [values(replies), await client.pexpiretime(key)];
      };
      try {
        for (const change of ['hset', 'hdel'])
          assert.deepEqual(
            await play(redis, CART + change, change, true),
            await play(deployment.redis, change, change, false),
          );
      } finally {
        network.close();
      }
    },
  );

  test.both('an earlier transaction does not use up a later WATCH', async (deployment) => {
    const redis = await withBigKey(deployment);
    await Promise.all([redis.multi().hincrby(BIG, 'n', 1).hget(BIG, 'n').exec(), redis.watch(OTHER)]);
    await deployment.redis.set(OTHER, 'changed');
    assert.equal(await redis.multi().set(OTHER, 'mine').exec(), null);
  });

  test.cluster('a WATCH does not wait for a pop that blocks on another node', async (deployment) => {
    const redis = withSharding(deployment.connect(), KEYS);
    const { slots } = await redis.get('b').then(() => redis as any);
    const popped = redis.blpop(CART, 0);
    const elsewhere = ['a', 'b', 'c', 'd'].find(
      (key) => slots[slotOf(key as any)][0] !== slots[slotOf(CART as any)][0],
    )!;
    assert.equal(await redis.watch(elsewhere), 'OK');
    await deployment.redis.rpush(CART, 'job');
    assert.deepEqual(await popped, [CART, 'job']);
  });

  test.both('a transaction on a key that another client has emptied sets its TTL', async (deployment) => {
    const [redis, other] = [1, 2].map(() => withSharding(deployment.connect(), { ...KEYS, shards: 2 }));
    await redis!.multi().hset(BIG, 'x', 1).expire(BIG, 1000).exec();
    await redis!.hget(BIG, 'x').then(() => other!.hdel(BIG, 'x'));
    await redis!.multi().hdel(BIG, 'y').hset(BIG, 'y', 1).pexpireat(BIG, 5e12).exec();
    assert.deepEqual([await redis!.hlen(BIG), await redis!.pexpiretime(BIG)], [1, 5e12]);
  });

  test.standalone('what comes before an expiry inside a transaction is not repeated', async (deployment) => {
    const redis = await withBigKey(deployment);
    await redis.hset(BIG, 'n', 100);
    const replies = await redis
      .multi()
      .hincrby(BIG, 'n', 1)
      .pexpire(BIG, 1)
      .call('DEBUG', 'SLEEP', 0.02)
      .pttl(BIG)
      .exec();
    assert.deepEqual([values(replies).slice(0, 2), await redis.exists(BIG)], [[101, 1], 0]);
  });

  test.both('a transaction may be long', async (deployment) => {
    const transaction = (await withBigKey(deployment)).multi();
    for (let call = 0; call < 40_000; call++) transaction.hincrby(BIG, 'n', 1);
    assert.equal(values(await transaction.exec()).at(-1), 40_000);
  });

  const onWholeKey = (redis: Redis) => [
    redis.multi().set(OTHER, 'x').hset(BIG, 'a', 1).hlen(BIG),
    redis.multi().del(BIG).hset(BIG, 'a', 1),
  ];

  test.standalone(
    'a transaction on the whole key works on one server, except during a copy',
    async (deployment) => {
      const redis = await withBigKey(deployment);
      const [counting, refilling] = onWholeKey(redis);
      assert.deepEqual(values(await counting!.exec()), ['OK', 1, 101]);
      assert.deepEqual(values(await refilling!.exec()), [1, 1]);
      assert.deepEqual(await redis.hgetall(BIG), { a: '1' });

      await halfSplit(deployment, BIG, 4, SPREAD);
      const before = await digest(deployment);
      for (const transaction of onWholeKey(withSharding(deployment.connect(), KEYS)))
        await assert.rejects(transaction.exec(), { code: 'UNSUPPORTED', message: /nothing was applied/ });
      assert.deepEqual(await digest(deployment), before);
    },
  );

  test.both('a transaction that cannot be atomic is refused whole', async (deployment) => {
    await withBigKey(deployment);
    const redis = withSharding(deployment.connect(), KEYS);
    const before = await digest(deployment);
    const refused = [
      redis.multi().flushdb().hset(BIG, 'a', 1),
      ...(redis.isCluster
        ? [
            ...onWholeKey(redis),
            redis.multi().hset(BIG, 'a', 1).hset(BIG, 'b', 1),
            redis.multi().hset(BIG, 'a', 1).incr(OTHER),
          ]
        : []),
    ];
    for (const transaction of refused)
      await assert.rejects(transaction.exec(), { code: 'UNSUPPORTED', message: /nothing was applied/ });
    assert.deepEqual(await digest(deployment), before);
  });

  test.both(
    'a transaction on a key that has since become another type gets WRONGTYPE',
    async (deployment) => {
      const redis = await withBigKey(deployment);
      await redis.hget(BIG, 'f1');
      const other = withSharding(deployment.connect(), KEYS);
      await other.del(BIG);
      await other.zadd(BIG, 1, 'a');
      const results = values(await redis.multi().hset(BIG, 'a', 1).hset(BIG, 'a', 2).exec());
      assert.deepEqual(
        results.map((result: string) => result.split(' ')[0]),
        ['WRONGTYPE', 'WRONGTYPE'],
      );
    },
  );

  test.both('a key that a transaction empties loses its TTL', async (deployment) => {
    const redis = withSharding(deployment.connect(), { ...KEYS, shards: 4 });
    await redis.multi().hset(CART, 'a', 1).expire(CART, 100).exec();
    assert.deepEqual(
      values(await redis.multi().hdel(CART, 'a').hset(CART, 'a', 2).ttl(CART).exec()),
      [1, 1, -1],
    );
    assert.deepEqual(values(await redis.multi().hdel(CART, 'a').expire(CART, 100).exec()), [1, 0]);
  });

  test.both('a script on a plain key outlasts SCRIPT FLUSH and a full server', async (deployment) => {
    const redis: any = withSharding(deployment.connect(), KEYS);
    redis.defineCommand('bump', { numberOfKeys: 1, lua: "return redis.call('INCR', KEYS[1])" });
    for (const due of [1, 2, 3]) {
      assert.equal(await redis.bump(CART), due);
      await deployment.onPrimaries((admin) => admin.script('FLUSH'));
    }
    await deployment.configure('maxmemory', 1);
    await assert.rejects(redis.bump(CART), /OOM/);
    assert.equal(await redis.eval("return redis.call('GETDEL', KEYS[1])", 1, CART), '3');
  });

  test.both(
    'under a WATCH, a script keeps its place, runs once, and leaves the WATCH in force',
    async (deployment) => {
      const redis = withSharding(deployment.connect(), KEYS);
      await redis.hset(BIG, 'n', 0);
      for (const shards of [2, 1]) await split(deployment.redis, BIG, shards);
      await redis.watch(OTHER);
      if (redis.isCluster) await redis.multi().set('b', 1).exec();
      await redis.pipeline().eval("redis.call('SET', KEYS[1], 'first')", 1, CART).set(CART, 'second').exec();
      await assert.rejects(
        redis.eval("redis.call('HINCRBY', KEYS[1], 'n', 1) redis.call('GET', KEYS[1])", 1, BIG),
        /WRONGTYPE/,
      );
      await deployment.redis.set(OTHER, 'changed');
      assert.deepEqual(
        [await redis.get(CART), await redis.hget(BIG, 'n'), await redis.multi().del(OTHER).exec()],
        ['second', '1', null],
      );
    },
  );

  for (const moved of [0, 1]) {
    test.cluster(
      `nothing runs against a fence whose slot is migrating, with ${moved * 100}% of its keys moved`,
      async (deployment) => {
        await withBigKey(deployment);
        await deployment.redis.set(CART, 1);
        const finish = await beginSlotMigration(deployment, slotOf(BIG as any), moved);
        const fresh = () => withSharding(deployment.connect(), KEYS);
        try {
          await assert.rejects(fresh().eval("redis.call('SET', KEYS[1], 'x')", 1, BIG), {
            code: 'UNSUPPORTED',
          });
          await assert.rejects(fresh().multi().del(BIG).hset(BIG, 'a', 1).exec(), { code: 'UNSUPPORTED' });
          assert.equal(await fresh().eval("return redis.call('INCR', KEYS[1])", 1, CART), 2);
        } finally {
          await finish();
        }
        assert.equal(await fresh().hlen(BIG), 100);
      },
    );
  }

  test.standalone('a pipeline is resent after a reconnect, as by ioredis', async (deployment) => {
    const lossy = await startProxy(deployment.site.ports[0]!);
    const redis = withSharding(deployment.connect({ port: lossy.port }), KEYS);
    await redis.ping();
    lossy.losesReplyTo = () => lossy.repliesLost === 0;
    assert.deepEqual(
      values(await redis.pipeline().set(CART, 'a').hmset(BIG, 'a', 1).set(OTHER, 'b').exec()),
      ['OK', 'OK', 'OK'],
    );
    assert.equal(lossy.repliesLost, 1);
    lossy.close();
  });

  test.standalone('calls that wait for their turn time out together', async (deployment) => {
    await withBigKey(deployment);
    const redis = withSharding(deployment.connect({ commandTimeout: 300 }), KEYS);
    await redis.hlen(BIG);
    await deployment.redis.call('CLIENT', 'PAUSE', 60_000, 'WRITE');
    let failed = 0;
    const calls = Array.from({ length: 6 }, () =>
      redis
        .multi()
        .hdel(BIG, 'f1')
        .exec()
        .catch(() => failed++),
    );
    await calls[0];
    await until('the rest have failed', () => failed === 6, 250).finally(() =>
      deployment.redis.call('CLIENT', 'UNPAUSE'),
    );
  });

  test.both('what would leave a sharded key out of reach is refused', async (deployment) => {
    await withBigKey(deployment);
    const redis = withSharding(deployment.connect(), { ...KEYS, shards: 2 });
    await assert.rejects(redis.rename(BIG, OTHER), { code: 'UNSUPPORTED', message: /not among the keys/ });
    await deployment.redis.zadd(CART, 1, 'a');
    assert.deepEqual(
      [await redis.bzpopmin(CART, 0), await redis.rename(BIG, CART), await redis.hlen(CART)],
      [[CART, 'a', '1'], 'OK', 100],
    );
  });

  test.standalone('MULTI works command by command', async (deployment) => {
    const redis: any = await withBigKey(deployment);
    const replies = [
      await redis.multi({ pipeline: false }),
      await redis.hset(BIG, 'a', 1),
      await redis.incr(OTHER),
    ];
    assert.deepEqual([...replies, values(await redis.exec())], ['OK', 'QUEUED', 'QUEUED', [1, 1]]);
    await redis.multi({ pipeline: false });
    await redis.hset(BIG, 'a', 2);
    await assert.rejects(redis.call('nonsense'), /unknown command/);
    await assert.rejects(redis.exec(), /^ReplyError: EXECABORT/);
    await Promise.all([redis.multi({ pipeline: false }), redis.hset(BIG, 'a', 3), redis.discard()]);
    assert.equal(await redis.hget(BIG, 'a'), '1');
  });

  test.standalone('SELECT takes effect between the calls around it', async (deployment) => {
    const redis = await withBigKey(deployment);
    assert.deepEqual(
      await Promise.all([
        redis.hlen(BIG),
        redis.select(1),
        redis.hset(BIG, 'a', 1),
        redis.hlen(BIG),
        redis.select(0),
        redis.hlen(BIG),
      ]),
      [100, 'OK', 1, 1, 'OK', 100],
    );
  });

  test.both('WATCH inside a transaction does what the server does with it', async (deployment) => {
    const play = async (redis: any, key: string) => [
      await redis
        .multi()
        .watch(key)
        .hset(key, 'a', 1)
        .exec()
        .then(String, ({ message }: Error) => message),
      await redis.hget(key, 'a'),
    ];
    const due = await play(deployment.redis, 'raw');
    for (const shards of [1, 3])
      assert.deepEqual(
        await play(withSharding(deployment.connect(), { keys: ['h*'], shards }), `h${shards}`),
        due,
      );
  });

  for (const keys of [['user:*'], ['*']]) {
    test.both(`BullMQ runs jobs, with keys ${keys[0]}`, async (deployment) => {
      const connection: any = withSharding(deployment.connect({ maxRetriesPerRequest: null }), { keys });
      const settings = { connection, prefix: '{jobs}' };
      const queue = new Queue('sums', settings);
      // By default it misses the events that come before its first read, with any client.
      const events = new QueueEvents('sums', { ...settings, lastEventId: '0-0' });
      const worker = new Worker('sums', ({ data }) => Promise.resolve(data.a + data.b), settings);
      try {
        await events.waitUntilReady();
        const jobs = [
          ...(await queue.addBulk([1, 2].map((a) => ({ name: 'add', data: { a, b: 10 } })))),
          await queue.add('add', { a: 3, b: 10 }, { delay: 20 }),
        ];
        assert.deepEqual(await Promise.all(jobs.map((job) => job.waitUntilFinished(events))), [11, 12, 13]);
      } finally {
        await Promise.all([worker, events, queue].map((part) => part.close()));
      }
    });
  }

  test.both('a rate limiter works with its keys in scope', async (deployment) => {
    const storeClient = withSharding(deployment.connect(), { keys: ['limit:*'] });
    const limiter = new RateLimiterRedis({ storeClient, keyPrefix: 'limit', points: 5, duration: 100 });
    const outcomes = await Promise.allSettled(Array.from({ length: 8 }, () => limiter.consume('ada')));
    assert.deepEqual(outcomes.map(({ status }) => status[0]).join(''), 'fffffrrr');
    assert.deepEqual(
      [(await limiter.get('ada'))!.consumedPoints, await limiter.delete('ada'), await limiter.get('ada')],
      [8, true, null],
    );
  });

  test("the manual's table names each command of the command table once", () => {
    const page = readFileSync(join(__dirname, '../../docs/commands.md'), 'utf8');
    const [table] = /^\| Commands .*\n(\|.*\n)+/m.exec(page)!;
    const named = table.split('\n').flatMap((row) => row.split('|')[1]?.match(/(?<=`)[A-Z_]+(?=`)/g) ?? []);
    assert.deepEqual(named.sort(), [...COMMANDS.keys()].sort());
  });
});
