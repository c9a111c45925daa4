import { READING_ENTRIES } from './entries';
import { FREEZE, typedScript } from './lua';
import { FIND_ABORTED, FIND_SOURCE, FREEZE_SOURCE, SEAL } from './source-scripts';

// Scripts on the sources of a move that *frees* them as it goes. All run when memory is full.
//
// A shard's *balance* is its length, less what it has gained through the move. No step of the move changes it, so the
// balances of all shards add up to the key's length. A copy's source counts what it has lost in its gate, as `freed`.

const SIZE_OF_FROZEN = `local length = redis.call(LENGTH, source)
return { length, 0, length + (redis.call('HGET', KEYS[2], 'freed') or 0) }`;

const SIZE_OF_SEALED = `local length = redis.call(LENGTH, data)
return { length, redis.call('SCARD', touched), length - (redis.call('GET', KEYS[4]) or 0) }`;

/**
 * During a copy: a source's size. The first freezes the shard, and the second does not.
 * KEYS: 1 data, 2 gate, 3 frozen.
 * ARGV: 1 '1' if the source is plain, 2 '1' for a cache.
 * Reply: 1 its length, 2 always 0, since it has no touched fields, 3 its balance.
 */
export const sizeOfFrozen = typedScript('frees', FREEZE_SOURCE, SIZE_OF_FROZEN);
export const peekSize = typedScript('reads', FIND_SOURCE, SIZE_OF_FROZEN);

/**
 * During a revert: a source's size. The first seals the shard, and the second does not.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count.  ARGV: none.
 * Reply: 1 its length, 2 how many of its fields are touched, 3 its balance.
 */
export const sizeOfSealed = typedScript('frees', SEAL, SIZE_OF_SEALED);
export const peekAbortedSize = typedScript('reads', FIND_ABORTED, SIZE_OF_SEALED);

/**
 * During a copy: runs a read-only command on a source, for a caller who knows that the source is being freed.
 * KEYS: 1 data, 2 gate, 3 frozen.
 * ARGV: 1 '1' if the source is plain, 2 '1' for a cache, 3 the command, 4… what follows its key.
 * Reply: the command's.
 */
export const peekQuery = typedScript('reads', FIND_SOURCE, `return command(source, 3)`);

/** The revert's target may lack any field, so the source answers for all that it holds, and for its deletions. */
const ANSWER_FOR_ALL = `${READING_ENTRIES}
local answers = entries(data, ARGV)
local wasTouched = redis.call('SMISMEMBER', touched, unpack(ARGV))
for i = 1, #answers do answers[i] = answers[i] or wasTouched[i] == 1 and '-' or '' end
return answers`;

/**
 * During a revert: the source's answers. The first seals the shard, and the second does not.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count.
 * ARGV: 1… the fields.
 * Reply: an answer for each field.
 */
export const answerSealed = typedScript('frees', SEAL, ANSWER_FOR_ALL);
export const peekAbortedAnswers = typedScript('reads', FIND_ABORTED, ANSWER_FOR_ALL);

/**
 * During a copy: removes fields from a source, once their targets have them. It refuses once an abort has begun.
 * KEYS: 1 data, 2 gate, 3 frozen.
 * ARGV: 1 '1' if the source is plain, 2 '1' for a cache, 3… the fields.
 * Reply: how many of them the source had.
 */
export const freeFrozen = typedScript(
  'frees',
  FIND_SOURCE,
  `if source ~= KEYS[3] or redis.call('HEXISTS', KEYS[2], 'keeps') == 1 then return reload() end
local removed = redis.call(REMOVE, source, unpack(ARGV, 3))
if removed > 0 then redis.call('HINCRBY', KEYS[2], 'freed', removed) end
return removed`,
);

/**
 * During a revert: seals a source, and removes fields from it, once their targets have them.
 * KEYS: 1 data, 2 gate, 3 touched, 4 count.
 * ARGV: 1… the fields.
 * Reply: how many of them the source had.
 */
export const freeSealed = typedScript(
  'frees',
  SEAL,
  `local removed = redis.call(REMOVE, data, unpack(ARGV))
redis.call('SREM', touched, unpack(ARGV))
if removed > 0 then redis.call('INCRBY', KEYS[4], -removed) end
return removed`,
);

/**
 * Ahead of an abort: makes a copy's source keep what it has left, whatever a stalled runner may yet ask.
 * KEYS: 1 data, 2 gate, 3 frozen.
 * ARGV: 1 '1' if the source is plain, 2 '1' for a cache.
 * Reply: nil.
 */
export const stopFreeing = typedScript(
  'frees',
  FREEZE,
  `if freeze(KEYS[1], KEYS[2], KEYS[3], ARGV[1] == '1') then redis.call('HSET', KEYS[2], 'keeps', 1) end`,
);
