import assert from 'node:assert/strict';
import * as v5 from 'ioredis5';
import { ChunkedString, findHotKeys, planSplit, scanKeys, ShardedHash } from '../../src';
import { StoredKey } from '../../src/layout/stored-key';
import { cli } from '../support/cli';
import { digest, fillHash } from '../support/data';
import { startCluster } from '../support/deployment';
import { migrationFolder } from '../support/migrations';
import { suite } from '../support/suite';

suite('the command line beside other data', (test) => {
  test.newer(
    'Valkey 9',
    "a cluster's database is the one in the URL, or in redisOptions",
    async (deployment) => {
      const [zero, three] = [deployment.redis, deployment.connect({ db: 3 })];
      await Promise.all([
        zero.hset('carts', 'db', 0),
        three.hset('carts', 'db', 3),
        fillHash(three, 'h', 100),
      ]);
      assert.equal((await cli(`${deployment.url}/3`, 'delete', 'carts', '--yes')).code, 0);
      assert.deepEqual([await zero.exists('carts'), await three.exists('carts')], [1, 0]);

      await three.call('HEXPIRE', 'h', 1000, 'FIELDS', 1, 'f1');
      assert.equal((await planSplit(three, 'h', { shards: 4, allowDirectCalls: true })).fieldTtls, true);
      assert.match((await scanKeys(three)).notices.join(), /^Database 0 was not scanned; it has 1 keys\.$/);
    },
    (binary) => startCluster({ config: ['cluster-databases 16'] }, binary),
  );

  test.cluster('a database that a cluster does not have is an error', async ({ redis, url }) => {
    await redis.set('k', 'v');
    const { code } = await cli(`${url}/99`, 'delete', 'k', '--yes');
    assert.deepEqual([code, await redis.exists('k')], [2, 1]);
  });

  test('a mistyped command line shows no secret', async () => {
    const lines = [
      ['scan', '--uri=valkeys://user:SECRET@127.0.0.1:1'],
      ['scan', '--password=SECRET'],
      ['scan', '-aSECRET'],
      ['scan', '--webhok=https://127.0.0.1:1/SECRET'],
      ['valkey://user:SECRET@127.0.0.1:1'],
      ['split', 'h', '--shards', 'user:SECRET@127.0.0.1:1'],
      ['scan', '--url', 'other://user:SECRET@127.0.0.1:1'],
    ];
    for (const { code, stdout, stderr } of await Promise.all(lines.map((line) => cli(undefined, ...line)))) {
      assert.equal(code, 2);
      assert.doesNotMatch(stdout + stderr, /SECRET/);
    }
  });

  test.standalone('a ledger that is some other key is refused, and not shown', async (deployment) => {
    const { redis, url } = deployment;
    await Promise.all([
      redis.hset('h', 'a', 'SECRET'),
      redis.hset('like', 'a', '{"checksum":SECRET'),
      redis.set('s', 'SECRET'),
    ]);
    const [dir, before] = [
      migrationFolder("boundList({ key: 'l', max: 1, keep: 'head' })"),
      await digest(deployment),
    ];
    for (const ledger of ['h', 'like', 's']) {
      const { code, stdout, stderr } = await cli(
        url,
        'migrate',
        'up',
        '--yes',
        '--dir',
        dir,
        '--ledger',
        ledger,
      );
      assert.deepEqual([code, stdout], [1, '']);
      assert.match(stderr, /^keyshard: "\w+" holds other data, and is not a migration ledger\.[\w .]*\n$/);
    }
    assert.deepEqual(await digest(deployment), before);
  });

  test.both('scan exits 1 beside a key that cannot be read', async (deployment) => {
    const { redis, url } = deployment;
    for (const key of ['fence', 'empty', 'both', 'sound'])
      await new ShardedHash(redis, key, { shards: 2 }).hset('f', 'v');
    await new ShardedHash(redis, 'empty').hdel('f');
    await new ChunkedString(redis, 'text').set('x'.repeat(400_000));
    assert.equal((await cli(url, 'scan')).code, 0);
    const lost = [
      'both',
      ...['fence', 'both'].map((key) => StoredKey.of(redis, key).names.manifest),
      ...(await deployment.keys('*chunk.*.1')),
    ];
    for (const key of lost) await redis.del(key);
    await redis.set(StoredKey.of(redis, 'empty').names.manifest, 'junk');
    const { code, stdout } = await cli(url, 'scan');
    assert.equal(code, 1);
    assert.match(stdout, /keyshard repair fence[^]*4 keys cannot be read/);
    assert.deepEqual((await scanKeys(redis)).damagedKeys.map(({ key }) => key).sort(), [
      'both',
      'empty',
      'fence',
      'text',
    ]);
  });

  test.standalone('MONITOR survives a busy server on ioredis 5', async (deployment) => {
    // One script keeps lines coming in the same packet as MONITOR's own reply, and after its end.
    const flood = () => deployment.redis.eval(`for i = 1, 50 do redis.call('GET', 'hot') end`, 0);
    let isOver = false;
    const loads = Array.from({ length: 8 }, async () => {
      while (!isOver) await flood();
    });
    try {
      for (let round = 0; round < 10; round++)
        assert.equal(
          (await findHotKeys(deployment.connect({}, v5), { monitorMs: 30 })).hotKeys[0]!.key,
          'hot',
        );
    } finally {
      isOver = true;
      await Promise.all(loads);
    }
  });
});
