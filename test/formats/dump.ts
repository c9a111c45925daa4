import type { Redis } from 'ioredis';
import type { Deployment } from '../support/deployment';

/** A key as plain data, so that any server can take it and a diff can show it. */
export type Dumped = [key: string, type: string, expiresAt: number, contents: string[]];

const READ: Record<string, (redis: Redis, key: string) => Promise<string[]>> = {
  string: async (redis, key) => [(await redis.get(key))!],
  list: (redis, key) => redis.lrange(key, 0, -1),
  hash: async (redis, key) => Object.entries(await redis.hgetall(key)).flat(),
  set: (redis, key) => redis.smembers(key),
  zset: async (redis, key) => (await redis.zrange(key, '0', '-1', 'WITHSCORES')).reverse(),
};
const WRITE: Record<string, string> = {
  string: 'SET',
  list: 'RPUSH',
  hash: 'HSET',
  set: 'SADD',
  zset: 'ZADD',
};

// Chunks are too long to commit as they are.
const shorten = (text: string) =>
  text.replace(/(.)\1{999,}/g, (run, letter) => `<${run.length} times ${letter}>`);
const lengthen = (text: string) =>
  text.replace(/<(\d+) times (.)>/g, (_, count, letter) => letter.repeat(Number(count)));

export async function dump(deployment: Deployment) {
  const { redis } = deployment;
  const keys: Dumped[] = [];
  for (const key of await deployment.keys()) {
    const type = await redis.type(key);
    keys.push([key, type, await redis.pexpiretime(key), (await READ[type]!(redis, key)).map(shorten)]);
  }
  return keys;
}

export async function restore(redis: Redis, keys: Dumped[]) {
  const restoreOne = async ([key, type, expiresAt, contents]: Dumped) => {
    await redis.call(WRITE[type]!, key, ...contents.map(lengthen));
    if (expiresAt >= 0) await redis.pexpireat(key, expiresAt);
  };
  await Promise.all(keys.map(restoreOne));
}
