import { setTimeout as sleep } from 'node:timers/promises';
import assert from 'node:assert/strict';
import { BoundedList, ShardedHash, SplitObject } from '../../src';
import { fields, fillHash, halfSplit, split, SPREAD } from '../support/data';
import type { Deployment } from '../support/deployment';
import { suite } from '../support/suite';
import { tableDriver } from './drivers';

/** A codec that takes longer over the first value than over those that follow it. */
const slowly = {
  encode: (value: any) => sleep(value === 'first' ? 20 : 0, String(value)),
  decode: (text: string) => text,
};

/** A hash of one client in each state that the first call can find it in. */
async function eachPlacement(
  deployment: Deployment,
  check: (hash: ShardedHash, options: object, redis: any, key: string) => Promise<void>,
) {
  const { redis } = deployment;
  // On a cluster every move is a copy by default, so only one server needs a key for each kind.
  const moves = redis.isCluster ? { copying: {} } : { moving: {}, copying: SPREAD };
  const existing = ['plain', 'sharded', ...Object.keys(moves)];
  for (const key of existing) await fillHash(redis, key, 700);
  await split(redis, 'sharded', 8);
  const runners = [];
  for (const [key, options] of Object.entries(moves))
    runners.push(await halfSplit(deployment, key, 8, options));
  for (const key of ['absent', 'created', ...existing]) {
    const [client, options] = [deployment.connect(), key === 'created' ? { shards: 8 } : {}];
    await check(new ShardedHash(client, key, options), options, client, key);
  }
  for (const runner of runners)
    await runner.finish().catch((error) => assert.equal(error.code, 'KEY_NOT_FOUND'));
}

/** `forget` makes the server drop keyshard's scripts, of which the next call then loads only the one for a write. */
async function checkOrderAfter(deployment: Deployment, forget: () => Promise<unknown>) {
  await eachPlacement(deployment, async (hash) => {
    await hash.hset('f', 'old');
    await hash.hdel('f');
    await hash.hset('f', 'old');
    await forget();
    await hash.hset('other', 1);
    await Promise.all([hash.hdel('f'), hash.hset('f', 'new')]);
    assert.equal(await hash.hget('f'), 'new');

    await hash.del();
    await hash.hset('f', 'old');
    await forget();
    await Promise.all([hash.del(), hash.hset('f', 'new')]);
    assert.deepEqual(await hash.hgetall(), { f: 'new' });
  });
}

suite('the order of calls on a key', (test) => {
  test.both('it holds through SCRIPT FLUSH', (deployment) =>
    checkOrderAfter(deployment, () => deployment.onPrimaries((admin) => admin.script('FLUSH'))),
  );

  test.newer('Redis 8', "it holds when a neighbour's scripts evict keyshard's", async (deployment) => {
    let scripts = 0;
    const evict = () =>
      Promise.all(Array.from({ length: 600 }, () => deployment.redis.eval(`return ${scripts++}`, 0)));
    await checkOrderAfter(deployment, evict);
    assert.ok(Number(await deployment.servers[0]!.info('evicted_scripts')) > 0);
  });

  test.both('it holds through creation, reloads, batches and moves', (deployment) =>
    eachPlacement(deployment, async (hash) => {
      const replies = await Promise.all([
        hash.hset('n', 1),
        hash.hget('n'),
        hash.hincrby('n', 1),
        hash.hset(fields(600, () => 'old')),
        hash.hset('f599', 'new'),
        hash.hgetall(),
        hash.clear(),
        hash.hset('after', 'clear'),
        hash.hgetall(),
      ]);
      assert.deepEqual(
        [replies[1], replies[2], replies[5].f599, replies[5].n, replies[8]],
        ['1', 2, 'new', '2', { after: 'clear' }],
      );
    }),
  );

  test.standalone(
    'a value that is slow to encode keeps its place, and one that fails frees it',
    (deployment) =>
      eachPlacement(deployment, async (_, options, redis, key) => {
        const hash = new ShardedHash(redis, key, { ...options, codec: slowly });
        const failing = new ShardedHash(redis, key, {
          codec: { ...slowly, encode: () => Promise.reject(new Error('no')) },
        });
        const calls = [
          hash.hset('a', 'first'),
          hash.hget('a'),
          failing.hset('a', 'x').catch((error) => error.code),
          hash.hset('a', 'last'),
          hash.hget('a'),
        ];
        assert.deepEqual((await Promise.all(calls)).slice(1), ['first', 'INVALID_VALUE', 0, 'last']);
      }),
  );

  test.standalone(
    'calls on single fields, the same one too, share one write to the socket',
    async (deployment) => {
      await new ShardedHash(deployment.redis, 'sharded', { shards: 8 }).hset('n', 0);
      for (const key of ['plain', 'sharded']) {
        const redis = deployment.connect();
        const hash = new ShardedHash(redis, key);
        await hash.hget('n');
        const before = redis.stream.bytesWritten;
        const calls = Array.from({ length: 50 }, (_, at) =>
          at % 2 ? hash.hincrby('n', 1) : hash.hset(`f${at}`, at),
        );
        const sentAtOnce = redis.stream.writableLength;
        await Promise.all(calls);
        assert.equal(sentAtOnce, redis.stream.bytesWritten - before);
      }
    },
  );

  test.standalone(
    'a refusal for the wrong type stands, though a later call removes the key',
    async ({ redis }) => {
      await redis.set('k', 'text');
      const call = tableDriver(redis);
      const outcomes = await Promise.allSettled([
        call(['SADD', 'k', 'lost']),
        call(['DEL', 'k']),
        call(['SADD', 'k', 'kept']),
      ]);
      assert.deepEqual(
        [outcomes.map(({ status }) => status), await redis.smembers('k')],
        [['rejected', 'fulfilled', 'fulfilled'], ['kept']],
      );
    },
  );

  test.both('it holds for objects and lists too', async ({ redis }) => {
    await redis.set('old:1', '{"n":0,"text":""}');
    for (const prefix of ['new', 'old']) {
      const objects = new SplitObject<any, 'n'>(redis, prefix, { hot: ['n'] });
      const replies = await Promise.all([
        objects.set(1, { n: 1, text: 'a' }),
        objects.increment(1, 'n'),
        objects.getHot(1),
        objects.increment(1, 'n'),
        objects.update(1, { text: 'b' }),
        objects.get(1),
        objects.delete(1),
        objects.get(1),
      ]);
      assert.deepEqual(replies, [undefined, 2, { n: 2 }, 3, undefined, { n: 3, text: 'b' }, true, null]);
    }
    const list = new BoundedList(redis, 'list', { max: 1000, codec: slowly });
    const many = Array.from({ length: 900 }, String);
    const replies = await Promise.all([
      list.lpush('first'),
      list.lpush(...many),
      list.rpop(901),
      list.lpush('last'),
      list.lrange(0, -1),
    ]);
    assert.deepEqual([replies[2]![0], replies[2]!.length, replies[4]], ['first', 901, ['last']]);
  });
});
