import type { Bytes } from '../redis/bytes';

// Keys are *alike* if their names differ only in an id, as cart:1 and cart:2 do. The same code is taken to use them all.
// A *likeness* is such a name with a star for each id, as in cart:*. It is stored format.

/** Numbers, UUIDs, hashes, dates and addresses; but not words such as v2 or oauth2. */
export const LOOKS_LIKE_ID = /^\{?\d|\d.*\d|@|^.{32}/s;

/** The segments of a name after these are not compared. */
const MOST_SEGMENTS = 12;

export interface Likeness {
  readonly like: Bytes;
  /** False if no part of the name looks like an id, so that the place of the star is a guess. */
  readonly isSure: boolean;
}

function segmentsOf(name: string): string[] {
  return name.split(':', MOST_SEGMENTS);
}

/** `start` is the text before the first wildcard of the pattern that the key matches. It is kept as it is. */
export function likenessOf(key: Bytes, start: Bytes): Likeness {
  if (start === key) return { like: key, isSure: true };
  const rest = segmentsOf(key.slice(start.length));
  const starred = rest.map((segment) => (LOOKS_LIKE_ID.test(segment) ? '*' : segment));
  const isSure = starred.includes('*');
  // The id of cart:alice is where the pattern has its wildcard. With no such hint it is taken to come last.
  if (!isSure && start !== '') starred[0] = '*';
  if (!isSure && start === '' && starred.length > 1) starred[starred.length - 1] = '*';
  // A star alone would make cart123 like any name that has no colon.
  const firstWord = start === '' && starred[0] === '*' ? /^[A-Za-z]*/.exec(key)![0] : '';
  return { like: (start + firstWord + starred.join(':')) as Bytes, isSure };
}

export function isLike(key: Bytes, like: Bytes): boolean {
  const segments = segmentsOf(key);
  const wanted = segmentsOf(like);
  const fits = (part: string, at: number): boolean =>
    part.endsWith('*') ? segments[at]!.startsWith(part.slice(0, -1)) : segments[at] === part;
  return segments.length === wanted.length && wanted.every(fits);
}
