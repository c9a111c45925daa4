import { KIND_OF, OBJECT_MARKER } from '../../layout/kinds';
import { ONCE } from '../../layout/once';
import { defineScript } from '../../redis/script';

export const MAX_OLD_HASH_FIELDS = 10_000;
/** Starts the digest of a hash with per-field TTLs, so that one which gains such a TTL has changed. */
export const FIELD_TTLS = 'ttl ';

/**
 * A split object's own key is a list, which fails both GET and HGETALL: its marker, then its old form.
 * An object's form is that marker, or else the key's kind. No object is an integer, and every counter is.
 */
const FORM = `${KIND_OF}
local key = KEYS[1]
local form, marker = kindOf(key)
local isSplit = form == 'split object'
if isSplit then form = marker end
if form == 'string' and string.match(redis.call('GETRANGE', key, 0, 31), '^%-?%d+$') then form = 'counter' end`;

/**
 * The cold part notes the deadline with which the object was listed in the index, or -1.
 * Defines noteListed(cold, deadline), and isOutOfStep(cold): the object has another deadline by now, is not listed,
 * or has parts to which an earlier release gave its TTL.
 */
const IN_STEP = `
local function listedNote(deadline) return string.format('listed %.0f', deadline) end
local function noteListed(cold, deadline)
  if redis.call('EXISTS', cold) == 1 then redis.call('HSET', cold, '', listedNote(deadline)) end
end
local function isOutOfStep(cold)
  local note = redis.call('HGET', cold, '')
  return note and (note ~= listedNote(redis.call('PEXPIRETIME', KEYS[1])) or redis.call('PEXPIRETIME', cold) >= 0)
end`;

const CONTENTS = `
local function contents(firstPart, lastPart)
  if form == 'string' then return { redis.call('GET', key) } end
  if form == 'hash' then return { redis.call('HGETALL', key) } end
  local parts = {}
  for i = firstPart, isSplit and lastPart or 0 do parts[#parts + 1] = redis.call('HGETALL', KEYS[i]) end
  return parts
end
-- Servers before Redis 7.4 and Valkey 9 have neither such TTLs nor the command.
local function hasFieldTtls()
  local fields = form == 'hash' and redis.call('HKEYS', key) or {}
  for i = 1, #fields, 1000 do
    local last = math.min(i + 999, #fields)
    local times = redis.pcall('HPEXPIRETIME', key, 'FIELDS', last - i + 1, unpack(fields, i, last))
    if times.err and string.find(times.err, 'nknown') then return false elseif times.err then error(times) end
    for _, time in ipairs(times) do if time >= 0 then return true end end
  end
  return false
end
local function digestOf(found) return (hasFieldTtls() and '${FIELD_TTLS}' or '') .. redis.sha1hex(cjson.encode(found)) end
local function isTooBig() return form == 'hash' and redis.call('HLEN', key) > ${MAX_OLD_HASH_FIELDS} end`;

/**
 * KEYS: the object, its parts.  ARGV: the expected marker, '1' for a digest.
 * Reply: the form; then, unless it is another marker: contents, 1 if parts were left behind, 1 if they are out of step, digest, old form.
 */
export const readAll = defineScript(
  'reads',
  FORM,
  IN_STEP,
  CONTENTS,
  `if isSplit and form ~= ARGV[1] then return { form } end
if isTooBig() then return { 'hash of over ${MAX_OLD_HASH_FIELDS} fields' } end
local found = contents(2, #KEYS)
local hasOrphans = not isSplit and redis.call('EXISTS', KEYS[#KEYS]) == 1
return { isSplit and 1 or form, found, hasOrphans, isSplit and isOutOfStep(KEYS[#KEYS]), ARGV[2] == '1' and digestOf(found), isSplit and redis.call('LINDEX', key, 1) }`,
);

/**
 * KEYS: the object, the parts that hold the fields, the cold part.  ARGV: the expected marker, n, n names in a part, n in an old hash.
 * Reply: as readAll, but a hash gives only those fields' values, and a part first says whether it exists.
 */
export const readSome = defineScript(
  'reads',
  IN_STEP,
  `local n = tonumber(ARGV[2])
if redis.pcall('LINDEX', KEYS[1], 0) == ARGV[1] then
  local parts = {}
  for i = 2, #KEYS - 1 do parts[i - 1] = redis.call('HMGET', KEYS[i], '', unpack(ARGV, 3, 2 + n)) end
  return { 1, parts, false, isOutOfStep(KEYS[#KEYS]) }
end`,
  FORM,
  `if isSplit then return { form } end
local found = form == 'string' and redis.call('GET', key) or form == 'hash' and redis.call('HMGET', key, unpack(ARGV, 3 + n))
return { form, { found }, redis.call('EXISTS', KEYS[2]) == 1 }`,
);

/**
 * Runs a list of commands, if the object is as expected. They were built for that form, so none can fail.
 * KEYS: the object, its hold, its parts, the cold part, the once record.
 * ARGV: two acceptable forms, a digest or '', '1' to pass a hold, '1' to keep the TTL, a result to remember or '',
 *   then per command: key index, condition, n, n words; then those of ONCE.
 *   The word NOTE notes a part's own deadline, which 0.2.0 needs, and LISTED says that the caller has listed the object.
 * Reply: 'done', the result and 1 if the object is out of step; 'held', 'missing' and a key index, or 'changed' and the form.
 */
const WRITE = [
  FORM,
  IN_STEP,
  CONTENTS,
  ONCE,
  `local function storedParts()
  local count = 1
  for _ in pairs(isSplit and cjson.decode(string.sub(form, ${OBJECT_MARKER.length + 1})).parts or {}) do count = count + 1 end
  return count
end
if earlier then return { 'done', earlier } end
if ARGV[4] ~= '1' and redis.call('EXISTS', KEYS[2]) == 1 then return { 'held' } end
if form ~= ARGV[1] and form ~= ARGV[2] then return { 'changed', form } end
if ARGV[3] ~= '' and (isTooBig() or digestOf(contents(3, 2 + storedParts())) ~= ARGV[3]) then return { 'changed', form } end

local commands, at = {}, 7
while at <= #ARGV - 2 do
  local target, condition, size = KEYS[tonumber(ARGV[at])], ARGV[at + 1], tonumber(ARGV[at + 2])
  local isMissing = condition ~= '' and redis.call('EXISTS', target) == 0
  if isMissing and condition == 'REQUIRED' then return { 'missing', ARGV[at] } end
  if isMissing or condition ~= 'IF MISSING' then commands[#commands + 1] = { ARGV[at + 3], target, unpack(ARGV, at + 4, at + 2 + size) } end
  at = at + 3 + size
end

local cold, before, isListed = KEYS[#KEYS - 1], redis.call('PEXPIRETIME', key), false
for _, command in ipairs(commands) do
  if command[1] == 'LISTED' then isListed = true
  elseif command[1] == 'NOTE' then redis.call('HSET', command[2], '', string.format('%.0f', redis.call('PEXPIRETIME', command[2])))
  else redis.call(unpack(command)) end
end
if ARGV[5] == '1' and before >= 0 then redis.call('PEXPIREAT', key, string.format('%.0f', before)) end
local after = redis.call('PEXPIRETIME', key)
-- A renewal needs no new entry: the collector moves the old one on.
local isRenewal = before >= 0 and after > before and redis.call('HGET', cold, '') == listedNote(before)
if isListed or isRenewal then noteListed(cold, after) end
return { 'done', ARGV[6] ~= '' and remember(ARGV[6]), isOutOfStep(cold) }`,
];
export const write = defineScript('grows', ...WRITE);
export const remove = defineScript('frees', ...WRITE);

/**
 * KEYS: the object, its hold, the hash that has the field, the cold part, the once record.
 * ARGV: the expected form, the field, the amount, the floor or '', then those of ONCE.
 * Reply: as write, or 'not a number', 'too large', or 'below' and the present value.
 */
export const increment = defineScript(
  'grows',
  FORM,
  IN_STEP,
  ONCE,
  `if earlier then return { string.find(earlier, '<') and 'below' or 'done', (string.gsub(earlier, '<', '')) } end
if redis.call('EXISTS', KEYS[2]) == 1 then return { 'held' } end
if form ~= ARGV[1] then return { 'changed', form } end
if redis.call('EXISTS', KEYS[3]) == 0 then return { 'missing', 3 } end

local mark, digits = string.match(redis.call('HGET', KEYS[3], ARGV[2]) or '0', '^(~?)(%-?%d[%d.eE+-]*)$')
local before, amount = tonumber(digits or ''), tonumber(ARGV[3])
if not before or (mark ~= '' and not isSplit) then return { 'not a number' } end
local after = before + amount
if math.max(math.abs(before), math.abs(after)) >= 2 ^ 53 then return { 'too large' } end
if ARGV[4] ~= '' and amount < 0 and after < tonumber(ARGV[4]) then
  -- Or its resend would come after later increments.
  remember('<' .. digits)
  return { 'below', digits }
end

local text = string.format('%.0f', after + 0)
for precision = 15, 17 do
  if tonumber(text) ~= after then text = string.format('%.' .. precision .. 'g', after) end
end
redis.call('HSET', KEYS[3], ARGV[2], mark .. text)
return { 'done', remember(text), isSplit and isOutOfStep(KEYS[4]) }`,
);

/**
 * Notes that the object is listed, and takes the object's TTL off its parts, where an earlier release put it.
 * A part's own deadline is in its note. One that 0.1.0 wrote has none, and keeps the TTL that it has.
 * KEYS: 1 the object, then its parts, the cold one last.
 * ARGV: 1 the deadline with which it was listed, then for each part '1' if it has a TTL of its own.
 */
export const bringIntoStep = defineScript(
  'frees',
  FORM,
  IN_STEP,
  `if not isSplit then return end
local shared = redis.call('PEXPIRETIME', KEYS[#KEYS])
for i = 2, #KEYS do
  local own = tonumber(redis.call('HGET', KEYS[i], '') or '')
  local hasObjectsTtl = ARGV[i] ~= '1' and redis.call('PEXPIRETIME', KEYS[i]) == shared
  if own and own >= 0 then redis.call('PEXPIREAT', KEYS[i], string.format('%.0f', own))
  elseif own or hasObjectsTtl then redis.call('PERSIST', KEYS[i]) end
end
noteListed(KEYS[#KEYS], ARGV[1])`,
);

/** Removes the parts of an object that is gone.  KEYS: 1 the object, then parts.  Reply: how many, or nil if it exists. */
export const sweep = defineScript(
  'frees',
  FORM,
  `return not isSplit and redis.call('UNLINK', unpack(KEYS, 2))`,
);

/** KEYS: the object, its cold part.  Reply: its form, its PTTL, and 1 if the parts are out of step. */
export const timeLeft = defineScript(
  'reads',
  FORM,
  IN_STEP,
  `return { form, redis.call('PTTL', key), isSplit and isOutOfStep(KEYS[2]) }`,
);

/** KEYS: the object, a part.  Reply: what is left of the part's own TTL, or a negative number if it has none. */
export const ownTimeLeft = defineScript(
  'reads',
  `local deadline = redis.call('PEXPIRETIME', KEYS[2])
local own = tonumber(redis.call('HGET', KEYS[2], '') or '') or deadline == redis.call('PEXPIRETIME', KEYS[1]) and -1 or deadline
return own < 0 and -1 or own - deadline + redis.call('PTTL', KEYS[2])`,
);

/** KEYS: 1 the object.  Reply: if it is split, its marker and its PEXPIRETIME. */
export const marker = defineScript(
  'reads',
  FORM,
  `return isSplit and { form, redis.call('PEXPIRETIME', key) }`,
);
