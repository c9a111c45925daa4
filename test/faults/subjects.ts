import type { Redis } from 'ioredis';
import { ShardedHash } from '../../src';
import { collect } from '../support/data';
import type { State, Verb } from './history';

type Calls = Partial<Record<Verb, (field: string, value: number) => Promise<unknown>>>;

/** A collection seen as numbered fields, so that one suite serves every type. */
export interface Subject {
  calls: Calls;
  /** What a field holds after it has been written with `value`. */
  stored(value: number): number;
  fill(redis: Redis, key: string, entries: [string, number][]): Promise<unknown>;
  contents(): Promise<Map<string, State>>;
  length(): Promise<number>;
}

export const SUBJECTS = {
  hash(redis: Redis, key: string): Subject {
    const hash = new ShardedHash(redis, key);
    return {
      calls: {
        read: (field) => hash.hget(field),
        write: (field, value) => hash.hset(field, value),
        insert: (field, value) => hash.hsetnx(field, value),
        remove: (field) => hash.hdel(field),
        add: (field, value) => hash.hincrby(field, value),
      },
      stored: (value) => value,
      fill: (raw, name, entries) => raw.hset(name, entries.flat()),
      contents: async () =>
        new Map((await collect(hash.entries())).map(([field, value]) => [field, Number(value)])),
      length: () => hash.hlen(),
    };
  },
};

export type SubjectName = keyof typeof SUBJECTS;
