import assert from 'node:assert/strict';
import type { Redis } from 'ioredis';
import { BoundedList, ChunkedString, ShardedCounter, ShardedHash, SplitObject } from '../../src';
import { KeyNames } from '../../src/layout/names';
import type { Bytes } from '../../src/redis/bytes';
import { storeOver } from '../formats/contents';
import { collect, rejects } from '../support/data';
import { type Deployment, replicaInSync, startStandalone } from '../support/deployment';
import { HOST } from '../support/server';
import { suite } from '../support/suite';
import { until } from '../support/wait';

interface Pair {
  primary: Redis;
  replica: Redis;
  /** Waits until the replica has all that was written so far. */
  replicated: () => Promise<void>;
}

function withReplica(body: (pair: Pair) => Promise<void>) {
  return async (deployment: Deployment) => {
    await deployment.configure('repl-diskless-sync-delay', 0);
    const follower = await startStandalone([`replicaof ${HOST} ${deployment.site.ports[0]}`]);
    try {
      await replicaInSync(follower.servers[0]!);
      const primary = deployment.redis;
      await until('it counts as a replica', async () => (await primary.info()).includes('state=online'));
      await body({ primary, replica: follower.redis, replicated: () => deployment.replicated() });
    } finally {
      await follower.stop();
    }
  };
}

/** Runs `meanwhile` before each of the client's next `times` reads of a first chunk. */
function beforeFirstChunk(client: Redis, times: number, meanwhile: () => Promise<unknown>) {
  const send = client.sendCommand.bind(client);
  let left = times;
  client.sendCommand = (command) => {
    if (command.name.toUpperCase() !== 'GETRANGE' || left === 0) return send(command);
    left--;
    void meanwhile().then(() => send(command));
    return command.promise;
  };
}

const BIG = 'x'.repeat(700_000);

suite('wrappers on a replica', (test) => {
  const onReplica = (name: string, body: (pair: Pair) => Promise<void>) =>
    test.on(startStandalone, name, withReplica(body));

  onReplica('a ChunkedString is read in each of its forms', async ({ primary, replica, replicated }) => {
    const store = storeOver({});
    await new ChunkedString(primary, 'chunked', { ttlMs: 600_000 }).set(BIG);
    await new ChunkedString(primary, 'stored', { store }).set(BIG);
    await primary.set('plain', BIG);
    await new ChunkedString(primary, 'deleted').set(BIG);
    await primary.del('deleted');
    await replicated();

    for (const key of ['chunked', 'stored', 'plain']) {
      const text = new ChunkedString(replica, key, { store });
      assert.equal(await text.get(), BIG);
      assert.equal(await text.strlen(), BIG.length);
      assert.equal(await text.version(), await new ChunkedString(primary, key, { store }).version());
      const pieces = await collect<Buffer>((await text.getStream())!);
      assert.equal(Buffer.concat(pieces).toString(), BIG);
    }
    assert.equal(await new ChunkedString(replica, 'deleted').get(), null);
    await rejects(new ChunkedString(replica, 'chunked').set('new'), 'REDIS_ERROR', /READONLY/);
  });

  onReplica('a ChunkedString that is replaced during a read', async ({ primary, replica, replicated }) => {
    const writer = new ChunkedString(primary, 'text');
    const reader = new ChunkedString(replica, 'text');
    let version = 0;
    const replace = async () => {
      version++;
      await writer.set(`version ${version}`);
      await replicated();
    };
    await replace();

    beforeFirstChunk(replica, 2, replace);
    assert.equal(await reader.get(), 'version 3');

    const stream = await reader.getStream();
    await replace();
    await rejects(collect(stream!), 'VERSION_GONE');

    beforeFirstChunk(replica, Infinity, replace);
    await rejects(reader.get(), 'VERSION_GONE');
  });

  onReplica('a SplitObject is read in each of its forms', async ({ primary, replica, replicated }) => {
    const product = { price: '5', deal: 'half', title: 'Tea' };
    const productsOn = (redis: Redis) =>
      new SplitObject<typeof product, 'price', { promotion: { fields: ['deal'] } }>(redis, 'product', {
        hot: ['price'],
        parts: { promotion: { fields: ['deal'] } },
      });
    for (const id of ['split', 'expiring', 'deleted']) await productsOn(primary).set(id, product);
    await primary.pexpire('product:expiring', 600_000);
    await primary.del('product:deleted');
    await primary.set('product:json', JSON.stringify(product));
    await primary.hset('product:hash', product);
    await replicated();

    const products = productsOn(replica);
    for (const id of ['split', 'expiring', 'json', 'hash']) {
      assert.deepEqual(await products.get(id), product);
      assert.deepEqual(await products.getHot(id), { price: '5' });
      assert.deepEqual(await products.getPart(id, 'promotion'), { deal: 'half' });
      assert.equal((await products.pttl(id)) > 0, id === 'expiring');
    }
    assert.deepEqual(await products.getMany(['deleted', 'split', 'absent']), [null, product, null]);
  });

  onReplica('a ShardedCounter is counted in each of its states', async ({ primary, replica, replicated }) => {
    const companion = (key: string, suffix: string, slot?: number) =>
      new KeyNames(key as Bytes).companion(suffix, slot);
    await new ShardedCounter(primary, 'single', { buckets: 1 }).add(10);
    for (const key of ['spread', 'deleted', 'replaced', 'evicted']) {
      await new ShardedCounter(primary, key, { buckets: 3, cache: true }).add(10);
    }
    await primary.del('deleted', companion('evicted', 'counter'));
    await primary.set('replaced', 7);
    // As 0.2.0 stored it.
    const slots = [new KeyNames('old' as Bytes).slot, 7000];
    await primary.set(companion('old', 'counter'), JSON.stringify({ format: 1, slots }));
    await primary.mset('old', 4, companion('old', 'bucket.1', 7000), 5);
    await replicated();

    const totals = { single: 10, spread: 10, deleted: 0, replaced: 7, evicted: 0, old: 9, absent: 0 };
    for (const [key, total] of Object.entries(totals)) {
      assert.equal(await new ShardedCounter(replica, key).total(), total, key);
    }
  });

  onReplica('an emptied sharded key is absent to a read', async ({ primary, replica, replicated }) => {
    const key = 'product:1';
    const hash = new ShardedHash(primary, key, { shards: 4 });
    const list = new BoundedList(replica, key, { max: 2 });
    const text = new ChunkedString(replica, key);
    const products = new SplitObject<{ price: string }, 'price'>(replica, 'product', { hot: ['price'] });
    const reads: [read: () => Promise<unknown>, ifAbsent: unknown][] = [
      [() => list.llen(), 0],
      [() => list.lrange(0, -1), []],
      [() => text.get(), null],
      [() => text.version(), null],
      [() => text.strlen(), 0],
      [() => text.getStream(), null],
      [() => products.get(1), null],
      [() => products.getHot(1), null],
      [() => new ShardedCounter(replica, key).total(), 0],
    ];
    await hash.hset('field', 'value');
    await replicated();
    for (const [read] of reads) await rejects(read(), 'WRONG_TYPE');

    await hash.hdel('field');
    await replicated();
    for (const [read, ifAbsent] of reads) assert.deepEqual(await read(), ifAbsent, String(read));
    await assert.rejects(text.set('new'), /READONLY/);
  });

  onReplica('a BoundedList is read', async ({ primary, replica, replicated }) => {
    await primary.lpush('feed', 'a', 'b', 'c');
    await replicated();
    const feed = new BoundedList(replica, 'feed', { max: 2 });
    assert.deepEqual(await feed.lrange(0, -1), ['c', 'b']);
    assert.equal(await feed.lindex(-1), 'b');
    assert.equal(await feed.llen(), 2);
  });
});
