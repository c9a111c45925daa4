import type { Bytes } from '../redis/bytes';
import { parseCompanion } from './names';

function escaped(character: string): string {
  return `\\x${character.charCodeAt(0).toString(16).padStart(2, '0')}`;
}

function translate(token: string): string {
  if (token.startsWith('*')) return '*';
  if (token === '?') return '[^]';
  if (token.length === 1 || !token.startsWith('[')) return escaped(token.at(-1)!);
  const [, negation, members] = /^\[(\^?)([^]*)\]$/.exec(token)!;
  const ranges = members!.replace(
    /\\([^])|([^])-([^])|[^]/g,
    (one, quoted?: string, from?: string, to?: string) =>
      from ? [from, to!].sort().map(escaped).join('-') : escaped(quoted ?? one),
  );
  return `[${negation}${ranges}]`;
}

/** How every name that matches begins. */
export function literalStart(glob: Bytes): Bytes {
  return /^[^*?[\\]*/.exec(glob)![0] as Bytes;
}

export function globToRegExp(glob: Bytes): RegExp {
  const [first, ...rest] = glob.replace(/\*+|\[(?:\\[^]|[^\]\\])*\]|\\[^]|[^]/g, translate).split('*');
  // What is between two stars takes its earliest place for good, or several stars would try every combination.
  const pieces = rest.map((piece, at) =>
    at < rest.length - 1 ? `(?=([^]*?${piece}))\\${at + 1}` : `[^]*${piece}`,
  );
  return new RegExp(`^${first}${pieces.join('')}$`);
}

/**
 * A SCAN pattern that also takes in keyshard's own keys for the user keys that match. Redis cannot do that
 * itself, since their names have a tag inserted and a suffix added.
 */
export class KeyPattern {
  /** For the server: it lets through all that `matches` may accept. */
  readonly coarse: Bytes;
  private readonly exact: RegExp;

  constructor(glob: Bytes) {
    this.coarse = `${/^[^*?[\\{]*/.exec(glob)![0]}*` as Bytes;
    this.exact = globToRegExp(glob);
  }

  matches(name: Bytes): boolean {
    return this.exact.test(parseCompanion(name)?.key ?? name);
  }
}
