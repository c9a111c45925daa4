import assert from 'node:assert/strict';
import { buffer, cleanupKey, keyStatus, planSplit, ShardedHash } from '../../src';
import { StoredKey } from '../../src/layout/stored-key';
import { keysBesideIndex } from '../support/collecting';
import {
  collect,
  digest,
  fillHash,
  halfSplit,
  heldSplit,
  manifestOf,
  rejects,
  split,
  SPREAD,
} from '../support/data';
import { imitate, type Rule } from '../support/imitation';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';

suite('split', (test) => {
  test.both('makes even shards, and keeps the old copy until cleanup', async (deployment) => {
    const { redis } = deployment;
    const contents = await fillHash(redis, '{a}:h', 12_000);
    const stages = new Set<string>();
    const result = await split(redis, '{a}:h', 12, {
      ...SPREAD,
      onProgress: ({ stage, done, total }) => done === total && stages.add(stage),
    });
    assert.deepEqual(result, { key: '{a}:h', shards: 12, moved: true, copiesAwaitingCleanup: 1 });
    assert.ok(stages.has('copy') && stages.has('verify'));

    const { size } = await keyStatus(redis, '{a}:h');
    assert.ok(size!.elements === 12_000 && size!.emptiestShard > 880 && size!.fullestShard < 1120);
    const gates = await deployment.onPrimaries(async (admin) => (await admin.keys('*:gate')).length);
    assert.ok(gates.every((count) => count >= 12 / gates.length - 1));
    await assert.rejects(redis.hget('{a}:h', 'f1'), /WRONGTYPE/);
    const [frozen] = await deployment.keys('*:frozen');
    assert.deepEqual(await redis.hgetall(frozen!), contents);

    const { freed, bytesFreed } = await cleanupKey(redis, '{a}:h');
    assert.deepEqual(
      [freed, bytesFreed! > 12_000 * 10, await cleanupKey(redis, '{a}:h')],
      [1, true, { freed: 0, bytesFreed: 0 }],
    );
    assert.equal(
      (await keysBesideIndex(deployment)).length,
      12 * 2 + 3,
      'shards and gates, two fences and the manifest',
    );
    assert.deepEqual(await new ShardedHash(redis, '{a}:h').hgetall(), contents);
    assert.equal((await split(redis, '{a}:h', 12)).moved, false);
  });

  test.standalone('makes even shards in place, and leaves no old copy', async (deployment) => {
    const { redis } = deployment;
    const contents = await fillHash(redis, '{a}:h', 12_000);
    const stages = new Set<string>();
    const result = await split(redis, '{a}:h', 12, {
      onProgress: ({ stage, done, total }) => done === total && stages.add(stage),
    });
    assert.deepEqual(result, { key: '{a}:h', shards: 12, moved: true, copiesAwaitingCleanup: 0 });
    assert.deepEqual([...stages], ['move']);

    const { size } = await keyStatus(redis, '{a}:h');
    assert.ok(size!.elements === 12_000 && size!.emptiestShard > 880 && size!.fullestShard < 1120);
    await assert.rejects(redis.hget('{a}:h', 'f1'), /WRONGTYPE/);
    assert.equal(
      (await keysBesideIndex(deployment)).length,
      12 * 2 + 2,
      'shards and gates, the fence and the manifest',
    );
    assert.deepEqual(await new ShardedHash(redis, '{a}:h').hgetall(), contents);
    assert.equal((await split(redis, '{a}:h', 12)).moved, false);
  });

  test.both('reshards, and merges back to a key that raw clients can use', async (deployment) => {
    const { redis } = deployment;
    const contents = await fillHash(redis, 'h', 2000);
    const sleeper = new ShardedHash(deployment.connect(), 'h');
    for (const shards of [5, 1000, 3, 1]) {
      await split(redis, 'h', shards);
      await cleanupKey(redis, 'h');
      if (shards === 5) await sleeper.hget('f0');
    }
    await sleeper.hset('late', '1');
    assert.deepEqual(await redis.hgetall('h'), { ...contents, late: '1' });
  });

  test.both('copies bytes, not text', async ({ redis }) => {
    const key = Buffer.from([0xff, 0x7b, 0xfe]);
    const pairs = Array.from({ length: 256 }, (_, byte) => [
      Buffer.from([byte]),
      Buffer.from([0xc3, byte, 0]),
    ]);
    await redis.hset(key, pairs.flat());
    await split(redis, key, 4);
    const copied = await collect(new ShardedHash(redis, key, { codec: buffer() }).entriesBuffer());
    assert.deepEqual(
      copied.sort((a, b) => a[0].compare(b[0])),
      pairs,
    );
  });

  test.eachPlacement('bounds batches by bytes', async (deployment, placement) => {
    const redis = deployment.connect();
    await fillHash(deployment.redis, 'h', 300, (index) => String(index).repeat(100_000).slice(0, 100_000));
    const sizes: number[] = [];
    const sizeOf = (data: unknown): number =>
      Array.isArray(data) ? data.reduce((total, item) => total + sizeOf(item), 0) : String(data).length;
    const send = redis.sendCommand.bind(redis);
    redis.sendCommand = (command) => {
      command.promise.then((reply) => sizes.push(sizeOf(reply), sizeOf(command.args))).catch(() => undefined);
      return send(command);
    };
    await split(redis, 'h', 2, placement);
    assert.ok(Math.max(...sizes) < 1_500_000, `the largest was ${Math.max(...sizes)} bytes of 30 MB`);
    assert.equal(await new ShardedHash(redis, 'h').hget('f7'), '7'.repeat(100_000));
  });

  test.both(
    'refuses a missing key, another type and a bad count, and changes nothing',
    async (deployment) => {
      const { redis } = deployment;
      await Promise.all([redis.rpush('list', 'a'), redis.set('text', 'a'), fillHash(redis, 'h', 10)]);
      const before = await digest(deployment);
      await rejects(split(redis, 'none', 4), 'KEY_NOT_FOUND', /"none"/);
      await rejects(split(redis, 'list', 4), 'WRONG_TYPE', /is a list/);
      await rejects(split(redis, 'text', 4), 'WRONG_TYPE', /is a string/);
      for (const shards of [0, 65_537, 1.5, NaN])
        await rejects(split(redis, 'h', shards), 'INVALID_ARGUMENT', /65,536/);
      assert.equal((await planSplit(redis, 'h', { shards: 65_536, rehearseMs: 300 })).action, 'move');
      assert.deepEqual(await digest(deployment), before);
    },
  );

  test.eachPlacement('refuses another shard count during a move', async (deployment, placement) => {
    await fillHash(deployment.redis, 'h', 10);
    const runner = await heldSplit(deployment, 'h', 4, placement);
    await rejects(split(deployment.redis, 'h', 5), 'MOVE_IN_PROGRESS', /keyshard split h --shards 4/);
    await runner.finish();
  });

  test.standalone('stops if a copied field has another value', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 2000);
    const runner = await halfSplit(deployment, 'h', 2, SPREAD);
    const shard = (await deployment.keys('*:count'))[0]!.replace(':count', '');
    await redis.hset(shard, (await redis.hrandfield(shard)) as string, 'changed');
    await rejects(runner.finish(), 'MOVE_STOPPED', /another value.*keyshard abort h/);
  });

  test.standalone('does not trust the end of a scan', async (deployment) => {
    const contents = await fillHash(deployment.redis, 'h', 3000);
    const redis = deployment.connect();
    const send = redis.sendCommand.bind(redis);
    let scansToCutShort = 3;
    // As after a restart: a cursor that skips most of the table, in the copy and in the verifying passes.
    redis.sendCommand = (command) => {
      const isFrozenScan = command.name === 'hscan' && String(command.args[0]).endsWith(':frozen');
      if (isFrozenScan && command.args[1] !== '0' && scansToCutShort-- > 0)
        command.args[1] = '18446744073709551615';
      return send(command);
    };
    await split(redis, 'h', 4, SPREAD);
    assert.ok(scansToCutShort < 0);
    assert.deepEqual(await new ShardedHash(redis, 'h').hgetall(), contents);
  });

  test.standalone('does not trust the end of a scan in place either', async (deployment) => {
    const contents = await fillHash(deployment.redis, 'h', 3000);
    let scansToCutShort = 3;
    const cutShort: Rule = (words) => {
      const isStep = words[0] === 'EVAL' && words[2] === '2' && words[4]!.endsWith(':count');
      // A step's last arguments are its cursor, its count and a flag.
      const isCut = isStep && words.at(-3) !== '0' && scansToCutShort-- > 0;
      return isCut && { words: words.with(-3, '18446744073709551615') };
    };
    await imitate(deployment.site.ports[0]!, cutShort, (port) => split(deployment.connect({ port }), 'h', 4));
    assert.ok(scansToCutShort < 0);
    assert.deepEqual(await new ShardedHash(deployment.redis, 'h').hgetall(), contents);
  });

  test.eachPlacement('a runner that was overtaken publishes nothing later', async (deployment, placement) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 100);
    const zombie = await heldSplit(deployment, 'h', 4, placement);
    await split(redis, 'h', 4, placement);
    await split(redis, 'h', 2, placement);
    await zombie.finish();
    assert.equal((await keyStatus(redis, 'h')).shards, 2);
  });

  test.standalone('a newer stored format is refused', async (deployment) => {
    const { redis } = deployment;
    await new ShardedHash(redis, 'h', { shards: 2 }).hset('f', 'v');
    await redis.set(
      StoredKey.of(redis, 'h').names.manifest,
      JSON.stringify({ ...(await manifestOf(redis, 'h')), format: 4 }),
    );
    await rejects(new ShardedHash(deployment.connect(), 'h').hget('f'), 'NEWER_FORMAT', /format 4.*Upgrade/);
    await rejects(split(redis, 'h', 4), 'NEWER_FORMAT');
  });

  test.standalone('format 1, written out by hand, opens', async (deployment) => {
    const { redis } = deployment;
    const manifest =
      '{"format":1,"type":"hash","revision":1,"keyHash":1364005507,"cache":false,"deadline":null,"deadlineNumber":0,"retired":[],"cleaned":[],' +
      '"phase":"rest","home":{"id":"0123456789ab","shards":512,"plain":false,"expiring":false}}';
    await redis.mset('user:online', `keyshard:fence ${manifest}`, 'user:online{27828}:ks:manifest', manifest);
    await redis.hset('user:online{13991}:ks:0123456789ab:54', '42', 'ios');
    assert.equal(await new ShardedHash(redis, 'user:online').hget(42), 'ios');
    const runner = new Stepper(redis, (client) => split(client, 'user:online', 1));
    await runner.finish();
    assert.deepEqual(await redis.hgetall('user:online'), { 42: 'ios' });
  });
});
