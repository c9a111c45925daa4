import assert from 'node:assert/strict';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import {
  abortMove,
  BoundedList,
  ChunkedString,
  cleanupKey,
  keyStatus,
  ShardedCounter,
  ShardedHash,
  SplitObject,
} from '../../src';
import { fanOutOver } from '../../src/redis/fan-out';
import { FORMATS } from '../../src/layout/formats';
import { rejects, split } from '../support/data';
import type { Deployment } from '../support/deployment';
import { migrationFolder, migrator } from '../support/migrations';
import { ROOT } from '../support/paths';
import { suite } from '../support/suite';
import {
  ELEMENTS,
  FIELD_DEADLINE,
  MIGRATIONS,
  PARTS,
  PRODUCT,
  storeOver,
  TEXT,
  TIMED_FIELDS,
  TYPES,
} from './contents';
import { restore } from './dump';

const FOLDER = join(ROOT, 'test/formats');

async function assertWhole({ redis }: Deployment, { key, type, expiresAt }: any, elements = ELEMENTS) {
  const collection = TYPES[type]!(redis, key);
  assert.deepEqual((await collection.names()).sort(), elements, key);
  const left = await collection.pttl();
  assert.ok(expiresAt === null ? left === -1 : Math.abs(Date.now() + left - expiresAt) < 5000, key);
}

async function assertOthersOpen({ redis }: Deployment, files?: Record<string, string>) {
  if (files) assert.equal(await new ChunkedString(redis, 'outside', { store: storeOver(files) }).get(), '外');
  const products = new SplitObject<any, string, any>(redis, 'product', PARTS);
  assert.deepEqual(
    [
      await new BoundedList(redis, 'recent', { max: 2 }).lrange(0, -1),
      await products.get(1),
      await products.getHot(1),
      await products.increment(1, 'stock'),
      (await products.pttl(1)) > 0,
      (await new ChunkedString(redis, 'text').get()) === TEXT,
      await new ShardedCounter(redis, 'stock').take(7),
      await new ShardedCounter(redis, 'stock').total(),
      await new ShardedHash(redis, 'sessions').hgetall(),
    ],
    [['c', 'b'], PRODUCT, { price: 19.9, stock: 5 }, 6, true, true, true, 3, { a: '1', b: '2' }],
  );
  const migrations = migrator(redis, migrationFolder(...MIGRATIONS));
  assert.deepEqual(
    (await migrations.status()).map(({ state, edited }) => [state, edited]),
    MIGRATIONS.map(() => ['applied', false]),
  );
  await migrations.down({ to: 0 });
  assert.deepEqual(
    [
      await redis.hgetall('carts'),
      await redis.lrange('feed', 0, -1),
      JSON.parse((await redis.get('old:json'))!),
      await redis.hgetall('old:hash'),
      (await redis.get('was-plain')) === TEXT,
      await redis.exists('sessions'),
    ],
    [
      { a: '1', b: '2' },
      ['d', 'c', 'b', 'a'],
      { stock: 1, title: 'json' },
      { stock: '2', title: 'hash' },
      true,
      0,
    ],
  );
}

for (const file of readdirSync(FOLDER).filter((name) => name.endsWith('.json'))) {
  const { collections, keys, files, timed } = JSON.parse(readFileSync(join(FOLDER, file), 'utf8'));
  // The fixture of a release has every structure, and that of a format only the collections that need it.
  const isOfRelease = !file.startsWith('format-');

  suite(`what ${file.replace('.json', '')} stored`, (test) => {
    for (const ending of ['resumed', 'aborted']) {
      test.both(
        `every collection opens whole, takes writes, and its move can be ${ending}`,
        async (deployment) => {
          const { redis } = deployment;
          await restore(redis, keys);
          const phases = new Set<string>();
          await fanOutOver<any, void>(collections, async (stored) => {
            const { key, type, phase } = stored;
            const status = await keyStatus(redis, key);
            phases.add(status.phase);
            assert.equal(status.phase, phase, key);
            await TYPES[type]!(redis, key).add(['newer']);
            const elements = [...ELEMENTS, 'newer'].sort();
            if (ending === 'resumed') await assertWhole(deployment, stored, elements);
            if (ending === 'aborted' && phase !== 'closing') await abortMove(redis, key);
            else await split(redis, key, status.shards);
            await cleanupKey(redis, key);
            assert.equal((await keyStatus(redis, key)).phase, 'rest');
            await assertWhole(deployment, stored, elements);
          });
          assert.deepEqual([...phases].sort(), [
            ...(isOfRelease ? ['closing'] : []),
            'copying',
            'rest',
            'reverting',
          ]);
        },
      );
    }

    if (timed) {
      test.newer(
        'Redis 8',
        "a field keeps its own TTL, and again once its hash's move has ended",
        async (deployment) => {
          const { redis } = deployment;
          await restore(redis, timed.keys);
          for (const stored of timed.collections) {
            const { phase, shards } = await keyStatus(redis, stored.key);
            const hash = new ShardedHash(redis, stored.key);
            const deadlines = () => hash.hpexpiretime('FIELDS', 2, ...TIMED_FIELDS);
            assert.deepEqual([phase, await deadlines()], [stored.phase, [FIELD_DEADLINE, -1]], stored.key);
            await split(redis, stored.key, shards);
            assert.deepEqual(await deadlines(), [FIELD_DEADLINE, -1], stored.key);
            await assertWhole(deployment, stored);
          }
        },
      );
    }

    if (!isOfRelease) return;

    test.both('lists, objects, strings, counters and the ledger open', async (deployment) => {
      await restore(deployment.redis, keys);
      await assertOthersOpen(deployment, files);
    });

    test.standalone('all of it still opens when every format has risen', async (deployment) => {
      const present = { ...FORMATS };
      const store = storeOver({});
      const newer = () => new ChunkedString(deployment.redis, 'newer', { store });
      try {
        for (const kind of Object.keys(FORMATS) as (keyof typeof FORMATS)[]) FORMATS[kind]++;
        await restore(deployment.redis, keys);
        for (const stored of collections) await assertWhole(deployment, stored);
        await assertOthersOpen(deployment, files);
        await newer().set('value');
      } finally {
        Object.assign(FORMATS, present);
      }
      await rejects(newer().get(), 'NEWER_FORMAT');
      await assertWhole(deployment, collections[0]);
    });
  });
}
