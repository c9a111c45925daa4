import { fill, firstValueAt } from '../demo/online-users';
import { ShardedHash } from '../src';
import { sum } from '../src/quantities';
import { fanOut } from '../src/redis/fan-out';
import { commandsDuring, split } from '../test/support/data';
import type { Deployment } from '../test/support/deployment';
import { scattered, SIZE, versus } from './calls';
import { atMost, type Row } from './compare';

const RENEWALS = 10_000;

export async function* slidingTtl(deployment: Deployment): AsyncGenerator<Row> {
  const { redis } = deployment;
  for (const key of ['raw', 'sharded']) await fill(redis, key, SIZE).then(() => redis.expire(key, 600));
  await fill(redis, 'lasting', SIZE);
  for (const key of ['sharded', 'lasting']) await split(redis, key, 512);
  const [hash, value] = [new ShardedHash(deployment.connect(), 'sharded'), firstValueAt(0)];
  for (const inFlight of [1, 64]) {
    yield* versus(
      `hset and expire on 512 shards, ${inFlight} in flight, against raw ioredis`,
      0.5,
      inFlight,
      (at) => hash.hset(scattered(at), value).then(() => hash.expire(600)),
      (at) => redis.hset('raw', scattered(at), value).then(() => redis.expire('raw', 600)),
    );
  }
  yield* versus(
    'hset on a key with a TTL, one at a time, against raw ioredis',
    0.8,
    1,
    (at) => hash.hset(scattered(at), value),
    (at) => redis.hset('raw', scattered(at), value),
  );
  let added = 0;
  yield* versus(
    'hset of new fields on a key with a TTL, one at a time, against raw ioredis',
    0.8,
    1,
    () => hash.hset(`new:${added++}`, value),
    () => redis.hset('raw', `new:${added++}`, value),
  );
  const lasting = new ShardedHash(deployment.connect(), 'lasting');
  yield* versus(
    'hset of new fields on a key with a TTL, one at a time, against a sharded key with none',
    0.95,
    1,
    () => hash.hset(`new:${added++}`, value),
    () => lasting.hset(`new:${added++}`, value),
  );
  yield* versus(
    'hget of absent fields, one at a time, against raw ioredis',
    0.85,
    1,
    (at) => hash.hget(at),
    (at) => redis.hget('raw', String(at)),
  );
  const calls = await commandsDuring(deployment, () =>
    fanOut(RENEWALS, (at) => hash.pexpire(600_000 + at * 7), 1),
  );
  yield atMost('Server commands per renewal', sum(Object.values(calls)) / RENEWALS, 10, '');
}
