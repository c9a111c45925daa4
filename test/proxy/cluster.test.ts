import assert from 'node:assert/strict';
import { join } from 'node:path';
import { createCluster } from 'redis';
import { toBytes } from '../../src/redis/bytes';
import { slotOf } from '../../src/redis/slots';
import { startProcess } from '../support/cli';
import { fields, fillHash, split } from '../support/data';
import { connectTo, type Deployment, startCluster } from '../support/deployment';
import { type BareClient, withProxy } from '../support/keyshard-proxy';
import { pythonWithRedis } from '../support/other-clients';
import { HOST } from '../support/server';
import { beginSlotMigration } from '../support/slots';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const BIG = ['--keys', 'big'];
/** One key on each node. */
const KEYS = ['b', 'c', 'a'];
const ON_EACH_NODE = KEYS.map((key) => `SET ${key} 1`);
const ALL_OK = KEYS.map(() => '+OK\r\n');

async function idsOf(deployment: Deployment, user: string) {
  const lists = await deployment.onPrimaries((admin) => admin.call('CLIENT', 'LIST') as Promise<string>);
  return lists.map((list) => list.match(new RegExp(`^id=\\d+(?=.* user=${user} )`, 'gm')) ?? []);
}

/** The channel and the text of each message up to one that says "end". */
async function messagesUntilEnd(listener: BareClient, ends: number) {
  const messages: string[] = [];
  while (messages.filter((message) => message.endsWith('end')).length < ends) {
    const lines = (await listener.read())[0]!.split('\r\n');
    messages.push(`${lines.at(-4)} ${lines.at(-2)}`);
  }
  return messages.sort();
}

suite('the proxy in front of a cluster', (test) => {
  test.cluster("ioredis's, node-redis's and redis-py's cluster clients see one node", ({ url, redis }) =>
    withProxy(url, BIG, async ({ port }) => {
      await fillHash(redis, 'big', 50);
      await split(redis, 'big', 6);

      const ioredis: any = connectTo({ kind: 'cluster', ports: [port] }, { scaleReads: 'all' });
      try {
        assert.deepEqual(await ioredis.multi().hset('big', 'ioredis', 'x').exec(), [[null, 1]]);
        assert.deepEqual(await Promise.all(KEYS.map((key) => ioredis.incr(key))), [1, 1, 1]);
        assert.deepEqual(
          [await ioredis.hlen('big'), ioredis.nodes().map((node: any) => node.options.port)],
          [51, [port]],
        );
      } finally {
        ioredis.disconnect();
      }

      for (const RESP of [2, 3] as const) {
        const client = await createCluster({ rootNodes: [{ socket: { host: HOST, port } }], RESP }).connect();
        try {
          assert.equal(await client.hSet('big', `node${RESP}`, 'x'), 1);
          assert.deepEqual(await Promise.all(KEYS.map((key) => client.incr(key))), [RESP, RESP, RESP]);
          assert.deepEqual(
            client.masters.map((node) => node.port),
            [port],
          );
        } finally {
          await client.close();
        }
      }

      const { command, env } = pythonWithRedis();
      const script = [join(__dirname, 'cluster-client.py'), HOST, String(port)];
      const { stdout, stderr } = await startProcess(command, script, { env }).result;
      assert.equal(stderr, '');
      assert.deepEqual(JSON.parse(stdout), [[port], 'v1', [4, 4, 4], ['a', 'b', 'big', 'c']]);
    }),
  );

  test.cluster('CLUSTER names only the announced address', (deployment) =>
    withProxy(deployment.url, [...BIG, '--announce', 'proxy.example:7000'], async (proxy) => {
      const redis = proxy.connect({ protocol: 2 });
      const id = await redis.cluster('MYID');
      assert.deepEqual(await redis.cluster('SLOTS'), [[0, 16_383, ['proxy.example', 7000, id]]]);
      assert.match(
        String(await redis.cluster('NODES')),
        /^\w{40} proxy.example:7000@0 myself,master .* 0-16383\n$/,
      );
      const [[, slots, , nodes]] = (await redis.call('CLUSTER', 'SHARDS')) as any;
      assert.deepEqual(
        [slots, nodes.length, nodes[0].slice(0, 4)],
        [[0, 16_383], 1, ['id', id, 'port', 7000]],
      );
      assert.match(
        (await proxy.bare().ask('HELLO 3', 'CLUSTER SHARDS'))[1]!,
        /^\*1\r\n%2\r\n[^]*\*1\r\n%7\r\n/,
      );
      assert.equal(await redis.cluster('KEYSLOT', 'b'), 3300);
      await assert.rejects(redis.cluster('RESET'), /does not offer CLUSTER/);
      const user = await deployment.addUser('~* +get');
      assert.match((await proxy.bare().ask(`AUTH ${user} secret`, 'CLUSTER SLOTS'))[1]!, /^-NOPERM/);
    }),
  );

  test.cluster('HELLO and INFO say that it is a cluster, in a transaction too', ({ url }) =>
    withProxy(url, BIG, async (proxy) => {
      const [hello, info, , , , ofExec] = await proxy
        .bare()
        .ask('HELLO', 'INFO', 'MULTI', 'HELLO', 'INFO', 'EXEC');
      for (const reply of [hello! + info!, ofExec!]) {
        assert.match(reply, /mode\r\n\$7\r\ncluster\r\n[^]*_mode:cluster[^]*cluster_enabled:1/);
      }
    }),
  );

  test.cluster(
    'a transaction cannot hold a command that one real node would answer wrongly',
    ({ url, redis }) =>
      withProxy(url, BIG, async (proxy) => {
        await fillHash(redis, 'big', 50);
        await split(redis, 'big', 3);
        const client = proxy.bare();
        const descriptions = ['SLOTS', 'nodes', 'SHARDS', 'INFO', 'MYID'].map((word) => `CLUSTER ${word}`);
        for (const line of [
          ...descriptions,
          'CLUSTER LINKS',
          'CLIENT LIST',
          'DBSIZE',
          'KEYS *',
          'FLUSHALL',
        ]) {
          for (const write of ['SET a 1', 'HSET big new 1']) {
            const pipelined = await client.ask('MULTI', write, line, 'EXEC');
            const oneByOne = [...(await client.ask('MULTI', write, line)), ...(await client.ask('EXEC'))];
            assert.deepEqual(oneByOne, pipelined);
            assert.match(pipelined[2]!, /^-ERR keyshard proxy does not offer .* in front of a cluster/, line);
            assert.match(pipelined[3]!, /^-EXECABORT/);
          }
        }
        assert.match((await client.ask('MULTI', 'KEYS a*', 'DISCARD'))[1]!, /offer KEYS inside MULTI/);
        assert.deepEqual(await client.ask('EXISTS a', 'HLEN big'), [':0\r\n', ':50\r\n']);
        assert.equal((await client.ask('MULTI', 'CLUSTER KEYSLOT b', 'EXEC'))[2], '*1\r\n:3300\r\n');
      }),
  );

  test.cluster('a transaction on two nodes gives CROSSSLOT, and applies nothing', ({ url, redis }) =>
    withProxy(url, ['--keys', 'a'], async (proxy) => {
      for (const lines of [
        ['MULTI', 'INCR a', 'INCR b', 'EXEC'],
        ['MULTI', 'INCR b', 'INCR a', 'EXEC'],
        ['MULTI', 'INCR b', 'INCR c', 'EXEC'],
        ['WATCH b', 'MULTI', 'INCR b', 'INCR c', 'EXEC'],
      ]) {
        const replies = await proxy.bare().ask(...lines);
        assert.deepEqual(replies.slice(-3, -1), ['+QUEUED\r\n', '+QUEUED\r\n']);
        assert.match(replies.at(-1)!, /^-CROSSSLOT/);
      }
      assert.deepEqual(await Promise.all(KEYS.map((key) => redis.get(key))), [null, null, null]);
    }),
  );

  test.cluster('a WATCH that fails ties no later transaction to its slot', ({ url }) =>
    withProxy(url, BIG, async (proxy) => {
      const client = proxy.bare();
      assert.match((await client.ask('WATCH a b'))[0]!, /^-CROSSSLOT/);
      assert.equal((await client.ask('MULTI', 'INCR c', 'EXEC'))[2], '*1\r\n:1\r\n');
    }),
  );

  test.cluster("SCAN takes a cursor that is made from a node's longest", ({ url }) =>
    withProxy(url, BIG, async (proxy) => {
      const replies = await proxy.bare().ask('SCAN 18446744073709551615001', 'SCAN 18446744073709551615003');
      assert.match(replies[0]!, /^\*2\r\n/);
      assert.match(replies[1]!, /^-ERR invalid cursor/);
    }),
  );

  test.cluster('a client that has logged in outlives its password on every node', (deployment) =>
    withProxy(deployment.url, BIG, async (proxy) => {
      const user = await deployment.addUser('~* +@all');
      const client = proxy.bare();
      await client.ask(`AUTH ${user} secret`);
      await until('each node has it', async () =>
        (await idsOf(deployment, user)).every((ids) => ids.length > 0),
      );
      await deployment.onPrimaries((admin) => admin.call('ACL', 'SETUSER', user, '>new', '<secret'));
      assert.deepEqual((await client.ask('HELLO 3', ...ON_EACH_NODE)).slice(1), ALL_OK);
      assert.deepEqual(await client.ask(...KEYS.map((key) => `GET {${key}}none`)), [
        '_\r\n',
        '_\r\n',
        '_\r\n',
      ]);

      // Two of its connections are lost, and cannot be made again. So it is closed, and can come back with the new password.
      for (const { admin } of deployment.servers.slice(1)) await admin.call('CLIENT', 'KILL', 'USER', user);
      await until('it is closed', async () => (await client.ask('GET a')).length === 0);
    }),
  );

  test.cluster(
    "Redis's timeout closes an idle client, and neither a busy nor a blocked one",
    async (deployment) => {
      const user = await deployment.addUser('~* +@all');
      await deployment.configure('timeout', 1);
      await withProxy(deployment.url, BIG, async (proxy) => {
        const [busy, blocked, idle] = [proxy.bare(), proxy.bare(), proxy.bare()];
        await busy.ask(`AUTH ${user} secret`, ...ON_EACH_NODE);
        await deployment.onPrimaries((admin) => admin.call('ACL', 'SETUSER', user, '>new', '<secret'));
        await blocked.ask('CLIENT SETNAME worker', ...ON_EACH_NODE);
        blocked.write('BLPOP {b}list 0');
        await idle.ask(...ON_EACH_NODE);
        await until('the idle client is closed', async () => {
          assert.deepEqual(await busy.ask('SET b 1'), ['+OK\r\n']);
          return idle.socket.closed;
        });
        assert.deepEqual(await busy.ask(...ON_EACH_NODE, 'RPUSH {b}list job'), [...ALL_OK, ':1\r\n']);
        assert.match((await blocked.read())[0]!, /job/);
        assert.deepEqual(await blocked.ask(...ON_EACH_NODE, 'CLIENT GETNAME'), [
          ...ALL_OK,
          '$6\r\nworker\r\n',
        ]);
      }).finally(() => deployment.configure('timeout', 0));
    },
  );

  test.cluster('keyspace events come from every node, once each', async (deployment) => {
    const { url, redis } = deployment;
    await deployment.configure('notify-keyspace-events', 'E$');
    await withProxy(url, BIG, async (proxy) => {
      const names = Object.keys(fields(30));
      const ends = KEYS.map((key) => `{${key}}end`);
      const events = [...names, ...ends].map((name) => `__keyevent@0__:set ${name}`);
      for (const [protocol, line, others] of [
        [2, 'SUBSCRIBE __keyevent@0__:set', []],
        [3, 'PSUBSCRIBE *', ['news end']],
      ] as const) {
        const listener = proxy.bare();
        await listener.ask(`HELLO ${protocol}`, line);
        await redis.publish('news', 'end');
        for (const name of [...names, ...ends]) await redis.set(name, 1);
        assert.deepEqual(await messagesUntilEnd(listener, 3 + others.length), [...events, ...others].sort());

        await listener.ask(protocol === 2 ? 'UNSUBSCRIBE' : 'PUNSUBSCRIBE');
        const subscribers = () =>
          deployment.onPrimaries((admin) => admin.call('CLIENT', 'LIST', 'TYPE', 'PUBSUB'));
        await until('no node has a subscriber', async () => (await subscribers()).join('') === '');
        assert.deepEqual(await listener.ask('PING'), ['+PONG\r\n']);
      }
    }).finally(() => deployment.configure('notify-keyspace-events', ''));
  });

  test.on(
    () => startCluster({ config: ['cluster-require-full-coverage no'] }),
    "a subscriber is not left with some nodes' events",
    (deployment) =>
      withProxy(deployment.url, BIG, async (proxy) => {
        const listeners = Array.from({ length: 4 }, () => proxy.bare());
        for (const listener of listeners) await listener.ask('PSUBSCRIBE __keyspace@0__:*');
        await deployment.servers[2]!.crash();
        await Promise.all(listeners.map(({ closed }) => closed));
        for (let tries = 0; tries < 12; tries++) {
          const [reply] = await proxy.bare().ask('SUBSCRIBE __keyevent@0__:expired');
          assert.match(reply!, /^-ERR keyshard proxy cannot reach Redis at/);
        }
        assert.match((await proxy.bare().ask('SUBSCRIBE news'))[0]!, /subscribe/);
      }),
  );

  test.cluster('a command that a slot keeps turning away gives TRYAGAIN, and no address', (deployment) =>
    withProxy(deployment.url, BIG, async (proxy) => {
      const finish = await beginSlotMigration(deployment, slotOf(toBytes('stuck')));
      // The node that is to take the slot forgets so, and sends each command back.
      for (const { admin } of deployment.servers) {
        const isImporting = String(await admin.cluster('NODES')).includes('-<-');
        if (isImporting) await admin.call('CLUSTER', 'SETSLOT', slotOf(toBytes('stuck')), 'STABLE');
      }
      const replies = await proxy.bare().ask('GET stuck').finally(finish);
      assert.match(replies[0]!, /^-TRYAGAIN [^:]*$/);
    }),
  );
});
