// The same program runs on a raw node-redis client with plain keys and on a wrapped one, and must see the same.
import assert from 'node:assert/strict';
import { inspect } from 'node:util';
import { cleanupKey, withSharding } from '../../src';
import { NODE_REDIS_CLIENTS } from '../support/clients';
import { collect, fields, heldSplit, split } from '../support/data';
import { type Deployment, startSentinel } from '../support/deployment';
import { NODE_REDIS, nodeRedisFor, RESP_TYPES, sendTo } from '../support/node-redis';
import { suite } from '../support/suite';

const { BLOB_STRING, NUMBER, DOUBLE } = RESP_TYPES;
const BINARY = Buffer.from([0xff, 0, 0xfe]);
const KEYS = ['in:hash', 'in:set', 'in:board'];

type Step = (redis: any, prefix: string) => Promise<unknown>;

function scriptsOf({ defineScript }: any) {
  const fieldAndLength = defineScript({
    NUMBER_OF_KEYS: 1,
    SCRIPT:
      "return {redis.call('HGET', KEYS[1], ARGV[1]), redis.call('HLEN', KEYS[1]), redis.status_reply('FINE')}",
    parseCommand(parser: any, key: string, field: string) {
      parser.pushKey(key);
      parser.push(field);
    },
  });
  return { fieldAndLength };
}

/** A module's commands are called through a namespace, as in `client.json.get`. */
const MODULES = {
  own: {
    field: {
      parseCommand(parser: any, key: string, field: string) {
        parser.push('HGET');
        parser.pushKey(key);
        parser.push(field);
      },
    },
  },
};

async function fill(redis: any) {
  await redis.hSet('in:hash', fields(40));
  await redis.sAdd('in:set', ['a', 'b', BINARY]);
  await redis.zAdd('in:board', [
    { score: 1.5, value: 'a' },
    { score: 2, value: 'b' },
    { score: -Infinity, value: 'c' },
  ]);
  await redis.set('in:text', 'x');
  await redis.set('other', 'y');
}

function described(error: any): unknown {
  const replies = error.replies?.map((reply: any) => (reply instanceof Error ? described(reply) : reply));
  return [error.constructor.name, error.message, replies];
}

/** With its types, but without the order of its items. */
function unordered(reply: any) {
  const items = typeof reply[Symbol.iterator] === 'function' ? [...reply] : Object.entries(reply);
  return [reply.constructor?.name, items.map((item) => inspect(item)).sort()];
}

async function scanned(iterator: AsyncIterable<unknown[]>) {
  return unordered(new Set((await collect(iterator)).flat().map((item) => inspect(item))));
}

const asBuffers = (redis: any) => redis.withTypeMapping({ [BLOB_STRING]: Buffer });
const asDigits = (redis: any) => redis.withTypeMapping({ [NUMBER]: String, [DOUBLE]: String });

/** Version 5 never ends a scan whose cursor is a Buffer. */
const forScans = (redis: any) => ('_keyPrefix' in redis ? redis : redis.withTypeMapping({}));

const PROGRAM: Step[] = [
  (redis) => redis.hGet('in:hash', 'f1'),
  (redis) => redis.HGET(Buffer.from('in:hash'), 'f1'),
  (redis) => redis.own.field('in:hash', 'f1'),
  (redis) => redis.hSet('in:hash', { n: 1, 名: '值' }),
  (redis) => redis.hSet('in:hash', new Map([['m', 2.5]])),
  (redis) => redis.hSet('in:hash', BINARY, BINARY),
  (redis) => redis.hmGet('in:hash', [BINARY, 'absent', '名']),
  (redis) => redis.hDel('in:hash', BINARY),
  (redis) => redis.hIncrBy('in:hash', 'n', 2),
  (redis) => redis.hIncrByFloat('in:hash', 'm', 0.5),
  (redis) => redis.hIncrBy('in:hash', 'f1', 1),
  (redis) => redis.hGetAll('in:hash').then(unordered),
  (redis) => redis.hKeys('in:hash').then(unordered),
  (redis) => redis.hLen('in:hash'),
  (redis, prefix) => sendTo(redis, ['hget', `${prefix}in:hash`, 'f2']),
  (redis, prefix) => sendTo(redis, ['HGET', `${prefix}in:hash`]),
  (redis, prefix) => sendTo(redis, ['HGET', `${prefix}in:hash`, 7 as any]),
  (redis) => redis.sMembers('in:set').then(unordered),
  (redis) => redis.smIsMember('in:set', ['a', 'x']),
  (redis) => redis.zScore('in:board', 'c'),
  (redis) => redis.zmScore('in:board', ['a', 'x']),
  (redis) => redis.zUnionWithScores([{ key: 'in:board', weight: -1 }]),
  (redis) => redis.zDiffWithScores('in:board'),
  (redis) => redis.zIncrBy('in:board', 1, 'b'),
  (redis) => redis.zRangeWithScores('in:board', 0, -1),
  (redis) => redis.zRangeByScore('in:board', -Infinity, 2),
  (redis) =>
    redis.zAdd(
      'in:board',
      [9, 8, 7, 6].map((score) => ({ score, value: `m${score}` })),
    ),
  (redis) => redis.zPopMax('in:board'),
  (redis) => redis.zPopMaxCount('in:board', 1),
  (redis) => redis.zmPop('in:board', 'MAX'),
  (redis) => redis.bzPopMax('in:board', 1),
  (redis) => Promise.all([...KEYS, 'in:text', 'in:none'].map((key) => redis.type(key))),
  (redis) => redis.get('in:hash'),
  (redis) => redis.get('in:text'),
  (redis) => redis.append('in:text', '值'),
  (redis) => redis.append('in:hash', 'x'),
  (redis) => redis.getDel('in:text'),
  (redis) => redis.lPush('in:hash', 'x'),
  (redis) => redis.set('in:hash', 'x', { condition: 'NX' }),
  (redis) => redis.mGet(['in:hash', 'in:hash']),
  (redis) => redis.exists(['in:hash', 'in:hash']),
  (redis) => redis.multi().hSet('in:hash', 'p', 1).hLen('in:hash').hDel('in:hash', 'p').execAsPipeline(),
  (redis) => redis.multi().hGet('in:hash', 'f4').get('in:hash').execAsPipeline(),
  (redis) => redis.multi().zScore('in:board', 'a').zRangeWithScores('in:board', 0, 0).execAsPipeline(),
  (redis) => redis.multi().hSet('in:hash', 't', 1).expire('in:hash', 5000).exec(),
  (redis) => redis.multi().hIncrBy('in:hash', 't', 1).hGet('in:hash', 't').persist('in:hash').exec(),
  (redis) => redis.multi().zIncrBy('in:board', 0.5, 'a').zScore('in:board', 'a').exec(),
  (redis) => redis.multi().hIncrBy('in:hash', 'f1', 1).ttl('in:hash').exec(),
  (redis) => redis.multi().set('other', 'z').get('other').exec(),
  (redis) => redis.multi().exec(),
];

/** A view of a Sentinel client of version 5 changes the client itself, so these come last. */
const WITH_VIEWS: Step[] = [
  (redis) => asBuffers(redis).hGet('in:hash', '名'),
  (redis) => asBuffers(redis).sMembers('in:set').then(unordered),
  (redis) => asBuffers(redis).type('in:set'),
  (redis) => asBuffers(redis).multi().hGet('in:hash', '名').ttl('in:hash').exec(),
  (redis) => redis.hSet('in:hash', 'big', '9007199254740993'),
  (redis) => asDigits(redis).hIncrBy('in:hash', 'big', 2),
  (redis) => asDigits(redis).zRangeWithScores('in:board', 0, -1),
  (redis) => redis.withCommandOptions({ abortSignal: AbortSignal.abort() }).hSet('in:hash', 'never', 1),
  (redis) => redis.hExists('in:hash', 'never'),
  (redis) => redis.del('in:set'),
  (redis) => redis.set('in:board', 'now text'),
  (redis) => redis.get('in:board'),
];

/** Version 5 has these only on one server. */
const WITH_ITERATORS: Step[] = [
  (redis) => scanned(forScans(redis).hScanIterator('in:hash', { MATCH: 'f1*', COUNT: 5 })),
  (redis) => scanned(forScans(redis).sScanIterator('in:set')),
  (redis) => scanned(forScans(redis).zScanIterator('in:board')),
];

const ON_TOGETHER_SHARDS: Step[] = [
  (redis) => sendTo(redis, ['SCRIPT', 'FLUSH']),
  (redis) => redis.fieldAndLength('in:hash', '名'),
  (redis) => redis.fieldAndLength('in:hash', '名'),
  (redis) => redis.fieldAndLength('in:set', 'a').catch((error: Error) => error.message.slice(0, 9)),
  (redis) => redis.eval("return redis.call('SCARD', KEYS[1])", { keys: ['in:set'] }),
  (redis) => redis.multi().fieldAndLength('in:hash', 'f1').fieldAndLength('in:hash', 'f2').exec(),
  (redis) => redis.multi().zRangeWithScores('in:board', 0, -1).zCard('in:board').type('in:board').exec(),
];

async function outcomesOf(redis: any, prefix: string, areTogether: boolean) {
  const iterating = redis.hScanIterator ? WITH_ITERATORS : [];
  const outcomes = [];
  for (const step of [...iterating, ...PROGRAM, ...(areTogether ? ON_TOGETHER_SHARDS : []), ...WITH_VIEWS])
    outcomes.push([String(step), await step(redis, prefix).catch(described)]);
  return outcomes;
}

async function listed(redis: any) {
  const nodes = redis.masters
    ? await Promise.all(redis.masters.map((node: any) => redis.nodeClient(node)))
    : [redis];
  const listers = [...nodes, redis].filter((lister) => lister.scanIterator);
  const scans = [{ COUNT: 7 }, { MATCH: '*in:*' }, ...['hash', 'zset', 'string'].map((TYPE) => ({ TYPE }))];
  const onEach = async (clients: any[], list: (client: any) => Promise<unknown[]>) =>
    unordered(new Set((await Promise.all(clients.map(list))).flat(2).map(String)));
  const lists = [await onEach(nodes, (node) => node.keys('*'))];
  for (const options of scans)
    lists.push(await onEach(listers, (lister) => collect(forScans(lister).scanIterator(options))));
  return lists;
}

async function contract(deployment: Deployment, library: any, given: Record<string, any>, create?: any) {
  const options = { ...given, scripts: scriptsOf(library), modules: MODULES };
  const prefix = given.keyPrefix ?? '';
  const connect = () => deployment.open(create?.(options) ?? nodeRedisFor(deployment.site, library, options));
  const flush = () => deployment.onPrimaries((admin) => admin.flushall());

  for (const together of [true, false]) {
    const raw = await connect();
    await flush();
    await fill(raw);
    const due = [await listed(raw), await outcomesOf(raw, prefix, together)];

    for (const place of together ? ['plain', 'sharded', 'moving'] : ['sharded', 'moving']) {
      await flush();
      const original = await connect();
      // Version 5 keeps a namespace on the client that first asks for it.
      assert.ok(original.own);
      const redis = withSharding(original, { keys: ['in:*'] });
      await fill(redis);
      const runners = [];
      for (const key of KEYS.map((name) => prefix + name)) {
        if (place === 'moving') runners.push(await heldSplit(deployment, key, 5, { together }));
        if (place !== 'sharded') continue;
        await split(deployment.redis, key, 5, { together });
        await cleanupKey(deployment.redis, key);
      }
      const seen = [await listed(redis), await outcomesOf(redis, prefix, together)];
      assert.deepEqual([place, together, ...seen], [place, together, ...due]);
      await Promise.allSettled(runners.map((runner) => runner.finish()));
    }
  }
}

suite('withSharding as a node-redis client', (test) => {
  for (const [name, library, options] of NODE_REDIS_CLIENTS)
    test.both(name, (deployment) => contract(deployment, library, options));

  test.extended.on(startSentinel, 'Sentinel', async (deployment) => {
    await contract(deployment, NODE_REDIS.oldest, { RESP: 3 });
    await contract(deployment, NODE_REDIS.newest, { keyPrefix: 'p:', masterPoolSize: 2 });
  });

  for (const [age, library] of Object.entries(NODE_REDIS)) {
    test.standalone(`a pool of the ${age} version`, (deployment) =>
      contract(deployment, library, {}, (options: object) =>
        library.createClientPool({ url: deployment.url, ...options }).on('error', () => undefined),
      ),
    );
  }
});
