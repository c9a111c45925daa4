import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import {
  abortMove,
  BoundedList,
  ChunkedString,
  keyStatus,
  ShardedCounter,
  ShardedHash,
  ShardedSet,
  splitKey,
  SplitObject,
} from '../../src';
import { sum } from '../../src/quantities';
import { collectForDays, DAY_MS, expiringPieces, leftovers, neverCollecting } from '../support/collecting';
import {
  commandsDuring,
  fields,
  fillHash,
  halfSplit,
  heldSplit,
  rejects,
  split,
  SPREAD,
} from '../support/data';
import type { Deployment } from '../support/deployment';
import { suite } from '../support/suite';
import { until } from '../support/wait';

async function assertOnlyKeyExpires(deployment: Deployment) {
  assert.deepEqual(await expiringPieces(deployment), []);
}

suite('TTLs', (test) => {
  test.cluster('a write sends the same commands with a TTL as without', async (deployment) => {
    const sent = [];
    for (const key of ['lasting', 'expiring']) {
      const hash = new ShardedHash(neverCollecting(deployment.connect()), key, { shards: 4 });
      await hash.hset(fields(400));
      if (key === 'expiring') await hash.expire(1000);
      const {
        hset,
        hdel,
        exists,
        eval: scripts = 0,
      } = await commandsDuring(deployment, async () => {
        for (let field = 0; field < 50; field++)
          await hash.hset(`new${field}`, 1).then(() => hash.hdel(`f${field}`));
      });
      assert.ok(scripts < 5, 'only refreshes are scripts');
      sent.push([hset, hdel, exists]);
    }
    assert.deepEqual(sent, Array(2).fill([50, 50, 50]));
  });

  test.eachPlacement(
    'a TTL costs a write nothing on one server, and makes a removal one script',
    async (deployment, placement) => {
      for (const key of ['lasting', 'expiring']) {
        const hash = new ShardedHash(neverCollecting(deployment.connect()), key, { ...placement, shards: 4 });
        await hash.hset(fields(400));
        if (key === 'expiring') await hash.expire(1000);
        const calls = await commandsDuring(deployment, async () => {
          for (let field = 0; field < 50; field++)
            await hash.hset(`new${field}`, 1).then(() => hash.hdel(`f${field}`));
        });
        const scripts = (calls.eval ?? 0) + (calls.evalsha ?? 0);
        const refreshes = scripts - (key === 'expiring' ? 50 : 0);
        assert.ok(refreshes >= 0 && refreshes < 5, JSON.stringify(calls));
        assert.deepEqual([calls.hset, calls.hdel, calls.exists], [50, 50, 50]);
      }
    },
  );

  test.both(
    'a TTL survives split, reshard, abort and merge, and may change at any point',
    async (deployment) => {
      const { redis } = deployment;
      await redis.hset('h', 'first', '1');
      await redis.expire('h', 1000);
      const deadline = await redis.pexpiretime('h');
      const hash = new ShardedHash(redis, 'h');
      await split(redis, 'h', 8);
      await hash.hset(fields(500));
      assert.equal(await hash.pexpiretime(), deadline);
      await assertOnlyKeyExpires(deployment);

      const runner = await halfSplit(deployment, 'h', 5);
      for (const change of [() => hash.expire(100_000), () => hash.persist(), () => hash.expire(5000)]) {
        assert.equal(await change(), 1);
        await hash.hset(fields(50, () => 'new'));
        await assertOnlyKeyExpires(deployment);
      }
      await abortMove(redis, 'h');
      await assert.rejects(runner.finish());
      await assertOnlyKeyExpires(deployment);
      await split(redis, 'h', 1);
      assert.deepEqual([(await redis.ttl('h')) > 4990, await redis.hlen('h')], [true, 501]);
      await redis.pexpire('h', 1);
      await collectForDays(redis);
      assert.deepEqual(await leftovers(deployment), []);
    },
  );

  test.standalone(
    'a sliding TTL outlasts a slow move, and a renewal takes few commands',
    async (deployment) => {
      const { redis } = deployment;
      await fillHash(redis, 'h', 3000);
      const hash = new ShardedHash(deployment.connect(), 'h');
      await hash.pexpire(1200);
      let isOver = false;
      const move = splitKey(redis, 'h', { shards: 512, rate: 2500 }).finally(() => (isOver = true));
      await until('the move ends', async () => (assert.equal(await hash.pexpire(1200), 1), isOver));
      assert.deepEqual([(await move).shards, await hash.hlen()], [512, 3000]);

      await hash.expire(10);
      const calls = await commandsDuring(deployment, async () => {
        for (let renewal = 0; renewal < 200; renewal++) await hash.expire(10);
      });
      assert.ok(sum(Object.values(calls)) <= 10 * 200, JSON.stringify(calls));
    },
  );

  test.both(
    'a key expires whole, for a client that did not shorten it too, in any phase',
    async (deployment) => {
      const { redis } = deployment;
      for (const key of ['rest', 'moving']) {
        await fillHash(redis, key, 1000);
        const runner = await halfSplit(deployment, key, 3);
        if (key === 'rest') await runner.finish();
        const [one, other] = [1, 2].map(() => new ShardedHash(deployment.connect(), key));
        await one!.expire(30);
        await other!.hset('before', 1);
        await one!.pexpire(100);
        await until('it has expired', async () => (await redis.exists(key)) === 0);
        assert.deepEqual([await other!.hget('f1'), await other!.hincrby('before', 5)], [null, 5]);
        if (key === 'moving') await rejects(runner.finish(), 'KEY_NOT_FOUND', /expired/);
        assert.deepEqual(
          [await one!.hgetall(), await one!.ttl(), (await keyStatus(redis, key)).shards],
          [{ before: '5' }, -1, 3],
        );
      }
    },
  );

  test.both('a key that is emptied loses a TTL that another client has just given it', async (deployment) => {
    const [one, other] = [1, 2].map(() => new ShardedHash(deployment.connect(), 'h', { shards: 4 }));
    await one!.hset('a', 1);
    await other!.expire(100);
    await one!.hdel('a');
    await one!.hset('b', 1);
    assert.equal(await other!.ttl(), -1);

    await other!.expire(100);
    await one!.persist();
    await one!.hdel('b');
    assert.deepEqual([await other!.expire(100), await other!.hset('c', 1), await other!.ttl()], [0, 1, -1]);
  });

  test.both('an emptied key loses its TTL, in any phase, and its name is free', async (deployment) => {
    const { redis } = deployment;
    for (const phase of ['rest', 'copying', 'closing']) {
      const contents = await fillHash(redis, phase, 20);
      await redis.expire(phase, 1000);
      // Only a copy has a closing phase.
      const options = phase === 'closing' ? { phase, ...SPREAD } : {};
      const runner = await heldSplit(deployment, phase, 4, options);
      if (phase === 'rest') await runner.finish();
      const hash = new ShardedHash(redis, phase);
      await hash.hdel(Object.keys(contents));
      assert.equal(await redis.exists(phase), 0);
      await runner.finish().catch((error) => assert.match(error.code, /MOVE_ABORTED|KEY_NOT_FOUND/));
      const replies = await Promise.all([
        hash.hset('a', 1),
        hash.expire(100),
        hash.hdel('a'),
        hash.hset('b', 2),
        hash.ttl(),
      ]);
      assert.deepEqual(replies, [1, 1, 1, 1, -1]);
    }
  });

  test.standalone('an emptied key with no TTL stays sharded until its name is wanted', async ({ redis }) => {
    const others: Record<string, () => Promise<unknown>> = {
      set: () => new ShardedSet(redis, 'set').sadd('a'),
      list: () => new BoundedList(redis, 'list', { max: 5 }).lpush('a'),
      string: () => new ChunkedString(redis, 'string').set('a'),
      counter: () => new ShardedCounter(redis, 'counter').add(1),
      'p:1': () => new SplitObject(redis, 'p', { hot: ['a'] }).set(1, { a: 1 }),
    };
    for (const [key, use] of Object.entries(others)) {
      const hash = new ShardedHash(redis, key, { shards: 4 });
      await hash.hset('a', 1);
      await rejects(use(), 'WRONG_TYPE');
      await hash.hdel('a');
      assert.deepEqual(
        [await hash.exists(), await hash.expire(5), (await keyStatus(redis, key)).shards],
        [0, 0, 4],
      );
      await use();
      await rejects(hash.hget('a'), 'WRONG_TYPE');
    }
  });

  test.cluster('a write that races the last removal is never lost', async (deployment) => {
    const [one, other] = [1, 2].map(() => new ShardedSet(deployment.connect(), 's', { shards: 4 }));
    for (let round = 0; round < 20; round++) {
      await Promise.all([one!.del(), one!.sadd('old'), one!.expire(100)]);
      // The delay makes the write meet another step of the removal in each round. Any order must pass.
      await Promise.all([one!.srem('old'), sleep(round % 5).then(() => other!.sadd('new'))]);
      assert.deepEqual(await one!.smembers(), ['new']);
    }
  });

  test.both(
    'a raw PERSIST or a longer raw EXPIRE keeps all of an idle key, of any kind',
    async (deployment) => {
      const { redis } = deployment;
      const open = (client: any, name: string) => ({
        hash: new ShardedHash(client, `h:${name}`, { shards: 4 }),
        objects: new SplitObject<any, 'n'>(client, 'p', { hot: ['n'], ttlMs: 50_000 }),
        text: new ChunkedString(client, `text:${name}`, { ttlMs: 50_000, createAs: 'chunked' }),
        counter: new ShardedCounter(client, `stock:${name}`, { buckets: 3 }),
      });
      const changes = {
        persist: (key: string) => redis.persist(key),
        longer: (key: string) => redis.pexpire(key, 30 * DAY_MS),
      };
      for (const [name, change] of Object.entries(changes)) {
        const client = deployment.connect();
        const { hash, objects, text, counter } = open(client, name);
        await redis.set(`stock:${name}`, 0, 'EX', 50);
        await Promise.all([hash.hset(fields(50)), hash.expire(50), objects.set(name, { n: 1, rest: 'x' })]);
        await Promise.all([text.set('x'.repeat(700_000)), counter.add(30)]);
        client.disconnect();
        for (const start of ['h', 'p', 'text', 'stock']) assert.equal(await change(`${start}:${name}`), 1);
      }
      await assertOnlyKeyExpires(deployment);
      await collectForDays(redis);
      for (const name of Object.keys(changes)) {
        const { hash, objects, text, counter } = open(redis, name);
        assert.deepEqual(
          [await hash.hgetall(), await objects.get(name), (await text.get())?.length, await counter.total()],
          [fields(50), { n: 1, rest: 'x' }, 700_000, 30],
        );
      }
    },
  );
});
