import { memoized } from '../memoized';
import type { Bytes } from '../redis/bytes';

// Keys are *alike* if their names differ only in an id, as cart:1 and cart:2 do. The same code is taken to use them all.
// A *likeness* is such a name with a star for each id, as in cart:*. It is stored format.

/** Numbers, UUIDs, hashes, dates and addresses; but not words such as v2 or oauth2. */
export const LOOKS_LIKE_ID = /^\{?\d|\d.*\d|@|^.{32}/s;

/** Stands in a name for an id that is not known. */
export const SOME_ID = '0' as Bytes;

/** The segments of a name after these are not compared. */
const MOST_SEGMENTS = 12;

export interface Likeness {
  readonly like: Bytes;
  /** False if its stars stand for no digit, as in cart:count. Such a name may be that of another kind of key. */
  readonly isSure: boolean;
}

/** The texts between a glob's stars. */
const piecesOf = memoized((glob: string): readonly string[] => glob.split('*'));

/** What each star of `glob` stands for in `text`. Undefined if it does not match. Its other characters are themselves. */
function gapsIn(text: string, glob: string): string[] | undefined {
  const [first, ...pieces] = piecesOf(glob) as [string, ...string[]];
  if (!text.startsWith(first)) return undefined;
  const gaps: string[] = [];
  let at = first.length;
  for (const [index, piece] of pieces.entries()) {
    const found = index === pieces.length - 1 ? text.length - piece.length : text.indexOf(piece, at);
    if (found < at || !text.startsWith(piece, found)) return undefined;
    gaps.push(text.slice(at, found));
    at = found + piece.length;
  }
  return at === text.length ? gaps : undefined;
}

/** For the text that a star of the application's pattern stands for. With no id in it, as in alice:cart, any segment may be one. */
function withStars(gap: string): string {
  if (!gap.includes(':')) return '*';
  const segments = gap.split(':', MOST_SEGMENTS);
  const hasId = segments.some((segment) => LOOKS_LIKE_ID.test(segment));
  return segments.map((segment) => (hasId && !LOOKS_LIKE_ID.test(segment) ? segment : '*')).join(':');
}

/** For a pattern that is a star alone, and so says nothing. A name's first word is then taken to say what the key is. */
function withStarsAfterFirstWord(name: string): string {
  const [first] = name.split(':', 1) as [string];
  const head = LOOKS_LIKE_ID.test(first) ? `${/^[A-Za-z]*/.exec(first)![0]}*` : first;
  return first === name ? head : `${head}:${withStars(name.slice(first.length + 1))}`;
}

/** `globs` are the application's patterns, with no wildcard but the star. The longest that matches says where the ids are. */
export function likenessOf(key: Bytes, globs: readonly string[], prefix: Bytes): Likeness {
  const name = key.slice(prefix.length);
  if (globs.includes(name)) return { like: key, isSure: true };
  let glob = '*';
  let gaps = [name];
  for (const other of globs) {
    const found = other.length > glob.length ? gapsIn(name, other) : undefined;
    if (!found) continue;
    glob = other;
    gaps = found;
  }
  const starred = glob === '*' ? [withStarsAfterFirstWord(name)] : gaps.map(withStars);
  const like = piecesOf(glob).reduce((start, piece, at) => start + starred[at - 1]! + piece);
  return { like: (prefix + like) as Bytes, isSure: gaps.some((gap) => /\d/.test(gap)) };
}

/** A star of a likeness stands for any text within one segment. */
export function isLike(key: Bytes, like: Bytes): boolean {
  const segments = key.split(':', MOST_SEGMENTS);
  const wanted = like.split(':', MOST_SEGMENTS);
  return segments.length === wanted.length && wanted.every((glob, at) => gapsIn(segments[at]!, glob));
}

/**
 * The likeness with a star for each word after its first and before its last id, as cart:*:* is for cart:acme:*. Such a word
 * may be a tenant's name, or may say what the key is, and the name alone does not tell which.
 */
export function widened(like: Bytes): Bytes {
  const segments = like.split(':');
  const lastIdAt = segments.findLastIndex((segment) => segment.includes('*'));
  return segments.map((segment, at) => (at > 0 && at < lastIdAt ? '*' : segment)).join(':') as Bytes;
}
