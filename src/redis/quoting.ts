import { type Bytes, toBuffer, toBytes, toName } from './bytes';

// Controls, bidirectional overrides and line separators: all that could make a terminal act or lie.
const UNSAFE_IN_TEXT = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
const UNSAFE_IN_BINARY = /[^\x20-\x7e]/g;

function hexEscapes(bytes: Bytes): string {
  return toBuffer(bytes).toString('hex').replace(/../g, '\\x$&');
}

/** Text that is safe to print on one line. */
export function neutralize(text: string): string {
  return text.replace(UNSAFE_IN_TEXT, (character) => hexEscapes(toBytes(character)));
}

/** The same JSON, with the unsafe characters that JSON.stringify leaves alone escaped too. */
export function safeJson(json: string): string {
  const escape = (unit: string): string => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`;
  return json.replace(UNSAFE_IN_TEXT, (character) =>
    character === '\n' ? character : character.replace(/[^]/g, escape),
  );
}

/** A name as readable text, with \xNN for unsafe bytes and \\ for a backslash. `unescapeName` reverses it. */
export function printable(bytes: Bytes): string {
  const name = toName(bytes.replaceAll('\\', '\\\\') as Bytes);
  if (typeof name === 'string') return neutralize(name);
  return toBytes(name).replace(UNSAFE_IN_BINARY, (byte) => hexEscapes(byte as Bytes));
}

export function unescapeName(text: string): Bytes {
  return toBytes(text).replace(/\\(?:\\|x([0-9a-f]{2}))/gi, (_, hex?: string) =>
    hex ? String.fromCharCode(parseInt(hex, 16)) : '\\',
  ) as Bytes;
}

export function quoted(bytes: Bytes): string {
  return `"${printable(bytes)}"`;
}

/** Text as one word of a POSIX shell. */
export function shellWord(text: string): string {
  return /^[\w:.@/-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

/** Bytes as redis-cli reads them from its input. */
function inputWord(bytes: Bytes): string {
  return `"${bytes.replace(/[^\x20-\x7e]|["\\]/g, (byte) => hexEscapes(byte as Bytes))}"`;
}

/** A Redis command as one line of redis-cli's input, in one word that is safe to paste into a POSIX shell. */
export function redisCliLine(words: readonly Bytes[]): string {
  return shellWord(words.map(inputWord).join(' '));
}

/** A Redis command as redis-cli's arguments, safe to paste into a POSIX shell. */
export function redisCliArguments(words: readonly Bytes[]): string {
  const texts = words.map(printable);
  if (!texts.some((text) => text.includes('\\'))) return texts.map(shellWord).join(' ');
  return ['--quoted-input', ...words.map(inputWord).map(shellWord)].join(' ');
}

/** A keyshard command line about `key` that is safe to paste into a POSIX shell. */
export function commandLine(command: string, key: Bytes, flags = ''): string {
  const text = printable(key);
  const word = shellWord(text);
  const options = [flags, text.includes('\\') ? '--escaped' : ''].filter(Boolean);
  const words = text.startsWith('-') ? [...options, '--', word] : [word, ...options];
  return `keyshard ${command} ${words.join(' ')}`;
}
