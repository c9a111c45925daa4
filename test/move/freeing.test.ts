import assert from 'node:assert/strict';
import { abortMove, keyStatus, planSplit, ShardedHash, ShardedSortedSet } from '../../src';
import { cli } from '../support/cli';
import { keysBesideIndex } from '../support/collecting';
import {
  elementsMoved,
  fields,
  fillHash,
  halfSplit,
  heldSplit,
  manifestOf,
  rejects,
  split,
} from '../support/data';
import { type Deployment, startCluster } from '../support/deployment';
import { release020 } from '../support/old-release';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
import { alongside, timePasses, until } from '../support/wait';

const FREE = { together: false, oldCopy: 'free' } as const;
const FIELDS = 50_000;
const value = (at: number) => String(at).padStart(400, 'x');

const statOfEach = ({ servers }: Deployment, field: string) =>
  Promise.all(servers.map(async (server) => Number(await server.info(field))));

async function fill(deployment: Deployment, key = 'h', count = FIELDS) {
  const filler = deployment.connect();
  for (let first = 0; first < count; first += 1000) {
    await filler.hset(
      key,
      Array.from({ length: 1000 }, (_, at) => [`f${first + at}`, value(first + at)]).flat(),
    );
  }
  filler.disconnect();
}

/** Gives every node one maxmemory, of which the fullest uses `share`. Resolves to that. */
async function limitTo(deployment: Deployment, share: number, policy = 'noeviction') {
  await until('nothing is being freed', async () =>
    (await statOfEach(deployment, 'lazyfree_pending_objects')).every((count) => count === 0),
  );
  const maxmemory = Math.round(Math.max(...(await statOfEach(deployment, 'used_memory'))) / share);
  await deployment.configure('maxmemory', maxmemory, 'maxmemory-policy', policy);
  return maxmemory;
}

/** Overwrites a field now and then while `work` runs, and then checks the hash. No call may fail. */
async function underWrites(deployment: Deployment, work: () => Promise<unknown>) {
  const hash = new ShardedHash(deployment.connect(), 'h');
  const [written, stamp] = [[] as string[], value(Date.now())];
  await alongside(work(), 2, async () => {
    written.push(`f${written.length * 7}`);
    assert.equal(await hash.hset(written.at(-1)!, stamp), 0);
  });
  assert.deepEqual([await hash.hlen(), new Set(await hash.hmget(written))], [FIELDS, new Set([stamp])]);
  assert.equal(await hash.hget(`f${FIELDS - 2}`), value(FIELDS - 2));
}

/** A split that is held once it has freed a part of its source. */
async function halfFreed(deployment: Deployment, key: string, shards: number) {
  const runner = await halfSplit(deployment, key, shards, { ...FREE, rate: 1000 });
  const { source } = await manifestOf(deployment.redis, key);
  const gates = () => deployment.keys(`*:${source.id}:*:gate`);
  await runner.stepUntil(async () => {
    const counts = await Promise.all((await gates()).map((gate) => deployment.redis.hget(gate, 'freed')));
    return counts.some((count) => Number(count) > 20);
  });
  return runner;
}

suite('a move that frees its source', (test) => {
  test.extended.on(
    startCluster,
    'splits the hash that fills a node to 88%, and then reshards, aborts and merges it',
    async (deployment) => {
      const { redis } = deployment;
      await fill(deployment);
      const maxmemory = await limitTo(deployment, 0.88);
      const plan = await planSplit(redis, 'h', { shards: 12, rehearseMs: 0 });
      assert.deepEqual([plan.oldCopy, /Raise maxmemory/.test(plan.whyNotKept!)], ['free', true]);

      await underWrites(deployment, () => split(redis, 'h', 48));
      const used = await statOfEach(deployment, 'used_memory');
      assert.ok(Math.max(...used) - Math.min(...used) < maxmemory * 0.1, String(used));
      assert.equal((await keyStatus(redis, 'h')).copiesAwaitingCleanup, 0);
      const { home } = await manifestOf(redis, 'h');
      const others = (await keysBesideIndex(deployment)).filter((key) => !key.includes(home.id));
      assert.deepEqual(new Set(await Promise.all(others.map((key) => redis.type(key)))), new Set(['string']));

      await limitTo(deployment, 0.88);
      await underWrites(deployment, () => split(redis, 'h', 60));
      await rejects(split(redis, 'h', 1), 'MOVE_REFUSED', /Raise maxmemory to \d+mb/);

      await deployment.configure('maxmemory', maxmemory);
      await underWrites(deployment, async () => {
        const merging = split(redis, 'h', 1, FREE).catch((error) => error.code);
        await until('half is moved', async () => (await elementsMoved(redis, 'h')) > FIELDS / 4);
        await abortMove(redis, 'h');
        assert.equal(await merging, 'MOVE_ABORTED');
      });
      await underWrites(deployment, () => split(redis, 'h', 1));
      assert.equal(await redis.hlen('h'), FIELDS);
    },
  );

  test.cluster(
    'gives a node that is refusing writes room back from its first batches',
    async (deployment) => {
      const { redis } = deployment;
      await fill(deployment);
      await limitTo(deployment, 1.01);
      await assert.rejects(redis.set('{h}other', 1), /OOM/);
      const { code, stdout, stderr } = await cli(
        deployment.url,
        'split',
        'h',
        '--shards',
        12,
        '--dry-run',
        '--rehearse',
        0,
      );
      assert.equal(code, 0, stderr);
      assert.match(
        stdout,
        /old copy +freed as the move goes \(no room to keep it\).*abort takes as long[^]*10\d% to [34]\d%/,
      );

      // The command line takes the scratch key through its trial too, which must also work on a full node.
      const splitting = cli(
        deployment.url,
        'split',
        'h',
        '--shards',
        12,
        '--yes',
        '--allow-direct-calls',
        '--rate',
        20_000,
      );
      await until('a write is taken', () => redis.set('{h}other', 1).catch(() => false));
      assert.ok((await elementsMoved(redis, 'h')) < FIELDS / 2);
      assert.equal((await splitting).code, 0);
      assert.equal(await new ShardedHash(redis, 'h').hlen(), FIELDS);
    },
  );

  test.cluster('keeps the copy if there is room, and prints a plan that it refuses', async (deployment) => {
    await fill(deployment, 'h', 20_000);
    const plan = (...flags: string[]) =>
      cli(deployment.url, 'split', 'h', '--shards', 12, '--dry-run', '--rehearse', 0, ...flags);
    assert.match((await plan()).stdout, /old copy +kept until cleanup[^]*can block a rebalance/);
    await limitTo(deployment, 0.88);
    const { code, stdout, stderr } = await plan('--old-copy', 'keep');
    assert.equal(code, 1);
    assert.match(stdout, /Move the hash h from a plain key to 12 shards[^]*88% to/);
    assert.match(stderr, /Raise maxmemory to \d+mb.*With --old-copy free it fits now/);
    await deployment.configure('maxmemory', /to (\d+mb)/.exec(stderr)![1]!);
    assert.equal((await split(deployment.redis, 'h', 12, { oldCopy: 'keep' })).copiesAwaitingCleanup, 1);
  });

  test.cluster('takes over a copy that has stalled for memory, whose runner goes on', async (deployment) => {
    const { redis } = deployment;
    await fill(deployment);
    const notices: string[] = [];
    const runner = await halfSplit(deployment, 'h', 12, {
      onNotice: (notice: string) => notices.push(notice),
    });
    await limitTo(deployment, 0.92);
    // The runner trusts its last look at the nodes for a quarter of a second.
    await timePasses(300);
    const outcome = runner.finish();
    await until('it has stalled', () => /keyshard split h --shards 12 --old-copy free/.test(notices.join()));
    assert.equal((await planSplit(redis, 'h', { shards: 12 })).oldCopy, 'keep');
    await underWrites(deployment, () => Promise.all([outcome, split(redis, 'h', 12, { oldCopy: 'free' })]));
    assert.equal((await outcome).copiesAwaitingCleanup, 0);
  });

  test.cluster('is not aborted if what it has moved no longer fits where it was', async (deployment) => {
    const { redis } = deployment;
    await fill(deployment, 'h', 20_000);
    const runner = new Stepper(deployment.connect(), (client) => split(client, 'h', 12, FREE));
    await runner.stepUntil(async () => (await manifestOf(redis, 'h')).phase === 'copying');
    const frozen = (await deployment.keys('*:frozen'))[0]!;
    await runner.stepUntil(async () => (await redis.hlen(frozen)) < 10_000);
    await limitTo(deployment, 0.95);
    await rejects(
      abortMove(redis, 'h'),
      'MOVE_REFUSED',
      /was not aborted: going back needs.*Raise maxmemory to.*finish it/,
    );
    await rejects(split(redis, 'h', 12, { oldCopy: 'keep' }), 'MOVE_IN_PROGRESS');
    await deployment.configure('maxmemory', 0);
    await runner.finish();
  });

  test.both('on a cache that is always full, evicts no more than the plan says', async (deployment) => {
    const { redis } = deployment;
    await fill(deployment, 'h', 30_000);
    const maxmemory = await limitTo(deployment, 0.5);
    const filler = 'y'.repeat(20_000);
    // Other keys fill every node, and are older than the hash.
    for (let id = 0; (await statOfEach(deployment, 'used_memory')).some((used) => used < maxmemory * 0.98);) {
      await Promise.all(
        Array.from({ length: 100 }, () =>
          redis.set(`other:${id++}`, filler, 'EX', 1000).catch(() => undefined),
        ),
      );
    }
    await deployment.configure('maxmemory-policy', 'volatile-lru');
    const before = await statOfEach(deployment, 'evicted_keys');
    const { forecast, oldCopy } = await planSplit(redis, 'h', { shards: 12, cache: true, rehearseMs: 0 });
    assert.equal(oldCopy, 'free');
    await split(redis, 'h', 12, { cache: true });
    assert.equal(await new ShardedHash(redis, 'h').hlen(), 30_000);

    const evicted = await statOfEach(deployment, 'evicted_keys');
    for (const [at, { port }] of deployment.servers.entries()) {
      const node = forecast!.nodes.find(({ address }) => address.endsWith(`:${port}`)) ?? forecast!.nodes[0]!;
      const bytes = (evicted[at]! - before[at]!) * filler.length;
      // The scripts, the connections and a batch on its way take a little too.
      assert.ok(
        bytes < (node.bytesEvicted ?? 0) * 1.1 + 1_000_000,
        `${bytes} against ${JSON.stringify(node)}`,
      );
      assert.ok((node.bytesEvicted ?? 0) <= node.bytes);
    }
  });

  test.cluster('is not held up by the full node, when large values land on it', async (deployment) => {
    const { redis } = deployment;
    for (let field = 0; field < 16; field++) await redis.hset('h', field, 'x'.repeat(1_200_000));
    await limitTo(deployment, 1);
    // At this rate the runner looks at the node's memory many times, in the middle of its rounds too.
    await split(redis, 'h', 12, { rate: 12, maxWaitMs: 1000 });
    assert.equal(await new ShardedHash(redis, 'h').hlen(), 16);
  });

  test.cluster('has its abort wait, if the old node fills up meanwhile', async (deployment) => {
    const { redis } = deployment;
    await fill(deployment, 'h', 20_000);
    const runner = await heldSplit(deployment, 'h', 12, FREE);
    const frozen = (await deployment.keys('*:frozen'))[0]!;
    await runner.stepUntil(async () => (await redis.hlen(frozen)) < 4000);
    const begun = new Stepper(deployment.connect(), (client) => abortMove(client, 'h'));
    await begun.stepUntil(async () => (await manifestOf(redis, 'h')).phase === 'reverting');
    const maxmemory = await limitTo(deployment, 0.93);
    const notices: string[] = [];
    const abort = abortMove(redis, 'h', { onNotice: (notice) => notices.push(notice) });
    abort.catch(() => undefined);
    await until('it holds back', () => /memory on .* has grown/.test(notices.join()));
    const fullest = Math.max(...(await statOfEach(deployment, 'used_memory')));
    assert.ok(fullest < maxmemory * 1.08, `${fullest} of ${maxmemory}`);
    await deployment.configure('maxmemory', 0);
    await abort;
    assert.equal(await redis.hlen('h'), 20_000);
  });

  test.cluster("does not take a client's deletion for a cache's loss", async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 1500);
    const runner = await heldSplit(deployment, 'h', 4, { ...FREE, cache: true, rate: 1000 });
    await runner.stepUntil(() => elementsMoved(redis, 'h'));
    await new ShardedHash(redis, 'h').hdel('f1');
    const abort = new Stepper(deployment.connect(), (client) => abortMove(client, 'h'));
    await abort.stepUntil(async () => (await deployment.keys('*:frozen')).length === 0);
    await redis.set('other', 1, 'EX', 100);
    await deployment.configure('maxmemory-policy', 'volatile-lru', 'maxmemory', 1);
    await until('it is evicted', async () => (await redis.exists('other')) === 0);
    await deployment.configure('maxmemory', 0);
    assert.deepEqual([(await abort.finish()).aborted, await redis.hlen('h')], [true, 1499]);
  });

  for (const phase of ['copying', 'reverting']) {
    test.both(`a whole read misses nothing that passes between shards while ${phase}`, async (deployment) => {
      const { redis } = deployment;
      const members = Object.keys(fields(1600));
      for (const key of ['z', 'twin'])
        await redis.zadd(key, ...members.flatMap((member, at) => [at % 700, member]));
      await split(redis, 'z', 2, { together: false });
      let work: Stepper<unknown> = new Stepper(deployment.connect(), (client) => split(client, 'z', 5, FREE));
      await work.stepUntil(async () => (await manifestOf(redis, 'z')).phase === 'copying');
      if (phase === 'reverting') {
        await work.stepUntil(async () => (await deployment.keys('*:frozen')).length === 2);
        await work.stepUntil(async () => (await deployment.keys('*:frozen')).length < 2);
        work = new Stepper(deployment.connect(), (client) => abortMove(client, 'z'));
        await work.stepUntil(async () => (await manifestOf(redis, 'z')).phase === 'reverting');
      }
      const reads: ((board: ShardedSortedSet) => Promise<unknown>)[] = [
        (board) => board.zrevrange(600, 900, 'WITHSCORES'),
        (board) => board.zrange(0, -1),
        (board) => board.zcard(),
        (board) => board.zrank('f699'),
        async (board) => (await board.zrandmember(600)).length,
      ];
      // The move takes a few steps between each two commands of a read.
      for (let round = 0; !work.isDone; round++) {
        const read = reads[round % reads.length]!;
        const reading = new Stepper(deployment.connect(), (client) =>
          read(new ShardedSortedSet(client, 'z')),
        );
        for (let steps = 0; !reading.isDone; steps++) {
          await reading.step();
          if (steps % 8 === 0) await work.stepWhileBusy(1, 0);
        }
        assert.deepEqual(
          await reading.outcome,
          await read(new ShardedSortedSet(redis, 'twin')),
          String(read),
        );
      }
      await work.outcome;
    });
  }

  test.both(
    'a client that knows only the copy is turned away once the source shrinks',
    async (deployment) => {
      const { redis } = deployment;
      const contents = await fillHash(redis, 'h', 1500);
      const keeper = await halfSplit(deployment, 'h', 4, { together: false });
      const reading = new Stepper(deployment.connect(), (client) => new ShardedHash(client, 'h').hgetall());
      await reading.step(25);
      await redis.hdel((await deployment.keys('*:progress'))[0]!, 'runner');
      await halfFreed(deployment, 'h', 4).then(async (runner) => {
        assert.deepEqual(await reading.finish(), contents);
        await Promise.all([runner.finish(), keeper.finish()]);
      });
    },
  );

  test.both('a key that is emptied halfway ends with its TTL', async (deployment) => {
    const { redis } = deployment;
    const contents = await fillHash(redis, 'h', 1500);
    await redis.expire('h', 1000);
    await halfFreed(deployment, 'h', 4);
    const hash = new ShardedHash(deployment.connect(), 'h');
    assert.equal(await hash.hdel(Object.keys(contents)), 1500);
    assert.deepEqual(
      [await redis.exists('h'), await hash.hset('f1', 1), await hash.ttl(), await hash.hlen()],
      [0, 1, -1, 1],
    );
  });

  const old = release020();
  if (!old) return;
  test.cluster('0.2.0 is refused while it runs, and shares the key again afterwards', async (deployment) => {
    const contents = await fillHash(deployment.redis, 'h', 1500);
    const runner = await halfFreed(deployment, 'h', 4);
    const oldHash = () => new old.ShardedHash(deployment.connect(), 'h');
    await assert.rejects(oldHash().hlen(), { code: 'NEWER_FORMAT' });
    await runner.finish();
    assert.deepEqual(await oldHash().hgetall(), contents);
  });
});
