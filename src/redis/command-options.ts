import type { Bytes } from './bytes';

// Reads the options among a command's arguments, by the rules that Redis reads them by.

/** A command's arguments, without its name. */
export type Words = readonly (string | Buffer)[];

/** Longer than any option's name. No more of an argument is read than this, since it may be a big value. */
const LONGEST_OPTION = 16;

/** Redis reads options and patterns as C strings, which end at a zero byte. */
function beforeZeroByte(text: string): string {
  return text.split('\0', 1)[0]!;
}

/** The argument at `at` as the name of an option: in upper case, and '' if there is none. */
export function optionAt(args: Words, at: number): string {
  const start = args[at]?.slice(0, LONGEST_OPTION) ?? '';
  return beforeZeroByte(start.toString()).toUpperCase();
}

/** A command's name and its first argument, which may be a subcommand, as in `SCRIPT LOAD`. */
export function titleOf(name: string, args: Words): string {
  return `${name} ${optionAt(args, 0)}`;
}

export interface SortOption {
  readonly name: 'BY' | 'GET' | 'STORE';
  /** The place of its name among the arguments. Its value comes next. */
  readonly at: number;
}

/** The options of a SORT that lead to other keys. */
export function sortOptionsIn(args: Words): SortOption[] {
  const options: SortOption[] = [];
  for (let at = 1; at < args.length - 1; at++) {
    const name = optionAt(args, at);
    if (name === 'LIMIT') at += 2;
    if (name !== 'BY' && name !== 'GET' && name !== 'STORE') continue;
    options.push({ name, at });
    at += 1;
  }
  return options;
}

/** A pattern of SORT's BY or GET. For each element, it reads the key whose name is `start`, the element and `end`. */
export interface SortPattern {
  readonly option: 'BY' | 'GET';
  readonly start: Bytes;
  readonly end: Bytes;
  /** It reads a hash if it names a field, as `cart:*->total` does. */
  readonly reads: 'hash' | 'string';
  readonly field: Bytes | undefined;
}

/** Undefined for a pattern with no star, such as `nosort` or `#`, which reads no key. */
export function sortPatternOf(option: SortPattern['option'], pattern: Bytes): SortPattern | undefined {
  const searched = beforeZeroByte(pattern);
  const starAt = searched.indexOf('*');
  if (starAt < 0) return undefined;
  const arrowAt = searched.indexOf('->', starAt);
  const hasField = arrowAt >= 0 && arrowAt + 2 < searched.length;
  const start = pattern.slice(0, starAt) as Bytes;
  const end = pattern.slice(starAt + 1, hasField ? arrowAt : undefined) as Bytes;
  const field = hasField ? (pattern.slice(arrowAt + 2) as Bytes) : undefined;
  return { option, start, end, reads: hasField ? 'hash' : 'string', field };
}

/** The BY and GET patterns of a SORT that read keys. */
export function sortPatternsIn(args: readonly Bytes[]): SortPattern[] {
  return sortOptionsIn(args).flatMap(({ name, at }) =>
    name === 'STORE' ? [] : (sortPatternOf(name, args[at + 1]!) ?? []),
  );
}

/** Whether some element would lead the pattern to `key`. */
export function canReach({ start, end }: SortPattern, key: Bytes): boolean {
  return key.length >= start.length + end.length && key.startsWith(start) && key.endsWith(end);
}

/** ON or OFF, if a command is CLIENT TRACKING. */
export function trackingSwitchIn({ name, args }: { name: string; args: Words }): string | undefined {
  return name === 'CLIENT' && optionAt(args, 0) === 'TRACKING' ? optionAt(args, 1) : undefined;
}
