import assert from 'node:assert/strict';
import { abortMove, deleteKey, planSplit, ShardedHash } from '../../src';
import { startCli } from '../support/cli';
import {
  digest,
  elementsMoved,
  evict,
  fields,
  fillHash,
  halfSplit,
  heldSplit,
  phaseOf,
  rejects,
  sourceKeys,
  split,
  SPREAD,
} from '../support/data';
import type { Deployment } from '../support/deployment';
import { migrationFolder, migrator } from '../support/migrations';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const kilobyte = () => 'x'.repeat(1000);

async function statOfEach(deployment: Deployment, field: string) {
  return Promise.all(deployment.servers.map(async (server) => Number(await server.info(field))));
}

/** Sets maxmemory so that the fullest node uses `share` of it. Resolves to a check that nothing was evicted since. */
async function fillTo(deployment: Deployment, share: number, policy = 'allkeys-lru') {
  // The buffers of the clients that filled it would count, and then shrink.
  await deployment.onPrimaries((admin) => admin.call('CLIENT', 'KILL', 'TYPE', 'normal'));
  await until('nothing is being freed', async () =>
    (await statOfEach(deployment, 'lazyfree_pending_objects')).every((count) => count === 0),
  );
  const evicted = await statOfEach(deployment, 'evicted_keys');
  const used = Math.max(...(await statOfEach(deployment, 'used_memory')));
  await deployment.configure('maxmemory', Math.round(used / share), 'maxmemory-policy', policy);
  return async () => assert.deepEqual(await statOfEach(deployment, 'evicted_keys'), evicted);
}

/** Leaves a move as a runner that was stopped does. */
async function abandonedSplit(deployment: Deployment, shards: number, placement = SPREAD) {
  const stop = new AbortController();
  const runner = await halfSplit(deployment, 'h', shards, { ...placement, cache: true, signal: stop.signal });
  stop.abort();
  await rejects(runner.finish(), 'INTERRUPTED');
}

/** The ways to end an abandoned move to four shards. */
const ENDINGS = {
  resume: (deployment: Deployment) => split(deployment.redis, 'h', 4),
  abort: (deployment: Deployment) => abortMove(deployment.redis, 'h'),
};

const KEEPING = { ...SPREAD, oldCopy: 'keep' } as const;

suite('a move causes no eviction', (test) => {
  test.both(
    'a cache with no room for a copy that is to be kept is refused, and the maxmemory that it is told is enough',
    async (deployment) => {
      const { redis } = deployment;
      await fillHash(redis, 'h', 8000, kilobyte);
      const assertNoEviction = await fillTo(deployment, 0.82);
      const before = await digest(deployment);
      await rejects(
        split(redis, 'h', 6, KEEPING),
        'MAY_EVICT',
        /--cache.*Neither is enough.*Raise maxmemory to \d+mb/,
      );
      const refusal = await split(redis, 'h', 6, { ...KEEPING, cache: true }).catch((error) => error);
      assert.equal(refusal.code, 'MOVE_REFUSED');
      assert.deepEqual(await digest(deployment), before);

      await deployment.configure('maxmemory', /Raise maxmemory to (\d+mb).*evict/.exec(refusal.message)![1]!);
      await split(redis, 'h', 6, { ...KEEPING, cache: true });
      assert.equal(await new ShardedHash(redis, 'h').hlen(), 8000);
      await assertNoEviction();
    },
  );

  test.standalone('a cache that has no room for a copy is moved in place', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 8000, kilobyte);
    const assertNoEviction = await fillTo(deployment, 0.82);
    await split(redis, 'h', 6, { cache: true, maxWaitMs: 5000 });
    assert.equal(await new ShardedHash(redis, 'h').hlen(), 8000);
    await assertNoEviction();
  });

  test.standalone(
    'one with no room even for that, and no other key to evict, is refused, and its advice is enough',
    async (deployment) => {
      const { redis } = deployment;
      await fillHash(redis, 'h', 8000, kilobyte);
      const assertNoEviction = await fillTo(deployment, 0.93);
      const before = await digest(deployment);
      await rejects(
        split(redis, 'h', 6),
        'MAY_EVICT',
        /--cache.*Neither is enough.*Raise maxmemory to \d+mb/,
      );
      const refusal = await split(redis, 'h', 6, { cache: true }).catch((error) => error);
      assert.equal(refusal.code, 'MOVE_REFUSED');
      assert.deepEqual(await digest(deployment), before);

      await deployment.configure('maxmemory', /Raise maxmemory to (\d+mb).*evict/.exec(refusal.message)![1]!);
      await split(redis, 'h', 6, { cache: true, maxWaitMs: 5000 });
      assert.equal(await new ShardedHash(redis, 'h').hlen(), 8000);
      await assertNoEviction();
    },
  );

  test.standalone('a resume is refused if the rest does not fit', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 8000, kilobyte);
    await abandonedSplit(deployment, 4);
    const assertNoEviction = await fillTo(deployment, 0.8);
    await rejects(
      planSplit(redis, 'h', { shards: 4 }),
      'MOVE_REFUSED',
      /the rest of.*--old-copy free.*keyshard abort/,
    );
    await rejects(split(redis, 'h', 4), 'MOVE_REFUSED');
    assert.equal((await planSplit(redis, 'h', { shards: 4, oldCopy: 'free' })).oldCopy, 'free');
    await abortMove(redis, 'h');
    await assertNoEviction();
  });

  for (const [policy, cache] of [
    ['allkeys-lru', true],
    ['volatile-lru', false],
  ] as const) {
    test.standalone(`a copy stops short of the limit under ${policy}`, async (deployment) => {
      const { redis } = deployment;
      await Promise.all([
        fillHash(redis, 'h', 1000, () => 'x'.repeat(20_000)),
        redis.set('other', 'v', 'EX', 1000),
      ]);
      const runner = await heldSplit(deployment, 'h', 4, { ...SPREAD, cache, maxWaitMs: 200 });
      const assertNoEviction = await fillTo(deployment, 0.88, policy);
      await rejects(runner.finish(), 'MOVE_STOPPED', /memory/);
      await assertNoEviction();
    });

    test.standalone(`a move in place evicts nothing near the limit under ${policy}`, async (deployment) => {
      const { redis } = deployment;
      await Promise.all([
        fillHash(redis, 'h', 1000, () => 'x'.repeat(20_000)),
        redis.set('other', 'v', 'EX', 1000),
      ]);
      const runner = await heldSplit(deployment, 'h', 4, { cache, maxWaitMs: 200 });
      const assertNoEviction = await fillTo(deployment, 0.96, policy);
      if (cache) await runner.finish();
      else await rejects(runner.finish(), 'MOVE_STOPPED', /could make Redis evict/);
      await assertNoEviction();
    });
  }

  test.standalone('an abort waits only where it would evict', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 1000);
    await abandonedSplit(deployment, 4);
    const written = fields(4000, kilobyte);
    await new ShardedHash(redis, 'h').hset(written);
    const assertNoEviction = await fillTo(deployment, 0.85);
    const notices: string[] = [];
    const abort = abortMove(redis, 'h', { onNotice: (notice) => notices.push(notice) });
    await until('it holds back', () => /could make Redis evict/.test(notices.join()));
    await assertNoEviction();
    await deployment.configure('maxmemory-policy', 'volatile-lru');
    await abort;
    assert.deepEqual(await redis.hgetall('h'), written);
  });

  test.standalone('migrations with `cache: true` are refused too', async (deployment) => {
    const { redis } = deployment;
    await Promise.all([
      fillHash(redis, 'h:0', 2000, kilobyte),
      redis.set('text', 'x'.repeat(2_000_000)),
      redis.mset(Object.fromEntries(Array.from({ length: 1000 }, (_, id) => [`p:${id}`, '{"a":1,"b":2}']))),
    ]);
    const assertNoEviction = await fillTo(deployment, 0.89);
    for (const call of [
      "shardHash({ key: 'h:0', shards: 4, together: false, oldCopy: 'keep' })",
      "importShards({ key: 'h', count: 1, shards: 4 })",
      "chunkString({ key: 'text' })",
      "splitObjects({ prefix: 'p', hot: ['a'] })",
    ]) {
      const up = (source: string) => migrator(redis, migrationFolder(source), { maxWaitMs: 200 });
      const refusalOf = async (source: string) => (await up(source).plan())[0]!.refusal!;
      assert.match(await refusalOf(call), /cache.*Neither is enough/);
      assert.match(await refusalOf(call.replace('{', '{ cache: true,')), /Raise maxmemory to \d+mb/);
    }
    await assertNoEviction();
  });

  test.standalone('boundList stops before its notes fill a cache', async (deployment) => {
    const { redis } = deployment;
    const lists = Array.from({ length: 3000 }, (_, id) => `list:${'x'.repeat(200)}${id}`);
    await Promise.all(lists.map((list) => redis.rpush(list, 'a', 'b')));
    await redis.setrange('ballast', 20_000_000, 'x');
    const dir = migrationFolder("boundList({ match: 'list:*', max: 1, keep: 'head' })");
    const assertNoEviction = await fillTo(deployment, 0.94);
    await rejects(migrator(redis, dir, { maxWaitMs: 0 }).up(), 'MOVE_STOPPED', /evict/);
    await assertNoEviction();
  });
});

suite('a move of large values causes no eviction', (test) => {
  const megabytes = (count: number) => 'x'.repeat(count * 1_000_000);
  const adviceIn = (refusal: string) => /Raise maxmemory to (\d+mb)/.exec(refusal)![1]!;

  /** Unlike Redis 7, Redis 8 counts the memory of scripts towards maxmemory. */
  function onBothVersions(name: string, body: (deployment: Deployment) => Promise<void>) {
    test.standalone(name, body);
    test.newer('Redis 8', name, body);
  }

  /** Redis evicts only as a command starts, so a reply that is too big shows best in the bytes that it sent. */
  async function bytesSentDuring(deployment: Deployment, work: () => Promise<unknown>) {
    const [before] = await statOfEach(deployment, 'total_net_output_bytes');
    await work();
    const [after] = await statOfEach(deployment, 'total_net_output_bytes');
    return after! - before!;
  }

  onBothVersions('a plan reads none of them', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 4, () => megabytes(2));
    const assertNoEviction = await fillTo(deployment, 0.89);
    const plan = () => rejects(planSplit(redis, 'h', { ...SPREAD, shards: 4, cache: true }), 'MOVE_REFUSED');
    assert.ok((await bytesSentDuring(deployment, plan)) < 500_000);
    await assertNoEviction();
  });

  onBothVersions('a copy reads none that does not fit', async (deployment) => {
    await deployment.redis.hset('h', 'big', megabytes(8));
    await deployment.configure('maxmemory', '1gb', 'maxmemory-policy', 'allkeys-lru');
    const runner = await heldSplit(deployment, 'h', 4, { ...SPREAD, cache: true, maxWaitMs: 200 });
    const assertNoEviction = await fillTo(deployment, 0.8);
    const copy = () => rejects(runner.finish(), 'MOVE_STOPPED', /could make Redis evict/);
    assert.ok((await bytesSentDuring(deployment, copy)) < 500_000);
    await assertNoEviction();
  });

  for (const [ending, end] of Object.entries(ENDINGS)) {
    onBothVersions(`the ${ending} of a move in place reads none of them`, async (deployment) => {
      const { redis } = deployment;
      await fillHash(redis, 'h', 2000);
      // A new field goes to the target, and one that is there before the move starts in the source.
      await redis.hset('h', 'early', megabytes(4));
      await abandonedSplit(deployment, 4, { together: true });
      const hash = new ShardedHash(redis, 'h');
      await hash.hset('late', megabytes(4));
      const assertNoEviction = await fillTo(deployment, 0.8);
      assert.ok((await bytesSentDuring(deployment, () => end(deployment))) < 500_000);
      await assertNoEviction();
      assert.deepEqual([await hash.hstrlen('early'), await hash.hstrlen('late')], [4_000_000, 4_000_000]);
    });
  }

  onBothVersions('an abort reads none that does not fit', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 2000);
    await abandonedSplit(deployment, 2);
    const hash = new ShardedHash(redis, 'h');
    await hash.hset('big', megabytes(8));
    const assertNoEviction = await fillTo(deployment, 0.8);
    const stop = new AbortController();
    const onNotice = (notice: string) => /could make Redis evict/.test(notice) && stop.abort();
    const abort = () => rejects(abortMove(redis, 'h', { signal: stop.signal, onNotice }), 'INTERRUPTED');
    assert.ok((await bytesSentDuring(deployment, abort)) < 500_000);
    await assertNoEviction();
    await deployment.configure('maxmemory', '1gb');
    await abortMove(redis, 'h');
    assert.equal(await redis.hstrlen('h', 'big'), 8_000_000);
  });

  onBothVersions('a deletion in batches reads none of them', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 100, () => megabytes(0.2));
    const assertNoEviction = await fillTo(deployment, 0.9);
    const deletion = () => deleteKey(redis, 'h', { batches: true });
    assert.ok((await bytesSentDuring(deployment, deletion)) < 500_000);
    assert.equal(await redis.exists('h'), 0);
    await assertNoEviction();
  });

  const adviceIsEnough = async (deployment: Deployment) => {
    const { redis } = deployment;
    const contents = { ...(await fillHash(redis, 'h', 10_000)), big: megabytes(6) };
    await redis.hset('h', 'big', contents.big);
    const assertNoEviction = await fillTo(deployment, 0.83);
    const refusal = await split(redis, 'h', 8, { ...SPREAD, cache: true, maxWaitMs: 5000 }).catch(
      (error) => error,
    );
    assert.equal(refusal.code, 'MOVE_REFUSED');
    await deployment.configure('maxmemory', adviceIn(refusal.message));
    await split(redis, 'h', 8, { ...SPREAD, cache: true, maxWaitMs: 5000 });
    await assertNoEviction();
    assert.deepEqual(await new ShardedHash(redis, 'h').hgetall(), contents);
  };
  onBothVersions('the advised maxmemory is enough for one among many small ones', adviceIsEnough);
  test.cluster('the advised maxmemory is enough for one among many small ones', adviceIsEnough);

  onBothVersions('splitObjects refuses before it reads one, and its advice is enough', async (deployment) => {
    const { redis } = deployment;
    for (const id of [1, 2, 3]) await redis.set(`p:${id}`, JSON.stringify({ a: 1, b: megabytes(2) }));
    const dir = migrationFolder("splitObjects({ prefix: 'p', hot: ['a'], cache: true })");
    const migrations = migrator(redis, dir, { maxWaitMs: 5000 });
    const assertNoEviction = await fillTo(deployment, 0.8);
    let refusal = '';
    const plan = async () => (refusal = (await migrations.plan())[0]!.refusal!);
    assert.ok((await bytesSentDuring(deployment, plan)) < 500_000);
    await deployment.configure('maxmemory', adviceIn(refusal));
    await migrations.up();
    await assertNoEviction();
  });

  onBothVersions('a move with only its verification left ends above 90%', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 2000);
    await redis.setrange('ballast', 60_000_000, 'x');
    const stop = new AbortController();
    const stopped = split(redis, 'h', 4, {
      ...SPREAD,
      cache: true,
      rate: 4000,
      signal: stop.signal,
      onProgress: ({ stage }) => {
        if (stage === 'verify') stop.abort();
      },
    });
    await rejects(stopped, 'INTERRUPTED');
    const assertNoEviction = await fillTo(deployment, 0.91);
    assert.equal((await split(redis, 'h', 4, { maxWaitMs: 1000 })).shards, 4);
    await assertNoEviction();
  });
});

suite('a move that lost data says so', (test) => {
  /** A copy's counts show any loss. A move in place has none, and needs Redis to say that it has evicted a key. */
  async function loseSource(deployment: Deployment) {
    const [source] = await sourceKeys(deployment, 'h');
    if (source!.endsWith(':frozen')) await deployment.redis.del(source!);
    else await evict(deployment, [source!]);
  }

  test.both('the command exits 1, and leaves the key working', async (deployment) => {
    const { redis, url } = deployment;
    await fillHash(redis, 'h', 5000);
    const flags = ['--shards', 4, '--cache', '--rate', 2000, '--yes', '--allow-direct-calls'];
    const runner = startCli(url, ['split', 'h', ...flags]);
    await until('it is copying', async () => (await elementsMoved(redis, 'h')) > 0);
    await loseSource(deployment);
    const { code, stdout, stderr } = await runner.result;
    const hash = new ShardedHash(redis, 'h');
    const left = (await hash.hlen()).toLocaleString('en-US');
    assert.match(stderr, new RegExp(`had 5,000 fields when the move began, and has ${left} now`));
    assert.deepEqual([code, /Done/.test(stdout), await phaseOf(redis, 'h')], [1, false, 'rest']);
    assert.equal(await hash.hset('new', 'v'), 1);
  });

  test.eachPlacement('when the source goes before it has been counted', async (deployment, placement) => {
    await fillHash(deployment.redis, 'h', 600);
    const runner = await heldSplit(deployment, 'h', 4, { ...placement, cache: true });
    await loseSource(deployment);
    await rejects(runner.finish(), 'DATA_LOST', /had 600 fields.*has 0 now/);
  });

  for (const [ending, end] of Object.entries(ENDINGS)) {
    test.eachPlacement(`when it goes before a later ${ending}`, async (deployment, placement) => {
      await fillHash(deployment.redis, 'h', 3000);
      await abandonedSplit(deployment, 4, placement);
      await loseSource(deployment);
      await rejects(end(deployment), 'DATA_LOST', /had 3,000 fields/);
      assert.equal(await phaseOf(deployment.redis, 'h'), 'rest');
    });
  }

  test.standalone(
    'but a new shard that is copied again, with no write undone, is no loss',
    async (deployment) => {
      const contents = await fillHash(deployment.redis, 'h', 600);
      const runner = await halfSplit(deployment, 'h', 4, { ...SPREAD, cache: true });
      const [count] = await deployment.keys('*:count');
      assert.equal(await deployment.redis.del(count!.replace(/:count$/, '')), 1);
      await runner.finish();
      assert.deepEqual(await new ShardedHash(deployment.redis, 'h').hgetall(), contents);
    },
  );

  test.eachPlacement("but a client's own deletions are no loss", async (deployment, placement) => {
    const contents = await fillHash(deployment.redis, 'h', 600);
    const runner = await halfSplit(deployment, 'h', 4, { ...placement, cache: true });
    await new ShardedHash(deployment.redis, 'h').hdel(...Object.keys(contents).slice(1));
    assert.equal((await runner.finish()).shards, 4);
  });
});
