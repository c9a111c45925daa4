import { LISTS_KEYS, LOSES_LAYOUTS } from '../../commands/command-lists';
import { LIFE_CHANGES, UNSUPPORTED_CALLS } from '../../protocol/together/core';
import { ARRIVAL_CHECKS, REVIVALS, WATCHED_WRITES } from '../../protocol/together/key-commands';
import { KEY_LISTINGS } from '../../protocol/together/key-listings';
import { LIBRARY } from '../../protocol/together/library';
import { defineModule, luaOf, type Module } from '../../protocol/together/module';
import { ROUTING } from '../../protocol/together/routing';
import type { Bytes } from '../../redis/bytes';
import { DISPATCH, isAmong } from './dispatch';
import type { Reading } from './reading';

// Wraps a user's script so that it runs on sharded keys. The text becomes the body of a function, and keeps its line
// numbers. That function is given a `redis` of keyshard's, which sends the commands on sharded keys to the library.
//
// KEYS: 1 to n, the script's own; then any other keys that their descriptions refer to.
// ARGV: 1 the mode, 2 n, 3 to n + 2 each key's description, as for any script of the library; then the script's own.
// Reply: 1 the keys whose life has changed, 2 the script's reply, if it gave one.

/** The error of a script that Redis can compile, and keyshard cannot read. */
const UNREADABLE = 'ERR keyshard cannot read this script, so it cannot run on a sharded key';

/** The modules that run before the user's script, and so may refuse it. All later modules share what they define. */
const AHEAD = [ROUTING, LIFE_CHANGES, UNSUPPORTED_CALLS, REVIVALS, ARRIVAL_CHECKS];

/**
 * Defines attempt(...), which is `redis.pcall` for the script. It sends the common commands on one field straight to
 * their shard. Most scripts call no others, so the rest of the library is set up only when a call needs it.
 */
const CALLS = defineModule(
  [],
  `local protocol, dispatch = 2, nil
  local WORDS = {
    hash = { HEXISTS = 3, HGET = 3, HINCRBY = 4, HSET = 4, HSETNX = 4 },
    set = { SADD = 3, SISMEMBER = 3 },
    zset = { ZADD = 4, ZINCRBY = 4, ZSCORE = 3 },
  }
  local function layoutOf(word)
    local key = rawget(keys, type(word) == 'number' and tostring(word) or word or '')
    return key and key.layout, key
  end
  local function attempt(...)
    local words, count = { ... }, select('#', ...)
    local name = string.upper(tostring(words[1]))
    local layout, key = layoutOf(words[2])
    if layout and WORDS[layout.type][name] == count and not layout.source and not layout.fieldTtls then
      local field = words[layout.type == 'zset' and count or 3]
      if type(field) == 'string' then
        words[2] = partFor(key, field)
        return redis.pcall(unpack(words, 1, count))
      end
    end
    for at = 2, count do
      if layoutOf(words[at]) then
        dispatch = dispatch or loadLibrary()
        return dispatch(words, count, protocol)
      end
    end
    return redis.pcall(...)
  end`,
);

/**
 * Extends attempt(...) to the commands that concern a whole database. After a SELECT or a flush, the names of a key's
 * shards would lead to keys that nobody reads.
 */
const CALLS_ON_THE_DATABASE = defineModule(
  [CALLS, KEY_LISTINGS, UNSUPPORTED_CALLS],
  `local attemptOnKeys = attempt
  local function isGone(name)
    local layout, key = layoutOf(name)
    return layout and not exists(key)
  end
  function attempt(...)
    local name = string.upper(tostring((...)))
    if ${isAmong(LISTS_KEYS)} then return listKeys({ ... }, isGone) end
    if ${isAmong(LOSES_LAYOUTS)} then
      for _, declared in ipairs(KEYS) do
        if layoutOf(declared) then return { err = refusal(name, declared) } end
      end
    end
    return attemptOnKeys(...)
  end`,
);

/**
 * Runs the script. Redis adds a line number to an error, and that has to be the line of the user's call. A tail call,
 * as in `return redis.call(...)`, leaves no trace of its line, so the line is also noted each time that the script
 * looks up `redis.call`.
 */
const RUN_SCRIPT = defineModule(
  [CALLS],
  `local own, lookedUpAt = { pcall = attempt }, nil
  function own.call(...)
    local reply = attempt(...)
    if type(reply) ~= 'table' or not reply.err then return reply end
    local _, calledAt = pcall(error, '', 3)
    local line = tonumber(string.match(calledAt .. lookedUpAt, ':(%d+):'))
    error(setmetatable(reply, { __newindex = function(_, field, value) rawset(reply, field, field == 'line' and line or value) end }))
  end
  function own.setresp(...)
    redis.setresp(...)
    protocol = tonumber((...))
  end
  local shadow = setmetatable({}, { __index = function(_, name)
    if name == 'call' then lookedUpAt = select(2, pcall(error, '', 3)) end
    return own[name] or redis[name]
  end })
  local ownKeys, ownArgs, keyCount = {}, {}, tonumber(ARGV[2])
  for at = 1, keyCount do ownKeys[at] = KEYS[at] end
  for at = keyCount + 3, #ARGV do ownArgs[at - keyCount - 2] = ARGV[at] end
  local reply = script(ownKeys, ownArgs, shadow, shadow)
  return { lifeChanges(), reply }`,
);

/** Gives a function that says whether the script may call a command. */
function callsOf({ calls, strings }: Reading): (command: string) => boolean {
  const names = calls.map(([name]) =>
    typeof name === 'object' && 'text' in name ? name.text.toUpperCase() : undefined,
  );
  const mayCallAny = strings !== undefined || names.includes(undefined);
  return (command) => mayCallAny || names.includes(command);
}

/**
 * The text that runs a user's script on sharded keys. If keyshard cannot parse the script, the text still includes
 * it, so that Redis's compiler reports its errors, but returns UNREADABLE before running any of it.
 */
export function wrapped(text: Bytes, reading: Reading | undefined): Bytes {
  const shebang = /^#![^\n]*\n?/.exec(text)?.[0] ?? '';
  const body = text.slice(shebang.length);
  if (!reading) return `${shebang}do return redis.error_reply('${UNREADABLE}') end ${body}` as Bytes;
  const mayCall = callsOf(reading);
  const ofCommands = [...LIBRARY].filter(([name]) => mayCall(name)).map(([, { module }]) => module);
  const ofDatabase = [...LISTS_KEYS, ...LOSES_LAYOUTS].some(mayCall) ? [CALLS_ON_THE_DATABASE] : [];
  const included = new Set<Module>();
  return [
    `${shebang}local script = function(KEYS, ARGV, redis, server, ...) ${body}`,
    'end',
    luaOf(AHEAD, included),
    'local function loadLibrary()',
    luaOf([WATCHED_WRITES, ...ofCommands, DISPATCH], included),
    'return dispatch end',
    luaOf([...ofDatabase, RUN_SCRIPT], included),
  ].join('\n') as Bytes;
}
