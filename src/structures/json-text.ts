import { describe } from '../arguments';

const KEPT_KINDS = ['[object Object]', '[object Array]'];

/** What JSON.stringify would turn into something else in silence. */
function lossIn(value: unknown, isInArray: boolean, allowDates: boolean): string | undefined {
  if (typeof value === 'number') return Number.isFinite(value) ? undefined : describe(value);
  if (typeof value === 'function' || typeof value === 'symbol' || (value === undefined && isInArray)) {
    return describe(value);
  }
  if (typeof value !== 'object' || value === null) return undefined;
  const kind = Object.prototype.toString.call(value);
  return KEPT_KINDS.includes(kind) || (allowDates && kind === '[object Date]')
    ? undefined
    : `a ${kind.slice(8, -1)}`;
}

/** A Date comes back as a string, so it is allowed only where something deals with that. */
export function stringifyJson(
  value: unknown,
  { allowDates = false, dateAs }: { allowDates?: boolean; dateAs?: (date: Date) => string } = {},
): string {
  const text = JSON.stringify(
    value,
    function (this: Record<string, unknown>, key: string, converted: unknown) {
      if (dateAs && this[key] instanceof Date) return dateAs(this[key]);
      const loss = lossIn(this[key], Array.isArray(this), allowDates);
      if (loss) throw new Error(`JSON cannot hold ${loss}${key && ` at ${JSON.stringify(key)}`}`);
      return converted;
    },
  ) as string | undefined;
  if (text === undefined) throw new Error('JSON cannot hold undefined');
  return text;
}

/** Whether `digits` is an integer that reading it as `value` has changed. */
export function isRounded(digits: string, value: number): boolean {
  return !Number.isSafeInteger(value) && /^[+-]?\d+$/.test(digits) && String(value) !== digits;
}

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
  for (let match; (match = pattern.exec(text));) {
    if (match[0] === '"') pattern.lastIndex = endOfString(text, match.index);
    else yield [match[0], match.index];
  }
}

function parseLoosely(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    // The parser's own message quotes the value.
    throw new Error('it is not JSON');
  }
}

/** As JSON.parse, but a 64-bit id is an error instead of another id. */
export function parseJson(text: string): unknown {
  const value = parseLoosely(text);
  if (!/\d{16}|\d[eE]\+?\d{3}/.test(text)) return value;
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
  let [depth, start, colon] = [0, 0, -1];
  for (const [token, at] of tokensOutsideStrings(text)) {
    if (depth === 1 && token === ':') colon = at;
    if (depth === 1 && (token === ',' || token === '}') && colon > start) {
      members.push([JSON.parse(text.slice(start + 1, colon)) as string, text.slice(colon + 1, at).trim()]);
    }
    if (token === '{' || token === '[') depth++;
    else if (token === '}' || token === ']') depth--;
    if (depth === 1 && (token === '{' || token === ',')) start = at;
  }
  return members;
}

export function joinMembers(members: Iterable<[name: string, json: string]>): string {
  return `{${Array.from(members, ([name, json]) => `${JSON.stringify(name)}:${json}`).join(',')}}`;
}
