import assert from 'node:assert/strict';
import type { Redis } from 'ioredis';
import { withSharding } from '../../src';
import { fillHash, split } from '../support/data';
import { type Deployment, startStandalone } from '../support/deployment';
import { type CloudEndpoint, imitateCloudEndpoint } from '../support/imitation';
import { withProxy } from '../support/keyshard-proxy';
import { HOST } from '../support/server';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const KEYS = { keys: ['big', 'plain'] };

/** Two imitated endpoints of one server, on which "big" is sharded. */
async function withEndpoints(
  deployment: Deployment,
  work: (old: CloudEndpoint, next: CloudEndpoint) => Promise<void>,
) {
  const port = deployment.site.ports[0]!;
  await deployment.redis.flushall();
  await fillHash(deployment.redis, 'big', 10);
  await split(deployment.redis, 'big', 4);
  await imitateCloudEndpoint(port, (old) => imitateCloudEndpoint(port, (next) => work(old, next)));
}

/** Leaves the client in the middle of a handoff, with its commands held back, until the returned function is called. */
async function beginHandoff(client: Redis, old: CloudEndpoint, next: CloudEndpoint) {
  const resume = next.stall();
  old.announce('MOVING', 15, `${HOST}:${next.port}`);
  await until('the handoff begins', () => (client as any).maintenanceManager.isWritePaused());
  return async () => {
    resume();
    await until('the handoff ends', () => client.stream.remotePort === next.port);
  };
}

suite('a handoff, as imitated', (test) => {
  test.standalone(
    'a transaction whose WATCH it cost is rejected whole, and may be repeated',
    async (deployment) => {
      for (const key of ['outside', 'plain', 'big']) {
        for (const when of ['during', 'after']) {
          await withEndpoints(deployment, async (old, next) => {
            const client = deployment.connect({ port: old.port });
            const redis = withSharding(client, KEYS);
            const transact = () => redis.multi().hincrby(key, 'n', 1).hincrby(key, 'n', 1).exec();
            await redis.hget(key, 'n');
            await redis.watch('watched');
            const endHandoff = await beginHandoff(client, old, next);
            if (when === 'after') await endHandoff();
            await Promise.all([assert.rejects(transact(), { name: 'WatchError' }), endHandoff()]);
            assert.equal(await redis.hget(key, 'n'), null, `${key}, ${when}`);
            await redis.watch('watched');
            assert.deepEqual(await transact(), [
              [null, 1],
              [null, 2],
            ]);
          });
        }
      }
    },
  );

  test.standalone("keyshard's own guard aborts nothing, and still guards", async (deployment) => {
    await withEndpoints(deployment, async (old, next) => {
      const client = deployment.connect({ port: old.port });
      const redis = withSharding(client, KEYS);
      const count = () =>
        Promise.all([
          redis.eval("return redis.call('INCR', KEYS[1])", 1, 'plain'),
          redis.multi().hincrby('big', 'n', 1).exec(),
          assert.rejects(redis.eval("return redis.call('GET', KEYS[1])", 1, 'big'), /WRONGTYPE/),
        ]);
      await count();
      const endHandoff = await beginHandoff(client, old, next);
      await Promise.all([count(), endHandoff()]);
      assert.deepEqual(await count(), [3, [[null, 3]], undefined]);
    });
  });

  test.standalone('a call on a sharded key gets the longer timeout of a maintenance', async (deployment) => {
    await withEndpoints(deployment, async (old) => {
      const client = deployment.connect({
        port: old.port,
        commandTimeout: 500,
        maintRelaxedCommandTimeout: 700,
      });
      const redis = withSharding(client, KEYS);
      await redis.hget('big', 'f1');
      old.stall();
      const timesOut = () =>
        assert.rejects(redis.hget('big', 'f1'), { name: 'CommandTimeoutDuringMaintenanceError' });
      const underWay = timesOut();
      old.announce('MIGRATING', 15);
      await until('the notice arrives', () => (client as any).maintenanceManager.isMaintenanceActive());
      await Promise.all([underWay, timesOut()]);
    });
  });

  test.standalone(
    'the proxy passes on notices of maintenance, but none with an address',
    async (deployment) => {
      await withEndpoints(deployment, (old, next) =>
        withProxy(`redis://${HOST}:${old.port}`, ['--keys', 'big'], async (proxy) => {
          const client = proxy.bare();
          await client.ask('HELLO 3', 'CLIENT MAINT_NOTIFICATIONS ON');
          old.announce('MOVING', 15, `${HOST}:${next.port}`);
          old.announce('SMIGRATED', `${HOST}:${next.port}`, '0-100');
          old.announce('MIGRATING', 15);
          assert.match((await client.read())[0]!, /^>3\r\n\+MIGRATING/);
          assert.deepEqual(await client.ask('HGET big f1'), ['$2\r\nv1\r\n']);
          client.socket.destroy();
        }),
      );
    },
  );

  test.newer(
    'Valkey 9',
    "a replica behind the proxy does not redirect the proxy's client",
    async (deployment) => {
      const primary = await startStandalone();
      try {
        await withProxy(deployment.url, ['--keys', 'big'], async (proxy) => {
          const redis = proxy.connect();
          assert.equal(await redis.call('CLIENT', 'CAPA', 'redirect'), 'OK');
          await deployment.redis.replicaof(HOST, primary.site.ports[0]!);
          await assert.rejects(redis.set('outside', 1), /READONLY/);
        });
      } finally {
        await primary.stop();
      }
    },
  );
});
