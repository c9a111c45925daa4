import assert from 'node:assert/strict';
import { diagnoseKey, ShardedHash, ShardedSet } from '../../src';
import { Outage } from '../../src/protocol/collector/replica-wait';
import { collectForDays, dataLeft, isIndex, leftovers, neverCollecting } from '../support/collecting';
import { commandsDuring, fields, fillHash, halfSplit, heldSplit } from '../support/data';
import { type Deployment, startCluster, startStandalone } from '../support/deployment';
import type { Server } from '../support/server';
import { suite } from '../support/suite';
import { until } from '../support/wait';

/** Takes one node back to how it was before `work`, as a failover to a replica that lagged would. The index is spared. */
async function losingOn(deployment: Deployment, node: number, work: (client: any) => Promise<unknown>) {
  const { admin } = deployment.servers[node]!;
  const keys = async () => (await admin.keys('*')).filter((key) => !isIndex(key));
  const save = async (key: string) =>
    [key, await admin.pexpiretime(key), await admin.dumpBuffer(key)] as const;
  const saved = await Promise.all((await keys()).map(save));
  // With such a replica the collector would not get past its barrier.
  const client = neverCollecting(deployment.connect());
  await work(client);
  client.disconnect();
  for (const key of await keys()) await admin.del(key);
  for (const [key, at, value] of saved) if (value) await admin.restore(key, Math.max(0, at), value, 'ABSTTL');
}

const [A, B, C] = ['{k}a', '{k}b', '{k}c'] as const;
const BEFORE = [fields(60), { old: '1' }, {}];

const SWITCHES: Record<
  string,
  [work: (open: (key: string) => ShardedHash) => Promise<unknown>, after: object[]]
> = {
  'a deletion': [(open) => open(A).del(), [{}, { old: '1' }, {}]],
  'a rename over another key': [(open) => open(A).rename(B), [{}, fields(60), {}]],
  'two renames': [
    (open) =>
      open(A)
        .rename(C)
        .then(() => open(C).rename(B)),
    [{}, fields(60), {}],
  ],
  'a rename and a deletion': [
    (open) =>
      open(A)
        .rename(C)
        .then(() => open(C).del()),
    [{}, { old: '1' }, {}],
  ],
  'a TTL that is cut short and lifted': [
    (open) =>
      open(A)
        .pexpire(1900)
        .then(() => open(A).persist()),
    BEFORE,
  ],
};

async function nodeOfKey(deployment: Deployment) {
  const found = await Promise.all(deployment.servers.map(({ admin }) => admin.keys(A)));
  return found.findIndex((keys) => keys.length > 0);
}

suite('a failover that loses part of a switch', (test) => {
  for (const [name, [work, after]] of Object.entries(SWITCHES)) {
    test.cluster(`${name} is undone or stands, and no key is left in part`, async (deployment) => {
      for (const node of [0, 1, 2]) {
        await deployment.reset();
        const { redis } = deployment;
        await new ShardedHash(redis, A, { shards: 6 }).hset(fields(60));
        await new ShardedHash(redis, B, { shards: 6 }).hset('old', 1);
        // A deletion has freed the shards on the other nodes, so it is repeated.
        const isUndone = node === (await nodeOfKey(deployment)) && !name.includes('deletion');
        await losingOn(deployment, node, (client) => work((key) => new ShardedHash(client, key)));

        const hashes = [A, B, C].map((key) => new ShardedHash(deployment.connect(), key));
        const read = () => Promise.all(hashes.map((hash) => hash.hgetall()));
        assert.deepEqual(await read(), isUndone ? BEFORE : after, `node ${node}`);
        await collectForDays(redis);
        assert.deepEqual(await read(), isUndone ? BEFORE : after, `node ${node}, after collection`);
        for (const key of isUndone ? [A, B] : [B]) assert.equal((await diagnoseKey(redis, key)).damage, null);
        for (const hash of hashes) await hash.del();
        await collectForDays(redis, 7);
        assert.deepEqual(await leftovers(deployment), [], `node ${node}`);
      }
    });
  }

  test.cluster('a deletion during a move is repeated', async (deployment) => {
    await fillHash(deployment.redis, A, 700);
    await halfSplit(deployment, A, 6);
    await losingOn(deployment, await nodeOfKey(deployment), (client) => new ShardedHash(client, A).del());
    assert.deepEqual(await new ShardedHash(deployment.connect(), A).hgetall(), {});
    await collectForDays(deployment.redis);
    assert.deepEqual(await leftovers(deployment), []);
  });
});

/** Deletes, renames, shortens and empties a key. */
async function switchEveryWay(client: any) {
  const [a, b] = [A, B].map((key) => new ShardedSet(client, key, { shards: 6 })) as [ShardedSet, ShardedSet];
  await a.sadd('m').then(() => a.del());
  await a.sadd('m').then(() => a.rename(B));
  await b.pexpire(1900).then(() => b.expire(600));
  assert.deepEqual([await b.srem('m'), await client.exists(B)], [1, 0]);
}

suite('a failover that loses the start of a move', (test) => {
  test.cluster(
    'a removal that empties a shard ends, though other shards refuse the manifest',
    async (deployment) => {
      const { redis } = deployment;
      const hash = new ShardedHash(redis, A, { shards: 6 });
      await hash.hset(fields(60));
      await hash.expire(600);
      const node = await nodeOfKey(deployment);
      await losingOn(deployment, node, async () => {
        const runner = await heldSplit(deployment, A, 2);
        await runner.stepUntil(async () => (await deployment.keys('*:frozen')).length >= 4);
      });
      const outcomes = await Promise.all(
        Object.keys(fields(60)).map((field) => hash.hdel(field).catch((error) => error.code)),
      );
      assert.deepEqual(new Set(outcomes), new Set([1, 'LAYOUT_DAMAGED']));
    },
  );
});

suite('no caller waits for a disk or a replica', (test) => {
  test('the collector gives up on a replica only after ten minutes of failures in a row', () => {
    const outage = new Outage();
    const minutes = [0, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31];
    assert.deepEqual(
      minutes.filter((minute) => outage.isLongAfterFailure(minute * 60_000)),
      [30, 31],
    );
  });

  test.newer(
    'Redis 8',
    'on one server, nothing waits at all',
    async (deployment) => {
      const { wait, waitaof } = await commandsDuring(deployment, () => switchEveryWay(deployment.redis));
      assert.deepEqual([wait, waitaof, await dataLeft(deployment)], [undefined, undefined, []]);
    },
    (binary) => startStandalone(['appendonly yes'], binary),
  );

  const absences: Record<string, (replica: Server) => Promise<() => unknown>> = {
    'is stuck': ({ process }) => {
      process.kill('SIGSTOP');
      return Promise.resolve(() => process.kill('SIGCONT'));
    },
    'has lost its link': async ({ admin }) => {
      await admin.config('SET', 'masterauth', 'cut off');
      await admin.call('CLIENT', 'KILL', 'TYPE', 'master');
      return () => admin.config('SET', 'masterauth', '');
    },
  };
  for (const [absence, begin] of Object.entries(absences)) {
    test.on(
      () => startCluster({ replicas: true, config: ['cluster-node-timeout 60000'] }),
      `on a cluster the calls end while a replica ${absence}, and only a replaced key's data waits for it`,
      async (deployment) => {
        const client = deployment.connect();
        const primaries = deployment.servers.slice(0, 3);
        const open = (name: string) => new ShardedHash(client, `{big}${name}`, { shards: 6 });
        const withData = async (name: string) => {
          const hashes = primaries.map(({ admin }) =>
            admin.scan(0, 'MATCH', `*{big}${name}*`, 'COUNT', 1e4, 'TYPE', 'hash'),
          );
          return (await Promise.all(hashes)).flatMap(([, keys]) => keys);
        };
        for (const name of ['deleted', 'replaced', 'renamed']) await open(name).hset(fields(60));
        const listsEveryReplica = async ({ admin }: Server) =>
          (await admin.cluster('SLOTS')).every((range) => range.length === 4);
        for (const primary of primaries)
          await until('the replicas are announced', () => listsEveryReplica(primary), 30_000);
        const end = await begin(deployment.servers[3]!);
        try {
          await open('deleted').del();
          assert.deepEqual(await withData('deleted'), []);
          await open('renamed').rename('{big}replaced');
          await switchEveryWay(client);
          // The collector is the one that waits. Its WAIT gives up after a while, and only calls make it try again.
          const isWaitBlocked = async () => {
            await open('replaced').hlen();
            return Number(await primaries[0]!.info('blocked_clients')) > 0;
          };
          await until('a WAIT is blocked', isWaitBlocked, 60_000);
          assert.equal((await withData('replaced')).filter((key) => key.endsWith(':frozen')).length, 6);
        } finally {
          await end();
        }
        await open('replaced').del();
        const isFreed = async () => (
          await open('replaced').hlen(),
          (await dataLeft(deployment)).length === 0
        );
        await until('the data is freed', isFreed, 30_000);
      },
    );
  }
});
