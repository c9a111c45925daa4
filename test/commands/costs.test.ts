import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { abortMove, ShardedHash, ShardedSet, ShardedSortedSet } from '../../src';
import { StoredKey } from '../../src/layout/stored-key';
import { sum } from '../../src/quantities';
import { commandsDuring, fields, fillHash, halfSplit, manifestOf, rejects, SPREAD } from '../support/data';
import type { Deployment } from '../support/deployment';
import { compiled } from '../support/paths';
import { Stepper } from '../support/stepper';
import { suite } from '../support/suite';
const numbers = (count: number) => Array.from({ length: count }, (_, at) => at);
const scored = (count: number) => numbers(count).flatMap((at) => [at, at]);

/** Without the reloads of layouts, which come by the clock whatever the calls are. Only they use PTTL, once each. */
async function commandCount(deployment: Deployment, key: string, work: () => Promise<unknown>) {
  const reload = await commandsDuring(deployment, () => StoredKey.of(deployment.redis, key).load());
  const calls = await commandsDuring(deployment, work);
  return sum(Object.values(calls)) - (calls.pttl ?? 0) * sum(Object.values(reload));
}

async function connected(deployment: Deployment, count: number) {
  const clients = numbers(count).map(() => deployment.connect());
  await Promise.all(clients.map((client) => client.ping()));
  return clients;
}

suite('what calls cost', (test) => {
  test.both('a small plain key takes one native command, on the first call too', async (deployment) => {
    const { redis } = deployment;
    await Promise.all([
      fillHash(redis, 'h', 300, () => 'x'.repeat(70)),
      redis.sadd('s', numbers(300)),
      redis.zadd('z', ...scored(300)),
    ]);
    const [hash, set, board] = [
      new ShardedHash(redis, 'h'),
      new ShardedSet(redis, 's'),
      new ShardedSortedSet(redis, 'z'),
    ];
    const calls: [string, () => Promise<unknown>][] = [
      ['hget', () => hash.hget('f1')],
      ['hset', () => hash.hset({ a: 1, b: 2 })],
      ['hscan', () => hash.hgetall()],
      ['hlen', () => hash.hlen()],
      ['sscan', () => set.smembers()],
      ['spop', () => set.spop()],
      ['zrange', () => board.zrange(0, -1, 'WITHSCORES')],
      ['zrange', () => board.zrangebyscore('-inf', '+inf')],
      ['zrevrange', () => board.zrevrange(100, 199)],
      ['zrank', () => board.zrank(7)],
      ['zpopmin', () => board.zpopmin(2)],
    ];
    for (const [command, call] of calls)
      assert.deepEqual(await commandsDuring(deployment, call), { [command]: 1 });
  });

  test.standalone('hkeys does not count values against the limits', async ({ redis }) => {
    for (const [key, size] of [
      ['small', 20],
      ['big', 900],
      ['sharded', 20],
    ] as const) {
      const hash = new ShardedHash(redis, key, { maxReadBytes: 10_000, shards: key === 'sharded' ? 4 : 1 });
      await hash.hset(fields(size, () => 'x'.repeat(1000)));
      assert.equal((await hash.hkeys()).length, size);
      await rejects(hash.hvals(), 'TOO_LARGE');
    }
  });

  test.standalone('with 200 callers, a pop costs at most 4 times what it costs alone', async (deployment) => {
    const clients = await connected(deployment, 200);
    for (const shards of [1, 4, 16]) {
      const pops = {
        zpopmin: clients.map((client) => new ShardedSortedSet(client, `z${shards}`, { shards })),
        spop: clients.map((client) => new ShardedSet(client, `s${shards}`, { shards })),
      };
      await Promise.all([pops.zpopmin[0]!.zadd(scored(5000)), pops.spop[0]!.sadd(numbers(5000))]);
      for (const [method, wrappers] of Object.entries<any[]>(pops)) {
        const popped: string[] = [];
        const pop = async (wrapper: any) => popped.push([await wrapper[method]()].flat()[0]);
        await Promise.all(wrappers.map((wrapper) => wrapper.exists()));
        const key = `${method[0]}${shards}`;
        const alone = await commandCount(deployment, key, () => pop(wrappers[0]));
        const together = await commandCount(deployment, key, () => Promise.all(wrappers.map(pop)));
        assert.ok(together / 200 <= 4 * alone, `${method} on ${shards}: ${together / 200} and ${alone}`);
        assert.equal(new Set(popped).size, 201);
      }
    }
  });

  test.standalone('concurrent lengths on one client share sweeps, and none is stale', async (deployment) => {
    const hash = new ShardedHash(deployment.redis, 'h', { shards: 64 });
    await hash.hset(fields(100));
    const calls = await commandsDuring(deployment, () => Promise.all(numbers(100).map(() => hash.hlen())));
    assert.equal(calls.hlen, 64);

    const stepper = new Stepper(deployment.connect(), (client) =>
      Promise.resolve(new ShardedHash(client, 'h')),
    );
    const slow = await stepper.outcome;
    const first = slow.hlen();
    await stepper.stepWhileBusy(60, 0);
    await hash.hset(fields(200));
    const second = slow.hlen();
    await stepper.finish();
    assert.deepEqual([(await first) < 200, await second], [true, 200]);
  });

  test.standalone('concurrent readers do not each redo an abort', async (deployment) => {
    const { redis } = deployment;
    const scansFor = async (key: string, readers: number) => {
      await fillHash(redis, key, 2000);
      const runner = await halfSplit(deployment, key, 4, SPREAD);
      await new ShardedHash(redis, key).hset(fields(1500, () => 'new'));
      const abort = new Stepper(deployment.connect(), (client) => abortMove(client, key));
      await abort.stepUntil(async () => (await manifestOf(redis, key)).phase === 'reverting');
      const hashes = (await connected(deployment, readers)).map((client) => new ShardedHash(client, key));
      const calls = await commandsDuring(deployment, async () => {
        for (const length of await Promise.all([...hashes, ...hashes].map((hash) => hash.hlen())))
          assert.equal(length, 2000);
      });
      await Promise.allSettled([runner.finish(), abort.finish()]);
      return calls.sscan!;
    };
    assert.equal(await scansFor('many', 20), await scansFor('one', 1));
  });

  test.both('an intersection walks only its smallest operand', async (deployment) => {
    const { redis } = deployment;
    const big = new ShardedSet(redis, 'big', { shards: 8, maxReadElements: 100 });
    await Promise.all([big.sadd(numbers(20_000)), redis.sadd('small', 5, 7, 'x')]);
    const calls = await commandsDuring(deployment, async () =>
      assert.deepEqual((await big.sinter('small')).sort(), ['5', '7']),
    );
    // On one server a script reads that operand whole.
    assert.deepEqual([calls.sscan, calls.smembers], redis.isCluster ? [1, undefined] : [undefined, 1]);
    await rejects(big.sunion('small'), 'TOO_LARGE');
  });

  test('importing a wrapper loads none of the tools, and they load on first use', () => {
    const program = `import { ShardedHash, Migrator, shardHash } from ${JSON.stringify(compiled('src/index'))};
      import { createRequire } from 'node:module';
      const loaded = () => Object.keys(createRequire(process.cwd() + '/').cache).filter((file) => /src.(move|migrations|inspect|bench|proxy|cli)\\b|jiti|commander/.test(file)).length;
      const before = loaded();
      class Mine extends Migrator {}
      const client = new (createRequire(process.cwd() + '/')('ioredis'))({ lazyConnect: true });
      const mine = new Mine(client, { dir: '.' });
      console.log(before, loaded() > 0, mine instanceof Mine && mine instanceof Migrator, shardHash({ key: 'k', shards: 2 }).kind);`;
    assert.equal(
      execFileSync(process.execPath, ['--input-type=module', '-e', program], { encoding: 'utf8' }),
      '0 true true shardHash\n',
    );
  });
});
