import { describe } from '../arguments';

// JSON that is never changed in silence: what would not survive being written or read is an error.

/** The kinds of object that JSON gives back as they were. */
const KEPT_KINDS = ['Object', 'Array'];

/** Matches text that may hold a number which JavaScript would round, or read as Infinity. Other text needs no check. */
const LONG_NUMBER = /\d{16}|\d[eE]\+?\d{3}/;

/** Such as 'Object', 'Date' or 'Map'. */
function kindOfObject(value: object): string {
  return Object.prototype.toString.call(value).slice('[object '.length, -1);
}

/** Describes `value` if JSON.stringify would turn it into something else. `parent` is what contains it. */
function lossIn(value: unknown, parent: unknown, allowDates: boolean): string | undefined {
  if (typeof value === 'number') return Number.isFinite(value) ? undefined : describe(value);
  if (typeof value === 'function' || typeof value === 'symbol') return describe(value);
  if (value === undefined && Array.isArray(parent)) return describe(value);
  if (typeof value !== 'object' || value === null) return undefined;
  const kind = kindOfObject(value);
  const isKept = KEPT_KINDS.includes(kind) || (allowDates && kind === 'Date');
  return isKept ? undefined : `a ${kind}`;
}

/**
 * As JSON.stringify, but a value that JSON cannot hold, such as NaN or a Map, is an error. So is a Date, which would
 * come back as a string, unless the caller deals with that and says so by `allowDates` or `dateAs`.
 */
export function stringifyJson(
  value: unknown,
  { allowDates = false, dateAs }: { allowDates?: boolean; dateAs?: (date: Date) => string } = {},
): string {
  // `converted` has been through toJSON already, so the original is taken from its parent.
  function replacer(this: Record<string, unknown>, key: string, converted: unknown): unknown {
    const original = this[key];
    if (dateAs && original instanceof Date) return dateAs(original);
    const loss = lossIn(original, this, allowDates);
    if (!loss) return converted;
    const place = key === '' ? '' : ` at ${JSON.stringify(key)}`;
    throw new Error(`JSON cannot hold ${loss}${place}`);
  }
  const text = JSON.stringify(value, replacer) as string | undefined;
  if (text === undefined) throw new Error('JSON cannot hold undefined');
  return text;
}

/** Whether `digits` is an integer that reading it as `value` has changed. */
export function isRounded(digits: string, value: number): boolean {
  return !Number.isSafeInteger(value) && /^[+-]?\d+$/.test(digits) && String(value) !== digits;
}

/** The position after the quote that closes a string of valid JSON. */
function endOfString(text: string, openingQuote: number): number {
  for (let quote = text.indexOf('"', openingQuote + 1); ; quote = text.indexOf('"', quote + 1)) {
    let backslashes = 0;
    while (text[quote - 1 - backslashes] === '\\') backslashes++;
    if (backslashes % 2 === 0) return quote + 1;
  }
}

/** The punctuation and numbers of valid JSON, each with its position. */
function* tokensOutsideStrings(text: string): Generator<[token: string, at: number]> {
  const pattern = /["{}[\],:]|-?\d[\d.eE+-]*/g;
  for (let match = pattern.exec(text); match; match = pattern.exec(text)) {
    if (match[0] === '"') pattern.lastIndex = endOfString(text, match.index);
    else yield [match[0], match.index];
  }
}

function parseLoosely(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    // The parser's own message is dropped, since it quotes the stored value.
    throw new Error('it is not JSON');
  }
}

/**
 * As JSON.parse, but it throws for an integer that would be rounded, such as a 64-bit id, and for a number that would
 * become Infinity.
 */
export function parseJson(text: string): unknown {
  const value = parseLoosely(text);
  if (!LONG_NUMBER.test(text)) return value;
  for (const [token] of tokensOutsideStrings(text)) {
    const number = Number(token);
    if (Math.abs(number) === Infinity || isRounded(token, number)) {
      throw new Error('it holds a number with more digits than JavaScript keeps, such as a 64-bit id');
    }
  }
  return value;
}

/** The members of a JSON object, each value as the very text that it has there. */
export function splitMembers(text: string): [name: string, json: string][] {
  const value = parseLoosely(text);
  if (typeof value !== 'object' || value === null || Array.isArray(value)) {
    throw new Error('it is not a JSON object');
  }
  const members: [string, string][] = [];
  let depth = 0;
  // The positions of the brace or comma before the present member, and of the colon after its name.
  let start = 0;
  let colon = -1;
  for (const [token, at] of tokensOutsideStrings(text)) {
    if (depth === 1 && token === ':') colon = at;
    const endsMember = depth === 1 && (token === ',' || token === '}') && colon > start;
    if (endsMember) {
      const name = JSON.parse(text.slice(start + 1, colon)) as string;
      members.push([name, text.slice(colon + 1, at).trim()]);
    }
    if (token === '{' || token === '[') depth++;
    else if (token === '}' || token === ']') depth--;
    if (depth === 1 && (token === '{' || token === ',')) start = at;
  }
  return members;
}

/** The reverse of `splitMembers`. */
export function joinMembers(members: Iterable<[name: string, json: string]>): string {
  const texts = Array.from(members, ([name, json]) => `${JSON.stringify(name)}:${json}`);
  return `{${texts.join(',')}}`;
}
