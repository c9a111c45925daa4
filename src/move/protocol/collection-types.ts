import type { CollectionName } from '../../layout/manifest';
import type { Keyword } from '../../redis/command';

/** All that the protocol needs to know about a Redis type. "Field" also means member, and "value" score. */
export interface CollectionType {
  readonly name: CollectionName;
  readonly noun: string;
  readonly elementNoun: string;
  readonly length: Keyword;
  readonly scan: Keyword;
  /** Items per element in a scan reply: the field, then perhaps its value. */
  readonly scanWidth: 1 | 2;
  readonly random: Keyword;
  readonly remove: Keyword;
  /**
   * Defines fetch(key, fields), which gives each field's value or false, and store(key, pairs), which sets
   * field, value, field, value. Values stay strings throughout: Lua rounds numbers above 2^53.
   */
  readonly lua: string;
  /** A well-formed call of each command above, for checking ACL rights. */
  readonly commands: readonly string[];
}

export const HASH: CollectionType = {
  name: 'hash',
  noun: 'hash',
  elementNoun: 'field',
  length: 'HLEN',
  scan: 'HSCAN',
  scanWidth: 2,
  random: 'HRANDFIELD',
  remove: 'HDEL',
  lua: `
local function fetch(key, fields) return redis.call('HMGET', key, unpack(fields)) end
local function store(key, pairs) redis.call('HSET', key, unpack(pairs)) end`,
  commands: ['HLEN KEY', 'HSCAN KEY 0', 'HDEL KEY 0'],
};

const TYPES: readonly CollectionType[] = [HASH];

export function collectionType(name: string | null): CollectionType | undefined {
  return TYPES.find((type) => type.name === name);
}
