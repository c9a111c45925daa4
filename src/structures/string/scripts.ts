import { KIND_OF } from '../../layout/kinds';
import { ONCE } from '../../layout/once';
import { defineScript } from '../../redis/script';

/**
 * A chunked string's own key is a list, on which GET fails, holding a pointer to its chunks. The registry is
 * a copy of that pointer, by which the chunks are still found once the key is gone. Only the key has a TTL.
 * KEYS: the key, the registry.
 */
const HEAD = `${KIND_OF}
local key, registry = KEYS[1], KEYS[2]
local registered, form, pointer = redis.call('GET', registry), kindOf(key)
if form == 'chunked string' then form = pointer end
local function deadlineOf(name) return string.format('%.0f', redis.call('PEXPIRETIME', name)) end
local function setDeadline(name, deadline)
  if tonumber(deadline) < 0 then redis.call('PERSIST', name) else redis.call('PEXPIREAT', name, deadline) end
end
local function point(text, deadline)
  redis.call('UNLINK', key)
  redis.call('RPUSH', key, text)
  redis.call('SET', registry, text)
  setDeadline(key, deadline)
end`;

/**
 * KEYS: then the merging flag, and the record that a counter of this name would have.  ARGV: '1' for a plain string's value.
 * Reply: the pointer or the key's kind, the registry, 1 if merging, a plain string's length and value, 1 if an
 * earlier release has given the chunks a TTL, the key's PEXPIRETIME.
 */
export const readState = defineScript(
  'reads',
  HEAD,
  `local isPlain = form == 'string'
if isPlain and redis.call('EXISTS', KEYS[4]) == 1 and tonumber(redis.call('GETRANGE', key, 0, 31)) then
  return { 'counter', registered }
end
return { form, registered, redis.call('EXISTS', KEYS[3]), isPlain and redis.call('STRLEN', key), isPlain and ARGV[1] == '1' and redis.call('GET', key),
  form == pointer and deadlineOf(registry) ~= '-1', deadlineOf(key) }`,
);

/** Takes the TTL off the chunks.  KEYS: then the chunks.  ARGV: 1 the pointer. */
export const keepChunks = defineScript(
  'frees',
  HEAD,
  `if form ~= ARGV[1] then return end
redis.call('SET', registry, form)
for i = 3, #KEYS do redis.call('PERSIST', KEYS[i]) end`,
);

/**
 * Replaces the value in one step: new chunks lose their short TTL, and old ones go, after a while if they have a reader.
 * KEYS: then the old version's pin, its chunks, the new keys and the once record.
 * ARGV: the expected form and registry, the number of old chunks, a TTL or 'KEEP' or '', then the new pointer or
 * 'PLAIN', 'NOTHING' or 'SWEEP' (which leaves the key itself alone), then those of ONCE.
 * Reply: 1; 0 if the key has changed; -1 if a new key has expired.
 */
export const commit = defineScript(
  'frees',
  HEAD,
  ONCE,
  `if earlier then return 1 end
if form ~= ARGV[1] or (registered or '') ~= ARGV[2] then return 0 end
local firstNew, lastNew = 4 + ARGV[3], #KEYS - 1
for i = firstNew, lastNew do if redis.call('EXISTS', KEYS[i]) == 0 then return -1 end end
remember('')

local deadline, pinnedFor = ARGV[4] == 'KEEP' and deadlineOf(key) or '-1', redis.call('PTTL', KEYS[3])
for i = 4, firstNew - 1 do
  if pinnedFor > 0 then redis.call('PEXPIRE', KEYS[i], pinnedFor) else redis.call('UNLINK', KEYS[i]) end
end
redis.call('UNLINK', registry)
if ARGV[5] == 'SWEEP' then return 1 end
redis.call('UNLINK', key)
if ARGV[5] == 'NOTHING' then return 1 end
if ARGV[5] == 'PLAIN' then redis.call('RENAME', KEYS[firstNew], key) else point(ARGV[5], '-1') end
if tonumber(ARGV[4]) then redis.call('PEXPIRE', key, ARGV[4]) else setDeadline(key, deadline) end
for i = firstNew, lastNew do redis.call('PERSIST', KEYS[i]) end
return 1`,
);

/**
 * Makes a plain string the single chunk of a version, so that it can be read in pieces without changing.
 * KEYS: then that chunk.  ARGV: the pointer, with SIZE for its length.  Reply: 1, or 0 if the key has changed.
 */
export const adopt = defineScript(
  'frees',
  HEAD,
  `if form ~= 'string' or registered then return 0 end
local deadline, size = deadlineOf(key), redis.call('STRLEN', key)
redis.call('RENAME', key, KEYS[3])
redis.call('PERSIST', KEYS[3])
point((string.gsub(ARGV[1], '"SIZE"', size)), deadline)
return 1`,
);

/**
 * The present version's chunks have no TTL, and are left alone.
 * KEYS: the key, the set of the version's readers, its chunks.  ARGV: the chunks' id, a reader or '', milliseconds.
 */
const VERSION = `
local pointer = redis.pcall('LINDEX', KEYS[1], 0)
local isPresent = type(pointer) == 'string' and string.find(pointer, '"id":"' .. ARGV[1] .. '"', 1, true)`;

export const keepAlive = defineScript(
  'frees',
  VERSION,
  `if ARGV[2] ~= '' then redis.call('SADD', KEYS[2], ARGV[2]) end
redis.call('PEXPIRE', KEYS[2], ARGV[3])
for i = 3, isPresent and 0 or #KEYS do redis.call('PEXPIRE', KEYS[i], ARGV[3], 'GT') end`,
);

/** The last reader of a replaced version frees it, as does a writer that did not commit its own. */
export const release = defineScript(
  'frees',
  VERSION,
  `redis.call('SREM', KEYS[2], ARGV[2])
if #KEYS > 2 and not isPresent and redis.call('EXISTS', KEYS[2]) == 0 then redis.call('UNLINK', unpack(KEYS, 3)) end`,
);

/**
 * Adds a piece to a plain string under construction. It is safe to repeat.
 * KEYS: that string.  ARGV: the offset, the piece, a TTL.  Reply: 1, or 0 if the string has expired.
 */
export const append = defineScript(
  'grows',
  `local length = redis.call('STRLEN', KEYS[1])
if length < tonumber(ARGV[1]) then return 0 end
if length == tonumber(ARGV[1]) then redis.call('APPEND', KEYS[1], ARGV[2]) end
redis.call('PEXPIRE', KEYS[1], ARGV[3])
return 1`,
);
