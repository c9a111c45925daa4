import { buildReply, type Reply, type ReplyBuilder, type Shape } from '../../redis/replies';
import { KeyshardError, messageOf } from '../../errors';
import { type Bytes, toBuffer } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import { isReplyError } from '../../redis/failures';
import type { RawReplies } from '../../redis/transport';
import { ReplyFramer } from './reply-framer';

// Whole values of Redis's protocol, in versions 2 and 3.

export const CR = 13;
const MINUS = '-'.charCodeAt(0);
const ZERO = '0'.charCodeAt(0);

/** An error as the server sent it. */
class ServerError extends Error {
  override readonly name = 'ReplyError';

  constructor(readonly frame: Buffer) {
    super(frame.toString('utf8', 1, frame.length - 2));
  }
}

export function orError(frame: Buffer): Buffer | ServerError {
  return frame[0] === MINUS ? new ServerError(frame) : frame;
}

/**
 * Parses the integer between `start` and `end`. NaN unless it is written as Redis requires: no plus sign, space or
 * leading zero.
 */
export function integerAt(buffer: Buffer, start: number, end: number): number {
  const first = buffer[start] === MINUS ? start + 1 : start;
  if (first === end || end - first > 18 || (buffer[first] === ZERO && end - start > 1)) return NaN;
  let value = 0;
  for (let at = first; at < end; at++) {
    const digit = buffer[at]! - ZERO;
    value = digit >= 0 && digit <= 9 ? value * 10 + digit : NaN;
  }
  return first === start ? value : -value;
}

/** Reads a frame that is known to be whole. */
class Reader {
  at = 0;

  constructor(private readonly frame: Buffer) {}

  /**
   * Reads the next value. A map becomes a flat list. A double, and an integer that a number would round, become text.
   */
  value(): unknown {
    const { frame, at: start } = this;
    const kind = String.fromCharCode(frame[start]!);
    const end = this.endOfLine();
    if (kind === '_') return null;
    if (kind === '-') return new ServerError(frame.subarray(start, this.at));
    const number = integerAt(frame, start + 1, end);
    if ('+,(#'.includes(kind) || (kind === ':' && !Number.isSafeInteger(number))) {
      return frame.toString('latin1', start + 1, end);
    }
    if (kind === ':') return number;
    if (number < 0) return null;
    if (!'$=!'.includes(kind)) {
      return Array.from({ length: kind === '%' ? 2 * number : number }, () => this.value());
    }
    this.at += number + 2;
    return frame.toString('latin1', end + (kind === '=' ? 6 : 2), this.at - 2);
  }

  items(): (Buffer | ServerError)[] | null {
    const count = integerAt(this.frame, 1, this.endOfLine());
    if (!(count >= 0)) return null;
    const framer = new ReplyFramer();
    return Array.from({ length: this.frame[0] === '%'.charCodeAt(0) ? 2 * count : count }, () => {
      const start = this.at;
      this.at = framer.endIn(this.frame, start);
      return orError(this.frame.subarray(start, this.at));
    });
  }

  private endOfLine(): number {
    let end = this.at;
    while (this.frame[end] !== CR) end++;
    this.at = end + 2;
    return end;
  }
}

export function decode(frame: Buffer): Reply {
  return new Reader(frame).value() as Reply;
}

export function itemsOf(frame: Buffer): (Buffer | ServerError)[] | null {
  return new Reader(frame).items();
}

const bulk = (text: string): string => `$${text.length}\r\n${text}\r\n`;

function builderFor(protocol: number): ReplyBuilder<string> {
  return {
    nil: protocol === 3 ? () => '_\r\n' : (isList) => (isList ? '*-1\r\n' : '$-1\r\n'),
    status: (text) => `+${text}\r\n`,
    text: bulk,
    // The latest possible deadline is rounded up on its way through Lua.
    integer: (value) => `:${value < 2 ** 63 ? value : 2n ** 63n - 1n}\r\n`,
    double: (text) => `,${text}\r\n`,
    list: (items) => `*${items.length}\r\n${items.join('')}`,
    set: (items) => `~${items.length}\r\n${items.join('')}`,
    map: (items) => `%${items.length / 2}\r\n${items.join('')}`,
  };
}

const BUILDERS = [builderFor(2), builderFor(3)];

/** The commonest replies to a write, which are encoded only once. */
const SMALL_INTEGERS = Array.from({ length: 16 }, (_, value) => Buffer.from(`:${value}\r\n`));

export function encode(reply: Reply, shape: Shape, protocol: number): Buffer {
  const known = shape === 'integer' && typeof reply === 'number' ? SMALL_INTEGERS[reply] : undefined;
  if (known) return known;
  return toBuffer(buildReply(reply, shape, protocol, BUILDERS[protocol - 2]!) as Bytes);
}

export function encodeError(error: unknown): Buffer {
  if (error instanceof ServerError) return error.frame;
  const code = error instanceof KeyshardError ? ` ${error.code}` : '';
  const message = isReplyError(error) ? error.message : `ERR keyshard${code}: ${messageOf(error)}`;
  return Buffer.from(`-${message.replace(/[\r\n]/g, ' ')}\r\n`);
}

function encodeList(items: (Buffer | Error)[]): Buffer {
  const frames = items.map((item) => (item instanceof Error ? encodeError(item) : item));
  return Buffer.concat([Buffer.from(`*${items.length}\r\n`), ...frames]);
}

/** Replies as whole frames, in the protocol that a client speaks at the moment. */
export class FrameReplies implements RawReplies<Buffer> {
  readonly decode = decode;
  readonly itemsOf = itemsOf;

  /** `onError` hears of each error that goes into a list, as the result of a command in a transaction does. */
  constructor(
    private readonly protocol: () => number,
    private readonly onError: (error: Error) => void,
  ) {}

  encode(reply: Reply, shape: Shape): Buffer {
    return encode(reply, shape, this.protocol());
  }

  startsWith(frame: Buffer, start: string): boolean {
    const at = frame.indexOf(CR) + 2;
    return frame.toString('latin1', at, at + start.length) === start;
  }

  list(items: (Buffer | Error)[] | null): Buffer {
    for (const item of items ?? []) if (item instanceof Error) this.onError(item);
    // An aborted EXEC gives the nil of a list in RESP2, and `poppedFrom` is a shape that has that nil.
    return items ? encodeList(items) : this.encode(null, 'poppedFrom');
  }
}

const LINE_END = Buffer.from('\r\n');

export function encodeRequest(words: readonly (Arg | Buffer)[]): Buffer {
  const parts: Buffer[] = [Buffer.from(`*${words.length}\r\n`)];
  for (const word of words) {
    if (Buffer.isBuffer(word)) parts.push(Buffer.from(`$${word.length}\r\n`), word, LINE_END);
    else parts.push(toBuffer(bulk(String(word)) as Bytes));
  }
  return Buffer.concat(parts);
}
