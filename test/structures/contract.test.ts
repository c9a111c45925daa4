import assert from 'node:assert/strict';
import * as v6 from 'ioredis';
import * as v5 from 'ioredis5';
import {
  abortMove,
  BoundedList,
  buffer,
  ChunkedString,
  cleanupKey,
  keyStatus,
  listKeys,
  number,
  planSplit,
  scanKeys,
  ShardedCounter,
  ShardedHash,
  ShardedSet,
  ShardedSortedSet,
  SplitObject,
} from '../../src';
import { CLIENTS, NODE_REDIS_CLIENTS } from '../support/clients';
import { fields, rejects, split } from '../support/data';
import { type Deployment, startCluster, startSentinel } from '../support/deployment';
import { migrationFolder, migrator } from '../support/migrations';
import { NODE_REDIS, nodeRedisFor } from '../support/node-redis';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';

const FOLDER = migrationFolder(
  "boundList({ key: 'list', max: 2, keep: 'head' })",
  "splitObjects({ prefix: 'p', hot: ['stock'] })",
);
const BINARY = Buffer.from([0xff, 0, 0xfe]);

async function useHash(redis: v6.Redis, contents: Record<string, string>) {
  const hash = new ShardedHash(redis, 'h');
  const replies = await Promise.all([
    hash.hget('f1'),
    hash.hmget('f2', 'none'),
    hash.hexists('f3'),
    hash.hstrlen('f10'),
    hash.hlen(),
    hash.ttl(),
  ]);
  assert.deepEqual(replies, ['v1', ['v2', null], 1, 3, 300, -1]);
  assert.equal(await hash.hset({ 名: '值', n: 1 }), 2);
  assert.deepEqual(
    [await hash.hincrby('n', 2), await hash.hincrbyfloat('n', 0.5), await hash.hsetnx('n', 'x')],
    [3, '3.5', 0],
  );
  assert.deepEqual(await hash.hgetall(), { ...contents, 名: '值', n: '3.5' });
  assert.equal((await hash.hrandfield(5, 'WITHVALUES')).length, 10);
  const bytes = new ShardedHash(redis, 'h', { codec: buffer() });
  await bytes.hset(BINARY, BINARY);
  assert.deepEqual(await bytes.hget(BINARY), BINARY);
  assert.equal(await hash.hdel('名', 'n', BINARY, 'none'), 3);
}

async function hashContract(deployment: Deployment, redis: v6.Redis, ofRunner: v6.Redis, prefix = '') {
  const contents = fields(300);
  await deployment.redis.hset(`${prefix}h`, contents);
  await useHash(redis, contents);
  assert.deepEqual((await planSplit(redis, 'h', { shards: 7, rehearseMs: 300 })).notices, []);

  const runner = new Stepper(ofRunner, (client) => split(client, 'h', 7));
  await runner.stepUntil(async () => (await keyStatus(redis, 'h')).phase === 'copying');
  await useHash(redis, contents);
  await abortMove(redis, 'h');
  await assert.rejects(runner.finish(), { code: 'MOVE_ABORTED' });

  await split(redis, 'h', 7);
  await cleanupKey(redis, 'h');
  await useHash(redis, contents);
  assert.deepEqual(
    (await listKeys(redis)).map(({ key }) => key),
    [`${prefix}h`],
  );
  assert.deepEqual(await new ShardedHash(deployment.redis, `${prefix}h`).hgetall(), contents);

  const created = new ShardedHash(redis, 'new', { shards: 4 });
  await created.hset('a', '1');
  assert.deepEqual([await created.expire(100), await created.ttl(), await created.persist()], [1, 100, 1]);
  await created.clear();
  assert.equal(await created.hlen(), 0);
}

async function listAndObjectContract(redis: v6.Redis, raw: v6.Redis) {
  await Promise.all([
    raw.lpush('list', 'a', 'b', 'c'),
    raw.set('p:1', '{"stock":2,"名":"值"}'),
    raw.hset('p:2', 'stock', 2, '名', '值'),
  ]);
  const list = new BoundedList(redis, 'list', { max: 2 });
  const objects = new SplitObject<any, string>(redis, 'p', { hot: ['stock'], fields: { stock: number() } });
  const migrations = migrator(redis, FOLDER);
  for (const [stock, migrate] of [
    [3, () => migrations.up()],
    [4, () => migrations.down({ to: 0 })],
  ] as const) {
    assert.deepEqual([await list.lpush('d'), await list.llen(), await list.lindex(0)], [2, 2, 'd']);
    assert.deepEqual(
      [await objects.increment(1, 'stock'), await objects.increment(2, 'stock')],
      [stock, stock],
    );
    assert.deepEqual(await objects.getManyHot([1, 2, 3]), [{ stock }, { stock }, null]);
    assert.deepEqual((await migrate()).map(({ changed }) => changed).sort(), [1, 2]);
  }
  assert.deepEqual(await objects.getMany([1, 2]), [
    { stock: 4, 名: '值' },
    { stock: 4, 名: '值' },
  ]);
  assert.deepEqual(
    [await objects.delete(1), await objects.delete(1), await list.lrem(0, 'd')],
    [true, false, 2],
  );
}

async function otherTypesContract(redis: v6.Redis) {
  const [set, board] = [new ShardedSet(redis, 'set'), new ShardedSortedSet(redis, 'board')];
  await Promise.all([set.sadd('a', '值'), board.zadd(1.5, 'a', '-inf', 'b')]);
  for (const shards of [3, 1]) {
    await Promise.all([split(redis, 'set', shards), split(redis, 'board', shards)]);
    assert.deepEqual(
      [await set.smismember('值', 'x'), await set.scard(), await set.sadd('a')],
      [[1, 0], 2, 0],
    );
    assert.deepEqual(
      [
        await board.zscore('b'),
        await board.zmscore('a', 'x'),
        await board.zincrby(0, 'a'),
        await board.zadd('INCR', 0, 'a'),
      ],
      ['-inf', ['1.5', null], '1.5', '1.5'],
    );
    assert.deepEqual(
      [await board.zrevrange(0, -1, 'WITHSCORES'), await board.zrank('a'), await board.zcount(0, 2)],
      [['a', '1.5', 'b', '-inf'], 1, 1],
    );
  }
  const [blob, stock] = [new ChunkedString(redis, 'blob'), new ShardedCounter(redis, 'stock')];
  await Promise.all([blob.set('值'.repeat(150_000)), stock.add(5)]);
  assert.deepEqual(
    [await blob.get(), await stock.take(4), await stock.take(2), await stock.total()],
    ['值'.repeat(150_000), true, false, 1],
  );
  assert.deepEqual(
    (await scanKeys(redis, { maxElements: 10 })).bigKeys.map(({ elements }) => elements),
    [300],
  );
}

async function contract(deployment: Deployment, library: object, options: Record<string, any>) {
  const connect = () => deployment.connect(options, library);
  await hashContract(deployment, connect(), connect(), options.keyPrefix);
  await otherTypesContract(connect());
  await listAndObjectContract(connect(), deployment.connect({ keyPrefix: options.keyPrefix }));
}

async function nodeRedisContract(deployment: Deployment, library: object, options: Record<string, any>) {
  const connect = () => deployment.open(nodeRedisFor(deployment.site, library, options));
  const raw = deployment.connect({ keyPrefix: options.keyPrefix, db: options.ofNodes?.database });
  await hashContract(deployment, await connect(), raw, options.keyPrefix);
  await otherTypesContract(await connect());
  await listAndObjectContract(await connect(), raw);
}

suite('contract with node-redis', (test) => {
  for (const [name, library, options] of NODE_REDIS_CLIENTS)
    test.both(name, (deployment) => nodeRedisContract(deployment, library, options));

  test.extended.on(startSentinel, 'Sentinel', async (deployment) => {
    await nodeRedisContract(deployment, NODE_REDIS.newest, { keyPrefix: 'six:', replicaPoolSize: 1 });
    const ofVersion5 = nodeRedisFor(deployment.site, NODE_REDIS.oldest);
    await rejects(() => new ShardedHash(ofVersion5, 'h'), 'UNSUPPORTED_CLIENT', /Upgrade to node-redis 6/);
  });
});

suite('contract with ioredis', (test) => {
  for (const [name, library, options] of CLIENTS)
    test.both(name, (deployment) => contract(deployment, library, options));

  test.extended.on(startSentinel, 'Sentinel', async (deployment) => {
    await contract(deployment, v5, { keyPrefix: 'five:' });
    await contract(deployment, v6, { keyPrefix: 'six:' });
  });

  test.on(
    () => startCluster({ replicas: true }),
    'scaleReads sends no read to a replica',
    async (deployment) => {
      await contract(deployment, v5, { scaleReads: 'slave', keyPrefix: 'five:' });
      await contract(deployment, v6, { scaleReads: 'all', keyPrefix: 'six:' });
      for (const replica of deployment.servers.slice(3))
        assert.doesNotMatch(await replica.admin.info('commandstats'), /hget|hscan|hlen/);
    },
  );
});
