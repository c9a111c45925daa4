import assert from 'node:assert/strict';
import { withSharding } from '../../src';
import { fillHash, split } from '../support/data';
import { withProxy } from '../support/keyshard-proxy';
import { NODE_REDIS, nodeRedisFor } from '../support/node-redis';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const KEYS = ['--keys', 'k:*'];
const INVALIDATION = '>2\r\n$10\r\ninvalidate\r\n*1\r\n$3\r\nk:h\r\n';

suite('client-side caching', (test) => {
  test.standalone(
    'a cache behind the proxy follows a key through a split and a merge',
    async (deployment) => {
      const { redis } = deployment;
      const writer = withSharding(deployment.connect(), { keys: ['k:*'] });
      await withProxy(deployment.url, KEYS, async ({ port }) => {
        for (const trackingMode of [undefined, 'optin', 'optout']) {
          const clientSideCache = { trackingMode, cacheable: () => true };
          const site = { kind: 'standalone' as const, ports: [port] };
          const reader = await deployment.open(
            nodeRedisFor(site, NODE_REDIS.newest, { RESP: 3, clientSideCache }),
          );
          const read = async () => [await reader.hGet('k:h', 'f1'), await reader.hLen('k:h')];
          await fillHash(redis, 'k:h', 20);
          await read();
          await read();
          if (!trackingMode)
            assert.equal(reader.clientSideCache.stats().hitCount, 2, 'a plain key is cached');

          for (const shards of [4, 8, 1]) {
            await split(redis, 'k:h', shards);
            for (const value of [`${shards} a`, `${shards} b`]) {
              await writer.hset('k:h', 'f1', value);
              await until(`it reads ${value}`, async () => (await read())[0] === value, 5000);
            }
          }
          reader.destroy();
        }
      });
    },
  );

  test.standalone(
    'the proxy invalidates a sharded key behind each reply that read it',
    async (deployment) => {
      await fillHash(deployment.redis, 'k:h', 20);
      await split(deployment.redis, 'k:h', 4);
      await withProxy(deployment.url, KEYS, async (proxy) => {
        const client = proxy.bare();
        const [, refusal] = await client.ask('HELLO 3', 'CLIENT TRACKING ON REDIRECT 1');
        assert.match(refusal!, /^-ERR keyshard proxy does not offer CLIENT TRACKING with REDIRECT/);
        client.write('HLEN k:h', 'CLIENT TRACKING ON', 'HLEN k:h', 'MULTI', 'HLEN k:h', 'EXEC');
        client.write('CLIENT TRACKING OFF', 'HLEN k:h', 'PING');
        const [length, ok] = [':20\r\n', '+OK\r\n'];
        assert.deepEqual(await client.read(11), [
          ...[length, ok, length, INVALIDATION],
          ...[ok, '+QUEUED\r\n', `*1\r\n${length}`, INVALIDATION],
          ...[ok, length, '+PONG\r\n'],
        ]);
      });
    },
  );

  test.standalone(
    "Redis's own invalidation of a plain key is repeated if it has overtaken the reply",
    async (deployment) => {
      await deployment.redis.set('k:h', '111');
      await withProxy(deployment.url, KEYS, async (proxy) => {
        const client = proxy.bare();
        await client.ask('HELLO 3', 'CLIENT TRACKING ON');
        client.write('GET k:h', 'INCR k:h', 'PING');
        const frames: string[] = [];
        while (frames.at(-1) !== '+PONG\r\n') frames.push(...(await client.read()));
        assert.ok(frames.lastIndexOf(INVALIDATION) > frames.indexOf('$3\r\n111\r\n'), String(frames));
      });
    },
  );

  test.standalone('withSharding refuses to turn tracking on', async (deployment) => {
    const options = { keys: ['k:*'] };
    const client = withSharding(deployment.connect(), options);
    const other = await deployment.open(
      withSharding(nodeRedisFor(deployment.site, NODE_REDIS.newest), options),
    );
    const refusal = /CLIENT TRACKING cannot be turned on through withSharding/;
    await assert.rejects(client.client('TRACKING', 'ON'), refusal);
    await assert.rejects(other.sendCommand(['CLIENT', 'TRACKING', 'on']), refusal);
    assert.match(String((await client.pipeline().client('TRACKING', 'ON').exec())![0]![0]), refusal);
    await assert.rejects(client.multi().incr('count').client('TRACKING', 'ON').exec(), /EXECABORT/);
    assert.equal(await client.exists('count'), 0);
    assert.match(String(await client.client('TRACKINGINFO')), /off/);
    assert.equal(await client.client('TRACKING', 'OFF'), 'OK');
  });
});
