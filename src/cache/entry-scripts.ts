import { defineScript, NOW_MS } from '../redis/script';

/** Longer than a route lasts, so that no reader is sent to a replica that has expired from age. */
export const REPLICA_TTL_MS = 120_000;
/** A lease is the right to load an id, which one process has at a time. It lasts this long unless it is renewed. */
export const LEASE_MS = 3000;

/**
 * The start of the scripts that change an entry or a replica, which is their first key. An entry is one hash:
 *
 * - `version` rises with each write or load.
 * - `value` is '=' and the bytes, or '-' for "not found". It comes with `storedAt` and `expiresAt`, and may be absent.
 * - `lease` is the token of the process that is loading the value, until `leaseUntil`.
 * - `@<slot>` says until when a replica may exist in that slot.
 */
const ENTRY = `${NOW_MS}
local key, now = KEYS[1], nowMs(KEYS[1])
local function digits(number) return string.format('%.0f', number) end
local function keepUntil(time)
  if redis.call('PEXPIRETIME', key) < time then redis.call('PEXPIREAT', key, digits(time)) end
end`;

/**
 * Defines `replace`, which gives the entry a new version and a new value, or none for ''. It ends any lease, and keeps
 * the fields of the replicas that may still exist. Versions follow the clock, so they go on rising even if the entry is
 * evicted. The version is written first: a script may not touch a key that it has emptied while the slot migrates.
 *
 * Reply: the version, when the value expires, the slots that may have a replica, 1 if the entry had no version.
 */
const REPLACE = `
local function replace(value, ttl)
  local oldFields = redis.call('HKEYS', key)
  local oldVersion = redis.call('HGET', key, 'version')
  local version = digits(math.max(now * 1000, tonumber(oldVersion or 0) + 1))
  local keptUntil = now + math.max(ttl, 1000)
  local replicas = {}
  redis.call('HSET', key, 'version', version)
  for _, field in ipairs(oldFields) do
    local lastsUntil = string.sub(field, 1, 1) == '@' and tonumber(redis.call('HGET', key, field)) or 0
    if lastsUntil > now then
      replicas[#replicas + 1] = string.sub(field, 2)
      keptUntil = math.max(keptUntil, lastsUntil)
    elseif field ~= 'version' then
      redis.call('HDEL', key, field)
    end
  end
  if value ~= '' then
    redis.call('HSET', key, 'value', value, 'storedAt', digits(now), 'expiresAt', digits(now + ttl))
  end
  redis.call('PEXPIREAT', key, digits(keptUntil))
  return { version, now + ttl, replicas, not oldVersion }
end`;

/**
 * Reads an entry. If its value is absent, expired or too old, the caller gets the lease, unless another caller has it.
 * If the caller will copy the value to a replica, that slot is noted in the same step, so that every later writer knows
 * of the replica.
 *
 * KEYS: 1 the entry.
 * ARGV: 1 a lease token, 2 the greatest age to accept or '', 3 a slot that the caller will copy the value to or ''.
 * Reply: 'hit', the version, the value, the milliseconds left and when a replica must expire; or 'lease' and the token
 *   of whoever has the lease.
 */
export const read = defineScript(
  'frees',
  ENTRY,
  `local token, maxAge, replicaSlot = ARGV[1], ARGV[2], ARGV[3]
local version, value, storedAt, expiresAt, lease, leaseUntil =
  unpack(redis.call('HMGET', key, 'version', 'value', 'storedAt', 'expiresAt', 'lease', 'leaseUntil'))
if value and now < tonumber(expiresAt) and (maxAge == '' or now - storedAt < tonumber(maxAge)) then
  local replicaUntil = math.min(tonumber(expiresAt), now + ${REPLICA_TTL_MS})
  if replicaSlot ~= '' then redis.call('HSET', key, '@' .. replicaSlot, digits(replicaUntil)) end
  return { 'hit', version, value, expiresAt - now, replicaUntil }
end
if lease and now < tonumber(leaseUntil) then return { 'lease', lease } end
redis.call('HSET', key, 'lease', token, 'leaseUntil', digits(now + ${LEASE_MS}))
keepUntil(now + ${LEASE_MS})
return { 'lease', token }`,
);

/**
 * Extends a lease, if the caller still has it.
 * KEYS: 1 the entry.  ARGV: 1 the lease token.  Reply: nil.
 */
export const renewLease = defineScript(
  'frees',
  ENTRY,
  `if redis.call('HGET', key, 'lease') ~= ARGV[1] then return end
redis.call('HSET', key, 'leaseUntil', digits(now + ${LEASE_MS}))
keepUntil(now + ${LEASE_MS})`,
);

/**
 * Gives up a lease, if the caller still has it.
 * KEYS: 1 the entry.  ARGV: 1 the lease token.  Reply: nil.
 */
export const releaseLease = defineScript(
  'frees',
  `if redis.call('HGET', KEYS[1], 'lease') ~= ARGV[1] then return end
redis.call('HDEL', KEYS[1], 'lease', 'leaseUntil')`,
);

/**
 * Stores what the loader gave, if the caller still has the lease. A write ends the lease, so a load that it overtook is
 * refused.
 * KEYS: 1 the entry.  ARGV: 1 the lease token, 2 the value, 3 its TTL.  Reply: that of `replace`, or nil if refused.
 */
export const storeLoaded = defineScript(
  'grows',
  ENTRY,
  REPLACE,
  `return redis.call('HGET', key, 'lease') == ARGV[1] and replace(ARGV[2], tonumber(ARGV[3]))`,
);

/**
 * Sets or removes the value. It only checks that the write may be announced: the caller publishes the message, since
 * some services lose one that a script publishes.
 * KEYS: 1 the entry.  ARGV: 1 the channel, 2 the value or '', 3 its TTL.  Reply: that of `replace`.
 */
const WRITE = [
  ENTRY,
  REPLACE,
  `if not redis.acl_check_cmd('PUBLISH', ARGV[1], '') then
  return redis.error_reply('NOPERM this user may not publish on ' .. ARGV[1] .. '; grant it by ACL with &keyshard:*')
end
return replace(ARGV[2], tonumber(ARGV[3]))`,
];
export const set = defineScript('grows', ...WRITE);
export const invalidate = defineScript('frees', ...WRITE);

/** KEYS: 1 a replica.  Reply: the version, the value and the milliseconds left; or nil if it has no value. */
export const readReplica = defineScript(
  'reads',
  `local version, value = unpack(redis.call('HMGET', KEYS[1], 'version', 'value'))
return value and { version, value, redis.call('PTTL', KEYS[1]) }`,
);

/**
 * Fills a replica. Given no value, it empties the replica and leaves only the version, as a mark that it is out of
 * date. A replica never goes back to an older version, so that mark stops a copy of the old value that arrives late.
 * KEYS: 1 a replica.  ARGV: 1 the version, 2 the value or '', 3 the latest expiry time, 4 the longest TTL.
 * Reply: nothing of use.
 */
export const writeReplica = defineScript(
  'frees',
  ENTRY,
  `local newVersion, newValue, expiresAt, ttl = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local version, value = unpack(redis.call('HMGET', key, 'version', 'value'))
local ahead = tonumber(newVersion) - tonumber(version or 0)
if ahead < 0 or (ahead == 0 and (value or newValue == '')) then return end
redis.call('HSET', key, 'version', newVersion)
redis.call('HDEL', key, 'value')
if newValue == '' then return redis.call('PEXPIRE', key, ${REPLICA_TTL_MS}) end
redis.call('HSET', key, 'value', newValue)
redis.call('PEXPIREAT', key, digits(math.min(tonumber(expiresAt), now + ttl)))`,
);

/** KEYS: 1 an entry or a replica.  Reply: the version, the PTTL, the size of the value. */
export const inspect = defineScript(
  'reads',
  `return { redis.call('HGET', KEYS[1], 'version'), redis.call('PTTL', KEYS[1]), redis.call('HSTRLEN', KEYS[1], 'value') }`,
);
