import assert from 'node:assert/strict';
import { abortMove, keyStatus, pauseMove, resumeMove, ShardedHash } from '../../src';
import { BatchSizer } from '../../src/pacing/batch-sizer';
import { cli, startCli } from '../support/cli';
import {
  commandsDuring,
  elementsMoved,
  fillHash,
  halfSplit,
  manifestOf,
  rejects,
  split,
  SPREAD,
} from '../support/data';
import { startSentinel } from '../support/deployment';
import { migrationFolder, migrator } from '../support/migrations';
import { suite } from '../support/suite';
import { until } from '../support/wait';

function noticeLog() {
  const notices: string[] = [];
  return {
    onNotice: (notice: string) => notices.push(notice),
    saw: (pattern: RegExp) => until(`a notice like ${pattern}`, () => pattern.test(notices.join())),
  };
}

suite('pacing', (test) => {
  test('batches settle just under a millisecond of work, whatever the queueing', () => {
    for (const [msEach, due] of [
      [0.005, 160],
      [0.0001, 1000],
      [1, 16],
    ] as const) {
      const sizer = new BatchSizer(1000);
      for (let batch = 0; batch < 30; batch++)
        sizer.record(sizer.size, sizer.size * msEach + (batch % 3 === 0 ? 0 : 20));
      assert.ok(Math.abs(sizer.size - due) <= 1, `${sizer.size} for ${due}`);
    }
  });

  test.standalone('a rate holds over many small keys, each of which moves in one step', async ({ redis }) => {
    for (let id = 0; id < 6; id++) await fillHash(redis, `h:${id}`, 300);
    const migrations = migrator(redis, migrationFolder("shardHash({ match: 'h:*', shards: 2 })"), {
      rate: 1000,
    });
    await migrations.status();
    const startedAt = performance.now();
    await migrations.up();
    // The first key goes at once, and a tenth of a second may be made up.
    assert.ok(performance.now() - startedAt >= 1400);
  });

  test.standalone('a rate is a ceiling', async ({ redis }) => {
    await fillHash(redis, 'h', 1500);
    const startedAt = performance.now();
    const onProgress = ({ stage, done }: any) =>
      assert.ok(done + (stage === 'verify' ? 1500 : 0) <= 600 + (performance.now() - startedAt) * 3);
    await split(redis, 'h', 4, { rate: 3000, onProgress });
  });

  test.cluster('pause, status, resume, Ctrl-C and abort work from other processes', async (deployment) => {
    const { url, redis } = deployment;
    const contents = await fillHash(redis, 'h', 20_000);
    await rejects(pauseMove(redis, 'h'), 'NO_MOVE');
    const runner = startCli(url, ['split', 'h', '--shards', 4, '--rate', 1000, '--rehearse', 0.3, '--yes']);
    const move = async () => (await keyStatus(redis, 'h')).move!;
    await until('it is copying', async () => (await elementsMoved(redis, 'h')) > 0);
    // While the runner waits for a slow server, the status says that in place of the time left.
    const status = await until('the runner is not waiting', async () => {
      const { stdout } = await cli(url, 'status', 'h');
      return !stdout.includes('waiting: server latency') && stdout;
    });
    assert.match(
      String(status),
      /copying[^]*copy [\d,]+\/20,000 \(\d+%\), [\d,]+\/s, .* left[^]*alive: .* pid \d+/,
    );

    assert.equal((await cli(url, 'pause', 'h')).code, 0);
    await until('it says so', () => /paused/.test(runner.output.stderr));
    const calls = await commandsDuring(deployment, async () =>
      assert.match((await cli(url, 'status', 'h')).stdout, /copying, paused/),
    );
    assert.deepEqual([calls.hscan, calls.incrby], [undefined, undefined]);
    const paused = (await move()).progress!.done;
    assert.equal((await cli(url, 'resume', 'h')).code, 0);
    await until('it goes on', async () => (await elementsMoved(redis, 'h')) > paused + 500);

    runner.child.kill('SIGINT');
    const { code, stderr } = await runner.result;
    assert.match(stderr, /Interrupted.*same command again.*keyshard abort h/);
    assert.deepEqual(
      [code, (await move()).runner, await resumeMove(redis, 'h')],
      [1, null, { runner: null }],
    );
    assert.equal((await cli(url, 'abort', 'h')).code, 2);
    assert.match((await cli(url, 'abort', 'h', '--yes')).stdout, /back to a plain key/);
    assert.deepEqual(await redis.hgetall('h'), contents);
  });

  test.standalone('backs off while memory is short, and stops if that lasts', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 20_000);
    const log = noticeLog();
    const runner = await halfSplit(deployment, 'h', 2, {
      ...SPREAD,
      onNotice: log.onNotice,
      maxWaitMs: 300,
      rate: 20_000,
    });
    await deployment.configure(
      'maxmemory',
      Math.ceil(Number(await deployment.servers[0]!.info('used_memory')) * 1.05),
    );
    await rejects(runner.finish(), 'MOVE_STOPPED', /memory.*same command again/);
    await log.saw(/Backing off: memory/);
    await deployment.configure('maxmemory', 0);
    assert.equal((await split(redis, 'h', 2)).shards, 2);
  });

  test.standalone(
    'a move in place backs off only while memory is nearly full and has grown',
    async (deployment) => {
      const { redis } = deployment;
      await fillHash(redis, 'h', 20_000);
      const log = noticeLog();
      const runner = await halfSplit(deployment, 'h', 2, {
        onNotice: log.onNotice,
        maxWaitMs: 300,
        rate: 20_000,
      });
      await redis.setrange('ballast', 60_000_000, 'x');
      await deployment.configure(
        'maxmemory',
        Math.ceil(Number(await deployment.servers[0]!.info('used_memory')) / 0.995),
      );
      await rejects(runner.finish(), 'MOVE_STOPPED', /memory.*same command again/);
      await log.saw(/Backing off: memory/);
      assert.equal((await split(redis, 'h', 2, { maxWaitMs: 300 })).shards, 2);
    },
  );

  test.standalone(
    "stops when a step keeps failing, or the caller's own callback throws",
    async (deployment) => {
      const { redis } = deployment;
      await fillHash(redis, 'h', 10);
      await deployment.configure('min-replicas-to-write', 1);
      await rejects(split(redis, 'h', 2, { maxWaitMs: 300 }), 'MOVE_STOPPED', /NOREPLICAS/).finally(() =>
        deployment.configure('min-replicas-to-write', 0),
      );
      await assert.rejects(
        split(redis, 'h', 2, { onProgress: () => assert.fail('from the callback') }),
        /^AssertionError.*from the callback/,
      );
    },
  );

  test.standalone('backs off while the server is slow', async (deployment) => {
    await fillHash(deployment.redis, 'h', 20_000);
    const log = noticeLog();
    let isStalling = true;
    const stall = async () => {
      while (isStalling) await deployment.servers[0]!.admin.call('DEBUG', 'SLEEP', 0.03);
    };
    const work: Promise<unknown>[] = [
      split(deployment.redis, 'h', 2, { rate: 20_000, onNotice: log.onNotice }),
    ];
    // By then the runner has learnt how quick the server can be.
    await until('it is under way', async () => (await elementsMoved(deployment.redis, 'h')) > 0);
    work.push(stall(), stall());
    await log.saw(/Backing off: server latency/).finally(() => (isStalling = false));
    await Promise.all(work);
  });

  test.on(
    startSentinel,
    "waits for a replica, in a move and at a copy's barrier, through Sentinel addresses",
    async (deployment) => {
      const { redis, url } = deployment;
      const replica = deployment.servers[1]!.process;
      const contents = await fillHash(redis, 'h', 4000);
      const runner = startCli(url, [
        'split',
        'h',
        '--shards',
        4,
        '--rate',
        800,
        '--yes',
        '--allow-direct-calls',
      ]);
      await until('it is copying', async () => (await elementsMoved(redis, 'h')) > 0);
      replica.kill('SIGSTOP');
      await until('it backs off', () => /Backing off: a replica .* lags/.test(runner.output.stderr));
      replica.kill('SIGCONT');
      assert.equal((await runner.result).code, 0);

      const log = noticeLog();
      const merge = await halfSplit(deployment, 'h', 1, { ...SPREAD, onNotice: log.onNotice });
      replica.kill('SIGSTOP');
      const merged = merge.finish();
      await log.saw(/only 0 of 1 replicas|lags/);
      assert.equal((await manifestOf(redis, 'h')).phase, 'copying');
      await abortMove(redis, 'h', { ignoreReplicas: true });
      replica.kill('SIGCONT');
      await rejects(merged, 'MOVE_ABORTED');
      assert.deepEqual(await new ShardedHash(redis, 'h').hgetall(), contents);
    },
  );
});
