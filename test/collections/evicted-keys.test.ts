import assert from 'node:assert/strict';
import { ChunkedString, ShardedHash, SplitObject, withSharding } from '../../src';
import { neverCollecting } from '../support/collecting';
import { fields } from '../support/data';
import { type Deployment, startStandalone } from '../support/deployment';
import { startProxy } from '../support/proxy';
import { suite } from '../support/suite';
import { until } from '../support/wait';

const HOUR_MS = 3_600_000;

function startSmallCache() {
  return startStandalone(['maxmemory 8mb', 'maxmemory-policy volatile-lru']);
}

async function assertHasEvicted({ servers }: Deployment) {
  assert.ok(Number(await servers[0]!.info('evicted_keys')) > 0);
}

/** Each makes a key with a TTL, and rejects if Redis refuses that. */
const WRITERS: Record<string, (client: any) => (id: number, value: string) => Promise<unknown>> = {
  hashes: (client) => {
    const sharded = withSharding(client, { keys: ['h:*'], shards: 4 });
    return (id, value) => sharded.multi().hset(`h:${id}`, 'a', value).pexpire(`h:${id}`, HOUR_MS).exec();
  },
  objects: (client) => {
    const objects = new SplitObject<any, 'n'>(client, 'o', { hot: ['n'], ttlMs: HOUR_MS, createAs: 'split' });
    return (id, value) => objects.set(id, { n: 1, value });
  },
  strings: (client) => (id, value) =>
    new ChunkedString(client, `s:${id}`, { ttlMs: HOUR_MS, createAs: 'chunked' }).set(value),
};

/** Lifts the server's limit, and writes a hash with no TTL and more hashes with a TTL than the limit has room for. */
async function overfill(deployment: Deployment) {
  const client = neverCollecting(deployment.connect());
  await new ShardedHash(client, 'h:kept', { shards: 4 }).hset('n', 0);
  await deployment.configure('maxmemory', '1gb');
  const write = WRITERS.hashes!(client);
  for (let id = 0; id < 40; id++) await write(id, 'x'.repeat(300_000));
}

/** The server evicts what it can, and stays over its limit because of what the evicted keys have left. */
async function restoreLimit(deployment: Deployment) {
  await deployment.configure('maxmemory', '8mb');
  // Redis evicts in slices of time, and takes writes until nothing is left to evict.
  await until('all that has a TTL is evicted', async () =>
    (await deployment.servers[0]!.info('db0'))!.includes('expires=0,'),
  );
  await assert.rejects(deployment.redis.set('probe', 1), /OOM/);
}

suite('under a volatile policy', (test) => {
  for (const [kind, writerFor] of Object.entries(WRITERS)) {
    test.extended.on(
      startSmallCache,
      `${kind} pass through a server that holds a fraction of them`,
      async (deployment) => {
        const write = writerFor(deployment.connect());
        for (let id = 0; id < 1000; id++) await write(id, 'x'.repeat(20_000));
        for (let id = 1000; id < 1100; id++) await write(id, 'x'.repeat(300_000));
        await assertHasEvicted(deployment);
      },
    );
  }

  const writes: Record<string, (client: any) => Promise<unknown>> = {
    'a write': (client) => client.hincrby('h:kept', 'n', 1),
    'a write in steps': (client) => client.hset('h:kept', { ...fields(600), n: 1 }),
    'a transaction': (client) => client.multi().hincrby('h:kept', 'n', 1).exec(),
  };
  for (const [name, write] of Object.entries(writes)) {
    test.on(startSmallCache, `${name} that meets OOM is applied once there is room`, async (deployment) => {
      await overfill(deployment);
      await restoreLimit(deployment);
      const client = withSharding(deployment.connect(), { keys: ['h:*'] });
      assert.equal(await client.hget('h:kept', 'n'), '0');
      await write(client);
      assert.equal(await client.hget('h:kept', 'n'), '1');
    });
  }

  test.on(
    startSmallCache,
    'a transaction that meets OOM only at its EXEC is applied once there is room',
    async (deployment) => {
      await overfill(deployment);
      const proxy = await startProxy(deployment.site.ports[0]!);
      try {
        const client = withSharding(deployment.connect({ port: proxy.port }), { keys: ['h:*'] });
        assert.equal(await client.hget('h:kept', 'n'), '0');
        let replies = '';
        proxy.editsReply = (reply) => {
          replies += reply;
          return reply;
        };
        // The server has queued the commands, and has not yet read the EXEC.
        proxy.cut = { before: /\bexec\r\n/i, between: () => restoreLimit(deployment) };

        const results = await client.multi().hincrby('h:kept', 'n', 1).hincrby('h:kept', 'm', 5).exec();

        const firstOom = /^-.*OOM.*/m.exec(replies)?.[0];
        assert.match(String(firstOom), /^-EXECABORT Transaction discarded because of: OOM/);
        assert.deepEqual(results, [
          [null, 1],
          [null, 5],
        ]);
        assert.deepEqual(await client.hgetall('h:kept'), { n: '1', m: '5' });
      } finally {
        proxy.close();
      }
    },
  );
});
