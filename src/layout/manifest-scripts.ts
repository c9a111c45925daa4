import { defineScript, TYPE_OF } from '../redis/script';
import { FENCE } from './kinds';

/** How long a plain key's manifest stays, once it names nothing that has to be found. */
export const DAY_MS = 86_400_000;

/** Defines typeOf, KEY_FENCE and manifestInFence. */
export const KEY_FENCE = `${TYPE_OF}
local KEY_FENCE = '${FENCE} '
local function manifestInFence(key)
  if redis.pcall('GETRANGE', key, 0, #KEY_FENCE - 1) ~= KEY_FENCE then return false end
  return redis.call('GETRANGE', key, #KEY_FENCE, -1)
end`;

/** KEYS: user key, manifest.  Reply: manifest, the key's type, its PTTL, its PEXPIRETIME, the manifest in its fence. */
export const load = defineScript(
  'reads',
  KEY_FENCE,
  `local key = KEYS[1]
local keyType, ttl = typeOf(key), redis.call('PTTL', key)
return { redis.call('GET', KEYS[2]), keyType, ttl, ttl >= 0 and redis.call('PEXPIRETIME', key), keyType == 'string' and manifestInFence(key) }`,
);

/**
 * Defines isAsExpected and storeAt, for the compare-and-swap whose keys start at `k` and whose arguments at `a`.
 * KEYS: user key, manifest.  ARGV: expected manifest ('' if none), '1' if it is in the key's fence too, next
 * manifest, when that expires: 'DAY', or '' for never.
 */
export const SWAPS = `${KEY_FENCE}
local function isAsExpected(k, a)
  return (redis.call('GET', KEYS[k + 1]) or '') == ARGV[a] and manifestInFence(KEYS[k]) == (ARGV[a + 1] == '1' and ARGV[a])
end
local function storeAt(k, a, fenced)
  redis.call('SET', KEYS[k + 1], ARGV[a + 2])
  if ARGV[a + 3] == 'DAY' then redis.call('PEXPIRE', KEYS[k + 1], ${DAY_MS}) end
  if fenced then redis.call('SET', KEYS[k], KEY_FENCE .. ARGV[a + 2], 'KEEPTTL') end
  return 1
end
local function deadlineOf(name) return string.format('%.0f', redis.call('PEXPIRETIME', name)) end
local function setDeadline(name, deadline)
  if tonumber(deadline) < 0 then redis.call('PERSIST', name) else redis.call('PEXPIREAT', name, deadline) end
end`;

/** The head of every compare-and-swap on one key. Defines key and store(fenced), and all that SWAPS does. */
export const SWAP = `${SWAPS}
if not isAsExpected(1, 1) then return 0 end
local key = KEYS[1]
local function store(fenced) return storeAt(1, 1, fenced) end`;

/** A swap that leaves the user's key as fenced or as plain as it was. Reply: 1 if swapped. */
export const swap = defineScript('frees', SWAP, `return store(ARGV[2] == '1')`);

/** A swap that fences a key which does not exist. Reply: 1 if swapped. */
export const create = defineScript(
  'grows',
  SWAP,
  `if typeOf(key) ~= 'none' then return 0 end
return store(true)`,
);

/** Puts back a manifest that was evicted or has expired, from the fence.  KEYS: user key, manifest. */
export const restoreManifest = defineScript(
  'frees',
  KEY_FENCE,
  `local manifest = manifestInFence(KEYS[1])
if manifest then redis.call('SET', KEYS[2], manifest, 'NX') end`,
);
