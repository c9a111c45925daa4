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
  /** The last socket that it was written to, and so the one that answered. */
  socket?: Socket;
  /** It went to another socket before, so a copy may still be on its way. */
  wasResent?: boolean;
  /** Every socket that it was written to, if the caller gives a list to fill. */
  sockets?: Socket[];
}

/** A short string is cheaper to hand to a socket than a Buffer is to make. */
const SHORT_REQUEST = 1024;

function bulkString(text: string): string {
  return `$${text.length}\r\n${text}\r\n`;
}

/** A command in Redis's protocol. A string is ASCII. */
export function encodeCommand(name: string, args: readonly Arg[]): string | Buffer {
  let request = `*${args.length + 1}\r\n${bulkString(name)}`;
  for (const arg of args) request += bulkString(String(arg));
  const isShortText = request.length < SHORT_REQUEST && isAscii(request);
  return isShortText ? request : Buffer.from(request, 'latin1');
}
