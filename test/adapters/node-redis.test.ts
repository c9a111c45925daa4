// What the contract suites cannot show of node-redis: its life, its WATCH, and servers that come and go.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { HotCache, ShardedCounter, ShardedHash, withSharding } from '../../src';
import { slotOf } from '../../src/redis/slots';
import { startProcess } from '../support/cli';
import { fields, fillHash, rejects, split } from '../support/data';
import { type Deployment, startCluster, startSentinel, startStandalone } from '../support/deployment';
import { NODE_REDIS, nodeRedisFor } from '../support/node-redis';
import { compiled } from '../support/paths';
import { quiet } from '../support/server';
import { beginSlotMigration } from '../support/slots';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const KEYS = { keys: ['h', '{h}*'] };
const TOGETHER = { together: true };

async function bigHash({ redis }: Deployment, options: object = TOGETHER) {
  await fillHash(redis, 'h', 3000);
  await split(redis, 'h', 8, options);
}

/** With `watcher` as its client: one whose key another client changes, and then one that is left alone. */
async function checkAndSet(deployment: Deployment, library: any, watcher: any) {
  await watcher.watch('h');
  await new ShardedHash(deployment.redis, 'h').hset('f1', 'theirs');
  await assert.rejects(watcher.multi().hSet('h', 'f1', 'lost').exec(), library.WatchError);
  await watcher.watch('h');
  assert.deepEqual([watcher.isWatching ?? true, await watcher.hGet('h', 'f1')], [true, 'theirs']);
  assert.deepEqual(await watcher.multi().hSet('h', 'f1', 'ours').hLen('h').exec(), [0, 3000]);
}

for (const [age, library] of Object.entries(NODE_REDIS)) {
  const open = (deployment: Deployment, options?: object) =>
    deployment.open(nodeRedisFor(deployment.site, library, options));

  suite(`the node-redis adapter, on the ${age} version`, (test) => {
    test.both('what it cannot serve is refused as it is wrapped', async (deployment) => {
      const make = (options?: object) => nodeRedisFor(deployment.site, library, options);
      const wrap = (client: any) => () => withSharding(client, KEYS);
      await rejects(
        wrap(make({ RESP: 3, clientSideCache: {} })),
        'UNSUPPORTED_CLIENT',
        /client-side caching/,
      );
      await rejects(wrap(wrap(make())()), 'INVALID_ARGUMENT', /already comes from withSharding/);
      await rejects(wrap(Promise.resolve(make())), 'INVALID_ARGUMENT', /Await/);
      await rejects(
        () => new ShardedHash(library.createClientPool(), 'h'),
        'UNSUPPORTED_CLIENT',
        /a pool here/,
      );

      const ofAnotherVersion = library.createClient();
      delete ofAnotherVersion._getQueue().decoder;
      await rejects(wrap(ofAnotherVersion), 'UNSUPPORTED_CLIENT', /has no decoder/);
    });

    test.both('it keeps its class, events and life, and the original stays raw', async (deployment) => {
      await bigHash(deployment);
      const raw = nodeRedisFor(deployment.site, library);
      const redis = withSharding(raw, KEYS);
      await assert.rejects(redis.hLen('h'));
      const [, connected] = await Promise.all([once(redis, 'connect'), deployment.open(redis)]);
      assert.ok(
        connected === redis && redis instanceof raw.constructor && redis.on('end', () => {}) === redis,
      );
      await assert.rejects(raw.hGet('h', 'f1'), /WRONGTYPE/);
      await assert.rejects(redis.get('h'), library.ErrorReply);
      await assert.rejects(redis.dump('h'), { code: 'UNSUPPORTED' });

      const copy = await deployment.open(quiet(redis.duplicate()));
      assert.equal(await copy.hLen('h'), 3000);
      const heard: string[] = [];
      await copy.subscribe('news', (message: string) => heard.push(message));
      await redis.publish('news', 'hello');
      await until('the message has come', () => heard.includes('hello'));

      const reading = redis.hGetAll('h');
      await new Promise(setImmediate);
      const [contents] = await Promise.all([reading, redis.close()]);
      assert.deepEqual([{ ...contents }, redis.isOpen, raw.isOpen], [fields(3000), false, false]);
    });

    test.standalone('the clients that it makes are wrapped too', async (deployment) => {
      await bigHash(deployment);
      const redis = withSharding(await open(deployment), KEYS);
      const pool = await deployment.open(quiet(redis.createPool()));
      const inLegacyMode = new Promise((resolve) =>
        redis.legacy().hLen('h', (...args: unknown[]) => resolve(args)),
      );
      assert.deepEqual([await pool.hLen('h'), await inLegacyMode], [3000, [null, 3000]]);
      await pool.execute((client: any) => checkAndSet(deployment, library, client));
    });

    test.both('WATCH works on a sharded key', async (deployment) => {
      await bigHash(deployment);
      const redis = withSharding(await open(deployment), KEYS);
      const watcher = redis.masters ? await redis.nodeClient(redis.slots[slotOf('h' as any)].master) : redis;
      await checkAndSet(deployment, library, watcher);

      await watcher.watch('h');
      const { socketEpoch } = watcher;
      await deployment.onPrimaries((admin) => admin.client('KILL', 'TYPE', 'NORMAL'));
      await until('it has reconnected', () => watcher.socketEpoch > socketEpoch);
      await assert.rejects(watcher.multi().hSet('h', 'f1', 'lost').exec(), /reconnected after WATCH/);
      assert.deepEqual(await watcher.multi().hGet('h', 'f1').exec(), ['ours']);
    });

    test.standalone(
      'a transaction that waits its turn past a reconnect has lost its WATCH',
      async (deployment) => {
        await bigHash(deployment);
        const redis = withSharding(await open(deployment), KEYS);
        const id = await redis.clientId();
        await redis.watch('h');
        await redis.hLen('h');
        const killing = redis.sendCommand(['CLIENT', 'KILL', 'ID', String(id), 'SKIPME', 'no']);
        const earlier = Promise.allSettled([killing, redis.hGetAll('h')]);
        await assert.rejects(redis.multi().hSet('h', 'f1', 'lost').exec(), library.WatchError);
        await earlier;
        assert.equal(await new ShardedHash(deployment.redis, 'h').hget('f1'), 'v1');
      },
    );

    test.both('a later call does not overtake a pipeline or a transaction', async (deployment) => {
      await bigHash(deployment);
      const redis = withSharding(await open(deployment), KEYS);
      for (const key of ['h', '{h}:plain', 'outside']) {
        for (const exec of ['exec', 'execAsPipeline']) {
          await Promise.all([redis.multi().hSet(key, 'f', 'first')[exec](), redis.hSet(key, 'f', 'second')]);
          assert.equal(await redis.hGet(key, 'f'), 'second', `${key} ${exec}`);
        }
      }
    });

    test.standalone(
      'a client that is closing counts as closed, and can still be destroyed',
      async (deployment) => {
        const redis = withSharding(await open(deployment), KEYS);
        const popping = assert.rejects(redis.bzPopMin('{h}:empty', 0));
        const closing = redis.close();
        assert.equal(redis.isOpen, false);
        redis.destroy();
        await Promise.all([popping, closing]);
      },
    );

    test.standalone('a field may be called __proto__', async (deployment) => {
      const redis = withSharding(await open(deployment, { RESP: 3 }), KEYS);
      await deployment.redis.hset('h', '__proto__', 'x', 'apples', '2');
      for (const shards of [1, 4]) {
        if (shards > 1) await split(deployment.redis, 'h', shards);
        const [inTransaction] = await redis.multi().hGetAll('h').exec();
        for (const reply of [await redis.hGetAll('h'), inTransaction])
          assert.deepEqual(Object.entries(reply).sort(), [
            ['__proto__', 'x'],
            ['apples', '2'],
          ]);
      }
    });

    test.standalone("a wrapper gives Redis's errors their code", async (deployment) => {
      await bigHash(deployment);
      await rejects(
        new ShardedHash(await open(deployment), 'h').hincrby('f1', 1),
        'REDIS_ERROR',
        /not an integer/,
      );
    });

    if (age === 'newest') {
      test.standalone(
        'limits end a transaction or a blocking pop as they do without keyshard',
        async (deployment) => {
          await bigHash(deployment);
          const redis = withSharding(await open(deployment), KEYS);
          for (const exec of ['exec', 'execAsPipeline']) {
            const aborted = redis.withAbortSignal(AbortSignal.abort()).multi();
            await assert.rejects(
              aborted.hSet('h', 'never', 1).set('{h}:never', 1)[exec](),
              library.AbortError,
            );
          }
          assert.deepEqual([await redis.hExists('h', 'never'), await redis.exists('{h}:never')], [0, 0]);

          await deployment.redis.call('CLIENT', 'PAUSE', 60_000, 'WRITE');
          const impatient = redis.withCommandOptions({ timeout: 20, rejectInFlight: true });
          await assert.rejects(
            impatient.multi().hSet('h', 'a', 1).hLen('h').exec(),
            /may have been executed/,
          );
          await deployment.redis.call('CLIENT', 'UNPAUSE');

          const controller = new AbortController();
          const popping = redis
            .withCommandOptions({ abortSignal: controller.signal, rejectInFlight: true })
            .bzPopMin('{h}:empty', 0);
          await until('it waits', async () => (await deployment.servers[0]!.info('blocked_clients')) !== '0');
          controller.abort();
          await assert.rejects(popping, /aborted while waiting/);
        },
      );
    }

    test.standalone('a pipeline takes effect in order across keys', async (deployment) => {
      await bigHash(deployment);
      const redis = withSharding(await open(deployment), KEYS);
      const replies = await redis
        .multi()
        .sAdd('{h}:set', 'a')
        .hDel('h', 'f1')
        .copy('h', '{h}:2')
        .hLen('{h}:2')
        .execAsPipeline();
      assert.deepEqual(replies, [1, 1, 1, 2999]);
    });

    test.standalone('it follows the database, however that was chosen', async (deployment) => {
      const inUrl = await open(deployment, { url: `${deployment.url}/3` });
      const selectedBefore = await open(deployment);
      await selectedBefore.select(4);
      const [byUrl, before, after] = [inUrl, selectedBefore, await open(deployment)].map((client) =>
        withSharding(client, { ...KEYS, shards: 4 }),
      );
      await after.select(5);
      for (const [redis, db] of [
        [byUrl, 3],
        [before, 4],
        [after, 5],
      ]) {
        await redis.hSet('h', 'in', db);
        assert.equal(await new ShardedHash(deployment.connect({ db }), 'h').hget('in'), String(db));
        // A COPY to another database opens a second connection, and is refused for the client's own.
        await assert.rejects(redis.copy('h', 'h', { DB: db }), /source and destination objects are the same/);
        assert.equal(await redis.copy('h', 'h', { DB: db + 5 }), 1);
        assert.equal(await new ShardedHash(deployment.connect({ db: db + 5 }), 'h').hget('in'), String(db));
      }
    });

    test.on(
      startStandalone,
      'a call that is ended while the client is offline is never applied',
      async (deployment) => {
        await bigHash(deployment);
        const { admin, port } = deployment.servers[0]!;
        const redis = withSharding(await open(deployment, { socket: { reconnectStrategy: 10 } }), KEYS);
        await redis.hLen('h');
        await admin.config('SET', 'port', 0);
        await admin.client('KILL', 'TYPE', 'NORMAL');
        await until('it is offline', () => !redis.isReady);

        const controller = new AbortController();
        const aborted = redis.withAbortSignal(controller.signal).hSet('h', 'aborted', 1);
        const patient = redis.withCommandOptions({ timeout: 60_000 });
        const waiting = Promise.all([patient.hSet('h', 'kept', 1), patient.hLen('h')]);
        controller.abort();
        await assert.rejects(aborted, library.AbortError);
        await assert.rejects(
          redis.withCommandOptions({ timeout: 20 }).hSet('h', 'late', 1),
          library.TimeoutError,
        );
        await admin.config('SET', 'port', port);
        assert.deepEqual(await waiting, [1, 3001]);
        assert.deepEqual(await redis.hmGet('h', ['aborted', 'late', 'kept']), [null, null, '1']);
      },
    );

    test.on(
      startStandalone,
      'a second connection logs in as the client did by a command',
      async (deployment) => {
        await bigHash(deployment);
        const username = await deployment.addUser('~* &* +@all');
        const redis = withSharding(await open(deployment, { RESP: 2 }), KEYS);
        await redis.auth({ username, password: 'secret' });
        await deployment.redis.call('ACL', 'SETUSER', 'default', 'resetpass', '>unknown');
        assert.equal(await redis.copy('h', 'copy', { DB: 1 }), 1);
      },
    );

    test.standalone('a full queue leaves no transaction open', async (deployment) => {
      const redis = withSharding(await open(deployment, { commandsQueueMaxLength: 6 }), KEYS);
      await assert.rejects(
        redis.multi().set('{h}:a', 1).set('{h}:b', 1).append('{h}:a', 'x').exec(),
        /queue is full/,
      );
      assert.deepEqual([await redis.get('{h}:a'), await redis.ping()], [null, 'PONG']);
    });

    test.on(startCluster, 'calls follow a slot to another node', async (deployment) => {
      await bigHash(deployment, { together: false });
      const redis = withSharding(await open(deployment), KEYS);
      await Promise.all([redis.set('{h}:a', 'a'), redis.set('{h}:b', 'b'), redis.hLen('h')]);
      const play = async (value: string) => [
        await redis.hSet('h', 'f1', value),
        await redis.hGet('h', 'f1'),
        await redis.hSet(`{h}:${value}`, 'f', value),
        await redis
          .multi()
          .hGet(`{h}:${value}`, 'f')
          .strLen(`{h}:${value}`)
          .exec()
          .catch(({ replies }: any) => replies[0]),
        await redis.get('{h}:a'),
      ];
      const finish = await beginSlotMigration(deployment, slotOf('h' as any), 1);
      assert.deepEqual(await play('asked'), [0, 'asked', 1, 'asked', 'a']);
      await finish();
      assert.deepEqual(await play('moved'), [0, 'moved', 1, 'moved', 'a']);
      await assert.rejects(redis.multi().get('{h}:a').get('elsewhere').exec(), /CROSSSLOT/);
    });

    test.on(
      startSentinel,
      'under Sentinel it lends wrapped clients, and follows a failover',
      async (deployment) => {
        await bigHash(deployment);
        const raw = await open(deployment, { replicaPoolSize: 1, masterPoolSize: 2, reserveClient: true });
        const redis = withSharding(raw, KEYS);
        const hash = age === 'newest' ? new ShardedHash(redis, 'h') : undefined;
        await redis.use(async (lease: any) => {
          assert.equal(await lease.hLen('h'), 3000);
          await checkAndSet(deployment, library, lease);
        });
        await hash?.hset('f2', 'before');
        await deployment.replicated();
        assert.equal(await redis.hGet('h', 'f1'), 'ours');

        await deployment.sentinels[0]!.admin.call('SENTINEL', 'FAILOVER', 'main');
        await until(
          'it knows the new primary',
          () => raw.getMasterNode()?.port === deployment.servers[1]!.port,
        );
        assert.deepEqual([await redis.hSet('h', 'after', 1), (await hash?.hdel('after')) ?? 1], [1, 1]);
      },
    );

    test.both('its side connections keep no process alive', async (deployment) => {
      const program = `(async () => {
        const { NODE_REDIS, nodeRedisFor } = require(${JSON.stringify(compiled('test/support/node-redis'))});
        const { HotCache, withSharding } = require(${JSON.stringify(compiled('src/index'))});
        const raw = await nodeRedisFor(${JSON.stringify(deployment.site)}, NODE_REDIS.${age}).connect();
        const redis = withSharding(raw, { keys: ['z'], shards: 4 });
        await redis.zAdd('z', { score: 1, value: 'a' });
        await redis.expire('z', 100);
        const popped = [await redis.bzPopMin('z', 1), await redis.bzPopMin('z', 0.05)];
        console.log(popped[0].value, popped[1], await new HotCache(redis, 'c', { load: () => 7, timeoutMs: 8000 }).get(1));
        await redis.close();
      })()`;
      const result = await startProcess(process.execPath, ['-e', program]).result;
      assert.deepEqual(result, { code: 0, stdout: 'a null 7\n', stderr: '' });
    });

    test.both('HotCache and a counter are shared with an ioredis client', async (deployment) => {
      const clients = [await open(deployment), deployment.redis];
      const [ours, theirs] = clients.map(
        (client) => new HotCache(client, '名', { load: () => 'old', timeoutMs: 8000, localTtlMs: 200_000 }),
      );
      await until('it is kept locally', async () => (await ours!.getAnswer(1)).tier === 'local');
      await theirs!.set(1, 'new');
      await until('it has heard', async () => (await ours!.get(1)) === 'new');
      await Promise.all([ours!.close(), theirs!.close()]);

      const counters = clients.map((client) => new ShardedCounter(client, 'stock'));
      await counters[0]!.add(25);
      const taken = await Promise.all(Array.from({ length: 40 }, (_, at) => counters[at % 2]!.take(1)));
      assert.deepEqual([taken.filter(Boolean).length, await counters[0]!.total()], [25, 0]);
    });
  });
}
