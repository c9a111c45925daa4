import type { Bytes } from './bytes';
import type { Script } from './script';

/**
 * Lua that frees the strings which a script no longer refers to. Redis 8 counts them towards maxmemory, and by itself
 * frees them only after dozens of scripts, so bulk work could make it evict keys.
 *
 * A full collection would stall a server that caches very many scripts, so the work is limited. The first step ends
 * the cycle that may be under way, and the second finds what that cycle had already passed.
 */
export const FREE_GARBAGE = `
collectgarbage('step', 512)
collectgarbage('step', 512)`;

const tidyScripts = new WeakMap<Script, Script>();

/**
 * Wraps a script so that it frees its arguments, and all that it read, before it replies. KEYS, ARGV and the reply are
 * those of `script`, whose first line must be its `#!lua` line.
 */
export function leavingNoGarbage(script: Script): Script {
  let tidy = tidyScripts.get(script);
  if (!tidy) {
    const [shebang, ...body] = script.source.split('\n');
    const lines = [
      shebang,
      'local function run()',
      ...body,
      'end',
      'local reply = run()',
      'for i = #ARGV, 1, -1 do ARGV[i] = nil end',
      FREE_GARBAGE,
      'return reply',
    ];
    tidy = { ...script, source: lines.join('\n') as Bytes };
    tidyScripts.set(script, tidy);
  }
  return tidy;
}
