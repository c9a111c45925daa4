import { fill, firstValueAt } from '../demo/online-users';
import { ShardedHash } from '../src';
import { sum } from '../src/quantities';
import { fanOut } from '../src/redis/fan-out';
import { commandsDuring, split } from '../test/support/data';
import type { Deployment } from '../test/support/deployment';
import { atMost, type Call, type Row } from './compare';
import {
  type Case,
  type Connect,
  describeInFlight,
  FLOORS,
  MANY_IN_FLIGHT,
  overLoopback,
  scattered,
  SIZE,
} from './floors';

const RENEWALS = 10_000;
const VALUE = firstValueAt(0);
/** The target for a write and a renewal of the TTL together. */
const WRITE_AND_RENEWAL = 0.5;

/** A hash with a TTL, in 512 shards at the key "sharded", against the same data in one key. */
export async function ttlCases({ redis }: Deployment, connect: Connect): Promise<Case[]> {
  for (const key of ['raw', 'sharded']) {
    await fill(redis, key, SIZE);
    await redis.expire(key, 600);
  }
  await split(redis, 'sharded', 512);
  const hash = new ShardedHash(connect(), 'sharded');
  const client = connect();

  const writeAndRenew = (inFlight: number): Case => ({
    work: `hset and expire on 512 shards, ${describeInFlight(inFlight)}`,
    floor: WRITE_AND_RENEWAL,
    inFlight,
    ours: (index) => hash.hset(scattered(index), VALUE).then(() => hash.expire(600)),
    raw: (index) => client.hset('raw', scattered(index), VALUE).then(() => client.expire('raw', 600)),
  });
  const oneAtATime = (name: string, ours: Call, raw: Call): Case => ({
    work: `${name}, ${describeInFlight(1)}`,
    floor: FLOORS.shardedThroughWrapper,
    inFlight: 1,
    ours,
    raw,
  });
  let added = 0;
  return [
    writeAndRenew(1),
    writeAndRenew(MANY_IN_FLIGHT),
    oneAtATime(
      'hset on a key with a TTL',
      (index) => hash.hset(scattered(index), VALUE),
      (index) => client.hset('raw', scattered(index), VALUE),
    ),
    oneAtATime(
      'hset of new fields on a key with a TTL',
      () => hash.hset(`new:${added++}`, VALUE),
      () => client.hset('raw', `new:${added++}`, VALUE),
    ),
    oneAtATime(
      'hget of absent fields',
      (index) => hash.hget(index),
      (index) => client.hget('raw', String(index)),
    ),
  ];
}

export async function* slidingTtl(deployment: Deployment): AsyncGenerator<Row> {
  yield* overLoopback(await ttlCases(deployment, (options) => deployment.connect(options)));

  const hash = new ShardedHash(deployment.connect(), 'sharded');
  const renewOneByOne = (): Promise<unknown> =>
    fanOut(RENEWALS, (index) => hash.pexpire(600_000 + index * 7), 1);
  const commands = await commandsDuring(deployment, renewOneByOne);
  yield atMost('Server commands per renewal', sum(Object.values(commands)) / RENEWALS, 10, '');
}
