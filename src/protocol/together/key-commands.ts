import { FENCE } from '../../layout/kinds';
import { BATCH_ELEMENTS } from '../../redis/batches';
import { DEADLINES } from '../entries';
import { DELETED_FENCE_MS, RELOAD } from '../lua';
import { BUDGET, CLEARING, CORE, MAKING_PLAIN, PARTS, UNSUPPORTED_CALLS } from './core';
import { STORING_FIELDS } from './field-ttl-commands';
import { defineModule } from './module';

// Commands on a key of any type. A sharded key's TTL is that of its fence, and one that is empty does not exist.

/**
 * Redis 7.0 lets a key expire between two scripts of one transaction. A key that has lost its fence that way still has
 * its elements, and gets the fence back for as long as this script runs. `revived`, in the key's description, is the
 * manifest to put in that fence.
 */
export const REVIVALS = defineModule(
  [CORE],
  `for name, key in pairs(keys) do
    local layout = key.revived and not key.layout and call('EXISTS', name) == 0 and key.layouts[1]
    if layout and (hasAny(layout.home) or layout.source and hasAny(layout.source)) then
      key.layout = layout
      -- A script that may not write goes on without.
      redis.pcall('SET', name, '${FENCE} ' .. key.revived, 'PX', 1)
    end
  end`,
);

/**
 * During a move in place, a WATCH covers only the fence, since every step of the move changes the parts. So this module
 * makes each write to a part rewrite the fence too, unless the command's reply of 0 shows that it changed nothing.
 */
export const WATCHED_WRITES = defineModule(
  [CORE],
  `local untouched, IS_WRITE = {}, {}
  for name in string.gmatch('GEOADD HEXPIRE HEXPIREAT HGETDEL HGETEX HINCRBY HINCRBYFLOAT HPERSIST HPEXPIRE HPEXPIREAT HSET RENAME SPOP ZADD ZINCRBY', '%u+') do IS_WRITE[name] = 'always' end
  for name in string.gmatch('HDEL HSETEX HSETNX SADD SREM UNLINK ZREM ZREMRANGEBYRANK', '%u+') do IS_WRITE[name] = 'unless 0' end
  for name, key in pairs(keys) do
    if key.layout and key.layout.source then untouched[name] = key.layout end
  end
  local function isPartOf(layout, part)
    return string.find(part, layout.home.prefix, 1, true) == 1 or string.find(part, layout.source.prefix, 1, true) == 1
  end
  call = function(command, part, ...)
    local reply = redis.call(command, part, ...)
    if IS_WRITE[command] == 'always' or (IS_WRITE[command] and reply ~= 0) then
      for name, layout in pairs(untouched) do
        local fence = isPartOf(layout, part) and redis.call('GET', name)
        if fence then
          redis.call('SET', name, fence, 'KEEPTTL')
          untouched[name] = nil
        end
      end
    end
    return reply
  end`,
);

export const PRESENCE = defineModule(
  [CORE],
  `function commands.EXISTS(words)
    local count = 0
    for at = 2, #words do count = count + (exists(keys[words[at]]) and call(words[1], words[at]) or 0) end
    return count
  end
  commands.TOUCH = commands.EXISTS
  function commands.TYPE(words)
    local key = keys[words[2]]
    if not exists(key) then return 'none' end
    return key.layout and key.layout.type or call('TYPE', key.name).ok
  end
  function commands.TTL(words) return exists(keys[words[2]]) and call(unpack(words)) or -2 end
  commands.PTTL = commands.TTL
  commands.EXPIRETIME = commands.TTL
  commands.PEXPIRETIME = commands.TTL`,
);

export const TTL_CHANGES = defineModule(
  [CORE],
  `function commands.EXPIRE(words)
    local key = keys[words[2]]
    local layout = key.layout
    if not layout then return call(unpack(words)) end
    if not exists(key) then return 0 end
    noteChange(key)
    local reply = call(unpack(words))
    -- A time that has passed deletes the fence, and so the key is plain from here on.
    if call('EXISTS', key.name) == 0 then
      for _, shards in pairs({ layout.home, layout.source }) do
        for index = 0, shards.count - 1 do call('UNLINK', shardName(shards, index)) end
      end
      key.layout = nil
    end
    return reply
  end
  commands.PEXPIRE = commands.EXPIRE
  commands.EXPIREAT = commands.EXPIRE
  commands.PEXPIREAT = commands.EXPIRE
  commands.PERSIST = commands.EXPIRE`,
);

export const DELETIONS = defineModule(
  [CLEARING],
  `function commands.DEL(words)
    local count = 0
    for at = 2, #words do
      local key = keys[words[at]]
      if exists(key) then count = count + 1 end
      clear(key)
    end
    return count
  end
  commands.UNLINK = commands.DEL`,
);

/**
 * Refuses a rename if the new name's manifest has changed, since the client made its arrivals (see RENAMES) from that
 * manifest.
 */
export const ARRIVAL_CHECKS = defineModule(
  [CORE],
  `for _, key in pairs(keys) do
    local mustCheck = key.manifestAt and mode ~= 'GUARDED'
    if mustCheck and (call('GET', KEYS[key.manifestAt]) or '') ~= key.manifest then
      return redis.error_reply('${RELOAD} the layout has changed')
    end
  end`,
);

/**
 * A sharded key's parts are renamed into an *arrival*: a layout of the new name that the caller has made ready for it.
 * The old name is left as an empty sharded key.
 */
export const RENAMES = defineModule(
  [ARRIVAL_CHECKS, CLEARING, PARTS, UNSUPPORTED_CALLS],
  `local function arrivalOf(from, to)
    for _, layout in ipairs(to.layouts) do
      if layout.from == (from.layout.from or from.layout.fence) then return layout end
    end
  end
  local function arrive(from, to)
    -- Other clients may still send commands straight to the shards that the new name had.
    for _, part in ipairs(to.layout and not to.layout.from and partsOf(to) or {}) do
      call('SET', part, '${FENCE}', 'PX', ${DELETED_FENCE_MS})
    end
    to.layout = arrivalOf(from, to)
    noteChange(to)
    call('SET', KEYS[to.manifestAt], to.layout.manifest)
    call('SET', to.name, '${FENCE} ' .. to.layout.manifest)
    local deadline = call('PEXPIRETIME', from.name)
    if deadline >= 0 then call('PEXPIREAT', to.name, string.format('%.0f', deadline)) end
    local targets = partsOf(to)
    for at, part in ipairs(partsOf(from)) do
      if call('EXISTS', part) == 1 then call('RENAME', part, targets[at]) end
    end
    endKey(from)
  end
  function commands.RENAME(words)
    local from, to, onlyIfAbsent = keys[words[2]], keys[words[3]], words[1] == 'RENAMENX'
    if not exists(from) then fail('ERR no such key') end
    if onlyIfAbsent and exists(to) then return 0 end
    if from.layout and from ~= to and not arrivalOf(from, to) then
      fail(refusal('a rename that does not spell out RENAME and two of its KEYS', from.name))
    end
    if from ~= to then
      clear(to)
      to.lastPart = nil
      if from.layout then
        arrive(from, to)
      else
        call('RENAME', from.name, to.name)
        to.layout = nil
      end
    end
    return onlyIfAbsent and 1 or 'OK'
  end
  commands.RENAMENX = commands.RENAME`,
);

/** COPY. A sharded destination of the same type stays sharded. Any other becomes a plain key. */
export const COPIES = defineModule(
  [PARTS, BUDGET, MAKING_PLAIN, UNSUPPORTED_CALLS, STORING_FIELDS, defineModule([], DEADLINES)],
  `local function copyPart(part, type, to)
    if type == 'set' then
      for _, member in ipairs(call('SMEMBERS', part)) do call('SADD', partFor(to, member), member) end
      return
    end
    local items = type == 'hash' and call('HGETALL', part) or call('ZRANGE', part, 0, -1, 'WITHSCORES')
    for first = 1, #items, ${2 * BATCH_ELEMENTS} do
      local fields = {}
      for at = first, math.min(#items, first + ${2 * BATCH_ELEMENTS - 1}), 2 do fields[#fields + 1] = items[at] end
      local deadlines = type == 'hash' and deadlinesOf(part, fields)
      for at, field in ipairs(fields) do
        local value = items[first + 2 * at - 1]
        if deadlines then storeField(to, field, value, deadlines[at] or -1) else call('ZADD', partFor(to, field), value, field) end
      end
    end
  end
  function commands.COPY(words)
    local from, to, replaces = keys[words[2]], keys[words[3]], false
    for at = 4, #words do
      local word = string.upper(words[at])
      if word == 'DB' and words[at + 1] then fail(refusal('COPY with DB', from.layout and from.name or to.name)) end
      if word ~= 'REPLACE' then fail('ERR syntax error') end
      replaces = true
    end
    if from == to then fail('ERR source and destination objects are the same') end
    if not exists(from) or (exists(to) and not replaces) then return 0 end
    local type = from.layout and from.layout.type or call('TYPE', from.name).ok
    if not LENGTH[type] then
      makePlain(to)
      return call('COPY', from.name, to.name)
    end
    spend(lengthOf(from, type))
    clear(to)
    open(to.name, type, true)
    for _, part in ipairs(partsOf(from)) do copyPart(part, type, to) end
    local deadline = call('PEXPIRETIME', from.name)
    if deadline >= 0 then call('PEXPIREAT', to.name, string.format('%.0f', deadline)) end
    return 1
  end`,
);
