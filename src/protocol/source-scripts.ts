import { FREEZE, typedScript } from './lua';

// A source's answer for a field is '' (nothing), '-' (deleted) or '=' and the value.

/**
 * The head of every script on a source while copying. Defines frozen.
 * KEYS: 1 data, 2 gate, 3 frozen.  ARGV: 1 '1' if plain, 2 '1' for a cache.
 *
 * A missing frozen key alone never means "empty": cleanup and Adopt remove it too. A cache may have had
 * its gate evicted, so there it has to.
 */
const FROZEN_SOURCE = `${FREEZE}
local frozen = KEYS[3]
if not freeze(KEYS[1], KEYS[2], frozen, ARGV[1] == '1') and ARGV[2] ~= '1' then return reload() end`;

/** ARGV: then fields.  Reply: answers. */
export const answerFrozen = typedScript(
  'frees',
  FROZEN_SOURCE,
  `local answers = fetch(frozen, slice(3))
for i = 1, #answers do answers[i] = answers[i] and '=' .. answers[i] or '' end
return answers`,
);

/** ARGV: then a read-only command and what follows its key.  Reply: the command's. */
export const queryFrozen = typedScript('frees', FROZEN_SOURCE, `return command(frozen, 3)`);

/**
 * The head of every script on a source while reverting: it seals the shard. Defines data and touched.
 * KEYS: 1 data, 2 gate, 3 touched.
 */
const SEALED_SOURCE = `
local data, gate, touched = KEYS[1], KEYS[2], KEYS[3]
local state = redis.call('HGET', gate, 'state')
if isFence(data) or (state and state ~= 'sealed') then return reload() end
if not state then redis.call('HSET', gate, 'state', 'sealed') end`;

/** ARGV: fields.  Reply: answers. */
export const answerSealed = typedScript(
  'frees',
  SEALED_SOURCE,
  `local answers, wasTouched = fetch(data, ARGV), redis.call('SMISMEMBER', touched, unpack(ARGV))
for i = 1, #answers do
  if wasTouched[i] == 0 then answers[i] = '' else answers[i] = answers[i] and '=' .. answers[i] or '-' end
end
return answers`,
);

/** ARGV: fields.  Reply: the length of each one's value. */
export const measureSealed = typedScript(
  'frees',
  SEALED_SOURCE,
  `local lengths = {}
for i, field in ipairs(ARGV) do lengths[i] = #(fetch(data, { field })[1] or '') end
return lengths`,
);

/** ARGV: a read-only set command and what follows its key.  Reply: that of the command, on touched. */
export const querySealed = typedScript('frees', SEALED_SOURCE, `return command(touched, 1)`);
