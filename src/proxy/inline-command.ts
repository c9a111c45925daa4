import type { Bytes } from '../redis/bytes';

const SPACE = /[ \t\r\n\v\f]*/y;
/** A bare start, then perhaps a part in double or in single quotes, and then a space or the end. */
const WORD = /([^ \t\r\n"']*)(?:"((?:[^"\\]|\\[^])*)"|'((?:\\'|[^'\\]|\\(?!'))*)')?(?=[ \t\r\n\v\f]|$)/y;
const ESCAPES: Partial<Record<string, string>> = { n: '\n', r: '\r', t: '\t', b: '\b', a: '\x07' };

function unescaped(text: string): string {
  return text.replace(/\\(?:x([\da-fA-F]{2})|([^]))/g, (_, hex: string | undefined, char: string) =>
    hex ? String.fromCharCode(parseInt(hex, 16)) : (ESCAPES[char] ?? char),
  );
}

/** The words of a command that was typed as a line, by Redis's rules. Undefined if its quotes do not balance. */
export function wordsOf(given: Bytes): Bytes[] | undefined {
  const [line] = given.split('\0', 1) as [string];
  const words: Bytes[] = [];
  for (let at = 0; ; at = WORD.lastIndex) {
    SPACE.lastIndex = at;
    SPACE.test(line);
    if (SPACE.lastIndex === line.length) return words;
    WORD.lastIndex = SPACE.lastIndex;
    const match = WORD.exec(line);
    if (!match) return undefined;
    const [, bare, double = '', single = ''] = match;
    words.push((bare! + unescaped(double) + single.replaceAll("\\'", "'")) as Bytes);
  }
}
