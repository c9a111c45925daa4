import assert from 'node:assert/strict';
import { z } from 'zod';
import { buffer, json, keyStatus, number, ShardedHash } from '../../src';
import { collect, commandsDuring, digest, fields, fillHash, halfSplit, rejects } from '../support/data';
import { suite } from '../support/suite';
import { timePasses, until } from '../support/wait';

suite('ShardedHash', (test) => {
  test.both('at rest a single-field call is one native command, and its check', async (deployment) => {
    for (const shards of [1, 16]) {
      const hash = new ShardedHash(deployment.connect(), `h${shards}`, { shards });
      await hash.hset(fields(100));
      await hash.hlen();
      const calls = await commandsDuring(deployment, async () => {
        for (let i = 0; i < 100; i++) await hash.hset(i, (await hash.hget(`f${i}`))!);
      });
      assert.deepEqual([calls.hget, calls.hset], [100, 100]);
      const checks = (calls.getrange ?? 0) + (calls.hmget ?? 0);
      assert.ok(
        shards === 1 ? checks === 0 : checks >= 200 && checks < 210,
        'a call on a shard comes with a check, so that a miss needs no second round trip',
      );
      assert.ok((calls.eval ?? 0) < 10, 'only refreshes are scripts');
    }
  });

  test.standalone('wrappers do no I/O when made, and share their layout', async (deployment) => {
    const redis = deployment.connect({ lazyConnect: true });
    new ShardedHash(redis, 'h', { shards: 8 });
    assert.equal(redis.status, 'wait');
    await new ShardedHash(deployment.connect(), 'h', { shards: 8 }).hset('f', 1);
    const calls = await commandsDuring(deployment, () =>
      Promise.all(Array.from({ length: 50 }, () => new ShardedHash(redis, 'h').hget('f'))),
    );
    assert.deepEqual([calls.get, calls.eval], [1, 2], 'one load, and one look at its entry in the index');
  });

  test.standalone('calls that are not awaited keep their order', async (deployment) => {
    const hash = new ShardedHash(deployment.connect(), 'h');
    const replies = await Promise.all([
      hash.hset('n', 1),
      hash.hincrby('n', 1),
      hash.hget('n'),
      hash.hset({ n: 7 }),
      hash.hget('n'),
      hash.hdel('n'),
    ]);
    assert.deepEqual(replies, [1, 2, '2', 0, '7', 1]);
  });

  test.both(
    'reads and removals create nothing, and `shards` applies only to a new key',
    async (deployment) => {
      const { redis } = deployment;
      const hash = new ShardedHash(redis, 'new', { shards: 8 });
      await Promise.all([hash.hget('f'), hash.hlen(), hash.hdel('f'), hash.clear(), hash.expire(5)]);
      assert.deepEqual(await deployment.keys(), []);

      await Promise.all([
        hash.hset('a', '1'),
        new ShardedHash(deployment.connect(), 'new', { shards: 8 }).hset('b', '2'),
      ]);
      assert.equal((await keyStatus(redis, 'new')).shards, 8);
      assert.deepEqual(await new ShardedHash(deployment.connect(), 'new', { shards: 3 }).hgetall(), {
        a: '1',
        b: '2',
      });

      await redis.hset('old', 'a', '1');
      await new ShardedHash(redis, 'old', { shards: 8 }).hset('b', '2');
      assert.deepEqual(await redis.hgetall('old'), { a: '1', b: '2' });
      await new ShardedHash(redis, 'old').clear();
      await new ShardedHash(redis, 'old', { shards: 8 }).hset('b', '2');
      assert.equal((await keyStatus(redis, 'old')).shards, 8);
    },
  );

  test.standalone('clients meet on the same shards after a FLUSHALL', async (deployment) => {
    const [early, late] = [1, 2].map(() => new ShardedHash(deployment.connect(), 'h', { shards: 8 }));
    await early!.hset('gone', '1');
    await deployment.redis.flushall();
    await late!.hset('a', '1');
    await early!.hset('b', '2');
    assert.deepEqual(await late!.hgetall(), { a: '1', b: '2' });
  });

  test.standalone(
    'a client that was idle through a FLUSHALL does not write to the old shards',
    async (deployment) => {
      const hash = new ShardedHash(deployment.connect(), 'h', { shards: 8 });
      await hash.hset('gone', '1');
      await deployment.redis.flushall();
      // It stays idle until its cached layout's lease has run out.
      await timePasses(2100);
      await hash.hset('a', '1');
      assert.deepEqual(await new ShardedHash(deployment.redis, 'h').hgetall(), { a: '1' });
    },
  );

  test.standalone('a layout is not carried into another database', async (deployment) => {
    const redis = deployment.connect();
    await new ShardedHash(redis, 'h', { shards: 8 }).hset('a', '1');
    await redis.select(1);
    await new ShardedHash(redis, 'h').hset('b', '2');
    assert.deepEqual(await redis.hgetall('h'), { b: '2' });
  });

  test.extended.standalone('takes a million fields, in bounded batches', async (deployment) => {
    const hash = new ShardedHash(deployment.redis, 'h', { shards: 64 });
    await hash.hset('first', 1).then(() => hash.hdel('first'));
    const names = Array.from({ length: 1_000_000 }, (_, index) => `f${index}`);
    const calls = await commandsDuring(deployment, async () => {
      assert.equal(await hash.hset(names.flatMap((name) => [name, name])), 1_000_000);
      assert.ok((await hash.hmget(names)).every((value, index) => value === names[index]));
      await rejects(hash.hgetall(), 'TOO_LARGE', /maxReadElements/);
      assert.equal(await hash.hdel(names), 1_000_000);
    });
    for (const count of [calls.hset!, calls.hmget!, calls.hdel!]) assert.ok(count >= 2000 && count <= 2064);
    assert.equal(calls.hscan, undefined);
  });

  test.both(
    'a batch that meets a move is applied once, and its last value for a field wins',
    async (deployment) => {
      await fillHash(deployment.redis, 'h', 2000);
      const stale = new ShardedHash(deployment.connect(), 'h');
      await stale.hget('f0');
      const runner = await halfSplit(deployment, 'h', 3);
      const repeated = Object.entries(fields(3000)).flatMap(([field]) => ['same', field, field, 'new']);
      assert.equal(await stale.hset(repeated), 1001);
      await runner.finish();
      assert.deepEqual(await stale.hgetall(), { ...fields(3000, () => 'new'), same: 'f2999' });
    },
  );

  test.both('whole reads go in pages, under limits that can be raised', async (deployment) => {
    const { redis } = deployment;
    const contents = await fillHash(redis, 'h', 3000);
    await rejects(
      new ShardedHash(redis, 'h', { maxReadElements: 2999 }).hkeys(),
      'TOO_LARGE',
      /"h".*maxReadElements/,
    );
    await rejects(new ShardedHash(redis, 'h', { maxReadBytes: 1000 }).hvals(), 'TOO_LARGE', /maxReadBytes/);
    await rejects(new ShardedHash(redis, 'h', { maxReadBytes: 9 }).hrandfield(9, 'WITHVALUES'), 'TOO_LARGE');
    await rejects(new ShardedHash(redis, 'h').hrandfield(-1e9), 'TOO_LARGE');
    const calls = await commandsDuring(deployment, async () =>
      assert.deepEqual(await new ShardedHash(redis, 'h').hgetall(), contents),
    );
    assert.ok(calls.hscan! >= 6 && calls.hgetall === undefined);
  });

  test.both('a scan misses nothing across a split', async (deployment) => {
    const contents = await fillHash(deployment.redis, 'h', 3000);
    const hash = new ShardedHash(deployment.redis, 'h');
    const seen = new Set<string>();
    let runner: Awaited<ReturnType<typeof halfSplit>> | undefined;
    let [cursor, pages] = ['0', 0];
    do {
      if (++pages === 3) runner = await halfSplit(deployment, 'h', 40);
      if (pages === 6) await runner!.finish();
      const [next, items] = await hash.hscan(cursor, 'COUNT', 100);
      items.filter((_, index) => index % 2 === 0).forEach((field) => seen.add(field));
      cursor = next;
    } while (cursor !== '0');
    assert.deepEqual([...seen].sort(), Object.keys(contents).sort());
    assert.equal(new Set(await collect(hash.keys())).size, 3000);
    assert.equal(new Set(await collect(hash.values())).size, 3000);
  });

  test.standalone('random fields are uniform over uneven shards', async ({ redis }) => {
    const hash = new ShardedHash(redis, 'h', { shards: 8 });
    await hash.hset(fields(10));
    const drawn = await hash.hrandfield(-20_000);
    for (const field of Object.keys(fields(10)))
      assert.ok(Math.abs(drawn.filter((name) => name === field).length - 2000) < 300);
    assert.equal(await new ShardedHash(redis, 'none').hrandfield(), null);
  });

  test.standalone('bad input is an error and writes nothing', async (deployment) => {
    const { redis } = deployment;
    const hash: any = new ShardedHash(redis, 'h', { shards: 4 });
    const before = await digest(deployment);
    for (const value of [undefined, null, NaN, Infinity, {}, [], true, new Uint8Array(1)]) {
      await rejects(hash.hset('f', value), 'INVALID_VALUE', /"f" in "h"/);
      await rejects(hash.hset({ good: '1', f: value }), 'INVALID_VALUE');
      await rejects(hash.hset(value, 'v'), 'INVALID_ARGUMENT', /field/);
    }
    for (const call of [
      ['hset', 'f'],
      ['hset'],
      ['hset', 'a', '1', 'b'],
      ['hincrby', 'f', NaN],
      ['hscan', 'x'],
      ['expire', 1.5],
      ['expire', 1, 'NX', 'GT'],
    ]) {
      await rejects(hash[call[0]!](...call.slice(1)), 'INVALID_ARGUMENT');
    }
    for (const options of [
      { shards: 0 },
      { shards: 65_537 },
      { shards: 1.5 },
      { shard: 4 },
      { codec: json },
    ] as any[]) {
      await rejects(() => new ShardedHash(redis, 'h', options), 'INVALID_ARGUMENT');
    }
    await rejects(() => new ShardedHash({} as any, 'h'), 'INVALID_ARGUMENT', /ioredis/);
    assert.deepEqual(await digest(deployment), before);
  });

  test.both(
    'a key of another type is an error, even for calls that Redis would not check',
    async ({ redis }) => {
      await redis.set('text', 'keep');
      const hash = new ShardedHash(redis, 'text', { shards: 4 });
      for (const call of [
        () => hash.hset('f', 'v'),
        () => hash.hlen(),
        () => hash.clear(),
        () => hash.expire(1),
      ])
        await rejects(call, 'WRONG_TYPE', /"text" holds a string/);
      assert.deepEqual([await redis.get('text'), await redis.ttl('text')], ['keep', -1]);
    },
  );

  test.standalone('a write that gets no answer has an unknown outcome', async (deployment) => {
    const redis = deployment.connect();
    const hash = new ShardedHash(redis, 'h');
    await hash.hset('f', 'v');
    redis.disconnect();
    await until('the client has ended', () => redis.status === 'end');
    await rejects(hash.hset('f', 'w'), 'OUTCOME_UNKNOWN', /"h"/);
    await rejects(hash.hget('f'), 'UNAVAILABLE');
  });

  test.eachPlacement(
    'integers past 2^53 keep their digits for a client with stringNumbers',
    async (deployment, placement) => {
      await deployment.redis.hset('h', 'n', '9007199254740992');
      const hash = new ShardedHash(deployment.connect({ stringNumbers: true }), 'h');
      assert.equal(await hash.hincrby('n', 1), '9007199254740993');
      const runner = await halfSplit(deployment, 'h', 2, placement);
      assert.equal(await hash.hincrby('n', 2n), '9007199254740995');
      await runner.finish();
    },
  );
});

suite('codecs', (test) => {
  test.standalone('round-trip their values', async ({ redis }) => {
    const cases: [any, unknown[]][] = [
      [json(), ['007', 19.9, null, [], { a: [{ b: '值' }] }, Number.MAX_SAFE_INTEGER]],
      [number(), [0, -1.5, 1e21, 1e20, 5e-324, 2 ** 53, Number.MAX_SAFE_INTEGER]],
      [{ encode: (text: string) => new TextEncoder().encode(text), decode: String }, ['hi']],
      [buffer(), [Buffer.alloc(0), Buffer.from([0xff, 0xfe])]],
    ];
    for (const [codec, values] of cases) {
      const hash = new ShardedHash<any>(redis, 'h', { codec });
      for (const value of values) {
        await hash.hset('f', value);
        assert.deepEqual(
          [await hash.hget('f'), await hash.hmget('f'), await hash.hgetall()],
          [value, [value], { f: value }],
        );
      }
    }
  });

  test.standalone('refuse what they would change', async ({ redis }) => {
    const objects = new ShardedHash(redis, 'h', { codec: json() });
    for (const value of [
      undefined,
      NaN,
      { a: Infinity },
      [undefined],
      new Map(),
      new Date(),
      [Buffer.alloc(1)],
      /x/,
      { a: new Set() },
      1n,
    ])
      await rejects(objects.hset('f', value), 'INVALID_VALUE');
    await redis.hset('h', { empty: '', hex: '0x10', long: '9007199254740993', secret: 'hunter2' });
    for (const field of ['empty', 'hex', 'long'])
      await rejects(new ShardedHash(redis, 'h', { codec: number() }).hget(field), 'INVALID_VALUE');
    await rejects(
      objects.hget('secret'),
      'INVALID_VALUE',
      /^The codec cannot read "secret" in "h": it is not JSON\.$/,
    );
  });

  test.standalone('check values with a Standard Schema, synchronous or not', async ({ redis }) => {
    const user = z.object({ age: z.number().min(0) });
    for (const schema of [user, user.refine(() => Promise.resolve(true))]) {
      const users = new ShardedHash(redis, 'h', { codec: json(schema) });
      await users.hset({ a: { age: 1 } });
      assert.equal((await users.hget('a'))!.age, 1);
      await rejects(users.hset({ a: { age: 2 }, b: { age: -1 } }), 'INVALID_VALUE', /"b" in "h": age: /);
      await redis.hset('h', 'bad', '{}');
      await rejects(users.hmget('a', 'bad'), 'INVALID_VALUE', /"bad"/);
      assert.equal(await redis.hget('h', 'a'), '{"age":1}');
    }
  });
});
