import assert from 'node:assert/strict';
import { abortMove, type AbortResult, cleanupKey, keyStatus, ShardedHash } from '../../src';
import {
  commandsDuring,
  fillHash,
  halfSplit,
  heldSplit,
  manifestOf,
  rejects,
  split,
  SPREAD,
} from '../support/data';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';

const outcomeOf = ({ aborted, shards }: AbortResult) => [aborted, shards];

suite('abort', (test) => {
  test.both(
    'goes back to any layout with every write, at a cost that follows the writes',
    async (deployment) => {
      const { redis } = deployment;
      for (const [from, to] of [
        [1, 4],
        [3, 5],
        [3, 1],
      ] as const) {
        const key = `h${from}${to}`;
        const { f1, ...contents } = await fillHash(redis, key, 5000);
        await split(redis, key, from, SPREAD);
        const runner = await halfSplit(deployment, key, to, SPREAD);
        const hash = new ShardedHash(redis, key);
        assert.equal(await hash.hget('f1'), f1);
        await Promise.all([hash.hdel('f1'), hash.hset({ f2: 'changed', added: 'new' })]);

        const calls = await commandsDuring(deployment, async () =>
          assert.deepEqual(outcomeOf(await abortMove(redis, key)), [true, from]),
        );
        assert.ok(calls.hscan === undefined && calls.hmget! < 10);
        await rejects(runner.finish(), 'MOVE_ABORTED', /cleanup/);
        await cleanupKey(redis, key);
        assert.deepEqual(await (from === 1 ? redis.hgetall(key) : hash.hgetall()), {
          ...contents,
          f2: 'changed',
          added: 'new',
        });
        assert.deepEqual(outcomeOf(await abortMove(redis, key)), [false, from]);
      }
    },
  );

  test.standalone(
    'of a move in place goes back to any layout with every write, and leaves no copy',
    async (deployment) => {
      const { redis } = deployment;
      for (const [from, to] of [
        [1, 4],
        [3, 5],
        [3, 1],
      ] as const) {
        const key = `h${from}${to}`;
        const contents = await fillHash(redis, key, 2000);
        await split(redis, key, from);
        const runner = await halfSplit(deployment, key, to);
        const hash = new ShardedHash(redis, key);
        await Promise.all([hash.hdel('f1'), hash.hset({ f2: 'changed', added: 'new' })]);
        delete contents.f1;

        assert.deepEqual(outcomeOf(await abortMove(redis, key)), [true, from]);
        await rejects(runner.finish(), 'MOVE_ABORTED', /every write\.$/);
        assert.equal((await keyStatus(redis, key)).copiesAwaitingCleanup, 0);
        assert.deepEqual(await (from === 1 ? redis.hgetall(key) : hash.hgetall()), {
          ...contents,
          f2: 'changed',
          added: 'new',
        });
        assert.deepEqual(outcomeOf(await abortMove(redis, key)), [false, from]);
      }
    },
  );

  test.standalone('of a move in place holds up no call on the whole key', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 100);
    const runner = await halfSplit(deployment, 'h', 4);
    const abort = new Stepper(deployment.connect(), (client) => abortMove(client, 'h'));
    await abort.stepUntil(async () => (await manifestOf(redis, 'h')).phase === 'reverting');
    const hash = new ShardedHash(redis, 'h');
    await hash.hset('added', 'new');
    assert.deepEqual([await hash.hlen(), (await manifestOf(redis, 'h')).phase], [101, 'reverting']);
    await Promise.all([abort.finish(), rejects(runner.finish(), 'MOVE_ABORTED')]);
    assert.equal(await redis.hlen('h'), 101);
  });

  test.standalone('of a copy is finished by a call that needs the whole key', async (deployment) => {
    const { redis } = deployment;
    await fillHash(redis, 'h', 100);
    const runner = await heldSplit(deployment, 'h', 4, SPREAD);
    const abort = new Stepper(deployment.connect(), (client) => abortMove(client, 'h'));
    await abort.stepUntil(async () => (await manifestOf(redis, 'h')).phase === 'reverting');
    const hash = new ShardedHash(redis, 'h');
    await hash.hset('added', 'new');
    assert.deepEqual([await hash.hlen(), await redis.hlen('h')], [101, 101]);
    await Promise.allSettled([abort.finish(), runner.finish()]);
  });

  test.standalone('is refused once the move is closing', async (deployment) => {
    await fillHash(deployment.redis, 'h', 100);
    const runner = await heldSplit(deployment, 'h', 4, { ...SPREAD, phase: 'closing' });
    await rejects(abortMove(deployment.redis, 'h'), 'MOVE_REFUSED', /too late/);
    await runner.finish();
    assert.equal((await keyStatus(deployment.redis, 'h')).shards, 4);
  });
});
