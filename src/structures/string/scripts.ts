import { KIND_OF } from '../../layout/kinds';
import { ONCE } from '../../layout/once';
import { defineScript } from '../../redis/script';

// A chunked string's own key is a list, so that old code's GET fails on it. The list holds a *pointer* to the chunks.
// The *registry* is a copy of that pointer, by which the chunks are still found once the key is gone. Only the key has
// the value's TTL.

/**
 * Defines `key`, `registry`, what is `registered` there, the key's `pointer` if it is chunked, and `form`, which is that
 * pointer or else the key's kind. Also deadlineOf(name), a PEXPIRETIME as text.
 * KEYS: 1 the key, 2 the registry.
 */
const HEAD = `${KIND_OF}
local key, registry = KEYS[1], KEYS[2]
local registered = redis.call('GET', registry)
local form, pointer = kindOf(key)
if form == 'chunked string' then form = pointer end
local function deadlineOf(name) return string.format('%.0f', redis.call('PEXPIRETIME', name)) end`;

/** Defines point(text), which makes the absent key a chunked string, and restoreDeadline(deadline). Needs HEAD. */
const POINT = `
local function point(text)
  redis.call('RPUSH', key, text)
  redis.call('SET', registry, text)
end
local function restoreDeadline(deadline)
  if tonumber(deadline) < 0 then redis.call('PERSIST', key) else redis.call('PEXPIREAT', key, deadline) end
end`;

/**
 * KEYS: 1 the key, 2 the registry, 3 the merging flag, 4 the record that a counter of this name would have.
 * ARGV: 1 '1' to read a plain string's value.
 * Reply: the form and the registry. Then, unless it is a counter: 1 if merging, a plain string's length, its value,
 *   1 if an earlier release has given the chunks a TTL, and the key's PEXPIRETIME.
 */
export const readState = defineScript(
  'reads',
  HEAD,
  `local isPlain = form == 'string'
if isPlain and redis.call('EXISTS', KEYS[4]) == 1 and tonumber(redis.call('GETRANGE', key, 0, 31)) then
  return { 'counter', registered }
end
local isMerging = redis.call('EXISTS', KEYS[3])
local length = isPlain and redis.call('STRLEN', key)
local value = isPlain and ARGV[1] == '1' and redis.call('GET', key)
local chunksExpire = form == pointer and deadlineOf(registry) ~= '-1'
return { form, registered, isMerging, length, value, chunksExpire, deadlineOf(key) }`,
);

/**
 * Takes an earlier release's TTL off the registry and the chunks, if the value is still that version.
 * KEYS: 1 the key, 2 the registry, from 3 the chunks.  ARGV: 1 the pointer.  Reply: nil.
 */
export const keepChunks = defineScript(
  'frees',
  HEAD,
  `if form ~= ARGV[1] then return end
redis.call('SET', registry, form)
for i = 3, #KEYS do redis.call('PERSIST', KEYS[i]) end`,
);

/**
 * Replaces the value in one step. The new chunks lose their short TTL. The old ones are removed at once, unless a
 * reader has pinned them: then they expire with the pin.
 *
 * KEYS: 1 the key, 2 the registry, 3 the old version's pin, from 4 its chunks, then the new chunks, last that of ONCE.
 * ARGV: 1 the expected form, 2 the expected registry or '', 3 the number of old chunks, 4 a TTL, 'KEEP' or '', 5 the
 *   outcome, 6 and 7 those of ONCE.
 * Reply: 1; 0 if the key has changed; -1 if a new chunk has expired.
 *
 * The outcome says what is to be at the key:
 * - a pointer to the new chunks;
 * - 'PLAIN': the one new chunk, as a plain string;
 * - 'NOTHING': the key is deleted;
 * - 'SWEEP': the key stays as it is, and only the old chunks and the registry go.
 */
export const commit = defineScript(
  'frees',
  HEAD,
  POINT,
  ONCE,
  `local expectedForm, expectedRegistry, oldCount, ttl, outcome = unpack(ARGV, 1, 5)
if earlier then return 1 end
if form ~= expectedForm or (registered or '') ~= expectedRegistry then return 0 end
local firstNew, lastNew = 4 + oldCount, #KEYS - 1
for i = firstNew, lastNew do
  if redis.call('EXISTS', KEYS[i]) == 0 then return -1 end
end
remember('')

local deadline = ttl == 'KEEP' and deadlineOf(key) or '-1'
local pinnedFor = redis.call('PTTL', KEYS[3])
for i = 4, firstNew - 1 do
  if pinnedFor > 0 then redis.call('PEXPIRE', KEYS[i], pinnedFor) else redis.call('UNLINK', KEYS[i]) end
end
redis.call('UNLINK', registry)
if outcome == 'SWEEP' then return 1 end
redis.call('UNLINK', key)
if outcome == 'NOTHING' then return 1 end

if outcome == 'PLAIN' then redis.call('RENAME', KEYS[firstNew], key) else point(outcome) end
if tonumber(ttl) then redis.call('PEXPIRE', key, ttl) else restoreDeadline(deadline) end
for i = firstNew, lastNew do redis.call('PERSIST', KEYS[i]) end
return 1`,
);

/**
 * Makes a plain string the single chunk of a version, so that it can be read in pieces without changing.
 * KEYS: 1 the key, 2 the registry, 3 that chunk.  ARGV: 1 the pointer, with "SIZE" for the string's length.
 * Reply: 1, or 0 if the key has changed.
 */
export const adopt = defineScript(
  'frees',
  HEAD,
  POINT,
  `if form ~= 'string' or registered then return 0 end
local deadline = deadlineOf(key)
local newPointer = string.gsub(ARGV[1], '"SIZE"', redis.call('STRLEN', key))
redis.call('RENAME', key, KEYS[3])
redis.call('PERSIST', KEYS[3])
point(newPointer)
restoreDeadline(deadline)
return 1`,
);

/**
 * Defines `pin`, `reader`, and `isPresent`, which says that the version is the key's value.
 * KEYS: 1 the key, 2 the version's pin, which is the set of its readers, from 3 its chunks.
 * ARGV: 1 the chunks' id, 2 the reader's id, or '' for the version's writer, 3 how many milliseconds a pin lasts.
 */
const VERSION = `
local pin, reader = KEYS[2], ARGV[2]
local pointer = redis.pcall('LINDEX', KEYS[1], 0)
local isPresent = type(pointer) == 'string' and string.find(pointer, '"id":"' .. ARGV[1] .. '"', 1, true)`;

/**
 * Sets or renews a pin. The present version's chunks have no TTL, and are left alone.
 * KEYS: 1, 2 and from 3 as for VERSION.  ARGV: 1 to 3 likewise.  Reply: nil.
 */
export const keepAlive = defineScript(
  'frees',
  VERSION,
  `if reader ~= '' then redis.call('SADD', pin, reader) end
redis.call('PEXPIRE', pin, ARGV[3])
if isPresent then return end
for i = 3, #KEYS do redis.call('PEXPIRE', KEYS[i], ARGV[3], 'GT') end`,
);

/**
 * Ends a pin. The last reader of a replaced version frees it, as does a writer that did not commit its own.
 * KEYS: 1, 2 and from 3 as for VERSION.  ARGV: 1 to 3 likewise.  Reply: nil.
 */
export const release = defineScript(
  'frees',
  VERSION,
  `redis.call('SREM', pin, reader)
local isUnused = not isPresent and redis.call('EXISTS', pin) == 0
if isUnused and #KEYS > 2 then redis.call('UNLINK', unpack(KEYS, 3)) end`,
);

/**
 * Adds a piece to a chunk that is being written. It is safe to repeat.
 * KEYS: 1 the chunk.  ARGV: 1 the piece's offset, 2 the piece, 3 the chunk's TTL.  Reply: 1, or 0 if the chunk has expired.
 */
export const append = defineScript(
  'grows',
  `local chunk, offset = KEYS[1], tonumber(ARGV[1])
local length = redis.call('STRLEN', chunk)
if length < offset then return 0 end
if length == offset then redis.call('APPEND', chunk, ARGV[2]) end
redis.call('PEXPIRE', chunk, ARGV[3])
return 1`,
);
