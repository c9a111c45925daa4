import { FENCE } from '../layout/kinds';
import type { Keyword } from '../redis/command';
import { defineScript, type MemoryUse, relayScript, type Script, TYPE_OF } from '../redis/script';
import type { CollectionType } from './collection-types';

// Pieces of Lua that the protocol's scripts share, and the means to put a script together from them.

/** The error of a script that applied nothing, because the caller's layout is out of date. */
export const RELOAD = 'RELOAD';

/**
 * Defines:
 * - typeOf(key), which is what TYPE says;
 * - FENCE, the value of a shard's fence, and isFence(key);
 * - reload(), the error reply for a layout that is out of date;
 * - slice(first, last), a part of ARGV as a table.
 */
export const BASICS = `${TYPE_OF}
local FENCE = '${FENCE}'
local function reload() return redis.error_reply('${RELOAD} the layout has changed') end
local function isFence(key) return typeOf(key) == 'string' end
local function slice(first, last) return { unpack(ARGV, first, last or #ARGV) } end`;

/** How long a shard's fence stays after a move. No client may stall for longer than this in the middle of a call. */
export const FENCE_MS = 7 * 86_400_000;

/**
 * How long a deleted shard's fence stays. It can be short, because every write also checks that its key still exists,
 * and is repeated if not.
 */
export const DELETED_FENCE_MS = 60_000;

/**
 * Defines freeze(data, gate, frozen, isPlain). It renames a shard to its frozen name and puts a fence in its place,
 * unless that has been done, and answers whether the shard is frozen. A plain key is frozen when its move is published,
 * so it is left alone here.
 */
export const FREEZE = `
local function freeze(data, gate, frozen, isPlain)
  if not isPlain and not isFence(data) then
    if redis.call('EXISTS', data) == 1 then redis.call('RENAME', data, frozen) end
    redis.call('SET', data, FENCE)
    redis.call('HSET', gate, 'state', 'frozen')
  end
  return redis.call('HGET', gate, 'state') == 'frozen'
end`;

/** A step on one key that Redis has no command for. */
export interface LuaCommand {
  /** It writes nothing. */
  readonly onlyReads?: boolean;
  /** Defines own(key, ...). It may use all that `typedScript` defines. */
  readonly lua: string;
  /** The command of the library that does the same on a whole key. Only a step that may run during a drain needs one. */
  readonly inLibrary?: Keyword;
}

export type ShardCommand = Keyword | LuaCommand;

/** What stands for `command` among a script's arguments. */
export function wordFor(command: ShardCommand): Keyword {
  return typeof command === 'string' ? command : 'OWN';
}

/**
 * Defines two ways to run ARGV, from `first` on, as a command on `key`:
 * - command(key, first) throws if the command fails.
 * - userCommand(key, first) returns the error instead, since a script does not roll back what it wrote before. If the
 *   reply is an integer that Lua would round, it reads the field again and gives that text.
 */
const COMMAND = `
local function command(key, first)
  if ARGV[first] == 'OWN' then return own(key, unpack(ARGV, first + 1)) end
  return redis.call(ARGV[first], key, unpack(ARGV, first + 1))
end
local function userCommand(key, first)
  if ARGV[first] == 'OWN' then return command(key, first) end
  local reply = redis.pcall(ARGV[first], key, unpack(ARGV, first + 1))
  if type(reply) == 'number' and math.abs(reply) >= 2 ^ 53 then return fetch(key, { ARGV[first + 1] })[1] end
  return reply
end`;

/** Gives the script for a type of collection, and for the Lua command that it is to run, if any. */
export type TypedScript = (type: CollectionType, command?: ShardCommand) => Script;

/**
 * A script that is written once for all types of collection. Ahead of `parts` it defines BASICS and COMMAND, the names
 * of the type's LENGTH and REMOVE commands, and its functions fetch, store and same. See `relayScript` for 'relays'.
 */
export function typedScript(use: MemoryUse | 'relays', ...parts: string[]): TypedScript {
  const scriptsByType: Partial<Record<string, Map<LuaCommand | undefined, Script>>> = {};

  const build = (type: CollectionType, luaCommand: LuaCommand | undefined): Script => {
    const defaults = `local LENGTH, REMOVE, same = '${type.length}', '${type.remove}', rawequal`;
    const allParts = [BASICS, defaults, type.lua, luaCommand?.lua ?? '', COMMAND, ...parts];
    if (use !== 'relays') return defineScript(use, ...allParts);
    return { ...relayScript(...allParts), onlyReads: luaCommand?.onlyReads };
  };

  return (type, command) => {
    const luaCommand = typeof command === 'object' ? command : undefined;
    scriptsByType[type.name] ??= new Map();
    const scripts = scriptsByType[type.name]!;
    let script = scripts.get(luaCommand);
    if (!script) {
      script = build(type, luaCommand);
      scripts.set(luaCommand, script);
    }
    return script;
  };
}
