import assert from 'node:assert/strict';
import { keyStatus, scanKeys, ShardedHash } from '../../src';
import { cli, startProcess } from '../support/cli';
import { fillHash, split } from '../support/data';
import { type Deployment, startCluster } from '../support/deployment';
import { redisCli } from '../support/other-clients';
import { freePort, HOST, Server } from '../support/server';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const BIG = '{t}big';
const SMALL = ['{t}plain', "{t}it's $(true) 值", Buffer.from([0x7b, 0x74, 0x7d, 0xff, 0x0a, 0x5c])];

/** Runs lines in a shell, as an operator who pastes them. */
async function paste(lines: string[]) {
  const { command, env } = redisCli();
  const script = [`redis-cli() { command '${command}' "$@"; }`, ...lines].join('\n');
  const { stdout, stderr } = await startProcess('bash', ['-c', script], { env }).result;
  assert.match(stdout + stderr, /^((OK|1)\n)+$/);
}

/** A node that owns no slot yet, as in most rebalances. */
async function addNode(deployment: Deployment) {
  const node = await Server.start(async () => ['cluster-enabled yes', `cluster-port ${await freePort()}`]);
  const [, busPort] = await node.admin.config('GET', 'cluster-port');
  const id = await node.admin.cluster('MYID');
  for (const { admin } of deployment.servers) await admin.call('CLUSTER', 'MEET', HOST, node.port, busPort!);
  for (const { admin } of deployment.servers) {
    await until('the node is known', async () => String(await admin.cluster('NODES')).includes(id));
  }
  await until('the node is up', async () => /cluster_slots_ok:16384/.test(await node.admin.cluster('INFO')));
  await until('it serves', async () => (await node.admin.cluster('INFO')).includes('cluster_state:ok'));
  deployment.servers.push(node);
  return node;
}

/** Opens the slot of the keys, towards `to`. */
async function openSlot(deployment: Deployment, to: Server) {
  const slot = await deployment.redis.cluster('KEYSLOT', BIG);
  const counts = await Promise.all(
    deployment.servers.map(({ admin }) => admin.cluster('COUNTKEYSINSLOT', slot)),
  );
  const from = deployment.servers[counts.findIndex((count) => count > 0)]!;
  await to.admin.call('CLUSTER', 'SETSLOT', slot, 'IMPORTING', await from.admin.cluster('MYID'));
  await from.admin.call('CLUSTER', 'SETSLOT', slot, 'MIGRATING', await to.admin.cluster('MYID'));
  const migrate = (key: string | Buffer, timeoutMs: number) =>
    from.admin.call('MIGRATE', HOST, to.port, key, 0, timeoutMs);
  return { slot, from, migrate };
}

suite('a rebalance that is stuck on a big key', (test) => {
  test.on(
    startCluster,
    'is named at once, and its commands let the split and the rebalance go through',
    async (deployment) => {
      const { redis, url } = deployment;
      const contents = await fillHash(redis, BIG, 40_000);
      for (const key of SMALL) await redis.set(key, 'small');
      await fillHash(redis, '{t}sharded', 100);
      await split(redis, '{t}sharded', 3);
      const to = await addNode(deployment);
      const { slot, from, migrate } = await openSlot(deployment, to);
      for (const key of SMALL) await migrate(key, 5000);
      // The big key arrives, but its reply comes too late, so both nodes have it.
      await to.admin.call('CLIENT', 'PAUSE', 300, 'WRITE');
      await assert.rejects(migrate(BIG, 50), /IOERR/);
      await from.admin.call('MIGRATE', HOST, to.port, BIG, 0, 5000, 'COPY', 'REPLACE');

      const [splitting, scanning] = await Promise.all([
        cli(url, 'split', BIG, '--shards', 16, '--yes'),
        cli(url, 'scan'),
      ]);
      assert.equal(splitting.code, 1);
      const [problem, ...commands] = splitting.stderr.trimEnd().split('\n');
      assert.match(
        problem!,
        new RegExp(`Slot ${slot} is half moved.*biggest key left in it is "\\{t\\}big"`),
      );
      assert.deepEqual([scanning.code, scanning.stderr.trimEnd().split('\n').slice(1)], [1, commands]);
      assert.equal(await from.info('errorstat_TRYAGAIN'), undefined);

      await paste(commands);
      assert.equal(await to.admin.dbsize(), 0);
      assert.deepEqual(await deployment.connect().mget(SMALL), ['small', 'small', 'small']);
      assert.equal((await scanKeys(redis)).bigKeys[0]!.key, BIG);

      const { stdout } = await cli(url, 'split', BIG, '--shards', 16, '--yes', '--allow-direct-calls');
      assert.match(stdout, /Done[^]*the old copy can block a rebalance/);
      await openSlot(deployment, to);
      const blocked = await scanKeys(redis).catch((error) => error);
      assert.match(blocked.message, /an old copy of "\{t\}big".*keyshard cleanup/);
      await paste(blocked.commands);
      await cli(url, 'cleanup', BIG, '--yes');

      await openSlot(deployment, to);
      const left = (await from.admin.callBuffer('CLUSTER', 'GETKEYSINSLOT', slot, 1000)) as Buffer[];
      for (const key of left) await migrate(key, 5000);
      const id = await to.admin.cluster('MYID');
      for (const { admin } of [to, ...deployment.servers])
        await admin.call('CLUSTER', 'SETSLOT', slot, 'NODE', id);
      assert.deepEqual(await new ShardedHash(deployment.connect(), BIG).hgetall(), contents);
      assert.equal((await keyStatus(deployment.connect(), BIG)).shards, 16);
    },
  );
});
