import { COUNTER_MARKER } from '../../layout/kinds';
import { defineScript } from '../../redis/script';
import { ALL_RIGHTS, ifAllowed } from './rights';

// The scripts that begin and end a counter's life. All run in the slot of the user's key.

/**
 * Defines `atKey`, which is a marker's text, 'integer' or the key's type, and `record`, which is empty if there is none.
 * KEYS: 1 the user's key, 2 the record.
 */
const STATE = `local atKey = redis.call('TYPE', KEYS[1]).ok
local record = redis.call('GET', KEYS[2]) or ''
if atKey == 'list' then
  atKey = redis.call('LINDEX', KEYS[1], 0):match('^${COUNTER_MARKER}{"format":.*') or 'list'
elseif atKey == 'string' and redis.call('GETRANGE', KEYS[1], 0, 31):match('^%-?%d+$') then
  atKey = 'integer'
end`;

/**
 * KEYS: 1 the user's key, 2 the record.
 * Reply: `atKey` and `record` of STATE, the key's PTTL, and its PEXPIRETIME or nil if it has no TTL.
 */
export const read = defineScript(
  'reads',
  STATE,
  `local ttl = redis.call('PTTL', KEYS[1])
return { atKey, record, ttl, ttl >= 0 and redis.call('PEXPIRETIME', KEYS[1]) }`,
);

/**
 * Starts every script below, which then does nothing unless the state is still the one that its caller read.
 * KEYS: 1 the user's key, 2 the record, 3 the first bucket of format 2, 4 the first bucket's account.
 * ARGV: 1 and 2 `atKey` and `record` of STATE as they were read, 3 the next record.
 * Reply: 1, or 0 if the state has changed.
 */
const IF_UNCHANGED = `${STATE}
if atKey ~= ARGV[1] or record ~= ARGV[2] then return 0 end`;

/**
 * Records that a counter has one bucket. It creates the key too, without which the counter would have ended.
 * KEYS: 1 to 4, ARGV: 1 to 3, and the reply as for IF_UNCHANGED.
 */
export const recordOneBucket = defineScript(
  'grows',
  IF_UNCHANGED,
  `redis.call('SET', KEYS[1], 0, 'NX')
redis.call('SET', KEYS[2], ARGV[3])
return 1`,
);

/**
 * Gives a counter of the old form a life, and leaves it in that form.
 * KEYS: 1 to 4 as for IF_UNCHANGED.  ARGV: 1 to 3 likewise, 4 the life's id.  Reply: 1, or 0 if the state has changed.
 */
export const meet = defineScript(
  'frees',
  ifAllowed('SET', 'HSET'),
  IF_UNCHANGED,
  `redis.call('SET', KEYS[1], 0, 'NX')
redis.call('HSET', KEYS[4], 'life', ARGV[4])
redis.call('SET', KEYS[2], ARGV[3])
return 1`,
);

/**
 * Moves the integer at the key to the first bucket, and puts a marker with the same TTL in its place.
 * It asks for every right, so that no user turns a count into a form which that user cannot work with.
 * The INCRBY of 0 fails, before anything has changed, on digits that Redis cannot count with.
 * KEYS: 1 to 4 as for IF_UNCHANGED.
 * ARGV: 1 to 3 likewise, 4 the life's id, 5 the marker, 6 what is booked besides that integer.
 * Reply: 1, or 0 if the state has changed.
 */
export const spread = defineScript(
  'grows',
  ifAllowed(...ALL_RIGHTS),
  IF_UNCHANGED,
  `local key, recordKey, bucket, account = unpack(KEYS)
local nextRecord, lifeId, marker, bookedElsewhere = unpack(ARGV, 3)
redis.call('INCRBY', key, 0)
local count = redis.call('GET', key)
local deadline = redis.call('PEXPIRETIME', key)
if record == '' then redis.call('UNLINK', account) end
redis.call('HSET', account, 'life', lifeId, 'booked', bookedElsewhere)
redis.call('HINCRBY', account, 'booked', count)
redis.call('SET', bucket, count)
redis.call('SET', recordKey, nextRecord)
redis.call('UNLINK', key)
redis.call('RPUSH', key, marker)
if deadline >= 0 then redis.call('PEXPIREAT', key, string.format('%.0f', deadline)) end
return 1`,
);

/**
 * Removes the first bucket, and replaces the record, or removes it if the next is empty.
 * KEYS: 1 to 4, ARGV: 1 to 3, and the reply as for IF_UNCHANGED.
 */
export const retire = defineScript(
  'frees',
  ifAllowed('UNLINK', 'SET'),
  IF_UNCHANGED,
  `redis.call('UNLINK', KEYS[3], KEYS[4])
if ARGV[3] == '' then redis.call('UNLINK', KEYS[2]) else redis.call('SET', KEYS[2], ARGV[3]) end
return 1`,
);

/**
 * Deletes the user's key, and leaves the record as it is.
 * KEYS: 1 to 4, ARGV: 1 to 3, and the reply as for IF_UNCHANGED.
 */
export const removeKey = defineScript(
  'frees',
  IF_UNCHANGED,
  `redis.call('UNLINK', KEYS[1])
return 1`,
);
