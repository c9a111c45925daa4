import { defineScript, type MemoryUse, type Script } from '../../redis/script';

// The *library* is Lua that runs Redis's commands on keys whose shards are together. A script is sent whole with each
// call, so the library is cut into modules, and a script gets only those that it uses.

export interface Module {
  /** The modules whose definitions it uses. */
  readonly needs: readonly Module[];
  readonly lua: string;
}

/** Takes the indentation and the lines of comment out of `lua`, since the server has no use for them. */
export function defineModule(needs: readonly Module[], lua: string): Module {
  const lines = lua.split('\n').map((line) => line.trim());
  return { needs, lua: lines.filter((line) => line !== '' && !line.startsWith('--')).join('\n') };
}

/**
 * The Lua of `modules` in that order, each after all that it needs. Modules that are in `included` already are left
 * out, and the others are added to that set.
 */
export function luaOf(modules: readonly Module[], included = new Set<Module>()): string {
  const pieces: string[] = [];
  const include = (module: Module): void => {
    if (included.has(module)) return;
    module.needs.forEach(include);
    included.add(module);
    pieces.push(module.lua);
  };
  modules.forEach(include);
  return pieces.join('\n');
}

export function scriptOf(use: MemoryUse, modules: readonly Module[]): Script {
  return defineScript(use, luaOf(modules));
}
