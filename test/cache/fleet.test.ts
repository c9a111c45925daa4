import assert from 'node:assert/strict';
import { sum } from '../../src/quantities';
import { kill } from '../support/children';
import type { Deployment } from '../support/deployment';
import { beginSlotMigration } from '../support/slots';
import { suite } from '../support/suite';
import { until } from '../support/wait';
import { type App, withFleet } from './fleet';

const onAll = (apps: App[], method: string, ...args: unknown[]) =>
  Promise.all(apps.map((app) => app.call(method, ...args)));

async function scriptCalls(deployment: Deployment) {
  return Promise.all(
    deployment.servers.map(async (server) =>
      Number(/calls=(\d+)/.exec((await server.info('cmdstat_eval')) ?? 'calls=0')![1]),
    ),
  );
}

/** The busiest node's share of the next 1,500 script calls. */
async function busiestShare(deployment: Deployment) {
  await deployment.onPrimaries((admin) => admin.config('RESETSTAT'));
  const calls = await until('there is enough traffic', async () => {
    const counts = await scriptCalls(deployment);
    return sum(counts) > 1500 && counts;
  });
  return Math.max(...(calls as number[])) / sum(calls as number[]);
}

suite('HotCache in several processes', (test) => {
  test.cluster('one load serves all, though the loader outlasts the lease or its holder dies', (deployment) =>
    withFleet(deployment, 4, {}, async (apps, rows) => {
      await rows.mset('row:slow', 1, 'slow:slow', 1, 'row:orphan', 2, 'slow:orphan', 1);
      void apps[0]!.call('get', 'orphan');
      await until('it is loading', () => rows.get('loads:orphan'));
      await kill(apps[0]!.child);
      const survivors = apps.slice(1);
      const reads = Promise.all([onAll(survivors, 'get', 'slow'), onAll(survivors, 'get', 'orphan')]);
      const leaseOutlastedAt = performance.now() + 3600;
      await until(
        'a lease has run out',
        async () => (await rows.get('loads:orphan')) === '2' && performance.now() > leaseOutlastedAt,
      );
      await rows.del('slow:slow', 'slow:orphan');
      assert.deepEqual(await reads, [
        [1, 1, 1],
        [2, 2, 2],
      ]);
      assert.deepEqual(await rows.mget('loads:slow', 'loads:orphan'), ['1', '2']);
    }),
  );

  test.cluster('writes reach every local tier, and an overtaken load is never stored', (deployment) =>
    withFleet(deployment, 3, { localTtlMs: 600_000 }, async (apps, rows) => {
      const [loader, writer] = apps as [App, App];
      const allSee = (id: string, due: unknown) =>
        until(`all see ${String(due)}`, async () =>
          (await onAll(apps, 'getAnswer', id)).every(({ value, tier }) => value === due && tier === 'local'),
        );
      await rows.set('row:1', 1);
      await allSee('1', 1);
      await writer.call('set', '1', 2);
      await allSee('1', 2);
      await rows.set('row:1', 3);
      await writer.call('invalidate', '1');
      await allSee('1', 3);

      await rows.mset('row:2', '"old"', 'slow:2', 1);
      const overtaken = loader.call('get', '2');
      await until('it is loading', () => rows.get('loads:2'));
      await rows.set('row:2', '"new"');
      await writer.call('invalidate', '2');
      await rows.del('slow:2');
      assert.equal(await overtaken, 'old');
      assert.deepEqual(await onAll(apps, 'get', '2'), ['new', 'new', 'new']);

      // A change that nobody announces shows which copies are dropped with a subscription.
      await deployment.redis.del((await deployment.keys('product:1{*'))[0]!);
      await rows.set('row:1', 4);
      assert.deepEqual(
        [await loader.call('get', '1'), await loader.call('get', '1', { fresh: true })],
        [3, 4],
      );
      await deployment.onPrimaries((admin) => admin.call('CLIENT', 'KILL', 'TYPE', 'pubsub'));
      await allSee('1', 4);
    }),
  );

  test.extended.cluster(
    'a key that is hot only across the fleet spreads over the nodes, never goes back in time, and cools step by step',
    (deployment) =>
      withFleet(
        deployment,
        4,
        { localTtlMs: 0, coolStepMs: 1500, hotThreshold: 500 },
        async ([writer, ...readers], rows) => {
          await rows.set('row:sale', 0);
          const reading = onAll(readers, 'readSteadily', 'sale', 400);
          await until('the replicas are in use', async () =>
            (await onAll(readers, 'stats')).every((stats) => stats.hits.replica > 0),
          );
          assert.ok((await busiestShare(deployment)) <= 0.4);

          // The writer has not read since before the key was hot, so its route table is empty.
          for (let version = 1; version <= 20; version++) {
            await writer!.call('set', 'sale', version);
            for (let copy = 0; copy < 3; copy++)
              assert.deepEqual(await onAll(readers, 'get', 'sale'), [version, version, version]);
          }
          const { replicas, faulty } = await writer!.call('audit');
          assert.deepEqual([new Set(replicas.map(({ node }: any) => node)).size, faulty], [2, []]);
          assert.ok(
            replicas.every(
              ({ hitRate, bytes, ttlMs }: any) =>
                hitRate > 0.5 && bytes > 0 && ttlMs > 60_000 && ttlMs <= 120_000,
            ),
          );

          const replicaSlot = await deployment.redis.cluster(
            'KEYSLOT',
            (await deployment.keys('*.replica'))[0]!,
          );
          const finish = await beginSlotMigration(deployment, replicaSlot);
          await finish();
          await until(
            'the replicas have followed the slot',
            async () => (await busiestShare(deployment)) <= 0.4,
          );

          await onAll(readers, 'stopReading');
          for (const seen of await reading)
            assert.deepEqual(
              seen,
              seen.toSorted((a: number, b: number) => a - b),
            );
          const [table] = await deployment.keys('*cache.routes');
          const counts = new Set<number>();
          await until('the route is withdrawn', async () => {
            await writer!.call('audit');
            return counts
              .add(JSON.parse((await deployment.redis.hget(table!, '=sale')) ?? '{"replicas":0}').replicas)
              .has(0);
          });
          assert.deepEqual([...counts], [2, 1, 0]);
        },
      ),
  );

  test.cluster('a limit per node holds across processes, without a round trip per read', (deployment) =>
    withFleet(deployment, 3, { localTtlMs: 0, nodeLimit: 200, maxReplicas: 0 }, async (apps) => {
      await apps[0]!.call('set', '1', 1);
      await deployment.onPrimaries((admin) => admin.config('RESETSTAT'));
      const startedAt = Date.now();
      const outcomes = await Promise.allSettled(
        apps.flatMap((app) => Array.from({ length: 500 }, () => app.call('get', '1'))),
      );
      const seconds = Math.floor(Date.now() / 1000) - Math.floor(startedAt / 1000) + 1;
      const served = outcomes.filter(({ status }) => status === 'fulfilled').length;
      assert.ok(served >= 150 && served <= 200 * seconds, `${served} in ${seconds} s`);
      for (const outcome of outcomes)
        if (outcome.status === 'rejected') assert.match(outcome.reason.message, /^RATE_LIMITED/);
      assert.ok(sum(await scriptCalls(deployment)) < served + 60 * seconds);
    }),
  );
});
