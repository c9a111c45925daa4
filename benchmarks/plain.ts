import { ShardedHash, ShardedSet } from '../src';
import { fanOut } from '../src/redis/fan-out';
import { fields } from '../test/support/data';
import type { Deployment } from '../test/support/deployment';
import type { Row } from './compare';
import { type Case, type Connect, describeInFlight, FLOORS, MANY_IN_FLIGHT, overLoopback } from './floors';

const KEYS = 30_000;

/** What deploying the wrappers costs keys that are never split. Each call makes a wrapper for another key. */
export async function plainCases({ redis }: Deployment, connect: Connect): Promise<Case[]> {
  const members = Object.keys(fields(10));
  await fanOut(KEYS, (id) => redis.hset(`h${id}`, fields(10)));
  await fanOut(KEYS, (id) => redis.sadd(`s${id}`, members));

  const client = connect();
  const raw = connect();
  let callCount = 0;
  const nextKey = (prefix: 'h' | 's'): string => {
    callCount++;
    return `${prefix}${callCount % KEYS}`;
  };
  const nextHash = (): ShardedHash => new ShardedHash(client, nextKey('h'));
  const nextSet = (): ShardedSet => new ShardedSet(client, nextKey('s'));
  const calls = [
    { name: 'hget', ours: () => nextHash().hget('f1'), raw: () => raw.hget(nextKey('h'), 'f1') },
    {
      name: 'sismember',
      ours: () => nextSet().sismember('f1'),
      raw: () => raw.sismember(nextKey('s'), 'f1'),
    },
    { name: 'hgetall', ours: () => nextHash().hgetall(), raw: () => raw.hgetall(nextKey('h')) },
    { name: 'smembers', ours: () => nextSet().smembers(), raw: () => raw.smembers(nextKey('s')) },
    { name: 'hset', ours: () => nextHash().hset('f1', 'v'), raw: () => raw.hset(nextKey('h'), 'f1', 'v') },
    {
      name: 'expire',
      floor: FLOORS.ttlOfPlainKey,
      ours: () => nextHash().expire(600),
      raw: () => raw.expire(nextKey('h'), 600),
    },
  ];
  return calls.flatMap(({ name, floor = FLOORS.plainKey, ...contenders }) =>
    [1, MANY_IN_FLIGHT].map((inFlight) => ({
      work: `${name} of small plain keys, ${describeInFlight(inFlight)}`,
      floor,
      inFlight,
      ...contenders,
    })),
  );
}

export async function* plainKeys(deployment: Deployment): AsyncGenerator<Row> {
  yield* overLoopback(await plainCases(deployment, (options) => deployment.connect(options)));
}
