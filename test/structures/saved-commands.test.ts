import assert from 'node:assert/strict';
import { buffer, ChunkedString, json, ShardedSet } from '../../src';
import { storeOver } from '../formats/contents';
import { commandsDuring } from '../support/data';
import { replicaInSync, startStandalone } from '../support/deployment';
import { migrationFolder, migrator } from '../support/migrations';
import { HOST } from '../support/server';
import { suite } from '../support/suite';
import { until } from '../support/wait';

suite('commands that wrappers do without', (test) => {
  test.standalone('a pop asks for the deadline only if its codec can fail', async (deployment) => {
    const { redis } = deployment;
    await redis.sadd('members', 1, 2, 3, 4);
    const binary = new ShardedSet(redis, 'members', { codec: buffer() });
    const parsed = new ShardedSet(redis, 'members', { codec: json() });
    await binary.spop();
    assert.equal((await commandsDuring(deployment, () => binary.spop())).pexpiretime, undefined);
    assert.equal((await commandsDuring(deployment, () => parsed.spop())).pexpiretime, 1);
  });

  test.on(startStandalone, "a store's cleanup waits for the replicas once for a page", async (deployment) => {
    const { redis, site } = deployment;
    const files = {};
    const store = storeOver(files);
    Object.assign(globalThis, { pagedStore: store });
    const folder = migrationFolder("chunkString({ key: 'blob', store: globalThis.pagedStore })");
    const migrations = migrator(redis, folder);
    await redis.set('blob', 'old');
    await migrations.up();
    const value = new ChunkedString(redis, 'blob', { store, graceMs: 600_000 });
    for (let version = 1; version <= 130; version++) await value.set(`version ${version}`);
    assert.equal(Object.keys(files).length, 131);

    await deployment.configure('repl-diskless-sync-delay', 0);
    const follower = await startStandalone([`replicaof ${HOST} ${site.ports[0]}`]);
    try {
      await replicaInSync(follower.servers[0]!);
      await until('it counts as a replica', async () => (await redis.info()).includes('state=online'));
      const { wait } = await commandsDuring(deployment, () => migrations.cleanup());
      // A barrier's connection waits once more when it is new.
      assert.ok(wait === 2 || wait === 3, `${wait} waits for two pages`);
      assert.equal(Object.keys(files).length, 1);
      assert.equal(await value.get(), 'version 130');
    } finally {
      await follower.stop();
    }
  });
});
