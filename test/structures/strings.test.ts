import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { PassThrough } from 'node:stream';
import { buffer as drain } from 'node:stream/consumers';
import { buffer, ChunkedString, json, keyStatus, listKeys, ShardedHash } from '../../src';
import { expiringPieces, keysBesideIndex } from '../support/collecting';
import { commandsDuring, rejects } from '../support/data';
import { migrationFolder, migrator } from '../support/migrations';
import { startProxy } from '../support/proxy';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
import { timePasses, until } from '../support/wait';

const version = (letter: string) => letter.repeat(700_001);

suite('ChunkedString', (test) => {
  test.standalone('a Buffer is stored as it was when it was passed', async ({ redis }) => {
    const [bytes, value] = [new ChunkedString(redis, 'blob', { codec: buffer() }), Buffer.from('aaaa')];
    const request = bytes.set(value);
    value.fill('b');
    assert.equal(String(await request.then(() => bytes.get())), 'aaaa');
  });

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
    assert.equal((await keysBesideIndex(deployment)).length, 8 + 2);

    const config = new ChunkedString(redis, 'config', { codec: json(), ttlMs: 100_000 });
    await config.set({ text: '值'.repeat(200_000) });
    const first = (await config.getIfChanged(null))!;
    const calls = await commandsDuring(deployment, async () =>
      assert.equal(await config.getIfChanged(first.version), undefined),
    );
    assert.deepEqual([first.value, calls.getrange], [{ text: '值'.repeat(200_000) }, undefined]);
    await config.set(1);
    assert.equal((await config.getIfChanged(first.version))!.value, 1);
    assert.deepEqual([(await redis.ttl('config')) > 90, await expiringPieces(deployment)], [true, []]);
    assert.deepEqual(
      (await listKeys(redis)).map(({ type, shards }: any) => [type, shards]),
      [
        ['chunked string', 1],
        ['chunked string', 8],
      ],
    );
    await Promise.all([bytes.delete(), config.delete()]);
    assert.deepEqual(await keysBesideIndex(deployment), []);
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
      // The reader is slower than the grace.
      await timePasses(1800);
      assert.ok(String(await drain(stream)) === version('a'));
      const patient = new ChunkedString(redis, 'blob');
      const last = (await patient.getStream())!;
      await patient.set('new').then(() => drain(last));
      await until(
        'finished readers have freed their versions',
        async () => (await keysBesideIndex(deployment)).length === 3,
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
      await until('nothing is left', async () => (await keysBesideIndex(deployment)).length === 0);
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

  test.standalone(
    'a write that a migration overtakes takes the new form, and never shows the old',
    async (deployment) => {
      const { redis } = deployment;
      await redis.set('blob', version('a'));
      const migrations = migrator(redis, migrationFolder("chunkString({ key: 'blob' })"));
      for (const [direction, type] of [
        ['up', 'list'],
        ['down', 'string'],
      ] as const) {
        const writers = ['b', 'c'].map(
          (letter) =>
            new Stepper(deployment.connect(), (client) =>
              new ChunkedString(client, 'blob').set(version(letter)),
            ),
        );
        for (const writer of writers) await writer.step(6);
        await migrations[direction]();
        while (writers.some(({ isDone }) => !isDone)) {
          for (const writer of writers)
            await writer.step().then(async () => assert.equal(await redis.type('blob'), type));
        }
        await Promise.all(writers.map(({ outcome }) => outcome));
        assert.ok([version('b'), version('c')].includes((await new ChunkedString(redis, 'blob').get())!));
      }
      assert.deepEqual(await deployment.keys('*chunk*'), []);
    },
  );

  test.standalone('a set that runs out of memory gives it back at once', async (deployment) => {
    const blob = new ChunkedString(deployment.redis, 'blob');
    await blob.set('old');
    const keys = await keysBesideIndex(deployment);
    await deployment.configure(
      'maxmemory',
      Number(await deployment.servers[0]!.info('used_memory')) + 5_000_000,
    );
    await rejects(blob.set('x'.repeat(10_000_000)), 'REDIS_ERROR', /^OOM/);
    assert.deepEqual(
      [await keysBesideIndex(deployment), await deployment.redis.set('other', 'v'), await blob.get()],
      [keys, 'OK', 'old'],
    );
  });

  test.standalone('a commit that ioredis resends says what it did, and does it once', async (deployment) => {
    const { redis } = deployment;
    const proxy = await startProxy(deployment.site.ports[0]!);
    const client = deployment.connect({ port: proxy.port, retryStrategy: () => 100 });
    for (const createAs of ['plain', 'chunked'] as const) {
      const [blob, rival] = [client, redis].map((one) => new ChunkedString(one, createAs, { createAs }));
      for (const [call, reply] of [
        [() => blob!.set('mine'), 'OK'],
        [() => blob!.delete(), true],
      ] as const) {
        const lost = proxy.repliesLost;
        proxy.losesReplyTo = (request) => proxy.repliesLost === lost && request.includes(':once.');
        const outcome = call();
        await until('its reply is lost', () => proxy.repliesLost > lost);
        await rival!.set('later');
        assert.deepEqual([await outcome, await rival!.get()], [reply, 'later']);
      }
    }
    proxy.close();
  });

  test.standalone('calls that are not awaited keep their order', async (deployment) => {
    const blob = new ChunkedString(deployment.redis, 'blob');
    assert.deepEqual(
      await Promise.all([
        blob.set(version('a')),
        blob.strlen(),
        blob.set('b'),
        blob.get(),
        blob.delete(),
        blob.get(),
      ]),
      ['OK', 700_001, 'OK', 'b', true, null],
    );
    await Promise.all([blob.setStream([version('a')]), blob.setStream(['last'])]);
    assert.equal(await blob.get(), 'last');
    const slow = new PassThrough();
    const upload = blob.setStream(slow);
    await blob.set('later').then(() => slow.end('earlier'));
    assert.deepEqual(
      [await upload, await blob.get(), (await keysBesideIndex(deployment)).length],
      ['OK', 'later', 3],
    );
  });

  test.standalone('an abandoned stream, in or out, lets its chunks go', async (deployment) => {
    const blob = new ChunkedString(deployment.redis, 'blob', { graceMs: 200 });
    await blob.set(version('a'));
    const [stream, source] = [(await blob.getStream())!, new PassThrough()];
    await blob.set('new');
    const upload = blob.setStream(source);
    source.write(version('b'));
    await until('the upload has chunks', async () => (await deployment.keys('*chunk.*')).length > 4);
    await until(
      'only the present version is left',
      async () => (await keysBesideIndex(deployment)).length === 3,
    );
    await rejects(drain(stream), 'VERSION_GONE');
    source.end();
    await rejects(upload, 'VERSION_GONE', /Nothing was written/);
    await rejects(blob.setStream(null as any), 'INVALID_ARGUMENT');
  });
});
