import { READING_ENTRIES } from './entries';
import { FREEZE, typedScript } from './lua';

// Scripts on the shards that a move goes from. A source's *answer* for a field is '' if it knows nothing of the field,
// '-' if the field was deleted, or else its entry.
//
// Writers and the runner first make the shard unchangeable: they *freeze* it during a copy, and *seal* it during a
// revert. Readers only *peek*: they read it as it stands, so their scripts also run on a replica.

/**
 * Freezes a source of a copy, and defines `source`, the key that has its data.
 *
 * A frozen key that is missing does not show that the shard was empty, since a cleanup or an abort removes it too. So
 * the gate decides, except in a cache, where the gate may have been evicted.
 */
export const FREEZE_SOURCE = `${FREEZE}
local source = KEYS[3]
if not freeze(KEYS[1], KEYS[2], source, ARGV[1] == '1') and ARGV[2] ~= '1' then return reload() end`;

/** Defines `source` without freezing it. It refuses exactly when FREEZE_SOURCE would. */
export const FIND_SOURCE = `
local source = KEYS[1]
if ARGV[1] == '1' or isFence(source) then
  if redis.call('HGET', KEYS[2], 'state') ~= 'frozen' and ARGV[2] ~= '1' then return reload() end
  source = KEYS[3]
end`;

const ANSWER_FROM_SOURCE = `${READING_ENTRIES}
local answers = entries(source, slice(3))
for i = 1, #answers do answers[i] = answers[i] or '' end
return answers`;

/**
 * During a copy: the source's answers. The first freezes the shard, and the second does not.
 * KEYS: 1 data, 2 gate, 3 frozen.
 * ARGV: 1 '1' if the source is plain, 2 '1' for a cache, 3… the fields.
 * Reply: an answer for each field.
 */
export const answerFrozen = typedScript('frees', FREEZE_SOURCE, ANSWER_FROM_SOURCE);
export const peekAnswers = typedScript('reads', FIND_SOURCE, ANSWER_FROM_SOURCE);

/**
 * During a copy: runs a read-only command on some fields of the source, without freezing it.
 * KEYS: 1 data, 2 gate, 3 frozen.
 * ARGV: 1 '1' if the source is plain, 2 '1' for a cache, 3 n, 4… n fields, the command and what follows its key.
 * Reply: for each field 1 if the source answers for it, and otherwise 0; then the command's reply.
 */
export const peekReply = typedScript(
  'reads',
  FIND_SOURCE,
  `local known = fetch(source, slice(4, 3 + ARGV[3]))
for i = 1, #known do known[i] = known[i] and 1 or 0 end
return { known, command(source, 4 + ARGV[3]) }`,
);

/** Turns away a caller who takes the source to be whole, once the move has begun to free it. */
const UNLESS_SHRUNK = `if redis.call('HEXISTS', KEYS[2], 'freed') == 1 then return reload() end`;

/**
 * During a copy: runs a read-only command on the source. The first freezes the shard, and the second does not.
 * KEYS: 1 data, 2 gate, 3 frozen.
 * ARGV: 1 '1' if the source is plain, 2 '1' for a cache, 3 the command, 4… what follows its key.
 * Reply: the command's.
 */
export const queryFrozen = typedScript('frees', FREEZE_SOURCE, UNLESS_SHRUNK, `return command(source, 3)`);
export const peekQuery = typedScript('reads', FIND_SOURCE, UNLESS_SHRUNK, `return command(source, 3)`);

/** Refuses unless the shard is the target of a copy, sealed or not. Defines data, gate, touched and state. */
export const FIND_ABORTED = `
local data, gate, touched = KEYS[1], KEYS[2], KEYS[3]
local state = redis.call('HGET', gate, 'state')
if isFence(data) or (state and state ~= 'sealed') then return reload() end`;

/** Seals the target of an aborted copy, so that it takes no more writes. */
export const SEAL = `${FIND_ABORTED}
if not state then redis.call('HSET', gate, 'state', 'sealed') end`;

/** Only the fields that clients wrote during the copy count. The revert's target has all the others already. */
const ANSWER_FROM_ABORTED = `${READING_ENTRIES}
local answers = entries(data, ARGV)
local wasTouched = redis.call('SMISMEMBER', touched, unpack(ARGV))
for i = 1, #answers do answers[i] = wasTouched[i] == 1 and (answers[i] or '-') or '' end
return answers`;

/**
 * During a revert: the source's answers. The first seals the shard, and the second does not.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count.
 * ARGV: 1… the fields.
 * Reply: an answer for each field.
 */
export const answerSealed = typedScript('frees', SEAL, ANSWER_FROM_ABORTED);
export const peekAbortedAnswers = typedScript('reads', FIND_ABORTED, ANSWER_FROM_ABORTED);

/**
 * During a revert: runs a read-only command on some fields of the source, without sealing it.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count.
 * ARGV: 1 '1' if the move frees its source, 2 n, 3… n fields, the command and what follows its key.
 * Reply: for each field 1 if the source answers for it, and otherwise 0; then the command's reply.
 */
export const peekAbortedReply = typedScript(
  'reads',
  FIND_ABORTED,
  `local fields = slice(3, 2 + ARGV[2])
local known = redis.call('SMISMEMBER', touched, unpack(fields))
for i, value in ipairs(ARGV[1] == '1' and fetch(data, fields) or {}) do
  if value then known[i] = 1 end
end
return { known, command(data, 3 + ARGV[2]) }`,
);

/**
 * During a revert: seals the source, and measures some values.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count.
 * ARGV: 1… the fields.
 * Reply: the length of each field's value, or 0.
 */
export const measureSealed = typedScript(
  'frees',
  SEAL,
  `local lengths = {}
for i, field in ipairs(ARGV) do
  local value = fetch(data, { field })[1]
  lengths[i] = value and #value or 0
end
return lengths`,
);

/**
 * During a revert: seals the source, and runs a read-only command on its set of touched fields.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count.
 * ARGV: 1 the command, 2… what follows its key.
 * Reply: the command's.
 */
export const querySealed = typedScript('frees', SEAL, `return command(touched, 1)`);

/**
 * During a revert: runs a read-only command on the source, without sealing it.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count.
 * ARGV: 1 'DATA' or 'TOUCHED', for the key to run it on, 2 the command, 3… what follows its key.
 * Reply: the command's.
 */
export const peekAbortedQuery = typedScript(
  'reads',
  FIND_ABORTED,
  `return command(ARGV[1] == 'DATA' and data or touched, 2)`,
);
