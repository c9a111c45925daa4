import type { Bytes } from '../../redis/bytes';
import type { Element } from '../placement';

const INFINITE = /^[+-]?inf(inity)?$/i;
export const DECIMAL = /^[+-]?(\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?$/i;
const HEX = /^[+-]?0x(?=\.?[\da-f])([\da-f]*)(?:\.([\da-f]*))?(?:p([+-]?\d+))?$/i;

/**
 * Parses a number as C's strtod does, or gives NaN. With `mustFit`, a number that is too large or too small for a
 * double gives NaN too.
 */
export function parseFloatAsRedis(text: string, mustFit = false): number {
  const sign = text.startsWith('-') ? -1 : 1;
  if (INFINITE.test(text)) return sign * Infinity;
  const hex = HEX.exec(text);
  const [, whole, fraction = '', power = '0'] = hex ?? DECIMAL.exec(text) ?? [];
  if (whole === undefined) return NaN;
  if (!/[1-9a-f]/i.test(whole + fraction)) return sign * 0;
  const value = hex
    ? sign * Number(`0x${whole}${fraction}`) * 2 ** (Number(power) - 4 * fraction.length)
    : Number(text);
  return mustFit && (value === 0 || !Number.isFinite(value)) ? NaN : value;
}

/**
 * The number in a bound of a range of scores, which comes after a ( if it is exclusive. NaN if there is none. Redis reads
 * it with C's strtod, which stops at a zero byte, skips leading white space, and takes an empty text for 0.
 */
export function scoreOfBound(bound: string): number {
  const score = bound.replace(/^\(|\0.*/gs, '');
  return score === '' ? 0 : parseFloatAsRedis(score.replace(/^[ \t-\r]+/, ''));
}

/** The value of a score that Redis gave. */
export function scoreValue(text: string): number {
  const value = Number(text);
  return Number.isNaN(value) ? parseFloatAsRedis(text) : value;
}

/** A score in a reply, as text. RESP3 reply mapping gives a number, where every other setting gives Redis's own text. */
export function scoreText(reply: string | number): Bytes {
  if (typeof reply === 'string') return reply as Bytes;
  if (Object.is(reply, -0)) return '-0' as Bytes;
  return String(reply).replace('Infinity', 'inf') as Bytes;
}

/** Flattens a native reply of members and scores, or of fields and values, which RESP3 gives in pairs. */
export function flatPairs(reply: unknown): Bytes[] {
  const items = reply as (Bytes | number | (Bytes | number)[])[];
  if (items.length === 0 || (typeof items[0] === 'string' && typeof items[1] === 'string')) {
    return items as Bytes[];
  }
  const flat: Bytes[] = [];
  for (const item of items) {
    if (typeof item === 'object') flat.push(item[0] as Bytes, scoreText(item[1]!));
    else flat.push(scoreText(item));
  }
  return flat;
}

/** An element of a sorted set, with its score as a number. */
export interface Scored {
  readonly element: Element;
  readonly value: number;
}

export function scored(element: Element): Scored {
  return { element, value: scoreValue(element[1]) };
}

/** By score, then by the member's bytes, as Redis orders them. */
export function compareScored(a: Scored, b: Scored): number {
  if (a.value !== b.value) return a.value < b.value ? -1 : 1;
  const memberA = a.element[0];
  const memberB = b.element[0];
  if (memberA === memberB) return 0;
  return memberA < memberB ? -1 : 1;
}
