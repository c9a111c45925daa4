import { KIND_OF_LIST } from '../../layout/kinds';
import { defineScript, type Script } from '../../redis/script';

// A list that was filled before it got its bound may be far longer than that. So all work stays within the *window*:
// the `max` elements at the kept end. Its other end is the *far end*, which in such a list is somewhere in the middle.

/** Each removal by index walks the list, so one script makes no more than this many. */
const MAX_REMOVALS = 250;

/**
 * Starts every script, and fails on a key that is not an ordinary list. Defines `key`, `max`, `keepsHead`, the list's
 * `length`, the window's `size`, and `fromKeptEnd`, the sign that makes LREM and LPOS start at the kept end.
 * KEYS: 1 the list.  ARGV: 1 the bound, 2 '1' if the head is kept.
 */
const WINDOW = `${KIND_OF_LIST}
local key, max, keepsHead = KEYS[1], tonumber(ARGV[1]), ARGV[2] == '1'
local length = redis.call('LLEN', key)
if kindOfList(key, length) ~= 'list' then return redis.error_reply('WRONGTYPE it is not a list') end
local size = math.min(length, max)
local fromKeptEnd = keepsHead and 1 or -1`;

/** Defines removeAt. Redis cannot remove by index, so it overwrites the elements with a unique value and removes that. */
const REMOVE_AT = `
local function removeAt(indexes, tombstone)
  for _, index in ipairs(indexes) do redis.call('LSET', key, index, tombstone) end
  if #indexes > 0 then redis.call('LREM', key, #indexes * fromKeptEnd, tombstone) end
end`;

/** Defines pushAll, which adds the values from index `from` on at the kept end. Lua's `unpack` takes only so many. */
const PUSH_ALL = `
local pushCommand = keepsHead and 'LPUSH' or 'RPUSH'
local function pushAll(values, from)
  for i = from, #values, 1000 do
    redis.call(pushCommand, key, unpack(values, i, math.min(i + 999, #values)))
  end
end`;

/**
 * A script that pushes and trims. A list that is over its bound loses only as many elements as it gains. `pushing` adds
 * the values and updates `length`. Each way to push has its own script, since Redis hashes all of a script at each call.
 *
 * KEYS: 1 the list.  ARGV: 1 and 2 as for WINDOW, 3 the TTL in milliseconds or 0, from 4 the values.
 * Reply: the window's size.
 */
function pushScript(pushing: string): Script {
  return defineScript(
    'grows',
    WINDOW,
    PUSH_ALL,
    'local limit = math.max(length, max)',
    pushing,
    `if length > limit then
  if keepsHead then redis.call('LTRIM', key, 0, limit - 1) else redis.call('LTRIM', key, -limit, -1) end
end
if ARGV[3] ~= '0' then redis.call('PEXPIRE', key, ARGV[3]) end
return math.min(length, max)`,
  );
}

export const push = pushScript(`pushAll(ARGV, 4)
length = length + #ARGV - 3`);

/**
 * The push of a unique list. The old copies of a value are removed after the push, since a list that was empty in
 * between would lose its TTL. Meanwhile a placeholder stands for the new copy, so that LREM spares it.
 * KEYS, ARGV and the reply are as for `pushScript`.
 */
export const pushUnique = pushScript(`local newest = keepsHead and 0 or -1
for i = 4, #ARGV do
  local value = ARGV[i]
  local repeats = #redis.call('LPOS', key, value, 'RANK', fromKeptEnd, 'COUNT', 0, 'MAXLEN', max)
  length = redis.call(pushCommand, key, value) - repeats
  if repeats > 0 then
    redis.call('LSET', key, newest, 'keyshard:moved:' .. redis.sha1hex(value))
    redis.call('LREM', key, repeats * fromKeptEnd, value)
    redis.call('LSET', key, newest, value)
  end
end`);

/**
 * LRANGE, as if the window were the whole list.
 * KEYS: 1 the list.  ARGV: 1 and 2 as for WINDOW, 3 start, 4 stop.  Reply: the elements.
 */
export const range = defineScript(
  'reads',
  WINDOW,
  `local start, stop = tonumber(ARGV[3]), tonumber(ARGV[4])
if start < 0 then start = math.max(size + start, 0) end
if stop < 0 then stop = size + stop else stop = math.min(stop, size - 1) end
if start > stop then return {} end
local offset = keepsHead and 0 or length - size
return redis.call('LRANGE', key, offset + start, offset + stop)`,
);

/**
 * LREM within the window. From the far end of a list that is over its bound, it has to remove by index, and so removes
 * only one batch in a call.
 *
 * In such a list each removal brings an element from beyond the window into it. Later batches leave these newcomers
 * alone. The exception is a count of 0, which goes on until the window has no such value.
 *
 * KEYS: 1 the list.
 * ARGV: 1 and 2 as for WINDOW, 3 a tombstone, 4 how many earlier batches removed, 5 the count as for LREM, 6 the value.
 * Reply: how many it removed, and 1 if another call could remove more.
 */
export const remove = defineScript(
  'frees',
  WINDOW,
  REMOVE_AT,
  `local tombstone, removedBefore, count, value = ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5]), ARGV[6]
if length <= max and removedBefore == 0 then return { redis.call('LREM', key, ARGV[5], value), 0 } end

local removesAll = count == 0
local reach = removesAll and max or max - removedBefore
if reach <= 0 then return { 0, 0 } end
local found = redis.call('LPOS', key, value, 'RANK', fromKeptEnd, 'COUNT', 0, 'MAXLEN', reach)
local wanted = removesAll and #found or math.min(#found, math.abs(count))
if wanted == 0 then return { 0, 0 } end

local startsAtKeptEnd = count * fromKeptEnd > 0
if startsAtKeptEnd or wanted == #found then
  return { redis.call('LREM', key, wanted * fromKeptEnd, value), removesAll and 1 or 0 }
end
local batch = math.min(wanted, ${MAX_REMOVALS})
removeAt({ unpack(found, #found - batch + 1) }, tombstone)
return { batch, batch < wanted and 1 or 0 }`,
);

/**
 * LPOP or RPOP within the window. At the far end of a list that is over its bound it works in batches, as `remove` does.
 * KEYS: 1 the list.
 * ARGV: 1 and 2 as for WINDOW, 3 a tombstone, 4 how many earlier batches removed, 5 'LPOP' or 'RPOP', 6 the count.
 * Reply: the elements, or nil if there is no list; 1 if another call could remove more; the list's PEXPIRETIME before.
 */
export const pop = defineScript(
  'frees',
  WINDOW,
  REMOVE_AT,
  `local tombstone, removedBefore, command = ARGV[3], ARGV[4], ARGV[5]
local deadline = redis.call('PEXPIRETIME', key)
local reach = math.min(length, max - removedBefore)
local wanted = math.min(tonumber(ARGV[6]), reach)
local isLeft = command == 'LPOP'
local isEndOfList = isLeft == keepsHead or length == reach
if isEndOfList or wanted == 0 then return { redis.call(command, key, wanted), 0, deadline } end

local count = math.min(wanted, ${MAX_REMOVALS})
local start = isLeft and length - reach or reach - count
local elements = redis.call('LRANGE', key, start, start + count - 1)
local indexes, popped = {}, {}
for i = 1, count do
  indexes[i] = start + i - 1
  popped[i] = elements[isLeft and i or count + 1 - i]
end
removeAt(indexes, tombstone)
return { popped, count < wanted and 1 or 0, deadline }`,
);

/** KEYS: 1 the list.  ARGV: 1 and 2 as for WINDOW.  Reply: the window's size. */
export const size = defineScript('reads', WINDOW, 'return size');

/**
 * Puts popped elements back at the end of the window that they came from. To reach the far end, it lifts the rest of
 * the window off the list, pushes the elements, and pushes the rest again.
 *
 * KEYS: 1 the list.
 * ARGV: 1 and 2 as for WINDOW, 3 'LPOP' or 'RPOP', from 4 the elements as they were popped, last the list's
 *   PEXPIRETIME before the pop.
 * Reply: nil.
 */
export const unpop = defineScript(
  'frees',
  WINDOW,
  PUSH_ALL,
  `local deadline = table.remove(ARGV)
local count = #ARGV - 3
local wasKeptEnd = (ARGV[3] == 'LPOP') == keepsHead
local elements = {}
for i = 1, count do
  elements[i] = ARGV[3 + (wasKeptEnd and count + 1 - i or i)]
end

local toLift = wasKeptEnd and 0 or math.min(length, max - count)
-- A spare element keeps the list alive meanwhile, with its TTL and on a migrating slot.
local needsSpare = toLift > 0 and toLift == length
if needsSpare then redis.call(keepsHead and 'RPUSH' or 'LPUSH', key, '') end
if toLift > 0 then
  local lifted = redis.call(keepsHead and 'LPOP' or 'RPOP', key, toLift)
  for i = #lifted, 1, -1 do elements[#elements + 1] = lifted[i] end
end
pushAll(elements, 1)
if needsSpare then redis.call(keepsHead and 'RPOP' or 'LPOP', key) end
if length == 0 and tonumber(deadline) >= 0 then redis.call('PEXPIREAT', key, deadline) end`,
);

/**
 * Deletes the list. WINDOW refuses a key of another type, which UNLINK alone would delete.
 * KEYS: 1 the list.  ARGV: 1 and 2 as for WINDOW.  Reply: nil.
 */
export const clear = defineScript('frees', WINDOW, `redis.call('UNLINK', key)`);
