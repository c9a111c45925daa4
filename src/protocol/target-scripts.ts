import { READING_ENTRIES, STORING_ENTRIES } from './entries';
import { FREEZE, typedScript } from './lua';

// Scripts on the shards that a move goes to. Beside its data, such a shard has `touched`, the set of fields for which
// the source's answer is out of date, and `count`, the number of elements that it has taken over from the sources.
//
// A revert's target has an *origin*: the shard that the aborted copy came from. Before its first write, the target
// *adopts* the origin's data by a rename. Readers do not adopt: they read that data where it is.
//
// Each script's first argument is its *flags*: `plain` if the origin is plain, and `frees` if the move frees its source.

/** Refuses if the shard has been closed, sealed or fenced. Defines data, gate, touched, count, isReverting and hasFlag(word). */
const OPEN_TARGET = `
local data, gate, touched, count = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
if redis.call('HEXISTS', gate, 'state') == 1 or isFence(data) then return reload() end
local isReverting = #KEYS > 4
local function hasFlag(word) return string.find(ARGV[1], word, 1, true) ~= nil end`;

/**
 * The head of a script that may write. During a revert it adopts the origin, and takes the number of elements that the
 * copy freed from the origin off `count`.
 */
const FOR_WRITING = `${FREEZE}${OPEN_TARGET}
if isReverting and freeze(KEYS[5], KEYS[6], KEYS[7], hasFlag('plain')) then
  if redis.call('EXISTS', KEYS[7]) == 1 then redis.call('RENAME', KEYS[7], data) end
  local freed = redis.call('HGET', KEYS[6], 'freed')
  if freed then redis.call('INCRBY', count, -freed) end
  redis.call('DEL', KEYS[6])
end`;

/** The head of a script that only reads. During a revert it points `data` at what FOR_WRITING would adopt. */
const FOR_READING = `${OPEN_TARGET}
if isReverting then
  local isLive = not hasFlag('plain') and not isFence(KEYS[5])
  local origin = isLive and KEYS[5] or KEYS[7]
  local isAdopted = not isLive and redis.call('HGET', KEYS[6], 'state') ~= 'frozen'
  if not isAdopted and redis.call('EXISTS', origin) == 1 then data = origin end
end`;

/** Defines n, fields and answers from ARGV, and isPending(i): whether the source's answer for a field still holds. */
const ANSWERS = `${STORING_ENTRIES}
local n = tonumber(ARGV[2])
local fields, answers = slice(3, 2 + n), slice(3 + n, 2 + 2 * n)
local wasTouched = redis.call('SMISMEMBER', touched, unpack(fields))
local function isPending(i) return wasTouched[i] == 0 and answers[i] ~= '' end`;

/**
 * Follows ANSWERS, and *settles* the fields: it applies each pending answer that has not been applied before. `count`
 * rises once for each, so the move is complete when the counts add up to what the sources hold.
 *
 * A revert that frees has every field to carry back, which is too many to mark. It applies an answer each time, and
 * counts only the change of length.
 */
const SETTLE = `
local frees, settled = hasFlag('frees'), 0
local lengthBefore = frees and redis.call(LENGTH, data)
for i, field in ipairs(fields) do
  if isPending(i) then
    local isNew = true
    if not isReverting then isNew = not fetch(data, { field })[1]
    elseif not frees then isNew = redis.call('SADD', touched, field) == 1 end
    if isNew then
      if answers[i] == '-' then redis.call(REMOVE, data, field) else storeEntry(data, field, answers[i]) end
      settled = settled + 1
    end
  end
end
if frees then settled = redis.call(LENGTH, data) - lengthBefore end
if settled ~= 0 then redis.call('INCRBY', count, settled) end`;

const USER_WRITE = `redis.call('SADD', touched, unpack(fields))
return userCommand(data, 3 + 2 * n)`;

const TALLY = `local freed = isReverting and redis.call('HGET', KEYS[6], 'freed') or 0
return { redis.call(LENGTH, data), (redis.call('GET', count) or 0) - freed, redis.call('SCARD', touched) }`;

/**
 * Reads some fields.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count; during a revert also the origin's 5 data, 6 gate, 7 frozen.
 * ARGV: 1 the flags, 2 n, 3… n fields and their n answers.
 * Reply: each field's value, or nil.
 */
export const read = typedScript(
  'reads',
  FOR_READING,
  ANSWERS,
  `local values = fetch(data, fields)
for i = 1, n do
  if isPending(i) then values[i] = answers[i] ~= '-' and valueIn(answers[i]) end
end
return values`,
);

/**
 * Runs a read-only command on some fields.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count; during a revert also the origin's 5 data, 6 gate, 7 frozen.
 * ARGV: 1 the flags, 2 n, 3… n fields, the command and what follows its key.
 * Reply: for each field 1 if it is touched, and otherwise 0; then the command's reply.
 */
export const reply = typedScript(
  'reads',
  FOR_READING,
  `return { redis.call('SMISMEMBER', touched, unpack(ARGV, 3, 2 + ARGV[2])), command(data, 3 + ARGV[2]) }`,
);

/**
 * Settles some fields, marks them as touched, and runs the user's command on them. `remove` is for a command that
 * adds nothing: as in Redis, it works when memory is full.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count; during a revert also the origin's 5 data, 6 gate, 7 frozen.
 * ARGV: 1 the flags, 2 n, 3… n fields, their n answers, the command and what follows its key.
 * Reply: the command's.
 */
export const write = typedScript('grows', FOR_WRITING, ANSWERS, SETTLE, USER_WRITE);
export const remove = typedScript('frees', FOR_WRITING, ANSWERS, SETTLE, USER_WRITE);

/**
 * Settles some fields. It is how a revert carries a batch back.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count, the origin's 5 data, 6 gate, 7 frozen.
 * ARGV: 1 the flags, 2 n, 3… n fields and their n answers.
 * Reply: nil.
 */
export const settle = typedScript('frees', FOR_WRITING, ANSWERS, SETTLE);

/** Stores the untouched fields that are missing, or that a revert finds out of date. Defines `stored` and `different`. */
const STORE_BATCH = `local n = tonumber(ARGV[2])
local fields = slice(3, 2 + n)
local current = fetch(data, fields)
local wasTouched = redis.call('EXISTS', touched) == 1 and redis.call('SMISMEMBER', touched, unpack(fields))
local missing, stored, different = {}, {}, 0
for i = 1, n do
  local value = ARGV[2 + n + i]
  if current[i] ~= value and not (wasTouched and wasTouched[i] == 1) then
    if not current[i] or isReverting then
      local place = #stored + 1
      stored[place] = i
      missing[2 * place - 1] = fields[i]
      missing[2 * place] = value
    elseif not same(current[i], value) then
      different = different + 1
    end
  end
end
if #stored > 0 then
  local before = redis.call(LENGTH, data)
  store(data, missing)
  redis.call('INCRBY', count, redis.call(LENGTH, data) - before)
end`;

const READ_BACK = `local now = fetch(data, fields)
for _, i in ipairs(stored) do
  if not same(now[i], ARGV[2 + n + i]) then different = different + 1 end
end`;

const BATCH_REPLY = 'return { #stored, different }';

/**
 * Copies a batch, or verifies it: it inserts the untouched fields that are missing, and compares the other untouched ones.
 * `carry` is for a batch that is about to be freed. It runs when memory is full, and reads back what it has stored.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count; during a revert also the origin's 5 data, 6 gate, 7 frozen.
 * ARGV: 1 the flags, 2 n, 3… n fields and their n values.
 * Reply: how many it stored, how many have another value.
 */
export const copy = typedScript('grows', FOR_WRITING, STORE_BATCH, BATCH_REPLY);
export const carry = typedScript('frees', FOR_WRITING, STORE_BATCH, READ_BACK, BATCH_REPLY);

/**
 * As `carry`, with entries in place of values.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count; during a revert also the origin's 5 data, 6 gate, 7 frozen.
 * ARGV: 1 the flags, 2 n, 3… n fields and their n entries.
 * Reply: how many it stored, how many have another entry.
 */
export const carryEntries = typedScript(
  'frees',
  FOR_WRITING,
  READING_ENTRIES,
  STORING_ENTRIES,
  `local fetch = entries
local function store(key, pairs)
  for i = 1, #pairs, 2 do storeEntry(key, pairs[i], pairs[i + 1]) end
end
-- A field with a deadline may have expired as it was stored.
same = function(found, entry) return found == entry or (not found and string.sub(entry, 1, 1) == '@') end`,
  STORE_BATCH,
  READ_BACK,
  BATCH_REPLY,
);

/**
 * A shard's counts. During a revert the first adopts the origin, and the second does not.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count; during a revert also the origin's 5 data, 6 gate, 7 frozen.
 * ARGV: 1 the flags.
 * Reply: the length of data, the count, the size of touched.
 */
export const tally = typedScript('frees', FOR_WRITING, TALLY);
export const peekTally = typedScript('reads', FOR_READING, TALLY);

/**
 * Runs a read-only command on a shard.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count; during a revert also the origin's 5 data, 6 gate, 7 frozen.
 * ARGV: 1 the flags, 2 'DATA' or 'TOUCHED', for the key to run it on, 3 the command, 4… what follows its key.
 * Reply: the command's.
 */
export const query = typedScript(
  'reads',
  FOR_READING,
  `return command(ARGV[2] == 'DATA' and data or touched, 3)`,
);

/**
 * During a revert: the length that a shard would have if all its fields had been carried back.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count, the origin's 5 data, 6 gate, 7 frozen.
 * ARGV: 1 the flags, 2 n, 3… n fields that were added during the aborted copy, then those that were deleted.
 * Reply: that length.
 */
export const revertedLength = typedScript(
  'reads',
  FOR_READING,
  `local length = redis.call(LENGTH, data)
local lastAdded = 2 + ARGV[2]
for i = 3, #ARGV do
  if redis.call('SISMEMBER', touched, ARGV[i]) == 0 then length = length + (i <= lastAdded and 1 or -1) end
end
return length`,
);
