import { FENCE } from '../../layout/kinds';
import { DELETED_FENCE_MS, RELOAD } from '../lua';
import { CLEARING, CORE, PARTS } from './core';
import { defineModule } from './module';

// Commands on a key of any type. A sharded key's TTL is that of its fence, and one that is empty does not exist.

/**
 * Redis 7.0 lets a key expire between two scripts of one transaction. A key that has lost its fence that way still has
 * its elements, and gets the fence back for as long as this script runs. `revived` is the manifest for that.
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
 * A sharded key's parts are renamed into an *arrival*: a layout of the new name that the caller has made ready for it.
 * The old name is left as an empty sharded key. An arrival follows from the new name's manifest, which must not have changed.
 */
export const RENAMES = defineModule(
  [CLEARING, PARTS],
  `for _, key in pairs(keys) do
    local mustCheck = key.manifestAt and mode ~= 'GUARDED'
    if mustCheck and (call('GET', KEYS[key.manifestAt]) or '') ~= key.manifest then
      return redis.error_reply('${RELOAD} the layout has changed')
    end
  end
  local function arrive(from, to)
    -- Other clients may still send commands straight to the shards that the new name had.
    for _, part in ipairs(to.layout and not to.layout.from and partsOf(to) or {}) do
      call('SET', part, '${FENCE}', 'PX', ${DELETED_FENCE_MS})
    end
    for _, layout in ipairs(to.layouts) do
      if layout.from == (from.layout.from or from.layout.fence) then to.layout = layout end
    end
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
