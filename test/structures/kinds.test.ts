import assert from 'node:assert/strict';
import {
  BoundedList,
  ChunkedString,
  ShardedCounter,
  ShardedHash,
  ShardedSet,
  ShardedSortedSet,
  SplitObject,
} from '../../src';
import { isIndex } from '../support/collecting';
import { digest, rejects } from '../support/data';
import { migrationFolder, migrator } from '../support/migrations';
import { suite } from '../support/suite';
import { until } from '../support/wait';

/** For each wrapper on the key p:<id>, the call that creates it, and then all others. */
const CALLS: Record<string, (redis: any, id: string) => (() => Promise<unknown>)[]> = {
  hash: (redis, id) => {
    const hash = new ShardedHash(redis, `p:${id}`, { shards: 2 });
    return [
      () => hash.hset('f', 'v'),
      () => hash.hgetall(),
      () => hash.clear(),
      () => hash.expire(9),
      () => hash.ttl(),
    ];
  },
  set: (redis, id) => {
    const set = new ShardedSet(redis, `p:${id}`, { shards: 2 });
    return [() => set.sadd('a'), () => set.spop(), () => set.clear(), () => set.persist()];
  },
  zset: (redis, id) => {
    const board = new ShardedSortedSet(redis, `p:${id}`);
    return [() => board.zadd(1, 'a'), () => board.zpopmin(), () => board.clear()];
  },
  list: (redis, id) => {
    const list = new BoundedList(redis, `p:${id}`, { max: 1 });
    return [
      () => list.lpush('a'),
      () => list.llen(),
      () => list.lindex(0),
      () => list.rpop(),
      () => list.lrem(0, ''),
      () => list.clear(),
    ];
  },
  object: (redis, id) => {
    const objects = new SplitObject<any, string>(redis, 'p', { hot: ['n'] });
    return [
      () => objects.set(id, { n: 1 }),
      () => objects.get(id),
      () => objects.getHot(id),
      () => objects.update(id, { n: 2 }),
      () => objects.increment(id, 'n'),
      () => objects.pexpire(id, 9),
      () => objects.pttl(id),
      () => objects.delete(id),
    ];
  },
  string: (redis, id) => {
    const text = new ChunkedString(redis, `p:${id}`, { createAs: 'chunked' });
    return [() => text.set('a'), () => text.get(), () => text.delete()];
  },
  counter: (redis, id) => {
    const counter = new ShardedCounter(redis, `p:${id}`, { buckets: 8 });
    return [() => counter.add(1), () => counter.total(), () => counter.take(), () => counter.clear()];
  },
};

suite('a wrapper on a key of another kind', (test) => {
  test.both('refuses every call, and changes nothing', async (deployment) => {
    const { redis } = deployment;
    for (const [kind, calls] of Object.entries(CALLS)) await calls(redis, kind)[0]!();
    await until('records of calls are gone', async () => (await deployment.keys('*:once.*')).length === 0);
    // A key is listed before it is written, so a write that is refused may leave an entry.
    const digestOfData = async () => {
      for (const key of (await deployment.keys()).filter(isIndex)) await redis.del(key);
      return digest(deployment);
    };
    const before = await digestOfData();
    for (const [kind, calls] of Object.entries(CALLS)) {
      for (const other of Object.keys(CALLS).filter((name) => name !== kind)) {
        for (const call of calls(deployment.connect(), other))
          await rejects(call, 'WRONG_TYPE', new RegExp(`"p:${other}"`));
      }
    }
    assert.deepEqual(await digestOfData(), before);
  });

  test.standalone('migrations by pattern leave it alone', async ({ redis }) => {
    for (const kind of ['hash', 'string', 'counter']) await CALLS[kind]!(redis, kind)[0]!();
    const dir = migrationFolder(
      "splitObjects({ prefix: 'p', hot: ['n'] })",
      "chunkString({ match: 'p:*', minSize: 0 })",
      "boundList({ match: 'p:*', max: 1, keep: 'head' })",
    );
    const outcomes = await migrator(redis, dir).up();
    assert.deepEqual(
      outcomes.map(({ changed }) => changed),
      [0, 0, 0],
    );
    assert.deepEqual(outcomes[0]!.skipped.map(({ reason }) => reason).sort(), [
      'it is a chunked string',
      'it is a counter',
      'it is a sharded key',
    ]);
  });

  test.standalone("a user's value cannot make its key pass for another kind", async ({ redis }) => {
    const [list, text] = [
      new BoundedList(redis, 'l', { max: 2 }),
      new ChunkedString(redis, 's', { createAs: 'plain' }),
    ];
    await rejects(list.lpush('keyshard:object {"format":1,"parts":{}}'), 'INVALID_VALUE');
    await rejects(text.set('keyshard:fence {"format":1}'), 'INVALID_VALUE');
    await Promise.all([list.lpush('keyshard:object of study'), text.set('keyshard:fence post')]);
    assert.deepEqual(
      [await list.lpop(), await text.get()],
      ['keyshard:object of study', 'keyshard:fence post'],
    );
  });
});
