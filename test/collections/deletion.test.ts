import assert from 'node:assert/strict';
import { isDeepStrictEqual } from 'node:util';
import { cleanupKey, diagnoseKey, keyStatus, repairKey, ShardedHash } from '../../src';
import { StoredKey } from '../../src/layout/stored-key';
import { cli } from '../support/cli';
import { collectForDays, dataLeft, leftovers } from '../support/collecting';
import {
  commandsDuring,
  fields,
  fillHash,
  halfSplit,
  heldSplit,
  manifestOf,
  rejects,
  split,
  SPREAD,
} from '../support/data';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
import { until } from '../support/wait';
suite('deleting a sharded key', (test) => {
  test.both('it goes with its TTL, leaves only what expires, and comes back sharded', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 500);
    await split(redis, 'h', 4);
    const [hash, stale] = [1, 2].map(() => new ShardedHash(deployment.connect(), 'h'));
    await Promise.all([hash!.expire(100), stale!.hget('f1')]);
    assert.deepEqual([await hash!.del(), await hash!.del(), await redis.exists('h')], [1, 0, 0]);
    await until(
      'its data is freed, with no further call',
      async () => (await dataLeft(deployment)).length === 0,
    );
    assert.deepEqual(
      [await stale!.hget('f1'), await stale!.hset('new', 1), await hash!.ttl()],
      [null, 1, -1],
    );
    assert.deepEqual([(await keyStatus(redis, 'h')).shards, await hash!.hgetall()], [4, { new: '1' }]);
  });

  test.standalone(
    'the manifest does not grow with the number of moves, and cleanup leaves only what expires',
    async (deployment) => {
      const { redis } = deployment;
      await fillHash(redis, 'h', 50);
      const sizes = [];
      for (let move = 0; move < 30; move++) {
        await split(redis, 'h', 2 + (move % 2));
        await cleanupKey(redis, 'h');
        sizes.push(await redis.strlen('h'));
      }
      const { home } = await manifestOf(redis, 'h');
      // Its revision has gained a digit.
      assert.ok(sizes.at(-1)! <= sizes[11]! + 1);
      assert.deepEqual(
        (await dataLeft(deployment)).filter((key) => !key.includes(home.id)),
        ['h', StoredKey.of(redis, 'h').names.manifest],
      );
    },
  );

  test.both(
    'a raw DEL or SET means what it does in Redis, in any phase, and can be undone',
    async (deployment) => {
      const { redis } = deployment;
      const mistakes: Record<string, (key: string) => Promise<unknown>> = {
        del: (key) => redis.del(key),
        set: (key) => redis.set(key, 'x'.repeat(100)),
        recreate: (key) => redis.del(key).then(() => redis.hset(key, 'since', '1')),
        rewrite: (key) => redis.del(key),
      };
      const check = async (name: string, phase: string) => {
        const key = `${name}:${phase}`;
        const contents = await fillHash(redis, key, 700);
        await redis.expire(key, 100_000);
        const runner = await halfSplit(deployment, key, 3);
        if (phase === 'rest') await runner.finish();
        const hash = new ShardedHash(deployment.connect(), key);
        await hash.hget('f1');
        await mistakes[name]!(key);
        const isGone = () =>
          hash.hget('f1').then(
            (value) => value === null,
            (error) => name === 'set' && error.code === 'WRONG_TYPE',
          );
        await until('the client notices', isGone);
        if (phase === 'moving') await rejects(runner.finish(), 'KEY_NOT_FOUND');
        if (name === 'rewrite') await hash.hset('since', '1');

        await rejects(repairKey(redis, key), 'INVALID_ARGUMENT', /--restore.*--accept-delete/);
        const { setAside } = await repairKey(redis, key, { choice: 'restore' });
        if (name.startsWith('re'))
          assert.deepEqual(await new ShardedHash(redis, setAside!).hgetall(), { since: '1' });
        await split(redis, key, 3);
        assert.deepEqual(
          [await hash.hgetall(), (await hash.ttl()) > 99_900, (await diagnoseKey(redis, key)).damage],
          [contents, true, null],
        );
      };
      await Promise.all(
        Object.keys(mistakes).flatMap((name) => ['rest', 'moving'].map((phase) => check(name, phase))),
      );
    },
  );

  test.standalone(
    'on one server a write just after a raw DEL goes to the new key, and the rest can be given up',
    async (deployment) => {
      const { redis, url } = deployment;
      const hash = new ShardedHash(redis, 'h', { shards: 4 });
      await hash.hset(fields(50));
      await redis.del('h');
      assert.deepEqual([await hash.hset('new', '2'), await hash.hgetall()], [1, { new: '2' }]);
      assert.equal((await cli(url, 'repair', 'h', '--yes')).code, 2);
      assert.equal((await cli(url, 'repair', 'h', '--accept-delete', '--yes')).code, 0);
      assert.deepEqual([(await cleanupKey(redis, 'h')).freed, await hash.hgetall()], [1, { new: '2' }]);
    },
  );

  test.both('after a flush, what is written can be read, whoever makes the key again', async (deployment) => {
    const { redis } = deployment;
    const flush = () => deployment.onPrimaries((admin) => admin.flushdb());
    for (const state of ['rest', 'ttl', 'moving']) {
      const [writer, reader, counter] = [1, 2, 3].map(
        () => new ShardedHash(deployment.connect(), 'h', { shards: 4 }),
      );
      for (const maker of ['writer', 'raw', 'other']) {
        await flush();
        await writer!.hset(fields(100));
        if (state === 'ttl') await writer!.expire(100);
        const runner = state === 'moving' ? await halfSplit(deployment, 'h', 3) : undefined;
        await Promise.all([writer!.hlen(), reader!.hlen(), counter!.hlen()]);
        await flush();
        if (maker === 'raw') await redis.hset('h', 'first', 1);
        else
          await (
            maker === 'writer' ? writer! : new ShardedHash(deployment.connect(), 'h', { shards: 4 })
          ).hset('first', 1);
        assert.deepEqual(
          await Promise.all([writer!.hincrby('n', 1), writer!.hincrby('n', 1), writer!.hdel('first')]),
          [1, 2, 1],
        );
        assert.deepEqual([await reader!.hget('n'), await counter!.hlen(), await writer!.ttl()], ['2', 1, -1]);
        if (runner) await assert.rejects(runner.finish());
      }
    }
  });
});

suite('renaming', (test) => {
  test.both('a sharded key takes a new name with its TTL, and no element is copied', async (deployment) => {
    const { redis } = deployment;
    const [from, to] = ['{k}a', '{k}b'].map(
      (key) => new ShardedHash(redis, key, { shards: key === '{k}a' ? 8 : 3 }),
    );
    await Promise.all([from!.hset(fields(2000)), from!.expire(1000), to!.hset('old', 1)]);
    // On a cluster, the one shard of the key that it replaces is renamed too.
    const setAside = Number(redis.isCluster);
    const calls = await commandsDuring(deployment, async () =>
      assert.equal(await from!.rename('{k}b'), 'OK'),
    );
    assert.deepEqual(
      [calls.rename, calls.hscan, await to!.hgetall(), (await to!.ttl()) > 990],
      [8 + setAside, undefined, fields(2000), true],
    );
    assert.equal(await redis.exists('{k}a'), 0);
    await rejects(from!.rename('{k}b'), 'KEY_NOT_FOUND');
    await redis.pexpire('{k}b', 1);
    await collectForDays(redis);
    assert.deepEqual(await leftovers(deployment), []);
  });

  test.standalone(
    'on one server the names may have any slots, and a key that is being copied is waited for',
    async (deployment) => {
      const contents = await fillHash(deployment.redis, 'a', 100);
      const runner = await heldSplit(deployment, 'a', 4, SPREAD);
      await rejects(
        new ShardedHash(deployment.redis, 'a', { moveWaitMs: 0 }).rename('b'),
        'MOVE_IN_PROGRESS',
        /moveWaitMs/,
      );
      await Promise.all([
        new ShardedHash(deployment.redis, 'a').rename('b'),
        runner.finish().catch((error) => assert.equal(error.code, 'KEY_NOT_FOUND')),
      ]);
      assert.deepEqual(await new ShardedHash(deployment.redis, 'b').hgetall(), contents);
    },
  );

  test.standalone(
    'a key that is moving in place is renamed at once, and takes its move along',
    async (deployment) => {
      const { redis } = deployment;
      const contents = await fillHash(redis, 'a', 2000);
      const runner = await halfSplit(deployment, 'a', 4);
      assert.equal(await new ShardedHash(redis, 'a', { moveWaitMs: 0 }).rename('b'), 'OK');
      assert.deepEqual([await redis.exists('a'), await new ShardedHash(redis, 'b').hgetall()], [0, contents]);
      assert.match((await cli(deployment.url, 'status')).stdout, /^b .*moving/m);
      assert.deepEqual(await runner.finish(), { key: 'b', shards: 4, moved: true, copiesAwaitingCleanup: 0 });
      assert.equal((await split(redis, 'b', 4)).moved, false);
      assert.deepEqual(await new ShardedHash(redis, 'b').hgetall(), contents);
    },
  );

  test.both(
    'the next caller finishes a rename or a deletion that was killed at any step',
    async (deployment) => {
      const { redis } = deployment;
      const jobs: Record<
        string,
        [work: (hash: ShardedHash, to: string) => Promise<unknown>, shards: number, after: object[]]
      > = {
        rename: [(hash, to) => hash.rename(to), 3, [{}, fields(30)]],
        replace: [(hash, to) => hash.rename(to), 1, [{}, fields(30)]],
        del: [(hash) => hash.del(), 3, [{}, { old: '1' }]],
      };
      for (const [name, [work, shards, after]] of Object.entries(jobs)) {
        const outcomes = new Set<string>();
        for (let steps = 1, isOver = false; !isOver; steps++) {
          const keys = ['a', 'b'].map((end) => `{${name}${steps}}${end}`) as [string, string];
          await Promise.all([
            new ShardedHash(redis, keys[0], { shards }).hset(fields(30)),
            new ShardedHash(redis, keys[1], { shards: 2 }).hset('old', 1),
          ]);
          const killed = new Stepper(redis, (client) => work(new ShardedHash(client, keys[0]), keys[1]));
          await killed.step(steps);
          isOver = killed.isDone;
          // Saves waiting for the dead caller's lock.
          for (const key of keys) await redis.del(StoredKey.of(redis, key).names.companion('upkeep'));
          const client = Object.create(redis);
          const found = [];
          for (const key of steps % 2 ? keys : keys.toReversed())
            found[keys.indexOf(key)] = await new ShardedHash(client, key).hgetall();
          const isDone = isDeepStrictEqual(found, after);
          if (!isDone) assert.deepEqual(found, [fields(30), { old: '1' }], `${name} after ${steps}`);
          outcomes.add(String(isDone));
        }
        assert.equal(outcomes.size, 2);
      }
    },
  );
});
