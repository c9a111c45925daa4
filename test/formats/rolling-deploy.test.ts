import assert from 'node:assert/strict';
import { ChunkedString, maintain, ShardedCounter, ShardedHash, SplitObject } from '../../src';
import { StoredKey } from '../../src/layout/stored-key';
import { collectForDays, expiringPieces, leftovers } from '../support/collecting';
import { fields, fillHash, manifestOf } from '../support/data';
import { migrationFolder, migrator } from '../support/migrations';
import { release020 } from '../support/old-release';
import { skip, suite } from '../support/suite';
import { until } from '../support/wait';

suite('beside a client of 0.2.0', (test) => {
  const old = release020();
  if (!old) {
    skip('beside a client of 0.2.0', 'the commit of that release');
    return;
  }

  test.both('both share a hash that it made, whose shards lose their TTL for good', async (deployment) => {
    const { redis } = deployment;
    const model = await fillHash(redis, 'h', 300);
    await redis.expire('h', 1000);
    await old.splitKey(deployment.connect(), 'h', { shards: 4, allowDirectCalls: true });
    assert.ok((await expiringPieces(deployment)).length >= 8);

    const clients = [
      new old.ShardedHash(deployment.connect(), 'h'),
      new ShardedHash(deployment.connect(), 'h'),
    ];
    for (let call = 0; call < 200; call++) {
      const [writer, reader] = call % 2 ? clients : clients.toReversed();
      model[`f${call}`] = `new${call}`;
      assert.deepEqual(
        [await writer.hset(`f${call}`, `new${call}`), await writer.expire(1000 + 100 * call)],
        [0, 1],
      );
      assert.equal(await reader.hget(`f${call}`), `new${call}`);
    }
    assert.deepEqual(
      [await expiringPieces(deployment), (await manifestOf(redis, 'h')).horizon.at],
      [[], 'held'],
    );
    for (const client of clients) assert.deepEqual(await client.hgetall(), model);
  });

  test.both(
    'each follows the other through deletions, renames and changes of the TTL',
    async (deployment) => {
      const clients = [old.ShardedHash, ShardedHash].map((Wrapper) => {
        const client = deployment.connect();
        return (key: string) => new Wrapper(client, key, { shards: 3 });
      });
      for (const [one, other] of [clients, clients.toReversed()] as any) {
        await one('{k}a').hset(fields(30));
        await other('{k}a').expire(100);
        await one('{k}a').persist();
        await other('{k}a').rename('{k}b');
        assert.deepEqual(
          [await one('{k}b').hgetall(), await one('{k}b').ttl(), await one('{k}a').hlen()],
          [fields(30), -1, 0],
        );
        await one('{k}b').expire(100);
        await other('{k}b').del();
        await one('{k}b').hset('again', 1);
        assert.deepEqual([await other('{k}b').hgetall(), await other('{k}b').ttl()], [{ again: '1' }, -1]);
        await one('{k}b').del();
      }
      await collectForDays(deployment.redis);
      assert.deepEqual(await leftovers(deployment), []);
    },
  );

  test.both(
    'its objects, strings and counters are shared, and then kept and collected',
    async (deployment) => {
      const { redis } = deployment;
      const open = (release: any) => {
        const client = deployment.connect();
        const parts = { deal: { fields: ['deal'], ttlMs: 500_000 } };
        return {
          objects: new release.SplitObject(client, 'p', { hot: ['n'], parts, ttlMs: 50_000 }),
          text: new release.ChunkedString(client, 'text', { ttlMs: 50_000 }),
          counter: new release.ShardedCounter(client, 'stock', { buckets: 3 }),
        };
      };
      const [before, after] = [open(old), open({ SplitObject, ChunkedString, ShardedCounter })];
      await Promise.all([
        before.objects.set(1, { n: 0, deal: 5 }),
        before.text.set('x'.repeat(700_000)),
        before.counter.add(30),
      ]);
      for (const [at, { objects, text, counter }] of [after, before, after].entries()) {
        assert.deepEqual(
          [await objects.increment(1, 'n'), await text.strlen(), await counter.take(), await counter.total()],
          [at + 1, 700_000, true, 29 - at],
        );
      }
      const [ownTtl, ...others] = await expiringPieces(deployment);
      assert.deepEqual(
        [ownTtl!.endsWith('part.deal'), (await redis.ttl(ownTtl!)) > 490, others],
        [true, true, []],
      );

      for (const key of ['p:1', 'text']) await redis.pexpire(key, 1);
      await until('they have expired', async () => (await redis.exists('text')) === 0);
      await collectForDays(redis);
      assert.deepEqual(
        (await leftovers(deployment)).filter((key) => !/stock|index/.test(key)),
        [],
      );
    },
  );

  test.both('maintain takes the TTL off the idle keys that it made, and lists them', async (deployment) => {
    const { redis } = deployment;
    const dir = migrationFolder(
      `shardHash({ match: 'cart:*', minSize: 50, shards: 4 })`,
      `splitObjects({ prefix: 'p', hot: ['n'] })`,
      `chunkString({ match: 'text:*' })`,
    );
    await migrator(redis, dir).up();
    const client = deployment.connect();
    const cart = new old.ShardedHash(client, 'cart:1', { shards: 4 });
    await Promise.all([cart.hset(fields(60)), cart.expire(600)]);
    await new old.SplitObject(client, 'p', { hot: ['n'], ttlMs: 600_000 }).set(1, { n: 1 });
    await new old.ChunkedString(client, 'text:1', { ttlMs: 600_000 }).set('x');
    assert.equal((await expiringPieces(deployment)).length, 8 + 2 + 2);
    await maintain(redis, { dir });
    assert.deepEqual(await expiringPieces(deployment), []);

    for (const key of ['cart:1', 'p:1', 'text:1']) await redis.del(key);
    await collectForDays(redis);
    assert.deepEqual(
      (await leftovers(deployment)).filter((key) => !/^keyshard:|:form$/.test(key)),
      [],
    );
  });

  test.standalone(
    'a key whose shards had begun to expire is gone, and is not served in part',
    async (deployment) => {
      const { redis } = deployment;
      const hash = new old.ShardedHash(deployment.connect(), 'h', { shards: 4 });
      await Promise.all([hash.hset(fields(50)), hash.expire(100)]);
      // As after a raw PERSIST that no client noticed in time.
      const { names } = StoredKey.of(redis, 'h');
      const manifest = JSON.parse((await redis.get(names.manifest))!);
      Object.assign(manifest.horizon, { at: Date.now() - 1, safeUntil: Date.now() - 1 });
      await redis.set('h', `keyshard:fence ${JSON.stringify(manifest)}`);
      await redis.del(names.manifest, names.shard(manifest.home, 1).data);
      assert.deepEqual([await new ShardedHash(redis, 'h').hgetall(), await redis.exists('h')], [{}, 0]);
    },
  );
});
