import assert from 'node:assert/strict';
import { createHash } from 'node:crypto';
import type { Redis } from 'ioredis';
import { keyStatus, withSharding } from '../../src';
import { commandsDuring, fields, fillHash, halfSplit, split, SPREAD } from '../support/data';
import type { Deployment } from '../support/deployment';
import { BareClient, withProxy } from '../support/keyshard-proxy';
import { startProxy } from '../support/proxy';
import type { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const KEYS = { keys: ['in:*'] };

/** Runs `work`, and gives the marks among the arguments of the commands that the server applied, in its order. */
async function marksApplied(deployment: Deployment, work: () => Promise<unknown>) {
  const monitor = await deployment.connect().monitor();
  const lastSeenAt = new Map<string, number>();
  let lines = 0;
  // A command that a fence refused is shown too, so a mark counts where it was last seen.
  monitor.on('monitor', (_time: string, words: string[]) => {
    for (const word of words) if (word.startsWith('mark')) lastSeenAt.set(word, lines++);
  });
  try {
    await work();
    await deployment.redis.echo('mark of the end');
    await until('MONITOR has caught up', () => lastSeenAt.delete('mark of the end'));
  } finally {
    monitor.disconnect();
  }
  return [...lastSeenAt].sort(([, a], [, b]) => a - b).map(([mark]) => mark);
}

/** Writes to each key twice over, with a PUBLISH after each write, and checks that all of it was applied in order. */
async function assertInOrder(deployment: Deployment, client: Redis, keys: string[]) {
  const marks: string[] = [];
  const mark = () => marks[marks.push(`mark${marks.length}`) - 1]!;
  const pipeline = client.pipeline();
  for (const key of [...keys, ...keys]) pipeline.hset(key, 'field', mark()).publish('news', mark());
  void (pipeline as any).multi().hset(keys[0], 'field', mark()).exec();
  pipeline.set('outside', mark());
  const applied = await marksApplied(deployment, async () => {
    for (const [error] of (await pipeline.exec())!) assert.ifError(error);
  });
  assert.deepEqual(applied, marks);
}

/** A sharded key, a plain one, one that is moving in place, one that is being copied, and one that does not exist. */
async function keysOfEveryKind(deployment: Deployment) {
  const { redis } = deployment;
  const existing = ['in:sharded', 'in:plain', 'in:moving', 'in:copying'];
  await Promise.all(existing.map((key) => fillHash(redis, key, 600)));
  await split(redis, 'in:sharded', 4);
  const runners = [
    await halfSplit(deployment, 'in:moving', 4),
    await halfSplit(deployment, 'in:copying', 4, SPREAD),
  ];
  const finishMoves = () => Promise.all(runners.map((runner) => runner.finish()));
  return { finishMoves, keys: [...existing, 'in:absent'] };
}

/** Ends a copy that a rename is waiting for. The rename may take the key away before the runner's last look at it. */
async function finishForRename(runner: Stepper<unknown>) {
  await runner.finish().catch((error) => assert.equal(error.code, 'KEY_NOT_FOUND', error));
}

suite('order across keys on one server', (test) => {
  for (const shards of [1, 4]) {
    test.standalone(`a pipeline takes effect in order, with shards: ${shards}`, async (deployment) => {
      const { finishMoves, keys } = await keysOfEveryKind(deployment);
      for (const some of [keys, ...keys.map((key) => [key])]) {
        // The first pipeline knows nothing of its keys, and the second does.
        const client = withSharding(deployment.connect(), { ...KEYS, shards });
        await deployment.redis.del('in:absent');
        await assertInOrder(deployment, client, some);
        await assertInOrder(deployment, client, some);
      }
      await finishMoves();
    });
  }

  test.standalone(
    'so does one that meets a layout which has changed since it was cached',
    async (deployment) => {
      const client = withSharding(deployment.connect(), KEYS);
      for (const shards of [4, 2, 1]) {
        await assertInOrder(deployment, client, ['in:a', 'in:b']);
        await split(deployment.redis, 'in:a', shards);
      }
      await assertInOrder(deployment, client, ['in:a', 'in:b']);
    },
  );

  test.standalone('so do the commands of a new connection to the proxy', async (deployment) => {
    const { finishMoves, keys } = await keysOfEveryKind(deployment);
    await withProxy(deployment.url, ['--keys', 'in:*'], async (proxy) => {
      for (const some of [keys, ['in:sharded']]) await assertInOrder(deployment, proxy.connect(), some);

      const client = proxy.bare();
      const applied = await marksApplied(deployment, () => {
        client.write('HSET in:sharded field mark0');
        client.write('PUBLISH news mark1');
        return client.read(2);
      });
      assert.deepEqual(applied, ['mark0', 'mark1']);
    });
    await finishMoves();
  });

  test.standalone('a pop that blocks does not keep an earlier write from its shard', async (deployment) => {
    const { redis } = deployment;
    await redis.hset('in:jobs', 'seed', 1);
    await split(redis, 'in:jobs', 4);
    const worker = withSharding(deployment.connect(), KEYS);
    const requestAndReply = async (job: string, replied: Promise<unknown>) => {
      await until('the job is there', () => worker.hget('in:jobs', job));
      await redis.lpush('reply', 'done');
      await replied;
    };
    const inPipeline = (client: Redis, job: string) =>
      client.pipeline().hset('in:jobs', job, 1).brpop('reply', 0).exec();

    await requestAndReply('a', inPipeline(withSharding(deployment.connect(), KEYS), 'a'));
    const client = withSharding(deployment.connect(), KEYS);
    await requestAndReply('b', Promise.all([client.hset('in:jobs', 'b', 1), client.brpop('reply', 0)]));
    await withProxy(deployment.url, ['--keys', 'in:*'], (proxy) =>
      requestAndReply('c', inPipeline(proxy.connect(), 'c')),
    );
  });

  test.standalone(
    'a pipeline on many keys costs one more round trip, and not one for each',
    async (deployment) => {
      await deployment.redis.hset('in:0', 'seed', 1);
      await split(deployment.redis, 'in:0', 4);
      const network = await startProxy(deployment.site.ports[0]!);
      const client = withSharding(deployment.connect({ port: network.port }), KEYS);
      await client.hget('in:0', 'seed');
      const requests: string[] = [];
      network.losesReplyTo = (request) => requests.push(request) < 0;
      const pipeline = client.pipeline();
      for (let key = 0; key < 100; key++)
        pipeline.hset(`in:${key}`, 'field', 1).expire(`in:${key + 1000}`, 100);
      await pipeline.exec();
      network.close();
      // A long write may be read in pieces, and the collector may add a read of its own.
      assert.ok(requests.length <= 8, `${requests.length} writes`);
    },
  );

  test.standalone('keys that a pipeline creates sharded are made together', async (deployment) => {
    const client = withSharding(deployment.connect(), { ...KEYS, shards: 2 });
    const pipeline = client.pipeline();
    for (let key = 0; key < 20; key++) pipeline.sadd(`in:${key}`, 'a');
    pipeline.srem('in:0', 'a').exists('in:0').exists('in:20').sadd('in:20', 'a');
    const replies = (await pipeline.exec())!.map(([, reply]) => reply);
    assert.deepEqual(replies, [...Array<number>(21).fill(1), 0, 0, 1]);
    for (const key of ['in:1', 'in:19', 'in:20']) assert.equal((await keyStatus(client, key)).shards, 2);
  });

  for (const enableAutoPipelining of [false, true]) {
    test.standalone(
      `callers that share a client do not wait for a call on other keys, auto-pipelining: ${enableAutoPipelining}`,
      async (deployment) => {
        const { redis } = deployment;
        await redis.hset('in:other', fields(10));
        await split(redis, 'in:other', 2);
        await fillHash(redis, 'in:moving', 600);
        const runner = await halfSplit(deployment, 'in:moving', 2, SPREAD);
        const client = withSharding(deployment.connect({ enableAutoPipelining }), {
          ...KEYS,
          moveWaitMs: 60_000,
        });

        // A rename waits for the copy to end, and the rest of its pipeline with it.
        const stuck = client.pipeline().rename('in:moving', 'in:moved').set('after', 1).exec();
        const others = await Promise.all([
          client.set('outside', 1),
          client.hget('in:other', 'f1'),
          client.hlen('in:other'),
          client.mset('in:a', 1, 'in:b', 2),
          client.multi().hset('in:other', 'f2', 1).incr('outside').exec(),
          client.pipeline().get('in:a').publish('news', 'x').exec(),
          client.xread('STREAMS', 'events', 0),
        ]);
        assert.deepEqual(others.slice(0, 4), ['OK', 'v1', 10, 'OK']);
        assert.equal(await redis.get('after'), null);
        // A call on a key of that pipeline does wait.
        const after = client.get('after');
        await finishForRename(runner);
        await stuck;
        assert.equal(await after, '1');
      },
    );
  }

  test.standalone(
    'an auto-pipelined call holds up neither the calls beside it nor later ones',
    async (deployment) => {
      await fillHash(deployment.redis, 'in:moving', 600);
      const runner = await halfSplit(deployment, 'in:moving', 2, SPREAD);
      const client = withSharding(deployment.connect({ enableAutoPipelining: true }), {
        ...KEYS,
        moveWaitMs: 600_000,
      });
      const stuck = client.rename('in:moving', 'in:moved');
      const [beside, failing] = await Promise.allSettled([
        client.set('outside', 'x'),
        client.incr('outside'),
      ]);
      assert.deepEqual([beside, failing.status], [{ status: 'fulfilled', value: 'OK' }, 'rejected']);
      assert.equal(await client.get('outside'), 'x');
      await finishForRename(runner);
      assert.equal(await stuck, 'OK');
    },
  );

  test.standalone(
    'a WAIT comes after the writes before it, and holds up no other caller',
    async (deployment) => {
      const { redis } = deployment;
      await fillHash(redis, 'in:moving', 600);
      const runner = await halfSplit(deployment, 'in:moving', 2, SPREAD);
      const client = withSharding(deployment.connect(), { ...KEYS, moveWaitMs: 600_000 });
      const stuck = Promise.all([
        client.rename('in:moving', 'in:moved'),
        client.wait(0, 0).then(() => redis.exists('in:moved')),
      ]);
      assert.deepEqual([await client.set('outside', 1), await client.hset('in:plain', 'a', 1)], ['OK', 1]);
      await finishForRename(runner);
      assert.deepEqual(await stuck, ['OK', 1]);
    },
  );

  test.standalone(
    'a read ahead of a key that the pipeline creates does not let the rest overtake',
    async (deployment) => {
      const client = withSharding(deployment.connect(), { ...KEYS, shards: 2 });
      const pipeline = client.pipeline().get('in:a').hset('in:a', 'f', 'mark0').hset('in:b', 'f', 'mark1');
      const applied = await marksApplied(deployment, () => pipeline.publish('news', 'mark2').exec());
      assert.deepEqual(applied, ['mark0', 'mark1', 'mark2']);
    },
  );

  test.standalone(
    'calls on plain keys keep their order with a listing and a pop, unawaited',
    async (deployment) => {
      const play = async (client: Redis) => {
        await client.flushall().then(() => client.mset('in:a', 1, 'x', 1));
        return Promise.all([
          client.incr('in:a'),
          client.keys('[xy]'),
          client.rename('x', 'y'),
          client.blpop('list', 0.01),
          client.rpush('list', 'late'),
        ]);
      };
      assert.deepEqual(await play(withSharding(deployment.connect(), KEYS)), await play(deployment.redis));
    },
  );

  test.standalone('a listing is answered though a pop blocks behind it', async (deployment) => {
    const client = withSharding(deployment.connect(), KEYS);
    await client.set('in:a', 1);
    const [listed, popped] = [client.keys('*'), client.blpop('list', 0)];
    assert.deepEqual(await listed, ['in:a']);
    await deployment.redis.rpush('list', 'job');
    await popped;
  });

  test.standalone(
    'a command that need not look at a fence does not overtake one that it refused',
    async (deployment) => {
      const { redis } = deployment;
      await redis.sadd('in:set', 'm', 'n');
      await split(redis, 'in:set', 2);
      const client = withSharding(deployment.connect(), KEYS);
      assert.deepEqual(
        await Promise.all([client.smove('in:set', 'x', 'm'), client.smove('x', 'in:set', 'm')]),
        [1, 1],
      );
      assert.deepEqual([await client.scard('in:set'), await client.exists('x')], [2, 0]);
    },
  );

  test.standalone('a script runs once and in its place, whatever its error', async (deployment) => {
    const lua = "redis.call('INCR', KEYS[1]) return redis.error_reply('READONLY says the script')";
    const play = async (client: Redis, key: string) => {
      await client.script('FLUSH');
      const sha = createHash('sha1').update(lua).digest('hex');
      const results = await client.pipeline().evalsha(sha, 1, key).eval(lua, 1, key).get(key).exec();
      return results!.map(([error, reply]) => error?.message ?? reply);
    };
    assert.deepEqual(
      await play(withSharding(deployment.connect(), KEYS), 'in:a'),
      await play(deployment.redis, 'raw'),
    );
  });

  test.standalone('an EXEC with an argument discards its transaction', async (deployment) => {
    const lines = ['MULTI', 'SET in:a 1', 'EXEC now', 'GET in:a'];
    const due = await new BareClient(deployment.site.ports[0]!).ask(...lines);
    await withProxy(deployment.url, ['--keys', 'in:*'], async (proxy) => {
      assert.deepEqual(await proxy.bare().ask(...lines), due);
    });
  });

  test.standalone('commands on thousands of keys keep their order', async (deployment) => {
    const client = withSharding(deployment.connect(), KEYS);
    const keys = Array.from({ length: 20_000 }, (_, id) => `in:${id}`);
    const calls = await commandsDuring(deployment, async () => {
      const pipeline = client
        .pipeline()
        .mset(keys.flatMap((key) => [key, 1]))
        .mget(keys)
        .del(keys)
        .exists(keys);
      const replies = (await pipeline.exec())!.map(([error, reply]) => error ?? reply);
      assert.deepEqual(replies, ['OK', keys.map(() => '1'), keys.length, 0]);
    });
    // A WATCH of so many keys would stall the server.
    assert.deepEqual([calls.mset, calls.del, calls.watch], [1, 1, undefined]);
  });

  test.standalone(
    'a script on thousands of keys needs no WATCH, and still meets no fence',
    async (deployment) => {
      const { redis } = deployment;
      const keys = Array.from({ length: 20_000 }, (_, id) => `in:${id}`);
      const lua =
        "local sum = 0 for _, key in ipairs(KEYS) do sum = sum + redis.call('HLEN', key) end return sum";
      await Promise.all([fillHash(redis, 'in:7', 10), fillHash(redis, 'in:19999', 20)]);
      const count = () => withSharding(deployment.connect(), KEYS).eval(lua, keys.length, keys as any);
      const calls = await commandsDuring(deployment, async () => assert.equal(await count(), 30));
      assert.equal(calls.watch, undefined);
      await split(redis, 'in:19999', 2);
      assert.equal(await count(), 30);
    },
  );
});
