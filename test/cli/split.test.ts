import assert from 'node:assert/strict';
import { once } from 'node:events';
import { type AddressInfo, createServer } from 'node:net';
import { ShardedHash } from '../../src';
import { parseAddress } from '../../src/cli/address';
import { kill } from '../support/children';
import { cli, startCli } from '../support/cli';
import { elementsMoved, digest, fillHash } from '../support/data';
import { startStandalone } from '../support/deployment';
import { freePort, HOST } from '../support/server';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const QUICK = ['--yes', '--allow-direct-calls'];

function assertOneLine(
  result: { code: number | null; stdout: string; stderr: string },
  code: number,
  message: RegExp,
) {
  assert.match(result.stderr, /^keyshard: [^\n]+\n$/);
  assert.match(result.stderr, message);
  assert.deepEqual([result.code, result.stdout], [code, '']);
}

suite('keyshard split', (test) => {
  test.both('plans, splits, reports and cleans up', async (deployment) => {
    const { url, redis } = deployment;
    const contents = await fillHash(redis, 'user:online', 5000);
    const before = await digest(deployment);
    const unconfirmed = await cli(url, 'split', 'user:online', '--shards', 8, '--rehearse', 0.3);
    assert.match(unconfirmed.stdout, /from a plain key to 8 shards[^]*5,000 elements/);
    assert.match(unconfirmed.stderr, /--yes/);
    assert.equal(unconfirmed.code, 2);
    assert.deepEqual(await digest(deployment), before);

    const done = await cli(undefined, 'split', 'user:online', '--shards', 8, '--yes', '--json', '--url', url);
    assert.deepEqual(JSON.parse(done.stdout), {
      key: 'user:online',
      shards: 8,
      moved: true,
      copiesAwaitingCleanup: redis.isCluster ? 1 : 0,
    });
    assert.match(done.stderr, redis.isCluster ? /^copy .*^verify /ms : /^move /m);
    assert.deepEqual([done.code, (await cli(url, 'split', 'user:online', '--shards', 8)).code], [0, 0]);

    const status = (await cli(url, 'status', 'user:online')).stdout;
    if (redis.isCluster) {
      assert.match(status, /8 shards[^]*spread[^]*5,000 elements[^]*keyshard cleanup user:online/);
    } else {
      assert.match(status, /8 shards[^]*together[^]*5,000 elements/);
      assert.doesNotMatch(status, /cleanup/);
    }
    assert.equal((await cli(url, 'cleanup', 'user:online', '--yes')).code, 0);
    const { keys } = JSON.parse((await cli(url, 'status', '--json')).stdout);
    assert.deepEqual(
      keys.map((key: any) => [key.key, key.shards, key.copiesAwaitingCleanup]),
      [['user:online', 8, 0]],
    );
    assert.deepEqual(await new ShardedHash(redis, 'user:online').hgetall(), contents);
  });

  test.cluster('resumes after kill -9, from where it was', async ({ url, redis }) => {
    const contents = await fillHash(redis, 'h', 20_000);
    const first = startCli(url, ['split', 'h', '--shards', 4, '--rate', 5000, ...QUICK]);
    await until('a part is copied', async () => (await elementsMoved(redis, 'h')) > 4000);
    await kill(first.child);
    await new ShardedHash(redis, 'h').hset('f1', 'new');

    const second = await cli(url, 'split', 'h', '--shards', 4, ...QUICK);
    assert.equal(second.code, 0, second.stderr);
    assert.match(second.stdout, /^Resume/);
    assert.doesNotMatch(second.stderr, /copy 0\//);
    assert.deepEqual(await new ShardedHash(redis, 'h').hgetall(), { ...contents, f1: 'new' });
  });

  test.standalone('bad input gets one line, and changes nothing', async (deployment) => {
    const { url, redis } = deployment;
    await Promise.all([redis.rpush('list', 'a'), fillHash(redis, 'h', 5)]);
    const before = await digest(deployment);
    assertOneLine(await cli(url, 'split', 'none', '--shards', 4, '--yes'), 1, /"none" does not exist/);
    assertOneLine(await cli(url, 'split', 'list', '--shards', 4, '--yes'), 1, /is a list/);
    for (const shards of ['0', '65537', '1.5', 'many'])
      assertOneLine(await cli(url, 'split', 'h', '--shards', shards, '--yes'), 2, /65,536/);
    assertOneLine(await cli(undefined, 'status'), 2, /--url/);
    assertOneLine(await cli(`${url}/99`, 'split', 'h', '--shards', 4, '--yes'), 2, /DB index/);
    assert.deepEqual(await digest(deployment), before);
  });

  test('a dead or silent server gets one line', async () => {
    assertOneLine(
      await cli(`redis://${HOST}:${await freePort()}`, 'status'),
      2,
      /Cannot connect.*ECONNREFUSED/,
    );
    const silent = createServer((socket) => socket.resume()).listen(0, HOST);
    await once(silent, 'listening');
    assertOneLine(
      await cli(`redis://${HOST}:${(silent.address() as AddressInfo).port}`, 'status'),
      2,
      /no answer/,
    );
    silent.close();
  });

  test.on(startStandalone, 'passwords work, and never appear', async (deployment) => {
    await deployment.configure('requirepass', 'p@ss/w#rd');
    const at = (password: string) => deployment.url.replace('//', `//:${password}@`);
    assert.equal((await cli(at('p%40ss%2Fw%23rd'), 'status')).code, 0);
    assert.equal((await cli(at('p@ss/w#rd'), 'status')).code, 0);
    assertOneLine(await cli(deployment.url, 'status'), 2, /needs a password/);
    assertOneLine(await cli(at('hunter2'), 'status'), 2, /password is wrong/);
    const mistakes = [
      ['status'],
      ['status', `--ulr=${at('hunter2')}`],
      [at('hunter2')],
      ['status', '--help'],
      ['status', '--url', `${at('hunter2')}x`],
    ];
    for (const args of mistakes)
      assert.doesNotMatch(JSON.stringify(await cli(at('hunter2'), ...args)), /hunter2/);
  });

  test.standalone('key names stay text', async ({ url, redis }) => {
    await redis.hset(Buffer.from("a'\x1b[2J\xff", 'latin1'), 'f', 'v');
    const { stdout } = await cli(
      url,
      'split',
      "a'\\x1b[2J\\xff",
      '--escaped',
      '--shards',
      2,
      '--spread',
      ...QUICK,
    );
    assert.ok(
      stdout.includes("keyshard cleanup 'a'\\''\\x1b[2J\\xff' --escaped") && !stdout.includes('\x1b'),
      stdout,
    );
    assert.equal(JSON.parse((await cli(url, 'status', '--json')).stdout).keys[0].keyBase64, 'YScbWzJK/w==');
  });

  test('reads every form of address', () => {
    assert.deepEqual(parseAddress('rediss://app:s%3Ae:c@[::1]/3'), {
      endpoints: [{ host: '::1', port: 6379 }],
      username: 'app',
      password: 's:e:c',
      tls: true,
      db: 3,
      family: undefined,
      sentinel: undefined,
    });
    const { endpoints, sentinel, db } = parseAddress('redis+sentinel://a,b:1/main/2?sentinelPassword=x');
    assert.deepEqual(
      [endpoints.map(({ port }) => port), sentinel, db],
      [[26_379, 1], { name: 'main', username: undefined, password: 'x' }, 2],
    );
    for (const bad of [
      'localhost',
      'http://a',
      'redis://a:99999',
      'redis://a/x',
      'redis://a?x=1',
      'redis+sentinel://a',
    ]) {
      assert.throws(() => parseAddress(bad), { code: 'INVALID_ARGUMENT' });
    }
  });
});
