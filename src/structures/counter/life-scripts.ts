import { COUNTER_MARKER } from '../../layout/kinds';
import { defineScript } from '../../redis/script';
import { ALL_RIGHTS, ifAllowed } from './rights';

// The scripts that begin and end a counter's life. All run in the slot of the user's key.

/**
 * Defines `holder` and `record`, as CounterState describes them.
 * KEYS: 1 the user's key, 2 the record.
 */
const STATE = `local holder, record = redis.call('TYPE', KEYS[1]).ok, redis.call('GET', KEYS[2]) or ''
if holder == 'list' then holder = redis.call('LINDEX', KEYS[1], 0):match('^${COUNTER_MARKER}{"format":.*') or holder end
if holder == 'string' and redis.call('GETRANGE', KEYS[1], 0, 31):match('^%-?%d+$') then holder = 'integer' end`;

/**
 * KEYS: 1 the user's key, 2 the record.
 * Reply: the holder, the record, the key's PTTL, and if it has a TTL its PEXPIRETIME.
 */
export const read = defineScript(
  'reads',
  STATE,
  `local ttl = redis.call('PTTL', KEYS[1])
return { holder, record, ttl, ttl >= 0 and redis.call('PEXPIRETIME', KEYS[1]) }`,
);

/**
 * Starts every script below, which then does nothing unless the state is still the one that its caller read.
 * KEYS: 1 the user's key, 2 the record, 3 the first bucket of format 2, 4 the first bucket's ledger.
 * ARGV: 1 the holder that was read, 2 the record that was read, 3 the next record.
 * Reply: 1, or 0 if the state has changed.
 */
const IF_UNCHANGED = `${STATE}
if holder ~= ARGV[1] or record ~= ARGV[2] then return 0 end`;

/** Creates the key too, without which the counter would have ended.  KEYS and ARGV: those of IF_UNCHANGED. */
export const recordOneBucket = defineScript(
  'grows',
  IF_UNCHANGED,
  `redis.call('SET', KEYS[1], 0, 'NX')
redis.call('SET', KEYS[2], ARGV[3])
return 1`,
);

/**
 * Gives a counter of the old form a life, and leaves it in that form.
 * KEYS and ARGV: those of IF_UNCHANGED.  ARGV: 4 the life's id.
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
 * KEYS and ARGV: those of IF_UNCHANGED.  ARGV: 4 the life's id, 5 the marker, 6 what is booked besides that integer.
 */
export const spread = defineScript(
  'grows',
  ifAllowed(...ALL_RIGHTS),
  IF_UNCHANGED,
  `-- This fails, before anything has changed, on digits that Redis cannot count with.
redis.call('INCRBY', KEYS[1], 0)
local count, deadline = redis.call('GET', KEYS[1]), redis.call('PEXPIRETIME', KEYS[1])
if record == '' then redis.call('UNLINK', KEYS[4]) end
redis.call('HSET', KEYS[4], 'life', ARGV[4], 'booked', ARGV[6])
redis.call('HINCRBY', KEYS[4], 'booked', count)
redis.call('SET', KEYS[3], count)
redis.call('SET', KEYS[2], ARGV[3])
redis.call('UNLINK', KEYS[1])
redis.call('RPUSH', KEYS[1], ARGV[5])
if deadline >= 0 then redis.call('PEXPIREAT', KEYS[1], string.format('%.0f', deadline)) end
return 1`,
);

/**
 * Removes the first bucket, and replaces the record, or removes it if the next is empty.
 * KEYS and ARGV: those of IF_UNCHANGED.
 */
export const retire = defineScript(
  'frees',
  ifAllowed('UNLINK', 'SET'),
  IF_UNCHANGED,
  `redis.call('UNLINK', KEYS[3], KEYS[4])
if ARGV[3] == '' then redis.call('UNLINK', KEYS[2]) else redis.call('SET', KEYS[2], ARGV[3]) end
return 1`,
);

/** KEYS and ARGV: those of IF_UNCHANGED. The record stays as it is. */
export const removeKey = defineScript(
  'frees',
  IF_UNCHANGED,
  `redis.call('UNLINK', KEYS[1])
return 1`,
);
