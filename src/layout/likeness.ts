import { memoized } from '../memoized';
import type { Bytes } from '../redis/bytes';

// Keys are *alike* if their names differ only in an id, as cart:1 and cart:2 do. keyshard assumes that the same code
// uses them all. A *likeness* is such a name with a star for each id, as in cart:*. It is part of the stored format.

/** Numbers, UUIDs, hashes, dates and addresses; but not words such as v2 or oauth2. */
export const LOOKS_LIKE_ID = /^\{?\d|\d.*\d|@|^.{32}/s;

/** Stands in a name for an id that is not known. */
export const SOME_ID = '0' as Bytes;

/** Names are compared by their segments, the parts between colons. Only this many are compared. */
const MOST_SEGMENTS = 12;

export interface Likeness {
  readonly like: Bytes;
  /** False if no star stands for text with a digit, as in cart:count. Such a name may belong to another kind of key. */
  readonly isSure: boolean;
}

/** The texts between a glob's stars. */
const piecesOf = memoized((glob: string): readonly string[] => glob.split('*'));

/**
 * What each star of `glob` stands for in `text`, or undefined if the text does not match. The star is the only
 * wildcard.
 */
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

/**
 * The likeness of `gap`, the text that one star of the application's pattern stands for. Each segment that looks like
 * an id becomes a star. If none does, as in alice:cart, any of them may be the id, so all become stars.
 */
function withStars(gap: string): string {
  if (!gap.includes(':')) return '*';
  const segments = gap.split(':', MOST_SEGMENTS);
  const hasId = segments.some((segment) => LOOKS_LIKE_ID.test(segment));
  return segments.map((segment) => (hasId && !LOOKS_LIKE_ID.test(segment) ? segment : '*')).join(':');
}

/**
 * The likeness of a name that matches no pattern more exact than a lone star. Its first word is kept, since that
 * usually says what kind of key it is.
 */
function withStarsAfterFirstWord(name: string): string {
  const [first] = name.split(':', 1) as [string];
  const head = LOOKS_LIKE_ID.test(first) ? `${/^[A-Za-z]*/.exec(first)![0]}*` : first;
  return first === name ? head : `${head}:${withStars(name.slice(first.length + 1))}`;
}

/**
 * The likeness of `key`. `globs` are the application's patterns, with no wildcard but the star, and without the
 * client's key `prefix`. The longest pattern that matches says where the ids are.
 */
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

/** Whether `key` matches the likeness. A star stands for any text within one segment. */
export function isLike(key: Bytes, like: Bytes): boolean {
  const segments = key.split(':', MOST_SEGMENTS);
  const wanted = like.split(':', MOST_SEGMENTS);
  return segments.length === wanted.length && wanted.every((glob, at) => gapsIn(segments[at]!, glob));
}

/**
 * The likeness with a star for each segment between its first one and its last id: cart:acme:* becomes cart:*:*. Such a
 * segment may be a tenant's name, or may say what kind of key it is, and the name alone does not tell which.
 */
export function widened(like: Bytes): Bytes {
  const segments = like.split(':');
  const lastIdAt = segments.findLastIndex((segment) => segment.includes('*'));
  return segments.map((segment, at) => (at > 0 && at < lastIdAt ? '*' : segment)).join(':') as Bytes;
}
