import assert from 'node:assert/strict';
import { abortMove, ShardedHash, withSharding } from '../../src';
import { slotOf } from '../../src/redis/slots';
import { fields, halfSplit, phaseOf, split } from '../support/data';
import type { Deployment } from '../support/deployment';
import { withProxy } from '../support/keyshard-proxy';
import { NODE_REDIS, nodeRedisFor } from '../support/node-redis';
import { beginSlotMigration } from '../support/slots';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
import { alongside } from '../support/wait';

const KEYS = { keys: ['{k}:*'] };
const READER = '%R~* +@all';
const SIZE = 300;

/** Each takes a client and the start of its keys' names. */
type Read = (client: any, at: string) => Promise<unknown>;

const ON_ANY_LAYOUT: Read[] = [
  (client, at) => client.hget(`${at}:h`, 'f1'),
  (client, at) => client.hmget(`${at}:h`, 'f1', 'f2', 'none'),
  (client, at) => client.hgetall(`${at}:h`),
  (client, at) => client.hlen(`${at}:h`),
  (client, at) => client.type(`${at}:h`),
  (client, at) => client.ttl(`${at}:h`),
  (client, at) => client.exists(`${at}:h`, `${at}:none`),
  (client, at) => client.strlen(`${at}:text`),
  (client, at) => client.bitfield_ro(`${at}:text`, 'GET', 'u8', 0),
  (client, at) => client.zrange(`${at}:z`, 5, 9, 'WITHSCORES'),
  (client, at) => client.zrank(`${at}:z`, 'f7'),
  (client, at) => client.zcount(`${at}:z`, 3, 30),
  (client, at) => client.zrangebyscore(`${at}:z`, 3, 30),
  (client, at) => client.multi().hget(`${at}:h`, 'f1').ttl(`${at}:h`).exec(),
];
const WHEN_TOGETHER: Read[] = [
  (client, at) => client.multi().hlen(`${at}:h`).zrange(`${at}:z`, 0, 2).exec(),
  (client, at) => client.multi().hgetall(`${at}:h`).get(`${at}:text`).exec(),
  (client, at) => client.eval_ro("return redis.call('HLEN', KEYS[1])", 1, `${at}:h`),
];
const ON_ONE_SERVER: Read[] = [(client, at) => client.sort_ro('names', 'ALPHA', 'GET', `${at}:*->f1`)];
const WHEN_PLAIN: Read[] = [
  (client, at) => client.dumpBuffer(`${at}:text`),
  (client, at) => client.object('ENCODING', `${at}:h`),
];

/** The keys under {k} will be split, and their twins under {t} stay plain. */
async function fill({ redis }: Deployment) {
  const scores = Object.keys(fields(SIZE)).flatMap((member, at) => [at, member]);
  for (const at of ['{k}', '{t}']) {
    await redis.hset(`${at}:h`, fields(SIZE));
    await redis.zadd(`${at}:z`, ...scores);
    await redis.set(`${at}:text`, 'text');
  }
  await redis.rpush('names', 'h');
}

/** Each read is the first call of a client, and then that of one which has read before. */
async function assertReadsAlike(deployment: Deployment, reads: Read[], connect: () => any) {
  const isCluster = deployment.site.kind === 'cluster';
  const used = connect();
  for (const read of isCluster ? reads : [...reads, ...ON_ONE_SERVER]) {
    const expected = await read(deployment.redis, '{t}');
    for (const client of isCluster ? [used] : [connect(), used]) {
      assert.deepEqual(await read(client, '{k}').catch(String), expected, String(read));
    }
  }
}

async function readersOn(deployment: Deployment, rules = READER) {
  const login = { username: await deployment.addUser(rules), password: 'secret' };
  return () => withSharding(deployment.connect(login), KEYS);
}

suite('a user who may only read keys', (test) => {
  for (const together of [true, false]) {
    test.both(`reads them in every phase, with together ${together}`, async (deployment) => {
      const { redis } = deployment;
      const connect = await readersOn(deployment);
      const keys = ['{k}:h', '{k}:z'];
      const reads = together ? [...ON_ANY_LAYOUT, ...WHEN_TOGETHER] : ON_ANY_LAYOUT;
      await fill(deployment);
      await assertReadsAlike(deployment, [...ON_ANY_LAYOUT, ...WHEN_TOGETHER, ...WHEN_PLAIN], connect);

      for (const key of keys) await halfSplit(deployment, key, 4, { together });
      await assertReadsAlike(deployment, reads, connect);
      for (const key of keys) {
        const abort = new Stepper(deployment.connect(), (client) => abortMove(client, key));
        await abort.stepUntil(async () => (await phaseOf(redis, key)) === 'reverting');
      }
      await assertReadsAlike(deployment, reads, connect);
      for (const key of keys) {
        await abortMove(redis, key);
        await split(redis, key, 4, { together });
      }
      await assertReadsAlike(deployment, reads, connect);
    });
  }

  test.standalone('is never given a fence, and still may not write', async (deployment) => {
    const connect = await readersOn(deployment);
    await fill(deployment);
    await split(deployment.redis, '{k}:h', 4);
    await assert.rejects(connect().dump('{k}:h'), { code: 'UNSUPPORTED' });
    await assert.rejects(connect().multi().dump('{k}:h').exec(), { code: 'UNSUPPORTED' });
    const reader = connect();
    assert.equal(await new ShardedHash(reader, '{k}:h').ttl(), -1);
    await assert.rejects(reader.hset('{k}:h', 'a', 1), /NOPERM/);
    await assert.rejects(reader.expire('{k}:h', 1), /NOPERM/);
    await assert.rejects(reader.append('{k}:text', 'more'), /NOPERM/);
  });

  test.both('reads them in a transaction that writes elsewhere', async (deployment) => {
    const { redis } = deployment;
    const connect = await readersOn(deployment, '%R~* ~{k}log &* +@all');
    const readAndLog = (client: any) =>
      client.multi().hget('{k}:h', 'f1').type('{k}:h').incr('{k}log').exec();
    const results = (count: number) => ['v1', 'hash', count].map((reply) => [null, reply]);
    await fill(deployment);
    const used = connect();
    assert.deepEqual(await readAndLog(used), results(1));
    await split(redis, '{k}:h', 4, { together: true });
    assert.deepEqual(await readAndLog(used), results(2));
    assert.deepEqual(await readAndLog(connect()), results(3));
    await split(redis, '{k}:h', 8, { together: true });
    assert.deepEqual(await Promise.all([readAndLog(used), readAndLog(used)]), [results(4), results(5)]);

    await used.watch('{k}log');
    assert.deepEqual(await readAndLog(used), results(6));
  });

  test.cluster('such a transaction runs on a plain key while its slot migrates', async (deployment) => {
    await fill(deployment);
    await deployment.redis.set('{k}log', 0);
    const finish = await beginSlotMigration(deployment, slotOf('{k}' as any), 0);
    try {
      const client = withSharding(deployment.connect(), KEYS);
      assert.deepEqual(await client.multi().hget('{k}:h', 'f1').incr('{k}log').exec(), [
        [null, 'v1'],
        [null, 1],
      ]);
    } finally {
      await finish();
    }
  });

  test.cluster('on node-redis it runs where its keys have migrated to', async (deployment) => {
    await fill(deployment);
    await deployment.redis.set('{k}log', 0);
    const finish = await beginSlotMigration(deployment, slotOf('{k}' as any), 1);
    try {
      const client = withSharding(
        await deployment.open(nodeRedisFor(deployment.site, NODE_REDIS.newest)),
        KEYS,
      );
      assert.deepEqual(await client.multi().hGet('{k}:h', 'f1').incr('{k}log').exec(), ['v1', 1]);
    } finally {
      await finish();
    }
  });

  test.standalone('such a transaction runs through the proxy, and on node-redis', async (deployment) => {
    await fill(deployment);
    await split(deployment.redis, '{k}:h', 4);
    const login = { username: await deployment.addUser('%R~* ~log +@all'), password: 'secret' };
    await withProxy(deployment.url, ['--keys', '{k}:*'], async ({ port }) => {
      const wrapped = withSharding(nodeRedisFor(deployment.site, NODE_REDIS.newest, login), KEYS);
      const proxied = nodeRedisFor({ kind: 'standalone', ports: [port] }, NODE_REDIS.newest, login);
      for (const client of [wrapped, proxied]) {
        await deployment.open(client);
        assert.deepEqual(await client.multi().hLen('{k}:h').set('log', 'a').exec(), [SIZE, 'OK']);
        client.destroy();
      }
    });
  });

  test.standalone('such a transaction is not overtaken by a split', async (deployment) => {
    const { redis } = deployment;
    const login = { username: await deployment.addUser('%R~* ~log +@all'), password: 'secret' };
    await fill(deployment);
    const reader = withSharding(deployment.connect(login), KEYS);
    const moves = async () => {
      for (const shards of [4, 1, 4, 1]) await split(redis, '{k}:h', shards);
    };
    let count = 0;
    await alongside(moves(), 0, async () => {
      count++;
      assert.deepEqual(await reader.multi().type('{k}:h').incr('log').exec(), [
        [null, 'hash'],
        [null, count],
      ]);
    });
  });

  test.standalone('reads through the proxy, beside a user who may not run EVAL_RO', async (deployment) => {
    await fill(deployment);
    await split(deployment.redis, '{k}:h', 4);
    await withProxy(deployment.url, ['--keys', '{k}:*'], async (proxy) => {
      for (const rules of [
        READER,
        '%R~* +@read +@connection +@transaction +info +eval_ro',
        '~* +@all -eval_ro',
      ]) {
        const login = { username: await deployment.addUser(rules), password: 'secret' };
        await assertReadsAlike(deployment, ON_ANY_LAYOUT, () => proxy.connect(login));
      }
    });
  });
});
