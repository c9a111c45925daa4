import type { Redis } from 'ioredis';
import type { Deployment } from '../support/deployment';

/** A key as plain data, so that any server can take it and a diff can show it. */
export type Dumped = [key: string, type: string, expiresAt: number, contents: string[], ofFields?: number[]];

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

/** With `hasFieldTtls`, a hash comes with the deadline of each of its fields. */
export async function dump(deployment: Deployment, { hasFieldTtls = false } = {}) {
  const { redis } = deployment;
  const keys: Dumped[] = [];
  for (const key of await deployment.keys()) {
    const type = await redis.type(key);
    const contents = await READ[type]!(redis, key);
    const dumped: Dumped = [key, type, await redis.pexpiretime(key), contents.map(shorten)];
    if (hasFieldTtls && type === 'hash') {
      const fields = contents.filter((_, at) => at % 2 === 0);
      dumped.push(await redis.hpexpiretime(key, 'FIELDS', fields.length, ...fields));
    }
    keys.push(dumped);
  }
  return keys;
}

export async function restore(redis: Redis, keys: Dumped[]) {
  const restoreOne = async ([key, type, expiresAt, contents, ofFields = []]: Dumped) => {
    await redis.call(WRITE[type]!, key, ...contents.map(lengthen));
    if (expiresAt >= 0) await redis.pexpireat(key, expiresAt);
    for (const [at, deadline] of ofFields.entries())
      if (deadline >= 0) await redis.hpexpireat(key, deadline, 'FIELDS', 1, contents[2 * at]!);
  };
  await Promise.all(keys.map(restoreOne));
}
