import assert from 'node:assert/strict';
import { ROUND_MS } from '../../src/protocol/collector/collector';
import { fillHash, split, SPREAD } from '../support/data';
import { startCluster, startStandalone } from '../support/deployment';
import { withProxy } from '../support/keyshard-proxy';
import { suite } from '../support/suite';
import { timePasses, until } from '../support/wait';

const FLAGS = ['--keys', 'big', '--metrics-port', 0];
const TIME = String.raw`\d{4}-\d\d-\d\dT[\d:.]+Z`;

suite("the proxy's log, health and metrics", (test) => {
  for (const [kind, start] of [
    ['one server', () => startStandalone()],
    ['a cluster', () => startCluster()],
  ] as const) {
    test.on(start, `they show when Redis goes and comes back (${kind})`, ({ url, servers }) =>
      withProxy(url, FLAGS, async (proxy) => {
        const server = servers.at(-1)!;
        const address = `127.0.0.1:${server.port}`;
        const isUp = () => proxy.metric(`redis_up{node="${address}"}`);
        const status = async () => (await proxy.get('/healthz')).status;
        assert.deepEqual([await status(), await isUp()], [200, 1]);
        await server.crash();
        await until('it is unwell', async () => (await status()) === 503);
        assert.equal(await (await proxy.get('/healthz')).text(), `Redis at ${address} cannot be reached.\n`);
        assert.equal(await isUp(), 0);
        await server.launch();
        await until(
          'it is well',
          async () => (await status()) === 200 && proxy.output.stderr.includes('back'),
        );
        const lines = proxy.output.stderr.split('\n').filter((line) => line.includes('Redis at'));
        assert.equal(lines.length, 2);
        assert.match(lines[0]!, new RegExp(`^${TIME} Redis at ${address} cannot be reached: .*ECONNREFUSED`));
        assert.match(lines[1]!, new RegExp(`^${TIME} Redis at ${address} is back after [\\d.]+ m?s\\.$`));
      }),
    );
  }

  test.on(
    () => startCluster({ replicas: true }),
    'they follow a failover',
    ({ url, servers }) =>
      withProxy(url, FLAGS, async (proxy) => {
        const listener = proxy.bare();
        await listener.ask('SUBSCRIBE __keyevent@0__:expired');
        await servers[3]!.admin.call('CLUSTER', 'FAILOVER', 'TAKEOVER');
        const primaries = [3, 1, 2].map((at) => `127.0.0.1:${servers[at]!.port}`);
        const line = `The primaries are now ${primaries.join(', ')}.`;
        await until('it is logged', () => proxy.output.stderr.includes(line));
        assert.equal(await proxy.metric(`redis_up{node="${primaries[0]}"}`), 1);
        assert.equal(await proxy.metric(`redis_up{node="127.0.0.1:${servers[0]!.port}"}`), NaN);
        // It would have missed the new primary's events.
        await listener.closed;
      }),
  );

  test.on(
    startStandalone,
    'the time that a frozen Redis was away counts from its last answer',
    ({ url, servers }) =>
      withProxy(url, FLAGS, async ({ output }) => {
        const server = servers[0]!.process;
        server.kill('SIGSTOP');
        const frozenAt = performance.now();
        await until('it is missed', () => output.stderr.includes('no answer')).finally(() =>
          server.kill('SIGCONT'),
        );
        const frozenSeconds = (performance.now() - frozenAt) / 1000;
        const [, amount, unit] = (await until('it is back', () =>
          /back after (\S+) (\w+)/.exec(output.stderr),
        )) as string[];
        assert.equal(unit, 's');
        assert.ok(Number(amount) > frozenSeconds - 0.5, output.stderr);
      }),
  );

  test.standalone('a warning is a line of the log, with its time', (deployment) =>
    withProxy(deployment.url, [...FLAGS, '--shards', 2], async (proxy) => {
      // This user may make the key, but not list it for the collector.
      const user = await deployment.addUser('~big* +@all -zadd');
      await proxy.bare().ask(`AUTH ${user} secret`, 'HSET big a 1');
      await until('it warns', () => proxy.output.stderr.endsWith('\n'));
      assert.match(
        proxy.output.stderr,
        new RegExp(`^${TIME} KEYSHARD_NOT_COLLECTED: keyshard cannot free .*\n$`),
      );
    }),
  );

  test.on(startCluster, 'an outage is not logged as a failure to collect', ({ url, servers }) =>
    withProxy(url, FLAGS, async (proxy) => {
      // A client's command gives it a collector, which then has its rounds.
      await proxy.bare().ask('HGET big a');
      await Promise.all(servers.map((server) => server.crash()));
      await timePasses(2.5 * ROUND_MS);
      assert.doesNotMatch(proxy.output.stderr, /NOT_COLLECTED/);
    }),
  );

  test.standalone('refused calls are counted by command', ({ url, redis }) =>
    withProxy(url, FLAGS, async (proxy) => {
      await fillHash(redis, 'big', 50);
      await split(redis, 'big', 3, SPREAD);
      const lines = ['DUMP big', 'dump big', 'GET big', 'DUMP other', 'MULTI', 'MOVE big 1', 'EXEC'];
      await proxy.bare().ask(...lines);
      const text = await (await proxy.get('/metrics')).text();
      assert.deepEqual(text.match(/^keyshard_proxy_unsupported_total.*/gm), [
        'keyshard_proxy_unsupported_total{command="DUMP"} 2',
        'keyshard_proxy_unsupported_total{command="MOVE"} 1',
      ]);
      assert.deepEqual(
        [await proxy.metric('commands_total'), await proxy.metric('clients')],
        [lines.length, 1],
      );
      assert.equal((await proxy.get('/other')).status, 404);
      proxy.child.kill('SIGTERM');
      assert.equal((await proxy.result).code, 0);
    }),
  );
});
