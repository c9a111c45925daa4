import { SWAP, SWAPS } from '../layout/manifest-scripts';
import { defineScript } from '../redis/script';
import { BASICS, FENCE_MS } from './lua';

/**
 * Publishes a move from a plain key, and freezes the key.
 * KEYS: then the source's data, gate and frozen.
 * ARGV: then the type.
 */
export const publishFromPlain = defineScript(
  'grows',
  BASICS,
  SWAP,
  `if typeOf(key) ~= ARGV[5] then return 0 end
local deadline = deadlineOf(key)
redis.call('RENAME', key, KEYS[5])
redis.call('PERSIST', KEYS[5])
redis.call('HSET', KEYS[4], 'state', 'frozen')
redis.call('SET', KEYS[3], FENCE)
store(true)
setDeadline(key, deadline)
return 1`,
);

/**
 * Ends a move to a plain key.
 * KEYS: then the target's data, gate, touched and count.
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

/** KEYS: 1 data, 2 gate, 3 touched, 4 count. */
export const close = defineScript(
  'frees',
  BASICS,
  `if redis.call('HEXISTS', KEYS[2], 'state') == 1 or isFence(KEYS[1]) then return end
redis.call('HSET', KEYS[2], 'state', 'live')
redis.call('HSETNX', KEYS[2], 'deadline', '')
redis.call('UNLINK', KEYS[3], KEYS[4])`,
);

/**
 * KEYS: data, then the shard's other keys.  ARGV: how long its fence stays, to turn away clients with an old layout.
 */
export const clean = defineScript(
  'frees',
  BASICS,
  `redis.call('UNLINK', unpack(KEYS))
redis.call('SET', KEYS[1], FENCE, 'PX', ARGV[1])`,
);

/**
 * Ends a switch. If the key is to be plain, it becomes the key that was waiting to replace it, or goes.
 * KEYS: then that waiting key, and the progress record.  ARGV: then '1' if the key is to be plain.
 */
export const endSwitch = defineScript(
  'frees',
  SWAP,
  `local isFenced = ARGV[2] == '1'
if ARGV[5] == '1' and isFenced then
  if redis.call('EXISTS', KEYS[3]) == 1 then redis.call('RENAME', KEYS[3], key) else redis.call('DEL', key) end
end
redis.call('UNLINK', KEYS[3], KEYS[4])
return store(isFenced and ARGV[5] ~= '1')`,
);

/**
 * Starts to replace a sharded key by a plain one, which waits beside it.
 * KEYS: then where it waits, and the plain key.  Reply: 0 if the sharded key has changed, -1 if the plain one has.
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
 * Starts to rename a sharded key: two swaps in one. The new name gets its TTL.
 * KEYS: the old name and its manifest, the new name and its.  ARGV: those of each swap, then the old name's deadline,
 * then '1' if the new name must be free.
 */
export const beginRename = defineScript(
  'frees',
  SWAPS,
  `if not isAsExpected(1, 1) or not isAsExpected(3, 5) or (ARGV[10] == '1' and typeOf(KEYS[3]) ~= 'none') then return 0 end
local deadline = deadlineOf(KEYS[1])
redis.call('UNLINK', KEYS[3])
storeAt(3, 5, true)
setDeadline(KEYS[3], deadline)
storeAt(1, 1, true)
setDeadline(KEYS[1], ARGV[9])
return 1`,
);

/** A swap that gives the key a deadline, unless it has one.  ARGV: then that deadline. */
export const swapWithDeadline = defineScript(
  'frees',
  SWAP,
  `store(true)
redis.call('PEXPIREAT', key, ARGV[5], 'NX')
return 1`,
);
