import { KIND_OF, OBJECT_MARKER } from '../../layout/kinds';
import { ONCE } from '../../layout/once';
import { defineScript } from '../../redis/script';

// A split object's own key is a list, so that old code's GET and HGETALL both fail on it. The list holds the marker,
// which names the parts, and then the object's old form. Each part is a hash in the same slot.
//
// The field with the empty name is a part's *note*. In a part with a TTL of its own it holds that deadline. In the cold
// part it holds the deadline with which the object is listed in the collector's index.

const MAX_OLD_HASH_FIELDS = 10_000;
/** Starts the digest of a hash with per-field TTLs, so that one which gains such a TTL has changed. */
export const FIELD_TTLS = 'ttl ';

/**
 * Defines `key`, `isSplit` and `form`, which is a split object's marker, or else the key's kind.
 * A string that is an integer cannot be an object, and is called a 'counter'.
 * KEYS: 1 the object.
 */
const FORM = `${KIND_OF}
local key = KEYS[1]
local form, marker = kindOf(key)
local isSplit = form == 'split object'
if isSplit then form = marker end
if form == 'string' and string.match(redis.call('GETRANGE', key, 0, 31), '^%-?%d+$') then form = 'counter' end`;

/**
 * Defines listedNote(deadline), the text of the cold part's note, and isOutOfStep(cold). An object is *out of step* if it
 * is not listed with the deadline that it has now, or if an earlier release has given its TTL to its parts.
 * KEYS: 1 the object.
 */
const IN_STEP = `
local function listedNote(deadline) return string.format('listed %.0f', deadline) end
local function isOutOfStep(cold)
  local note = redis.call('HGET', cold, '')
  if not note then return false end
  return note ~= listedNote(redis.call('PEXPIRETIME', KEYS[1])) or redis.call('PEXPIRETIME', cold) >= 0
end`;

/** Defines noteListed(cold, deadline). Needs IN_STEP. */
const NOTE_LISTED = `
local function noteListed(cold, deadline)
  if redis.call('EXISTS', cold) == 1 then redis.call('HSET', cold, '', listedNote(deadline)) end
end`;

/**
 * Defines contents(firstPart, lastPart), which reads the whole object from the parts at those indexes of KEYS, and
 * isTooBig(). Needs FORM.
 */
const CONTENTS = `
local function contents(firstPart, lastPart)
  if form == 'string' then return { redis.call('GET', key) } end
  if form == 'hash' then return { redis.call('HGETALL', key) } end
  if not isSplit then return {} end
  local parts = {}
  for i = firstPart, lastPart do parts[#parts + 1] = redis.call('HGETALL', KEYS[i]) end
  return parts
end
local function isTooBig() return form == 'hash' and redis.call('HLEN', key) > ${MAX_OLD_HASH_FIELDS} end`;

/**
 * Defines digestOf(found), for what `contents` gave. Needs FORM.
 * Servers before Redis 7.4 and Valkey 9 answer HPEXPIRETIME with "unknown command", and have no TTLs on fields.
 */
const DIGEST = `
local function hasFieldTtls()
  if form ~= 'hash' then return false end
  local fields = redis.call('HKEYS', key)
  for first = 1, #fields, 1000 do
    local last = math.min(first + 999, #fields)
    local times = redis.pcall('HPEXPIRETIME', key, 'FIELDS', last - first + 1, unpack(fields, first, last))
    if times.err and string.find(times.err, 'nknown') then return false end
    if times.err then error(times) end
    for _, time in ipairs(times) do
      if time ~= -1 then return true end
    end
  end
  return false
end
local function digestOf(found)
  return (hasFieldTtls() and '${FIELD_TTLS}' or '') .. redis.sha1hex(cjson.encode(found))
end`;

/**
 * Reads a whole object, in any form.
 * KEYS: 1 the object, from 2 the parts of the expected partition, the cold one last.
 * ARGV: 1 the expected marker, 2 '1' for a digest.
 * Reply: the form, or 1 for the expected marker. Then, unless it is another marker or too big a hash: the contents,
 *   1 if parts were left behind, 1 if it is out of step, the digest, and a split object's old form.
 */
export const readAll = defineScript(
  'reads',
  FORM,
  IN_STEP,
  CONTENTS,
  DIGEST,
  `if isSplit and form ~= ARGV[1] then return { form } end
if isTooBig() then return { 'hash of over ${MAX_OLD_HASH_FIELDS} fields' } end
local cold = KEYS[#KEYS]
local found = contents(2, #KEYS)
local digest = ARGV[2] == '1' and digestOf(found)
if isSplit then return { 1, found, false, isOutOfStep(cold), digest, redis.call('LINDEX', key, 1) } end
local hasOrphans = redis.call('EXISTS', cold) == 1
return { form, found, hasOrphans, false, digest }`,
);

/**
 * Reads some fields. The usual case, an object with the expected marker, comes first and skips the work of FORM.
 * KEYS: 1 the object, from 2 the parts that hold the fields, last the cold part.
 * ARGV: 1 the expected marker, 2 the number of fields, from 3 their names in a part, then their names in an old hash.
 * Reply: the first four items of readAll's. A hash gives only those fields' values. A part gives its note, which is nil
 *   if the part is gone, and then the values.
 */
export const readSome = defineScript(
  'reads',
  IN_STEP,
  `local count = tonumber(ARGV[2])
if redis.pcall('LINDEX', KEYS[1], 0) == ARGV[1] then
  local parts = {}
  for i = 2, #KEYS - 1 do parts[i - 1] = redis.call('HMGET', KEYS[i], '', unpack(ARGV, 3, 2 + count)) end
  return { 1, parts, false, isOutOfStep(KEYS[#KEYS]) }
end`,
  FORM,
  `if isSplit then return { form } end
local found = false
if form == 'string' then found = redis.call('GET', key) end
if form == 'hash' then found = redis.call('HMGET', key, unpack(ARGV, 3 + count)) end
local hasOrphans = redis.call('EXISTS', KEYS[2]) == 1
return { form, { found }, hasOrphans }`,
);

/** The first step of WRITE: it ends the script unless the object is as the caller expects. */
const IF_AS_EXPECTED = `
local expected, alsoExpected, digest, passesHold, keepsTtl, result = unpack(ARGV, 1, 6)
if earlier then return { 'done', earlier } end
if passesHold ~= '1' and redis.call('EXISTS', KEYS[2]) == 1 then return { 'held' } end
if form ~= expected and form ~= alsoExpected then return { 'changed', form } end
if digest ~= '' then
  local namedParts = isSplit and cjson.decode(string.sub(form, ${OBJECT_MARKER.length + 1})).parts or {}
  local lastPart = 3
  for _ in pairs(namedParts) do lastPart = lastPart + 1 end
  if isTooBig() or digestOf(contents(3, lastPart)) ~= digest then return { 'changed', form } end
end`;

/** The second step of WRITE: it defines `commands`. All conditions are checked here, before any command has run. */
const CHOOSE_COMMANDS = `
local commands = {}
local at = 7
while at <= #ARGV - 2 do
  local keyIndex, condition, wordCount, name = unpack(ARGV, at, at + 3)
  local target = KEYS[tonumber(keyIndex)]
  local lastWord = at + 2 + wordCount
  local isMissing = condition ~= '' and redis.call('EXISTS', target) == 0
  if isMissing and condition == 'REQUIRED' then return { 'missing', keyIndex } end
  if isMissing or condition ~= 'IF MISSING' then
    commands[#commands + 1] = { name, target, unpack(ARGV, at + 4, lastWord) }
  end
  at = lastWord + 1
end`;

/**
 * The last step of WRITE: it runs the commands. If they only extend the object's TTL, the object stays in step and
 * needs no new entry in the index. The collector puts the old entry off when it falls due.
 */
const RUN_COMMANDS = `
local cold = KEYS[#KEYS - 1]
local before = redis.call('PEXPIRETIME', key)
local isListed = false
for _, command in ipairs(commands) do
  local name, target = command[1], command[2]
  if name == 'LISTED' then
    isListed = true
  elseif name == 'NOTE' then
    redis.call('HSET', target, '', string.format('%.0f', redis.call('PEXPIRETIME', target)))
  else
    redis.call(unpack(command))
  end
end
if keepsTtl == '1' and before >= 0 then redis.call('PEXPIREAT', key, string.format('%.0f', before)) end
local after = redis.call('PEXPIRETIME', key)
local isRenewal = before >= 0 and after > before and redis.call('HGET', cold, '') == listedNote(before)
if isListed or isRenewal then noteListed(cold, after) end
return { 'done', result ~= '' and remember(result), isOutOfStep(cold) }`;

/**
 * Runs a list of commands, if the object is as expected. They were built for that form, so none can fail.
 * Two commands are the script's own. NOTE writes a part's deadline into its note, which 0.2.0 needs. LISTED notes that
 * the caller has listed the object.
 *
 * KEYS: 1 the object, 2 its hold, from 3 its stored parts in order and any others that the commands name, then the cold
 *   part, last that of ONCE.
 * ARGV: 1 and 2 the acceptable forms, 3 the digest that it must have or '', 4 '1' to pass a hold, 5 '1' to keep the TTL,
 *   6 a result to remember or '', from 7 the commands, last the two of ONCE. A command is an index of KEYS, a condition
 *   or '', a number of words, and those words.
 * Reply: 'done', the result, and 1 if the object is out of step; or 'held'; or 'missing' and an index of KEYS; or
 *   'changed' and the form.
 */
const WRITE = [
  FORM,
  IN_STEP,
  NOTE_LISTED,
  CONTENTS,
  DIGEST,
  ONCE,
  IF_AS_EXPECTED,
  CHOOSE_COMMANDS,
  RUN_COMMANDS,
];
export const write = defineScript('grows', ...WRITE);
/** The same, for commands that need no memory. It runs on a full server too. */
export const remove = defineScript('frees', ...WRITE);

/**
 * Adds to a number in a part or an old hash. A part's value keeps its UNTYPED mark, if it has one. The sum is written
 * with the fewest digits that give it back. The `+ 0` in the script turns -0 into 0.
 *
 * ONCE also remembers a decrease that the floor stopped, as '<' and the value. Otherwise a resend of that call could
 * succeed after later increments.
 *
 * KEYS: 1 the object, 2 its hold, 3 the hash that has the field, 4 the cold part, 5 that of ONCE.
 * ARGV: 1 the expected form, 2 the field, 3 the amount, 4 the floor or '', 5 and 6 those of ONCE.
 * Reply: as WRITE's, with the new value as the result; or 'not a number'; or 'too large'; or 'below' and the value.
 */
export const increment = defineScript(
  'grows',
  FORM,
  IN_STEP,
  ONCE,
  `local hold, hash, cold = unpack(KEYS, 2, 4)
local expected, field, amount, floor = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
if earlier and string.sub(earlier, 1, 1) == '<' then return { 'below', string.sub(earlier, 2) } end
if earlier then return { 'done', earlier } end
if redis.call('EXISTS', hold) == 1 then return { 'held' } end
if form ~= expected then return { 'changed', form } end
if redis.call('EXISTS', hash) == 0 then return { 'missing', 3 } end

local stored = redis.call('HGET', hash, field) or '0'
local mark, digits = string.match(stored, '^(~?)(%-?%d[%d.eE+-]*)$')
local before = tonumber(digits or '')
if not before or (mark ~= '' and not isSplit) then return { 'not a number' } end
local after = before + amount
if math.max(math.abs(before), math.abs(after)) >= 2 ^ 53 then return { 'too large' } end
if floor and amount < 0 and after < floor then
  remember('<' .. digits)
  return { 'below', digits }
end

local text = string.format('%.0f', after + 0)
for precision = 15, 17 do
  if tonumber(text) ~= after then text = string.format('%.' .. precision .. 'g', after) end
end
redis.call('HSET', hash, field, mark .. text)
return { 'done', remember(text), isSplit and isOutOfStep(cold) }`,
);

/**
 * Notes that the object is listed, and takes the object's TTL off its parts, where an earlier release put it.
 * A part's own deadline is in its note. One that 0.1.0 wrote has none, and keeps the TTL that it has.
 * KEYS: 1 the object, from 2 its parts, the cold one last.
 * ARGV: 1 the deadline with which it was listed or -1, from 2 for each part '1' if it is to have a TTL of its own.
 * Reply: nil.
 */
export const bringIntoStep = defineScript(
  'frees',
  FORM,
  IN_STEP,
  NOTE_LISTED,
  `if not isSplit then return end
local cold = KEYS[#KEYS]
local sharedDeadline = redis.call('PEXPIRETIME', cold)
for i = 2, #KEYS do
  local part = KEYS[i]
  local ownDeadline = tonumber(redis.call('HGET', part, '') or '')
  local hasObjectsTtl = ARGV[i] ~= '1' and redis.call('PEXPIRETIME', part) == sharedDeadline
  if ownDeadline and ownDeadline >= 0 then
    redis.call('PEXPIREAT', part, string.format('%.0f', ownDeadline))
  elseif ownDeadline or hasObjectsTtl then
    redis.call('PERSIST', part)
  end
end
noteListed(cold, ARGV[1])`,
);

/**
 * Removes parts that were left behind.
 * KEYS: 1 the object, from 2 parts.  Reply: how many it removed, or nil if the object is split and so needs them.
 */
export const sweep = defineScript(
  'frees',
  FORM,
  `return not isSplit and redis.call('UNLINK', unpack(KEYS, 2))`,
);

/** KEYS: 1 the object, 2 its cold part.  Reply: its form, its PTTL, and 1 if it is out of step. */
export const timeLeft = defineScript(
  'reads',
  FORM,
  IN_STEP,
  `return { form, redis.call('PTTL', key), isSplit and isOutOfStep(KEYS[2]) }`,
);

/**
 * Tells what is left of a part's own TTL. If the note has no deadline, the part's TTL counts unless it is the object's.
 * KEYS: 1 the object, 2 a part.  Reply: milliseconds, or a negative number if the part has no TTL of its own.
 */
export const ownTimeLeft = defineScript(
  'reads',
  `local object, part = KEYS[1], KEYS[2]
local deadline = redis.call('PEXPIRETIME', part)
local ownDeadline = tonumber(redis.call('HGET', part, '') or '')
if not ownDeadline and deadline ~= redis.call('PEXPIRETIME', object) then ownDeadline = deadline end
if not ownDeadline or ownDeadline < 0 then return -1 end
local now = deadline - redis.call('PTTL', part)
return ownDeadline - now`,
);

/** KEYS: 1 the object.  Reply: its marker and its PEXPIRETIME, or nil if it is not split. */
export const readMarker = defineScript(
  'reads',
  FORM,
  `return isSplit and { form, redis.call('PEXPIRETIME', key) }`,
);
