import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { keyStatus } from '../../src';
import { connectionOf } from '../../src/adapters/connection-of';
import { ClusterUpstream } from '../../src/adapters/sockets/cluster-upstream';
import { Servers } from '../../src/adapters/sockets/servers';
import { toBytes } from '../../src/redis/bytes';
import { Connection } from '../../src/redis/connection';
import { slotOf } from '../../src/redis/slots';
import { certificate } from '../support/certificates';
import { cli } from '../support/cli';
import { collect, fields, fillHash, heldSplit, split, SPREAD } from '../support/data';
import { type Deployment, startCluster, startSentinel, startStandalone } from '../support/deployment';
import { BareClient, type Line, request, withProxy } from '../support/keyshard-proxy';
import { startProxy } from '../support/proxy';
import { freePort, HOST } from '../support/server';
import { beginSlotMigration } from '../support/slots';
import { suite } from '../support/suite';
import { until, untilAccepted } from '../support/wait';

const ALL = ['--keys', '*'];
const BIG = ['--keys', 'big'];

const SESSION: Line[] = [
  'CLIENT SETNAME app',
  'CLIENT GETNAME',
  'CLIENT SETINFO LIB-NAME x',
  'SELECT 0',
  'PING',
  'ECHO hi',
  'NONSENSE a',
  'COMMAND INFO hget',
  ['HSET', '{t}h', Buffer.from([0xff, 0, 13, 10]), '值'],
  'HGETALL {t}h',
  'HRANDFIELD {t}h 1 WITHVALUES',
  'HGET {t}h none',
  'HGET {t}h',
  'hIncrBy {t}h n 9007199254740993',
  'SADD {t}s a',
  'SMEMBERS {t}s',
  'SPOP {t}none 2',
  'SINTER {t}s {t}none',
  'TYPE {t}s',
  'GET {t}s',
  'ZADD {t}z 1.5 a inf b 3 c 4 d',
  'ZRANGE {t}z 0 -1 WITHSCORES',
  'ZMSCORE {t}z b x',
  'ZPOPMIN {t}z',
  'ZPOPMIN {t}z 1',
  'ZMPOP 1 {t}z MIN',
  'ZMPOP 1 {t}none MIN',
  'ZRANK {t}z x',
  'ZADD {t}z x y',
  'SET {t}text v',
  'ZUNION 2147483648 {t}z',
  'ZMPOP 2147483648 {t}z MIN',
  'ZADD {t}z 7 q infinit w',
  'ZADD {t}z 1e999 q',
  'ZADD {t}z 0x1p-9999 q',
  'ZADD {t}z 0x q',
  `ZADD {t}z ${'1'.repeat(300_000)}x q`,
  'ZADD {t}z 0x1.8p4 hex 0x0p9 zero 0e999 nought',
  'ZUNIONSTORE {t}z 1 {t}z WEIGHTS info',
  'ZUNIONSTORE {t}z 1 {t}z WEIGHTS -0x.8p2',
  'ZRANGESTORE {t}z {t}text 3 1',
  'ZRANGESTORE {t}z {t}text 0 1 BYSCORE LIMIT -1 2',
  'ZRANGE {t}text 0 1 BYSCORE LIMIT 9999 0',
  'ZREMRANGEBYRANK {t}text 3 1',
  'ZRANGE {t}z 0 -1',
  'ZSCORE {t}z hex',
  'ZCOUNT {t}z -inf -1\0junk',
  'EXPIRE {t}z -9223372036854776',
  'WATCH {t}new',
  'MULTI',
  'ZADD {t}new 1 a',
  'EXEC',
  'DEL {t}new',
  ...['WATCH {t}e', 'UNWATCH', 'COPY {t}text {t}e', 'SORT {t}e', 'GEOADD {t}e 1 1 a'].flatMap((line) => [
    'DEL {t}e',
    'ZADD {t}e 1 a',
    'ZREM {t}e a',
    line,
  ]),
  'DEL {t}e',
  'SADD {t}e a',
  'SREM {t}e a',
  'MULTI',
  'SET {t}e 1',
  'EXEC',
  'DEL {t}e',
  'SET {t}text w NX',
  'MGET {t}text {t}h',
  'RPUSH {t}list a',
  'BLPOP {t}list 1',
  ['EVAL', 'return {KEYS[1], false, 7}', '1', '{t}text'],
  'MULTI',
  'HINCRBY {t}h m 1',
  'EXPIRE {t}h 100',
  'EXEC',
  'MULTI',
  'MULTI',
  'HSET {t}h m 5',
  'DISCARD',
  'EXEC',
  'MULTI',
  'WATCH {t}text',
  'HINCRBY {t}h m 1',
  'EXEC',
  'HGET {t}h m',
  'WATCH {t}text',
  'SET {t}text x',
  'MULTI',
  'GET {t}text',
  'EXEC',
  'MULTI',
  'EXEC',
  'DEL {t}h {t}s {t}z',
  'KEYS *',
  'RANDOMKEY',
  'QUIT',
  'PING',
];

async function blockedClients(deployment: Deployment) {
  const infos = await deployment.onPrimaries((admin) => admin.info('clients'));
  return infos.filter((info) => !info.includes('blocked_clients:0')).length;
}

suite('keyshard proxy', (test) => {
  for (const flags of [BIG, ALL, [...ALL, '--shards', 4]]) {
    test.both(
      `with ${flags.join(' ')} its bytes are Redis's, in RESP2 and RESP3, pipelined or not`,
      async (deployment) => {
        const reference = await startStandalone();
        // Valkey reads no hexadecimal floats, and a sharded key reads them as Redis does.
        const readsHex = await reference.redis.zadd('probe', '0x1.8p4', 'a').catch(() => 0);
        const session = SESSION.filter((line) => readsHex || !line.includes('0x'));
        const play = async (port: number, protocol: number, isPipelined: boolean) => {
          await Promise.all(
            [reference, deployment].map((servers) => servers.onPrimaries((admin) => admin.flushall())),
          );
          const client = new BareClient(port);
          const replies = (await client.ask(`HELLO ${protocol}`)).map((hello) =>
            hello.replace(/id\r\n:\d+/, ''),
          );
          for (const lines of isPipelined ? [session] : session.map((line) => [line]))
            replies.push(...(await client.ask(...lines)));
          return replies;
        };
        // The one difference is the mode that HELLO names.
        const { kind } = deployment.site;
        const inMode = ([hello, ...rest]: string[]) => [
          hello!.replace('$10\r\nstandalone', () => `$${kind.length}\r\n${kind}`),
          ...rest,
        ];
        await withProxy(deployment.url, flags, async ({ port }) => {
          for (const protocol of [2, 3])
            for (const isPipelined of [true, false])
              assert.deepEqual(
                await play(port, protocol, isPipelined),
                inMode(await play(reference.site.ports[0]!, protocol, isPipelined)),
              );
        }).finally(() => reference.stop());
      },
    );
  }

  test.both('subscriptions and CLIENT REPLY keep their place among replies', (deployment) =>
    withProxy(deployment.url, ALL, async (proxy) => {
      const play = async (client: BareClient, protocol: number) => {
        await client.ask(`HELLO ${protocol}`);
        client.write(
          'HSET h a 1',
          'DEL h',
          'UNSUBSCRIBE',
          'SUBSCRIBE',
          'SUBSCRIBE a b',
          'PSUBSCRIBE a*',
          'PING',
          'GET x',
        );
        const frames = await client.read(9);
        await deployment.redis.publish('a', 'news');
        frames.push(...(await client.read(2)));
        client.write(
          'PUNSUBSCRIBE',
          'UNSUBSCRIBE a',
          'UNSUBSCRIBE',
          'CLIENT REPLY OFF',
          'INCR n',
          'CLIENT REPLY ON',
          'CLIENT REPLY SKIP',
          'INCR n',
          'GETDEL n',
          'QUIT',
        );
        return [...frames, ...(await client.read(Infinity))];
      };
      for (const protocol of [2, 3]) {
        const frames = await play(proxy.bare(), protocol);
        assert.deepEqual([frames.length, frames.at(-2)], [17, '$1\r\n2\r\n']);
        if (deployment.site.kind === 'standalone')
          assert.deepEqual(frames, await play(new BareClient(deployment.site.ports[0]!), protocol));
      }
    }),
  );

  test.standalone('RESET is answered after CLIENT REPLY OFF, and not after SKIP', ({ url, site }) =>
    withProxy(url, BIG, async (proxy) => {
      const play = (client: BareClient) => {
        client.write('CLIENT REPLY OFF', 'RESET', 'ECHO a', 'CLIENT REPLY SKIP', 'RESET', 'ECHO b', 'QUIT');
        return client.read(Infinity);
      };
      assert.deepEqual(await play(proxy.bare()), await play(new BareClient(site.ports[0]!)));
    }),
  );

  test.standalone('each client has its own database, and MONITOR works', ({ url, redis }) =>
    withProxy(url, BIG, async (proxy) => {
      await fillHash(redis, 'big', 50);
      await split(redis, 'big', 3);
      const [client, watcher] = [proxy.bare(), proxy.bare()];
      await watcher.ask('MONITOR');
      await client.ask('ECHO seen');
      assert.match((await watcher.read())[0]!, /"ECHO" "seen"/);
      const replies = await client.ask(
        'HLEN big',
        'SELECT 2',
        'HLEN big',
        'SELECT 99',
        'HLEN big',
        'MULTI',
        'SELECT 0',
        'EXEC',
        'HLEN big',
      );
      assert.deepEqual(
        replies.filter((reply) => reply[0] === ':'),
        [':50\r\n', ':0\r\n', ':0\r\n', ':50\r\n'],
      );
      assert.match(
        (await client.ask('MULTI', 'SELECT 1', 'HSET big a 1', 'EXEC'))[3]!,
        /cannot follow SELECT/,
      );
      assert.match((await client.ask('DUMP big'))[0]!, /^-ERR "big" is sharded, and DUMP/);
    }),
  );

  test.cluster('a cluster looks like one server, while a slot migrates too', (deployment) =>
    withProxy(deployment.url, BIG, async (proxy) => {
      const redis = proxy.connect();
      const names = Object.keys(fields(200));
      await Promise.all(names.map((name) => redis.set(name, 1)));
      assert.equal(await redis.dbsize(), 200);
      await fillHash(redis, 'big', 50);
      await split(deployment.redis, 'big', 6);
      for (const keys of [
        await redis.keys('*'),
        (await collect<string[]>(redis.scanStream({ count: 20 }))).flat(),
      ])
        assert.deepEqual(keys.sort(), ['big', ...names].sort());
      const sha = (await redis.script('LOAD', "return redis.call('INCR', KEYS[1])")) as string;
      assert.deepEqual(
        await Promise.all(names.map((name) => redis.evalsha(sha, 1, name))),
        names.map(() => 2),
      );
      assert.match(await redis.info(), /(redis|server)_mode:cluster[^]*cluster_enabled:1/);
      await assert.rejects(redis.mget('f1', 'f2'), /CROSSSLOT/);
      await assert.rejects(redis.call('WAIT', 1, 1), /does not offer WAIT in front of a cluster/);
      await redis.watch('f1');
      await assert.rejects(redis.multi().incr('f2').exec(), /CROSSSLOT/);

      const finish = await beginSlotMigration(deployment, slotOf('f1' as any), 1);
      const use = async () => [await redis.incr('f1'), await redis.multi().incr('f1').exec()];
      assert.deepEqual(await use(), [3, [[null, 4]]]);
      await finish();
      assert.deepEqual([await use(), await redis.get('f2')], [[5, [[null, 6]]], '2']);
      assert.deepEqual([await redis.flushall(), await redis.dbsize()], ['OK', 0]);
    }),
  );

  for (const start of [() => startStandalone(), () => startCluster()]) {
    test.on(
      start,
      `it lends no rights (${String(start).includes('Cluster') ? 'cluster' : 'standalone'})`,
      async (deployment) => {
        const contents = await fillHash(deployment.redis, 'big', 50);
        await split(deployment.redis, 'big', 6);
        const [admin, reader, stranger] = await Promise.all(
          ['~* +@all', '~big* +@read +@scripting +@connection', '~other +@all'].map((rules) =>
            deployment.addUser(rules),
          ),
        );
        await deployment.configure('requirepass', 'hidden');
        await withProxy(deployment.url.replace('//', `//${admin}:secret@`), BIG, async (proxy) => {
          const client = proxy.bare();
          for (const reply of await client.ask('HGET big f1', 'GET a', 'KEYS *', 'TTL big'))
            assert.match(reply, /^-NOAUTH/);
          assert.match((await client.ask(`AUTH ${reader} wrong`))[0]!, /^-WRONGPASS/);
          assert.deepEqual(await client.ask(`AUTH ${reader} secret`, 'HGET big f1', 'HLEN big'), [
            '+OK\r\n',
            '$2\r\nv1\r\n',
            ':50\r\n',
          ]);
          for (const reply of await client.ask('HSET big f1 x', 'HDEL big f2', 'EXPIRE big 5', 'DEL big'))
            assert.match(reply, /^-(NOPERM|ERR .*(user|ACL))/);
          assert.match((await client.ask(`HELLO 3 AUTH ${stranger} secret`, 'HGET big f1'))[1]!, /^-NOPERM/);
          assert.match((await client.ask('RESET', 'HGET big f1'))[1]!, /^-NOAUTH/);
          assert.deepEqual(await proxy.bare().ask(['SET', 'a', 'x'.repeat(20_000)], 'PING'), [
            '-ERR Protocol error: unauthenticated bulk length\r\n',
          ]);
          assert.deepEqual(await proxy.bare().ask('AUTH hidden', ['SET', 'a', 'x'.repeat(20_000)]), [
            '+OK\r\n',
            '+OK\r\n',
          ]);
          assert.deepEqual(
            await proxy.connect({ username: admin, password: 'secret' }).hgetall('big'),
            contents,
          );
        });
      },
    );
  }

  test('it speaks TLS on both sides', async () => {
    const [{ cert, key }, port] = [certificate(), await freePort()];
    const deployment = await startStandalone([
      `tls-port ${port}`,
      `tls-cert-file ${cert}`,
      `tls-key-file ${key}`,
      'tls-auth-clients no',
    ]);
    const pem = { ca: readFileSync(cert), cert: readFileSync(cert), key: readFileSync(key) };
    await withProxy(
      `rediss://${HOST}:${port}`,
      [...BIG, '--shards', 3, '--tls-cert', cert, '--tls-key', key, '--tls-ca', cert],
      async (proxy) => {
        assert.deepEqual(
          await proxy
            .bare()
            .ask('PING')
            .then((frames) => frames.filter((frame) => frame.includes('PONG'))),
          [],
        );
        await assert.rejects(proxy.connect({ tls: { ca: pem.ca }, maxRetriesPerRequest: 0 }).ping());
        assert.equal(await proxy.connect({ tls: pem }).hset('big', 'a', 1), 1);
        assert.equal((await keyStatus(deployment.redis, 'big')).shards, 3);
      },
      { NODE_EXTRA_CA_CERTS: cert },
    ).finally(() => deployment.stop());
  });

  test.standalone('bad usage exits 2', async ({ url, site }) => {
    const cases = [
      [url, [], /--keys/],
      [url, [...BIG, '--port', 0, '--metrics-port', site.ports[0]!], /EADDRINUSE.*--metrics-port/],
      [url, [...BIG, '--max-reply-memory', '1kB'], /from 10.0 MB/],
      [url, [...BIG, '--announce', 'proxy'], /a host and a port/],
      [url, [...BIG, '--port', site.ports[0]!], /EADDRINUSE/],
      [url, [...BIG, '--tls-cert', __filename], /both/],
      [url, [...BIG, '--tls-cert', __filename, '--tls-key', __filename], /PEM/],
    ] as const;
    for (const [address, flags, message] of cases) {
      const { code, stderr } = await cli(address, 'proxy', ...flags);
      assert.equal(code, 2, stderr);
      assert.match(stderr, message);
    }
  });

  test.standalone(
    "a malformed or oversized request gets Redis's error, and costs only its connection",
    ({ url, site }) =>
      withProxy(url, ALL, async (proxy) => {
        const bystander = proxy.bare();
        const long = '1'.repeat(70_000);
        for (const bad of [
          '*x\r\n',
          '*2147483648\r\n',
          '*1\r\n+a\r\n',
          '*1\r\n$-1\r\n',
          '*1\r\n$536870913\r\n',
          'GET "a\r\n',
          long,
          `*${long}`,
        ]) {
          const [ours, due] = await Promise.all(
            [proxy.bare(), new BareClient(site.ports[0]!)].map(
              (client) => (client.socket.write(`*0\r\n\r\nPING\r\n${bad}`), client.read(Infinity)),
            ),
          );
          assert.deepEqual(ours, due);
          assert.match(ours![1]!, /^-ERR Protocol error/);
        }
        // Redis 8.6 waits for the end of such a line for ever, so this is the reply of 7.0.
        const endless = proxy.bare();
        endless.socket.write(`*1\r\n$${long}`);
        assert.deepEqual(await endless.read(Infinity), [
          '-ERR Protocol error: too big bulk count string\r\n',
        ]);
        assert.deepEqual(await bystander.ask('PING'), ['+PONG\r\n']);
      }),
  );

  test.standalone('a write whose reply is lost is not sent again', async ({ redis, site }) => {
    const lossy = await startProxy(site.ports[0]!);
    await redis.hset('big', 'n', 0);
    await split(redis, 'big', 3);
    await withProxy(`redis://${HOST}:${lossy.port}`, BIG, async (proxy) => {
      for (const line of ['HINCRBY big n 1', 'HINCRBY other n 1']) {
        const client = proxy.bare();
        lossy.losesReplyTo = () => false;
        await client.ask('HGET big n');
        lossy.losesReplyTo = (sent) => /hincrby/i.test(sent);
        assert.deepEqual(await client.ask(line), []);
      }
      assert.deepEqual([await proxy.connect().hget('big', 'n'), await redis.hget('other', 'n')], ['1', '1']);
      lossy.close();
      assert.match(
        (await proxy.bare().ask('PING', 'PING'))[0]!,
        /^-ERR keyshard proxy cannot reach Redis at/,
      );
    });
  });

  test.on(startSentinel, 'it follows a failover under Sentinel', (deployment) =>
    withProxy(deployment.url, [...BIG, '--shards', 3], async (proxy) => {
      const redis = proxy.connect({ maxRetriesPerRequest: 0, retryStrategy: () => 20 });
      await redis.hset('big', 'a', 1);
      await deployment.replicated();
      await deployment.servers[0]!.crash();
      await untilAccepted('the new primary takes a write', /./, () => redis.hset('big', 'b', 2));
      assert.deepEqual(await redis.hgetall('big'), { a: '1', b: '2' });
    }),
  );

  test.on(
    () => startCluster(),
    'a dead node costs only its own keys',
    (deployment) =>
      withProxy(deployment.url, BIG, async (proxy) => {
        await deployment.servers[2]!.crash();
        // "b" and "c" are on the first two nodes, and "a" on the third.
        for (let client = 0; client < 8; client++) {
          const replies = await proxy.bare().ask('PING', 'SET b 1', 'SET a 1', 'SET c 1');
          assert.deepEqual(
            replies.map((reply) => reply.slice(0, 5)),
            ['+PONG', '+OK\r\n', '-ERR ', '+OK\r\n'],
          );
        }
      }),
  );

  test.both('a client that leaves has its writes applied, and its blocking pop ended', (deployment) =>
    withProxy(deployment.url, [...BIG, '--shards', 3], async (proxy) => {
      const hasty = proxy.bare();
      hasty.socket.end(Buffer.concat(Array(3000).fill(request('HINCRBY big n 1'))));
      assert.equal((await hasty.read(Infinity)).at(-1), ':3000\r\n');
      const waiter = proxy.bare();
      waiter.write('BLPOP list 0');
      await until('it blocks', () => blockedClients(deployment));
      waiter.socket.destroy();
      // The proxy has heard of it by the time that it has served a later client.
      await proxy.bare().ask('PING', 'LLEN list');
      await deployment.redis.rpush('list', 'job');
      assert.equal(await deployment.redis.llen('list'), 1);
      await until('it is gone', async () => (await blockedClients(deployment)) === 0);
    }),
  );

  test.cluster('work that outlasts a client opens no connection', async ({ redis, site }) => {
    const upstream = new ClusterUpstream(
      await Servers.behind(connectionOf(redis), { host: HOST, port: site.ports[0]! } as any),
    );
    const connection = Connection.over(upstream);
    assert.equal(await connection.call('EXISTS', toBytes('a')), 0);
    upstream.close();
    for (const key of ['a', 'b', 'c']) await assert.rejects(connection.call('EXISTS', toBytes(key)));
  });

  test.standalone('SIGTERM finishes the calls in flight', (deployment) =>
    withProxy(deployment.url, BIG, async (proxy) => {
      await fillHash(deployment.redis, 'big', 5000);
      await split(deployment.redis, 'big', 8);
      const [busy, idle, waiter] = [proxy.bare(), proxy.bare(), proxy.bare()];
      waiter.write('BLPOP list 0');
      await Promise.all([idle.ask('PING'), until('it blocks', () => blockedClients(deployment))]);
      await deployment.redis.call('CLIENT', 'PAUSE', 60_000, 'WRITE');
      busy.write('HSET big a 1', 'HKEYS big');
      await until('the write waits', async () =>
        (await deployment.redis.info('clients')).includes('blocked_clients:2'),
      );
      proxy.child.kill('SIGTERM');
      await Promise.all([idle.closed, waiter.closed]);
      await deployment.redis.call('CLIENT', 'UNPAUSE');
      assert.deepEqual(
        (await busy.read(Infinity)).map((reply) => reply.split('\r')[0]),
        [':1', '*5001'],
      );
      assert.equal((await proxy.result).code, 0);
    }),
  );

  test.standalone('a slow reader gets back-pressure', (deployment) =>
    withProxy(deployment.url, ['--keys', 'big*'], async (proxy) => {
      const { redis } = deployment;
      await redis.set('text', 'x'.repeat(100_000));
      await fillHash(redis, 'big', 100, () => 'x'.repeat(1000));
      await split(redis, 'big', 2);
      await fillHash(redis, 'big:copying', 100, () => 'x'.repeat(1000));
      await heldSplit(deployment, 'big:copying', 2, SPREAD);
      // Without back-pressure, the server would count more than `most` commands for the calls that are `sent`.
      for (const [line, counted, sent, most] of [
        ['GET text', /cmdstat_get:calls=(\d+)/, 3000, 2000],
        // A read of so few fields is one script, which runs HVALS on each shard.
        ['HVALS big', /cmdstat_hvals:calls=(\d+)/, 600, 590],
        // During a copy it goes in pages.
        ['HVALS big:copying', /cmdstat_hscan:calls=(\d+)/, 600, 590],
      ] as const) {
        const client = proxy.bare();
        await client.ask(line);
        await redis.config('RESETSTAT');
        client.socket.pause();
        client.write(...Array(sent).fill(line));
        // Another client's round trips give the proxy every chance to go on.
        const [other, calls] = [
          proxy.bare(),
          async () => Number(counted.exec(await redis.info('commandstats'))?.[1]),
        ];
        let seen = -1;
        await until('the proxy stops asking', async () => {
          for (let trip = 0; trip < 200; trip++) await other.ask('PING');
          return seen === (seen = await calls());
        });
        assert.ok(seen < most, `${seen} commands`);
        client.socket.removeAllListeners('data');
        let received = 0;
        client.socket.on('data', (chunk) => (received += chunk.length)).resume();
        await until('all has come', () => received > sent * 100_000, 60_000);
      }
    }),
  );
});
