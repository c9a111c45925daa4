import assert from 'node:assert/strict';
import { ChunkedString, ShardedHash, SplitObject, withSharding } from '../../src';
import { neverCollecting } from '../support/collecting';
import { type Deployment, startStandalone } from '../support/deployment';
import { suite } from '../support/suite';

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

/** Leaves the server over its limit, with nothing in it but what evicted keys have left, and a hash with no TTL. */
async function fillWithRemains(deployment: Deployment) {
  const client = neverCollecting(deployment.connect());
  await new ShardedHash(client, 'h:kept', { shards: 4 }).hset('n', 0);
  await deployment.configure('maxmemory', '1gb');
  const write = WRITERS.hashes!(client);
  for (let id = 0; id < 40; id++) await write(id, 'x'.repeat(300_000));
  await deployment.configure('maxmemory', '8mb');
  await assert.rejects(client.set('probe', 1), /OOM/);
}

suite('under a volatile policy', (test) => {
  for (const [kind, writerFor] of Object.entries(WRITERS)) {
    test.on(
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
    'a transaction': (client) => client.multi().hincrby('h:kept', 'n', 1).exec(),
  };
  for (const [name, write] of Object.entries(writes)) {
    test.on(startSmallCache, `${name} that meets OOM is applied once there is room`, async (deployment) => {
      await fillWithRemains(deployment);
      const client = withSharding(deployment.connect(), { keys: ['h:*'] });
      assert.equal(await client.hget('h:kept', 'n'), '0');
      await write(client);
      assert.equal(await client.hget('h:kept', 'n'), '1');
    });
  }
});
