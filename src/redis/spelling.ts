import { memoized } from '../memoized';

// MONITOR shows a command's name as it was spelt, and Redis ignores the case of its letters. So keyshard leaves a
// mark in the case, by which a rehearsal tells its calls from those of code that has not been upgraded.

/** Spells the name of one of keyshard's own commands, as in `hGET`. */
export const ownSpelling = memoized((name: string) => name[0]!.toLowerCase() + name.slice(1).toUpperCase());

/** For an application's command on a plain key: the kind of shards on which it would still work after a split. */
export type Survival = 'any shards' | 'shards that are together' | 'no shards';

const SURVIVING_SPELLINGS = {
  'any shards': memoized((name: string) => name[0]!.toUpperCase() + ownSpelling(name.slice(1))),
  'shards that are together': memoized(
    (name: string) => name.slice(0, 2).toUpperCase() + ownSpelling(name.slice(2)),
  ),
  'no shards': memoized((name: string) => name.slice(0, 2).toLowerCase() + name.slice(2).toUpperCase()),
};

/**
 * Spells an application's command so as to show its `Survival`: `HgET` would work on any shards, `EVaL` only on shards
 * that are together, and `duMP` on none.
 */
export function survivingSpelling(name: string, survival: Survival = 'any shards'): string {
  return SURVIVING_SPELLINGS[survival](name);
}

/**
 * Reads the mark in the case of a name: one of keyshard's own commands, the `Survival` of an application's command, or
 * `other` if there is no mark.
 */
export function spellerOf(name: string): 'keyshard' | Survival | 'other' {
  if (/^[a-z][A-Z_]+$/.test(name)) return 'keyshard';
  if (/^[A-Z][a-z][A-Z_]+$/.test(name)) return 'any shards';
  if (/^[a-z]{2}[A-Z_.-]+$/.test(name)) return 'no shards';
  return /^[A-Z]{2}[a-z][A-Z_]*$/.test(name) ? 'shards that are together' : 'other';
}

/** A command's name in upper case, as keyshard's tables have it. */
export const keywordOf = memoized((name: string) => name.toUpperCase() as Uppercase<string>);
