import assert from 'node:assert/strict';
import fc from 'fast-check';
import { forgetCalls, planSplit, withSharding } from '../../src';
import { COMMANDS } from '../../src/commands/table';
import { hashField } from '../../src/layout/routing';
import { LIBRARY } from '../../src/protocol/together/library';
import { MURMUR3 } from '../../src/protocol/together/routing';
import { commandsDuring, fillHash, rejects, split } from '../support/data';
import { seeded } from '../support/random';
import { suite } from '../support/suite';
import { alongside } from '../support/wait';
import { atRest, fillBoard, fillSet, LAYOUTS, numbered, SHARDED, Twins } from './twins';

const times = (count: number, work: (round: number) => Promise<unknown>) =>
  numbered(count).reduce<Promise<unknown>>(
    (last, _, round) => last.then(() => work(round)),
    Promise.resolve(),
  );

suite('the library', (test) => {
  test('has every command of the table', () => {
    assert.deepEqual(
      [...COMMANDS.keys()].filter((name) => !LIBRARY.has(name)),
      [],
    );
  });

  test.standalone('routes any bytes as the client does', async ({ redis }) => {
    const samples = fc
      .sample(fc.uint8Array({ maxLength: 40 }), { seed: 25, numRuns: 2000 })
      .map((bytes) => Buffer.from(bytes));
    samples.push(Buffer.alloc(9, 255), Buffer.alloc(4096, 128));
    const script = `${MURMUR3.lua} local all = {} for at, text in ipairs(ARGV) do all[at] = murmur3(text) end return all`;
    assert.deepEqual(
      await redis.eval(script, 0, ...samples),
      samples.map((bytes) => hashField(bytes.toString('latin1') as any)),
    );
  });
});

suite('calls on shards that are together', (test) => {
  for (const [when, layout] of LAYOUTS.slice(0, 2)) {
    test.both(`a reader sees all of a write of many fields or none, ${when}`, async (deployment) => {
      const twins = new Twins(deployment);
      const [key, names] = [`${SHARDED}h`, numbered(20, 'f')];
      await twins.make('h', layout, (raw, name) => fillHash(raw, name, 300, () => 'first'));
      const writer = withSharding(deployment.connect(), { keys: [key] });
      const seen = new Set<unknown>();
      const reading = times(75, async () => {
        const all = await twins.client.hgetall(key);
        for (const values of [await twins.client.hmget(key, ...names), names.map((name) => all[name])]) {
          assert.equal(new Set(values).size, 1, String(values));
          seen.add(values[0]);
        }
      });
      let round = 0;
      await alongside(reading, 0, () => {
        round++;
        return writer.hset(key, Object.fromEntries(names.map((name) => [name, round])));
      });
      assert.ok(seen.size > 1);
    });

    test.both(`contended pops come out in order, ${when}`, async (deployment) => {
      const twins = new Twins(deployment);
      const key = `${SHARDED}queue`;
      await twins.make('queue', layout, fillBoard(400));
      const consume = async () => {
        const client = withSharding(deployment.connect(), { keys: [key] });
        const pairs = await Promise.all(numbered(50).map(() => client.zpopmin(key, 2)));
        return pairs.map(([, first, , second]) => [Number(first), Number(second)] as const);
      };
      const popped = await Promise.all([consume(), consume(), consume(), consume()]);
      for (const own of popped) {
        assert.deepEqual(
          own,
          own.toSorted(([a], [b]) => a - b),
        );
        assert.ok(own.every(([first, second]) => first % 2 === 0 && second === first + 1));
      }
      assert.equal(new Set(popped.flat(2)).size, 400);
      assert.equal(await twins.client.exists(key), 0);
    });

    test.standalone(
      `ranks and ranges are Redis's at any depth and among ties, ${when}`,
      async (deployment) => {
        const twins = new Twins(deployment);
        await twins.make(
          'z',
          layout,
          fillBoard(3000, (at) => (at < 1500 ? at % 3 : at / 7)),
        );
        await twins.make(
          'words',
          layout,
          fillBoard(1500, () => 0),
        );
        const random = seeded(25);
        await times(25, async () => {
          const [offset, count, member] = [random.below(3100), random.below(700), `m${random.below(3000)}`];
          await twins.agree(async (client, at) => [
            await client.zrank(`${at}z`, member),
            await client.zrevrank(`${at}z`, member),
            await client.zrange(`${at}z`, offset, offset + count, 'WITHSCORES'),
            await client.zrevrange(`${at}z`, -offset, count - offset),
            await client.zrevrangebyscore(`${at}z`, 400, '(0', 'LIMIT', offset, count),
            await client.zrangebylex(`${at}words`, '[m1', `(${member}`, 'LIMIT', offset % 500, count),
            await client.zremrangebyrank(`${at}z`, offset, offset + (count % 30)),
          ]);
        });
        await twins.agree((client, at) =>
          client.multi().zrange(`${at}z`, 0, -1, 'WITHSCORES').zpopmax(`${at}z`, 900).exec(),
        );
      },
    );

    test.standalone(`every member is as likely to be drawn as any other, ${when}`, async (deployment) => {
      const twins = new Twins(deployment);
      await twins.make('s', layout, fillSet(60));
      const draws = await Promise.all(numbered(3000).map(() => twins.client.srandmember(`${SHARDED}s`)));
      const counts = numbered(60).map((member) => draws.filter((drawn) => drawn === member).length);
      // 50 are expected, and the deviation is 7.
      assert.ok(Math.min(...counts) > 10 && Math.max(...counts) < 110, String(counts));
    });
  }

  test.standalone(
    'a call is one script up to 500 elements, and goes in batches beyond',
    async (deployment) => {
      const twins = new Twins(deployment);
      await twins.make('s', atRest, fillSet(500));
      const key = `${SHARDED}s`;
      await twins.client.scard(key);
      const whole = await commandsDuring(deployment, () => twins.client.smembers(key));
      assert.deepEqual([whole.smembers, whole.sscan], [8, undefined]);
      await twins.agree((client, at) => client.sadd(`${at}s`, numbered(20_000, 'more')));
      const paged = await commandsDuring(deployment, async () =>
        assert.equal((await twins.client.smembers(key)).length, 20_500),
      );
      assert.deepEqual([paged.smembers, paged.sscan! > 20], [undefined, true]);
    },
  );

  test.standalone(
    'a member is in exactly one of two sets while SMOVE takes it to and fro',
    async (deployment) => {
      const twins = new Twins(deployment);
      const [a, b] = [`${SHARDED}a`, `${SHARDED}b`];
      await twins.make('a', atRest, fillSet(50));
      await twins.make('b', atRest, (raw, key) => raw.sadd(key, 'other'));
      const mover = withSharding(deployment.connect(), { keys: [a, b] });
      const watching = times(200, async () => {
        const results = await twins.client.multi().sismember(a, 'm1').sismember(b, 'm1').exec();
        assert.equal(Number(results![0]![1]) + Number(results![1]![1]), 1);
      });
      await alongside(watching, 0, () => Promise.all([mover.smove(a, b, 'm1'), mover.smove(b, a, 'm1')]));
    },
  );

  test.both('a read finds nothing in the shards of a key whose fence has just gone', async (deployment) => {
    const twins = new Twins(deployment);
    await twins.make('s', atRest, fillSet(50));
    await twins.agree(async (client, at) => {
      const before = await client.sismember(`${at}s`, 'm1');
      await twins.raw.del(`${at}s`);
      return [before, await client.sismember(`${at}s`, 'm1')];
    });
  });

  for (const together of [true, false]) {
    test.both(
      `ZRANGE 0 -1 misses no member whose score changes, ${together ? 'together' : 'spread'}`,
      async (deployment) => {
        const twins = new Twins(deployment);
        const key = `${SHARDED}z`;
        await twins.make('z', ({ redis }, name) => split(redis, name, 4, { together }), fillBoard(6000));
        const writer = withSharding(deployment.connect(), { keys: [key] });
        const random = seeded(1);
        const reading = times(3, async () => {
          const members = await twins.client.zrange(key, 0, -1);
          assert.deepEqual([members.length, new Set(members).size], [6000, 6000]);
        });
        const rescore = () => writer.zadd(key, random.below(6000), `m${random.below(6000)}`);
        await alongside(reading, 0, () => Promise.all(numbered(50).map(rescore)));
      },
    );
  }

  test.standalone(
    'the rehearsal names what to add to `keys` for a rename that leaves them',
    async (deployment) => {
      const { redis } = deployment;
      await redis.sadd('tags:a', numbered(50));
      const snapshotBy = (keys: string[]) => {
        const client = withSharding(deployment.connect(), { keys });
        return () => client.multi().rename('tags:a', 'tags:a:tmp').rename('tags:a:tmp', 'tags:a').exec();
      };
      const rehearse = () => planSplit(redis, 'tags:a', { shards: 4, rehearseMs: 200 });
      await rejects(
        alongside(rehearse(), 10, snapshotBy(['tags:a'])),
        'MOVE_REFUSED',
        /add "tags:a:tmp" there/,
      );
      await rejects(rehearse(), 'MOVE_REFUSED', /keys like .*add "tags:a:tmp" there/);
      await forgetCalls(redis, 'tags:a');
      const snapshot = snapshotBy(['tags:*']);
      await alongside(rehearse(), 10, snapshot);
      await split(redis, 'tags:a', 4);
      assert.deepEqual(await snapshot(), [
        [null, 'OK'],
        [null, 'OK'],
      ]);
    },
  );
});
