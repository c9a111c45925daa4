import { ONCE } from '../../layout/once';
import { defineScript } from '../../redis/script';
import { ifAllowed, type Right, TO_REMEMBER } from './rights';

// The scripts that work on one bucket. Those that include ONCE get one more key and two more arguments after the ones
// listed here; it defines `earlier` and `remember`, by which a call that ioredis resends is applied only once.
//
// Stock is never in a client's hands, where a crash would lose it. What a take needs from several buckets is
// transferred to the first bucket, and taken there. Each other bucket's account has an *outbox*: a random `id`, all that
// the bucket has ever `sent`, and how much of that is known to have `arrived`. The first bucket's account has what it has
// credited for each such id. These are running totals, so anyone can finish a transfer, any number of times.

/** Starts the error of a script that finds something other than an integer in a bucket. */
export const NOT_A_COUNT = 'NOTCOUNT';

/** The TTL of a claim. A client that takes longer to open a bucket has to start again. */
const CLAIM_MS = 60_000;

/**
 * The commands that `claim` and `open` run. Every script of an add asks for these too, so that an add cannot stop
 * halfway at a bucket that the user may not open.
 */
const TO_OPEN: Right[] = ['SADD', 'PEXPIRE', 'SISMEMBER', 'HSET', 'HDEL', 'EXISTS', 'SET', 'UNLINK'];

/** Defines `available`, the stock as a number of 0 or more. Needs `stored`, the bucket's text. */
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
 * Ends the script with nil unless the bucket is open for the caller's life. Defines `bucket`, `account`, `stored`
 * and `available`.
 * KEYS: 1 the bucket, 2 its account.  ARGV: 1 its `lifeId`, 2 its `idIfNone`.
 */
const IF_OPEN = `local bucket, account = KEYS[1], KEYS[2]
local stored = redis.call('GET', bucket)
if not stored or (redis.call('HGET', account, 'life') or ARGV[2]) ~= ARGV[1] then return false end
${AVAILABLE}`;

/**
 * Defines minus(a, b), for two integers as text. Running totals may pass 2^53, where Lua's numbers round, so the last
 * nine digits are subtracted apart from the rest. The difference itself is never that large.
 */
const MINUS = `local function minus(a, b)
  local high = (tonumber(string.sub(a, 1, -10)) or 0) - (tonumber(string.sub(b, 1, -10)) or 0)
  return high * 1e9 + (string.sub(a, -9) - string.sub(b, -9))
end`;

/** An expression for the bucket's outbox. Needs IF_OPEN. */
const OUTBOX = `redis.call('HMGET', account, 'id', 'sent', 'arrived')`;

/**
 * Books an add before any of it is applied. The count is at most what was booked less what was taken, so this one step
 * can tell that the count will stay a safe integer.
 * KEYS: 1 the user's key, 2 the first bucket's account.
 * ARGV: 1 the marker, 2 the life's id, 3 the amount, 4 how much is known to have been taken in this life.
 * Reply: 1; 0 if it might not fit; nil if the marker is gone or the first bucket is not open.
 */
export const book = defineScript(
  'grows',
  ifAllowed('HINCRBY', 'INCRBY', ...TO_OPEN, ...TO_REMEMBER),
  ONCE,
  MINUS,
  `if earlier then return 1 end
local marker, lifeId, amount, taken = unpack(ARGV, 1, 4)
local life, booked = unpack(redis.call('HMGET', KEYS[2], 'life', 'booked'))
if life ~= lifeId or redis.pcall('LINDEX', KEYS[1], 0) ~= marker then return false end
if minus(booked or '0', taken) + amount >= 2 ^ 53 then return 0 end
redis.call('HINCRBY', KEYS[2], 'booked', amount)
remember('')
return 1`,
);

/**
 * KEYS: 1 the bucket, 2 its account.  ARGV: 1 and 2 as for IF_OPEN, 3 the amount.
 * Reply: 1, or nil if it is not open.
 */
export const add = defineScript(
  'grows',
  ifAllowed('INCRBY', ...TO_OPEN, ...TO_REMEMBER),
  ONCE,
  `if earlier then return 1 end`,
  IF_OPEN,
  `redis.call('INCRBY', bucket, ARGV[3])
remember('')
return 1`,
);

/** Takes the amount and ends the script, if the bucket has enough. Needs IF_OPEN and ONCE.  ARGV: 3 the amount. */
const TAKE = `local amount = ARGV[3]
if available >= tonumber(amount) then
  redis.call('HINCRBY', account, 'taken', amount)
  redis.call('DECRBY', bucket, amount)
  remember('')
  return { 1 }
end`;

/**
 * Takes from a bucket other than the first.
 * KEYS: 1 the bucket, 2 its account.  ARGV: 1 and 2 as for IF_OPEN, 3 the amount.
 * Reply: [1] if it took the amount; [0, the stock, the outbox] if it has too little; nil if it is not open.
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
 * KEYS: 1 the first bucket, 2 its account.
 * ARGV: 1 and 2 as for IF_OPEN, 3 the amount, from 4 the id, sent and arrived of each outbox.
 * Reply: [1] if it took the amount; [0, the stock] if it has too little; nil if it is not open.
 */
export const takeFromFirst = defineScript(
  'frees',
  ifAllowed('HSET', 'INCRBY', 'HINCRBY', 'DECRBY', ...TO_REMEMBER),
  ONCE,
  `if earlier then return { 1 } end`,
  IF_OPEN,
  MINUS,
  `for i = 4, #ARGV - 2, 3 do
  local id, sent, arrived = unpack(ARGV, i, i + 2)
  local credited = redis.call('HGET', account, id) or '0'
  local due = math.min(minus(sent, arrived), minus(sent, credited))
  if due > 0 then
    redis.call('HSET', account, id, sent)
    available = math.max(0, redis.call('INCRBY', bucket, string.format('%.0f', due)))
  end
end`,
  TAKE,
  `return { 0, string.format('%.0f', available) }`,
);

/**
 * Starts a transfer, by moving stock from a bucket to its outbox.
 * KEYS: 1 the bucket, 2 its account.  ARGV: 1 and 2 as for IF_OPEN, 3 the most to send, 4 an id for a new outbox.
 * Reply: the outbox, or nil if the bucket is not open.
 */
export const sendToFirst = defineScript(
  'frees',
  ifAllowed('HSETNX', 'HSET', 'HINCRBY', 'DECRBY', 'HMGET'),
  IF_OPEN,
  `local amount = string.format('%.0f', math.min(available, tonumber(ARGV[3])))
if amount ~= '0' then
  local isNewOutbox = redis.call('HSETNX', account, 'id', ARGV[4]) == 1
  if isNewOutbox then redis.call('HSET', account, 'arrived', 0) end
  redis.call('HINCRBY', account, 'sent', amount)
  redis.call('DECRBY', bucket, amount)
end
return ${OUTBOX}`,
);

/**
 * Ends a transfer, by telling the outbox that the first bucket has been credited.
 * KEYS: 1 a bucket's account.  ARGV: 1 its outbox's id, 2 how much has arrived in all.  Reply: nil.
 */
export const acknowledge = defineScript(
  'frees',
  MINUS,
  `local id, arrived = unpack(redis.call('HMGET', KEYS[1], 'id', 'arrived'))
if id == ARGV[1] and minus(ARGV[2], arrived) > 0 then redis.call('HSET', KEYS[1], 'arrived', ARGV[2]) end`,
);

/**
 * KEYS: 1 the bucket, 2 its account.  ARGV: 1 a life's id.
 * Reply: how many of the two are there, counting only an account of that life.
 */
export const countHalves = defineScript(
  'reads',
  `local hasAccount = redis.call('HGET', KEYS[2], 'life') == ARGV[1]
return redis.call('EXISTS', KEYS[1]) + (hasAccount and 1 or 0)`,
);

/**
 * The first step of `openBucket` in life.ts.
 * KEYS: 1 a bucket's claims.  ARGV: 1 the caller's token.  Reply: nil.
 */
export const claim = defineScript(
  'frees',
  ifAllowed(...TO_OPEN),
  `redis.call('SADD', KEYS[1], ARGV[1])
redis.call('PEXPIRE', KEYS[1], ${CLAIM_MS})`,
);

/**
 * Gives a bucket to a life, if the caller's claim still stands. What another life left in it is dropped.
 * KEYS: 1 the bucket, 2 its account, 3 its claims.
 * ARGV: 1 and 2 as for IF_OPEN, 3 the caller's token, 4 '1' if the bucket is the user's key, which is left as it is.
 * Reply: nil.
 */
export const open = defineScript(
  'frees',
  ifAllowed(...TO_OPEN),
  `local bucket, account, claims = unpack(KEYS)
local lifeId, idIfNone, token, isUsersKey = unpack(ARGV)
if redis.call('SISMEMBER', claims, token) == 0 then return end
local isOurs = (redis.call('HGET', account, 'life') or idIfNone) == lifeId
redis.call('HSET', account, 'life', lifeId)
if isUsersKey ~= '1' then
  if not isOurs then redis.call('HDEL', account, 'id', 'sent', 'arrived', 'taken') end
  if not isOurs or redis.call('EXISTS', bucket) == 0 then redis.call('SET', bucket, 0) end
end
redis.call('UNLINK', claims)`,
);

/**
 * Removes a bucket of a life that has ended, unless a later life has opened it. A bucket whose account names no life is
 * removed too, since no later life would count it. In every case the claims to the bucket are voided.
 * KEYS: 1 the bucket, 2 its account, 3 its claims.  ARGV: 1 the life's id.  Reply: nil.
 */
export const release = defineScript(
  'frees',
  `local bucket, account, claims = unpack(KEYS)
local life = redis.call('HGET', account, 'life')
if not life or life == ARGV[1] then redis.call('UNLINK', bucket, account) end
redis.call('UNLINK', claims)`,
);
