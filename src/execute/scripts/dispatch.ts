import {
  ON_STRINGS,
  ON_UNSHARDED_TYPES,
  REPLACES_BY_STRING,
  SCANS_A_KEY,
  WITHOUT_KEYS,
} from '../../commands/command-lists';
import { OWN_CURSOR, STAMPS } from '../../protocol/cursors';
import { MAKING_PLAIN, PARTS, UNSUPPORTED_CALLS, TRIALS } from '../../protocol/together/core';
import { defineModule } from '../../protocol/together/module';
import { effectOf } from '../../redis/command-keys';
import { NUMBERS, RESP2, RESP3 } from './replies';

// The Lua that runs any command which a user's script calls on a sharded key. No client has checked the arguments of
// such a command, so the server is made to check them, in a trial on a scratch key.

/** The commands of other types. On a sharded key they do what they would on the collection, which mostly is to fail. */
export const ON_OTHER_TYPES: ReadonlySet<string> = new Set([...ON_STRINGS, ...ON_UNSHARDED_TYPES]);

/**
 * A Lua expression for whether the Lua variable `name` is one of `names`. It searches a string, since a table would
 * have to be built in each run.
 */
export function isAmong(names: Iterable<string>): string {
  return `string.find(' ${[...names].join(' ')} ', ' ' .. name .. ' ', 1, true)`;
}

function isOneOf(names: string): string {
  return isAmong(names.split(' '));
}

/** Defines placesIn(words): where a command has its keys. A place may be past the last word. */
const PLACES = defineModule(
  [],
  `local function span(first, last, step)
    local places = {}
    for at = first, last, step or 1 do places[#places + 1] = at end
    return places
  end
  local function counted(words, countAt, width)
    local count = math.max(0, math.min(tonumber(words[countAt] or '') or 0, #words))
    return span(countAt + 1, countAt + count * width, width)
  end
  local function storingPlaces(words, at)
    local places = { 2 }
    while words[at] do
      local word = string.upper(words[at])
      if word == 'STORE' or word == 'STOREDIST' then places[#places + 1] = at + 1 end
      at = at + (({ BY = 2, GET = 2, STORE = 2, STOREDIST = 2 })[word] or 1)
    end
    return places
  end
  local function placesIn(words)
    local name = words[1]
    if ${isAmong(WITHOUT_KEYS)} then return {} end
    if ${isOneOf('DEL EXISTS MGET PFCOUNT PFMERGE SDIFF SDIFFSTORE SINTER SINTERSTORE SUNION SUNIONSTORE TOUCH UNLINK')} then return span(2, #words) end
    if ${isOneOf('BLMOVE BRPOPLPUSH COPY GEOSEARCHSTORE LCS LMOVE RENAME RENAMENX RPOPLPUSH SMOVE ZRANGESTORE')} then return { 2, 3 } end
    if ${isOneOf('LMPOP SINTERCARD ZDIFF ZINTER ZINTERCARD ZMPOP ZUNION')} then return counted(words, 2, 1) end
    if ${isOneOf('ZDIFFSTORE ZINTERSTORE ZUNIONSTORE')} then return { 2, unpack(counted(words, 3, 1)) } end
    if ${isOneOf('BLMPOP BZMPOP')} then return counted(words, 3, 1) end
    if ${isOneOf('BLPOP BRPOP BZPOPMAX BZPOPMIN')} then return span(2, #words - 1) end
    if ${isOneOf('MSET MSETNX')} then return span(2, #words, 2) end
    if ${isOneOf('MEMORY OBJECT PFDEBUG XGROUP XINFO')} then return { 3 } end
    if name == 'MSETEX' then return counted(words, 2, 2) end
    if name == 'BITOP' then return span(3, #words) end
    if name == 'MIGRATE' then return span(4, #words) end
    return storingPlaces(words, ({ SORT = 3, GEORADIUS = 7, GEORADIUSBYMEMBER = 6 })[name] or #words + 1)
  end`,
);

/**
 * Defines ofOtherType(words, places, sharded), which runs a command that is not in the library. `sharded` is the
 * command's first sharded key. A command that needs another type is given a shard in place of the key, and fails on
 * the shard as it would on the whole key. A command that replaces a key of any type is run on the fence.
 */
const OTHER_TYPES = defineModule(
  [PARTS, MAKING_PLAIN, UNSUPPORTED_CALLS, TRIALS],
  `local function replacesKeyAt(words, at)
    local name = words[1]
    for index = 4, name == 'SET' and #words or 0 do
      local option = string.upper(words[index])
      if option == 'GET' or string.sub(option, 1, 2) == 'IF' then return false end
    end
    return ${isAmong(REPLACES_BY_STRING)} or (name == 'BITOP' and at == 3)
  end
  local function filledPartOf(key)
    for _, part in ipairs(partsOf(key)) do
      if call('EXISTS', part) == 1 then return part end
    end
  end
  local function ofOtherType(words, places, sharded)
    local name, replaced = words[1], {}
    if not ${isAmong(ON_OTHER_TYPES)} then fail(refusal(name, sharded.name)) end
    local onlyReads = ${isAmong([...ON_OTHER_TYPES].filter((name) => effectOf(name) === 'reads'))}
    for _, at in ipairs(places) do
      local key = words[at] and keys[words[at]]
      if key and key.layout then
        local part = filledPartOf(key)
        if not part and not onlyReads then makePlain(key)
        elseif part and replacesKeyAt(words, at) then
          noteChange(key)
          replaced[#replaced + 1] = key
        else words[at] = part or scratch() end
      end
    end
    local reply = redis.pcall(unpack(words))
    for _, key in ipairs(replaced) do
      if key.layout and fenceStart(key.name) == '' then
        for _, part in ipairs(partsOf(key)) do call('UNLINK', part) end
        key.layout = nil
      end
    end
    return reply
  end`,
);

/**
 * Defines scanWithStamps(words, stamps), a scan of a sharded key that takes and gives the same cursors as the
 * client's scans. A cursor that is no longer good starts the scan again.
 */
const CURSORS = defineModule(
  [],
  `local function scanWithStamps(words, stamps)
    local function stampAt(place) return tonumber(place < stamps.parts and stamps.atStart or stamps.inside) end
    local number = words[3] - ${OWN_CURSOR}
    local place = math.floor(number / ${STAMPS})
    words[3] = number >= 0 and number % ${STAMPS} == stampAt(place) and string.format('%.0f', place) or '0'
    local page = commands[words[1]](words)
    place = tonumber(page[1])
    if place > 0 then page[1] = string.format('%.0f', ${OWN_CURSOR} + place * ${STAMPS} + stampAt(place)) end
    return page
  end`,
);

/** Defines dispatch(words, count, protocol), which replies as `redis.pcall` does. */
export const DISPATCH = defineModule(
  [PLACES, OTHER_TYPES, CURSORS, TRIALS, NUMBERS, RESP2, RESP3],
  `-- A key that the script has not declared counts as plain.
  setmetatable(keys, { __index = function(_, name)
    keys[name] = { name = name, layouts = {} }
    return keys[name]
  end })
  -- These are sound if they have the right number of words. A trial would only make them slower, or fail for want of a key.
  local function needsNoTrial(words)
    local name, count = words[1], #words
    if name == 'HSET' or name == 'HMSET' then return count >= 4 and count % 2 == 0 end
    if name == 'RENAME' or name == 'RENAMENX' then return count == 3 end
    return (name == 'SADD' or name == 'COPY') and count >= 3
  end
  local function inLibrary(words, places)
    if not needsNoTrial(words) then tryOut(words, places) end
    local name = words[1]
    local stamps = ${isAmong(SCANS_A_KEY)} and keys[words[2]].stamps
    if stamps then return scanWithStamps(words, stamps) end
    return inResp2(words, commands[words[1]]({ unpack(words) }))
  end
  local function dispatch(words, count, protocol)
    for at = 1, count do
      if type(words[at]) == 'number' then words[at] = textOf(words[at]) end
      if type(words[at]) ~= 'string' then return redis.pcall(unpack(words, 1, count)) end
    end
    words[1] = string.upper(words[1])
    local places, sharded = placesIn(words), nil
    for _, at in ipairs(places) do
      local key = words[at] and keys[words[at]]
      if key and key.layout then sharded = sharded or key end
    end
    if not sharded then return redis.pcall(unpack(words)) end
    local isOwn = commands[words[1]]
    local changesProtocol = isOwn and protocol == 3
    if changesProtocol then redis.setresp(2) end
    local isDone, reply = pcall(isOwn and inLibrary or ofOtherType, words, places, sharded)
    if changesProtocol then redis.setresp(3) end
    if not isDone then return type(reply) == 'table' and reply or { err = reply } end
    if changesProtocol then return reply and inResp3(words, reply) or nil end
    return reply
  end`,
);
