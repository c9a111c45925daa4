import assert from 'node:assert/strict';
import { metrics } from '@opentelemetry/api';
import { MeterProvider, MetricReader } from '@opentelemetry/sdk-metrics';
import * as v5 from 'ioredis5';
import { z } from 'zod';
import { buffer, HotCache, type HotCacheOptions, HotObject, json, SplitObject } from '../../src';
import { HeavyKeeper } from '../../src/cache/heavy-keeper';
import { startProcess } from '../support/cli';
import { commandsDuring, rejects } from '../support/data';
import { startCluster, startSentinel, startStandalone } from '../support/deployment';
import { NODE_REDIS, nodeRedisFor } from '../support/node-redis';
import { compiled } from '../support/paths';
import { seeded } from '../support/random';
import { suite } from '../support/suite';
import { timePasses, until } from '../support/wait';

/** On a busy machine the default could pass for an outage. */
const PATIENT = { timeoutMs: 8000 };

/** A cache whose loader gives `rows[id]`. */
function cacheOver(redis: any, rows: Record<string, any>, options: Partial<HotCacheOptions<any>> = {}) {
  return new HotCache<any>(redis, 'product', {
    load: (id) => (typeof rows[id] === 'function' ? rows[id]() : rows[id]),
    ...PATIENT,
    ...options,
  });
}

async function tiersOf(cache: HotCache<any>, ...ids: string[]) {
  const tiers = [];
  for (const id of ids) tiers.push((await cache.getAnswer(id)).tier);
  return tiers;
}

const fail = () => Promise.reject(new Error('the database is down'));

suite('HotCache', (test) => {
  test.both('reads through its tiers with any client, beside a key of the same name', async (deployment) => {
    await deployment.redis.set('product:1', 'theirs');
    const clients = [
      deployment.connect(),
      deployment.connect({ keyPrefix: 'a{b}:', stringNumbers: true }, v5),
      deployment.connect({ keyPrefix: 'c:', replyMapping: 'resp3', enableAutoPipelining: true }),
      await deployment.open(nodeRedisFor(deployment.site, NODE_REDIS.newest, { keyPrefix: 'd:' })),
    ];
    for (const redis of clients) {
      const [cache, other] = [cacheOver(redis, { 1: { 名: '值' } }), cacheOver(redis, {})];
      assert.deepEqual(await tiersOf(cache, '1', '1', 'none', 'none'), [
        'loader',
        'local',
        'loader',
        'local',
      ]);
      assert.deepEqual(
        [await other.getAnswer(1), await cache.get('none')],
        [{ value: { 名: '值' }, tier: 'primary', degraded: false }, null],
      );
      await cache.set(1, 'new');
      await until('the other has it', async () => (await other.get(1)) === 'new');
      await Promise.all([cache.close(), other.close()]);
      await rejects(cache.get(1), 'INVALID_ARGUMENT', /closed/);
    }
    assert.equal(await deployment.redis.get('product:1'), 'theirs');
  });

  test.on(
    startSentinel,
    'works through Sentinel, and a single server gets no replicas',
    async ({ redis }) => {
      const cache = cacheOver(redis, { 1: 1 });
      await cache.pin(1);
      assert.deepEqual(
        [await tiersOf(cache, '1', '1'), (await cache.audit()).replicas],
        [['loader', 'local'], []],
      );
    },
  );

  test.standalone(
    'TTLs are jittered, "not found" is brief, and a local copy never outlives its entry',
    async (deployment) => {
      const { redis } = deployment;
      const cache = new HotCache<string>(redis, 'product', {
        load: (id) => (id === 'none' ? undefined : 'loaded'),
        localTtlMs: 600_000,
        ...PATIENT,
      });
      await Promise.all(['none', ...Array(20).keys()].map((id) => cache.get(id)));
      const ttls = (
        await Promise.all((await deployment.keys('*:cache.7')).map((key) => redis.pttl(key)))
      ).sort((a, b) => a - b);
      assert.ok(
        ttls[0]! <= 5000 && ttls[1]! > 260_000 && ttls[20]! <= 300_000 && ttls[20]! - ttls[1]! > 5000,
      );
      await cache.set('short', 'set', { ttlMs: 400 });
      await until('it is kept locally', async () => (await cache.getAnswer('short')).tier === 'local');
      await until('it has gone with its entry', async () => (await cache.get('short')) === 'loaded');
    },
  );

  test.standalone('no caller can change what others read', async ({ redis }) => {
    const row = { tags: ['a'] };
    const [objects, bytes] = [
      cacheOver(redis, { 1: row }),
      cacheOver(redis, { 2: Buffer.from('a') }, { codec: buffer() }),
    ];
    const value = await objects.get(1);
    row.tags.push("the loader's own");
    assert.throws(() => value.tags.push('b'), TypeError);
    for (const copy of await Promise.all([bytes.get(2), bytes.get(2)])) copy[0]++;
    assert.deepEqual([await objects.get(1), await bytes.get(2)], [{ tags: ['a'] }, Buffer.from('a')]);
  });

  test.standalone('the local tier is bounded', async ({ redis }) => {
    for (const [bound, length] of [
      [{ maxLocalEntries: 2 }, 1],
      [{ maxLocalBytes: 2500 }, 1000],
    ] as const) {
      const cache = new HotCache(redis, `c${length}`, {
        load: () => 'x'.repeat(length),
        ...PATIENT,
        ...bound,
      });
      assert.deepEqual(await tiersOf(cache, 'a', 'b', 'c', 'c', 'a'), [
        'loader',
        'loader',
        'loader',
        'local',
        'primary',
      ]);
    }
  });

  test.standalone('a background refresh keeps reads from waiting', async ({ redis }) => {
    let [version, release] = [0, () => {}];
    const cache = cacheOver(
      redis,
      {
        config: () =>
          version === 1 ? new Promise((resolve) => (release = () => resolve(++version))) : ++version,
      },
      { localTtlMs: 600 },
    );
    const stop = await cache.keepFresh('config', 100);
    const lapsesAt = performance.now() + 900;
    await until(
      'a slow reload has outlasted the local TTL',
      async () => (assert.equal(await cache.get('config'), 1), performance.now() > lapsesAt),
    );
    release();
    await until('later versions come', async () => (await cache.get('config')) >= 3);
    stop();
    assert.deepEqual([cache.stats().misses, cache.stats().hits.local > 10], [0, true]);
  });

  test.cluster(
    'a pinned key has replicas at once; readers can stick; an audit finds faulty ones',
    async (deployment) => {
      const { redis } = deployment;
      const cache = cacheOver(redis, { 1: 'v' }, { localTtlMs: 0 });
      await cache.pin(1);
      await until(
        'both replicas are filled',
        async () => (await cache.get(1), (await cache.audit()).replicas.every(({ version }) => version)),
      );
      for (const stickTo of ['ann', 'bob', 7]) {
        await deployment.onPrimaries((admin) => admin.config('RESETSTAT'));
        for (let read = 0; read < 30; read++) await cache.get(1, { stickTo });
        const calls = await Promise.all(deployment.servers.map((server) => server.info('cmdstat_hmget')));
        assert.equal(
          calls.filter((line) => Number(/\d+/.exec(line ?? '')?.[0]) >= 30).length,
          1,
          calls.join(),
        );
      }
      assert.equal((await cache.getAnswer(1, { fresh: true })).tier, 'primary');

      const [first, second] = await deployment.keys('*.replica');
      await Promise.all([redis.persist(first!), redis.hset(second!, 'version', 1, 'value', '="old"')]);
      assert.deepEqual((await cache.audit()).faulty.flatMap(({ problems }) => problems).sort(), [
        'no TTL',
        'version differs',
      ]);
      for (let read = 0; read < 6; read++) assert.equal(await cache.get(1), 'v');
    },
  );

  test.on(
    startCluster,
    'a frozen node costs a few deadlines, then nothing, and other nodes go on',
    async (deployment) => {
      const rows = new Proxy({}, { get: (_, id) => id });
      const cache = cacheOver(deployment.redis, rows, { localTtlMs: 0, timeoutMs: 900 });
      const ids = Array.from({ length: 12 }, (_, id) => String(id));
      await until('all are cached', async () =>
        (await tiersOf(cache, ...ids)).every((tier) => tier === 'primary'),
      );
      const frozen = deployment.servers[1]!;
      const stuck = (await frozen.admin.keys('*:cache.7')).map((key) => /:(\d+)\{/.exec(key)![1]!);
      await frozen.admin.config('RESETSTAT');
      frozen.process.kill('SIGSTOP');

      assert.deepEqual(
        await tiersOf(cache, ...ids),
        ids.map((id) => (stuck.includes(id) ? 'loader' : 'primary')),
      );
      for (let read = 0; read < 200; read++) assert.equal(await cache.get(stuck[0]!), stuck[0]);
      await rejects(cache.invalidate(stuck[0]!), 'OUTCOME_UNKNOWN', /Repeat the write/);
      frozen.process.kill('SIGCONT');
      await until(
        'the breaker has closed',
        async () => (await cache.getAnswer(stuck[1]!)).tier === 'primary',
      );
      assert.ok(Number(/calls=(\d+)/.exec((await frozen.info('cmdstat_hmget'))!)![1]) < 20);
    },
  );

  test.on(
    startStandalone,
    'with Redis dead, loads are shared and capped, and writes reject',
    async (deployment) => {
      let [running, most, release] = [0, 0, () => {}];
      const gate = new Promise<void>((resolve) => (release = resolve));
      const load = (id: string) => ((most = Math.max(most, ++running)), gate.then(() => (running--, id)));
      const cache = new HotCache(deployment.redis, 'product', {
        load,
        maxLoads: 2,
        maxQueuedLoads: 3,
        timeoutMs: 200,
      });
      await deployment.servers[0]!.crash();
      const first = [0, 0, 0].map((id) => cache.get(id));
      await until('it is loading', () => running === 1);
      const reads = Promise.allSettled([...first, ...[1, 2, 3, 4, 5].map((id) => cache.get(id))]);
      await until('one is refused', () => cache.stats().failures > 0);
      release();
      assert.deepEqual((await reads).map((read: any) => (read.value ? 'served' : read.reason.code)).sort(), [
        'OVERLOADED',
        ...Array(7).fill('served'),
      ]);
      assert.deepEqual([most, cache.stats().loads, await tiersOf(cache, '0')], [2, 5, ['local']]);
      await rejects(cache.set(0, 'x'), 'OUTCOME_UNKNOWN');
    },
  );

  test.standalone('degrades only where allowed, and says so', async ({ redis }) => {
    const rows: any = { 1: 'good', 2: fail, 3: fail, hung: () => new Promise(() => {}) };
    const options = { ttlMs: 50, loadTimeoutMs: 300 };
    const [strict, lenient] = [
      cacheOver(redis, rows, options),
      cacheOver(redis, rows, {
        ...options,
        staleIfErrorMs: 60_000,
        fallback: (id) => (id === '2' ? 'snapshot' : undefined),
      }),
    ];
    await lenient.get(1);
    rows[1] = fail;
    await until('the entry has expired', async () => (await lenient.getAnswer(1)).degraded);
    assert.deepEqual(
      [await lenient.getAnswer(1), await lenient.getAnswer(2)],
      [
        { value: 'good', tier: 'stale', degraded: true },
        { value: 'snapshot', tier: 'fallback', degraded: true },
      ],
    );
    for (const read of [() => strict.get(1), () => lenient.get(3), () => lenient.get(1, { fresh: true })])
      await rejects(read, 'LOAD_FAILED', /"product:\d".*database is down/);
    await rejects(strict.get('hung'), 'LOAD_FAILED', /loadTimeoutMs/);
    await lenient.invalidate(1);
    await rejects(lenient.get(1), 'LOAD_FAILED');
  });

  test.standalone(
    'with no subscription, a new caller does not join a load that a write overtook',
    async (deployment) => {
      let release = () => {};
      const cache = cacheOver(await deployment.connectAs('~* +@all resetchannels'), {
        1: () => new Promise((resolve) => (release = () => resolve('old'))),
      });
      const overtaken = cache.get(1);
      await until('it is loading', () => cache.stats().loads === 1);
      await cacheOver(deployment.redis, {}).set(1, 'new');
      assert.equal(await cache.get(1), 'new');
      release();
      await overtaken;
    },
  );

  test.standalone(
    'a batch that wins a lease loads, though a lone read has seen that lease first',
    async (deployment) => {
      const loadMany = (ids: string[]) => new Map(ids.map((id) => [id, id]));
      const cache = new HotCache<string>(deployment.redis, 'product', { loadMany, ...PATIENT });
      await cache.get('warm');
      const calls = await commandsDuring(deployment, () =>
        Promise.all([cache.getMany(['x']), cache.get('x', { fresh: true })]),
      );
      // Waiting for the lease to lapse would take over thirty polls.
      assert.ok(calls.eval! < 15, `${calls.eval} scripts`);
    },
  );

  test.standalone(
    "a channel that the user is denied costs the client's other caches nothing",
    async (deployment) => {
      const redis = await deployment.connectAs('~* +@all resetchannels &*:product');
      const allowed = cacheOver(redis, { 1: 1 });
      assert.deepEqual(await tiersOf(allowed, '1', '1'), ['loader', 'local']);
      const denied = new HotCache(redis, 'other', { load: () => 1, onProblem() {}, ...PATIENT });
      assert.deepEqual(await tiersOf(denied, '1', '1'), ['loader', 'primary']);
      assert.deepEqual(await tiersOf(allowed, '1'), ['local']);
      await deployment.redis.call('ACL', 'SETUSER', redis.options.username!, '&*');
      await until('the other has subscribed', async () => (await denied.getAnswer(1)).tier === 'local');
    },
  );

  test.standalone(
    'an entry that cannot be decoded is a miss, and a failing listener is harmless',
    async ({ redis }) => {
      await cacheOver(redis, {}).set(1, { old: true });
      const cache = cacheOver(
        redis,
        { 1: { price: 1 } },
        { codec: json(z.object({ price: z.number() })), sampleRate: 1, onEvent: fail },
      );
      assert.deepEqual(await cache.get(1), { price: 1 });
    },
  );

  test.standalone(
    'a read that timed out gives its lease back, and close unsubscribes',
    async (deployment) => {
      const { admin } = deployment.servers[0]!;
      const [cache, other] = [
        cacheOver(deployment.redis, { 1: 1, 2: 2 }, { timeoutMs: 200 }),
        new HotCache(deployment.redis, 'other', { load: () => 1 }),
      ];
      await until(
        'both listen',
        async () => (
          await cache.get(2),
          await other.get(1),
          ((await admin.pubsub('CHANNELS')) as string[]).length === 2
        ),
      );
      await admin.call('CLIENT', 'PAUSE', 10_000, 'WRITE');
      assert.equal(await cache.get(1).finally(() => admin.call('CLIENT', 'UNPAUSE')), 1);
      await deployment.redis.ping();
      await until('the lease is gone', async () => (await deployment.keys('product:1{*')).length === 0, 2000);
      await other.close();
      await until('one is left', async () => ((await admin.pubsub('CHANNELS')) as string[]).length === 1);
    },
  );

  test.standalone('a background refresh keeps to its period while Redis is away', async (deployment) => {
    const redis = deployment.connect();
    const cache = cacheOver(redis, { 1: 1 }, { localTtlMs: 90 });
    await cache.keepFresh(1, 3_600_000);
    redis.disconnect();
    await until('it has tried several times', () => cache.stats().redisErrors > 4);
    assert.equal(cache.stats().loads, 1);
    await cache.close();
  });

  test.cluster('a writer that never read finds the replicas of an evicted entry', async (deployment) => {
    const reader = cacheOver(deployment.redis, { 1: 'old' }, { localTtlMs: 0 });
    await reader.pin(1);
    await until(
      'both replicas are filled',
      async () => (await reader.get(1), (await reader.audit()).replicas.every(({ version }) => version)),
    );
    await deployment.redis.del((await deployment.keys('*:cache.7'))[0]!);
    await cacheOver(deployment.connect(), {}).set(1, 'new');
    for (let read = 0; read < 30; read++) assert.equal(await reader.get(1), 'new');
  });

  test.standalone('refuses bad input', async (deployment) => {
    const { redis } = deployment;
    for (const options of [{ load: undefined }, { ttl: 5 }, { ttlMs: 0 }, { maxReplicas: 17 }] as any[])
      await rejects(() => cacheOver(redis, {}, options), 'INVALID_ARGUMENT');
    const cache = cacheOver(redis, { nan: NaN });
    for (const id of [undefined, NaN, {}] as any[]) await rejects(cache.get(id), 'INVALID_ARGUMENT');
    await rejects(cache.set(1, undefined), 'INVALID_VALUE');
    await rejects(cache.get('nan'), 'LOAD_FAILED', /JSON cannot hold NaN/);
    const unheard = cacheOver(await deployment.connectAs('~* +@all resetchannels'), { 1: 1 });
    assert.deepEqual(await tiersOf(unheard, '1', '1'), ['loader', 'primary']);
    await rejects(unheard.invalidate(1), 'REDIS_ERROR', /&keyshard:\*/);
  });

  test.both('sends nothing when idle, and keeps no process alive', async (deployment) => {
    // QUIT rejects if a refresh is written after it, to a socket that the server has already closed.
    const program = `const redis = require(${JSON.stringify(compiled('test/support/deployment'))}).connectTo(${JSON.stringify(deployment.site)});
      const cache = new (require(${JSON.stringify(compiled('src/index'))}).HotCache)(redis, 'c', { load: () => 1, timeoutMs: 8000 });
      cache.keepFresh(1, 100).then(() => cache.get(1)).then(console.log).then(() => redis.quit().catch(() => {}));`;
    assert.deepEqual(await startProcess(process.execPath, ['-e', program]).result, {
      code: 0,
      stdout: '1\n',
      stderr: '',
    });

    await cacheOver(deployment.connect(), { 1: 1 }).get(1);
    // The report is one script, and the last thing that a read leads to.
    await until('it has reported', async () => (await deployment.keys('product:*routes')).length);
    assert.deepEqual(await commandsDuring(deployment, () => timePasses(1200)), {});
  });

  test.standalone('stats, events and OpenTelemetry agree', async ({ redis }) => {
    const reader = new (class extends MetricReader {
      protected async onForceFlush() {}
      protected async onShutdown() {}
    })();
    metrics.setGlobalMeterProvider(new MeterProvider({ readers: [reader] }));
    const events: any[] = [];
    const cache = new HotCache(redis, 'seen', {
      load: (id) => id,
      ...PATIENT,
      sampleRate: 1,
      onEvent: (event) => events.push(event),
    });
    for (const id of ['a', 'a', 'a', 'b']) await cache.get(id);
    const { hits, misses, loads, p99Ms, topKeys } = cache.stats();
    assert.deepEqual(
      [hits.local, misses, loads, p99Ms > 0, topKeys],
      [
        2,
        2,
        2,
        true,
        [
          { id: 'a', count: 3 },
          { id: 'b', count: 1 },
        ],
      ],
    );
    assert.deepEqual(
      events.map(({ template, id, tier }) => `${template} ${id} ${tier}`),
      ['seen:* a loader', 'seen:* a local', 'seen:* a local', 'seen:* b loader'],
    );

    const valueOf = async (name: string, attribute: string, value: string | number) => {
      const metric = (await reader.collect()).resourceMetrics.scopeMetrics[0]?.metrics.find(
        ({ descriptor }) => descriptor.name === `keyshard.cache.${name}`,
      );
      return (metric?.dataPoints as any[] | undefined)?.find(
        ({ attributes }) => attributes.cache === 'seen' && attributes[attribute] === value,
      )?.value;
    };
    await until('the metrics are there', async () => (await valueOf('reads', 'tier', 'local')) === 2);
    assert.deepEqual(
      [await valueOf('top_keys', 'rank', 1), await valueOf('duration', 'quantile', '0.99')],
      [3, p99Ms],
    );
    metrics.disable();
  });

  test('the sketch finds the top of a skewed stream, whatever the weights', () => {
    const [random, sketch] = [seeded(1), new HeavyKeeper(32)];
    for (let read = 0; read < 100_000; read++)
      sketch.add(String(Math.floor(1e6 ** (random.below(1e9) / 1e9))));
    sketch.add('late', 1_000_000);
    assert.deepEqual(
      sketch
        .take()
        .slice(0, 6)
        .map(([id]) => id),
      ['late', '1', '2', '3', '4', '5'],
    );
    assert.deepEqual(sketch.take(), []);
  });

  test.cluster('over a SplitObject, a title can lag while stock never does', async (deployment) => {
    const wrap = () =>
      new SplitObject(deployment.connect(), 'product', {
        codec: json<{ title: string; text: string; stock: number }>(),
        hot: ['stock'],
        parts: { basics: { fields: ['title'] } },
      });
    const behind = wrap();
    const [reader, writer] = [1, 2].map(
      () =>
        new HotObject(wrap(), { staleMs: { basics: 60_000, cold: 60_000 }, localTtlMs: 60_000, ...PATIENT }),
    );
    await writer!.set(1, { title: 'old', text: 'long', stock: 5 });
    await reader!.get(1);
    await behind.update(1, { title: 'unannounced', stock: 4 });
    assert.deepEqual(await reader!.get(1), { title: 'old', text: 'long', stock: 4 });
    await writer!.update(1, { title: 'new' });
    await until('the title has come', async () => (await reader!.getPart(1, 'basics'))!.title === 'new');
    assert.deepEqual(
      [
        await writer!.increment(1, 'stock', -1),
        await reader!.getHot(1),
        await writer!.delete(1),
        await reader!.get(1),
      ],
      [3, { stock: 3 }, true, null],
    );
    await writer!.set(2, { title: 'old', text: 'long', stock: 5 }).then(() => reader!.get(2));
    await Promise.all([writer!.update(2, { title: 'last' }), writer!.close()]);
    await until('the last title has come', async () => (await reader!.get(2))!.title === 'last');
  });
});
