// What the fixtures hold. A fixture is never recorded again, so these values never change.
import { ShardedHash, ShardedSet, ShardedSortedSet, type ValueStore } from '../../src';

export const FAR_MS = 1e12;
/** In a hash whose fields have TTLs, the first of these has this deadline, and the second has none. */
export const TIMED_FIELDS = ['用1', '用2'];
export const FIELD_DEADLINE = 4_000_000_000_123;
export const TEXT = `${'a'.repeat(300_000)}${'b'.repeat(300_000)}值`;
export const PRODUCT = { price: 19.9, stock: 5, title: '值', deal: 'half' };
export const PARTS = { hot: ['price', 'stock'], parts: { promotion: { fields: ['deal'], ttlMs: FAR_MS } } };

export const MIGRATIONS = [
  "shardHash({ key: 'carts', shards: 3 })",
  "boundList({ key: 'feed', max: 2, keep: 'head' })",
  "splitObjects({ prefix: 'old', hot: ['stock'], fields: { stock: number() } })",
  "chunkString({ key: 'was-plain' })",
  "importShards({ key: 'sessions', count: 2, shards: 3 })",
];

export const numbered = (count: number) => Array.from({ length: count }, (_, at) => `用${at}`);

/** The three collection types behind one face. An element is a name, whose value follows from it. */
export const TYPES: Record<string, (redis: any, key: string, options?: object) => any> = {
  hash: (redis, key, options) => {
    const hash = new ShardedHash(redis, key, options);
    return Object.assign(hash, {
      add: (names: string[]) => hash.hset(names.flatMap((name) => [name, `of ${name}`])),
      remove: (name: string) => hash.hdel(name),
      names: async () =>
        Object.entries(await hash.hgetall()).map(([name, value]) => (value === `of ${name}` ? name : '?')),
    });
  },
  set: (redis, key, options) => {
    const set = new ShardedSet(redis, key, options);
    return Object.assign(set, {
      add: (names: string[]) => set.sadd(names),
      remove: (name: string) => set.srem(name),
      names: () => set.smembers(),
    });
  },
  zset: (redis, key, options) => {
    const board = new ShardedSortedSet(redis, key, options);
    return Object.assign(board, {
      add: (names: string[]) => board.zadd(names.flatMap((name) => [name.length / 4, name])),
      remove: (name: string) => board.zrem(name),
      names: async () => {
        const flat = await board.zrange(0, -1, 'WITHSCORES');
        return flat.flatMap((name, at) =>
          at % 2 ? [] : Number(flat[at + 1]) === name.length / 4 ? name : '?',
        );
      },
    });
  },
};

/** Each collection began as `numbered(12)`, then lost the first and gained one, during its move if it has one. */
export const ELEMENTS = [...numbered(12).slice(1), 'late'].sort();

/** A store whose files go into a fixture. */
export function storeOver(files: Record<string, string>): ValueStore {
  return {
    put: (name, bytes) => Promise.resolve((files[name] = Buffer.from(bytes).toString('base64'))),
    getBytes: (name) => Promise.resolve(Buffer.from(files[name]!, 'base64')),
    delete: (name) => Promise.resolve(delete files[name]),
  };
}
