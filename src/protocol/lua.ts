import { FENCE } from '../layout/kinds';
import type { Keyword } from '../redis/command';
import { defineScript, type MemoryUse, type Script, TYPE_OF } from '../redis/script';
import type { CollectionType } from './collection-types';

/** The reply of a script that applied nothing because the caller's layout is out of date. */
export const RELOAD = 'RELOAD';

/**
 * Defines typeOf, FENCE, reload, isFence, failed and slice.
 * Scripts do not roll back, so each makes its checks first and runs the user's command with pcall.
 */
export const BASICS = `${TYPE_OF}
local FENCE = '${FENCE}'
local function reload() return redis.error_reply('${RELOAD} the layout has changed') end
local function isFence(key) return typeOf(key) == 'string' end
local function failed(reply) return type(reply) == 'table' and reply.err ~= nil end
local function slice(first, last) return { unpack(ARGV, first, last or #ARGV) } end`;

/** How long the fence of a generation that was moved stays. No client may be frozen for longer in the middle of a call. */
export const FENCE_MS = 7 * 86_400_000;

/** How long a deleted shard's fence stays. A write that comes later finds no gate, or no fence at the user's key, and is repeated. */
export const DELETED_FENCE_MS = 60_000;

/** Defines freeze, which answers whether the shard is frozen. A plain source is frozen only by Publish. */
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
  /** Defines own(key, ...). It may use what a typed script defines. */
  readonly lua: string;
}

export type ShardCommand = Keyword | LuaCommand;

/** What stands for `command` among a script's arguments. */
export function wordFor(command: ShardCommand): Keyword {
  return typeof command === 'string' ? command : 'OWN';
}

/**
 * Defines command(key, first), which runs ARGV from `first` on as a command on `key`, and userCommand, which
 * answers with an error instead of throwing it, and gives an integer that Lua would round as text.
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

export type TypedScript = (type: CollectionType, command?: ShardCommand) => Script;

/**
 * One script per collection type and Lua command, from one text. Ahead of `parts` it defines BASICS, the
 * type's LENGTH, REMOVE, fetch, store and same, and COMMAND.
 */
export function typedScript(use: MemoryUse, ...parts: string[]): TypedScript {
  const scripts: Partial<Record<string, Map<LuaCommand | undefined, Script>>> = {};
  return (type, command) => {
    const own = typeof command === 'object' ? command : undefined;
    const ofType = (scripts[type.name] ??= new Map<LuaCommand | undefined, Script>());
    let script = ofType.get(own);
    if (!script) {
      const defaults = `local LENGTH, REMOVE, same = '${type.length}', '${type.remove}', rawequal`;
      ofType.set(
        own,
        (script = defineScript(use, BASICS, defaults, type.lua, own?.lua ?? '', COMMAND, ...parts)),
      );
    }
    return script;
  };
}
