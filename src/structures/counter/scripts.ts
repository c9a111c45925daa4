import { ONCE } from '../../layout/once';
import { defineScript } from '../../redis/script';
import { ifAllowed, type Right, TO_REMEMBER } from './rights';

// The scripts that work on one bucket. Those with ONCE get its key and its two arguments after their own.
//
// Stock is never held by a client. What a take needs from several buckets is transferred to the first, and taken
// there. A bucket's outbox counts all that it has ever `sent`, and how much of that is known to have `arrived`. The
// first bucket's ledger counts what it has credited from each. So anyone can finish a transfer, any number of times.

export const NOT_A_COUNT = 'NOTCOUNT';

/** An opening that takes longer than this starts again. */
const CLAIM_MS = 60_000;

/** What `claim` and `open` run. Every share of an add asks for these, so that none goes in if one could not. */
const TO_OPEN: Right[] = ['SADD', 'PEXPIRE', 'SISMEMBER', 'HSET', 'HDEL', 'EXISTS', 'SET', 'UNLINK'];

/** Defines `available`. Needs `stored`, an integer's text. */
const AVAILABLE = `if not stored:match('^%-?%d+$') then return redis.error_reply('${NOT_A_COUNT} it is not an integer') end
local available = math.max(0, tonumber(stored))`;

/** Starts a change to a counter with one bucket, and defines `available`.  KEYS: 1 the user's key. */
const PLAIN = `${ONCE}
if earlier then return 1 end
local stored = redis.call('GET', KEYS[1]) or '0'
${AVAILABLE}`;

/**
 * KEYS: 1 a counter with one bucket.  ARGV: 1 the amount.
 * Reply: 1; 0 if it would not fit; nil if the key is gone, so that the add is to choose the buckets anew.
 */
export const addPlain = defineScript(
  'grows',
  ifAllowed('INCRBY', ...TO_REMEMBER),
  PLAIN,
  `if redis.call('EXISTS', KEYS[1]) == 0 then return false end
if available + ARGV[1] >= 2 ^ 53 then return 0 end
redis.call('INCRBY', KEYS[1], ARGV[1])
remember('')
return 1`,
);

/**
 * KEYS: 1 a counter with one bucket.  ARGV: 1 the amount.
 * Reply: 1, or 0 if it holds too little.
 */
export const takePlain = defineScript(
  'frees',
  ifAllowed('DECRBY', ...TO_REMEMBER),
  PLAIN,
  `if available < tonumber(ARGV[1]) then return 0 end
redis.call('DECRBY', KEYS[1], ARGV[1])
remember('')
return 1`,
);

/**
 * Ends the script with nil unless the bucket is open for the caller's life. Defines `available`.
 * KEYS: 1 the bucket, 2 its ledger.  ARGV: 1 and 2 the bucket's `owner`.
 */
const IF_OPEN = `local stored = redis.call('GET', KEYS[1])
if not stored or (redis.call('HGET', KEYS[2], 'life') or ARGV[2]) ~= ARGV[1] then return false end
${AVAILABLE}`;

/** Defines minus(a, b). Running totals may pass 2^53, but never differ by as much. */
const MINUS = `local function minus(a, b)
  local high = (tonumber(string.sub(a, 1, -10)) or 0) - (tonumber(string.sub(b, 1, -10)) or 0)
  return high * 1e9 + (string.sub(a, -9) - string.sub(b, -9))
end`;

const OUTBOX = `redis.call('HMGET', KEYS[2], 'id', 'sent', 'arrived')`;

/**
 * Books an add before any of it is applied. The count never exceeds what was booked less what was taken.
 * KEYS: 1 the user's key, 2 the first bucket's ledger.
 * ARGV: 1 the marker, 2 the life's id, 3 the amount, 4 how much is known to have been taken in this life.
 * Reply: 1; 0 if it might not fit; nil if the marker is gone or the first bucket is not open.
 */
export const book = defineScript(
  'grows',
  ifAllowed('HINCRBY', 'INCRBY', ...TO_OPEN, ...TO_REMEMBER),
  ONCE,
  MINUS,
  `if earlier then return 1 end
local life, booked = unpack(redis.call('HMGET', KEYS[2], 'life', 'booked'))
if life ~= ARGV[2] or redis.pcall('LINDEX', KEYS[1], 0) ~= ARGV[1] then return false end
if minus(booked or '0', ARGV[4]) + ARGV[3] >= 2 ^ 53 then return 0 end
redis.call('HINCRBY', KEYS[2], 'booked', ARGV[3])
remember('')
return 1`,
);

/**
 * KEYS: 1 the bucket, 2 its ledger.  ARGV: 1 and 2 its `owner`, 3 the amount.
 * Reply: 1, or nil if it is not open.
 */
export const add = defineScript(
  'grows',
  ifAllowed('INCRBY', ...TO_OPEN, ...TO_REMEMBER),
  ONCE,
  `if earlier then return 1 end`,
  IF_OPEN,
  `redis.call('INCRBY', KEYS[1], ARGV[3])
remember('')
return 1`,
);

/** Needs IF_OPEN and ONCE, and the amount in ARGV[3]. */
const TAKE = `if available >= tonumber(ARGV[3]) then
  redis.call('HINCRBY', KEYS[2], 'taken', ARGV[3])
  redis.call('DECRBY', KEYS[1], ARGV[3])
  remember('')
  return { 1 }
end`;

/**
 * KEYS: 1 the bucket, 2 its ledger.  ARGV: 1 and 2 its `owner`, 3 the amount.
 * Reply: 1; or 0, the stock and the outbox; or nil if it is not open.
 */
export const take = defineScript(
  'frees',
  ifAllowed('HINCRBY', 'DECRBY', ...TO_REMEMBER),
  ONCE,
  `if earlier then return { 1 } end`,
  IF_OPEN,
  TAKE,
  `return { 0, stored, ${OUTBOX} }`,
);

/**
 * Credits transfers to the first bucket, and then takes from it.
 * KEYS: 1 the first bucket, 2 its ledger.  ARGV: 1 and 2 its `owner`, 3 the amount, from 4 the outboxes, as three each.
 * Reply: 1; or 0 and the stock; or nil if it is not open.
 */
export const takeAtHome = defineScript(
  'frees',
  ifAllowed('HSET', 'INCRBY', 'HINCRBY', 'DECRBY', ...TO_REMEMBER),
  ONCE,
  `if earlier then return { 1 } end`,
  IF_OPEN,
  MINUS,
  `for i = 4, #ARGV - 2, 3 do
  local id, sent, arrived = unpack(ARGV, i, i + 2)
  local due = math.min(minus(sent, arrived), minus(sent, redis.call('HGET', KEYS[2], id) or '0'))
  if due > 0 then
    redis.call('HSET', KEYS[2], id, sent)
    available = math.max(0, redis.call('INCRBY', KEYS[1], string.format('%.0f', due)))
  end
end`,
  TAKE,
  `return { 0, string.format('%.0f', available) }`,
);

/**
 * KEYS: 1 the bucket, 2 its ledger.  ARGV: 1 and 2 its `owner`, 3 the most to send, 4 an id for a new outbox.
 * Reply: the outbox, or nil if the bucket is not open.
 */
export const sendHome = defineScript(
  'frees',
  ifAllowed('HSETNX', 'HSET', 'HINCRBY', 'DECRBY', 'HMGET'),
  IF_OPEN,
  `local amount = string.format('%.0f', math.min(available, tonumber(ARGV[3])))
if amount ~= '0' then
  if redis.call('HSETNX', KEYS[2], 'id', ARGV[4]) == 1 then redis.call('HSET', KEYS[2], 'arrived', 0) end
  redis.call('HINCRBY', KEYS[2], 'sent', amount)
  redis.call('DECRBY', KEYS[1], amount)
end
return ${OUTBOX}`,
);

/** KEYS: 1 a bucket's ledger.  ARGV: 1 its outbox's id, 2 how much has arrived. */
export const acknowledge = defineScript(
  'frees',
  MINUS,
  `local id, arrived = unpack(redis.call('HMGET', KEYS[1], 'id', 'arrived'))
if id == ARGV[1] and minus(ARGV[2], arrived) > 0 then redis.call('HSET', KEYS[1], 'arrived', ARGV[2]) end`,
);

/**
 * KEYS: 1 the bucket, 2 its ledger.  ARGV: 1 a life's id.
 * Reply: how many of the two are there, counting only a ledger of that life.
 */
export const countHalves = defineScript(
  'reads',
  `local hasLedger = redis.call('HGET', KEYS[2], 'life') == ARGV[1]
return redis.call('EXISTS', KEYS[1]) + (hasLedger and 1 or 0)`,
);

/** KEYS: 1 a bucket's claims.  ARGV: 1 the caller's token. */
export const claim = defineScript(
  'frees',
  ifAllowed(...TO_OPEN),
  `redis.call('SADD', KEYS[1], ARGV[1])
redis.call('PEXPIRE', KEYS[1], ${CLAIM_MS})`,
);

/**
 * Gives a bucket to a life, if the caller's claim still stands. What another life left in it is dropped.
 * KEYS: 1 the bucket, 2 its ledger, 3 its claims.
 * ARGV: 1 and 2 its `owner`, 3 the caller's token, 4 '1' if the bucket is the user's key, which is left as it is.
 */
export const open = defineScript(
  'frees',
  ifAllowed(...TO_OPEN),
  `if redis.call('SISMEMBER', KEYS[3], ARGV[3]) == 0 then return end
local isOurs = (redis.call('HGET', KEYS[2], 'life') or ARGV[2]) == ARGV[1]
redis.call('HSET', KEYS[2], 'life', ARGV[1])
if ARGV[4] ~= '1' then
  if not isOurs then redis.call('HDEL', KEYS[2], 'id', 'sent', 'arrived', 'taken') end
  if not isOurs or redis.call('EXISTS', KEYS[1]) == 0 then redis.call('SET', KEYS[1], 0) end
end
redis.call('UNLINK', KEYS[3])`,
);

/**
 * Removes a bucket of a life that has ended, unless a later life has it. Either way all claims to it are void.
 * One that has lost its ledger goes too, since no later life would count it.
 * KEYS: 1 the bucket, 2 its ledger, 3 its claims.  ARGV: 1 the life's id.
 */
export const release = defineScript(
  'frees',
  `if (redis.call('HGET', KEYS[2], 'life') or ARGV[1]) == ARGV[1] then redis.call('UNLINK', KEYS[1], KEYS[2]) end
redis.call('UNLINK', KEYS[3])`,
);
