import { firstValueAt } from '../demo/online-users';
import { ShardedHash, withSharding } from '../src';
import type { Deployment } from '../test/support/deployment';
import { quiet } from '../test/support/server';
import { fillKeys, IN_SCOPE, type Keys, OUTSIDE, PLAIN, SHARDED } from './client';
import type { Row } from './compare';
import { type Case, describeInFlight, FLOORS, MANY_IN_FLIGHT, overLoopback, scattered } from './floors';

const VALUE = firstValueAt(0);

/** node-redis is loaded only here. A child's peak memory starts at its parent's, so it would show in other sections. */
async function connect(url: string) {
  const { createClient } = await import('redis');
  return quiet(createClient({ url })).connect();
}

type Work = (redis: Awaited<ReturnType<typeof connect>>, key: string, index: number) => Promise<unknown>;

const hgetBig: Work = (redis, key, index) => redis.hGet(key, scattered(index));
const hsetBig: Work = (redis, key, index) => redis.hSet(key, scattered(index), VALUE);
const hgetSmall: Work = (redis, key) => redis.hGet(key, 'f1');
const hsetSmall: Work = (redis, key) => redis.hSet(key, 'f1', VALUE);
const renew: Work = (redis, key) => redis.expire(key, 600);

/** The single calls of the sections `client` and `calls`, against raw node-redis at `url`. */
export async function nodeRedisCases(deployment: Deployment, url = deployment.url): Promise<Case[]> {
  await fillKeys(deployment, 256);
  const raw = await connect(url);
  const ours = withSharding(await connect(url), IN_SCOPE);
  const hash = new ShardedHash(await connect(url), 'user:online');
  const dropInCase = (name: string, work: Work, keys: Keys, floor: number): Case => ({
    work: `withSharding: ${name} on ${keys.label}`,
    floor,
    inFlight: 1,
    ours: (index) => work(ours, keys.ours(index), index),
    raw: (index) => work(raw, keys.raw(index), index),
  });
  const wrapperCases = (inFlight: number, floor: number): Case[] => [
    {
      work: `Wrapper: hget, ${describeInFlight(inFlight)}`,
      floor,
      inFlight,
      ours: (index) => hash.hget(scattered(index)),
      raw: (index) => hgetBig(raw, 'raw', index),
    },
    {
      work: `Wrapper: hset, ${describeInFlight(inFlight)}`,
      floor,
      inFlight,
      ours: (index) => hash.hset(scattered(index), VALUE),
      raw: (index) => hsetBig(raw, 'raw', index),
    },
  ];
  return [
    dropInCase('hGet', hgetSmall, OUTSIDE, FLOORS.outsideKeys),
    dropInCase('hSet', hsetSmall, OUTSIDE, FLOORS.outsideKeys),
    dropInCase('hGet', hgetSmall, PLAIN, FLOORS.plainKey),
    dropInCase('hSet', hsetSmall, PLAIN, FLOORS.plainKey),
    dropInCase('expire', renew, PLAIN, FLOORS.ttlOfPlainKey),
    dropInCase('hGet', hgetBig, SHARDED, FLOORS.shardedThroughWithSharding),
    dropInCase('hSet', hsetBig, SHARDED, FLOORS.shardedThroughWithSharding),
    ...wrapperCases(1, FLOORS.shardedThroughWrapper),
    ...wrapperCases(MANY_IN_FLIGHT, FLOORS.shardedThroughWrapperManyInFlight),
  ];
}

export async function* nodeRedis(deployment: Deployment): AsyncGenerator<Row> {
  yield* overLoopback(await nodeRedisCases(deployment));
}
