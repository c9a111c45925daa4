// The same program runs on a raw client with plain keys and on a wrapped one, and must see the same.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import * as v6 from 'ioredis';
import * as v5 from 'ioredis5';
import { cleanupKey, withSharding } from '../../src';
import { CLIENTS } from '../support/clients';
import { collect, fields, heldSplit, split } from '../support/data';
import { type Deployment, startCluster, startSentinel } from '../support/deployment';
import { suite } from '../support/suite';

const BINARY = Buffer.from([0xff, 0, 0xfe]);
const KEYS = ['in:hash', 'in:set', 'in:board'];

async function fill(redis: v6.Redis) {
  await redis.hset('in:hash', fields(40));
  await redis.sadd('in:set', 'a', 'b', BINARY);
  await redis.zadd('in:board', 1.5, 'a', 2, 'b', '-inf', 'c');
  await redis.set('in:text', 'x');
  await redis.set('other', 'y');
}

function described(error: any) {
  return [error.name, error.message, error.command?.name];
}

function sorted(items: any) {
  return [...items].sort();
}

function withErrors(results: any) {
  return results.map(([error, value]: any) => [error && described(error).slice(0, 2), value]);
}

const PROGRAM: ((redis: any) => Promise<unknown>)[] = [
  (redis) => redis.hget('in:hash', 'f1'),
  (redis) => redis.hgetBuffer(Buffer.from('in:hash'), 'f1'),
  (redis) => redis.hset('in:hash', { n: 1, 名: '值' }),
  (redis) => redis.hset('in:hash', new Map([['m', 2.5]])),
  (redis) => redis.hmset('in:hash', ['empty', null, 'none', undefined]),
  (redis) => redis.hset('in:hash', BINARY, BINARY),
  (redis) => redis.hmgetBuffer('in:hash', [BINARY, 'absent']),
  (redis) => redis.hdel('in:hash', BINARY),
  (redis) => redis.hincrby('in:hash', 'n', 2),
  (redis) => redis.hincrbyfloat('in:hash', 'm', 0.5),
  (redis) => redis.hincrby('in:hash', 'f1', 1),
  (redis) => redis.hgetall('in:hash'),
  (redis) => redis.hgetallBuffer('in:hash'),
  (redis) => redis.hlen('in:hash'),
  (redis) => redis.call('hget', 'in:hash', 'f2'),
  (redis) => redis.call('HGET', ['in:hash', 'f2']),
  (redis) => redis.callBuffer('HGet', 'in:hash', 'f2'),
  (redis) => redis.call('hgetall', 'in:hash'),
  (redis) => redis.hget('in:hash'),
  (redis) => new Promise((resolve) => redis.hget('in:hash', 'f3', (...args: unknown[]) => resolve(args))),
  (redis) => new Promise((resolve) => redis.get('in:hash', (error: unknown) => resolve(described(error)))),
  (redis) =>
    collect<string[]>(redis.hscanStream('in:hash', { match: 'f1*', count: 5 })).then((pages) =>
      sorted(new Set(pages.flat())),
    ),
  (redis) => collect<Buffer[]>(redis.sscanBufferStream('in:set')).then((pages) => sorted(pages.flat())),
  (redis) => redis.smembersBuffer('in:set').then(sorted),
  (redis) => redis.smismember('in:set', 'a', 'x'),
  (redis) => redis.sismember('in:set', 'a'),
  (redis) => redis.zscore('in:board', 'c'),
  (redis) => redis.zmscore('in:board', 'a', 'x'),
  (redis) => redis.zincrby('in:board', 1, 'b'),
  (redis) => redis.zrange('in:board', 0, -1, 'WITHSCORES'),
  (redis) => redis.zrevrangeBuffer('in:board', 0, 0, 'WITHSCORES'),
  (redis) => redis.zrangebyscore('in:board', -Infinity, 2),
  (redis) => redis.zadd('in:board', 9, 'x', 8, 'y', 7, 'z'),
  (redis) => redis.zpopmax('in:board'),
  (redis) => redis.zpopmax('in:board', 1),
  (redis) => redis.zmpop(1, 'in:board', 'MAX'),
  (redis) => redis.zscan('in:board', 0, 'MATCH', 'a', 'COUNT', 100).then(([, items]: any) => items),
  (redis) => Promise.all([...KEYS, 'in:text', 'in:none'].map((key) => redis.type(key))),
  (redis) => redis.get('in:hash'),
  (redis) => redis.get('in:text'),
  (redis) => redis.strlen('in:hash'),
  (redis) => redis.append('in:hash', 'x'),
  (redis) => redis.incr('in:hash'),
  (redis) => redis.lpush('in:hash', 'x'),
  (redis) => redis.sadd('in:hash', 'x'),
  (redis) => redis.set('in:hash', 'x', 'NX'),
  (redis) => redis.set('in:hash', 'x', 'GET'),
  (redis) => redis.mget('in:hash', 'in:hash'),
  (redis) => redis.exists('in:hash', 'in:hash'),
  (redis) =>
    redis
      .pipeline()
      .hset('in:hash', 'p', 1)
      .hgetall('in:hash')
      .get('in:hash')
      .hdel('in:hash', 'p')
      .exec()
      .then(withErrors),
  (redis) =>
    redis
      .pipeline([
        ['zscore', 'in:board', 'a'],
        ['zrange', 'in:board', 0, 0, 'WITHSCORES'],
      ])
      .exec(),
  (redis) =>
    new Promise((resolve) =>
      redis
        .pipeline()
        .hget('in:hash', 'f4', (...args: unknown[]) => resolve(args))
        .exec(),
    ),
  (redis) => redis.multi().hset('in:hash', 't', 1).expire('in:hash', 5000).exec(),
  (redis) => redis.multi().hincrby('in:hash', 't', 1).hgetBuffer('in:hash', 't').persist('in:hash').exec(),
  (redis) => redis.multi().zincrby('in:board', 0.5, 'a').zscore('in:board', 'a').exec(),
  (redis) => redis.multi().hincrby('in:hash', 'f1', 1).ttl('in:hash').exec().then(withErrors),
  (redis) =>
    redis
      .multi()
      .hset('in:hash', 't', 9)
      .hget('in:hash')
      .exec()
      .catch((error: Error) => error.message),
  (redis) =>
    redis
      .pipeline()
      .hget('in:hash', 't')
      .multi()
      .hincrby('in:hash', 't', 1)
      .exec()
      .hget('in:hash', 't')
      .exec(),
  (redis) => redis.del('in:set'),
  (redis) => redis.set('in:board', 'now text'),
  (redis) => redis.get('in:board'),
];

async function outcomesOf(redis: v6.Redis) {
  const outcomes = [];
  for (const step of PROGRAM) outcomes.push([String(step), await step(redis).catch(described)]);
  return outcomes;
}

async function listed(redis: any) {
  const nodes = redis.isCluster ? redis.nodes('master') : [redis];
  const onNodes = async (list: (node: any) => Promise<string[]>) =>
    sorted((await Promise.all(nodes.map(list))).flat());
  const scan = (options: object) =>
    onNodes(async (node) => (await collect<string[]>(node.scanStream(options))).flat());
  return Promise.all([
    onNodes((node) => node.keys('*')),
    scan({ count: 7 }),
    scan({ match: '*in:*' }),
    ...['hash', 'zset', 'string', 'list'].map((type) => scan({ type })),
  ]);
}

async function contract(deployment: Deployment, library: any, given: Record<string, any>) {
  // Under `stringNumbers` an older ioredis misreads the slot table, and its auto-pipelining then throws.
  const options =
    deployment.site.kind === 'cluster' && library !== v6 ? { ...given, stringNumbers: false } : given;
  const flush = () => deployment.onPrimaries((admin) => admin.flushall());
  const raw = deployment.connect(options, library);
  await flush();
  await fill(raw);
  const due = [await listed(raw), await outcomesOf(raw)];

  for (const place of ['plain', 'sharded', 'moving']) {
    await flush();
    const redis = withSharding(deployment.connect(options, library), { keys: ['in:*'] });
    await fill(redis);
    const runners = [];
    for (const key of KEYS) {
      if (place === 'sharded') await split(redis, key, 5).then(() => cleanupKey(redis, key));
      if (place === 'moving') runners.push(await heldSplit(deployment, (options.keyPrefix ?? '') + key, 5));
    }
    assert.deepEqual([place, await listed(redis), await outcomesOf(redis)], [place, ...due]);
    await Promise.allSettled(runners.map((runner) => runner.finish()));
  }
}

async function identity(deployment: Deployment, library: any) {
  const raw: any = deployment.connect({}, library);
  const before = Object.keys(raw);
  const redis = withSharding(raw, { keys: ['h'] });
  await once(redis, 'ready');
  assert.ok(redis instanceof (raw.isCluster ? library.Cluster : library.Redis));
  assert.deepEqual([redis.status, redis.options, redis.constructor], ['ready', raw.options, raw.constructor]);
  assert.deepEqual(Object.keys(redis), Object.keys(raw));
  assert.ok(before.every((name) => name in raw));

  await redis.hset('h', fields(10));
  await split(redis, 'h', 3);
  await assert.rejects(raw.hget('h', 'f1'), /WRONGTYPE/);
  await assert.rejects(redis.get('h'), (error) => error instanceof library.ReplyError);

  redis.defineCommand('fieldOf', { numberOfKeys: 1, lua: "return redis.call('HGET', KEYS[1], ARGV[1])" });
  await redis.hset('plain', 'a', '1');
  assert.deepEqual(
    [await redis.fieldOf('plain', 'a'), await redis.pipeline().fieldOf('plain', 'a').exec()],
    ['1', [[null, '1']]],
  );
  const fromShards = redis.fieldOf('h', 'f1');
  // On a cluster they are spread.
  if (redis.isCluster) await assert.rejects(fromShards, { code: 'UNSUPPORTED' });
  else assert.equal(await fromShards, 'v1');

  const copy = redis.duplicate();
  assert.equal(await copy.hlen('h'), 10);
  await copy.subscribe('news');
  const [heard] = await Promise.all([once(copy, 'message'), redis.publish('news', 'hello')]);
  assert.deepEqual(heard, ['news', 'hello']);
  copy.disconnect();

  const [contents] = await Promise.all([redis.hgetall('h'), redis.quit(), once(redis, 'end')]);
  assert.deepEqual([contents, redis.status, raw.status], [fields(10), 'end', 'end']);
  await assert.rejects(redis.hget('h', 'f1'), /closed/);
}

suite('withSharding as an ioredis client', (test) => {
  for (const [name, library, options] of CLIENTS)
    test.both(name, (deployment) => contract(deployment, library, options));

  test.both('ioredis 5 keeps its class, events and life', (deployment) => identity(deployment, v5));
  test.both('ioredis 6 keeps its class, events and life', (deployment) => identity(deployment, v6));

  test.extended.on(startSentinel, 'Sentinel', async (deployment) => {
    for (const library of [v5, v6]) {
      await contract(deployment, library, {});
      await identity(deployment, library);
      await deployment.onPrimaries((admin) => admin.flushall());
    }
  });

  test.on(
    () => startCluster({ replicas: true }),
    'under scaleReads a sharded key is read from its primaries',
    async (deployment) => {
      const redis = withSharding(deployment.connect({ scaleReads: 'slave' }), { keys: ['h'] });
      await redis.hset('h', fields(10));
      await split(deployment.redis, 'h', 6);
      await deployment.replicated();
      for (let n = 0; n < 20; n++)
        assert.deepEqual([await redis.hset('h', 'f1', n), await redis.hget('h', 'f1')], [0, String(n)]);
    },
  );
});
