import assert from 'node:assert/strict';
import fc from 'fast-check';
import { BoundedList, json } from '../../src';
import { commandsDuring, digest, rejects } from '../support/data';
import type { Deployment } from '../support/deployment';
import { migrationFolder, migrator } from '../support/migrations';
import { check } from '../support/properties';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';

const MAX = 4;
const element = fc.constantFrom('a', 'b', 'c', 'd', 'e', 'f', '', '值');
const index = fc.integer({ min: -6, max: 6 });
const call = fc.oneof(
  { weight: 4, arbitrary: fc.tuple(fc.constant('push'), fc.array(element, { minLength: 1, maxLength: 3 })) },
  { weight: 2, arbitrary: fc.tuple(fc.constant('lrange'), index, index) },
  { weight: 1, arbitrary: fc.tuple(fc.constant('lindex'), index) },
  { weight: 1, arbitrary: fc.tuple(fc.constant('lrem'), fc.integer({ min: -2, max: 2 }), element) },
  { weight: 1, arbitrary: fc.tuple(fc.constantFrom('lpop', 'rpop'), fc.nat(5)) },
  { weight: 2, arbitrary: fc.tuple(fc.constantFrom('lpop', 'rpop', 'llen')) },
  { weight: 4, arbitrary: fc.tuple(fc.constant('migrate')) },
);

/** The model is an array with the kept end first. Calls other than pushes are put to a raw copy of its window. */
async function checkModel(deployment: Deployment, keep: 'head' | 'tail') {
  const { redis } = deployment;
  const dir = migrationFolder(`boundList({ key: 'list', max: ${MAX}, keep: '${keep}' })`);
  const oriented = (elements: string[]) => (keep === 'head' ? elements : elements.toReversed());
  const stored = async (key: string) => oriented(await redis.lrange(key, 0, -1));
  const store = async (key: string, elements: string[]) => {
    await redis.del(key);
    if (elements.length > 0) await redis.rpush(key, ...oriented(elements));
  };
  let cuts = 0;

  const property = fc.asyncProperty(
    fc.array(element, { maxLength: 30, size: 'max' }),
    fc.boolean(),
    fc.array(call, { minLength: 30, maxLength: 40 }),
    async (initial, unique, calls) => {
      await deployment.onPrimaries((admin) => admin.flushall());
      await store('list', initial);
      let model: string[] = [...initial];
      const list: any = new BoundedList(redis, 'list', { max: MAX, keep, unique });
      const migration = new Stepper(redis, (client) => migrator(client, dir).up());

      for (const [method, ...args] of calls as any[][]) {
        if (method === 'migrate') {
          await migration.step(2);
          if (model.length > MAX && (await deployment.keys('*:cut.*')).length > 0)
            [model, cuts] = [model.slice(0, MAX), cuts + 1];
        } else if (method === 'push') {
          const limit = Math.max(MAX, model.length);
          for (const value of unique ? [...new Set(args[0].toReversed())].reverse() : args[0]) {
            model = [value, ...model.filter((other, at) => !(unique && other === value && at < MAX))];
          }
          model = model.slice(0, limit);
          assert.equal(
            await list[keep === 'head' ? 'lpush' : 'rpush'](...args[0]),
            Math.min(MAX, model.length),
          );
        } else {
          let due: any;
          let reply: any;
          do {
            await store('window', model.slice(0, MAX));
            reply = await (redis as any)[method](`window`, ...args);
            due = method === 'lrem' ? (due ?? 0) + reply : reply;
            model = [...(await stored('window')), ...model.slice(MAX)];
          } while (method === 'lrem' && args[0] === 0 && reply > 0);
          assert.deepEqual(await list[method](...args), due);
        }
        assert.deepEqual(await stored('list'), model);
      }
      await migration.finish();
      assert.deepEqual(await stored('list'), model.slice(0, MAX));
    },
  );
  await check(property, 25);
  assert.ok(cuts > 3);
}

suite('BoundedList', (test) => {
  test.standalone('matches its model before, during and after boundList, keeping the head', (deployment) =>
    checkModel(deployment, 'head'),
  );
  test.cluster('matches its model before, during and after boundList, keeping the tail', (deployment) =>
    checkModel(deployment, 'tail'),
  );

  test.standalone('a push is one round trip, with its codec and TTL', async (deployment) => {
    const list = new BoundedList(deployment.redis, 'list', {
      max: 2,
      ttlMs: 60_000,
      unique: true,
      codec: json<{ id: number }>(),
    });
    await list.lpush({ id: 1 }, { id: 2 });
    const calls = await commandsDuring(deployment, () => list.lpush({ id: 3 }, { id: 2 }));
    assert.equal(calls.eval, 1);
    assert.deepEqual(await list.lrange(0, -1), [{ id: 2 }, { id: 3 }]);
    assert.ok((await deployment.redis.pttl('list')) > 50_000);
    await list.clear();
    assert.equal(await list.lpop(), null);
  });

  test.standalone('a pop that cannot be decoded loses nothing', async ({ redis }) => {
    for (const [keep, max, pop] of [
      ['head', 9, 'lpop'],
      ['head', 9, 'rpop'],
      ['head', 3, 'rpop'],
      ['tail', 3, 'lpop'],
      ['tail', 3, 'rpop'],
    ] as const) {
      await redis.multi().del('list').rpush('list', 1, 'x', 'y', 'z', 5).exec();
      await rejects(new BoundedList(redis, 'list', { keep, max, codec: json() })[pop](2), 'INVALID_VALUE');
      assert.deepEqual(await redis.lrange('list', 0, -1), ['1', 'x', 'y', 'z', '5']);
    }
    await redis.pexpire('list', 60_000);
    const deadline = await redis.pexpiretime('list');
    for (const count of [2, 5]) {
      await rejects(new BoundedList(redis, 'list', { max: 9, codec: json() }).rpop(count), 'INVALID_VALUE');
      assert.deepEqual([await redis.llen('list'), await redis.pexpiretime('list')], [5, deadline]);
    }
  });

  test.standalone('takes more values than a script can unpack', async ({ redis }) => {
    const list = new BoundedList(redis, 'list', { max: 9000 });
    assert.equal(await list.lpush(...Array.from({ length: 10_000 }, (_, at) => at)), 9000);
    assert.deepEqual([await list.lindex(0), await list.lindex(-1)], ['9999', '1000']);
  });

  test.standalone('refuses bad input, and a key of another type', async (deployment) => {
    const { redis } = deployment;
    await redis.set('text', 'keep');
    const before = await digest(deployment);
    const list: any = new BoundedList(redis, 'list', { max: 3 });
    await rejects(list.rpush('a'), 'INVALID_ARGUMENT', /keeps its head/);
    await rejects(list.lpush('a', undefined), 'INVALID_VALUE');
    await rejects(list.lrange(0, 1.5), 'INVALID_ARGUMENT');
    for (const options of [{}, { max: 0 }, { max: 1, keep: 'left' }, { max: 1, ttl: 5 }] as any[])
      await rejects(() => new BoundedList(redis, 'list', options), 'INVALID_ARGUMENT');
    const text = new BoundedList(redis, 'text', { max: 3 });
    for (const work of [() => text.clear(), () => text.lpush('a'), () => text.llen()])
      await rejects(work, 'WRONG_TYPE', /"text"/);
    assert.deepEqual(await digest(deployment), before);
  });

  test.standalone(
    'a list of 1.2 million stops growing, is cut, comes back, and is final after cleanup',
    async (deployment) => {
      const { redis } = deployment;
      await redis.eval(`for i = 1, 1200000 do redis.call('LPUSH', KEYS[1], i) end`, 1, 'feed');
      await redis.expire('feed', 1000);
      const list = new BoundedList(redis, 'feed', { max: 100, unique: true });
      assert.equal(await list.lpush('x', '1'), 100);
      assert.deepEqual(
        [await redis.llen('feed'), (await list.lrange(0, -1)).length, await redis.lindex('feed', -1)],
        [1_200_000, 100, '3'],
      );

      const migrations = migrator(
        redis,
        migrationFolder("boundList({ match: 'fe*', max: 100, keep: 'head' })"),
      );
      const { cut, head, tail } = (await migrations.plan())[0]!.lists[0]!;
      assert.deepEqual([cut, head, tail], [1_199_900, ['1', 'x', '1200000'], ['5', '4', '3']]);
      const calls = await commandsDuring(deployment, () => migrations.up());
      assert.deepEqual([await redis.llen('feed'), calls.lmove, calls.ltrim], [100, 100, undefined]);
      assert.ok((await redis.ttl('feed')) > 900);

      await redis.lpush('feed', 'during');
      await migrations.down();
      assert.deepEqual(
        [await redis.llen('feed'), await redis.lrange('feed', 0, 1), await redis.lindex('feed', 101)],
        [1_200_001, ['during', '1'], '1199902'],
      );
      await migrations.up();
      await migrations.cleanup();
      assert.deepEqual(await deployment.keys('feed*'), ['feed']);
      await rejects(migrations.down(), 'IRREVERSIBLE', /cleanup/);
    },
  );

  test.standalone(
    'what was cut outlives the TTL, does not revive a deleted list, and alone makes cleanup final',
    async (deployment) => {
      const { redis } = deployment;
      await redis.multi().lpush('list', 1, 2, 3).expire('list', 100).exec();
      const migrations = migrator(
        redis,
        migrationFolder(
          "boundList({ key: 'list', max: 1, keep: 'head' })",
          "boundList({ key: 'none', max: 1, keep: 'head' })",
        ),
      );
      await migrations.up({ step: 1 });
      assert.equal(await redis.ttl((await deployment.keys('*:cut.*'))[0]!), -1);
      await redis.del('list');
      assert.match((await migrations.down())[0]!.skipped[0]!.reason, /gone.*until cleanup/);
      await migrations
        .cleanup()
        .then(() => migrations.up())
        .then(() => migrations.cleanup());
      assert.equal((await migrations.down({ to: 0 })).length, 2);
    },
  );

  test.standalone(
    'down restores in order when raw pushes have made the list long again',
    async ({ redis }) => {
      const numbers = Array.from({ length: 6000 }, (_, at) => String(at));
      await redis.rpush('log', ...numbers.slice(0, 3000));
      const migrations = migrator(redis, migrationFolder("boundList({ key: 'log', max: 10, keep: 'tail' })"));
      await migrations.up();
      await redis.rpush('log', ...numbers.slice(3000));
      await migrations.down();
      assert.deepEqual(await redis.lrange('log', 0, -1), numbers);
    },
  );

  test.standalone(
    "many removals at the far end of an overlong list's window go in batches",
    async (deployment) => {
      const { redis } = deployment;
      const elements = Array.from({ length: 5000 }, (_, at) => (at % 2 ? 'twin' : `e${at}`));
      for (const [keep, method, ...args] of [
        ['head', 'rpop', 1100],
        ['tail', 'lpop', 9000],
        ['head', 'lrem', -700, 'twin'],
        ['tail', 'lrem', 700, 'twin'],
      ] as any[]) {
        const [window, hidden] =
          keep === 'head'
            ? [elements.slice(0, 2000), elements.slice(2000)]
            : [elements.slice(3000), elements.slice(0, 3000)];
        await redis.del('list', 'window');
        await Promise.all([redis.rpush('list', ...elements), redis.rpush('window', ...window)]);
        const list: any = new BoundedList(redis, 'list', { max: 2000, keep });
        const due = await (redis as any)[method]('window', ...args);
        const calls = await commandsDuring(deployment, async () =>
          assert.deepEqual(await list[method](...args), due),
        );
        assert.ok(calls.lset! <= 250 * calls.eval!);
        const left = await redis.lrange('window', 0, -1);
        assert.deepEqual(
          await redis.lrange('list', 0, -1),
          keep === 'head' ? [...left, ...hidden] : [...hidden, ...left],
        );
      }
    },
  );
});
