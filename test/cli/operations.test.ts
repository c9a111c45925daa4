import assert from 'node:assert/strict';
import { copyFileSync, existsSync, mkdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { metrics } from '@opentelemetry/api';
import { MeterProvider, MetricReader } from '@opentelemetry/sdk-metrics';
import { keyStatus, purgeLeftovers, ShardedHash, withSharding } from '../../src';
import { scratchFolder } from '../support/children';
import { cli, startCli, startProcess } from '../support/cli';
import { fields, fillHash, halfSplit, rejects, split, SPREAD } from '../support/data';
import { type Deployment, startStandalone } from '../support/deployment';
import { migrationFolder, migrator } from '../support/migrations';
import { compiled, ROOT } from '../support/paths';
import { redisBinary } from '../support/redis-binary';
import { HOST } from '../support/server';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const PAGE = readFileSync(join(ROOT, 'docs/operations.md'), 'utf8');
const TIME = /^\d{4}-\d\d-\d\dT[\d:.]+Z /;

function blocksUnder(heading: string, language: string) {
  const section = PAGE.split(/^## /m).find((text) => text.startsWith(heading))!;
  const blocks = section.matchAll(new RegExp(`\`\`\`${language}\\n([^]*?) *\`\`\``, 'g'));
  return Array.from(blocks, ([, code]) => code!);
}

/** A folder with these migrations, in which a shell finds the command `keyshard`. */
function project({ url }: Deployment, ...migrations: string[]) {
  const cwd = scratchFolder();
  symlinkSync(migrationFolder(...migrations), join(cwd, 'migrations'));
  const program = `#!/bin/sh\nexec "${process.execPath}" "${compiled('src/cli/main')}" "$@"\n`;
  writeFileSync(join(cwd, 'keyshard'), program, { mode: 0o755 });
  const server = redisBinary();
  const env = {
    ...server.env,
    REDIS_URL: url,
    PATH: `${cwd}:${process.env.PATH}`,
    KEYSHARD_REDIS_SERVER: server.command,
  };
  return {
    cwd,
    start: (script: string) => startProcess('/bin/sh', ['-c', script], { cwd, env }),
    read: (file: string) => (existsSync(join(cwd, file)) ? readFileSync(join(cwd, file), 'utf8') : ''),
  };
}

/** The command of a unit file, for a shell that expands nothing. */
function commandOf(unit: string) {
  return `set -f; exec ${/^ExecStart=\S*\/(.*)$/m.exec(unit)![1]}`;
}

async function copyOf(deployment: Deployment, key: string) {
  return withSharding(deployment.connect(), { keys: [key] }).hgetall(key);
}

suite('running it in production', (test) => {
  test.standalone('a project needs no migrations, unless its ledger has some', async (deployment) => {
    const cwd = scratchFolder();
    const codeOf = async (...args: string[]) => (await startCli(deployment.url, args, { cwd }).result).code;
    const codes = [
      await codeOf('maintain'),
      await codeOf('migrate', 'down', '--to', '0', '--yes'),
      await codeOf('migrate', 'up', '--yes'),
    ];
    assert.deepEqual(codes, [0, 0, 2]);
    await migrator(deployment.redis, migrationFolder("shardHash({ key: 'h', shards: 2 })")).up();
    assert.equal(await codeOf('maintain'), 2);
  });

  test.cluster('a split says how to spread shards that are together', async ({ redis, url }) => {
    await fillHash(redis, 'h', 100);
    await split(redis, 'h', 4, { together: true });
    const [asItIs, spreading] = await Promise.all([
      cli(url, 'split', 'h', '--shards', 4),
      cli(url, 'split', 'h', '--shards', 4, '--spread', '--dry-run', '--allow-direct-calls'),
    ]);
    assert.match(asItIs.stdout, /Nothing to do\.\n.*--spread spreads them/);
    assert.match(spreading.stdout, /from 4 shards to 4 shards that are spread/);
  });

  test.standalone("the page's commands give every metric that it names", async (deployment) => {
    const { redis } = deployment;
    const site = project(deployment, `shardHash({ key: 'rests', shards: 4, together: false })`);
    await Promise.all(['rests', 'moves'].map((key) => fillHash(redis, key, 2000)));
    await migrator(redis, join(site.cwd, 'migrations')).up();
    const interruption = new AbortController();
    const onProgress = () => interruption.abort();
    await rejects(
      split(redis, 'moves', 4, { rate: 100, signal: interruption.signal, onProgress }),
      'INTERRUPTED',
    );
    await assert.rejects(withSharding(redis, { keys: ['rests'] }).dump('rests'), { code: 'UNSUPPORTED' });
    await until('the refusal shows', async () => (await keyStatus(redis, 'rests')).refusals);

    await site.start(blocksUnder('What to alert on', 'sh')[0]!).result;
    const text = ['status', 'scan', 'maintain'].map((name) => site.read(`${name}.prom`)).join('');
    const valueOf = (series: string) =>
      Number(
        text
          .split('\n')
          .find((line) => line.startsWith(`keyshard_${series} `))
          ?.split(' ')[1],
      );
    for (const [name] of PAGE.matchAll(/keyshard_(?!proxy)\w+/g))
      assert.match(text, new RegExp(`^${name}[ {]`, 'm'));
    assert.deepEqual(
      [
        'sharded_keys',
        'kept_copies',
        'move_stuck{key="moves"}',
        'move_paused{key="moves"}',
        'maintain_failed',
      ].map(valueOf),
      [2, 1, 1, 0, 1],
    );
    assert.equal(
      valueOf('fullest_shard_elements{key="rests"}'),
      (await keyStatus(redis, 'rests')).size!.fullestShard,
    );
    // A textfile collector refuses a metric that two files have.
    const declared = Array.from(text.matchAll(/^# TYPE (\S+)/gm), ([, name]) => name);
    assert.deepEqual(declared, [...new Set(declared)]);
  });

  test.on(startStandalone, 'maintain logs with times, and its metrics show an outage', async (deployment) => {
    const [server] = deployment.servers;
    const site = project(deployment, `shardHash({ match: 'cart:*', shards: 4 })`);
    await migrator(deployment.redis, join(site.cwd, 'migrations')).up();
    const command = commandOf(blocksUnder('maintain and the proxy', 'ini')[0]!);
    const service = site.start(command.replace('10m', '100ms'));
    const untilFailed = (value: number) =>
      until(`failed is ${value}`, () =>
        site.read('maintain.prom').includes(`\nkeyshard_maintain_failed ${value}\n`),
      );
    await untilFailed(0);
    await server!.crash();
    await untilFailed(1);
    const fromCron = await cli(deployment.url, 'maintain', '--prometheus');
    assert.deepEqual([fromCron.code, fromCron.stdout.includes('\nkeyshard_maintain_failed 1\n')], [2, true]);
    await server!.launch();
    await migrator(deployment.connect(), join(site.cwd, 'migrations')).up();
    await untilFailed(0);

    service.child.kill('SIGTERM');
    const { code, stdout, stderr } = await service.result;
    assert.deepEqual([code, stdout !== '', stderr !== ''], [0, true, true]);
    for (const line of (stdout + stderr).trim().split('\n')) assert.match(line, TIME);
  });

  test.on(
    startStandalone,
    'a backup taken in mid-move is whole, and the move goes on after a restore',
    async (deployment) => {
      const [server] = deployment.servers;
      await fillHash(deployment.redis, 'h', 3000);
      await halfSplit(deployment, 'h', 8);
      await deployment.redis.save();
      const site = project(deployment);
      copyFileSync(join(server!.folder, 'dump.rdb'), join(site.cwd, 'dump.rdb'));
      const check = await site.start(blocksUnder('Backups', 'sh')[0]!).result;
      assert.deepEqual([check.code, /Sharded\n[^]*\n +h +hash +3,000/.test(check.stdout)], [0, true]);

      await deployment.redis.hset('later', 'a', 1);
      await server!.crash();
      await server!.launch();
      const restored = deployment.connect();
      assert.deepEqual(
        [await restored.exists('later'), (await keyStatus(restored, 'h')).phase],
        [0, 'copying'],
      );
      assert.equal(
        (await cli(deployment.url, 'split', 'h', '--shards', 8, '--allow-direct-calls', '--yes')).code,
        0,
      );
      assert.deepEqual(await copyOf(deployment, 'h'), fields(3000));
    },
  );

  test.standalone(
    "the page's proxy serves a sharded key, its health and the metric to alert on",
    async (deployment) => {
      await fillHash(deployment.redis, 'cart:1', 100);
      await split(deployment.redis, 'cart:1', 4);
      const command = commandOf(blocksUnder('maintain and the proxy', 'ini')[1]!);
      const service = project(deployment).start(`${command.replace(/port \d+/g, 'port 0')} --json`);
      await until('it listens', () => service.output.stdout.includes('}'));
      const { port, metricsPort } = JSON.parse(service.output.stdout);
      const get = (path: string) => fetch(`http://${HOST}:${metricsPort}${path}`);
      const client = deployment.connect({ port });
      assert.equal(await client.hlen('cart:1'), 100);
      await until('it is healthy', async () => (await get('/healthz')).ok);
      assert.match(
        await (await get('/metrics')).text(),
        new RegExp(`^${/keyshard_proxy_\w+/.exec(PAGE)![0]}\\{.* 1$`, 'm'),
      );
      client.disconnect();
      service.child.kill('SIGTERM');
      assert.equal((await service.result).code, 0);
    },
  );

  test.standalone("the page's program copies a sharded key to staging", async (deployment) => {
    const { redis, url } = deployment;
    const staging = deployment.connect({ db: 1 });
    await Promise.all([fillHash(redis, 'user:online', 3000), staging.hset('user:online', 'stale', 1)]);
    await redis.expire('user:online', 5000);
    await split(redis, 'user:online', 8);
    const folder = scratchFolder();
    mkdirSync(join(folder, 'node_modules/keyshard'), { recursive: true });
    symlinkSync(join(ROOT, 'node_modules/ioredis'), join(folder, 'node_modules/ioredis'));
    const entry = `exports.withSharding = require(${JSON.stringify(compiled('src/index'))}).withSharding;`;
    writeFileSync(join(folder, 'node_modules/keyshard/index.js'), entry);
    writeFileSync(join(folder, 'copy.mjs'), blocksUnder('Copying a key', 'ts')[0]!);

    const env = { REDIS_URL: url, STAGING_URL: `${url}/1` };
    const { code, stderr } = await startProcess(process.execPath, ['copy.mjs'], { cwd: folder, env }).result;
    assert.deepEqual([code, stderr, await staging.hgetall('user:online')], [0, '', fields(3000)]);
    assert.equal(await staging.pexpiretime('user:online'), await redis.pexpiretime('user:online'));
  });

  test.both(
    "after the page's steps for leaving, only the application's keys are left",
    async (deployment) => {
      const { redis } = deployment;
      const keys = ['cart:1', 'cart:2', 'user:online'];
      const site = project(
        deployment,
        `shardHash({ match: 'cart:*', shards: 4 })`,
        `shardHash({ key: 'cart:2', shards: 8 })`,
        `splitObjects({ prefix: 'product', hot: ['price'] })`,
        `chunkString({ key: 'page' })`,
      );
      await Promise.all([
        redis.set('product:1', '{"price":1,"name":"a"}'),
        redis.set('page', 'x'.repeat(2e6)),
      ]);
      await Promise.all(keys.map((key) => fillHash(redis, key, 200)));
      await migrator(redis, join(site.cwd, 'migrations')).up();
      await split(redis, 'user:online', 4, SPREAD);
      await assert.rejects(withSharding(deployment.connect(), { keys }).dump('user:online'), {
        code: 'UNSUPPORTED',
      });
      await until('the note is there', async () => (await deployment.keys('*:notes')).length);

      const { code, stderr } = await site.start(`set -e\n${blocksUnder('Removing keyshard', 'sh').join('')}`)
        .result;
      assert.equal(code, 0, stderr);
      assert.deepEqual(await deployment.keys(), [...keys, 'page', 'product:1'].sort());
      for (const key of keys) assert.deepEqual(await redis.hgetall(key), fields(200));
    },
  );

  test.both(
    'a purge takes one key, and leaves data, sharded keys and what can be restored',
    async (deployment) => {
      const { redis, url } = deployment;
      const keys = ['cart:{a}', 'cart:{a}2', 'kept', 'deleted'];
      await Promise.all(keys.map((key) => fillHash(redis, key, 200)));
      await Promise.all(keys.map((key) => split(redis, key, 4, SPREAD)));
      await Promise.all([split(redis, keys[0]!, 1), split(redis, keys[1]!, 1), redis.del('deleted')]);
      const keysOf = async (start: string) => (await deployment.keys(`${start}*`)).sort();
      const before = await Promise.all([keysOf('kept'), keysOf('deleted'), keysOf('cart:*{a}2')]);

      await rejects(purgeLeftovers(redis, 'kept'), 'MOVE_REFUSED', /--shards 1/);
      const { stdout } = await cli(url, 'cleanup', keys[0]!, '--purge', '--yes');
      assert.match(stdout, /Freed \d old cop.*, and removed \d+ keys/);
      assert.deepEqual(await keysOf('cart:'), [keys[0], ...before[2]].sort());
      assert.deepEqual((await purgeLeftovers(redis)).left.sort(), ['deleted', 'kept']);
      assert.deepEqual(await Promise.all([keysOf('kept'), keysOf('deleted'), keysOf('cart:')]), [
        before[0],
        before[1],
        keys.slice(0, 2),
      ]);
      assert.equal((await cli(url, 'repair', 'deleted', '--restore', '--yes')).code, 0);
      for (const key of keys) assert.deepEqual(await copyOf(deployment, key), fields(200));
    },
  );

  test.standalone('a key that is split again during its purge keeps its new shards', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 200);
    await split(redis, 'h', 4, SPREAD);
    await split(redis, 'h', 1, SPREAD);
    const purging = startCli(deployment.url, ['cleanup', 'h', '--purge', '--yes']).result;
    await until(
      'the old copies are freed',
      async () => (await keyStatus(redis, 'h')).copiesAwaitingCleanup === 0,
    );
    await split(redis, 'h', 8, SPREAD);
    await purging;
    assert.deepEqual([(await keyStatus(redis, 'h')).shards, await copyOf(deployment, 'h')], [8, fields(200)]);
  });

  test.standalone('a key that has lost its manifest counts as unreadable', async ({ redis, url }) => {
    await fillHash(redis, 'h', 100);
    await split(redis, 'h', 4);
    await redis.del(await redis.keys('h*:manifest'));
    assert.match((await cli(url, 'status', '--prometheus')).stdout, /\nkeyshard_unreadable_keys 1\n/);
  });

  test.standalone('refusals, reloads and retries are OpenTelemetry counters', async (deployment) => {
    const reader = new (class extends MetricReader {
      protected async onForceFlush() {}
      protected async onShutdown() {}
    })();
    const counters = async () => {
      const all = (await reader.collect()).resourceMetrics.scopeMetrics[0]?.metrics ?? [];
      const points = all.flatMap(({ descriptor, dataPoints }) =>
        (dataPoints as any[]).map(({ attributes, value }) => [
          [descriptor.name, ...Object.values(attributes)].join(' '),
          value,
        ]),
      );
      return Object.fromEntries(points);
    };
    const app = withSharding(deployment.connect(), { keys: ['h*'], moveWaitMs: 0 });
    const wrapper = new ShardedHash(deployment.connect(), 'h', { moveWaitMs: 0 });
    await Promise.all([fillHash(app, 'h', 100), fillHash(app, 'h2', 3000), fillHash(app, 'h3', 3)]);
    await split(deployment.redis, 'h', 4);
    await halfSplit(deployment, 'h2', 4, SPREAD);
    metrics.setGlobalMeterProvider(new MeterProvider({ readers: [reader] }));
    try {
      await app.hget('h3', 'f1');
      assert.deepEqual(await counters(), {});
      await Promise.all([app.hget('h', 'f1'), wrapper.hget('f1')]);
      assert.deepEqual(await counters(), { 'keyshard.reloads': 2, 'keyshard.retries layout': 2 });
      await assert.rejects(app.dump('h'), { code: 'UNSUPPORTED' });
      await rejects(
        new ShardedHash(deployment.connect(), 'h2', { moveWaitMs: 0 }).rename('h4'),
        'MOVE_IN_PROGRESS',
      );
      const refusals = Object.entries(await counters()).filter(([name]) =>
        name.startsWith('keyshard.refusals'),
      );
      assert.deepEqual(refusals, [
        ['keyshard.refusals DUMP UNSUPPORTED', 1],
        ['keyshard.refusals RENAME MOVE_IN_PROGRESS', 1],
      ]);
    } finally {
      metrics.disable();
    }
  });
});
