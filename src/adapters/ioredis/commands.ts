import type { Writable } from 'node:stream';
import { type Arg, type Delivery, encodeCommand } from '../../redis/command';
import { noteCommandFailure } from '../../redis/failures';
import type { Traffic } from '../../redis/traffic';
import type { Command, CommandClass, ReplyContext } from './internals';

// The ioredis Commands that keyshard sends. They extend the class of the application's own copy of ioredis.

/** What a command tells its transport. */
export interface Sender {
  readonly traffic: Traffic;
  /** The protocol and reply mapping of the socket that a command last went to. */
  replyContext: ReplyContext | undefined;
}

/** One of keyshard's own commands. It names keys in full, and goes to its slot whatever its arguments are. */
export interface OwnCommandSpec {
  /** The command's name as it is sent. See `spelling.ts`. */
  readonly spelling: string;
  readonly args: Arg[];
  readonly slot: number;
  readonly delivery: Delivery | undefined;
  /** If true, the reply stays as ioredis's parser gave it. Otherwise its strings become Bytes. */
  readonly isRaw: boolean;
}

export interface CommandClasses {
  /** `name` is the one that ioredis and tracers see. */
  readonly Own: new (sender: Sender, name: string, spec: OwnCommandSpec) => Command;
  /**
   * Is sent in place of a command of the application's, which stays untouched until it is answered. The application's
   * command can thus be sent more than once, and its transformers and tracers see only the final outcome.
   */
  readonly Forwarded: new (sender: Sender, original: Command, spelling: string) => Command;
}

/** The names that ioredis gives to a command from `defineCommand`. */
const OF_A_DEFINED_SCRIPT = new Set(['eval', 'evalsha']);

const REPLY_AS_BYTES = { replyEncoding: 'latin1' };

function extend(Base: CommandClass): CommandClasses {
  class Sent extends Base {
    constructor(
      protected readonly sender: Sender,
      name: string,
      args: unknown[],
    ) {
      // The name and arguments are set after the constructor has run, since it would transform them.
      super('', [], REPLY_AS_BYTES);
      this.name = name;
      this.args = args;
      this.isTraced = true;
      const { reject } = this;
      this.reject = (error) => {
        noteCommandFailure(error);
        reject(error);
      };
    }

    override setReplyContext(context: ReplyContext): void {
      this.sender.replyContext = context;
    }
  }

  class Own extends Sent {
    constructor(
      sender: Sender,
      name: string,
      private readonly spec: OwnCommandSpec,
    ) {
      super(sender, name, spec.args);
    }

    override getSlot(): number {
      return this.spec.slot;
    }

    override transformReply(reply: unknown): unknown {
      return this.spec.isRaw ? reply : asBytes(reply);
    }

    override toWritable(socket: Writable): string | Buffer {
      const { spelling, args, delivery } = this.spec;
      const request = encodeCommand(spelling, args);
      this.sender.traffic.beforeWrite(socket, request.length, delivery);
      return request;
    }
  }

  class Forwarded extends Sent {
    constructor(
      sender: Sender,
      private readonly original: Command,
      private readonly spelling: string,
    ) {
      super(sender, original.name, original.args);
      this.isReadOnly = original.isReadOnly;
    }

    override transformReply(reply: unknown): unknown {
      return reply;
    }

    /**
     * Has the original command encode itself, since a script from `defineCommand` chooses between EVAL and EVALSHA at
     * that point. Such a script also wraps its own `reject` there, to hear of a NOSCRIPT. That error will come to this
     * command, so the wrapper is moved here.
     */
    override toWritable(socket: Writable): string | Buffer {
      const { original, spelling } = this;
      const { name, reject } = original;
      const mayRenameItself = OF_A_DEFINED_SCRIPT.has(name);
      const isRespelt = spelling !== this.name && !mayRenameItself;
      if (isRespelt) original.name = spelling;
      original.reject = this.reject;
      const request = original.toWritable(socket);
      this.reject = original.reject;
      original.reject = reject;
      if (isRespelt) original.name = name;
      return mayRenameItself && spelling !== this.name ? respelt(request, spelling) : request;
    }
  }

  return { Own, Forwarded };
}

/**
 * Changes the case of the name in an encoded EVAL or EVALSHA, to carry the mark that `spelling` has. The mark is in the
 * first four letters, which the two names share.
 */
function respelt(request: string | Buffer, spelling: string): Buffer {
  const bytes = Buffer.from(request);
  const nameAt = bytes.indexOf('\n', bytes.indexOf('$')) + 1;
  const name = bytes.toString('latin1', nameAt, bytes.indexOf('\r', nameAt));
  bytes.write(spelling.slice(0, 4) + name.slice(4).toUpperCase(), nameAt, 'latin1');
  return bytes;
}

/** Turns the Buffers in a reply into Bytes. It changes the reply's lists in place. */
function asBytes(reply: unknown): unknown {
  if (typeof reply !== 'object' || reply === null || reply instanceof Error) return reply;
  if (reply instanceof Buffer) return reply.toString('latin1');
  if (Array.isArray(reply)) {
    for (let at = 0; at < reply.length; at++) reply[at] = asBytes(reply[at]);
    return reply;
  }
  return Object.fromEntries(Object.entries(reply).map(([name, value]) => [name, asBytes(value)]));
}

const classesByBase = new WeakMap<CommandClass, CommandClasses>();

export function commandClassesOn(Base: CommandClass): CommandClasses {
  let classes = classesByBase.get(Base);
  if (!classes) {
    classes = extend(Base);
    classesByBase.set(Base, classes);
  }
  return classes;
}
