import type { Redis } from 'ioredis';
import { fill, firstValueAt } from '../demo/online-users';
import { withSharding } from '../src';
import { fanOut } from '../src/redis/fan-out';
import { fields, split } from '../test/support/data';
import type { Deployment } from '../test/support/deployment';
import type { Row } from './compare';
import { type Case, type Connect, FLOORS, overLoopback, scattered, SIZE } from './floors';

const SMALL_KEYS = 30_000;
const VALUE = firstValueAt(0);
/** The target for a write and then a renewal of the TTL, on a sharded key. */
const WRITE_AND_RENEWAL = 0.5;
const TRANSACTION_TARGETS = { plain: 0.7, sharded: 0.6, withLength: 0.5, compareAndSet: 0.6 };
const COMPARE_AND_SET = `if redis.call('HGET', KEYS[1], ARGV[1]) ~= ARGV[2] then return 0 end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[3])
return 1`;

/** The keys that a case works on, by the index of the call. */
export interface Keys {
  readonly label: string;
  ours(index: number): string;
  raw(index: number): string;
}

function smallKeys(label: string, prefix: string): Keys {
  const keyAt = (index: number): string => `${prefix}:${index % SMALL_KEYS}`;
  return { label, ours: keyAt, raw: keyAt };
}

export const OUTSIDE = smallKeys('keys outside `keys`', 'other');
export const PLAIN = smallKeys('plain keys inside `keys`', 'cart');
export const SHARDED: Keys = { label: 'a sharded key', ours: () => 'user:online', raw: () => 'raw' };

type Work = (redis: Redis, key: string, index: number) => Promise<unknown>;

const hgetBig: Work = (redis, key, index) => redis.hget(key, scattered(index));
const hsetBig: Work = (redis, key, index) => redis.hset(key, scattered(index), VALUE);
const hgetSmall: Work = (redis, key) => redis.hget(key, 'f1');
const hsetSmall: Work = (redis, key) => redis.hset(key, 'f1', VALUE);
const renew: Work = (redis, key) => redis.expire(key, 600);
const hsetThenRenew: Work = (redis, key, index) =>
  hsetBig(redis, key, index).then(() => renew(redis, key, index));
const hsetWithTtl: Work = (redis, key) => redis.multi().hset(key, 'f1', VALUE).expire(key, 600).exec();
const hsetWithLength: Work = (redis, key) => redis.multi().hset(key, 'f1', VALUE).hlen(key).exec();
/** An earlier case has given that field this value, so the script always writes. */
const compareAndSet: Work = (redis, key) => redis.eval(COMPARE_AND_SET, 1, key, 'f1', VALUE, VALUE);

type CaseMaker = (name: string, work: Work, keys: Keys, floor: number) => Case;

export const IN_SCOPE = { keys: ['user:online', 'cart:*'] };

export async function fillKeys({ redis }: Deployment, shards: number): Promise<void> {
  for (const keys of [OUTSIDE, PLAIN])
    await fanOut(SMALL_KEYS, (index) => redis.hset(keys.raw(index), fields(10)));
  for (const key of ['raw', 'user:online']) await fill(redis, key, SIZE);
  await split(redis, 'user:online', shards);
}

/** Its cases set withSharding against the raw client, one call at a time. */
async function setUp(deployment: Deployment, connect: Connect, shards: number): Promise<CaseMaker> {
  await fillKeys(deployment, shards);
  const raw = connect();
  const ours = withSharding(connect(), IN_SCOPE);
  return (name, work, keys, floor) => ({
    work: `${name} on ${keys.label}`,
    floor,
    inFlight: 1,
    ours: (index) => work(ours, keys.ours(index), index),
    raw: (index) => work(raw, keys.raw(index), index),
  });
}

export async function dropInCases(deployment: Deployment, connect: Connect): Promise<Case[]> {
  const caseOf = await setUp(deployment, connect, 256);
  return [
    caseOf('hget', hgetSmall, OUTSIDE, FLOORS.outsideKeys),
    caseOf('hset', hsetSmall, OUTSIDE, FLOORS.outsideKeys),
    caseOf('hget', hgetSmall, PLAIN, FLOORS.plainKey),
    caseOf('hset', hsetSmall, PLAIN, FLOORS.plainKey),
    caseOf('expire', renew, PLAIN, FLOORS.ttlOfPlainKey),
    caseOf('hget', hgetBig, SHARDED, FLOORS.shardedThroughWithSharding),
    caseOf('hset', hsetBig, SHARDED, FLOORS.shardedThroughWithSharding),
    caseOf('hset, then expire', hsetThenRenew, SHARDED, WRITE_AND_RENEWAL),
  ];
}

export async function* dropIn(deployment: Deployment): AsyncGenerator<Row> {
  yield* overLoopback(await dropInCases(deployment, (options) => deployment.connect(options)));
}

export async function transactionCases(deployment: Deployment, connect: Connect): Promise<Case[]> {
  const caseOf = await setUp(deployment, connect, 64);
  return [
    caseOf('multi, hset, expire', hsetWithTtl, PLAIN, TRANSACTION_TARGETS.plain),
    caseOf('multi, hset, expire', hsetWithTtl, SHARDED, TRANSACTION_TARGETS.sharded),
    caseOf('multi, hset, hlen', hsetWithLength, SHARDED, TRANSACTION_TARGETS.withLength),
    caseOf('a compare-and-set script', compareAndSet, SHARDED, TRANSACTION_TARGETS.compareAndSet),
  ];
}

export async function* transactions(deployment: Deployment): AsyncGenerator<Row> {
  yield* overLoopback(await transactionCases(deployment, (options) => deployment.connect(options)));
}
