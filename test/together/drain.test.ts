import assert from 'node:assert/strict';
import { abortMove, keyStatus, planSplit, ShardedHash, withSharding } from '../../src';
import { cli } from '../support/cli';
import { keysBesideIndex } from '../support/collecting';
import {
  fields,
  fillHash,
  halfSplit,
  heldSplit,
  manifestOf,
  phaseOf,
  rejects,
  sourceKeys,
  split,
} from '../support/data';
import type { Deployment } from '../support/deployment';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
import { alongside, until } from '../support/wait';

const FIELDS = 60_000;
const value = (at: number) => String(at).padStart(400, 'x');

async function statOf({ servers }: Deployment, field: string) {
  return Number(await servers[0]!.info(field));
}

/** One hash, and a maxmemory of which it and the server's own needs take `share`. */
async function fillServer(deployment: Deployment, share: number, policy = 'noeviction') {
  const filler = deployment.connect();
  for (let first = 0; first < FIELDS; first += 2000) {
    const batch = Array.from({ length: 2000 }, (_, at) => [`f${first + at}`, value(first + at)]);
    await filler.hset('h', batch.flat());
  }
  await filler.quit();
  await until(
    'nothing is being freed',
    async () => (await statOf(deployment, 'lazyfree_pending_objects')) === 0,
  );
  const used = await statOf(deployment, 'used_memory');
  await deployment.configure('maxmemory', Math.round(used / share), 'maxmemory-policy', policy);
  return used;
}

/** A small hash is packed, so this move saves memory. It is held near its end, where an abort needs the most. */
async function nearlyPacked(deployment: Deployment) {
  const { redis } = deployment;
  // With this, the last 1% of the server's memory holds several steps.
  await redis.setrange('ballast', 40_000_000, 'x');
  await fillHash(redis, 'h', 40_000);
  const runner = await heldSplit(deployment, 'h', 512);
  const [source] = await sourceKeys(deployment, 'h');
  await runner.stepUntil(async () => (await redis.hlen(source!)) < 2000);
}

/** The keys that hold elements, by the generation that each belongs to. */
async function generationsWithData(deployment: Deployment) {
  const keys = await keysBesideIndex(deployment);
  const types = await Promise.all(keys.map((key) => deployment.redis.type(key)));
  const shards = keys.filter((key, at) => types[at] === 'hash' && !key.endsWith(':gate'));
  return [...new Set(shards.map((key) => /:(\w+):\d+$/.exec(key)?.[1] ?? key))];
}

suite('a move in place', (test) => {
  for (const [policy, share] of [
    ['noeviction', 0.8],
    ['allkeys-lru', 0.8],
    ['noeviction', 0.92],
  ] as const) {
    test.standalone(
      `splits the hash that fills ${share * 100}% of a server, under writes and ${policy}`,
      async (deployment) => {
        const { redis } = deployment;
        const before = await fillServer(deployment, share, policy);
        const evicted = await statOf(deployment, 'evicted_keys');
        const hash = new ShardedHash(deployment.connect(), 'h');
        let [writes, peak] = [0, 0];
        await alongside(split(redis, 'h', 16, { cache: policy !== 'noeviction' }), 2, async () => {
          assert.equal(await hash.hset(`f${writes}`, value(-++writes)), 0);
          peak = Math.max(peak, await statOf(deployment, 'used_memory'));
        });
        assert.ok(peak < before * 1.15, `${peak} from ${before}`);
        assert.equal(await statOf(deployment, 'evicted_keys'), evicted);
        const written = Object.keys(fields(writes + 1));
        assert.deepEqual(
          [await hash.hlen(), await hash.hmget(...written)],
          [FIELDS, written.map((_, at) => value(at < writes ? -at - 1 : at))],
        );
      },
    );
  }

  test.standalone(
    'is refused, with what would be enough, if even its small need does not fit',
    async (deployment) => {
      const { redis } = deployment;
      await redis.sadd('s', Object.keys(fields(70_000)));
      await deployment.configure('maxmemory', await statOf(deployment, 'used_memory'));
      const refusal = await split(redis, 's', 4).catch((error) => error);
      assert.equal(refusal.code, 'MOVE_REFUSED');
      await deployment.configure('maxmemory', /Raise maxmemory to (\d+mb)/.exec(refusal.message)![1]!);
      await split(redis, 's', 4);
    },
  );

  test.standalone(
    'its abort is refused if the elements no longer fit where they were',
    async (deployment) => {
      const { redis } = deployment;
      await nearlyPacked(deployment);
      await deployment.configure('maxmemory', (await statOf(deployment, 'used_memory')) + 700_000);
      await rejects(abortMove(redis, 'h'), 'MOVE_REFUSED', /going back needs about .* Or finish it/);
      assert.equal(await phaseOf(redis, 'h'), 'copying');
      await redis.set('other', 1);
    },
  );

  for (const ignoreReplicas of [false, true]) {
    test.standalone(
      `its abort waits if the server fills up meanwhile, with ignoreReplicas ${ignoreReplicas}`,
      async (deployment) => {
        const { redis } = deployment;
        await nearlyPacked(deployment);
        const first = new Stepper(deployment.connect(), (client) => abortMove(client, 'h'));
        await first.stepUntil(async () => (await phaseOf(redis, 'h')) === 'reverting');
        await deployment.configure('maxmemory', (await statOf(deployment, 'used_memory')) + 1_000_000);
        const notices: string[] = [];
        const onNotice = (notice: string) => notices.push(notice);
        let hasEnded = false;
        const abort = abortMove(deployment.connect(), 'h', { ignoreReplicas, onNotice });
        void abort.finally(() => (hasEnded = true));
        await until('the abort waits', () => hasEnded || notices.some((notice) => /memory/.test(notice)));
        await redis.set('other', 1);
        await deployment.configure('maxmemory', 0);
        assert.equal((await abort).aborted, true);
        assert.equal(await redis.hlen('h'), 40_000);
      },
    );
  }

  test.both('follows its key through renames, and so does an abort', async (deployment) => {
    const { redis } = deployment;
    const app = withSharding(deployment.connect(), { keys: ['{h}*'] });
    const contents = await fillHash(redis, '{h}', 1000);
    const notices: string[] = [];
    const onNotice = (notice: string) => notices.push(notice);
    const runner = await halfSplit(deployment, '{h}', 4, { together: true, onNotice });
    await app.rename('{h}', '{h}:b');
    await app.multi().rename('{h}:b', '{h}:c').exec();
    const result = await runner.finish();
    assert.deepEqual(result, { key: '{h}:c', shards: 4, moved: true, copiesAwaitingCleanup: 0 });
    assert.match(notices.join(), /renamed to "\{h\}:c"/);
    assert.deepEqual([await phaseOf(redis, '{h}:c'), await app.hgetall('{h}:c')], ['rest', contents]);

    await halfSplit(deployment, '{h}:c', 7, { together: true });
    const abort = new Stepper(deployment.connect(), (client) => abortMove(client, '{h}:c'));
    await abort.stepUntil(async () => (await phaseOf(redis, '{h}:c')) === 'reverting');
    await app.rename('{h}:c', '{h}:d');
    assert.deepEqual(await abort.finish(), { aborted: true, shards: 4, copiesAwaitingCleanup: 0 });
    assert.deepEqual([await phaseOf(redis, '{h}:d'), await app.hgetall('{h}:d')], ['rest', contents]);

    // A name that is filled again in the same step keeps its move, so there are two to finish.
    const rotated = await halfSplit(deployment, '{h}:d', 2, { together: true });
    await app.multi().rename('{h}:d', '{h}:e').hset('{h}:d', 'new', 1).exec();
    assert.equal((await rotated.finish()).key, '{h}:d');
    assert.deepEqual([await phaseOf(redis, '{h}:e'), await app.hgetall('{h}:e')], ['rest', contents]);
  });

  test.both('leaves nothing to clean up, whether it ends or is aborted', async (deployment) => {
    const { redis } = deployment;
    const contents = await fillHash(redis, 'h', 1000);
    await redis.expire('h', 1000);
    const assertOnlyHome = async (shards: number) => {
      const [status, { home }] = [await keyStatus(redis, 'h'), await manifestOf(redis, 'h')];
      const hash = new ShardedHash(redis, 'h');
      assert.deepEqual(
        [status.phase, status.shards, status.copiesAwaitingCleanup, await generationsWithData(deployment)],
        ['rest', shards, 0, [home?.id ?? 'h']],
      );
      assert.deepEqual([await hash.hgetall(), (await hash.ttl()) > 900], [contents, true]);
    };
    for (const [from, to] of [
      [1, 4],
      [4, 7],
      [7, 1],
    ] as const) {
      await halfSplit(deployment, 'h', to, { together: true });
      assert.equal((await abortMove(redis, 'h')).copiesAwaitingCleanup, 0);
      await assertOnlyHome(from);
      await split(redis, 'h', to, { together: true });
      await assertOnlyHome(to);
    }
  });

  test.standalone('takes values of a megabyte one at a time', async (deployment) => {
    const { redis } = deployment;
    await redis.hset(
      'h',
      fields(24, () => 'x'.repeat(1_000_000)),
    );
    await split(redis, 'h', 4);
    await deployment.configure('slowlog-log-slower-than', 0, 'slowlog-max-len', 10_000);
    try {
      await redis.slowlog('RESET');
      await split(redis, 'h', 2);
      const entries = (await redis.slowlog('GET', -1)) as any[];
      const removals = entries.map(([, , , words]) => words).filter(([name]) => name === 'HDEL');
      const ofFields = removals.filter((words) => words[2].startsWith('f'));
      assert.deepEqual(
        ofFields.map((words) => words.length - 2),
        Array(24).fill(1),
      );
    } finally {
      await deployment.configure('slowlog-log-slower-than', 10_000, 'slowlog-max-len', 128);
    }
  });

  test.standalone(
    'brings together the shards that were spread, and spreads them again by a copy',
    async (deployment) => {
      const { redis } = deployment;
      const contents = await fillHash(redis, 'h', 1000);
      await split(redis, 'h', 4, { together: false });
      assert.equal((await planSplit(redis, 'h', { shards: 4 })).action, 'none');
      for (const together of [true, false]) {
        const plan = await planSplit(redis, 'h', { shards: 4, together });
        assert.deepEqual([plan.action, plan.inPlace], ['move', together]);
        await split(redis, 'h', 4, { together });
        assert.equal((await keyStatus(redis, 'h')).together, together);
        assert.deepEqual(await new ShardedHash(redis, 'h').hgetall(), contents);
      }
    },
  );

  test.both('the plan says where the shards go, and the flags choose', async (deployment) => {
    await fillHash(deployment.redis, 'h', 100);
    const plan = (...flags: string[]) =>
      cli(deployment.url, 'split', 'h', '--shards', 4, '--dry-run', '--rehearse', 0, ...flags);
    const isCluster = deployment.site.kind === 'cluster';
    const [usual, other] = await Promise.all([plan(), plan(isCluster ? '--together' : '--spread')]);
    const [together, spread] = isCluster ? [other, usual] : [usual, other];
    assert.match(together.stdout, /placement +together on one \w+, so transactions work.*stalls.*compact/);
    assert.match(spread.stdout, /placement +spread/);
    if (!isCluster) assert.match((await plan('--together', '--spread')).stderr, /cannot be used with/);
  });

  test.standalone('a move the other way must be aborted first', async (deployment) => {
    await fillHash(deployment.redis, 'h', 1000);
    await halfSplit(deployment, 'h', 4);
    await rejects(split(deployment.redis, 'h', 4, { together: false }), 'MOVE_IN_PROGRESS');
  });
});
