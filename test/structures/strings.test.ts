import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { buffer as drain } from 'node:stream/consumers';
import { buffer, ChunkedString, json, keyStatus, listKeys, ShardedCounter, ShardedHash } from '../../src';
import { commandsDuring, digest, rejects } from '../support/data';
import { migrationFolder, migrator } from '../support/migrations';
import { startProxy } from '../support/proxy';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const version = (letter: string) => letter.repeat(700_001);

suite('ChunkedString', (test) => {
  test.both('round-trips any size, and a version check saves reading', async (deployment) => {
    const { redis } = deployment;
    const bytes = new ChunkedString(redis, '{a}blob', { codec: buffer() });
    assert.deepEqual(
      [await bytes.get(), await bytes.version(), await bytes.getStream(), await bytes.delete()],
      [null, null, null, false],
    );
    for (const size of [0, 1, 300_000, 300_001, 2_400_000]) {
      const value = randomBytes(size);
      await bytes.set(value);
      assert.ok(value.equals((await bytes.get())!) && (await bytes.strlen()) === size);
    }
    assert.equal((await deployment.keys()).length, 8 + 2);

    const config = new ChunkedString(redis, 'config', { codec: json(), ttlMs: 100_000 });
    await config.set({ text: '值'.repeat(200_000) });
    const first = (await config.getIfChanged(null))!;
    const calls = await commandsDuring(deployment, async () =>
      assert.equal(await config.getIfChanged(first.version), undefined),
    );
    assert.deepEqual([first.value, calls.getrange], [{ text: '值'.repeat(200_000) }, undefined]);
    await config.set(1);
    assert.equal((await config.getIfChanged(first.version))!.value, 1);
    for (const key of await deployment.keys('config*')) assert.ok((await redis.ttl(key)) > 90, key);
    assert.deepEqual(
      (await listKeys(redis)).map(({ type, shards }: any) => [type, shards]),
      [
        ['chunked string', 1],
        ['chunked string', 8],
      ],
    );
    await Promise.all([bytes.delete(), config.delete()]);
    assert.deepEqual(await deployment.keys(), []);
  });

  test.both(
    'a reader gets one whole version, through writes and the migration in both directions',
    async (deployment) => {
      const { redis } = deployment;
      await redis.set('blob', version('a'));
      const migrations = migrator(redis, migrationFolder("chunkString({ key: 'blob' })"));
      let [isOver, last] = [false, 'a'];
      const read = async (blob: ChunkedString) => {
        while (!isOver) await blob.get().then((value) => assert.ok(value === version(value![0]!)));
      };
      const write = async (blob: ChunkedString) => {
        for (const letter of 'bcdefghijklm') await blob.set(version((last = letter)));
      };
      const readers = [1, 2].map(() => read(new ChunkedString(deployment.connect(), 'blob')));
      await Promise.all([migrations.up(), write(new ChunkedString(deployment.connect(), 'blob'))]);
      await assert.rejects(redis.get('blob'), /WRONGTYPE/);
      await Promise.all([migrations.down(), write(new ChunkedString(deployment.connect(), 'blob'))]);
      isOver = true;
      await Promise.all(readers);
      assert.ok((await redis.get('blob')) === version(last));
    },
  );

  test.standalone(
    'a migration halted at any step loses nothing, keeps the TTL and can be resumed',
    async (deployment) => {
      const { redis } = deployment;
      await redis.set('blob', version('a'), 'EX', 1000);
      await new ShardedHash(redis, 'blob:sharded', { shards: 2 }).hset('f', 'v');
      const [blob, dir] = [
        new ChunkedString(redis, 'blob'),
        migrationFolder("chunkString({ match: 'blob*', minSize: 1 })"),
      ];
      const halted = new Stepper(deployment.connect(), (client) => migrator(client, dir).up());
      await halted.stepUntil(
        async () => (
          assert.ok((await blob.get()) === version('a')),
          (await deployment.keys('*chunk.*')).length === 3
        ),
      );
      await redis.del(await deployment.keys('*:lock'));
      await migrator(redis, dir).up();
      await assert.rejects(halted.finish());
      assert.deepEqual(
        [
          (await keyStatus(redis, 'blob')).shards,
          (await blob.get()) === version('a'),
          (await redis.ttl('blob')) > 900,
          await redis.type('blob:sharded'),
        ],
        [3, true, true, 'string'],
      );
      await migrator(redis, dir).down();
      assert.deepEqual([await redis.strlen('blob'), (await redis.ttl('blob')) > 900], [700_001, true]);
    },
  );

  test.standalone(
    'a slow stream keeps its version, and a dead writer or a raw DEL leaves nothing',
    async (deployment) => {
      const { redis } = deployment;
      const blob = new ChunkedString(redis, 'blob', { graceMs: 1500 });
      await blob.setStream([version('a').slice(0, 5), Buffer.from(version('a').slice(5))]);
      const stream = (await blob.getStream())!;
      await blob.set('new');
      const graceOverAt = performance.now() + 1800;
      await until('the grace has passed', () => performance.now() > graceOverAt);
      assert.ok(String(await drain(stream)) === version('a'));
      const patient = new ChunkedString(redis, 'blob');
      const last = (await patient.getStream())!;
      await patient.set('new').then(() => drain(last));
      await until(
        'finished readers have freed their versions',
        async () => (await deployment.keys()).length === 3,
      );
      await assert.rejects(blob.setStream(createReadStream('/no/such/file')), /ENOENT/);

      const dying = function* () {
        yield version('x');
        throw new Error('the source broke');
      };
      await assert.rejects(blob.setStream(dying()), /the source broke/);
      assert.equal(await blob.get(), 'new');
      await redis.del('blob');
      assert.equal(await blob.get(), null);
      await until('nothing is left', async () => (await deployment.keys()).length === 0);
    },
  );

  test.standalone(
    'a missing chunk or another type is an error, never part of a value',
    async (deployment) => {
      const { redis } = deployment;
      const blob = new ChunkedString(redis, 'blob');
      await blob.set(version('a'));
      await redis.del((await deployment.keys('*chunk.*.1'))[0]!);
      await rejects(blob.get(), 'VERSION_GONE', /set it again/);
      await new ShardedHash(redis, 'sharded', { shards: 2 }).hset('f', 'v');
      await rejects(new ChunkedString(redis, 'sharded').set('x'), 'WRONG_TYPE');
      await redis.rpush('list', 'keep');
      for (const call of ['get', 'delete', 'set'] as const)
        await rejects(new ChunkedString(redis, 'list')[call]('x'), 'WRONG_TYPE');
      await rejects(blob.set({} as any), 'INVALID_VALUE');
    },
  );
});

suite('ShardedCounter', (test) => {
  test.cluster('spreads over the primaries, never oversells, and sells the last one', async (deployment) => {
    const { redis } = deployment;
    const counters = [{}, { buckets: 9 }, {}].map(
      (options) => new ShardedCounter(deployment.connect(), 'stock', options),
    );
    assert.deepEqual(
      [await counters[1]!.take(), await counters[1]!.total(), await deployment.keys()],
      [false, 0, []],
    );
    await redis.set('stock', 10);
    await counters[0]!.add(90);
    assert.deepEqual(
      await deployment.onPrimaries(
        async (admin) => (await admin.keys('stock*')).filter((key) => /^stock$|bucket/.test(key)).length,
      ),
      [1, 1, 1],
    );

    const takes = await Promise.all(Array.from({ length: 300 }, (_, at) => counters[at % 3]!.take()));
    assert.deepEqual([takes.filter(Boolean).length, await counters[1]!.total()], [100, 0]);
    for (let round = 0; round < 10; round++)
      assert.equal(await counters[0]!.add().then(() => counters[1]!.take()), true);

    await counters[0]!.add(9);
    assert.deepEqual(
      [await counters[1]!.take(10), await counters[1]!.take(8), await counters[1]!.total()],
      [false, true, 1],
    );
    await counters[0]!.add(29);
    const sold = (
      await Promise.all(Array.from({ length: 20 }, (_, at) => counters[at % 3]!.take(11)))
    ).filter(Boolean).length;
    assert.ok(sold <= 2 && (await counters[0]!.total()) === 30 - sold * 11);
    await counters[0]!.clear();
    assert.equal(await counters[2]!.total(), 0);
  });

  test.standalone('a take or an add that ioredis resends applies once', async (deployment) => {
    const proxy = await startProxy(deployment.site.ports[0]!);
    const counter = new ShardedCounter(
      deployment.connect({ port: proxy.port, retryStrategy: () => 1 }),
      'stock',
    );
    for (const [at, call] of [() => counter.add(5), () => counter.take(2), () => counter.take(3)].entries()) {
      proxy.losesReplyTo = (request) => proxy.repliesLost === at && request.includes(':once.');
      assert.notEqual(await call(), false);
      assert.deepEqual([proxy.repliesLost, await counter.total()], [at + 1, [5, 3, 0][at]]);
    }
    proxy.close();
  });

  test.standalone('refuses bad amounts, and a key that is no count', async (deployment) => {
    const { redis } = deployment;
    await redis.mset('text', 'keep', 'debt', -5);
    const before = await digest(deployment);
    const counter = new ShardedCounter(redis, 'stock');
    for (const amount of [-1, 1.5, NaN])
      for (const call of ['add', 'take'] as const) await rejects(counter[call](amount), 'INVALID_ARGUMENT');
    for (const call of ['add', 'total', 'clear'] as const)
      await rejects(new ShardedCounter(redis, 'text')[call](), 'INVALID_VALUE');
    await rejects(new ShardedCounter(redis, 'debt', { buckets: 2 }).add(4), 'INVALID_VALUE');
    assert.deepEqual(await digest(deployment), before);
  });
});
