import type { Bytes } from '../redis/bytes';
import { parseCompanion } from './names';

/** One token of a glob: a run of stars, a class in brackets, a character after a backslash, or any other character. */
const GLOB_TOKEN = /\*+|\[(?:\\[^]|[^\]\\])*\]|\\[^]|[^]/g;
/** One member of a class: a character after a backslash, a range such as a-z, or any other character. */
const CLASS_MEMBER = /\\([^])|([^])-([^])|[^]/g;

/** A character in a form that has no special meaning anywhere in a regular expression. */
function escaped(character: string): string {
  return `\\x${character.charCodeAt(0).toString(16).padStart(2, '0')}`;
}

function translateClassMember(member: string, afterBackslash?: string, from?: string, to?: string): string {
  if (!from) return escaped(afterBackslash ?? member);
  // Redis takes the two ends of a range in either order.
  const ends = [from, to!].sort();
  return ends.map(escaped).join('-');
}

/** Translates a token of a glob into a regular expression. Stars become one star, for the caller to deal with. */
function translateToken(token: string): string {
  if (token.startsWith('*')) return '*';
  if (token === '?') return '[^]';
  const isClass = token.length > 1 && token.startsWith('[');
  if (!isClass) return escaped(token.at(-1)!);
  const negation = token.startsWith('[^') ? '^' : '';
  const members = token.slice(1 + negation.length, -1);
  return `[${negation}${members.replace(CLASS_MEMBER, translateClassMember)}]`;
}

/** The part of a glob before its first special character. Every name that matches begins with it. */
export function literalStart(glob: Bytes): Bytes {
  return /^[^*?[\\]*/.exec(glob)![0] as Bytes;
}

/** A regular expression that matches the names that Redis's glob does. */
export function globToRegExp(glob: Bytes): RegExp {
  const [start, ...afterStars] = glob.replace(GLOB_TOKEN, translateToken).split('*');
  const pieces = afterStars.map((piece, at) => {
    const isLast = at === afterStars.length - 1;
    if (isLast) return `[^]*${piece}`;
    // A lookahead and a reference to its group match the piece at its earliest place, and never backtrack.
    // Otherwise a glob with several stars would try every combination of places.
    return `(?=([^]*?${piece}))\\${at + 1}`;
  });
  return new RegExp(`^${start}${pieces.join('')}$`);
}

/**
 * A SCAN pattern that matches the user's keys, and also keyshard's own keys for each of those. No single glob can do
 * that, since keyshard's names have a tag inserted and a suffix added.
 */
export class KeyPattern {
  /** The pattern to give to SCAN. It lets through all that `matches` may accept, and more. */
  readonly coarse: Bytes;
  private readonly exact: RegExp;

  constructor(glob: Bytes) {
    // keyshard's own names begin as the user's key does only up to its first brace, where their tag goes.
    const [commonStart] = literalStart(glob).split('{');
    this.coarse = `${commonStart}*` as Bytes;
    this.exact = globToRegExp(glob);
  }

  matches(name: Bytes): boolean {
    return this.exact.test(parseCompanion(name)?.key ?? name);
  }
}
