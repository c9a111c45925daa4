import { FENCE_MARK, FENCE_START_BYTES } from '../../layout/kinds';
import { BATCH_BYTES, BATCH_ELEMENTS } from '../../redis/batches';
import { RELOAD } from '../lua';
import { defineModule } from './module';

// The start and the end of every script of the library, and what all its commands have in common.
//
// KEYS: 1 to n, the user's keys. Then any other keys that their descriptions refer to by number.
// ARGV: 1 the mode, 2 n, 3 to n + 2 each key's description, in JSON. Then the commands: for each, the number of its
// words, and those words, as Redis would get them.
// Reply: 1 for each command, a list that holds its reply, or else the text of its error; 2 the keys whose life has
// changed, as LIFE_CHANGES gives them. Or else one error, and nothing has been applied.
//
// request.ts writes these, and says what the modes and the descriptions are.

/** The error of a script whose user may not run one of its commands. */
export const DENIED = 'NOPERM this user may not run a command of the transaction';

/** The error of a call that would hold the server for too long. It has applied nothing. */
export const TOO_BIG = 'TOOBIG';

/**
 * The middle of the error for an unsupported call. Before it comes what was tried, and after it the key's name, in
 * JSON.
 */
export const CANNOT_RUN_ON = ' cannot run on the sharded key ';

/** Defines refusal(what, name), the error for what turns out to be unsupported only as it runs. */
export const UNSUPPORTED_CALLS = defineModule(
  [],
  `local function refusal(what, name) return 'ERR ' .. what .. '${CANNOT_RUN_ON}' .. cjson.encode(name) end`,
);

/** Defines fenceStart(name): the first bytes of the fence at that key, or '' if it is not one. */
export const FENCE_START = defineModule(
  [],
  `local function fenceStart(name)
    local start = redis.call('TYPE', name).ok == 'string' and redis.call('GETRANGE', name, 0, ${FENCE_START_BYTES - 1}) or ''
    return string.sub(start, 1, ${FENCE_MARK.length}) == '${FENCE_MARK}' and start or ''
  end`,
);

/**
 * Defines commandsFrom(at), the commands that ARGV has from there on, and isDenied(commands), whether any of them is
 * forbidden by the ACL or unknown to the server. Redis rejects a whole transaction for one such command.
 */
export const COMMAND_LIST = defineModule(
  [],
  `local function commandsFrom(at)
    local list = {}
    while ARGV[at] do
      local words = {}
      for i = 1, ARGV[at] do words[i] = ARGV[at + i] end
      list[#list + 1] = words
      at = at + #words + 1
    end
    return list
  end
  local function isDenied(list)
    for _, words in ipairs(list) do
      local isChecked, verdict = pcall(redis.acl_check_cmd, unpack(words, 1, math.min(#words, 99)))
      if not verdict then return true end
      if not isChecked and words[1] ~= 'BADOPTIONS' and string.find(tostring(verdict), 'Invalid command') then return true end
    end
  end`,
);

/** Defines exactly(reply, part, field). Lua rounds an integer past 2^53, so it reads what HINCRBY stored, as text. */
export const EXACT_INTEGERS = defineModule(
  [],
  `local function exactly(reply, part, field)
    if type(reply) == 'number' and math.abs(reply) >= 2 ^ 53 then return redis.call('HGET', part, field) end
    return reply
  end`,
);

/**
 * Refuses unless each key is as described, and defines:
 * - keys, by name. A key has its `name`, and a `layout` while it is sharded.
 * - commands, to which each module adds its own. A command is a function of its words.
 * - fail(message), which ends a command with that error.
 * - shardName(shards, index), for a layout's `home` or `source`.
 * - exists(key), whether the key has an element.
 * - noteChange(key), which must come before a change to a sharded key's fence.
 * - open(name, type, mayCreate), which gives the key if a command on that type may run on it.
 */
export const CORE = defineModule(
  [FENCE_START, COMMAND_LIST],
  `local call, mode, keys, commands = redis.call, ARGV[1], {}, {}
  for at = 1, ARGV[2] do
    local key = cjson.decode(ARGV[2 + at])
    key.name = KEYS[at]
    keys[key.name] = key
    local start = key.isUnchecked and '' or fenceStart(key.name)
    for _, layout in ipairs(key.layouts) do
      if layout.fence == start then key.layout = layout end
    end
    -- Past a guard, a key with no fence has expired, or an earlier command has made it plain.
    local mayBePlain = start == '' and (mode == 'GUARDED' or not key.isSharded)
    if not key.layout and not mayBePlain then return redis.error_reply('${RELOAD} the layout has changed') end
  end
  local function fail(message) error({ err = message }) end
  local function shardName(shards, index)
    local name = shards.prefix and shards.prefix .. index or KEYS[shards.first + index]
    -- A shard gets its gate in the same step as its new name.
    if shards.formerly and call('EXISTS', name .. ':gate') == 0 then return shardName(shards.formerly, index) end
    return name
  end
  local function hasAny(shards)
    for index = 0, shards.count - 1 do
      if call('EXISTS', shardName(shards, index)) == 1 then return true end
    end
  end
  local function exists(key)
    local layout = key.layout
    if not layout then return call('EXISTS', key.name) == 1 end
    if key.lastPart and call('EXISTS', key.lastPart) == 1 then return true end
    return hasAny(layout.home) or layout.source and hasAny(layout.source)
  end
  local function noteChange(key) key.ttlBefore = key.ttlBefore or call('PTTL', key.name) end
  local function open(name, type, mayCreate)
    local key = keys[name]
    if key.layout and key.layout.type ~= type then
      if exists(key) then fail('WRONGTYPE Operation against a key holding the wrong kind of value') end
      -- An empty key does not exist, so a write of another type takes its name, as a plain key.
      if mayCreate then
        noteChange(key)
        call('DEL', name)
        key.layout = nil
      end
    end
    return key
  end`,
);

/**
 * Defines lifeChanges(), which lists the keys whose fence or TTL the script may have changed. For each it gives: 1 its
 * name, 2 the start of its fence or '', 3 1 if it has ended and is still empty, 4 its PTTL before, 5 its PTTL now, 6
 * its PEXPIRETIME, 7 1 if a field has got the key's first per-field TTL, or else nothing.
 */
export const LIFE_CHANGES = defineModule(
  [CORE],
  `local function lifeChanges()
    local changes = {}
    for name, key in pairs(keys) do
      if key.ttlBefore then
        local isEmpty = key.hasEnded and not exists(key) and 1 or 0
        changes[#changes + 1] = { name, key.layout and key.layout.fence or '', isEmpty, key.ttlBefore, call('PTTL', name), call('PEXPIRETIME', name), key.gotFieldTtl }
      end
    end
    return changes
  end`,
);

/** Runs the commands, and replies. */
export const RUN = defineModule(
  [LIFE_CHANGES],
  `local list, results = commandsFrom(ARGV[2] + 3), {}
  if mode == 'TRANSACTION' and isDenied(list) then return redis.error_reply('${DENIED}') end
  for at, words in ipairs(list) do
    local isDone, reply = pcall(commands[words[1]], words)
    results[at] = isDone and { reply } or type(reply) == 'table' and reply.err or reply
  end
  return { results, lifeChanges() }`,
);

/**
 * Defines:
 * - partsOf(key), the Redis keys that hold its elements. Each element is in exactly one. During a move the source's
 *   parts come first, so that a scan still meets an element which is moved meanwhile.
 * - append(list, items).
 * - LENGTH, each type's command for its length, and lengthOf(key, type), the sum over all parts.
 */
export const PARTS = defineModule(
  [CORE],
  `local LENGTH = { hash = 'HLEN', set = 'SCARD', zset = 'ZCARD' }
  local function partsOf(key)
    local layout = key.layout
    if not layout then return { key.name } end
    if not layout.parts then
      local parts = {}
      for _, shards in ipairs(layout.source and { layout.source, layout.home } or { layout.home }) do
        local before = #parts
        for index = 1, shards.count do parts[before + index] = shardName(shards, index - 1) end
      end
      layout.parts = parts
    end
    return layout.parts
  end
  local function append(list, items)
    local size = #list
    for at = 1, #items do list[size + at] = items[at] end
  end
  local function lengthOf(key, type)
    local length = 0
    for _, part in ipairs(partsOf(key)) do length = length + call(LENGTH[type], part) end
    return length
  end`,
);

/**
 * Defines spend(elements) and spendBytes(items), which end a call outside a transaction once it has asked for too much.
 * A command must spend all that it needs before its first write.
 */
export const BUDGET = defineModule(
  [CORE],
  `local isLimited, elementsLeft, bytesLeft = mode == 'CALL', ${BATCH_ELEMENTS}, ${BATCH_BYTES}
  local function spend(elements)
    elementsLeft = elementsLeft - elements
    if isLimited and elementsLeft < 0 then fail('${TOO_BIG} for one script') end
  end
  local function spendBytes(items)
    if not isLimited then return end
    for _, item in ipairs(items) do bytesLeft = bytesLeft - #item end
    if bytesLeft < 0 then fail('${TOO_BIG} for one script') end
  end`,
);

/**
 * Defines callAll(list), which runs a pop's removals and gives their replies. It runs none if the ACL forbids one: a
 * script is not rolled back, so a pop that failed halfway would lose what it had removed.
 */
export const ALL_OR_NONE = defineModule(
  [CORE],
  `local function callAll(list)
    if #list > 1 and isDenied(list) then fail('${DENIED}') end
    local replies = {}
    for at, words in ipairs(list) do replies[at] = call(unpack(words)) end
    return replies
  end`,
);

/**
 * A sharded key *ends* by losing its elements and its TTL. Its fence stays, so that the key is still sharded if it is
 * filled again. If it stays empty, the client removes the fence. Defines endKey(key), and afterRemoval(key), which ends
 * a key that has a TTL and has just lost its last element.
 */
export const ENDING = defineModule(
  [CORE],
  `local function endKey(key)
    noteChange(key)
    call('PERSIST', key.name)
    key.hasEnded = true
  end
  local function afterRemoval(key)
    if key.layout and call('PTTL', key.name) >= 0 and not exists(key) then endKey(key) end
  end`,
);

/** Defines clear(key), which deletes a key of any type or layout. */
export const CLEARING = defineModule(
  [PARTS, ENDING],
  `local function clear(key)
    for _, part in ipairs(partsOf(key)) do call('UNLINK', part) end
    if key.layout then endKey(key) end
  end`,
);

/** Defines makePlain(key), which deletes a key of any type or layout, and leaves its name free for a plain one. */
export const MAKING_PLAIN = defineModule(
  [CLEARING],
  `local function makePlain(key)
    clear(key)
    call('DEL', key.name)
    key.layout = nil
    key.lastPart = nil
  end`,
);

/**
 * Defines scratch(), the name of a key that exists only during a script, and tryOut(words, places). tryOut runs a
 * command with the scratch key in place of the words at `places`, so that the server itself checks the arguments. It
 * fails with the server's error, if there is one.
 */
export const TRIALS = defineModule(
  [CORE],
  `local function scratch()
    for _, key in pairs(keys) do
      if key.layouts[1] then return shardName(key.layouts[1].home, 0) .. ':scratch' end
    end
  end
  local function tryOut(words, places)
    local name, copy = scratch(), { unpack(words) }
    for _, at in ipairs(places) do copy[at] = words[at] and name end
    local reply = redis.pcall(unpack(copy))
    if call('EXISTS', name) == 1 then call('DEL', name) end
    if type(reply) == 'table' and reply.err then fail(reply.err) end
  end`,
);
