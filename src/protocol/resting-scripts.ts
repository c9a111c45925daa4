import { KIND_OF } from '../layout/kinds';
import { defineScript, relayScript } from '../redis/script';
import { BASICS, RELOAD, typedScript } from './lua';

// Scripts on a key that is plain, on a sharded key's fence, or on a shard at rest.

/**
 * Cleans up after a write to a generation that turned out to be out of use. A shard with no fence and no gate can only
 * have been made by such writes, so it is removed.
 * KEYS: 1 data, 2 gate.  ARGV: none.
 * Reply: 1 if the shard has been fenced since, which shows that the write came in time; otherwise 0.
 */
export const dropStray = defineScript(
  'frees',
  BASICS,
  `if isFence(KEYS[1]) then return 1 end
if redis.call('EXISTS', KEYS[2]) == 0 then redis.call('UNLINK', KEYS[1]) end
return 0`,
);

/** Defines key, and refuses unless that is a fence which starts with ARGV[1]. */
const EXPECT_FENCE = `local key = KEYS[1]
if redis.pcall('GETRANGE', key, 0, #ARGV[1] - 1) ~= ARGV[1] then return redis.error_reply('${RELOAD} the layout has changed') end`;

const TTL_COMMAND = `local before = redis.call('PTTL', key)
local reply = redis.pcall(ARGV[2], key, unpack(ARGV, 3))
if type(reply) == 'table' then return reply end
return { reply, before, redis.call('PTTL', key), redis.call('PEXPIRETIME', key) }`;

/**
 * Runs a command of the EXPIRE or TTL families on a sharded key's fence.
 * KEYS: 1 the key.
 * ARGV: 1 how its fence must start, 2 the command, 3… what follows its key.
 * Reply: 1 the command's, 2 the PTTL before it, 3 the PTTL after it, 4 the PEXPIRETIME after it. Or the command's
 * error.
 */
export const onFence = relayScript(EXPECT_FENCE, TTL_COMMAND);

/**
 * Runs a command that Redis would accept on a key of any type, such as TTL. It refuses a fence.
 * KEYS: 1 the key.
 * ARGV: 1 the command, 2… what follows its key.
 * Reply: the command's.
 */
export const unlessFence = relayScript(
  KIND_OF,
  `if kindOf(KEYS[1]) == 'sharded key' then return redis.error_reply('${RELOAD} the layout has changed') end
return redis.pcall(ARGV[1], KEYS[1], unpack(ARGV, 2))`,
);

/**
 * As `unlessFence`, for a typed wrapper. It refuses a key of any type but the caller's, and so refuses a fence too.
 * KEYS: 1 the key.
 * ARGV: 1 its type, 2 the command, 3… what follows its key.
 * Reply: the command's.
 */
export const unlessOtherType = relayScript(
  `local actual = redis.call('TYPE', KEYS[1]).ok
if actual ~= ARGV[1] and actual ~= 'none' then return redis.error_reply('${RELOAD} the layout has changed') end
return redis.pcall(ARGV[2], KEYS[1], unpack(ARGV, 3))`,
);

/**
 * Writes to a plain key, but refuses to create it. It is for a caller that wants a new key to be sharded.
 * KEYS: 1 the key.
 * ARGV: 1 the user's command, 2… what follows its key.
 * Reply: the command's.
 */
export const writeIfPresent = typedScript(
  'grows',
  `if redis.call('EXISTS', KEYS[1]) == 0 then return reload() end
return userCommand(KEYS[1], 1)`,
);

/**
 * Runs a Lua command that reads or removes elements, on a plain key or a shard at rest.
 * KEYS: 1 that key.
 * ARGV: 1 'OWN', 2… the command's arguments.
 * Reply: the command's.
 */
export const ownCommand = typedScript('relays', 'return command(KEYS[1], 1)');
