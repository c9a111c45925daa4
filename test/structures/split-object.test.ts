import assert from 'node:assert/strict';
import fc from 'fast-check';
import { z } from 'zod';
import { json, number, SplitObject } from '../../src';
import { sum } from '../../src/quantities';
import { expiringPieces } from '../support/collecting';
import { digest, rejects } from '../support/data';
import type { Deployment } from '../support/deployment';
import { migrationFolder, migrator } from '../support/migrations';
import { check } from '../support/properties';
import { startProxy } from '../support/proxy';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const HOT = ['price', 'stock'];
const FIELDS = { price: number(), stock: number(), extra: json() };
const MIGRATION =
  "splitObjects({ prefix: 'p', hot: ['price', 'stock'], fields: { price: number(), stock: number(), extra: json() } })";
const PRODUCT = {
  price: 19.9,
  stock: 5,
  code: '007',
  extra: { tags: [], none: null, big: Number.MAX_SAFE_INTEGER, '"}': '\\' },
};

const wrap = (redis: any, options: object = {}) =>
  new SplitObject<any, string, any>(redis, 'p', { hot: HOT, fields: FIELDS, ...options });

async function storeOld({ redis }: Deployment, id: string, form: string, value: any = PRODUCT) {
  if (form === 'json') await redis.set(`p:${id}`, JSON.stringify(value));
  else if (form === 'hash')
    await redis.hset(`p:${id}`, {
      ...value,
      ...('extra' in value && { extra: JSON.stringify(value.extra) }),
    });
  else await wrap(redis).set(id, value);
}

const FORMS = ['json', 'hash', 'split'];
const id = fc.constantFrom('1', '2', '{3}');
const extra = fc
  .jsonValue({ maxDepth: 2, stringUnit: 'grapheme' })
  .map((value) => JSON.parse(JSON.stringify(value)));
const members = {
  price: fc.constantFrom(19.9, 0.1, 3),
  stock: fc.nat(3),
  code: fc.constantFrom('007', '', '值', 'null'),
  extra,
};
const product = fc.record(members, { requiredKeys: ['code'], noNullPrototype: true });
const call = fc.oneof(
  { weight: 3, arbitrary: fc.tuple(fc.constantFrom('get', 'getHot'), id) },
  { weight: 1, arbitrary: fc.tuple(fc.constant('set'), id, product) },
  { weight: 2, arbitrary: fc.tuple(fc.constant('update'), id, fc.record(members, { requiredKeys: [] })) },
  {
    weight: 3,
    arbitrary: fc.tuple(
      fc.constant('increment'),
      id,
      fc.constantFrom('stock', 'price'),
      fc.constantFrom(-1, -2, 1, 0.2),
    ),
  },
  { weight: 1, arbitrary: fc.tuple(fc.constantFrom('delete', 'rawDel', 'rawSet'), id, product) },
  { weight: 5, arbitrary: fc.tuple(fc.constant('migrate')) },
);

async function perform(
  deployment: Deployment,
  objects: any,
  model: Map<string, any>,
  [method, key, ...args]: any[],
) {
  const known = model.get(key) ?? null;
  if (method === 'get') return assert.deepEqual(await objects.get(key), known);
  if (method === 'getHot')
    return assert.deepEqual(
      await objects.getHot(key),
      known && Object.fromEntries(Object.entries(known).filter(([field]) => HOT.includes(field))),
    );
  if (method === 'delete') return assert.equal(await objects.delete(key), model.delete(key));
  if (method === 'rawDel') return void (model.delete(key), await deployment.redis.del(`p:${key}`));
  if (method === 'set' || method === 'rawSet') {
    await (method === 'set' ? objects.set(key, args[0]) : storeOld(deployment, key, 'json', args[0]));
    return void model.set(key, args[0]);
  }
  const work =
    method === 'update' ? objects.update(key, args[0]) : objects.increment(key, ...args, { floor: 0 });
  if (!known) return rejects(work, 'KEY_NOT_FOUND');
  const patch = method === 'update' ? args[0] : { [args[0]]: (known[args[0]] ?? 0) + args[1] };
  if (method === 'increment' && patch[args[0]] < 0) return rejects(work, 'BELOW_FLOOR');
  assert.equal(await work, method === 'update' ? undefined : patch[args[0]]);
  model.set(key, { ...known, ...patch });
}

suite('SplitObject', (test) => {
  test.both('matches its model before, during and after splitObjects, up and down', async (deployment) => {
    const { redis } = deployment;
    const dir = migrationFolder(MIGRATION);
    const wrappers = [
      wrap(redis),
      wrap(redis, { createAs: 'hash' }),
      wrap(redis, { parts: { codes: { fields: ['code'] } } }),
    ];
    const calls = fc.array(fc.tuple(call, fc.nat(2)), { minLength: 60, maxLength: 70 });
    const property = fc.asyncProperty(
      fc.array(fc.tuple(id, fc.constantFrom(...FORMS), product), { minLength: 3 }),
      calls,
      async (initial, steps) => {
        await deployment.onPrimaries((admin) => admin.flushall());
        const model = new Map<string, any>();
        for (const [key, form, value] of initial.filter(
          ([key], at) => initial.findIndex(([other]) => other === key) === at,
        )) {
          await storeOld(deployment, key, form, value);
          model.set(key, value);
        }
        const migration = new Stepper(redis, async (client) =>
          [await migrator(client, dir).up(), await migrator(client, dir).down()].flat(),
        );
        for (const [next, who] of steps) {
          // A wrapper would wait out a hold that a halted migration has taken.
          for (const hold of await deployment.keys('*:hold')) await redis.del(hold);
          await (next[0] === 'migrate' ? migration.step(3) : perform(deployment, wrappers[who], model, next));
        }
        assert.deepEqual(
          (await migration.finish()).flatMap((outcome) => outcome.skipped),
          [],
        );
        assert.deepEqual(
          await wrappers[0]!.getMany(['1', '2', '{3}']),
          ['1', '2', '{3}'].map((key) => model.get(key) ?? null),
        );
      },
    );
    await check(property, 15);
  });

  test.standalone('a hot read transfers no cold bytes', async (deployment) => {
    const proxy = await startProxy(deployment.site.ports[0]!);
    const objects = wrap(deployment.connect({ port: proxy.port }));
    await objects.set(1, { ...PRODUCT, description: 'x'.repeat(100_000) });
    const before = proxy.bytesReceived;
    assert.deepEqual(await objects.getManyHot([1, 2]), [{ price: 19.9, stock: 5 }, null]);
    await objects.increment(1, 'stock', -1).then(() => objects.update(1, { price: 1 }));
    assert.ok(proxy.bytesReceived - before < 500, `${proxy.bytesReceived - before} bytes`);
    proxy.close();
  });

  test.standalone('an increment that ioredis resends applies once, in every form', async (deployment) => {
    const proxy = await startProxy(deployment.site.ports[0]!);
    for (const [at, form] of FORMS.entries()) {
      await storeOld(deployment, form, form);
      const objects = wrap(deployment.connect({ port: proxy.port, retryStrategy: () => 1 }));
      await objects.get(form);
      proxy.losesReplyTo = (request) => proxy.repliesLost === at && request.includes(':once.');
      assert.equal(await objects.increment(form, 'stock', -5, { floor: 0 }), 0);
      assert.deepEqual([proxy.repliesLost, (await objects.get(form)).stock], [at + 1, 0]);
    }
    proxy.close();
  });

  test.both('stock is not oversold while its object is converted and converted back', async (deployment) => {
    for (const form of ['json', 'hash']) {
      await storeOld(deployment, '1', form, { ...PRODUCT, stock: 100_000 });
      const migrations = migrator(deployment.redis, migrationFolder(MIGRATION));
      let [sold, isOver] = [0, false];
      const buy = async (objects: any) => {
        while (!isOver)
          await objects.increment(1, 'stock', -1, { floor: 0 }).then(
            () => sold++,
            (error: any) => assert.equal(error.code, 'BELOW_FLOOR'),
          );
      };
      const buyers = [1, 2]
        .map(() => wrap(deployment.connect()))
        .flatMap((objects) => [buy(objects), buy(objects)]);
      const changed = [(await migrations.up())[0]!.changed, (await migrations.down())[0]!.changed];
      isOver = true;
      await Promise.all(buyers);
      const objects = wrap(deployment.redis);
      assert.deepEqual([changed, (await objects.get(1)).stock], [[1, 1], 100_000 - sold]);

      await objects.update(1, { stock: 10 });
      const last = await Promise.allSettled(
        Array.from({ length: 30 }, () => objects.increment(1, 'stock', -1, { floor: 0 })),
      );
      assert.equal(last.filter(({ status }) => status === 'fulfilled').length, 10);
      for (const record of await deployment.keys('*:once.*'))
        assert.ok((await deployment.redis.zcard(record)) <= 31);
      await objects.delete(1);
    }
  });

  test.both('a missing part is never passed off as whole', async (deployment) => {
    const parts = {
      promotion: { fields: ['deal', 'badge'], ttlMs: 60_000 },
      basics: { fields: ['code'], ttlMs: 900_000 },
    };
    const objects = wrap(deployment.redis, {
      parts,
      defaults: { deal: null, badge: 'none' },
      ttlMs: 600_000,
    });
    const lose = async (part: string) => deployment.redis.del(await deployment.keys(`*part.${part}`));
    const secondsLeft = async (pattern: string) =>
      Math.ceil((await deployment.redis.ttl((await deployment.keys(pattern))[0]!)) / 30) * 30;
    await objects.set(1, { ...PRODUCT, deal: 10, badge: 'sale' });
    assert.deepEqual(
      await Promise.all(['p:1', '*.promotion', '*.basics', '*.cold'].map(secondsLeft)),
      [600, 60, 900, -0],
    );

    await lose('promotion');
    assert.deepEqual(await objects.get(1), { ...PRODUCT, deal: null, badge: 'none' });
    await objects.update(1, { deal: 20 });
    assert.deepEqual(
      [await objects.getPart(1, 'promotion'), await secondsLeft('*.promotion')],
      [{ deal: 20, badge: 'none' }, 60],
    );

    await lose('hot');
    assert.deepEqual(
      [await objects.get(1), await objects.getHot(1), await objects.getPart(1, 'basics')],
      [null, null, { code: '007' }],
    );
    await rejects(objects.update(1, { price: 1, code: 'half' }), 'KEY_NOT_FOUND', /hot part/);
    await rejects(objects.increment(1, 'stock'), 'KEY_NOT_FOUND', /hot part/);
    await objects.update(1, { price: 1, stock: 2 });
    assert.equal((await objects.get(1)).code, '007');
    await lose('cold');
    assert.equal(await objects.get(1), null);
  });

  test.both('splitObjects keeps TTLs, and leaves what it cannot convert exactly', async (deployment) => {
    const { redis } = deployment;
    const odd = {
      bad: '{"price":',
      id: '{"id":9007199254740993,"stock":1}',
      list: '[1]',
      twice: '{"a":1,"a":2}',
      bytes: Buffer.from('{"a":"\xff"}', 'latin1'),
      '888:reviews': '{}',
    };
    for (const [key, value] of Object.entries(odd)) await redis.set(`p:${key}`, value);
    await Promise.all([
      redis.hset('p:nan', 'price', 'free'),
      redis.sadd('p:set', 'a'),
      storeOld(deployment, '1', 'json'),
      storeOld(deployment, '2', 'hash'),
    ]);
    await Promise.all([redis.expire('p:1', 1000), redis.expire('p:2', 1000)]);

    const migrations = migrator(redis, migrationFolder(MIGRATION));
    const before = await digest(deployment);
    assert.equal((await migrations.plan())[0]!.changed, 2);
    assert.deepEqual(await digest(deployment), before);
    const [outcome] = await migrations.up();
    assert.deepEqual(outcome!.skipped.map(({ key }) => key).sort(), [
      'p:bad',
      'p:bytes',
      'p:id',
      'p:list',
      'p:nan',
      'p:set',
      'p:twice',
    ]);
    for (const [key, value] of Object.entries(odd))
      assert.deepEqual(await redis.getBuffer(`p:${key}`), Buffer.from(value));
    for (const key of ['p:1', 'p:2']) assert.ok((await redis.ttl(key)) > 900, key);
    assert.deepEqual(await expiringPieces(deployment), []);
    assert.deepEqual(await wrap(redis, { fields: {} }).getMany([1, 2]), [PRODUCT, PRODUCT]);
    await assert.rejects(redis.get('p:1'), /WRONGTYPE/);
    await assert.rejects(redis.hgetall('p:2'), /WRONGTYPE/);

    await wrap(redis).increment('id', 'stock');
    assert.equal(await redis.get('p:id'), '{"id":9007199254740993,"stock":2}');
    await rejects(wrap(redis).get('id'), 'INVALID_VALUE', /64-bit/);

    await migrations.down();
    assert.deepEqual(
      [JSON.parse((await redis.get('p:1'))!), await redis.hget('p:2', 'price')],
      [PRODUCT, '19.9'],
    );
    assert.ok((await redis.ttl('p:1')) > 900 && (await deployment.keys('*part*')).length === 0);
  });

  test.standalone("a part keeps its own TTL, whatever becomes of the object's", async (deployment) => {
    const { redis } = deployment;
    const objects = wrap(redis, { parts: { deal: { fields: ['code'], ttlMs: 3_600_000 } } });
    const minutesLeft = async () =>
      Math.round((await redis.pttl((await deployment.keys('*part.deal'))[0]!)) / 600_000) * 10;
    const steps = [
      [() => objects.set(1, PRODUCT, { ttlMs: 600_000 }), 60],
      [() => objects.pexpire(1, 1_800_000), 60],
      [() => objects.pexpire(1, 86_400_000), 60],
      [() => objects.pexpire(1, 600_000).then(() => objects.persist(1)), 60],
      [
        () =>
          objects
            .pexpire(1, 600_000)
            .then(() => redis.persist('p:1'))
            .then(() => objects.get(1)),
        60,
      ],
    ] as const;
    for (const [step, minutes] of steps) assert.equal(await step().then(minutesLeft), minutes);
    assert.deepEqual(await objects.get(1), PRODUCT);
  });

  test.standalone("a new part does not take the object's TTL for its own", async (deployment) => {
    const { redis } = deployment;
    const parts = { deal: { fields: ['code'], ttlMs: 3_600_000 } };
    await wrap(redis).set(1, PRODUCT, { ttlMs: 600_000 });
    const call = `splitObjects({ prefix: 'p', hot: ['price', 'stock'], parts: ${JSON.stringify(parts)} })`;
    await migrator(redis, migrationFolder(call)).up();
    await wrap(redis, { parts }).persist(1);
    assert.equal(await redis.pttl((await deployment.keys('*part.deal'))[0]!), -1);
  });

  test.standalone('a value is stored as it was when it was passed', async ({ redis }) => {
    const [objects, value, patch] = [wrap(redis), { price: 1, stock: 1 }, { stock: 2 }];
    const calls = [objects.get(1), objects.set(1, value), objects.update(1, patch)];
    [value.price, patch.stock] = [9, 9];
    assert.deepEqual(await Promise.all(calls).then(() => objects.get(1)), { price: 1, stock: 2 });
  });

  test.standalone(
    'increments keep their order when ioredis resends one that was refused',
    async (deployment) => {
      const proxy = await startProxy(deployment.site.ports[0]!);
      const objects = wrap(deployment.connect({ port: proxy.port, retryStrategy: () => 1 }));
      await objects.set(1, { stock: 1 }).then(() => objects.get(1));
      proxy.losesReplyTo = (request) => proxy.repliesLost === 0 && request.includes(':once.');
      const outcomes = [-1, -1, 5].map((amount) =>
        objects.increment(1, 'stock', amount, { floor: 0 }).catch(({ code }) => code),
      );
      assert.deepEqual(await Promise.all(outcomes).finally(() => proxy.close()), [0, 'BELOW_FLOOR', 5]);
    },
  );

  test.standalone(
    "splitObjects and its down keep an old hash's text, or leave the hash alone",
    async ({ redis }) => {
      const hashes = [{ price: '0.1234567890123456789', stock: '5.0', extra: '{"a": 1}' }, { price: '007' }];
      for (const [id, hash] of hashes.entries()) await redis.hset(`p:${id}`, hash);
      const migrations = migrator(redis, migrationFolder(MIGRATION));
      const [outcome] = await migrations.up();
      assert.deepEqual([outcome!.changed, outcome!.skipped.map(({ key }) => key)], [1, ['p:1']]);
      assert.deepEqual(await wrap(redis, { fields: {} }).get(0), {
        price: 0.12345678901234568,
        stock: 5,
        extra: { a: 1 },
      });
      await migrations.down();
      for (const [id, hash] of hashes.entries()) assert.deepEqual(await redis.hgetall(`p:${id}`), hash);
    },
  );

  test.standalone("an old hash's types come from codecs, never from a guess", async (deployment) => {
    const { redis } = deployment;
    await redis.hset('p:1', { price: '19.90', stock: '5', code: '007' });
    const [typed, untyped] = [wrap(redis), wrap(redis, { fields: {} })];
    await rejects(untyped.update(1, { stock: 4 }), 'INVALID_VALUE', /codec in `fields`/);
    for (let converted = 0; converted < 2; converted++) {
      assert.deepEqual(await typed.get(1), { price: 19.9, stock: 5, code: '007' });
      assert.deepEqual(await untyped.getHot(1), { price: '19.90', stock: '5' });
      await migrator(redis, migrationFolder("splitObjects({ prefix: 'p', hot: ['price', 'stock'] })")).up();
    }
    assert.equal(await typed.increment(1, 'stock', -1), 4);
  });

  test.standalone("the object's TTL and a part's own survive a change of parts", async (deployment) => {
    const { redis } = deployment;
    const parts = { promotion: { fields: ['deal'], ttlMs: 60_000 } };
    const objects = wrap(redis, { parts, codec: json(z.looseObject({ deal: z.number() })) });
    const minutesLeft = async () =>
      Promise.all((await deployment.keys('p:1*')).map(async (key) => Math.ceil((await redis.ttl(key)) / 60)));
    const splitBy = (hot: string) =>
      `splitObjects({ prefix: 'p', hot: ['${hot}'], parts: ${JSON.stringify(parts)} })`;
    await objects.set(1, { ...PRODUCT, deal: 1 }, { ttlMs: 120_000 });
    assert.deepEqual(
      [await objects.pexpire(1, 600_000), await objects.pexpire(2, 1), await minutesLeft()],
      [true, false, [10, -0, -0, 1]],
    );
    const migrations = migrator(redis, migrationFolder(splitBy('price'), splitBy('stock')));
    await migrations.up().then(() => migrations.down());
    assert.deepEqual(
      [await minutesLeft(), /"hot":\["price"\]/.test((await redis.lindex('p:1', 0))!)],
      [[10, -0, -0, 1], true],
    );

    await redis.del(await deployment.keys('*.promotion'));
    await rejects(objects.update(1, { price: 2 }), 'KEY_NOT_FOUND', /promotion part/);
    await rejects(migrations.down(), 'MOVE_STOPPED', /"p:1": its promotion part is gone/);
    await objects.update(1, { deal: 2 });
    await objects.persist(1);
    await migrations.down();
    assert.deepEqual(
      [JSON.parse((await redis.get('p:1'))!), await objects.pttl(1)],
      [{ ...PRODUCT, deal: 2 }, -1],
    );
  });

  test.standalone(
    'splitObjects forecasts its memory, and refuses a server that would evict for it',
    async (deployment) => {
      const used = async () =>
        sum(
          (
            await Promise.all(
              (await deployment.keys('p:*')).map((key) => deployment.redis.memory('USAGE', key)),
            )
          ).map(Number),
        );
      for (let key = 0; key < 200; key++) await storeOld(deployment, String(key), 'json');
      await deployment.configure('maxmemory', '1gb', 'maxmemory-policy', 'allkeys-lru');
      await rejects(migrator(deployment.redis, migrationFolder(MIGRATION)).up(), 'MAY_EVICT', /cache: true/);
      const before = await used();
      const [outcome] = await migrator(
        deployment.redis,
        migrationFolder(MIGRATION.replace('prefix', 'cache: true, prefix')),
      ).up();
      const ratio = outcome!.extraBytes / ((await used()) - before);
      // A rough figure that errs on the high side, more so where short lists are stored compactly (7.2 and later).
      assert.ok(ratio >= 1 && ratio < 2.5, String(ratio));
    },
  );

  test.standalone('parts that a raw DEL leaves behind are freed', async (deployment) => {
    const { redis } = deployment;
    await Promise.all([
      storeOld(deployment, '1', 'json'),
      storeOld(deployment, '2', 'json'),
      storeOld(deployment, '3', 'json'),
    ]);
    const migrations = migrator(redis, migrationFolder(MIGRATION));
    await migrations.up().then(() => migrations.cleanup());
    await redis.del('p:1', 'p:2');
    assert.equal(await wrap(redis).getHot(1), null);
    await until('a read has freed them', async () => (await deployment.keys('p:1*')).length === 0);
    await migrations.cleanup();
    assert.deepEqual([await deployment.keys('p:2*'), await wrap(redis).get(3)], [[], PRODUCT]);
  });

  test.standalone('refuses bad input, and writes nothing', async (deployment) => {
    const { redis } = deployment;
    const schema = z.object({ price: z.number().positive(), stock: z.number(), at: z.coerce.date() });
    const [objects, checked] = [wrap(redis), wrap(redis, { codec: json(schema) })];
    await objects.set(1, { ...PRODUCT, big: Number.MAX_SAFE_INTEGER });
    await checked.set(2, { price: 1, stock: 1, at: new Date(0) });
    assert.deepEqual((await checked.get(2)).at, new Date(0));
    const before = await digest(deployment);
    for (const value of [null, [], 'text', { price: NaN }])
      await rejects(objects.set(1, value), 'INVALID_VALUE');
    await rejects(objects.update(1, { price: undefined }), 'INVALID_VALUE');
    await rejects(objects.increment(1, 'code'), 'INVALID_VALUE', /not a number/);
    await rejects(objects.increment(1, 'big'), 'INVALID_VALUE', /safe integer/);
    await rejects(checked.update(2, { price: -1 }), 'INVALID_VALUE', /price/);
    await rejects(
      wrap(redis, { codec: json(schema), hot: ['at'] }).set(2, { price: 1, stock: 1, at: new Date(0) }),
      'INVALID_VALUE',
      /transforms "at"/,
    );
    for (const bad of ['888:reviews', '', undefined])
      await rejects(objects.get(bad as any), 'INVALID_ARGUMENT');
    for (const options of [
      { hot: [] },
      { parts: { a: { fields: ['price'] } } },
      { parts: { cold: { fields: ['x'] } } },
    ])
      await rejects(() => wrap(redis, options), 'INVALID_ARGUMENT');
    assert.deepEqual(await digest(deployment), before);
  });

  test.standalone('getMany takes only an array', async ({ redis }) => {
    for (const call of ['getMany', 'getManyHot'] as const)
      await rejects(wrap(redis)[call]('12' as any), 'INVALID_ARGUMENT', /array/);
  });

  test.eachNewer('splitObjects lists a hash with a per-field TTL, and leaves it', async (deployment) => {
    const { redis } = deployment;
    const migrations = (client: any) => migrator(client, migrationFolder(MIGRATION));
    const giveTtl = (key: string) => redis.call('HEXPIRE', key, 1000, 'FIELDS', 1, 'code');
    for (const key of ['1', '2']) await storeOld(deployment, key, 'hash');
    await giveTtl('p:1');
    const [plan] = await migrations(redis).plan();
    assert.deepEqual([plan!.changed, plan!.skipped.map(({ key }) => key)], [1, ['p:1']]);

    // The other gains its TTL between being read and being converted.
    const client = deployment.connect();
    const send = client.sendCommand.bind(client);
    client.sendCommand = (command) =>
      command.args.includes('RPUSH') ? giveTtl('p:2').then(() => send(command)) : send(command);
    const [outcome] = await migrations(client).up();
    assert.deepEqual([outcome!.changed, outcome!.skippedCount], [0, 2]);
    assert.match(outcome!.skipped[0]!.reason, /TTL of its own/);
    for (const key of ['p:1', 'p:2'])
      assert.ok(((await redis.call('HTTL', key, 'FIELDS', 1, 'code')) as number[])[0]! > 900);
  });
});
