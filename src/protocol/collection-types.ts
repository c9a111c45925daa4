import type { CollectionName } from '../layout/manifest';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';

/** All that the protocol needs to know about a Redis type. "Field" also means member, and "value" score. */
export interface CollectionType {
  readonly name: CollectionName;
  readonly noun: string;
  readonly elementNoun: string;
  /** The type's command that counts its elements. Each `Keyword` below is likewise the type's command for that job. */
  readonly length: Keyword;
  readonly scan: Keyword;
  /** Items per element in a scan reply: the field, then perhaps its value. */
  readonly scanWidth: 1 | 2;
  /** The option by which a scan leaves the values out. */
  readonly onlyFields?: Keyword;
  /** Looks up several fields. */
  readonly fetch: Keyword;
  readonly random: Keyword;
  readonly remove: Keyword;
  readonly add: Keyword;
  /** What follows the key in `add`, for one element. */
  addArgs(field: Bytes, value: Bytes): Bytes[];
  /**
   * Lua that defines fetch(key, fields), which gives each field's value or false, and store(key, pairs), which sets
   * field, value, field, value. Values stay strings throughout: Lua rounds numbers above 2^53.
   * It may replace same(a, b), which compares two values.
   */
  readonly lua: string;
  /** Well-formed calls of the commands that a move needs for this type in particular, for checking ACL rights. */
  readonly commands: readonly string[];
}

export const HASH: CollectionType = {
  name: 'hash',
  noun: 'hash',
  elementNoun: 'field',
  length: 'HLEN',
  scan: 'HSCAN',
  onlyFields: 'NOVALUES',
  scanWidth: 2,
  fetch: 'HMGET',
  random: 'HRANDFIELD',
  remove: 'HDEL',
  add: 'HSET',
  addArgs: (field, value) => [field, value],
  lua: `
local function fetch(key, fields) return redis.call('HMGET', key, unpack(fields)) end
local function store(key, pairs) redis.call('HSET', key, unpack(pairs)) end`,
  commands: ['HLEN KEY', 'HSCAN KEY 0', 'HDEL KEY 0'],
};

export const SET: CollectionType = {
  name: 'set',
  noun: 'set',
  elementNoun: 'member',
  length: 'SCARD',
  scan: 'SSCAN',
  scanWidth: 1,
  fetch: 'SMISMEMBER',
  random: 'SRANDMEMBER',
  remove: 'SREM',
  add: 'SADD',
  addArgs: (member) => [member],
  lua: `
local function fetch(key, members)
  local found = redis.call('SMISMEMBER', key, unpack(members))
  for i = 1, #found do found[i] = found[i] == 1 and '' end
  return found
end
local function store(key, pairs)
  local members = {}
  for i = 1, #pairs / 2 do members[i] = pairs[2 * i - 1] end
  redis.call('SADD', key, unpack(members))
end`,
  commands: ['SREM KEY 0'],
};

export const SORTED_SET: CollectionType = {
  name: 'zset',
  noun: 'sorted set',
  elementNoun: 'member',
  length: 'ZCARD',
  scan: 'ZSCAN',
  onlyFields: 'NOSCORES',
  scanWidth: 2,
  fetch: 'ZMSCORE',
  random: 'ZRANDMEMBER',
  remove: 'ZREM',
  add: 'ZADD',
  addArgs: (member, score) => [score, member],
  lua: `
local function fetch(key, members) return redis.call('ZMSCORE', key, unpack(members)) end
local function store(key, pairs)
  for i = 1, #pairs, 2 do pairs[i], pairs[i + 1] = pairs[i + 1], pairs[i] end
  redis.call('ZADD', key, unpack(pairs))
end
-- ZSCAN and ZMSCORE may spell one score differently.
same = function(a, b) return a and tonumber(a) == tonumber(b) end`,
  commands: ['ZCARD KEY', 'ZSCAN KEY 0', 'ZMSCORE KEY 0', 'ZADD KEY 0 0', 'ZREM KEY 0'],
};

const TYPES: readonly CollectionType[] = [HASH, SET, SORTED_SET];

export function collectionType(name: string | null): CollectionType | undefined {
  return TYPES.find((type) => type.name === name);
}
