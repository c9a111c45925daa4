import type { Bytes } from '../../redis/bytes';

const INFINITE = /^[+-]?inf(inity)?$/i;
export const DECIMAL = /^[+-]?(\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?$/i;
const HEX = /^[+-]?0x(?=\.?[\da-f])([\da-f]*)(?:\.([\da-f]*))?(?:p([+-]?\d+))?$/i;

/** As C's strtod reads it; NaN if it would not. With `mustFit`, also NaN if it is too large or too small for a double. */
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

/** Of a score that Redis gave. */
export function scoreValue(text: string): number {
  const value = Number(text);
  return Number.isNaN(value) ? parseFloatAsRedis(text) : value;
}

/** RESP3 reply mapping gives a number, where every other setting gives Redis's own text. */
export function scoreText(reply: string | number): Bytes {
  if (typeof reply === 'string') return reply as Bytes;
  return (Object.is(reply, -0) ? '-0' : String(reply).replace('Infinity', 'inf')) as Bytes;
}

/** A native reply of members and scores, or of fields and values, which RESP3 gives in pairs. */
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

/** By score, then by bytes, as Redis orders them. */
export function compareScored(memberA: Bytes, a: number, memberB: Bytes, b: number): number {
  return a !== b ? (a < b ? -1 : 1) : memberA === memberB ? 0 : memberA < memberB ? -1 : 1;
}
