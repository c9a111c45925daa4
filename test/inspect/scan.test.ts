import assert from 'node:assert/strict';
import { once } from 'node:events';
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { parse } from 'csv-parse/sync';
import { scanKeys } from '../../src';
import { Templates } from '../../src/inspect/templates';
import { toBytes } from '../../src/redis/bytes';
import { scratchFolder } from '../support/children';
import { cli, startCli } from '../support/cli';
import { commandsDuring, digest, fillHash, rejects, split } from '../support/data';
import { startCluster } from '../support/deployment';
import { redisBinary } from '../support/redis-binary';
import { HOST } from '../support/server';
import { suite } from '../support/suite';

const SECRET = 'stored-secret';
const numbers = (count: number) => Array.from({ length: count }, (_, at) => at);
const HOSTILE = [
  '用户',
  '"\'`${x}\\',
  'a\nb\r\u2028*/',
  '\x1b[2J\u202e\x9b',
  '<script>alert(1)</script>',
  '=cmd|calc',
  Buffer.from([0xff, 0x22, 0x3c]),
];

suite('keyshard scan', (test) => {
  test.both('leads through its migrations to a clean scan', async (deployment) => {
    const { redis, url } = deployment;
    await Promise.all([
      fillHash(redis, 'user:online', 12_000, () => SECRET),
      redis.sadd('tags', numbers(12_000)),
      redis.zadd('board', ...numbers(12_000).flatMap((at) => [at, `p${at}`])),
      redis.lpush('feed', ...numbers(12_000)),
      redis.set('blob', SECRET.repeat(200_000)),
      redis.set('page', 'x'.repeat(20_000)),
      ...numbers(4).map((at) => fillHash(redis, `hand:${at}`, at === 2 ? 11_000 : 10)),
    ]);
    const [dir, before] = [scratchFolder(), await digest(deployment)];
    const first = await cli(url, 'scan', '--json', '--emit-migrations', dir);
    const { bigKeys, noticeKeys } = JSON.parse(first.stdout);
    assert.deepEqual(bigKeys.map(({ key, type }: any) => `${key} ${type}`).sort(), [
      'blob string',
      'board zset',
      'feed list',
      'hand:2 hash',
      'tags set',
      'user:online hash',
    ]);
    assert.deepEqual([first.code, noticeKeys[0].key, await digest(deployment)], [1, 'page', before]);
    await cli(url, 'scan', '--emit-migrations', dir);
    assert.equal(readdirSync(dir).length, 6);

    const up = () => cli(url, 'migrate', 'up', '--dir', dir, '--yes', '--allow-direct-calls');
    assert.match((await up()).stderr, /feed.*max is missing/);
    const listFile = join(
      dir,
      readdirSync(dir).find((file) => file.includes('feed'))!,
    );
    writeFileSync(
      listFile,
      readFileSync(listFile, 'utf8').replace('undefined', '100').replace('undefined', "'head'"),
    );
    assert.equal((await up()).code, 0);

    const moved = await scanKeys(redis);
    // On one server the collections have moved in place, so only the list has anything left over.
    assert.deepEqual(
      moved.awaitingCleanup.map(({ key }) => key).sort(),
      redis.isCluster ? ['board', 'feed', 'hand:2', 'tags', 'user:online'] : ['feed'],
    );
    assert.deepEqual(
      moved.shardedKeys
        .map(({ key }) => key)
        .filter((key) => key !== 'blob')
        .sort(),
      ['board', 'hand:2', 'tags', 'user:online'],
    );
    const row = moved.shardedKeys.find(({ key }) => key === 'user:online')!;
    assert.ok(row.elements === 12_000 && row.shards! > 1 && row.balance! < 1.3 && row.over.length === 0);
    await cli(url, 'migrate', 'cleanup', '--dir', dir, '--yes');
    const last = await cli(url, 'scan');
    assert.deepEqual(
      [last.code, /None is over a limit/.test(last.stdout), /awaiting/.test(last.stdout)],
      [0, true, false],
    );
    assert.doesNotMatch(
      first.stdout +
        last.stdout +
        readdirSync(dir)
          .map((file) => readFileSync(join(dir, file)))
          .join(),
      new RegExp(SECRET),
    );
  });

  test.standalone('sizes an uneven hash rightly, without reading any key', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'uneven', 5000, (at) => (at % 250 === 0 ? 'x'.repeat(1_000_000) : 'x'));
    await redis.xadd('events', '*', 'a', 1);
    const calls = await commandsDuring(deployment, async () => {
      const { bigKeys, topByElements } = await scanKeys(redis);
      assert.deepEqual(
        [bigKeys[0]!.over, bigKeys[0]!.bytes! > 20e6, topByElements.map(({ key }) => key)],
        [['bytes'], true, ['uneven', 'events']],
      );
    });
    assert.deepEqual(Object.keys(calls).sort(), [
      'config|get',
      'exists',
      'hlen',
      'info',
      'memory|usage',
      'ping',
      'pttl',
      'scan',
      'slowlog|get',
      'type',
      'xlen',
    ]);
    assert.equal((await scanKeys(redis, { maxBytes: 30e6 })).bigKeyCount, 0);
  });

  // A cluster of its own, since other tests leave the nodes' memory uneven.
  test.on(
    startCluster,
    'groups by template and family, and shows nodes, slow commands and settings',
    async (deployment) => {
      const { redis } = deployment;
      await Promise.all([
        ...numbers(100).map((at) => redis.set(`user:${at}:cart`, 'x')),
        ...numbers(256).map((at) => fillHash(redis, `key:${at}`, 10 + (at % 2) * 20)),
        fillHash(redis, 'big', 50_000),
        fillHash(redis, 'full', 30_000),
      ]);
      await split(redis, 'full', 2);
      await deployment.configure('slowlog-log-slower-than', 0, 'lazyfree-lazy-expire', 'no');
      await deployment.onPrimaries((admin) => admin.slowlog('RESET'));
      await Promise.all([
        redis.hgetall('big'),
        redis.hset('big', 'f', SECRET),
        redis.echo(SECRET),
        redis.eval('return 1', 1, 'big', SECRET),
        redis.mset(...numbers(40).flatMap((at) => [`{m}${at}`, SECRET])),
      ]);
      await deployment.configure('slowlog-log-slower-than', -1);

      const folded = (await scanKeys(redis, { match: 'key:*', maxElements: 20 })).bigKeys;
      assert.deepEqual(
        folded.map(({ key, bigShards }) => [key, bigShards!.length]),
        [['key:', 128]],
      );
      const report = await scanKeys(redis, { top: 100 });
      await deployment.configure('slowlog-log-slower-than', 10_000);
      assert.deepEqual(
        report.bigKeys.map(({ key, layout }) => [key, layout]),
        [
          ['big', 'plain'],
          ['full', 'sharded'],
        ],
      );
      assert.equal(report.templates.find(({ template }) => template === 'user:*:cart')!.keys, 100);
      const { shards, elements, balance } = report.shardedKeys.find(({ layout }) => layout === 'family')!;
      assert.deepEqual([shards, elements, balance, report.topByElements.length], [256, 5120, 1.5, 3]);
      const slowBigKeys = report.slowKeys.filter(({ isBigKey }) => isBigKey);
      assert.deepEqual(
        slowBigKeys.map(({ key, commands }) => [key, commands.sort()]),
        [['big', ['EVAL', 'HGETALL', 'HSET']]],
      );
      const worstTimes = report.slowKeys.map(({ worstMs }) => worstMs);
      assert.deepEqual(
        worstTimes,
        worstTimes.toSorted((a, b) => b - a),
      );
      assert.ok(
        report.nodes.length === 3 &&
          report.skew.memoryBytes! > 1.05 &&
          report.advice.some(({ line }) => line === 'lazyfree-lazy-expire yes'),
      );
      assert.doesNotMatch(JSON.stringify(report), new RegExp(`${SECRET}|more arguments`));
    },
  );

  test('templates stay few when ids are words', () => {
    const templates = new Templates();
    const word = (at: number) => at.toString(26).replace(/\d/g, (digit) => 'qrstuvwxyz'[Number(digit)]!);
    for (let at = 0; at < 20_000; at++)
      templates.add(toBytes(`api:v2:${word(at)}:${at % 2 ? 'cart' : 'name'}`), 1, 10);
    assert.deepEqual(
      templates
        .rows()
        .map(({ template, keys }) => `${String(template)} ${keys}`)
        .sort(),
      ['api:v2:*:cart 10000', 'api:v2:*:name 10000'],
    );
  });

  test.standalone('a blocked command costs only its column', async (deployment) => {
    await Promise.all([
      fillHash(deployment.redis, 'big', 10_001),
      deployment.redis.set('blob', 'x'.repeat(1_000_001)),
    ]);
    const report = await scanKeys(
      await deployment.connectAs('~* +@all -memory -config -slowlog -object -info'),
    );
    assert.deepEqual(
      report.bigKeys.map(({ key, bytes, elements }) => [key, bytes, elements]),
      [
        ['blob', 1_000_001, null],
        ['big', null, 10_001],
      ],
    );
    assert.deepEqual(
      report.notices.map((notice) => notice.split(' ')[0]),
      ['MEMORY', 'SLOWLOG', 'CONFIG', 'INFO'],
    );
    await rejects(scanKeys(await deployment.connectAs('~other* +@all')), 'REDIS_ERROR', /no report/);
  });

  test.standalone("shows a node's share of maxmemory, if it has a limit", async (deployment) => {
    assert.equal((await scanKeys(deployment.redis)).nodes[0]!.memoryLimitBytes, null);
    const limit = 20 * Number(await deployment.servers[0]!.info('used_memory'));
    await deployment.configure('maxmemory', limit);
    assert.equal((await scanKeys(deployment.redis)).nodes[0]!.memoryLimitBytes, limit);
    assert.match((await cli(deployment.url, 'scan')).stdout, /B \([4-6]% of maxmemory\)/);
  });

  test.standalone('does not say that a key has no TTL unless it has read that', async (deployment) => {
    await fillHash(deployment.redis, 'big', 50);
    const ttlAs = async (rules: string) =>
      (await scanKeys(await deployment.connectAs(rules), { maxElements: 10 })).bigKeys[0]!.ttlMs;
    assert.deepEqual([await ttlAs('~* +@all'), await ttlAs('~* +@all -pttl')], [null, undefined]);
  });

  test.on(startCluster, 'an unreachable node is an error', async ({ url, servers }) => {
    await servers[2]!.crash();
    for (const command of ['scan', 'hot', 'scan', 'hot']) {
      const { code, stdout, stderr } = await cli(url, command, '--json');
      assert.deepEqual([code, stdout, stderr.includes(`${HOST}:${servers[2]!.port}`)], [2, '', true], stderr);
    }
  });

  test.standalone('key names stay text in every output', async ({ url, redis }) => {
    for (const key of HOSTILE) await redis.hset(key, 'a', SECRET, 'b', 1, 'c', 1, 'd', 1, 'e', 1, 'f', 1);
    const [dir, page] = [scratchFolder(), join(scratchFolder(), 'report.html')];
    const outputs = [];
    for (const flags of [['--html', page, '--emit-migrations', dir], ['--csv'], ['--prometheus'], ['--json']])
      outputs.push((await cli(url, 'scan', '--max-elements', 5, ...flags)).stdout);
    const [, csv, prometheus, json] = outputs as [string, string, string, string];
    const [html, files] = [
      readFileSync(page, 'utf8'),
      readdirSync(dir).map((file) => readFileSync(join(dir, file), 'utf8')),
    ];
    for (const output of [...outputs, html, ...files])
      assert.doesNotMatch(output, new RegExp(`[\x1b\r\x9b\u202e\u2028]|${SECRET}`));
    assert.doesNotMatch(html, /<script/);
    const cells = parse(csv, { bom: true }).map(([key]) => key);
    assert.ok(cells.length === 8 && cells.includes("'=cmd|calc") && cells.includes('用户'));
    for (const line of prometheus.trim().split('\n'))
      assert.match(line, /^# |^\w+(\{(\w+="([^"\\]|\\["\\])*",?)+\})? \d+$/);
    assert.ok(JSON.parse(json).bigKeys.some(({ key }: any) => key === HOSTILE[2]));

    assert.equal((await cli(url, 'migrate', 'up', '--dir', dir, '--yes', '--allow-direct-calls')).code, 0);
    for (const key of HOSTILE) assert.equal(await redis.type(key), 'string');
  });

  test.standalone('shows growth, and calls a webhook only on findings', async ({ url, redis }) => {
    const bodies: any[] = [];
    const hook = createServer(
      (request, response) =>
        void text(request).then((body) =>
          response.writeHead(bodies.push(JSON.parse(body)) > 1 ? 500 : 200).end(),
        ),
    ).listen(0, HOST);
    await once(hook, 'listening');
    const flags = [
      '--json',
      '--max-elements',
      15,
      '--webhook',
      `http://${HOST}:${(hook.address() as any).port}/token`,
    ];
    const [key, earlier] = [HOSTILE.at(-1)!, join(scratchFolder(), 'earlier.json')];
    await redis.sadd(key, numbers(10));
    writeFileSync(earlier, `\ufeff${(await cli(url, 'scan', ...flags)).stdout.replaceAll('\n', '\r\n')}`);
    await redis.sadd(key, numbers(25));
    const grown = await cli(url, 'scan', ...flags, '--since', earlier);
    assert.deepEqual(
      [grown.code, JSON.parse(grown.stdout).bigKeys[0].growth.elements, bodies.length, bodies[0].bigKeyCount],
      [1, 15, 1, 1],
    );
    const refused = await cli(url, 'scan', ...flags);
    assert.deepEqual(
      [refused.code, /answered 500/.test(refused.stderr), /token/.test(refused.stderr)],
      [2, true, false],
    );
    hook.close();

    for (const [contents, cause] of [
      ['{}', /fields are missing/],
      ['', /not JSON/],
      [Buffer.from('\ufeff{}', 'utf16le'), /UTF-8/],
    ] as const) {
      writeFileSync(earlier, contents);
      assert.match((await cli(url, 'scan', '--since', earlier)).stderr, cause);
    }
  });

  test.standalone(
    'reports on a backup, and says when it is too new or is none',
    async ({ redis, servers }) => {
      await fillHash(redis, 'big', 10_001);
      await redis.save();
      const [backup, temporary, { command, env }] = [
        join(servers[0]!.folder, 'dump.rdb'),
        scratchFolder(),
        redisBinary(),
      ];
      const scan = () =>
        startCli(undefined, ['scan', '--rdb', backup, '--redis-server', command, '--json'], {
          env: { ...env, TMPDIR: temporary },
        }).result;
      const { code, stdout } = await scan();
      assert.deepEqual(
        [code, JSON.parse(stdout).bigKeys[0].elements, JSON.parse(stdout).advice],
        [1, 10_001, []],
      );

      const saved = readFileSync(backup);
      const damaged = [
        [Buffer.concat([Buffer.from('REDIS0079'), saved.subarray(9)]), /newer than the local server \(\d/],
        [saved.subarray(0, 5000), /cut short/],
        ['text', /not an RDB file/],
      ] as const;
      for (const [contents, cause] of damaged) {
        writeFileSync(backup, contents);
        const result = await scan();
        assert.deepEqual([result.code, cause.test(result.stderr)], [2, true], result.stderr);
      }
      assert.deepEqual(readdirSync(temporary), []);
    },
  );
});
