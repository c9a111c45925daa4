import { type Bytes, isAscii } from './bytes';

/** An ASCII literal in upper case: a command's name, or an option. */
export type Keyword = Uppercase<string>;
export type Arg = Bytes | Keyword | number;

/** One network connection to one server. A reconnect makes another. */
export interface Socket {
  readonly destroyed: boolean;
}

/** Where a command was written. The caller passes an empty one, and the transport fills it in. */
export interface Delivery {
  /** The last socket that the command was written to, which is the one that answered. */
  socket?: Socket;
  /** Whether the command went to another socket first. If it did, that copy may still be on its way. */
  wasResent?: boolean;
  /** Every socket that the command was written to. It is filled in only if the caller supplies the list. */
  sockets?: Socket[];
}

/** An ASCII request shorter than this is written as a string, which costs less than making a Buffer of it. */
const SHORT_REQUEST = 1024;

/** What goes ahead of a word of this length: the end of the line before, and a line with the length. */
function wordStart(length: number): string {
  return `\r\n$${length}\r\n`;
}

/** Most of the cost of encoding is in joining strings, so the starts of short words are made only once. */
const WORD_STARTS = Array.from({ length: 256 }, (_, length) => wordStart(length));

function encodeWord(word: string): string {
  return (WORD_STARTS[word.length] ?? wordStart(word.length)) + word;
}

/** Encodes a command in Redis's protocol. The result is a string only if it is short and all ASCII. */
export function encodeCommand(name: string, args: readonly Arg[]): string | Buffer {
  let request = `*${args.length + 1}${encodeWord(name)}`;
  for (const arg of args) request += encodeWord(typeof arg === 'string' ? arg : String(arg));
  request += '\r\n';
  const isShortText = request.length < SHORT_REQUEST && isAscii(request);
  return isShortText ? request : Buffer.from(request, 'latin1');
}
