import assert from 'node:assert/strict';
import { abortMove, diagnoseKey, keyStatus, repairKey, ShardedHash, splitKey } from '../../src';
import { StoredKey } from '../../src/layout/stored-key';
import { fillHash, halfSplit, manifestOf, rejects, split, SPREAD } from '../support/data';
import { imitate, type Rule } from '../support/imitation';
import { suite } from '../support/suite';
import { alongside } from '../support/wait';

suite('old code', (test) => {
  test.cluster('calls that keep coming abort even a quick move', async ({ redis }) => {
    const contents = await fillHash(redis, 'h', 100);
    const oldCode = () => redis.hget('h', 'f1').catch(() => undefined);
    await rejects(
      alongside(splitKey(redis, 'h', { shards: 4, rehearseMs: 0 }), 700, oldCode),
      'MOVE_ABORTED',
      /calls on the key were failing/,
    );
    assert.deepEqual(await redis.hgetall('h'), contents);
  });

  test.newer('Redis 8', 'they do so with error statistics turned off', async ({ redis }) => {
    await fillHash(redis, 'h', 10);
    for (let kind = 0; kind < 130; kind++)
      await redis.eval(`return redis.error_reply('KIND${kind} failed')`, 0).catch(() => undefined);
    assert.match(await redis.info('errorstats'), /ERRORSTATS_DISABLED/);
    const oldCode = () => redis.hget('h', 'f1').catch(() => undefined);
    await rejects(
      alongside(splitKey(redis, 'h', { shards: 4, rehearseMs: 0 }), 100, oldCode),
      'MOVE_ABORTED',
    );
  });

  test.standalone('they do so in an imitation of a service that counts no errors', async (deployment) => {
    await fillHash(deployment.redis, 'h', 10);
    const countsNothing: Rule = ([name]) =>
      name === 'INFO' && { edit: (reply) => reply.replaceAll('error', 'other') };
    const oldCode = () => deployment.redis.hget('h', 'f1').catch(() => undefined);
    await imitate(deployment.site.ports[0]!, countsNothing, (port) => {
      const move = splitKey(deployment.connect({ port }), 'h', { shards: 4, rehearseMs: 0 });
      return rejects(alongside(move, 100, oldCode), 'MOVE_ABORTED');
    });
  });

  test.eachPlacement('upgraded clients, status and other keys do not', async (deployment, placement) => {
    const { redis } = deployment;
    await Promise.all([fillHash(redis, 'h', 3000), redis.set('text', 'x')]);
    const sleepers = Array.from({ length: 12 }, () => new ShardedHash(deployment.connect(), 'h'));
    await Promise.all(sleepers.map((hash) => hash.hget('f1')));
    // Either move lasts until every client has woken: a copy reads each field twice.
    const rate = placement.together ? 550 : 1100;
    let turn = 0;
    const others = () =>
      Promise.all([
        sleepers[turn++ % 12]!.hget('f1'),
        keyStatus(redis, 'h'),
        turn < 12 && diagnoseKey(redis, 'h'),
        redis.hget('text', 'f').catch(() => undefined),
      ]);
    assert.equal(
      (
        await alongside(
          splitKey(deployment.connect(), 'h', { ...placement, shards: 4, rehearseMs: 0, rate }),
          400,
          others,
        )
      ).shards,
      4,
    );
    assert.ok(turn >= 12);
  });

  test.standalone('upgraded clients that wake up one by one do not hide it', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 10);
    const sleepers = Array.from({ length: 10 }, () => new ShardedHash(deployment.connect(), 'h'));
    await Promise.all(sleepers.map((hash) => hash.hget('f1')));
    const both = () =>
      Promise.all([sleepers.pop()?.hget('f1'), redis.hget('h', 'f1').catch(() => undefined)]);
    await rejects(alongside(splitKey(redis, 'h', { shards: 4, rehearseMs: 0 }), 500, both), 'MOVE_ABORTED');
  });

  test.standalone('a renamed fence is not taken for a key', async ({ redis }) => {
    await new ShardedHash(redis, 'old', { shards: 4 }).hset('f', 'v');
    await redis.rename('old', 'new');
    await rejects(repairKey(redis, 'new'), 'LAYOUT_DAMAGED', /Rename it back/);
  });

  test.standalone(
    'renewals by upgraded clients do not hide it, nor does an LFU policy',
    async (deployment) => {
      const { redis } = deployment;
      await deployment.configure('maxmemory-policy', 'volatile-lfu');
      const contents = await fillHash(redis, 'h', 10);
      const hash = new ShardedHash(deployment.connect(), 'h');
      const both = () =>
        Promise.all([hash.expire(1000), redis.multi().hset('h', 'f1', 'v1').expire('h', 1000).exec()]);
      await rejects(alongside(splitKey(redis, 'h', { shards: 4, rehearseMs: 0 }), 100, both), 'MOVE_ABORTED');
      assert.deepEqual([await redis.hgetall('h'), (await redis.ttl('h')) > 990], [contents, true]);
    },
  );

  test.standalone('a user who may not look is told that it cannot tell', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 10);
    const notices: string[] = [];
    const move = splitKey(await deployment.connectAs('~* +@all -monitor'), 'h', {
      shards: 2,
      rehearseMs: 0,
      onNotice: (notice) => notices.push(notice),
    });
    await alongside(move, 100, () => redis.hget('h', 'f').catch(() => undefined));
    assert.match(notices.join(), /cannot tell.*MONITOR/);
  });

  test.both('a manifest that was removed is damage, and repair puts it back', async (deployment) => {
    const { redis } = deployment;
    for (const key of ['rest', 'moving']) {
      const contents = await fillHash(redis, key, 700);
      const runner = await halfSplit(deployment, key, 3);
      if (key === 'rest') await runner.finish();
      await redis.del(StoredKey.of(redis, key).names.manifest);
      if (key === 'moving') await rejects(runner.finish(), 'LAYOUT_DAMAGED');
      await rejects(
        new ShardedHash(deployment.connect(), key).hget('f1'),
        'LAYOUT_DAMAGED',
        /keyshard repair/,
      );
      await repairKey(redis, key);
      await split(redis, key, 3);
      assert.deepEqual(await new ShardedHash(redis, key).hgetall(), contents);
    }
  });
});

suite('a swap that a failover lost', (test) => {
  const rewind = async (redis: any, manifest: object) => {
    const text = JSON.stringify(manifest);
    await redis.mset('h', `keyshard:fence ${text}`, StoredKey.of(redis, 'h').names.manifest, text);
  };

  test.standalone('a publish is made up for by repair', async (deployment) => {
    const { redis } = deployment;
    const contents = await fillHash(redis, 'h', 1000);
    await split(redis, 'h', 3, SPREAD);
    const resting = await manifestOf(redis, 'h');
    const runner = await halfSplit(deployment, 'h', 5, SPREAD);
    await rewind(redis, resting);
    await rejects(runner.finish(), 'MOVE_STOPPED', /lost the move.*repair/);
    await rejects(new ShardedHash(deployment.connect(), 'h').hget('f1'), 'LAYOUT_DAMAGED');
    assert.match((await diagnoseKey(redis, 'h')).damage!, /failover/);
    await repairKey(redis, 'h');
    assert.deepEqual(await new ShardedHash(redis, 'h').hgetall(), contents);
  });

  test.standalone('a commit, or the start of an abort, is repeated', async (deployment) => {
    const { redis } = deployment;
    const contents = await fillHash(redis, 'h', 1000);
    await split(redis, 'h', 3, SPREAD);
    for (const lost of ['abort', 'commit']) {
      const runner = await halfSplit(deployment, 'h', 5, SPREAD);
      const copying = await manifestOf(redis, 'h');
      await new ShardedHash(redis, 'h').hset('f1', lost);
      if (lost === 'abort') await abortMove(redis, 'h');
      await runner.finish().catch(() => undefined);
      await rewind(redis, copying);
      await split(redis, 'h', 5, SPREAD).catch((error) =>
        assert.deepEqual([lost, error.code], ['abort', 'MOVE_ABORTED']),
      );
      assert.deepEqual(await new ShardedHash(deployment.connect(), 'h').hgetall(), { ...contents, f1: lost });
    }
  });
});
