import { KIND_OF } from '../layout/kinds';
import { defineScript } from '../redis/script';
import { BASICS, RELOAD, typedScript } from './lua';

/**
 * For a write to a generation that is no longer in use. It removes a shard that only such writes can have made.
 * KEYS: data, gate.  Reply: 1 if the shard has been fenced since, and so the write came in time.
 */
export const dropStray = defineScript(
  'frees',
  BASICS,
  `if isFence(KEYS[1]) then return 1 end
if redis.call('EXISTS', KEYS[2]) == 0 then redis.call('UNLINK', KEYS[1]) end
return 0`,
);

const IS_FENCE = `local key = KEYS[1]
if redis.pcall('GETRANGE', key, 0, #ARGV[1] - 1) ~= ARGV[1] then return redis.error_reply('${RELOAD} the layout has changed') end`;

const TTL_COMMAND = `local before = redis.call('PTTL', key)
local reply = redis.pcall(ARGV[2], key, unpack(ARGV, 3))
if type(reply) == 'table' then return reply end
return { reply, before, redis.call('PTTL', key), redis.call('PEXPIRETIME', key) }`;

/**
 * Runs a command of the EXPIRE or TTL families on a sharded key's own fence.
 * KEYS: the key.  ARGV: how its fence must start, the command and what follows its key.
 * Reply: the command's, the PTTL before it and after it, the PEXPIRETIME after it.
 */
export const onFence = defineScript('frees', IS_FENCE, TTL_COMMAND);

/** As `onFence`, or else an empty reply.  KEYS: then its shards.  ARGV: then 1 to run only if they are empty, 0 if not. */
export const onFenceByEmptiness = defineScript(
  'frees',
  IS_FENCE,
  `local at = 2
while KEYS[at] and redis.call('EXISTS', KEYS[at]) == 0 do at = at + 1 end
if (at > #KEYS) ~= (table.remove(ARGV) == '1') then return {} end`,
  TTL_COMMAND,
);

/**
 * Runs a command that would otherwise act on a fence, or on a key of any type.
 * KEYS: the key.  ARGV: its type or '' for any, the command and what follows its key.  Reply: the command's.
 */
export const typeChecked = defineScript(
  'frees',
  KIND_OF,
  `local kind = kindOf(KEYS[1])
if kind == 'sharded key' or (ARGV[1] ~= '' and kind ~= ARGV[1] and kind ~= 'none') then
  return redis.error_reply('${RELOAD} the layout has changed')
end
return redis.pcall(ARGV[2], KEYS[1], unpack(ARGV, 3))`,
);

/**
 * A write to a plain key by a caller that would create it sharded.
 * KEYS: the key.  ARGV: the user's command and what follows its key.  Reply: the command's.
 */
export const writeIfPresent = typedScript(
  'grows',
  `if redis.call('EXISTS', KEYS[1]) == 0 then return reload() end
return userCommand(KEYS[1], 1)`,
);

/** KEYS: data.  ARGV: a Lua command, and what follows its key. It never adds an element. */
export const ownCommand = typedScript('frees', 'return command(KEYS[1], 1)');
