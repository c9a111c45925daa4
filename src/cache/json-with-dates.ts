import { randomUUID } from 'node:crypto';
import type { Codec } from '../structures/codecs';
import { parseJson, stringifyJson } from '../structures/json-text';

// Loaders often return database rows. A Date is stored as its ISO text with the first character escaped, which
// JSON.stringify never does: any other reader still finds that text.

/** Stands before a Date's text while it is encoded or decoded. It is random, so that no value has it by chance. */
const MARK = randomUUID();
const MARKED = new RegExp(`"${MARK}(.)`, 'g');
/** The start of a string whose first character is an escaped digit or sign. */
const ESCAPED = /"\\u00(?=[23])/g;

/** Turns each marked string in a parsed value into a Date. */
function revived(value: unknown): unknown {
  if (typeof value === 'string') return value.startsWith(MARK) ? new Date(value.slice(MARK.length)) : value;
  if (typeof value !== 'object' || value === null) return value;
  return Array.isArray(value)
    ? value.map(revived)
    : Object.fromEntries(Object.entries(value).map(([name, item]) => [name, revived(item)]));
}

export const JSON_WITH_DATES: Codec<unknown> = {
  encode(value) {
    const marked = stringifyJson(value, { dateAs: (date) => MARK + date.toISOString() });
    return marked.replace(MARKED, (_, first: string) => `"\\u00${first.charCodeAt(0).toString(16)}`);
  },
  decode(text: string) {
    const marked = text.replace(ESCAPED, `"${MARK}\\u00`);
    return marked === text ? parseJson(text) : revived(parseJson(marked));
  },
};
