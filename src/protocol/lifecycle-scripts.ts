import { SWAP, SWAPS } from '../layout/manifest-scripts';
import { defineScript } from '../redis/script';
import { BASICS, FENCE_MS } from './lua';

// Scripts that take a key, or one shard, from one phase to the next.
//
// Most are a *swap*: they replace the manifest only if it is as the caller last saw it. A swap takes four arguments:
// the manifest as seen, '1' if the key was fenced then, the next manifest, and when that expires. See `swapArgs`.

const PUBLISH_FROM_PLAIN = `if typeOf(key) ~= ARGV[5] then return 0 end
local deadline = deadlineOf(key)
redis.call('RENAME', key, KEYS[5])
redis.call('PERSIST', KEYS[5])
redis.call('HSET', KEYS[4], 'state', 'frozen')
redis.call('SET', KEYS[3], FENCE)
store(true)
setDeadline(key, deadline)
return 1`;

/**
 * Publishes a move from a plain key, and freezes the key. The fence takes over its TTL. `publishFreeingFromPlain` is
 * for a move that will free its source, and runs even when memory is full.
 * KEYS: 1 the key, 2 its manifest, the source's 3 data, 4 gate, 5 frozen.
 * ARGV: 1-4 the swap's, 5 the key's type.
 * Reply: 1 if swapped, otherwise 0.
 */
export const publishFromPlain = defineScript('grows', BASICS, SWAP, PUBLISH_FROM_PLAIN);
export const publishFreeingFromPlain = defineScript('frees', BASICS, SWAP, PUBLISH_FROM_PLAIN);

/**
 * Ends a move to a plain key: the target's one shard takes the fence's place, and its TTL.
 * KEYS: 1 the key, 2 its manifest, the target's 3 data, 4 gate, 5 touched, 6 count.
 * ARGV: 1-4 the swap's.
 * Reply: 1 if swapped, otherwise 0.
 */
export const restOnPlain = defineScript(
  'frees',
  BASICS,
  SWAP,
  `local deadline = deadlineOf(key)
if redis.call('EXISTS', KEYS[3]) == 1 then redis.call('RENAME', KEYS[3], key) else redis.call('DEL', key) end
setDeadline(key, deadline)
redis.call('SET', KEYS[3], FENCE, 'PX', ${FENCE_MS})
redis.call('UNLINK', KEYS[4], KEYS[5], KEYS[6])
return store(false)`,
);

/**
 * Closes a target shard, so that it refuses the move's scripts and is ready for native commands.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count.  ARGV: none.
 * Reply: nil.
 */
export const close = defineScript(
  'frees',
  BASICS,
  `if redis.call('HEXISTS', KEYS[2], 'state') == 1 or isFence(KEYS[1]) then return end
redis.call('HSET', KEYS[2], 'state', 'live')
redis.call('HSETNX', KEYS[2], 'deadline', '')
redis.call('UNLINK', KEYS[3], KEYS[4])`,
);

/**
 * Frees a shard, and leaves a fence to turn away clients with an old layout.
 * KEYS: 1 data, 2 gate, 3 frozen, 4 touched, 5 count.
 * ARGV: 1 how many milliseconds the fence stays.
 * Reply: nil.
 */
export const clean = defineScript(
  'frees',
  BASICS,
  `redis.call('UNLINK', unpack(KEYS))
redis.call('SET', KEYS[1], FENCE, 'PX', ARGV[1])`,
);

/**
 * Ends a switch. If the key is to be plain, its fence gives way to the key that was waiting to replace it, if any.
 * KEYS: 1 the key, 2 its manifest, 3 the waiting key, 4 the progress record.
 * ARGV: 1-4 the swap's, 5 '1' if the key is to be plain.
 * Reply: 1 if swapped, otherwise 0.
 */
export const endSwitch = defineScript(
  'frees',
  SWAP,
  `local isFenced = ARGV[2] == '1'
local becomesPlain = ARGV[5] == '1'
if becomesPlain and isFenced then
  if redis.call('EXISTS', KEYS[3]) == 1 then redis.call('RENAME', KEYS[3], key) else redis.call('DEL', key) end
end
redis.call('UNLINK', KEYS[3], KEYS[4])
return store(isFenced and not becomesPlain)`,
);

/**
 * Starts to replace a sharded key by a plain one, which waits beside it until the switch ends.
 * KEYS: 1 the sharded key, 2 its manifest, 3 where the plain key waits, 4 the plain key.
 * ARGV: 1-4 the swap's.
 * Reply: 1 if swapped, 0 if the sharded key has changed, -1 if the plain one has.
 */
export const beginReplacement = defineScript(
  'frees',
  SWAP,
  `if typeOf(KEYS[4]) == 'none' or manifestInFence(KEYS[4]) then return -1 end
redis.call('RENAME', KEYS[4], KEYS[3])
redis.call('PERSIST', key)
return store(true)`,
);

/**
 * Starts to rename a sharded key: two swaps in one. The new name gets the key's TTL.
 * KEYS: 1 the old name, 2 its manifest, 3 the new name, 4 its manifest.
 * ARGV: 1-4 the old name's swap, 5-8 the new name's, 9 the old name's next deadline or -1, 10 '1' if the new name must be free.
 * Reply: 1 if swapped, otherwise 0.
 */
export const beginRename = defineScript(
  'frees',
  SWAPS,
  `if not isAsExpected(1, 1) or not isAsExpected(3, 5) then return 0 end
if ARGV[10] == '1' and typeOf(KEYS[3]) ~= 'none' then return 0 end
local deadline = deadlineOf(KEYS[1])
redis.call('UNLINK', KEYS[3])
storeAt(3, 5, true)
setDeadline(KEYS[3], deadline)
storeAt(1, 1, true)
setDeadline(KEYS[1], ARGV[9])
return 1`,
);

/**
 * A swap that gives the key a deadline, unless it has one.
 * KEYS: 1 the key, 2 its manifest.
 * ARGV: 1-4 the swap's, 5 the deadline.
 * Reply: 1 if swapped, otherwise 0.
 */
export const swapWithDeadline = defineScript(
  'frees',
  SWAP,
  `store(true)
redis.call('PEXPIREAT', key, ARGV[5], 'NX')
return 1`,
);
