import assert from 'node:assert/strict';
import { once } from 'node:events';
import { HotCache, ShardedCounter } from '../../src';
import { fanOut } from '../../src/redis/fan-out';
import { slotOf } from '../../src/redis/slots';
import { rejects } from '../support/data';
import { type Deployment, startCluster, startStandalone } from '../support/deployment';
import { beginSlotMigration } from '../support/slots';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const IDS = Array.from({ length: 30 }, (_, id) => id);

async function holderOf(deployment: Deployment, pattern: string) {
  const found = await Promise.all(deployment.servers.map(({ admin }) => admin.keys(pattern)));
  return deployment.servers[found.findIndex((keys) => keys.length > 0)]!;
}

suite('HotCache and counters under strain', (test) => {
  test.extended.standalone('a burst of reads is no outage', async (deployment) => {
    const filler = new HotCache(deployment.redis, 'c', { load: () => 'stored', localTtlMs: 0 });
    await fanOut(30_000, (id) => filler.set(id, 'stored'), 200);
    const cache = new HotCache(deployment.connect(), 'c', { load: () => 'loaded', timeoutMs: 600 });
    const values = await Promise.all(Array.from({ length: 30_000 }, (_, id) => cache.get(id)));
    assert.deepEqual([new Set(values), cache.stats().redisErrors], [new Set(['stored']), 0]);
    await Promise.all([filler.close(), cache.close()]);
  });

  test.standalone("two processes' getMany of the same ids do not wait for each other", async (deployment) => {
    const ids = Array.from({ length: 10_000 }, (_, id) => String(id));
    const loadMany = (wanted: string[]) => new Map(wanted.map((id) => [id, id]));
    const read = async (order: string[]) => {
      const cache = new HotCache(deployment.connect(), 'c', { loadMany, timeoutMs: 8000 });
      assert.deepEqual(await cache.getMany(order).finally(() => cache.close()), order);
    };
    await Promise.all([ids, ids.toReversed()].map(read));
  });

  test.standalone('writes to an id keep their order', async ({ redis }) => {
    const cache = new HotCache(redis, 'c', { load: () => 'loaded', timeoutMs: 8000 });
    await Promise.all([
      cache.set('a', 'old'),
      cache.invalidate('a'),
      cache.set('b', 'old'),
      cache.set('b', null),
    ]);
    assert.deepEqual(await cache.getMany(['a', 'b'], { fresh: true }), ['loaded', null]);
    await cache.close();
  });

  test.standalone('an error that will not pass is reported, once', async (deployment) => {
    const cache = new HotCache(await deployment.connectAs('~* &* +@all -@scripting'), 'c', { load: () => 1 });
    const warnings: string[] = [];
    const listener = ({ message }: Error) => warnings.push(message);
    process.on('warning', listener);
    assert.deepEqual(
      (await Promise.all([cache.getMany(IDS), once(process, 'warning')]))[0],
      IDS.map(() => 1),
    );
    await cache.get('later').finally(() => process.off('warning', listener));
    assert.equal(warnings.length, 1);
    assert.match(warnings[0]!, /HotCache c cannot use Redis.*NOPERM/);
    await cache.close();
  });

  test.standalone('a subscription or a write that is refused is reported', async (deployment) => {
    const [unheard, problems] = [await deployment.connectAs('~* &* +@all -subscribe'), [] as any[]];
    const cache = new HotCache(unheard, 'c', { load: () => 1 });
    const [[warning]] = await Promise.all([once(process, 'warning'), cache.get(1)]);
    assert.match(warning.message, /keeps no local copies.*NOPERM/);
    const writer = new HotCache(await deployment.connectAs('~* +@all'), 'c', {
      load: () => 1,
      onProblem: (problem) => problems.push(problem),
    });
    await rejects(writer.invalidate(1), 'REDIS_ERROR', /NOPERM/);
    assert.deepEqual(
      [problems.map(({ isPermanent }) => isPermanent), writer.stats().redisErrors],
      [[true], 1],
    );
    await Promise.all([cache.close(), writer.close()]);
  });

  test.on(
    startStandalone,
    'the first burst after an outage is served',
    async ({ redis, servers: [server] }) => {
      const states: string[][] = [[], []];
      const [cache, other] = states.map(
        (seen) =>
          new HotCache(redis, 'c', {
            load: () => 'loaded',
            localTtlMs: 0,
            timeoutMs: 3000,
            onProblem: (problem: any) => problem.state && seen.push(problem.state),
          }),
      );
      await Promise.all(IDS.map((id) => cache!.set(id, 'stored')));
      server!.process.kill('SIGSTOP');
      await cache!
        .getMany(IDS)
        .then(() => other!.get(0))
        .finally(() => server!.process.kill('SIGCONT'));
      // The breaker lets a call through by the clock, so perhaps in mid-burst. No read after that one may be loaded.
      const served = await until('a read is served', async () => {
        const values = await cache!.getMany(IDS);
        return values.includes('stored') && values.slice(values.indexOf('stored'));
      });
      assert.deepEqual(new Set(served || []), new Set(['stored']));
      await other!.get(0);
      assert.deepEqual(states, [
        ['open', 'closed'],
        ['open', 'closed'],
      ]);
      await Promise.all([cache!.close(), other!.close()]);
    },
  );

  test.cluster(
    "a write goes through while its entry's or its replica's slot migrates",
    async (deployment) => {
      const cache = new HotCache(deployment.redis, 'c', { load: () => 'old', localTtlMs: 0 });
      await cache.pin('hot');
      const copies = () => deployment.keys('c:hot*');
      await until(
        'it has its replicas',
        async () => (await cache.get('hot')) && (await copies()).length === 3,
      );
      await cache.get('cold');
      for (const key of [...(await copies()), ...(await deployment.keys('c:cold*'))]) {
        const finish = await beginSlotMigration(deployment, slotOf(key as any), 0);
        await Promise.all(['hot', 'cold'].map((id) => cache.set(id, key))).finally(finish);
        assert.deepEqual(await cache.getMany(['hot', 'cold']), [key, key]);
      }
      await cache.close();
    },
  );

  test.on(startCluster, 'takes go round a node that is silent', async (deployment) => {
    const counter = new ShardedCounter(deployment.redis, 'stock');
    await counter.add(3000);
    for (const { process: node } of deployment.servers) {
      node.kill('SIGSTOP');
      const takes: Promise<boolean>[] = [];
      let [taken, stuck, takenInARow] = [0, 0, 0];
      await until('40 takes in a row have their answer', () => {
        takenInARow = takes.length - taken > stuck ? 0 : takenInARow + 1;
        stuck = takes.length - taken;
        takes.push(counter.take().finally(() => taken++));
        return takenInARow === 40;
      }).finally(() => node.kill('SIGCONT'));
      assert.deepEqual(new Set(await Promise.all(takes)), new Set([true]));
    }
  });

  test.on(startStandalone, 'errors and breaker changes are events', async ({ redis, servers: [server] }) => {
    const seen = new Set<string>();
    const onProblem = (problem: any) => seen.add(problem.state ?? `permanent: ${problem.isPermanent}`);
    const cache = new HotCache(redis, 'c', { load: () => 1, timeoutMs: 100, localTtlMs: 0, onProblem });
    await cache.get(0);
    await server!.crash();
    await until('the breaker opens', async () => (await cache.get(0)) && seen.has('open'));
    await server!.launch();
    await until('the breaker closes', async () => (await cache.get(0)) && seen.has('closed'));
    assert.deepEqual([...seen].sort(), ['closed', 'open', 'permanent: false']);
    await cache.close();
  });

  test.cluster("writes go on while the route table's slot migrates", async (deployment) => {
    const cache = new HotCache(deployment.redis, 'c', { load: () => 1 });
    await cache.pin('hot');
    const finish = await beginSlotMigration(
      deployment,
      slotOf((await deployment.keys('*routes'))[0] as any),
      0,
    );
    await Promise.all(IDS.map((id) => cache.invalidate(id))).finally(finish);
    await cache.close();
  });

  test.on(
    () => startCluster({ config: ['cluster-require-full-coverage no'] }),
    'a dead node costs only what it holds',
    async (deployment) => {
      const { redis } = deployment;
      const cache = new HotCache(redis, 'c', { load: () => 1 });
      await cache.pin('hot');
      await Promise.all(IDS.map((id) => cache.set(id, 1)));
      const dead = await holderOf(deployment, '*routes');
      const lost = (await dead.admin.keys('c:*cache.1')).length;
      await deployment.onPrimaries(async (admin) =>
        (await admin.keys('c:*cache.1')).map((key) => admin.del(key)),
      );
      // "a", "b" and "c" are on different nodes, so one counter's first bucket is on the dead one.
      const counters = ['a', 'b', 'c'].map((key) => new ShardedCounter(redis, key));
      await Promise.all(counters.map((counter) => counter.add(30)));
      await dead.crash();
      await until('the client has lost the node', () =>
        (redis as any)
          .nodes()
          .every((node: any) => node.options.port !== dead.port || node.status !== 'ready'),
      );

      const outcomes = await Promise.allSettled(IDS.map((id) => cache.set(id, 2)));
      assert.equal(outcomes.filter(({ status }) => status === 'rejected').length, lost);
      const newcomer = deployment.connect();
      for (const taken of await Promise.all(
        ['a', 'b', 'c'].map((key) => new ShardedCounter(newcomer, key).take()),
      ))
        assert.equal(taken, true);
      const sellOut = async (counter: ShardedCounter) => {
        for (let taken = 0; taken < 19; taken++) assert.equal(await counter.take(), true);
        await assert.rejects(counter.take(), { code: 'UNAVAILABLE' });
      };
      await Promise.all(counters.map(sellOut));
      await cache.close();
    },
  );

  test.standalone('a Date stays a Date, and text that looks like one stays text', async (deployment) => {
    const row = {
      at: new Date(1e12),
      list: [new Date(-1e15)],
      text: new Date(1e12).toISOString(),
      tricky: '"\\u0032',
      control: '\u0001',
    };
    const [first, second] = [0, 1].map(
      () => new HotCache(deployment.connect(), 'c', { load: (id) => (id === 'row' ? row : new Date(NaN)) }),
    );
    assert.deepEqual(
      [await first!.get('row'), await first!.get('row'), await second!.get('row')],
      [row, row, row],
    );
    const stored = await deployment.redis.hget((await deployment.keys('c:row*'))[0]!, 'value');
    assert.deepEqual(JSON.parse(stored!.slice(1)), JSON.parse(JSON.stringify(row)));
    await rejects(first!.get('invalid'), 'LOAD_FAILED');
    await Promise.all([first!.close(), second!.close()]);
  });

  test.both('getMany loads what is missing in one call, and rivals load each id once', async (deployment) => {
    const queries: string[][] = [];
    const loadMany = (ids: string[]) => (
      queries.push(ids),
      new Map(ids.filter((id) => id !== '7').map((id) => [Number(id), `row ${id}`]))
    );
    const [cache, rival] = [0, 1].map(
      () => new HotCache(deployment.connect(), 'c', { loadMany, timeoutMs: 8000 }),
    );
    const page = (first: number) => Array.from({ length: 100 }, (_, at) => first + at);
    const rows = (ids: number[]) => ids.map((id) => (id === 7 ? null : `row ${id}`));
    assert.equal(await rival!.get(3), 'row 3');
    assert.deepEqual(await cache!.getMany([5, ...page(0)]), rows([5, ...page(0)]));
    assert.deepEqual([queries.splice(0).map((ids) => ids.length), await cache!.getMany([])], [[1, 99], []]);

    assert.deepEqual(await Promise.all([cache!.getMany(page(100)), rival!.getMany(page(100).reverse())]), [
      rows(page(100)),
      rows(page(100).reverse()),
    ]);
    assert.deepEqual(queries.flat().map(Number).sort(), page(100));
    await rejects(
      new HotCache(deployment.redis, 'd', { loadMany: () => [] as any }).getMany([1]),
      'LOAD_FAILED',
      /must give a Map/,
    );
    const mixed = new HotCache(deployment.redis, 'e', {
      loadMany: () =>
        new Map([
          [1, 1],
          [2, NaN],
        ]),
    });
    await rejects(mixed.getMany([1, 2]), 'LOAD_FAILED', /for "e:2"/);
    assert.deepEqual([await mixed.get(1), mixed.stats().loads], [1, 1]);
    await Promise.all([cache!.close(), rival!.close(), mixed.close()]);
  });
});
