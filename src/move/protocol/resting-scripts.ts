import { defineScript } from '../../redis/script';
import { APPLY_DEADLINE, BASICS, typedScript, USER_COMMAND } from './lua';

/**
 * A write that can create a shard of an expiring layout.
 * KEYS: data, gate.  ARGV: the user's command and what follows its key.  Reply: the command's.
 */
export const expiringWrite = typedScript(
  'grows',
  USER_COMMAND,
  `local data, deadline = KEYS[1], redis.call('HGET', KEYS[2], 'deadline')
local hasDeadline = tonumber(deadline or '') ~= nil
local isAhead = hasDeadline and nowMs() < tonumber(deadline)
if hasDeadline and not isAhead and redis.call('PEXPIRETIME', data) >= 0 then redis.call('UNLINK', data) end
local reply = userCommand(data, 1)
if isAhead and not failed(reply) then redis.call('PEXPIREAT', data, deadline) end
return reply`,
);

/**
 * Runs a command that would otherwise act on a fence, or on a key of any type.
 * KEYS: data.  ARGV: the type, the command and what follows its key.  Reply: the command's.
 */
export const typeChecked = defineScript(
  'frees',
  BASICS,
  `local keyType = typeOf(KEYS[1])
if keyType ~= ARGV[1] and keyType ~= 'none' then return reload() end
return redis.call(ARGV[2], KEYS[1], unpack(ARGV, 3))`,
);

/** KEYS: data, gate.  ARGV: deadline, deadline number. A fenced shard gets its deadline from the move. */
export const setDeadline = defineScript(
  'frees',
  BASICS,
  APPLY_DEADLINE,
  `if not isFence(KEYS[1]) then applyDeadline(KEYS[1], KEYS[2], ARGV[1], ARGV[2]) end`,
);

/** KEYS: data.  ARGV: one of the type's own commands, and what follows its key. It never adds an element. */
export const ownCommand = typedScript('frees', 'return command(KEYS[1], 1)');
