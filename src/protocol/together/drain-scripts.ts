import { SWAP } from '../../layout/manifest-scripts';
import { BATCH_BYTES } from '../../redis/batches';
import { leavingNoGarbage } from '../../redis/lua-garbage';
import { defineScript, type Script } from '../../redis/script';
import type { CollectionType } from '../collection-types';
import { DEADLINES } from '../entries';
import { RELOAD } from '../lua';
import { FENCE_START } from './core';
import { MURMUR3 } from './routing';

// Scripts of a move in place, or *drain*. All of them run when memory is full. The source's shards are emptied in
// order, and a key beside them counts the empty ones. A step writes that count in the same script as it moves elements,
// so a failover loses both or neither. A *swap* is as in lifecycle-scripts.ts.

/** Lua's `unpack` takes only so many values, and a server may be set to return a whole shard as one page. */
const MOST_ITEMS = 2000;

/**
 * Moves a batch of elements from the source to the target.
 * KEYS: 1 the key, 2 the count of empty shards; on a cluster also 3 an absent key, from `keysThatWaitForTheSlot`.
 * ARGV: 1 how the key's fence must start, 2 the source's prefix, 3 its shard count, 4 the target's prefix, 5 its shard
 * count, 6 a source shard, 7 a cursor in that shard, 8 about how many elements to move,
 * 9 '1' if the elements may be large.
 * Reply: 1 the number of empty shards, 2 a cursor in the next one, 3 how many elements were moved, 4 their bytes.
 */
function defineStep({ name, scan, scanWidth, random, remove, lua }: CollectionType): Script {
  const script = defineScript(
    'frees',
    FENCE_START.lua,
    MURMUR3.lua,
    'local same',
    lua,
    DEADLINES,
    `if fenceStart(KEYS[1]) ~= ARGV[1] then return redis.error_reply('${RELOAD} the layout has changed') end
local sourceCount, targetCount, wanted = tonumber(ARGV[3]), tonumber(ARGV[5]), tonumber(ARGV[8])
local firstShard = tonumber(redis.call('GET', KEYS[2]) or 0)
local shard, moved, bytes = firstShard, 0, 0
local cursor = shard == tonumber(ARGV[6]) and ARGV[7] or '0'

-- Moves the first elements of a page, as many as one step may, and answers whether that was all. They are stored before
-- they are removed, since a script that fails halfway is not rolled back.
local function move(source, items)
  local fields, targets, byTarget = {}, {}, {}
  for at = 1, math.min(#items, ${MOST_ITEMS}), ${scanWidth} do
    if bytes >= ${2 * BATCH_BYTES} then break end
    local field, value = items[at], ${scanWidth === 2 ? 'items[at + 1]' : "''"}
    local target = targetCount > 1 and murmur3(field) % targetCount or 0
    local own = byTarget[target]
    if own then
      own[#own + 1] = field
      own[#own + 1] = value
    else
      byTarget[target] = { field, value }
    end
    fields[#fields + 1] = field
    targets[#fields] = target
    bytes = bytes + #field + #value
  end
  local deadlines = ${name === 'hash' ? 'deadlinesOf(source, fields)' : '{}'}
  for target, own in pairs(byTarget) do store(ARGV[4] .. target, own) end
  for at, deadline in ipairs(deadlines) do
    if deadline >= 0 then
      redis.call('HPEXPIREAT', ARGV[4] .. targets[at], string.format('%.0f', deadline), 'FIELDS', 1, fields[at])
    end
  end
  moved = moved + redis.call('${remove}', source, unpack(fields))
  return #fields * ${scanWidth} == #items
end

-- A scan gives whole buckets, so one element goes first, by itself, if it may be large.
local first = ARGV[9] == '1' and shard < sourceCount and redis.call('${random}', ARGV[2] .. shard)
if first then move(ARGV[2] .. shard, { first${scanWidth === 2 ? ', fetch(ARGV[2] .. shard, { first })[1]' : ''} }) end
local asked = moved

-- The first page is of one element, since nothing is known yet of how long the values are.
local function takePage(source)
  local fitting = math.floor((${BATCH_BYTES} - bytes) * moved / (bytes + 1))
  local count = math.max(1, math.min(wanted - asked, fitting, 16 * moved))
  local page = redis.call('${scan}', source, cursor, 'COUNT', count)
  local items = page[2]
  if #items == 0 or move(source, items) then cursor = page[1] end
  asked = asked + math.max(count, #items / ${scanWidth})
end
while shard < sourceCount do
  local source = ARGV[2] .. shard
  -- A scan that ends proves nothing, since its cursor may be another server's. Only an empty shard does.
  if redis.call('EXISTS', source) == 0 then
    shard = shard + 1
    cursor = '0'
  elseif asked < wanted and bytes < ${BATCH_BYTES} then
    takePage(source)
  else
    break
  end
  if shard - firstShard >= wanted then break end
end
if shard > firstShard then redis.call('SET', KEYS[2], shard) end
return { shard, cursor, moved, bytes }`,
  );
  return leavingNoGarbage(script);
}

const steps = new Map<CollectionType, Script>();

export function stepFor(type: CollectionType): Script {
  if (!steps.has(type)) steps.set(type, defineStep(type));
  return steps.get(type)!;
}

/**
 * Publishes a drain from a plain key, which becomes the source's one shard. The fence takes over its TTL.
 * KEYS: 1 the key, 2 its manifest, 3 that shard.
 * ARGV: 1-4 the swap's, 5 the key's type.
 * Reply: 1 if swapped, otherwise 0.
 */
export const publishFromPlain = defineScript(
  'frees',
  SWAP,
  `if typeOf(key) ~= ARGV[5] then return 0 end
local deadline = deadlineOf(key)
redis.call('PERSIST', key)
redis.call('RENAME', key, KEYS[3])
store(true)
setDeadline(key, deadline)
return 1`,
);

/**
 * Ends a drain whose source is empty. A plain target takes the fence's place, and its TTL.
 * KEYS: 1 the key, 2 its manifest; on a cluster also 3 an absent key, from `keysThatWaitForTheSlot`.
 * ARGV: 1-4 the swap's, 5 the name of the source's count of empty shards, 6 what that count must be, 7 the name of the
 * target's count, left from before an abort, 8 the name of the target's one shard if it is plain, or else ''.
 * Reply: 1 if swapped, otherwise 0.
 */
export const endDrain = defineScript(
  'frees',
  SWAP,
  `if redis.call('GET', ARGV[5]) ~= ARGV[6] then return 0 end
redis.call('DEL', ARGV[5], ARGV[7])
if ARGV[8] == '' then return store(true) end
local deadline = deadlineOf(key)
if redis.call('EXISTS', ARGV[8]) == 1 then redis.call('RENAME', ARGV[8], key) else redis.call('DEL', key) end
setDeadline(key, deadline)
return store(false)`,
);

/**
 * A swap that is made only if a draining key is empty. Every call on such a key is a script that checks its fence, so
 * no write can arrive after the swap.
 * KEYS: 1 the key, 2 its manifest; on a cluster also 3 an absent key, from `keysThatWaitForTheSlot`.
 * ARGV: 1-4 the swap's, 5 the source's prefix, 6 its shard count, 7 the target's prefix, 8 its shard count.
 * Reply: 1 if swapped, otherwise 0.
 */
export const swapIfEmpty = defineScript(
  'frees',
  SWAP,
  `for at = 5, 7, 2 do
  for index = 0, ARGV[at + 1] - 1 do
    if redis.call('EXISTS', ARGV[at] .. index) == 1 then return 0 end
  end
end
return store(true)`,
);
