import { defineScript } from '../redis/script';

/**
 * The head of every script. A list may be far longer than its bound, so all work stays within the window:
 * the `size` elements at the kept end, which start at index `first`.
 * KEYS: the list.  ARGV: max, '1' if the head is kept.
 */
const WINDOW = `
local key, max, keepsHead = KEYS[1], tonumber(ARGV[1]), ARGV[2] == '1'
local length = redis.call('LLEN', key)
local size = math.min(length, max)
local first, fromKeptEnd = keepsHead and 0 or length - size, keepsHead and 1 or -1`;

/** An element can be removed by index only by overwriting it with a unique value, and removing that. */
const REMOVE_AT = `
local function removeAt(indexes, tombstone)
  for _, index in ipairs(indexes) do redis.call('LSET', key, index, tombstone) end
  if #indexes > 0 then redis.call('LREM', key, #indexes * fromKeptEnd, tombstone) end
end`;

/**
 * An overlong list loses only as many elements as it gains.
 * ARGV: then the TTL in milliseconds or 0, '1' if unique, values.  Reply: the window's size.
 */
export const push = defineScript(
  'grows',
  WINDOW,
  `local limit, command = math.max(length, max), keepsHead and 'LPUSH' or 'RPUSH'
if ARGV[4] == '1' then
  for i = 5, #ARGV do
    local repeats = #redis.call('LPOS', key, ARGV[i], 'RANK', fromKeptEnd, 'COUNT', 0, 'MAXLEN', max)
    length = redis.call(command, key, ARGV[i]) - repeats
    if repeats > 0 then
      -- The old copies go after the push, or a list of one would lose its TTL by being empty in between.
      local tombstone = 'keyshard:moved:' .. redis.sha1hex(ARGV[i])
      redis.call('LSET', key, keepsHead and 0 or -1, tombstone)
      redis.call('LREM', key, repeats * fromKeptEnd, ARGV[i])
      redis.call('LSET', key, keepsHead and 0 or -1, ARGV[i])
    end
  end
else
  for i = 5, #ARGV, 1000 do length = redis.call(command, key, unpack(ARGV, i, math.min(i + 999, #ARGV))) end
end
if length > limit then
  if keepsHead then redis.call('LTRIM', key, 0, limit - 1) else redis.call('LTRIM', key, -limit, -1) end
end
if ARGV[3] ~= '0' then redis.call('PEXPIRE', key, ARGV[3]) end
return math.min(length, max)`,
);

/** ARGV: then start and stop, as for LRANGE. */
export const range = defineScript(
  'reads',
  WINDOW,
  `local start, stop = tonumber(ARGV[3]), tonumber(ARGV[4])
if start < 0 then start = math.max(size + start, 0) end
stop = stop < 0 and size + stop or math.min(stop, size - 1)
if start > stop then return {} end
return redis.call('LRANGE', key, first + start, first + stop)`,
);

/** ARGV: then a tombstone, count and value, as for LREM.  Reply: how many went, and the list's old length. */
export const remove = defineScript(
  'frees',
  WINDOW,
  REMOVE_AT,
  `local count = tonumber(ARGV[4])
local found = redis.call('LPOS', key, ARGV[5], 'RANK', fromKeptEnd, 'COUNT', 0, 'MAXLEN', max)
table.sort(found, function(a, b) if count < 0 then return a > b end return a < b end)
while count ~= 0 and #found > math.abs(count) do found[#found] = nil end
removeAt(found, ARGV[3])
return { #found, length }`,
);

/** ARGV: then a tombstone, 'LPOP' or 'RPOP', count.  Reply: the elements, or nil if there is no list. */
export const pop = defineScript(
  'frees',
  WINDOW,
  REMOVE_AT,
  `local isLeft, count = ARGV[4] == 'LPOP', math.min(tonumber(ARGV[5]), size)
if isLeft == keepsHead or length <= max or count == 0 then return redis.call(ARGV[4], key, count) end
local start = isLeft and first or size - count
local elements, indexes, popped = redis.call('LRANGE', key, start, start + count - 1), {}, {}
for i = 1, count do indexes[i], popped[i] = start + i - 1, elements[isLeft and i or count + 1 - i] end
removeAt(indexes, ARGV[3])
return popped`,
);

/** Puts popped elements back at that end of the window.  ARGV: then 'LPOP' or 'RPOP', the elements as popped. */
export const unpop = defineScript(
  'frees',
  WINDOW,
  `local isLeft = ARGV[3] == 'LPOP'
local inside = (isLeft == keepsHead or length == 0) and 0 or math.max(0, math.min(length, max - (#ARGV - 3)))
local push, pop = keepsHead and 'LPUSH' or 'RPUSH', keepsHead and 'LPOP' or 'RPOP'
local held = inside > 0 and redis.call(pop, key, inside) or {}
for i = 4, #ARGV do redis.call(push, key, ARGV[isLeft == keepsHead and #ARGV + 4 - i or i]) end
for i = #held, 1, -1 do redis.call(push, key, held[i]) end`,
);

/** The window's LLEN fails on a key of another type, which UNLINK alone would delete. */
export const clear = defineScript('frees', WINDOW, `redis.call('UNLINK', key)`);
