import { defineScript, TYPE_OF } from '../redis/script';
import { FENCE } from './kinds';

/** How long a manifest stays once its key is plain and has no shards or old copies left. */
export const DAY_MS = 86_400_000;

/**
 * Lua that defines typeOf(key), KEY_FENCE, which is how the fence at a user's key begins, and manifestInFence(key),
 * which returns the copy of the manifest in that fence, or false if the key is not a fence.
 */
export const KEY_FENCE = `${TYPE_OF}
local KEY_FENCE = '${FENCE} '
local function manifestInFence(key)
  if redis.pcall('GETRANGE', key, 0, #KEY_FENCE - 1) ~= KEY_FENCE then return false end
  return redis.call('GETRANGE', key, #KEY_FENCE, -1)
end`;

/**
 * Reads a key's manifest and the state of the key itself, at one instant.
 * KEYS: 1 the user's key, 2 its manifest.  ARGV: none.
 * Reply: 1 the manifest or nil, 2 the key's type, 3 its PTTL, 4 its PEXPIRETIME, or nil if it has no TTL,
 * 5 the manifest in its fence, or nil.
 */
export const load = defineScript(
  'reads',
  KEY_FENCE,
  `local key = KEYS[1]
local keyType = typeOf(key)
local ttl = redis.call('PTTL', key)
local deadline = ttl >= 0 and redis.call('PEXPIRETIME', key)
return { redis.call('GET', KEYS[2]), keyType, ttl, deadline, keyType == 'string' and manifestInFence(key) }`,
);

/**
 * Lua for scripts that replace one or more manifests by compare-and-swap. Each swap has two keys, starting at
 * KEYS[k], and four arguments, starting at ARGV[a]. Counted from there:
 * KEYS: 1 the user's key, 2 its manifest.
 * ARGV: 1 the expected manifest, or '' for none, 2 '1' if the key's fence is expected to contain it too, 3 the next
 * manifest, 4 when that expires: 'DAY', or '' for never.
 *
 * Besides all that KEY_FENCE does, it defines:
 * - isAsExpected(k, a): the comparison.
 * - storeAt(k, a, fenced): stores the next manifest, and if `fenced` writes the fence too. It returns 1.
 * - deadlineOf(name) and setDeadline(name, deadline): a key's PEXPIRETIME as text, which is negative for no TTL.
 */
export const SWAPS = `${KEY_FENCE}
local function isAsExpected(k, a)
  local stored = redis.call('GET', KEYS[k + 1]) or ''
  local expectedInFence = ARGV[a + 1] == '1' and ARGV[a]
  return stored == ARGV[a] and manifestInFence(KEYS[k]) == expectedInFence
end
local function storeAt(k, a, fenced)
  local manifest = ARGV[a + 2]
  redis.call('SET', KEYS[k + 1], manifest)
  if ARGV[a + 3] == 'DAY' then redis.call('PEXPIRE', KEYS[k + 1], ${DAY_MS}) end
  if fenced then redis.call('SET', KEYS[k], KEY_FENCE .. manifest, 'KEEPTTL') end
  return 1
end
local function deadlineOf(name) return string.format('%.0f', redis.call('PEXPIRETIME', name)) end
local function setDeadline(name, deadline)
  if tonumber(deadline) < 0 then redis.call('PERSIST', name) else redis.call('PEXPIREAT', name, deadline) end
end`;

/**
 * The start of every script that swaps one manifest. It ends the script with the reply 0 if the manifest is not the
 * expected one. Otherwise it defines `key`, store(fenced), and all that SWAPS does.
 * KEYS: 1 the user's key, 2 its manifest.
 * ARGV: 1 the expected manifest, or '' for none, 2 '1' if the key's fence is expected to contain it too, 3 the next
 * manifest, 4 when that expires: 'DAY', or '' for never.
 */
export const SWAP = `${SWAPS}
if not isAsExpected(1, 1) then return 0 end
local key = KEYS[1]
local function store(fenced) return storeAt(1, 1, fenced) end`;

/**
 * Swaps a manifest, and leaves the user's key as fenced or as plain as it was.
 * KEYS: 1 the user's key, 2 its manifest.
 * ARGV, as in SWAP: 1 the expected manifest, 2 '1' if fenced, 3 the next manifest, 4 its expiry.
 * Reply: 1 if swapped, or 0.
 */
export const swap = defineScript('frees', SWAP, `return store(ARGV[2] == '1')`);

/**
 * Swaps a manifest and fences the user's key, if that key does not exist.
 * KEYS: 1 the user's key, 2 its manifest.
 * ARGV, as in SWAP: 1 the expected manifest, 2 '1' if fenced, 3 the next manifest, 4 its expiry.
 * Reply: 1 if swapped, or 0.
 */
export const create = defineScript(
  'grows',
  SWAP,
  `if typeOf(key) ~= 'none' then return 0 end
return store(true)`,
);

/**
 * Puts back a manifest that was evicted or has expired, from the copy in the fence.
 * KEYS: 1 the user's key, 2 its manifest.  ARGV: none.  Reply: nil.
 */
export const restoreManifest = defineScript(
  'frees',
  KEY_FENCE,
  `local manifest = manifestInFence(KEYS[1])
if manifest then redis.call('SET', KEYS[2], manifest, 'NX') end`,
);
