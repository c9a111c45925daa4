import { integerAt } from '../adapters/sockets/resp';
import { type Bytes, toBuffer } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { keywordOf } from '../redis/spelling';
import { wordsOf } from './inline-command';

// Redis's default limits.
const MAX_LINE = 64 * 1024;
const MAX_WORDS = 2 ** 31 - 1;
const MAX_BULK = 512 * 1024 * 1024;
const MAX_REQUEST = 1024 * 1024 * 1024;
const BEFORE_LOGIN = { words: 10, bulk: 16_384 };
/** What a word costs in memory beside its bytes. */
const WORD_OVERHEAD = 100;

const STAR = '*'.charCodeAt(0);
const DOLLAR = '$'.charCodeAt(0);
const CR = '\r'.charCodeAt(0);
const LF = '\n'.charCodeAt(0);

export class ProtocolError extends Error {}

export interface Frame {
  readonly name: Keyword;
  /** The command's name first, as the client spelled it. */
  readonly words: Buffer[];
  /** The whole request as it was received. Undefined if it came in pieces or as an inline command. */
  readonly bytes: Buffer | undefined;
}

export function frameOf(words: Buffer[], bytes?: Buffer): Frame {
  return { name: keywordOf(words[0]!.toString('latin1')), words, bytes };
}

/** Cuts a client's bytes into commands, in time linear in their length however they arrive. */
export class RequestFramer {
  /**
   * Until this is set, the framer stops at a request so big that Redis would take it only from a client that has logged
   * in.
   */
  isTrusted = false;
  /**
   * Set while the framer is stopped at such a request. It is the error that Redis gives if the client has not logged
   * in.
   */
  needsTrust: ProtocolError | undefined;
  /** How many bytes have arrived that the framer has not begun to read. */
  backlog = 0;
  private chunks: Buffer[] = [];
  private buffer: Buffer = Buffer.alloc(0);
  private at = 0;
  /** How many bytes are needed, from `at` on, before reading can go on. */
  private wanted = 1;
  /** Where the request began in `buffer`, or -1. */
  private start = -1;
  private words: Buffer[] = [];
  private wordsLeft = 0;
  /** The length of the word whose header has been read, or -1. */
  private bulkLength = -1;
  /** What the request costs in memory so far. */
  private size = 0;

  push(chunk: Buffer): void {
    this.chunks.push(chunk);
    this.backlog += chunk.length;
  }

  /** Undefined until another command is whole. After a ProtocolError it must not be used. */
  next(): Frame | undefined {
    this.needsTrust = undefined;
    while (!this.needsTrust && this.fill()) {
      const frame = this.bulkLength >= 0 ? this.readBulk() : this.readLine();
      if (frame) return frame;
    }
    return undefined;
  }

  /** Makes `buffer` have the bytes that are wanted, if they have arrived. */
  private fill(): boolean {
    const left = this.buffer.length - this.at;
    if (left >= this.wanted) return true;
    if (left + this.backlog < this.wanted) return false;
    let count = 0;
    let taken = 0;
    for (; left + taken < this.wanted; count++) taken += this.chunks[count]!.length;
    const chunks = this.chunks.splice(0, count);
    this.buffer =
      left === 0 && count === 1 ? chunks[0]! : Buffer.concat([this.buffer.subarray(this.at), ...chunks]);
    this.backlog -= taken;
    this.at = 0;
    this.start = -1;
    return true;
  }

  private readLine(): Frame | undefined {
    const { buffer, at } = this;
    const isInline = this.wordsLeft === 0 && buffer[at] !== STAR;
    // What was looked through before the line was whole is not looked through again.
    let end = at + Math.max(0, this.wanted - 2);
    const last = Math.min(buffer.length, at + MAX_LINE + 2);
    while (end < last && buffer[end] !== (isInline ? LF : CR)) end++;
    const next = end + (isInline ? 1 : 2);
    if (end - at > MAX_LINE) throw new ProtocolError(`too big ${this.nameOfLine(isInline)}`);
    if (next > buffer.length) {
      this.wanted = buffer.length - at + 1;
      return undefined;
    }
    this.wanted = 1;
    if (isInline) return this.readInline(next);
    const isTaken = this.wordsLeft === 0 ? this.beginRequest(end) : this.beginBulk(end);
    if (isTaken) this.at = next;
    return undefined;
  }

  /** What Redis's errors call the line that is being read. */
  private nameOfLine(isInline: boolean): string {
    if (isInline) return 'inline request';
    return this.wordsLeft === 0 ? 'mbulk count string' : 'bulk count string';
  }

  private readInline(next: number): Frame | undefined {
    const words = wordsOf(this.buffer.toString('latin1', this.at, next) as Bytes);
    if (!words) throw new ProtocolError('unbalanced quotes in request');
    this.at = next;
    return words.length > 0 ? frameOf(words.map(toBuffer)) : undefined;
  }

  private beginRequest(end: number): boolean {
    const count = integerAt(this.buffer, this.at + 1, end);
    if (!(count <= MAX_WORDS)) throw new ProtocolError('invalid multibulk length');
    if (count > BEFORE_LOGIN.words && !this.isTrusted) return this.stop('unauthenticated multibulk length');
    this.start = this.at;
    this.wordsLeft = Math.max(0, count);
    this.size = 0;
    return true;
  }

  private beginBulk(end: number): boolean {
    const first = this.buffer[this.at]!;
    if (first !== DOLLAR) throw new ProtocolError(`expected '$', got '${String.fromCharCode(first)}'`);
    const length = integerAt(this.buffer, this.at + 1, end);
    if (!(length >= 0 && length <= MAX_BULK)) throw new ProtocolError('invalid bulk length');
    if (length > BEFORE_LOGIN.bulk && !this.isTrusted) return this.stop('unauthenticated bulk length');
    this.size += length + WORD_OVERHEAD;
    if (this.size > MAX_REQUEST) throw new ProtocolError('too big request');
    this.bulkLength = length;
    this.wanted = length + 2;
    return true;
  }

  private readBulk(): Frame | undefined {
    const { buffer, words } = this;
    words.push(buffer.subarray(this.at, this.at + this.bulkLength));
    this.at += this.wanted;
    this.bulkLength = -1;
    this.wanted = 1;
    this.wordsLeft--;
    if (this.wordsLeft > 0) return undefined;
    this.words = [];
    return frameOf(words, this.wholeRequest());
  }

  /** The request that has just ended, if it lies in one buffer. */
  private wholeRequest(): Buffer | undefined {
    const { buffer, start, at } = this;
    if (start < 0) return undefined;
    return start === 0 && at === buffer.length ? buffer : buffer.subarray(start, at);
  }

  private stop(reason: string): false {
    this.needsTrust = new ProtocolError(reason);
    return false;
  }
}
