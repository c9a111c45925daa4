import type { Redis } from 'ioredis';
import { connectionOf } from '../../src/adapters/connection-of';
import { collectorOf } from '../../src/protocol/collector/collector';
import { collectDue } from '../../src/protocol/collector/whole-index';
import type { Deployment } from './deployment';

export const DAY_MS = 86_400_000;

/** Runs the collector as if it were `aheadMs` later. */
export function runCollector(redis: Redis, aheadMs = 0) {
  const connection = connectionOf(redis);
  return collectDue(connection, connection.prefix, { aheadMs });
}

/** Runs the collector as it would over the next days. */
export async function collectForDays(redis: Redis, firstDay = 0) {
  for (let day = firstDay; day <= firstDay + 6; day++) await runCollector(redis, day * (DAY_MS + 1000));
}

/** A client that lists its keys, and never gets to collect. */
export function neverCollecting(redis: Redis) {
  Object.assign(collectorOf(connectionOf(redis)), { round() {}, side: { get() {} } });
  return redis;
}

export function isIndex(key: string) {
  return /:kso?:index\.\d$/.test(key);
}

export async function keysBesideIndex(deployment: Deployment) {
  return (await deployment.keys()).filter((key) => !isIndex(key));
}

/** Each key with its type and PTTL. */
async function census(deployment: Deployment) {
  const { redis } = deployment;
  const describe = async (key: string) => ({ key, type: await redis.type(key), ttl: await redis.pttl(key) });
  return (await Promise.all((await deployment.keys()).map(describe))).filter(({ ttl }) => ttl !== -2);
}

/** The keys that hold data or stay for good. What is not listed is a fence or a note, and expires. */
export async function leftovers(deployment: Deployment) {
  const isLeftover = ({ key, type, ttl }: any) =>
    ttl === -1 || (type !== 'string' && !/:once\.|:(notes|refused)$/.test(key));
  return (await census(deployment)).filter(isLeftover).map(({ key }) => key);
}

/** As `leftovers`, without the index, whose entries stay for a minute longer. */
export async function dataLeft(deployment: Deployment) {
  return (await leftovers(deployment)).filter((key) => !isIndex(key));
}

/** The shards, gates, parts, chunks and buckets that have a TTL. */
export async function expiringPieces(deployment: Deployment) {
  const isPiece = ({ key, type }: any) =>
    /:(part|chunks?|bucket)\b/.test(key) || (type !== 'string' && /:kso?:\w{12}r*:/.test(key));
  return (await census(deployment)).filter((found) => isPiece(found) && found.ttl >= 0).map(({ key }) => key);
}
