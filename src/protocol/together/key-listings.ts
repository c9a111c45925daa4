import { FENCE } from '../../layout/kinds';
import { FENCE_START } from './core';
import { defineModule } from './module';

/**
 * The types for which SCAN's TYPE filter is wrong: a fence passes for a string, and hides a hash, a set or a sorted
 * set.
 */
export const TYPES_IN_DOUBT: readonly string[] = ['hash', 'set', 'zset', 'string'];

/** How many keys RANDOMKEY draws before it takes the database for empty. */
export const RANDOM_TRIES = 1000;

/** Defines ownerOf(name): the user's key for one of keyshard's own, and otherwise nil. Compare `parseCompanion`. */
const OWN_KEYS = defineModule(
  [],
  `local function ownerOf(name)
    local head, tail, suffix = string.match(name, '^([^{]*){%d+}(.*):ks:([%w_:.-]+)$')
    if not head then head, tail, suffix = string.match(name, '^([^{]*)({.+}.*):kso:([%w_:.-]+)$') end
    -- A key that a repair has set aside is the user's to look at.
    if head and string.sub(suffix, 1, 6) ~= 'aside.' then return head .. tail end
  end`,
);

/**
 * Defines listKeys(words, isGone), which runs SCAN, KEYS or RANDOMKEY as if no key were sharded, and replies as
 * `redis.pcall` does. `isGone(name)` says whether a key is known to be only the fence of an empty one.
 */
export const KEY_LISTINGS = defineModule(
  [FENCE_START, OWN_KEYS],
  `local function realType(name)
    if fenceStart(name) == '' then return redis.call('TYPE', name).ok end
    return cjson.decode(string.sub(redis.call('GET', name), ${FENCE.length + 2})).type
  end
  local function namesWhere(names, isShown)
    local shown = {}
    for _, name in ipairs(names) do
      if isShown(name) then shown[#shown + 1] = name end
    end
    return shown
  end
  -- The server takes a fence for a string, so the page is read again without the filter.
  local function pageByRealType(words, ofServer)
    local untyped, wanted = { 'SCAN', words[2] }, ''
    for at = 3, #words, 2 do
      if string.upper(words[at]) == 'TYPE' then
        wanted = string.lower(words[at + 1])
      else
        untyped[#untyped + 1] = words[at]
        untyped[#untyped + 1] = words[at + 1]
      end
    end
    if not string.find(' ${TYPES_IN_DOUBT.join(' ')} ', ' ' .. wanted .. ' ', 1, true) then return ofServer end
    local page, passedServer = redis.call(unpack(untyped)), {}
    for _, name in ipairs(ofServer[2]) do passedServer[name] = true end
    page[2] = namesWhere(page[2], function(name)
      if ownerOf(name) then return false end
      -- For a key that the user may not read, the server's word stands.
      local isRead, type = pcall(realType, name)
      if isRead then return type == wanted end
      return passedServer[name]
    end)
    return page
  end
  -- Drawing one of keyshard's keys counts as drawing the key that it belongs to, since those can be most of all.
  local function randomKey(isShown)
    for _ = 1, ${RANDOM_TRIES} do
      local drawn = redis.call('RANDOMKEY')
      local name = ownerOf(drawn) or drawn
      if isShown(name) and (name == drawn or redis.pcall('EXISTS', name) == 1) then return name end
    end
    return false
  end
  local function listKeys(words, isGone)
    local function isShown(name) return not ownerOf(name) and not isGone(name) end
    local reply, command = redis.pcall(unpack(words)), string.upper(words[1])
    if type(reply) == 'string' then return randomKey(isShown) end
    if not reply or reply.err then return reply end
    if command == 'KEYS' then return namesWhere(reply, isShown) end
    local page = pageByRealType(words, reply)
    return { page[1], namesWhere(page[2], isShown) }
  end`,
);
