import assert from 'node:assert/strict';
import fc from 'fast-check';
import { BoundedList, json, ShardedHash, ShardedSet, ShardedSortedSet } from '../../src';
import { digest, halfSplit, rejects, split, SPREAD } from '../support/data';
import { check } from '../support/properties';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const numbers = (count: number) => Array.from({ length: count }, (_, at) => at);

suite('ShardedSet', (test) => {
  test.eachPlacement(
    'random members are uniform, at rest and during a move',
    async (deployment, placement) => {
      const set = new ShardedSet(deployment.redis, 's', { ...placement, shards: 7 });
      await set.sadd(numbers(20));
      const assertUniform = async (members: number[]) => {
        const drawn = await set.srandmember(-1000 * members.length);
        for (const one of members)
          assert.ok(Math.abs(drawn.filter((other) => other === String(one)).length - 1000) < 190);
      };
      await assertUniform(numbers(20));
      const runner = await halfSplit(deployment, 's', 3, placement);
      await Promise.all([set.sadd(0, 1, 2, 20, 21), set.srem(18, 19)]);
      await assertUniform([...numbers(18), 20, 21]);
      await runner.finish();
      await rejects(new ShardedHash(deployment.redis, 's').hget('f'), 'WRONG_TYPE', /sharded set/);
    },
  );

  test.standalone(
    'a pop that cannot be decoded keeps the TTL of a key that it empties',
    async ({ redis }) => {
      for (const shards of [1, 3]) {
        const set = new ShardedSet(redis, `s${shards}`, { codec: json() });
        await new ShardedSet(redis, `s${shards}`, { shards }).sadd('not json');
        await set.pexpireat(5e12);
        await rejects(set.spop(), 'INVALID_VALUE');
        assert.deepEqual([await set.scard(), await set.pexpiretime()], [1, 5e12]);
        await new ShardedSet(redis, `s${shards}`).sadd('nor this');
        await Promise.all([rejects(set.spop(), 'INVALID_VALUE'), set.persist()]);
        assert.equal(await set.pttl(), -1);
      }
    },
  );

  test.standalone('a zmpop that cannot be decoded leaves each key its own TTL', async (deployment) => {
    const redis = deployment.connect({ keyPrefix: 'app:' });
    for (const shards of [1, 3]) {
      const other = new ShardedSortedSet(redis, `other${shards}`, { shards });
      await other.zadd(1, 'not json');
      await other.pexpireat(5e12);
      const own = new ShardedSortedSet(redis, 'own', { codec: json() });
      await rejects(own.zmpop(3, 'empty', `other${shards}`, 'MIN'), 'INVALID_VALUE');
      assert.deepEqual([await other.zcard(), await other.pexpiretime(), await own.exists()], [1, 5e12, 0]);
    }
  });

  test.standalone(
    'a pop that cannot be decoded does not bring back a key that has expired',
    async ({ redis }) => {
      const decode = async () => {
        await until('the deadline has passed', async () => (await redis.exists('clock')) === 0);
        throw new Error('unreadable');
      };
      const options = { codec: { encode: String, decode } };
      await Promise.all([redis.sadd('s', 'a'), redis.zadd('z', 1, 'a'), redis.rpush('l', 'a')]);
      await redis
        .multi()
        .pexpire('s', 400)
        .pexpire('z', 400)
        .pexpire('l', 400)
        .set('clock', 1, 'PX', 410)
        .exec();
      await Promise.all([
        rejects(new ShardedSet(redis, 's', options).spop(), 'INVALID_VALUE'),
        rejects(new ShardedSortedSet(redis, 'z', options).zpopmin(), 'INVALID_VALUE'),
        rejects(new BoundedList(redis, 'l', { max: 5, ...options }).lpop(), 'INVALID_VALUE'),
      ]);
      assert.equal(await redis.exists('s', 'z', 'l'), 0);
    },
  );

  test.standalone('a pop that cannot be decoded removes nothing', async ({ redis }) => {
    await Promise.all([redis.sadd('s', 1, 'bad{'), redis.zadd('z', 1, 1, 2, 'bad{')]);
    await rejects(new ShardedSet(redis, 's', { codec: json() }).spop(2), 'INVALID_VALUE');
    await rejects(new ShardedSortedSet(redis, 'z', { codec: json() }).zpopmin(2), 'INVALID_VALUE');
    assert.deepEqual([await redis.scard('s'), await redis.zcard('z')], [2, 2]);
  });

  test.cluster('each popped member goes to one caller', async (deployment) => {
    const [sets, boards] = [ShardedSet, ShardedSortedSet].map((Wrapper) =>
      [1, 2, 3].map(() => new Wrapper(deployment.connect(), Wrapper.name, { shards: 4 }) as any),
    );
    await Promise.all([sets![0].sadd(numbers(90)), boards![0].zadd(numbers(90).flatMap((at) => [at, at]))]);
    const popped = [
      await Promise.all(sets!.map((set) => set.spop(40))),
      await Promise.all(
        boards!.map(async (board) => (await board.zpopmin(40)).filter((_: any, at: number) => at % 2 === 0)),
      ),
    ];
    for (const lists of popped)
      assert.deepEqual(
        lists
          .flat()
          .map(Number)
          .sort((a, b) => a - b),
        numbers(90),
      );
  });
});

suite('ShardedSortedSet', (test) => {
  test.standalone('deep pages and ranks are exact among many ties, and fetch little', async (deployment) => {
    const { redis } = deployment;
    const pairs = numbers(30_000).flatMap((at) => [(at % 7) / 10, `m${at}`]);
    const client = deployment.connect();
    const board = new ShardedSortedSet(client, 'board', { shards: 8 });
    await Promise.all([board.zadd(pairs), redis.zadd('raw', pairs as any)]);
    let fetched: number[] = [];
    const send = client.sendCommand.bind(client);
    client.sendCommand = (command) => {
      if (command.args.includes('@PAGE'))
        command.promise.then((reply: any) => fetched.push(reply[1].length / 2)).catch(() => undefined);
      return send(command);
    };
    const compare = (fetchedAtMost: number) =>
      fc.asyncProperty(fc.integer({ min: -31_000, max: 31_000 }), fc.nat(29_999), async (start, at) => {
        fetched = [];
        assert.deepEqual(
          await board.zrevrange(start, start + 99, 'WITHSCORES'),
          await redis.zrevrange('raw', start, start + 99, 'WITHSCORES'),
        );
        assert.ok(fetched.reduce((a, b) => a + b, 0) <= fetchedAtMost);
        assert.deepEqual(
          await board.zrangebyscore('(0', 0.5, 'LIMIT', at, 10),
          await redis.zrangebyscore('raw', '(0', 0.5, 'LIMIT', at, 10),
        );
        assert.deepEqual(
          [await board.zrank(`m${at}`), await board.zrevrank(`m${at}`)],
          [await redis.zrank('raw', `m${at}`), await redis.zrevrank('raw', `m${at}`)],
        );
      });
    await check(compare(2000), 40);
    fetched = [];
    await board.zrevrange(0, 99);
    assert.ok(fetched.length <= 16 && Math.max(...fetched) <= 50);

    const drain = await halfSplit(deployment, 'board', 3);
    await check(compare(Infinity), 2);
    await drain.finish();
    const copy = await halfSplit(deployment, 'board', 2, SPREAD);
    await check(compare(Infinity), 2);
    await copy.finish();
    await rejects(new ShardedSortedSet(redis, 'board', { maxReadElements: 1000 }).zrange(0, -1), 'TOO_LARGE');
    assert.deepEqual(
      [await board.zremrangebyscore(0.1, 0.4), await board.zcard()],
      [await redis.zremrangebyscore('raw', 0.1, 0.4), await redis.zcard('raw')],
    );
  });

  test.standalone(
    'scores keep every digit through a move, and a bad one writes nothing',
    async (deployment) => {
      const { redis } = deployment;
      const scores = [
        ...fc
          .sample(fc.double({ noNaN: true, noDefaultInfinity: true }), { seed: 1, numRuns: 600 })
          .filter((value) => Math.abs(value) > 1e-300),
        0.1 + 0.2,
        Infinity,
      ];
      const board: any = new ShardedSortedSet(redis, 'board');
      await board.zadd(scores.flatMap((value, at) => [value, at]));
      const before = await redis.zrange('board', '0', '-1', 'WITHSCORES');
      for (const shards of [16, 1]) await split(redis, 'board', shards);
      assert.deepEqual(await redis.zrange('board', '0', '-1', 'WITHSCORES'), before);
      assert.deepEqual((await board.zmscore(numbers(scores.length - 1))).map(Number), scores.slice(0, -1));

      const unchanged = await digest(deployment);
      for (const args of [[1, 'a', NaN, 'b'], [1, 'a', 'x', 'b'], [1], ['INCR', 1, 'a', 2, 'b']])
        await rejects(board.zadd(...args), 'INVALID_ARGUMENT');
      await rejects(board.zrange('-', '+', 'BYLEX', 'WITHSCORES'), 'INVALID_ARGUMENT');
      assert.deepEqual(await digest(deployment), unchanged);
    },
  );

  test.standalone('a pop that fails halfway rejects, and hands over what it removed', async (deployment) => {
    const { redis } = deployment;
    const [set, board] = [
      new ShardedSet(redis, 's', { shards: 2 }),
      new ShardedSortedSet(redis, 'z', { shards: 2 }),
    ];
    await Promise.all([set.sadd(numbers(20)), board.zadd(numbers(20).flatMap((at) => [at, at]))]);
    // This user may read every shard, and change only the first.
    const half = await deployment.connectAs('%R~* ~*:0 ~s ~z ~*manifest +@all');
    const sent = half.sendCommand.bind(half);
    half.sendCommand = (command) =>
      command.args.includes('@PAGE') ? redis.sendCommand(command) : sent(command);
    for (const [pop, size, width] of [
      [() => new ShardedSet(half, 's').spop(20), () => set.scard(), 1],
      [() => new ShardedSortedSet(half, 'z').zpopmin(20), () => board.zcard(), 2],
    ] as const) {
      const error = await pop().then(
        () => assert.fail('it resolved'),
        (failure) => failure,
      );
      assert.match(error.message, /^NOPERM.*already removed/);
      assert.equal(error.popped.length / width + (await size()), 20);
    }
  });
});
