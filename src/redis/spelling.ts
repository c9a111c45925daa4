import { memoized } from '../memoized';

// MONITOR shows a command's name as it was spelt, and Redis ignores the case of its letters. So keyshard leaves a
// mark in the case, by which a rehearsal tells its calls from those of code that has not been upgraded.

/** For keyshard's own commands: `hGET`. */
export const ownSpelling = memoized((name: string) => name[0]!.toLowerCase() + name.slice(1).toUpperCase());

/** For a command of the application's that goes to a plain key, and that a sharded key would take too: `HgET`. */
export const survivingSpelling = memoized(
  (name: string) => name[0]!.toUpperCase() + ownSpelling(name.slice(1)),
);

/** Who sent a command, by the case of its name. */
export function spellerOf(name: string): 'keyshard' | 'survivor' | 'other' {
  if (/^[a-z][A-Z_]+$/.test(name)) return 'keyshard';
  return /^[A-Z][a-z][A-Z_]+$/.test(name) ? 'survivor' : 'other';
}

/** A command's name in upper case, as keyshard's tables have it. */
export const keywordOf = memoized((name: string) => name.toUpperCase() as Uppercase<string>);
