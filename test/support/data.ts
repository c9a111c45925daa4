import assert from 'node:assert/strict';
import type { Redis } from 'ioredis';
import { KeyshardError, keyStatus, splitKey, type SplitOptions } from '../../src';
import { connectionOf } from '../../src/adapters/connection-of';
import { StoredKey } from '../../src/layout/stored-key';
import { assumeTried } from '../../src/move/plan/trial';
import { keysBesideIndex } from './collecting';
import type { Deployment } from './deployment';
import { Stepper } from './stepper';
import { until } from './wait';

/** Makes a move on one server a copy, as it is by default on a cluster. */
export const SPREAD = { together: false };

export function fields(count: number, valueOf = (index: number) => `v${index}`) {
  const contents: Record<string, string> = {};
  for (let index = 0; index < count; index++) contents[`f${index}`] = valueOf(index);
  return contents;
}

export async function fillHash(
  redis: Redis,
  key: string,
  count: number,
  valueOf?: (index: number) => string,
) {
  const contents = fields(count, valueOf);
  const words: string[] = [];
  for (const field in contents) words.push(field, contents[field]!);
  await redis.hset(key, words);
  return contents;
}

/** A split that does not stay to watch for old code. */
export function split(
  redis: Redis,
  key: string | Buffer,
  shards: number,
  options: Partial<SplitOptions> = {},
) {
  assumeTried(connectionOf(redis));
  return splitKey(redis, key, { shards, allowDirectCalls: true, ...options });
}

export async function manifestOf(redis: Redis, key: string): Promise<any> {
  return (await StoredKey.of(redis, key).load()).manifest;
}

/** A split that is held just after it has published, or has reached `phase`. */
export async function heldSplit(
  deployment: Deployment,
  key: string,
  shards: number,
  { phase = 'copying', ...options }: any = {},
) {
  const runner = new Stepper(deployment.connect(), (client) => split(client, key, shards, options));
  await runner.stepUntil(async () => (await manifestOf(deployment.redis, key)).phase === phase);
  return runner;
}

/** A split that is held once some elements have reached its target. */
export async function halfSplit(deployment: Deployment, key: string, shards: number, options: any = {}) {
  let copied = 0;
  const runner = await heldSplit(deployment, key, shards, options);
  const { target, drains } = await manifestOf(deployment.redis, key);
  const signs = drains ? `*:${target.id}:[0-9]*` : `*:${target.id}:*:count`;
  await runner.stepUntil(async () => (copied ||= (await deployment.keys(signs)).length));
  return runner;
}

/** The Redis keys that hold the source of a move: its frozen copy, or what a move in place has yet to take. */
export async function sourceKeys(deployment: Deployment, key: string) {
  const { source, drains } = await manifestOf(deployment.redis, key);
  return deployment.keys(drains ? `*:${source.id}:*[0-9]` : '*:frozen');
}

/** Removes keys as an eviction does. Redis cannot be told which keys to evict, so it is made to evict a decoy too. */
export async function evict(deployment: Deployment, keys: string[]) {
  const server = deployment.servers[0]!;
  const { admin } = server;
  const evictedBefore = await server.info('evicted_keys');
  const used = Number(await server.info('used_memory'));
  // Under this policy the key with the nearest deadline goes first.
  await admin
    .multi()
    .setrange('decoy', 8_000_000, 'x')
    .pexpire('decoy', 2000)
    .config('SET', 'maxmemory-policy', 'volatile-ttl', 'maxmemory', used + 4_000_000)
    .exec();
  await until('the decoy is evicted', async () => (await server.info('evicted_keys')) !== evictedBefore);
  await deployment.configure('maxmemory', 0, 'maxmemory-policy', 'noeviction');
  await admin.del(keys);
}

export async function phaseOf(redis: Redis, key: string) {
  return (await keyStatus(redis, key)).phase;
}

export async function rejects(work: Promise<unknown> | (() => unknown), code: string, message = /./) {
  await assert.rejects(
    async () => await (typeof work === 'function' ? work() : work),
    (error: any) => {
      assert.ok(error instanceof KeyshardError, error);
      assert.equal(error.code, code, error.stack);
      assert.match(error.message, message);
      return true;
    },
  );
}

export async function collect<T>(items: AsyncIterable<T>) {
  const all: T[] = [];
  for await (const item of items) all.push(item);
  return all;
}

/** How often the primaries ran each command during `work`, those inside scripts included. */
export async function commandsDuring(deployment: Deployment, work: () => Promise<unknown>) {
  const admins = (await deployment.primaries()).map((server) => server.admin);
  await Promise.all(admins.map((admin) => admin.config('RESETSTAT')));
  await work();
  const calls: Record<string, number> = {};
  for (const admin of admins) {
    for (const [, name, count] of (await admin.info('commandstats')).matchAll(
      /cmdstat_([^:]+):calls=(\d+)/g,
    )) {
      if (name !== 'config|resetstat') calls[name!] = (calls[name!] ?? 0) + Number(count);
    }
  }
  return calls;
}

/** It leaves out the index, which the collector's own tests follow to its end. */
export async function keysWithoutTtl(deployment: Deployment) {
  const keys = await keysBesideIndex(deployment);
  const ttls = await Promise.all(keys.map((key) => deployment.redis.pttl(key)));
  return keys.filter((_, at) => ttls[at] === -1).sort();
}

/** Every key with its exact contents, for showing that nothing changed. Clients write their notes at any time, so those are left out. */
export async function digest(deployment: Deployment) {
  return deployment.onPrimaries(async (admin) => {
    const keys = (await admin.keysBuffer('*')).filter((key) => !/:kso?:(notes|refused)$/.test(String(key)));
    keys.sort((one, other) => one.compare(other));
    const values = keys.length > 0 ? await admin.call('DEBUG', ['DIGEST-VALUE', ...keys]) : [];
    const otherDatabases = (await admin.info('keyspace')).match(/^db[1-9]\d*:keys=\d+/gm);
    return { keys: keys.map((key) => key.toString('latin1')), values, otherDatabases };
  });
}

/** How many elements the runner has reported in its present stage. 0 until the key is moving. */
export async function elementsMoved(redis: Redis, key: string) {
  return (await keyStatus(redis, key)).move?.progress?.done ?? 0;
}
