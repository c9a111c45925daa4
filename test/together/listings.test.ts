import assert from 'node:assert/strict';
import { withSharding } from '../../src';
import { fillHash, split } from '../support/data';
import type { Deployment } from '../support/deployment';
import { withProxy } from '../support/keyshard-proxy';
import { NODE_REDIS, nodeRedisFor } from '../support/node-redis';
import { suite } from '../support/suite';

const KEYS = { keys: ['k:*'] };
const BY_TYPE = {
  hash: ['k:hash', 'k:{tagged}', 'other'],
  set: ['k:set'],
  zset: [],
  string: ['k:text'],
  list: ['k:list'],
};
const ALL = Object.values(BY_TYPE).flat().sort();

const LISTING = `if ARGV[1] == 'SCAN' then return redis.call('SCAN', unpack(ARGV, 2)) end
return redis.call(unpack(ARGV))`;

async function fill({ redis }: Deployment) {
  await Promise.all(BY_TYPE.hash.map((key) => fillHash(redis, key, 20)));
  await Promise.all([redis.sadd('k:set', 'a'), redis.set('k:text', 'a'), redis.rpush('k:list', 'a')]);
  for (const key of ['k:hash', 'k:{tagged}', 'k:set']) await split(redis, key, 4);
}

function scanOf(type: string) {
  return ['SCAN', '0', 'TYPE', type, 'COUNT', '1000'];
}

/** `run` sends one command, and resolves to its reply. */
async function assertListsAsPlain(run: (words: string[]) => Promise<any>) {
  for (const [type, names] of Object.entries(BY_TYPE)) {
    const [cursor, found] = await run(scanOf(type));
    assert.deepEqual([cursor, found.sort()], ['0', names], type);
  }
  assert.deepEqual((await run(['SCAN', '0', 'COUNT', '1000']))[1].sort(), ALL);
  assert.deepEqual((await run(['keys', '*'])).sort(), ALL);
  for (let draw = 0; draw < 20; draw++) assert.ok(ALL.includes(await run(['RANDOMKEY'])));
}

function inTransaction(client: any, ...before: string[][]) {
  return async ([name, ...args]: string[]) => {
    const results = await client.multi([...before, [name!.toLowerCase(), ...args]]).exec();
    return results.at(-1)[0] ?? results.at(-1)[1];
  };
}

suite('listings of keys', (test) => {
  test.standalone('in a transaction, they show a sharded key once, with its type', async (deployment) => {
    await fill(deployment);
    const client = withSharding(deployment.connect(), KEYS);
    await assertListsAsPlain(inTransaction(client));
    await assertListsAsPlain(inTransaction(client, ['hget', 'k:hash', 'f1']));
    const badScan = ['SCAN', '0', 'TYPE', 'hash', 'COUNT', '0'];
    assert.equal((await inTransaction(client)(badScan)).message, 'ERR syntax error');

    const other = await deployment.open(withSharding(nodeRedisFor(deployment.site, NODE_REDIS.newest), KEYS));
    await assertListsAsPlain(async (words) => (await other.multi().addCommand(words).exec())[0]);
    await withProxy(deployment.url, ['--keys', 'k:*'], (proxy) =>
      assertListsAsPlain(inTransaction(proxy.connect())),
    );
  });

  test.standalone('a user who is held to some keys still sees the others', async (deployment) => {
    await fill(deployment);
    await assertListsAsPlain(inTransaction(withSharding(await deployment.connectAs('~k:* +@all'), KEYS)));
  });

  for (const declared of [['k:hash'], ['k:text'], ['other'], []]) {
    test.standalone(`so they do in a script whose KEYS are [${declared.join()}]`, async (deployment) => {
      await fill(deployment);
      const client = withSharding(deployment.connect(), KEYS);
      const script = [LISTING, String(declared.length), ...declared];
      await assertListsAsPlain((words) => client.call('EVAL', ...script, ...words));
      await assertListsAsPlain((words) => inTransaction(client)(['EVAL', ...script, ...words]));

      const failing = "redis.call('SELECT', 0) redis.call('KEYS', '*')\nreturn redis.call('INCR', 'other')";
      if (declared.includes('k:hash')) return;
      const errorOf = (redis: any) => redis.eval(failing, declared.length, ...declared).catch(String);
      assert.equal(await errorOf(client), await errorOf(deployment.redis));
    });
  }

  test.standalone('a script does not list a key that it has deleted', async (deployment) => {
    await fill(deployment);
    const script = "redis.call('DEL', KEYS[1]) return redis.call('KEYS', 'k:h*')";
    assert.deepEqual(await withSharding(deployment.connect(), KEYS).eval(script, 1, 'k:hash'), []);
  });
});
