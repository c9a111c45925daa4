import type { LuaCommand } from '../../protocol/lua';
import { BYTE_ORDER, COUNTING_AHEAD } from '../../protocol/together/order';
import { defineScript } from '../../redis/script';

// Lua commands on one sorted set. Each runs inside a script of the protocol, which gives it its key.

/** Defines spanOf(key, by, min, max): the rank at which a window starts, the one after its end, and the size of the set. */
const SPAN = `
local function spanOf(key, by, min, max)
  local size = redis.call('ZCARD', key)
  if by == 'rank' then return 0, size, size end
  local counter = by == 'lex' and 'ZLEXCOUNT' or 'ZCOUNT'
  local top = by == 'lex' and '+' or '+inf'
  local first = size - redis.call(counter, key, min, top)
  return first, first + redis.call(counter, key, min, max), size
end`;

/**
 * Reads a page of a window, after an element that need not be in this key.
 * Arguments: 1 '1' for reverse, 2 the window's kind, 3 its min, 4 its max, 5 how many to skip, 6 how many to take, and
 * perhaps 7 a member and 8 its score, to start after.
 * Reply: how many elements of the window come up to that one, how many come after it, and the page's members and scores.
 */
export const ORDERED_PAGE: LuaCommand = {
  onlyReads: true,
  inLibrary: 'ORDEREDPAGE',
  lua: `${SPAN}
${BYTE_ORDER.lua}
${COUNTING_AHEAD.lua}
local function own(key, reverse, by, min, max, skip, count, member, score)
  local first, last, size = spanOf(key, by, min, max)
  local inWindow = last - first
  local isReversed = reverse == '1'
  if member and isReversed then last = math.min(last, countAhead(key, member, score, false, false)) end
  if member and not isReversed then first = math.max(first, countAhead(key, member, score, false, true)) end
  local remaining = math.max(0, last - first)
  local taken = math.min(tonumber(count), remaining - skip)
  local start = (isReversed and size - last or first) + skip
  local items = taken > 0 and redis.call(isReversed and 'ZREVRANGE' or 'ZRANGE', key, start, start + taken - 1, 'WITHSCORES')
  return { inWindow - remaining, remaining, items or {} }
end`,
};

/**
 * Removes each member that still has the given score.
 * Arguments: 1 a member, 2 its score, and so on in pairs.
 * Reply: for each member, 1 if it was removed, otherwise 0.
 */
export const REMOVE_IF_UNCHANGED: LuaCommand = {
  inLibrary: 'REMOVEIFUNCHANGED',
  lua: `
local function own(key, ...)
  local args, members, wasRemoved = { ... }, {}, {}
  for i = 1, #args, 2 do
    local isSame = same(redis.call('ZSCORE', key, args[i]), args[i + 1])
    if isSame then members[#members + 1] = args[i] end
    wasRemoved[#wasRemoved + 1] = isSame and 1 or 0
  end
  if #members > 0 then redis.call('ZREM', key, unpack(members)) end
  return wasRemoved
end`,
};

/**
 * Removes a range by one native command, unless it is too long for that.
 * Arguments: 1 the most to remove, 2 'rank', 'score' or 'lex', 3 the range's start, 4 its end.
 * Reply: how many were removed, or nil if there are too many.
 */
export const REMOVE_IF_FEW: LuaCommand = {
  lua: `${SPAN}
local function own(key, most, by, min, max)
  local first, last, size = spanOf(key, by, min, max)
  if by == 'rank' then
    local start, stop = tonumber(min), tonumber(max)
    if start < 0 then start = size + start end
    if stop < 0 then stop = size + stop end
    first = math.max(0, start)
    last = math.min(size, stop + 1)
  end
  if last - first > tonumber(most) then return false end
  return redis.call('ZREMRANGEBY' .. string.upper(by), key, min, max)
end`,
};

/**
 * As ZRANK with WITHSCORE, which servers before 7.2 lack.
 * Arguments: 1 ZRANK or ZREVRANK, 2 a member.
 * Reply: its rank and its score, or nil.
 */
export const RANK_AND_SCORE: LuaCommand = {
  onlyReads: true,
  lua: `
local function own(key, command, member)
  local rank = redis.call(command, key, member)
  return rank and { rank, redis.call('ZSCORE', key, member) }
end`,
};

/**
 * Has the server spell some scores, since versions differ in how they do.
 * KEYS: 1 any key, which only picks the node.
 * ARGV: 1… numbers.
 * Reply: each as a score.
 */
export const spellScores = defineScript(
  'reads',
  `local scores = {}
for i = 1, #ARGV do scores[i] = { double = tonumber(ARGV[i]) } end
return scores`,
);
