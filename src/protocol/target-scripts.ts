import { FREEZE, typedScript } from './lua';

/**
 * The head of every script on a target. Defines data, touched, count and isReverting.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count; when reverting, also the origin's 5 data, 6 gate and 7 frozen.
 * ARGV: 1 '1' if the origin is plain.
 */
const TARGET = `${FREEZE}
local data, gate, touched, count = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
if redis.call('HEXISTS', gate, 'state') == 1 or isFence(data) then return reload() end

local isReverting = #KEYS > 4
if isReverting and freeze(KEYS[5], KEYS[6], KEYS[7], ARGV[1] == '1') then
  if redis.call('EXISTS', KEYS[7]) == 1 then redis.call('RENAME', KEYS[7], data) end
  redis.call('DEL', KEYS[6])
end`;

/**
 * Defines n, fields, answers and isPending(i): the source's answer is still the truth.
 * ARGV: then n, n fields, n answers.
 */
const ANSWERS = `
local n = tonumber(ARGV[2])
local fields, answers = slice(3, 2 + n), slice(3 + n, 2 + 2 * n)
local wasTouched = redis.call('SMISMEMBER', touched, unpack(fields))
local function isPending(i) return wasTouched[i] == 0 and answers[i] ~= '' end`;

/** Follows ANSWERS, and carries pending ones over. Count rises once per source element, which is what Verify adds up. */
const SETTLE = `
local settled = 0
for i, field in ipairs(fields) do
  if isPending(i) then
    local isNew
    if isReverting then isNew = redis.call('SADD', touched, field) == 1
    else isNew = not fetch(data, { field })[1] end
    if isNew then
      if answers[i] == '-' then redis.call(REMOVE, data, field) else store(data, { field, string.sub(answers[i], 2) }) end
      settled = settled + 1
    end
  end
end
if settled > 0 then redis.call('INCRBY', count, settled) end`;

/** Reply: each field's value, or nil. */
export const read = typedScript(
  'frees',
  TARGET,
  ANSWERS,
  `local values = fetch(data, fields)
for i = 1, n do
  if isPending(i) then values[i] = answers[i] ~= '-' and string.sub(answers[i], 2) end
end
return values`,
);

/** ARGV: then the user's command and what follows its key.  Reply: the command's. */
const WRITE = [
  TARGET,
  ANSWERS,
  SETTLE,
  `redis.call('SADD', touched, unpack(fields))
return userCommand(data, 3 + 2 * n)`,
];
export const write = typedScript('grows', ...WRITE);
/** As in Redis, a removal works when memory is full. */
export const remove = typedScript('frees', ...WRITE);

/** The copy batch of a revert. */
export const settle = typedScript('frees', TARGET, ANSWERS, SETTLE);

/**
 * The copy batch of a forward move, and its verification.
 * ARGV: then n, n fields, n values.  Reply: how many were missing, how many hold another value.
 */
export const copy = typedScript(
  'grows',
  TARGET,
  `local n = tonumber(ARGV[2])
local fields = slice(3, 2 + n)
local current = fetch(data, fields)
local wasTouched = redis.call('EXISTS', touched) == 1 and redis.call('SMISMEMBER', touched, unpack(fields))
local missing, size, different = {}, 0, 0
for i = 1, n do
  local value = ARGV[2 + n + i]
  if current[i] ~= value and not (wasTouched and wasTouched[i] == 1) then
    if not current[i] then missing[size + 1], missing[size + 2], size = fields[i], value, size + 2
    elseif not same(current[i], value) then different = different + 1 end
  end
end
if size > 0 then
  local before = redis.call(LENGTH, data)
  store(data, missing)
  redis.call('INCRBY', count, redis.call(LENGTH, data) - before)
end
return { size / 2, different }`,
);

/** Reply: the length of data, count, the size of touched. */
export const tally = typedScript(
  'frees',
  TARGET,
  `return { redis.call(LENGTH, data), redis.call('GET', count) or 0, redis.call('SCARD', touched) }`,
);

/** ARGV: then 'DATA' or 'TOUCHED', a read-only command and what follows its key.  Reply: the command's. */
export const query = typedScript('frees', TARGET, `return command(ARGV[2] == 'DATA' and data or touched, 3)`);
