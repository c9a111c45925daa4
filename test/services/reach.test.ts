import assert from 'node:assert/strict';
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { findHotKeys, scanKeys } from '../../src';
import { parseAddress } from '../../src/cli/address';
import { globToRegExp } from '../../src/layout/key-pattern';
import { toBytes } from '../../src/redis/bytes';
import { certificate } from '../support/certificates';
import { scratchFolder } from '../support/children';
import { cli, startCli } from '../support/cli';
import { fillHash, rejects, split } from '../support/data';
import { replicaInSync, startCluster, startStandalone } from '../support/deployment';
import { withProxy } from '../support/keyshard-proxy';
import { migrationFolder, migrator } from '../support/migrations';
import { redisBinary } from '../support/redis-binary';
import { freePort, HOST, Server } from '../support/server';
import { suite } from '../support/suite';
import { alongside, until } from '../support/wait';

async function findings(url: string | undefined, ...flags: (string | number)[]) {
  // A backup is loaded by the tests' own server, which may need its environment.
  const args = ['scan', '--json', '--max-elements', 50, ...flags];
  const { stdout, stderr } = await startCli(url, args, {
    env: { LD_LIBRARY_PATH: redisBinary().env.LD_LIBRARY_PATH },
  }).result;
  assert.ok(stdout, stderr);
  return JSON.parse(stdout)
    .bigKeys.map(({ database, key }: any) => `${database} ${key}`)
    .sort();
}

suite('addresses, replicas and databases', (test) => {
  test('each form of address reaches its server', async () => {
    const socket = join(scratchFolder(), 'redis.sock');
    const deployment = await startStandalone([`unixsocket ${socket}`]);
    await fillHash(deployment.connect({ db: 1 }), 'big', 60);
    const where = `${HOST}:${deployment.site.ports[0]}`;
    try {
      for (const url of [`valkey://${where}/1`, `redis://${where}?db=1&family=4`, `unix://${socket}?db=1`])
        assert.deepEqual(await findings(url), ['1 big']);
      assert.equal(
        await withProxy(`unix://${socket}`, ['--keys', 'big'], (proxy) =>
          proxy.connect({ db: 1 }).hlen('big'),
        ),
        60,
      );
    } finally {
      await deployment.stop();
    }
    const { tls, password, sentinel } = parseAddress(
      'valkeys+sentinel://:a+b@host/main?sentinelPassword=c+d%26=',
    );
    assert.deepEqual([tls, password, sentinel!.password], [true, 'a+b', 'c+d&=']);
    for (const bad of [
      'redis://host/1?db=2',
      'redis://host?family=5',
      'redis://host?tls=1',
      'unix://relative',
    ])
      await rejects(() => parseAddress(bad), 'INVALID_ARGUMENT');
  });

  test("a cluster's nodes may each have a certificate of their own", async () => {
    const [pairs, authorities] = [
      [certificate(`DNS:localhost,IP:${HOST}`), certificate()],
      join(scratchFolder(), 'all.pem'),
    ];
    writeFileSync(authorities, pairs.map(({ cert }) => readFileSync(cert, 'utf8')).join(''));
    const [tlsPorts, busPorts] = [
      [await freePort(), await freePort()],
      [await freePort(), await freePort()],
    ];
    const servers = await Promise.all(
      pairs.map(({ cert, key }, at) =>
        Server.start([
          `tls-port ${tlsPorts[at]}`,
          `cluster-port ${busPorts[at]}`,
          `tls-cert-file ${cert}`,
          `tls-key-file ${key}`,
          `tls-ca-cert-file ${authorities}`,
          'tls-auth-clients no',
          'tls-cluster yes',
          'cluster-enabled yes',
        ]),
      ),
    );
    try {
      for (const [at, { admin }] of servers.entries())
        await admin.call('CLUSTER', 'ADDSLOTSRANGE', at * 8192, at * 8192 + 8191);
      await servers[1]!.admin.call('CLUSTER', 'MEET', HOST, tlsPorts[0]!, busPorts[0]!);
      for (const { admin } of servers)
        await until('it is up', async () => (await admin.cluster('INFO')).includes('state:ok'));
      const scan = (env: object) =>
        startCli(`rediss://localhost:${tlsPorts[0]}?family=4`, ['scan'], { env }).result;
      assert.match((await scan({ NODE_EXTRA_CA_CERTS: authorities })).stdout, /on 2 nodes/);
      assert.equal((await scan({})).code, 2);
    } finally {
      await Promise.all(servers.map((server) => server.stop()));
    }
  });

  test.standalone('scan covers every database, on a replica and in a backup too', async (deployment) => {
    const [third, dir] = [deployment.connect({ db: 3 }), scratchFolder()];
    await Promise.all([
      fillHash(deployment.redis, 'big', 60),
      fillHash(third, 'big', 70),
      fillHash(third, 'full', 300),
    ]);
    await split(third, 'full', 2);
    const replica = await startStandalone([`replicaof ${HOST} ${deployment.site.ports[0]}`]);
    await replicaInSync(replica.servers[0]!);
    const all = ['0 big', '3 big', '3 full'];
    assert.deepEqual(
      await findings(replica.url, '--emit-migrations', dir).finally(() => replica.stop()),
      all,
    );
    await deployment.redis.save();
    assert.deepEqual(
      await findings(
        undefined,
        '--rdb',
        join(deployment.servers[0]!.folder, 'dump.rdb'),
        '--redis-server',
        redisBinary().command,
      ),
      all,
    );
    assert.deepEqual(await findings(`${deployment.url}/0`), ['0 big']);
    assert.match((await cli(deployment.url, 'scan', '--max-elements', 50)).stdout, /^ +full +3 +hash/m);

    assert.equal(readdirSync(join(dir, 'db3')).length, 2);
    await rejects(
      migrator(third, dir).up(),
      'BAD_MIGRATION',
      /is for database 0, and this connection uses 3/,
    );
    await rejects(migrator(deployment.redis, join(dir, 'db3')).up(), 'BAD_MIGRATION');
    assert.deepEqual(
      [
        (await migrator(deployment.redis, dir).up()).length,
        (await migrator(third, join(dir, 'db3')).up()).length,
      ],
      [1, 2],
    );
    assert.deepEqual(await findings(deployment.url), []);
  });

  test.on(
    () => startCluster({ replicas: true }),
    "scan reads a cluster's replicas on request",
    async (deployment) => {
      await Promise.all(
        ['a', 'b', 'c', 'full'].map((key) => fillHash(deployment.redis, key, key === 'full' ? 600 : 60)),
      );
      await split(deployment.redis, 'full', 6);
      await deployment.replicated();
      await until('every node lists the replicas', async () =>
        (await Promise.all(deployment.servers.map(({ admin }) => admin.cluster('SLOTS'))))
          .flat()
          .every((range) => range.length === 4),
      );
      await deployment.onPrimaries((admin) => admin.config('RESETSTAT'));
      assert.deepEqual(await findings(deployment.url, '--replicas'), ['0 a', '0 b', '0 c', '0 full']);
      for (const stats of await deployment.onPrimaries((admin) => admin.info('commandstats')))
        assert.doesNotMatch(stats, /cmdstat_(scan|type|hlen|memory\|usage):calls=[1-9]/);
    },
  );

  test.newer('Redis 8', 'hot removes its HOTKEYS run when it fails', async (deployment) => {
    const { redis, servers } = deployment;
    const looking = findHotKeys(deployment.connect(), { monitorMs: 10_000 });
    const failure = rejects(looking, 'UNAVAILABLE');
    const monitorId = await until(
      'it monitors',
      async () => /^id=(\d+).* cmd=monitor/m.exec(String(await redis.client('LIST')))?.[1],
    );
    await servers[0]!.admin.call('CLIENT', 'KILL', 'ID', monitorId);
    await failure;
    assert.equal(await redis.call('HOTKEYS', 'GET'), null);
  });

  test.newer('Redis 8', "hot uses HOTKEYS, and leaves another's run alone", async (deployment) => {
    const { redis } = deployment;
    const look = () =>
      alongside(findHotKeys(deployment.connect(), { windowMs: 200 }), 1, () =>
        redis.set('hot', 'x'.repeat(1000)),
      );
    const own = await look();
    assert.deepEqual(
      [own.sources, own.hotKeys[0]!.key, own.hotKeys[0]!.bytesPerSecond! > 1000],
      [['HOTKEYS'], 'hot', true],
    );
    assert.equal(await redis.call('HOTKEYS', 'GET'), null);

    await redis.call('HOTKEYS', 'START', 'METRICS', 1, 'CPU');
    const borrowed = await look();
    assert.deepEqual(
      [borrowed.hotKeys[0]!.key, /someone else started/.test(borrowed.notices.join())],
      ['hot', true],
    );
    await assert.rejects(redis.call('HOTKEYS', 'START', 'METRICS', 1, 'CPU'), /in progress/);
  });

  test.on(
    startStandalone,
    'scan refuses a replica that is not in sync',
    async ({ redis, servers: [server] }) => {
      await server!.admin.config('SET', 'masterauth', 'wrong');
      await server!.admin.replicaof(HOST, server!.port);
      await rejects(scanKeys(redis), 'UNAVAILABLE', /not in sync/);
    },
  );

  test.standalone('patterns with many stars match as in Redis, and quickly', async ({ redis }) => {
    const names = ['a:'.repeat(3000), 'a:b:c:d:x', '::::x', ':::x', 'a*b', 'ab', 'aab', 'abab', 'x:1:1', ''];
    await Promise.all(names.map((name) => redis.set(name, 1)));
    for (const glob of ['*:*:*:*:x', 'a*b', 'a\\*b', '*a*ab', '*[*:]*[0-9]', '*?a**b*', 'a*a*b', '*:1*1'])
      assert.deepEqual(
        names.filter((name) => globToRegExp(toBytes(glob)).test(name)).sort(),
        (await redis.keys(glob)).sort(),
        glob,
      );
  });

  test.standalone('down can pass over a trim, which leaves nothing to clean up', async ({ redis, url }) => {
    await Promise.all([redis.hset('h', 'a', 1), ...[1, 2].map((n) => redis.xadd('events', '*', 'n', n))]);
    const dir = migrationFolder(
      "shardHash({ key: 'h', shards: 2 })",
      "trimStream({ key: 'events', maxLength: 1 })",
    );
    await migrator(redis, dir).up();
    await rejects(migrator(redis, dir).down({ to: 0 }), 'IRREVERSIBLE', /--skip-irreversible/);
    assert.equal((await cli(url, 'migrate', 'down', '--dir', dir, '--skip-irreversible', '--yes')).code, 0);
    assert.deepEqual(
      [
        await redis.hgetall('h'),
        (await migrator(redis, dir).status()).map(({ state, awaitsCleanup }) => [state, awaitsCleanup]),
      ],
      [
        { a: '1' },
        [
          ['pending', false],
          ['applied', false],
        ],
      ],
    );
  });

  test.standalone('files for two databases never share a folder', async (deployment) => {
    const { url } = deployment;
    for (const db of [0, 5]) await deployment.connect({ db }).hset(`h${db}`, 'a', 1, 'b', 2, 'c', 3);
    const emit = (dir: string, path: string) =>
      cli(url + path, 'scan', '--max-elements', 2, '--emit-migrations', dir);
    const filesIn = (dir: string) =>
      readdirSync(dir, { recursive: true })
        .map((name) => String(name).replace(/\d{8,}\w*-|-\w{8}\.ts/g, ''))
        .sort();
    const [allFirst, fiveFirst] = [scratchFolder(), scratchFolder()];
    await Promise.all([
      emit(allFirst, '').then(() => emit(allFirst, '/5')),
      emit(fiveFirst, '/5').then(() => emit(fiveFirst, '')),
    ]);
    assert.deepEqual(
      [filesIn(allFirst), filesIn(fiveFirst)],
      [
        ['db5', 'db5/h5', 'h0'],
        ['db0', 'db0/h0', 'h5'],
      ],
    );
  });

  test.both('trimStream drops old entries, but none that a group has not acknowledged', async ({ redis }) => {
    await Promise.all(Array.from({ length: 1500 }, (_, at) => redis.xadd('events', `${at + 1}-0`, 'n', at)));
    await redis.xadd('events', '*', 'n', 'recent');
    assert.equal((await scanKeys(redis, { maxElements: 50 })).bigKeys[0]!.remedy!.migration, 'trimStream');
    await Promise.all([
      redis.xgroup('CREATE', 'events', 'slow', '600-0'),
      redis.xgroup('CREATE', 'events', 'busy', '299-0'),
    ]);
    await redis.xreadgroup('GROUP', 'busy', 'worker', 'STREAMS', 'events', '>');
    let runs = 0;
    const trim = async (limit: string) => {
      const [migrations, before] = [
        migrator(redis, migrationFolder(`trimStream({ key: 'events', ${limit} })`), {
          ledger: `ledger${runs++}`,
        }),
        await redis.xlen('events'),
      ];
      const [plan] = await migrations.plan();
      assert.deepEqual([/cannot be undone/.test(plan!.summary), await redis.xlen('events')], [true, before]);
      assert.deepEqual((await migrations.up())[0]!.others, plan!.others);
      await rejects(migrations.down(), 'IRREVERSIBLE');
      return [
        (await redis.xrange('events', '-', '+', 'COUNT', 1))[0]![0],
        /"(\w+)"/.exec(plan!.skipped[0]?.reason ?? '')?.[1],
      ];
    };
    assert.deepEqual(await trim('maxLength: 10'), ['300-0', 'busy']);
    await redis.xgroup('DESTROY', 'events', 'busy');
    assert.deepEqual(await trim('maxLength: 10'), ['601-0', 'slow']);
    await redis.xgroup('SETID', 'events', 'slow', '900-0');
    await redis.xreadgroup('GROUP', 'slow', 'worker', 'COUNT', 1, 'STREAMS', 'events', '>');
    await redis.xgroup('SETID', 'events', 'slow', '700-0');
    assert.deepEqual(await trim('maxLength: 10'), ['701-0', 'slow']);
    await redis.xack('events', 'slow', '901-0');
    await redis.xgroup('SETID', 'events', 'slow', '$');
    assert.deepEqual(await trim('maxLength: 101'), ['1401-0', undefined]);
    await trim('maxAgeMs: 3_600_000');
    assert.equal(await redis.xlen('events'), 1);
    await rejects(
      migrator(redis, migrationFolder("trimStream({ key: 'events', maxLength: undefined })")).plan(),
      'BAD_MIGRATION',
      /Fill in/,
    );
  });
});
