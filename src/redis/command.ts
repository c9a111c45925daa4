import type { Writable } from 'node:stream';
import { type Bytes, isAscii } from './bytes';
import type { RedisClient } from './client';
import { noteCommandFailure } from './failures';
import type { SocketUse } from './socket-use';
import { ownSpelling } from './spelling';

/** An ASCII literal. Command names must be upper case: ioredis then neither reshapes nor reroutes them. */
export type Keyword = Uppercase<string>;
export type Arg = Bytes | Keyword | number;

export interface Observer {
  bytesSent: number;
  nameForIoredis(name: Keyword): string;
  /** Told of each socket that a command is written to. */
  useOf(socket: Writable): SocketUse;
}

/** Filled in as a command is written. */
export interface Delivery {
  /** The last socket that it was written to, and so the one that answered. */
  socket?: Writable;
  /** It went to another socket before, so a copy may still be on its way. */
  wasResent?: boolean;
  /** Every socket that it was written to. */
  sockets?: Writable[];
  /** As `then` on the command's promise, for the busiest calls: it costs no further promise. */
  readonly onReply?: (reply: never) => unknown;
}

interface IoredisCommand {
  name: string;
  args: unknown[];
  reject: (error: Error) => void;
  transformReply(reply: unknown): unknown;
}
type IoredisCommandClass = new (name: string, args: unknown[], options: object) => IoredisCommand;
export type CommandClass = new (
  slot: number,
  name: Keyword,
  args: Arg[],
  observer: Observer,
  delivery?: Delivery,
) => IoredisCommand;

/** A short string is cheaper to hand to a socket than a Buffer is to make. */
const SHORT_REQUEST = 1024;
const NO_ARGUMENTS = alreadyFlat([]);
const LENGTH_LINES = Array.from({ length: 256 }, (_, length) => lengthLine(length));
const REPLY_AS_BYTES = { replyEncoding: 'latin1' };

/** ioredis flattens a command's arguments, which takes long even for none. */
export function alreadyFlat(args: unknown[]): unknown[] {
  const copy = args.slice();
  copy.flat = () => args as never;
  return copy;
}

/** The prototype that holds ioredis's own command methods, whatever overrides them. */
export function commanderOf(holder: object): Record<string, unknown> {
  const parent = Object.getPrototypeOf(holder) as object;
  return 'ping' in parent ? commanderOf(parent) : (holder as never);
}

/** A Command from another copy of ioredis does not work, and Cluster does not expose its class. */
export function commandClassOf(client: RedisClient): IoredisCommandClass {
  const recorder = { options: {}, sendCommand: (command: object) => command };
  const ping = commanderOf(client).ping as (this: object) => object;
  return ping.call(recorder).constructor as IoredisCommandClass;
}

function lengthLine(length: number): string {
  return `\r\n$${length}\r\n`;
}

function encode(name: string, args: readonly Arg[]): string | Buffer {
  let request = `*${args.length + 1}${lengthLine(name.length)}${name}`;
  let isText = true;
  for (const arg of args) {
    const bytes = typeof arg === 'string' ? arg : String(arg);
    request += (LENGTH_LINES[bytes.length] ?? lengthLine(bytes.length)) + bytes;
    isText &&= request.length < SHORT_REQUEST && isAscii(bytes);
  }
  return isText ? `${request}\r\n` : Buffer.from(`${request}\r\n`, 'latin1');
}

function extend(Base: IoredisCommandClass): CommandClass {
  return class extends Base {
    constructor(
      private readonly targetSlot: number,
      private readonly keyword: Keyword,
      args: Arg[],
      private readonly observer: Observer,
      private readonly ownDelivery?: Delivery,
    ) {
      super(observer.nameForIoredis(keyword), NO_ARGUMENTS, REPLY_AS_BYTES);
      this.args = args;
      const { reject } = this;
      this.reject = (error) => {
        noteCommandFailure(error);
        reject(error);
      };
    }

    getSlot(): number {
      return this.targetSlot;
    }

    override transformReply(reply: unknown): unknown {
      const onReply = this.ownDelivery?.onReply;
      return onReply ? onReply(this.asBytes(reply) as never) : this.asBytes(reply);
    }

    private asBytes(reply: unknown): unknown {
      if (typeof reply !== 'object' || reply === null) return reply;
      if (reply instanceof Buffer) {
        return reply.length === 1 ? String.fromCharCode(reply[0]!) : reply.toString('latin1');
      }
      if (!Array.isArray(reply)) return super.transformReply(reply);
      for (let at = 0; at < reply.length; at++) reply[at] = this.asBytes(reply[at]);
      return reply;
    }

    toWritable(socket: Writable): string | Buffer {
      const use = this.observer.useOf(socket);
      use.gather();
      const delivery = this.ownDelivery;
      if (delivery && !delivery.onReply) {
        delivery.wasResent ||= (delivery.socket ?? socket) !== socket;
        delivery.socket = socket;
        delivery.sockets?.push(socket);
      }
      const request = encode(ownSpelling(this.keyword), this.args as Arg[]);
      this.observer.bytesSent += request.length;
      return request;
    }
  };
}

const classes = new WeakMap<IoredisCommandClass, CommandClass>();

/**
 * Commands that go to a given slot's primary, with full key names, and with bytes in both directions,
 * whatever the client's keyPrefix, scaleReads or auto-pipelining.
 */
export function commandClassFor(client: RedisClient): CommandClass {
  const Base = commandClassOf(client);
  if (!classes.has(Base)) classes.set(Base, extend(Base));
  return classes.get(Base)!;
}
