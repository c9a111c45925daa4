import assert from 'node:assert/strict';
import type { Redis } from 'ioredis';
import { abortMove, planSplit, ShardedHash, splitKey, withSharding } from '../../src';
import {
  fillHash,
  halfSplit,
  heldSplit,
  manifestOf,
  rejects,
  sourceKeys,
  split,
  SPREAD,
} from '../support/data';
import { type Deployment, startCluster } from '../support/deployment';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const FIELDS = Array.from({ length: 3000 }, (_, at) => `f${at}`);
const FAR = 4_000_000_000_000;

const onFields = (
  client: Redis,
  name: string,
  key: string,
  fields: string[],
  ...options: (string | number)[]
) => client.call(name, key, ...options, 'FIELDS', fields.length, ...fields) as Promise<any[]>;

/** The sharded hash `h` and its plain twin. Two fields in three have a deadline of their own. */
class Sessions {
  readonly client: Redis;

  constructor(readonly deployment: Deployment) {
    this.client = withSharding(deployment.connect(), { keys: ['h*'] });
  }

  async fill() {
    await this.onBoth((key) => fillHash(this.client, key, FIELDS.length));
    await Promise.all(
      FIELDS.flatMap((field, at) =>
        at % 3 ? this.onBoth((key) => onFields(this.client, 'HPEXPIREAT', key, [field], FAR + at)) : [],
      ),
    );
  }

  async onBoth(call: (key: string) => Promise<unknown>) {
    const [actual, expected] = await Promise.all([call('h'), call('twin')]);
    assert.deepEqual(actual, expected, String(call));
  }

  /** Changes the TTLs of some fields in every way, and lets some expire. */
  async churn(first: number) {
    const { client } = this;
    const some = (offset: number) => FIELDS.slice(first + offset, first + offset + 30);
    const soon = Date.now() + 30;
    await this.onBoth((key) => onFields(client, 'HPEXPIREAT', key, some(0), FAR - first));
    await this.onBoth((key) => onFields(client, 'HPERSIST', key, some(30)));
    await this.onBoth((key) =>
      client.hset(
        key,
        some(60).flatMap((field) => [field, 'rewritten']),
      ),
    );
    await this.onBoth((key) => onFields(client, 'HGETEX', key, some(90), 'PXAT', FAR + 7));
    await this.onBoth((key) => onFields(client, 'HGETDEL', key, some(120)));
    await Promise.all(['h', 'twin'].map((key) => onFields(client, 'HPEXPIREAT', key, some(150), soon)));
    await this.untilGone(some(150)[0]!);
  }

  untilGone(field: string) {
    return until('the field has expired', async () => (await this.client.hexists('twin', field)) === 0);
  }

  async assertAlike() {
    await this.onBoth((key) => this.client.hgetall(key));
    await this.onBoth((key) => onFields(this.client, 'HPEXPIRETIME', key, FIELDS));
    const length = Object.keys(await this.client.hgetall('twin')).length;
    await until('the length is right', async () => (await this.client.hlen('h')) === length);
  }
}

suite('per-field TTLs', (test) => {
  for (const [server, together, start] of [
    ['Redis 8', true, undefined],
    ['Valkey 9', true, undefined],
    ['Valkey 9', false, undefined],
    ['Redis 8', false, (binary: any) => startCluster({}, binary)],
  ] as const) {
    const on = together ? 'in place' : 'by a copy';

    (server === 'Redis 8' ? test : test.extended).newer(
      server,
      `a split, an abort and a merge keep each to the millisecond, ${on}`,
      async (deployment) => {
        const sessions = new Sessions(deployment);
        await sessions.fill();
        // These expire where the move finds them, and those that are then written must not.
        const doomed = FIELDS.slice(2800);
        const deadline = Date.now() + 1500;
        await sessions.onBoth((key) => onFields(sessions.client, 'HPEXPIREAT', key, doomed, deadline));

        const aborted = await halfSplit(deployment, 'h', 6, { together });
        await sessions.onBoth((key) =>
          onFields(sessions.client, 'HPERSIST', key, doomed.slice(100)).then(() => undefined),
        );
        await sessions.churn(0);
        await sessions.untilGone(doomed[0]!);
        await sessions.assertAlike();
        await abortMove(deployment.redis, 'h');
        await rejects(aborted.finish(), 'MOVE_ABORTED');
        assert.equal(await deployment.redis.type('h'), 'hash');
        await sessions.assertAlike();

        for (const [round, shards] of [6, 4, 1].entries()) {
          const runner = await halfSplit(deployment, 'h', shards, { together });
          await sessions.churn(300 * (round + 1));
          assert.equal((await runner.finish()).copiesAwaitingCleanup, 0);
          await sessions.assertAlike();
        }
      },
      start,
    );

    (server === 'Redis 8' ? test : test.extended).newer(
      server,
      `a hash whose last field expires loses its own TTL too, ${on}`,
      async (deployment) => {
        const client = withSharding(deployment.connect(), { keys: ['h'], shards: 4, together });
        await client.hset('h', 'a', 1, 'b', 2, 'c', 3);
        await client.expire('h', 1000);
        await onFields(client, 'HPEXPIRE', 'h', ['a', 'b', 'c'], 20);
        await until('it is gone', async () => (await client.exists('h')) === 0);
        assert.deepEqual([await client.ttl('h'), await client.type('h')], [-2, 'none']);
        await client.hset('h', 'd', 4);
        assert.deepEqual([await client.ttl('h'), await client.hgetall('h')], [-1, { d: '4' }]);
      },
      start,
    );
  }

  test.newer(
    'Redis 8',
    'the plan says that no old copy is kept, and only for such a hash',
    async (deployment) => {
      const { redis } = deployment;
      await Promise.all([fillHash(redis, 'h', 3000), fillHash(redis, 'other', 3000)]);
      await onFields(redis, 'HEXPIRE', 'h', ['f2999'], 1000);
      const goal = { ...SPREAD, shards: 4, allowDirectCalls: true };
      const [plan, ofOther] = await Promise.all([
        planSplit(redis, 'h', goal),
        planSplit(redis, 'other', goal),
      ]);
      assert.deepEqual(
        [plan.oldCopy, plan.fieldTtls, ofOther.oldCopy, ofOther.fieldTtls],
        ['free', true, 'keep', undefined],
      );
      await rejects(splitKey(redis, 'h', { ...goal, oldCopy: 'keep' }), 'MOVE_REFUSED', /TTLs of their own/);
    },
  );

  test.newer(
    'Redis 8',
    'a first TTL may come just before a copy that is kept, or during one',
    async (deployment) => {
      const { redis } = deployment;
      const hash = new ShardedHash(redis, 'h');
      await fillHash(redis, 'h', 3000);
      const aborted = await halfSplit(deployment, 'h', 4, SPREAD);
      await hash.hpexpireat(FAR, 'FIELDS', 2, 'f1', 'f2999');
      await abortMove(redis, 'h');
      await rejects(aborted.finish(), 'MOVE_ABORTED');
      assert.deepEqual(await onFields(redis, 'HPEXPIRETIME', 'h', ['f1', 'f2', 'f2999']), [FAR, -1, FAR]);

      await onFields(redis, 'HPERSIST', 'h', ['f1', 'f2999']);
      const runner = await heldSplit(deployment, 'h', 4, SPREAD);
      const { source, frees } = await manifestOf(redis, 'h');
      const frozen = (await sourceKeys(deployment, 'h')).find((name) => name.includes(source.id))!;
      assert.deepEqual([frees, await onFields(redis, 'HPEXPIREAT', frozen, ['f5'], FAR)], [undefined, [1]]);
      await runner.finish();
      assert.deepEqual(
        [await hash.hpexpiretime('FIELDS', 2, 'f5', 'f6'), await hash.hlen()],
        [[FAR, -1], 3000],
      );
    },
  );

  test.newer(
    'Redis 8',
    'COPY keeps them, to a plain key or a sharded one, in a transaction too',
    async (deployment) => {
      const sessions = new Sessions(deployment);
      const { client } = sessions;
      await sessions.fill();
      await split(deployment.redis, 'h', 4);
      await fillHash(deployment.redis, 'h:sharded', 10, () => 'old');
      await split(deployment.redis, 'h:sharded', 3, SPREAD);
      await client.copy('h', 'h:plain');
      await client.copy('h', 'h:sharded', 'REPLACE');
      await client.multi().copy('h', 'h:whole').exec();
      for (const copy of ['h:plain', 'h:sharded', 'h:whole']) {
        assert.deepEqual(await client.hgetall(copy), await client.hgetall('twin'), copy);
        const [actual, expected] = await Promise.all(
          [copy, 'twin'].map((key) => onFields(client, 'HPEXPIRETIME', key, FIELDS)),
        );
        assert.deepEqual(actual, expected, copy);
      }
      assert.equal((await manifestOf(deployment.redis, 'h:sharded')).fieldTtls, true);
    },
  );

  test.standalone(
    'a server that lacks them aborts a transaction, as it would on a plain key',
    async ({ redis }) => {
      const client = withSharding(redis, { keys: ['h'], shards: 4 });
      await client.hset('h', 'a', 1);
      const knowsThem = await onFields(redis, 'HTTL', 'none', ['a']).then(Boolean, () => false);
      const running = client.multi().hset('h', 'a', 2).call('HEXPIRE', 'h', 10, 'FIELDS', 1, 'a').exec();
      await (knowsThem ? running : assert.rejects(running, /EXECABORT/));
      assert.equal(await client.hget('h', 'a'), knowsThem ? '2' : '1');
    },
  );

  test.newer(
    'Redis 8',
    'a field that expires just as it is copied or moved does not stay',
    async (deployment) => {
      const client = withSharding(deployment.connect(), { keys: ['h*'] });
      // Few enough for a listpack, which still gives a field in the millisecond of its deadline.
      const fields = FIELDS.slice(0, 200);
      const keys = Array.from({ length: 8 }, (_, at) => `h${at}`);
      for (const key of keys) {
        await client.hset(key, 'kept', 1, ...fields.flatMap((field) => [field, 1]));
        await split(deployment.redis, key, 2);
      }
      const copies: string[] = [];
      for (const key of keys) {
        const now = Date.now();
        await Promise.all(
          fields.map((field, at) => onFields(client, 'HPEXPIREAT', key, [field], now + 30 + at)),
        );
        await until('fields are expiring', () => Date.now() > now + 30);
        for (let copy = 0; copy < 5; copy++) {
          copies.push(`${key}:${copy}`);
          await client.copy(key, copies.at(-1)!);
        }
        await split(deployment.redis, key, 1);
      }
      for (const key of [...keys, ...copies]) {
        const withoutTtl = (await onFields(client, 'HPTTL', key, fields)).filter((ttl) => ttl === -1);
        assert.deepEqual([withoutTtl, await client.hget(key, 'kept')], [[], '1'], key);
      }
    },
  );

  test.newer(
    'Redis 8',
    "during a move, a field's expiry aborts a watched transaction",
    async (deployment) => {
      const client = withSharding(deployment.connect(), { keys: ['h*'] });
      await fillHash(client, 'h', 3000);
      await onFields(client, 'HPEXPIREAT', 'h', ['f1'], FAR);
      await halfSplit(deployment, 'h', 4);
      const commit = () => client.multi().set('other', 1).exec();
      await client.watch('h');
      assert.deepEqual(await commit(), [[null, 'OK']]);

      await onFields(client, 'HPEXPIRE', 'h', ['f2'], 500);
      await client.watch('h');
      await until('the field has expired', async () => (await client.hlen('h')) === 2999);
      assert.equal(await commit(), null);
    },
  );
});
