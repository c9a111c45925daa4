import assert from 'node:assert/strict';
import fc from 'fast-check';
import type { Redis } from 'ioredis';
import { json, ShardedSet, ShardedSortedSet, withSharding } from '../../src';
import { commandsDuring, fillHash, halfSplit, SPREAD, split } from '../support/data';
import type { Deployment } from '../support/deployment';
import { SEED } from '../support/properties';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
import { atRest, fillSet, halfMoved, type Layout, SHARDED, Twins } from '../together/twins';

const spread: Layout = ({ redis }, key) => split(redis, key, 8, SPREAD);
const halfCopied: Layout = (deployment, key) => halfSplit(deployment, key, 8, { ...SPREAD, oldCopy: 'free' });
const LAYOUTS = { together: atRest, spread, 'moving in place': halfMoved, 'moving by a copy': halfCopied };

const between = (min: number, max: number) =>
  fc.integer({ min: min * 1e5, max: max * 1e5 }).map((whole) => whole / 1e5);
/** Around a town, near a pole, on the date line, and anywhere. */
const position = fc.oneof(
  fc.tuple(between(13, 14), between(52, 53)),
  fc.tuple(between(-40, 40), between(78, 85)),
  fc.tuple(fc.oneof(between(178, 180), between(-180, -178)), between(-2, 2)),
  fc.tuple(between(-180, 180), between(-85, 85)),
);
const size = fc.constantFrom(3, 20, 70, 150, 900, 4000, 20_000);
const shape = fc.oneof(fc.tuple(fc.constant('BYRADIUS'), size), fc.tuple(fc.constant('BYBOX'), size, size));
const choice = fc.constantFrom(
  [],
  [],
  ['ASC'],
  ['COUNT', 9],
  ['COUNT', 9, 'DESC'],
  ['COUNT', 9, 'ANY'],
  ['COUNT', 9, 'ANY', 'ASC'],
);

const PLACES = fc
  .sample(position, { seed: SEED, numRuns: 3000, unbiased: true })
  .flatMap((place, at) => [...place, `p${at}`]);
const SEARCHES = fc
  .sample(fc.tuple(position, shape, choice), { seed: SEED + 1, numRuns: 40, unbiased: true })
  .map(([from, by, options]) => ['FROMLONLAT', ...from, ...by, 'km', ...options]);

async function compareSearches(deployment: Deployment, layout: Layout, searches: (string | number)[][]) {
  const twins = new Twins(deployment);
  await twins.make('places', layout, (raw, key) => raw.call('GEOADD', key, ...PLACES));
  await twins.agree((client, start) => client.geoadd(`${start}places`, 13.5, 52.5, 'p1', 13.6, 52.4, 'new'));
  let hits = 0;
  for (const search of searches) {
    const found = await twins.agree((client, start) =>
      client.call('GEOSEARCH', `${start}places`, ...search, 'WITHDIST', 'WITHCOORD'),
    );
    hits += found.length;
  }
  assert.ok(hits > 500);
  await twins.agree(async (client, start) => [
    await client.call(
      'GEOSEARCHSTORE',
      `${start}near`,
      `${start}places`,
      'FROMMEMBER',
      'new',
      'BYRADIUS',
      90,
      'mi',
      'STOREDIST',
    ),
    await client.zrange(`${start}near`, 0, '-1', 'WITHSCORES'),
  ]);
  return twins;
}

suite('GEO', (test) => {
  for (const [name, layout] of Object.entries(LAYOUTS)) {
    test.both(`a search gives Redis's hits in Redis's order, ${name}`, async (deployment) => {
      const twins = await compareSearches(deployment, layout, SEARCHES);
      for (const search of layout === atRest || layout === halfMoved ? SEARCHES : []) {
        await twins.agree((client, start) =>
          client
            .multi()
            .call('GEOSEARCH', `${start}places`, ...search)
            .exec(),
        );
      }
    });
  }

  test.newer('Valkey 9', 'so does a search by polygon', (deployment) =>
    compareSearches(deployment, spread, [
      ['BYPOLYGON', 3, 13, 52, 14, 52.2, 13.4, 53],
      ['BYPOLYGON', 4, -30, 79, 35, 79, 30, 84, -20, 84, 'ASC'],
      ['BYPOLYGON', 3, -60, -40, 70, -10, 5, 60, 'COUNT', 20, 'ANY'],
    ]),
  );

  test.standalone('a wrapper encodes and decodes members', async ({ redis }) => {
    const places = new ShardedSortedSet(redis, 'places', { shards: 4, codec: json<{ id: number }>() });
    await places.geoadd('NX', 13.36, 38.11, { id: 1 }, 15.08, 37.5, { id: 2 });
    const distance = await places.geodist({ id: 1 }, { id: 2 }, 'km');
    assert.deepEqual(
      await places.geosearch('FROMMEMBER', { id: 2 }, 'BYRADIUS', 200, 'km', 'DESC', 'WITHDIST'),
      [
        [{ id: 1 }, distance],
        [{ id: 2 }, '0.0000'],
      ],
    );
    assert.deepEqual(await places.georadiusbymember({ id: 1 }, 10, 'km'), [{ id: 1 }]);
  });
});

const fillNumbers = (raw: Redis, key: string) =>
  raw.sadd(
    key,
    Array.from({ length: 1500 }, (_, at) => String(((at * 37) % 1500) - 0.5)),
  );

suite('SORT', (test) => {
  for (const [name, layout] of Object.entries(LAYOUTS)) {
    test.standalone(
      `it reads plain keys and sharded ones through its patterns, ${name}`,
      async (deployment) => {
        const twins = new Twins(deployment);
        await twins.make('ids', layout, fillNumbers);
        await twins.make('cart:0.5', layout, (raw, key) => fillHash(raw, key, 600, (at) => String(-at)));
        await twins.agree((client, start) =>
          client.mset(`${start}weight:3.5`, -1, `${start}weight:4.5`, '1e1'),
        );
        const sorts = (start: string) => [
          [],
          ['DESC', 'LIMIT', 1490, 50],
          ['ALPHA', 'LIMIT', 3, 700],
          ['BY', `${start}weight:*`, 'GET', '#', 'GET', `${start}weight:*`],
          [
            'BY',
            `${start}cart:*->f9`,
            'GET',
            `${start}cart:*->f1`,
            'GET',
            `${start}cart:*`,
            'GET',
            'nothing',
            'LIMIT',
            0,
            3,
          ],
          ['BY', 'nosort', 'STORE', `${start}list`],
        ];
        for (const at of sorts('').keys()) {
          await twins.agree(async (client, start) => [
            await client.call('SORT', `${start}ids`, ...sorts(start)[at]!),
            await client.lrange(`${start}list`, 0, -1),
          ]);
        }
        // A list is sorted by a sharded hash, and replaces a sharded key.
        await twins.agree(async (client, start) => [
          await client.sort(`${start}list`, 'BY', `${start}cart:*->f9`, 'STORE', `${start}ids`),
          await client.lrange(`${start}ids`, 0, -1),
        ]);
      },
    );
  }

  test.standalone(
    'a big key is sorted by the client, with no SORT of it on the server',
    async (deployment) => {
      const { redis } = deployment;
      await fillNumbers(redis, 'ids');
      await split(redis, 'ids', 8);
      const ids = new ShardedSet(redis, 'ids', { codec: json<number>() });
      const calls = await commandsDuring(deployment, async () =>
        assert.deepEqual(await ids.sort('LIMIT', 0, 2), [-0.5, 0.5]),
      );
      assert.equal(calls.smembers, undefined);
    },
  );
});

suite('COPY', (test) => {
  for (const [name, layout] of Object.entries(LAYOUTS)) {
    test.both(`it copies a big key with its TTL, and onto one, ${name}`, async (deployment) => {
      const twins = new Twins(deployment);
      await twins.make('tags', layout, fillSet(3000));
      await twins.make('other', layout, (raw, key) => fillHash(raw, key, 600));
      await twins.agree(async (client, start) => [
        await client.pexpireat(`${start}tags`, 5e12),
        await client.copy(`${start}tags`, `${start}copy`),
        await client.copy(`${start}tags`, `${start}other`),
        await client.copy(`${start}copy`, `${start}other`, 'REPLACE'),
        await client.set(`${start}text`, 'x'),
        await client.copy(`${start}text`, `${start}tags`, 'REPLACE'),
        await client.get(`${start}tags`),
        await Promise.all(
          ['copy', 'other'].map(async (key) => [
            new Set(await client.smembers(start + key)),
            await client.pexpiretime(start + key),
          ]),
        ),
      ]);
      assert.deepEqual(await deployment.keys('*:draft.*'), []);
    });
  }

  test.standalone('it copies to another database, but not in a transaction', async (deployment) => {
    const { redis } = deployment;
    const client = withSharding(redis, { keys: [`${SHARDED}*`], shards: 4 });
    const key = `${SHARDED}tags`;
    await fillSet(700)(client, key);
    assert.equal(await client.copy(key, key, 'DB', 2), 1);
    assert.equal(await new ShardedSet(deployment.connect({ db: 2 }), key).scard(), 700);
    await assert.rejects(client.copy(key, key, 'DB', 99), /out of range/);
    await assert.rejects(client.multi().copy(key, key, 'DB', 3).exec(), { code: 'UNSUPPORTED' });
  });

  test.standalone(
    'it leaves alone a destination that is created sharded at the last moment',
    async (deployment) => {
      const { redis } = deployment;
      for (let steps = 0, isLate = false; !isLate; steps++) {
        await redis.flushall();
        await fillSet(700)(redis, 'from');
        await split(redis, 'from', 2);
        const copying = new Stepper(deployment.connect(), (client) =>
          new ShardedSet(client, 'from').copy('to'),
        );
        await copying.step(steps);
        isLate = (await redis.exists('to')) === 1;
        const theirs = new ShardedSet(deployment.connect(), 'to', { shards: 2 });
        await theirs.sadd('theirs');
        assert.deepEqual(
          [steps, await copying.finish(), await theirs.sismember('theirs')],
          [steps, Number(isLate), 1],
        );
      }
    },
  );
});
