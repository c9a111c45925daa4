// Rules of managed services, imitated by a proxy in front of a real server.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import {
  abortMove,
  BoundedList,
  ChunkedString,
  HotCache,
  keyStatus,
  pauseMove,
  planSplit,
  resumeMove,
  ShardedCounter,
  ShardedHash,
  ShardedSet,
  splitKey,
  SplitObject,
  withSharding,
} from '../../src';
import { cli } from '../support/cli';
import { digest, fields, fillHash, phaseOf, rejects, split } from '../support/data';
import { Deployment, startStandalone } from '../support/deployment';
import { imitate, type Rule } from '../support/imitation';
import { migrationFolder, migrator } from '../support/migrations';
import { newerBinary } from '../support/newer-servers';
import { freePort, HOST, Server } from '../support/server';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const SERVERLESS: Rule = ([name, source, keys]) => {
  if (/^(CONFIG|OBJECT|MEMORY|WAIT|WAITAOF|SLOWLOG|MONITOR|KEYS)$/.test(name!))
    return { error: `ERR unknown command '${name}'` };
  if (name !== 'EVAL') return undefined;
  if (keys === '0') return { error: 'ERR Lua scripts without any input keys are not supported.' };
  return (
    /call\('(TIME|PUBLISH)'/.test(source!) && { error: 'ERR This Redis command is not allowed from script' }
  );
};

const PLAIN_ENDPOINT: Rule = ([name]) =>
  name === 'HELLO' && { edit: (reply) => reply.replace('$7\r\ncluster', '$10\r\nstandalone') };

/** One node with every slot, which a plain client can use, and which holds it to the rules of slots. */
async function startOneNodeCluster() {
  const server = await Server.start(async () => ['cluster-enabled yes', `cluster-port ${await freePort()}`]);
  await server.admin.call('CLUSTER', 'ADDSLOTSRANGE', 0, 16_383);
  await until('it is up', async () => (await server.admin.cluster('INFO')).includes('state:ok'));
  return new Deployment('standalone', [server]);
}

async function useEverything(deployment: Deployment, port: number) {
  const [redis, url] = [deployment.connect({ port }), `redis://${HOST}:${port}`];
  const contents = await fillHash(redis, 'h', 2000);
  const runner = new Stepper(deployment.connect({ port }), (client) => split(client, 'h', 4));
  await runner.stepUntil(async () => (await keyStatus(redis, 'h')).move?.runner);
  await pauseMove(redis, 'h').then(() => resumeMove(redis, 'h'));
  await abortMove(redis, 'h');
  await rejects(runner.finish(), 'MOVE_ABORTED');
  for (const args of [
    ['split', 'h', '--shards', 8, '--rehearse', '100ms'],
    ['status'],
    ['cleanup', 'h'],
    ['scan'],
  ]) {
    const { code, stderr } = await cli(url, ...args, '--yes');
    assert.equal(code, 0, stderr);
  }
  assert.deepEqual(await new ShardedHash(redis, 'h').hgetall(), contents);
  const dropIn = withSharding(deployment.connect({ port }), { keys: ['h'] });
  for (const due of [1, 2])
    assert.deepEqual(await dropIn.multi().hincrby('h', 'n', 1).expire('h', 1000).exec(), [
      [null, due],
      [null, 1],
    ]);

  await Promise.all([redis.sadd('a', 1, 2), redis.sadd('b', 2, 3), redis.set('product:2', '{"stock":1}')]);
  assert.deepEqual(await new ShardedSet(redis, 'a').sinter('b'), ['2']);
  const [counter, objects, text] = [
    new ShardedCounter(redis, 'stock', { buckets: 3 }),
    new SplitObject<any, string>(redis, 'product', { hot: ['stock'] }),
    new ChunkedString(redis, 'text'),
  ];
  await Promise.all([
    counter.add(10),
    objects.set(1, { stock: 1 }),
    text.set('x'.repeat(700_000)),
    new BoundedList(redis, 'list', { max: 2 }).lpush('a'),
  ]);
  assert.deepEqual([await counter.take(9), await objects.increment(2, 'stock')], [true, 2]);
  await migrator(redis, migrationFolder("splitObjects({ prefix: 'product', hot: ['stock'] })")).up();
  assert.deepEqual(
    [await objects.increment(1, 'stock'), await objects.delete(2), (await text.get())!.length],
    [2, true, 700_000],
  );

  let row = 'old';
  const [writer, reader] = [0, 1].map(
    () =>
      new HotCache(deployment.connect({ port }), 'cache', {
        load: () => row,
        localTtlMs: 60_000,
        nodeLimit: 1000,
        timeoutMs: 5000,
      }),
  );
  await until('the reader keeps a copy', async () => (await reader!.getAnswer(1)).tier === 'local');
  row = 'new';
  await writer!.invalidate(1);
  await until('the reader has heard', async () => (await reader!.get(1)) === 'new');
  assert.deepEqual([(await writer!.getAnswer(1)).tier, reader!.stats().redisErrors], ['primary', 0]);
  await Promise.all([writer!.close(), reader!.close()]);
}

suite('imitations of managed services', (test) => {
  test.on(
    startOneNodeCluster,
    'ElastiCache Serverless: no script without a key, no TIME or PUBLISH in one',
    (deployment) =>
      imitate(
        deployment.site.ports[0]!,
        (words) => SERVERLESS(words) || PLAIN_ENDPOINT(words),
        (port) => useEverything(deployment, port),
      ),
  );

  test.on(
    startOneNodeCluster,
    'Redis Enterprise: a plain client, and one slot for each script',
    (deployment) =>
      imitate(deployment.site.ports[0]!, PLAIN_ENDPOINT, async (port) => {
        await useEverything(deployment, port);
        const redis = deployment.connect({ port });
        const before = await digest(deployment);
        await rejects(new ShardedHash(redis, 'h').rename('elsewhere'), 'REDIS_ERROR', /^CROSSSLOT/);
        await assert.rejects(
          withSharding(redis, { keys: ['h'] })
            .multi()
            .hset('h', 'a', 1)
            .incr('other')
            .exec(),
          { code: 'UNSUPPORTED' },
        );
        assert.deepEqual(await digest(deployment), before);

        const cache = new HotCache(redis, 'hot', { load: () => 1 });
        for (const [use, words] of [
          [() => new ShardedCounter(redis, 'new').add(1), /one bucket/],
          [() => cache.pin(1), /cannot spread/],
        ] as const)
          assert.match((await Promise.all([once(process, 'warning'), use()]))[0][0].message, words);
        await cache.close();
      }),
  );

  for (const [step, together] of [
    ['RENAME', true],
    ['PERSIST', true],
    ['HDEL', true],
    ['RENAME', false],
    ['SADD', false],
    ['INCRBY', false],
  ] as const) {
    test.standalone(
      `a server whose scripts may not run ${step} refuses a ${together ? 'move in place' : 'copy'} before it changes the key`,
      async (deployment) => {
        const contents = await fillHash(deployment.redis, 'h', 100);
        const rule: Rule = (words) =>
          words[0] === 'EVAL' && {
            words: words.with(1, words[1]!.replaceAll(`redis.call('${step}'`, "redis.call('SAVE'")),
          };
        const why = /trial move on a scratch key \(ERR /;
        const dir = migrationFolder(`shardHash({ key: 'h', shards: 4, together: ${together} })`);
        await imitate(deployment.site.ports[0]!, rule, async (port) => {
          // A dry run refuses what the real one would.
          for (const run of [planSplit, splitKey]) {
            await rejects(
              run(deployment.connect({ port }), 'h', { shards: 4, together, rehearseMs: 0 }),
              'MOVE_REFUSED',
              why,
            );
          }
          assert.match((await migrator(deployment.connect({ port }), dir).plan())[0]!.refusal!, why);
        });
        assert.deepEqual([await deployment.redis.hgetall('h'), await deployment.keys()], [contents, ['h']]);
      },
    );
  }

  test.both('a trial leaves nothing behind', async (deployment) => {
    await deployment.redis.zadd('z', 1, 'a');
    await splitKey(deployment.redis, 'z', { shards: 2, allowDirectCalls: true });
    assert.deepEqual(await deployment.keys('*trial*'), []);
  });

  test.eachPlacement(
    'MemoryDB: writes that wait for a log do not shrink the batches',
    async (deployment, placement) => {
      let copies = 0;
      const isBatch = ([, , keys, , second]: string[]) =>
        placement.together ? keys === '2' && second!.endsWith(':count') : keys === '4';
      const rule: Rule = (words) => words[0] === 'EVAL' && isBatch(words) && { delayMs: (copies++, 12) };
      // A copy writes each batch to four shards, and a move in place takes it in one step.
      const ofSmallestSize = placement.together ? 1250 : 2500;
      // A busy machine shrinks the batches too, and rightly. The log's delay would shrink them in every try.
      for (const key of ['first', 'second', 'third']) {
        await fillHash(deployment.redis, key, 20_000);
        copies = 0;
        await imitate(deployment.site.ports[0]!, rule, (port) =>
          split(deployment.connect({ port }), key, 4, placement),
        );
        if (copies < ofSmallestSize / 2) break;
      }
      assert.ok(
        copies > 0 && copies < ofSmallestSize / 2,
        `${copies} batches; the smallest size would make it ${ofSmallestSize}`,
      );
    },
  );

  test.standalone('Redis 6: one line says what is needed', async (deployment) => {
    const rule: Rule = ([name]) =>
      name!.startsWith('EVAL') && {
        error: "ERR Error compiling script (new function): user_script:1: unexpected symbol near '#'",
      };
    await imitate(deployment.site.ports[0]!, rule, async (port) => {
      const redis = deployment.connect({ port });
      for (const use of [
        () => splitKey(redis, 'h', { shards: 2 }),
        () => new ShardedHash(redis, 'h').ttl(),
        () => new BoundedList(redis, 'l', { max: 1 }).lpush('a'),
      ])
        await rejects(use, 'UNSUPPORTED_SERVER', /^[^\n]*needs Redis 7\.0 or later[^\n]*$/);
    });
  });

  test.newer('Redis 8', "with CONFIG blocked, the version's defaults are assumed", async (deployment) => {
    await deployment.redis.sadd('s', Object.keys(fields(20_000)));
    const plans = await Promise.all(
      [deployment.redis, await deployment.connectAs('~* +@all -config')].map((client) =>
        planSplit(client, 's', { shards: 'compact', rehearseMs: 0 }),
      ),
    );
    assert.deepEqual([plans[1]!.shards, plans[0]!.shards > 100], [plans[0]!.shards, true]);
  });

  test.newer(
    'Redis 8',
    'a short commandTimeout does not stall a move at WAITAOF',
    async (deployment) => {
      await fillHash(deployment.redis, 'h', 100);
      const notices: string[] = [];
      await split(deployment.connect({ commandTimeout: 400 }), 'h', 2, {
        maxWaitMs: 3000,
        onNotice: (notice) => notices.push(notice),
      });
      assert.deepEqual(
        [await phaseOf(deployment.redis, 'h'), notices.filter((notice) => notice.includes('timed out'))],
        ['rest', []],
      );
    },
    () => startStandalone(['appendonly yes'], newerBinary('Redis 8')),
  );
});
