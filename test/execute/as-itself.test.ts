import assert from 'node:assert/strict';
import type { Redis } from 'ioredis';
import { keyStatus, ShardedHash, withSharding } from '../../src';
import { dataLeft } from '../support/collecting';
import { commandsDuring, fields, fillHash, halfSplit, manifestOf, split } from '../support/data';
import type { Deployment } from '../support/deployment';
import { startProxy } from '../support/proxy';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const KEYS = { keys: ['{t}in:*'] };
const KEY = '{t}in:key';
const RAW = '{t}raw';

/** It takes every key for plain, since it has seen none. */
function newClient(deployment: Deployment, options = {}) {
  return withSharding(deployment.connect(options), KEYS);
}

/** Gives KEY, sharded, and RAW the same fields. */
async function makeKeys(deployment: Deployment, count: number) {
  const { redis } = deployment;
  await newClient(deployment).del(KEY, RAW);
  const hash = new ShardedHash(redis, KEY, { shards: 3 });
  await hash.hset({ ...fields(count), spare: 'v' });
  await hash.hdel('spare');
  if (count > 0) await redis.hset(RAW, fields(count));
}

function stateOf(client: Redis, key: string) {
  return Promise.all([
    client.type(key),
    client.pexpiretime(key),
    client.hlen(key).catch(() => client.get(key)),
  ]);
}

const CALLS: [string, ...(string | number)[]][] = [
  ['EXISTS'],
  ['TOUCH'],
  ['TTL'],
  ['PEXPIRETIME'],
  ['PERSIST'],
  ['PEXPIREAT', 5e12],
  ['PEXPIREAT', 5e12, 'XX'],
  ['PEXPIRE', -1],
  ['DEL'],
  ['UNLINK'],
  ['SET', 'text'],
  ['SET', 'text', 'NX'],
  ['SET', 'text', 'XX'],
  ['SET', 'text', 'GET'],
  ['SETNX', 'text'],
  ['MSET', 'text'],
  ['MSETNX', 'text'],
];

suite('a command that does no harm to a fence', (test) => {
  test.both('reaches a plain key as itself, with a check and no script', async (deployment) => {
    const client = newClient(deployment);
    await client.hset(KEY, 'a', 1);
    const calls = await commandsDuring(deployment, async () => {
      await client.expire(KEY, 100);
      await client.ttl(KEY);
      await client.set(KEY, 'text', 'EX', 100);
    });
    assert.deepEqual([calls.expire, calls.ttl, calls.set, calls.mget, calls.eval], [1, 1, 1, 3, undefined]);
  });

  test.standalone('goes in one write with its check, DEL too', async (deployment) => {
    const network = await startProxy(deployment.site.ports[0]!);
    const client = newClient(deployment, { port: network.port });
    await client.hset(KEY, 'a', 1);
    for (const [name, ...args] of [['expire', 100], ['set', 'text'], ['del']] as const) {
      const requests: string[] = [];
      network.losesReplyTo = (request) => requests.push(request) < 0;
      await client.call(name, KEY, ...args);
      const withKey = requests.filter((request) => request.includes(KEY));
      assert.equal(withKey.length, 1, name);
      assert.match(withKey[0]!, new RegExp(`\\*${args.length + 2}\\r\\n\\$\\d+\\r\\n${name}\\r\\n`, 'i'));
    }
    network.close();
  });

  for (const count of [20, 0]) {
    test.both(
      `gives Redis's reply from a client that takes a key of ${count} fields for plain`,
      async (deployment) => {
        const { redis } = deployment;
        for (const [name, ...args] of CALLS) {
          await makeKeys(deployment, count);
          const play = (client: Redis, key: string) =>
            client.call(name, key, ...args).catch((error: Error) => error.message);
          const client = newClient(deployment);
          const what = [name, ...args].join(' ');
          assert.deepEqual(await play(client, KEY), await play(redis, RAW), what);
          assert.deepEqual(await stateOf(client, KEY), await stateOf(redis, RAW), what);
          client.disconnect();
        }
      },
    );
  }

  test.both('frees the shards of the key that it ends, during a move too', async (deployment) => {
    for (const end of [
      (client: Redis) => client.del(KEY),
      (client: Redis) => client.set(KEY, 'text', 'EX', 100),
    ]) {
      for (const isMoving of [false, true]) {
        await deployment.reset();
        await fillHash(deployment.redis, KEY, 600);
        await (isMoving ? halfSplit(deployment, KEY, 3) : split(deployment.redis, KEY, 3));
        await end(newClient(deployment));
        // The manifest stays until the collector has seen that no failover undid this.
        const left = (await dataLeft(deployment)).filter((key) => !key.endsWith(':manifest'));
        assert.deepEqual(left, []);
      }
    }
  });

  test.standalone('frees them too if another client has taken it for a raw DEL', async (deployment) => {
    await makeKeys(deployment, 20);
    await deployment.redis.del(RAW);
    const deletion = new Stepper(deployment.connect(), (client) =>
      withSharding(Object.create(client), KEYS).del(KEY),
    );
    await deletion.stepUntil(async () => (await deployment.redis.exists(KEY)) === 0);
    // It keeps the shards for a day, in case that was a mistake.
    assert.equal(await new ShardedHash(deployment.redis, KEY).hlen(), 0);
    await until('the shards are kept', async () => (await manifestOf(deployment.redis, KEY)).remains);
    assert.equal(await deletion.finish(), 1);
    await until('the shards are freed', async () => (await dataLeft(deployment)).length === 0);
  });

  test.both('does not overtake a call that the fence refuses, nor is it overtaken', async (deployment) => {
    const play = (client: Redis, key: string) =>
      Promise.all([
        client.hset(key, 'a', 1),
        client.del(key),
        client.hset(key, 'b', 1),
        client.pexpireat(key, 5e12),
        client.hgetall(key),
      ]);
    await makeKeys(deployment, 20);
    assert.deepEqual(await play(newClient(deployment), KEY), await play(deployment.redis, RAW));

    const client = newClient(deployment);
    assert.deepEqual(await Promise.all([client.del(KEY), client.hset(KEY, 'c', 1)]), [1, 1]);
    assert.deepEqual([await client.hgetall(KEY), (await keyStatus(client, KEY)).shards], [{ c: '1' }, 3]);
  });

  test.newer('Redis 8', 'a vector set keeps the types of its replies', async (deployment) => {
    const options = { protocol: 3, replyMapping: 'resp3' };
    const play = async (client: Redis, key: string) => [
      await client.call('VADD', key, 'VALUES', 2, 1, 0, 'east'),
      await client.call('VISMEMBER', key, 'west'),
      await client.call('VSIM', key, 'ELE', 'east', 'WITHSCORES'),
    ];
    assert.deepEqual(
      await play(newClient(deployment, options), KEY),
      await play(deployment.connect(options), RAW),
    );
  });
});
