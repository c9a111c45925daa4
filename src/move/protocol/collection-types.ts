import type { CollectionName } from '../../layout/manifest';
import type { Bytes } from '../../redis/bytes';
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
  readonly add: Keyword;
  /** What follows the key in `add`, for one element. */
  addArgs(field: Bytes, value: Bytes): Bytes[];
  /**
   * Defines fetch(key, fields), which gives each field's value or false, and store(key, pairs), which sets
   * field, value, field, value. Values stay strings throughout: Lua rounds numbers above 2^53.
   * It may replace same(a, b), which compares two values, and add commands of its own to the table OWN.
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

/** Commands that start with this are Lua functions in a type's OWN table. */
export const OWN_COMMAND = '@';

/**
 * Arguments: '1' for reverse, min, max, skip, count, and perhaps a member and its score to start after.
 * Reply: how many elements of the range come after that one; then members and scores.
 */
export const ORDERED_PAGE = '@PAGE';

/** Arguments: members and scores. Removes each that still has its score.  Reply: how many. */
export const REMOVE_IF_UNCHANGED = '@REMOVE';

export const SORTED_SET: CollectionType = {
  name: 'zset',
  noun: 'sorted set',
  elementNoun: 'member',
  length: 'ZCARD',
  scan: 'ZSCAN',
  scanWidth: 2,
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
same = function(a, b) return a and tonumber(a) == tonumber(b) end

-- Lua's own comparison follows the server's locale.
local function isBefore(a, b)
  for i = 1, math.min(#a, #b) do
    local x, y = string.byte(a, i), string.byte(b, i)
    if x ~= y then return x < y end
  end
  return #a < #b
end
local function countBelow(key, member, score, orEqual)
  local low = redis.call('ZCOUNT', key, '-inf', '(' .. score)
  local high = low + redis.call('ZCOUNT', key, score, score)
  while low < high do
    local middle = math.floor((low + high) / 2)
    local other = redis.call('ZRANGE', key, middle, middle)[1]
    if isBefore(other, member) or (orEqual and other == member) then low = middle + 1 else high = middle end
  end
  return low
end
OWN['${ORDERED_PAGE}'] = function(key, reverse, min, max, skip, count, member, score)
  local size, from = redis.call('ZCARD', key), redis.call('ZCOUNT', key, min, '+inf')
  local first = size - from
  local last = first + redis.call('ZCOUNT', key, min, max)
  if member and reverse == '1' then last = math.min(last, countBelow(key, member, score, false)) end
  if member and reverse ~= '1' then first = math.max(first, countBelow(key, member, score, true)) end
  local remaining = math.max(0, last - first)
  local taken = math.min(tonumber(count), remaining - skip)
  if taken <= 0 then return { remaining, {} } end
  local start = (reverse == '1' and size - last or first) + skip
  return { remaining, redis.call(reverse == '1' and 'ZREVRANGE' or 'ZRANGE', key, start, start + taken - 1, 'WITHSCORES') }
end
OWN['${REMOVE_IF_UNCHANGED}'] = function(key, ...)
  local args, members = { ... }, {}
  for i = 1, #args, 2 do
    if same(redis.call('ZSCORE', key, args[i]), args[i + 1]) then members[#members + 1] = args[i] end
  end
  return #members > 0 and redis.call('ZREM', key, unpack(members)) or 0
end`,
  commands: ['ZCARD KEY', 'ZSCAN KEY 0', 'ZMSCORE KEY 0', 'ZADD KEY 0 0', 'ZREM KEY 0'],
};

const TYPES: readonly CollectionType[] = [HASH, SET, SORTED_SET];

export function collectionType(name: string | null): CollectionType | undefined {
  return TYPES.find((type) => type.name === name);
}
