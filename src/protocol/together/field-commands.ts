import { ENDING, EXACT_INTEGERS } from './core';
import { defineModule } from './module';
import { ROUTING } from './routing';

// Commands that name their fields. Each field gets the command itself, on its own part.

/**
 * Defines openToWrite(name, type). Redis deletes a hash whose last field has expired, and the hash's TTL with it. A
 * sharded hash keeps its fence and its TTL, so the next writer ends the key first.
 */
export const OPENING_TO_WRITE = defineModule(
  [ENDING],
  `local function openToWrite(name, type)
    local key = open(name, type, true)
    if key.layout and key.layout.fieldTtls then afterRemoval(key) end
    return key
  end`,
);

/** The commands that write one field, or pairs of a field and a value. */
export const FIELD_WRITES = defineModule(
  [ROUTING, EXACT_INTEGERS, OPENING_TO_WRITE],
  `local function writeOne(type, fieldAt)
    return function(words)
      local part = partFor(openToWrite(words[2], type), words[fieldAt])
      return exactly(call(words[1], part, words[3], words[4]), part, words[3])
    end
  end
  commands.HINCRBY = writeOne('hash', 3)
  commands.HINCRBYFLOAT = commands.HINCRBY
  commands.HSETNX = commands.HINCRBY
  commands.ZINCRBY = writeOne('zset', 4)
  function commands.HSET(words)
    local key, added = openToWrite(words[2], 'hash'), 0
    for at = 3, #words, 2 do added = added + call('HSET', partFor(key, words[at]), words[at], words[at + 1]) end
    return words[1] == 'HSET' and added or 'OK'
  end
  commands.HMSET = commands.HSET`,
);

/** SADD, ZADD and GEOADD. */
export const MEMBER_WRITES = defineModule(
  [ROUTING],
  `function commands.SADD(words)
    local key, added = open(words[2], 'set', true), 0
    for at = 3, #words do added = added + call('SADD', partFor(key, words[at]), words[at]) end
    return added
  end
  local ZADD_FLAGS = { NX = true, XX = true, GT = true, LT = true, CH = true, INCR = true }
  function commands.ZADD(words)
    local key, first, total = open(words[2], 'zset', true), 3, 0
    local width = words[1] == 'ZADD' and 2 or 3
    while ZADD_FLAGS[string.upper(words[first])] do first = first + 1 end
    local one = { unpack(words, 1, first - 1) }
    for at = first, #words, width do
      for offset = 0, width - 1 do one[first + offset] = words[at + offset] end
      one[2] = partFor(key, one[#one])
      local reply = call(unpack(one))
      -- With INCR there is one member, and the reply is its score.
      if type(reply) ~= 'number' then return reply end
      total = total + reply
    end
    return total
  end
  commands.GEOADD = commands.ZADD`,
);

export const FIELD_READS = defineModule(
  [ROUTING],
  `local function readOne(type)
    return function(words) return call(words[1], partFor(open(words[2], type), words[3]), words[3]) end
  end
  local function readEach(type, command)
    return function(words)
      local key, replies = open(words[2], type), {}
      for at = 3, #words do replies[at - 2] = call(command, partFor(key, words[at]), words[at]) end
      return replies
    end
  end
  commands.HGET = readOne('hash')
  commands.HEXISTS = commands.HGET
  commands.HSTRLEN = commands.HGET
  commands.SISMEMBER = readOne('set')
  commands.ZSCORE = readOne('zset')
  commands.HMGET = readEach('hash', 'HGET')
  commands.SMISMEMBER = readEach('set', 'SISMEMBER')
  commands.ZMSCORE = readEach('zset', 'ZSCORE')`,
);

/**
 * HDEL, SREM, ZREM, and REMOVEIFUNCHANGED, which is REMOVE_IF_UNCHANGED of collections/sorted/scripts.ts for a whole
 * key.
 */
export const FIELD_REMOVALS = defineModule(
  [ROUTING, ENDING],
  `local function removeEach(type)
    return function(words)
      local key, removed = open(words[2], type), 0
      for at = 3, #words do removed = removed + call(words[1], partFor(key, words[at]), words[at]) end
      if removed > 0 then afterRemoval(key) end
      return removed
    end
  end
  commands.HDEL = removeEach('hash')
  commands.SREM = removeEach('set')
  commands.ZREM = removeEach('zset')
  function commands.REMOVEIFUNCHANGED(words)
    local key, wasRemoved = open(words[2], 'zset'), {}
    for at = 3, #words, 2 do
      local part = partFor(key, words[at])
      local score = call('ZSCORE', part, words[at])
      local isSame = score and tonumber(score) == tonumber(words[at + 1])
      wasRemoved[#wasRemoved + 1] = isSame and call('ZREM', part, words[at]) or 0
    end
    afterRemoval(key)
    return wasRemoved
  end`,
);

export const MEMBER_MOVES = defineModule(
  [ROUTING, ENDING],
  `function commands.SMOVE(words)
    local member = words[4]
    if not exists(keys[words[2]]) then return 0 end
    local from, to = open(words[2], 'set'), open(words[3], 'set')
    local part = partFor(from, member)
    local isMember = call('SISMEMBER', part, member)
    -- A plain destination of another type fails here, before anything is removed.
    call('SISMEMBER', partFor(to, member), member)
    if isMember == 0 or from == to then return isMember end
    call('SADD', partFor(open(words[3], 'set', true), member), member)
    call('SREM', part, member)
    afterRemoval(from)
    return 1
  end`,
);
