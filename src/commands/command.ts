import { Collection } from '../collections/collection';
import type { Creation } from '../collections/creation';
import type { Whereabouts } from '../collections/layout-cache';
import type { LiveKey } from '../collections/live-key';
import type { Effect } from '../collections/placement';
import { bytesOf, onlyOnMemory, type ReadLimit } from '../collections/read-all';
import { flatPairs } from '../collections/sorted/scores';
import type { CollectionType } from '../protocol/collection-types';
import type { Bytes } from '../redis/bytes';
import type { Arg, Keyword } from '../redis/command';
import type { Connection } from '../redis/connection';
import type { Reply, Shape } from '../redis/replies';
import type { Piece } from '../redis/script';
import type { ReadMemory } from '../redis/transport';

/** Who is calling, and on what terms. */
export interface Caller {
  readonly connection: Connection;
  /** Throws if a reply has more elements or bytes than this caller accepts. */
  readonly limit: ReadLimit;
  /** A typed wrapper sets this, so that commands such as DEL and EXPIRE refuse a key of another type. */
  readonly onlyType?: CollectionType;
  /** How long a rename waits for a move to end. */
  readonly moveWaitMs: number;
  /** How to create `key` if it does not exist. Undefined if it is to start as a plain key. */
  creationFor(key: Bytes): Creation | undefined;
}

/** One call of a command, with its arguments checked. */
export interface Call {
  readonly shape: Shape;
  /** Runs it in as many steps as it takes, wherever its keys are. Calls that conflict with it wait. */
  run(): Promise<Reply>;
  /** A quicker start, for keys that are taken to be plain. If one is not, it rejects with a refusal and applies nothing. */
  readonly whilePlain?: () => Promise<Reply>;
  readonly direct?: Direct;
  readonly staging?: Staging;
  /**
   * The call cannot go as one script outside a transaction: it is too big, or some of its batches have been sent
   * already.
   */
  readonly needsBatches?: boolean;
  /** For a command on several keys: the one that it may create. */
  readonly destination?: Collection;
  /**
   * Rewrites a call that the library cannot take as it is, such as a scan with its cursor. Only a transaction uses
   * this.
   */
  readonly translate?: (layout: Whereabouts) => Promise<Translation>;
  /** Set for a blocking pop. Its `run` never waits, and only pops what is there. */
  readonly waiting?: Waiting;
  /**
   * Set if the library cannot run the call. It is the words that follow the command's name in a transaction's error,
   * such as "with DB".
   */
  readonly beyondScripts?: string;
}

/** How a pop waits when it finds nothing. */
export interface Waiting {
  readonly keys: readonly Bytes[];
  /** 0 is for ever. */
  readonly timeoutMs: number;
  /** The arguments of the same command on other keys, with another timeout. */
  argsFor(keys: readonly Bytes[], seconds: Bytes): Arg[];
}

/** A call in the words that the library takes for it. */
export interface Translation {
  readonly words: readonly Arg[];
  /** Makes the call's reply from the library's. */
  readonly finish?: (reply: Reply) => Reply;
}

/** A way to run a call on spread shards inside a transaction. */
export interface Staging {
  /** The fields that the call reads or writes. */
  readonly fields: readonly Bytes[];
  stage(whereabouts: Whereabouts): Promise<Staged>;
  /** For a TTL command: its reply for a key that does not exist, on which it does nothing. */
  readonly replyIfAbsent?: number;
}

/** A call that has been translated into commands that can go inside a MULTI. */
export interface Staged {
  readonly pieces: readonly Piece[];
  /** Makes the call's reply from the pieces' replies, once the transaction has run. */
  finish(replies: Reply[]): Promise<Reply>;
}

/** A way to run a call on one key by commands that are all sent at once, so that later calls need not wait. */
export interface Direct {
  readonly key: LiveKey;
  /** The call removes elements, so it may leave the key empty. */
  readonly mayEmpty?: boolean;
  /** `send` takes a command for each shard, so it is not atomic. */
  readonly isCompound?: boolean;
  /** Whether `send` can serve a key in this state. If not, the call needs its `run`. */
  worksAt(whereabouts: Whereabouts): boolean;
  /** Resolves to the reply as the client gave it. If the layout proves stale, it is called again with a fresh one. */
  send(whereabouts: Whereabouts): Promise<unknown>;
}

/** An entry of the table. `args` is all that follows the command's name, with keys in full. */
export interface Command {
  /** As in COMMAND INFO: the name counts, and a negative number is a minimum. */
  readonly arity: number;
  readonly effect: Effect;
  /** Some supported servers lack the command. Each such command is on one hash, so it can do no harm to a fence. */
  readonly isRecent?: true;
  /** Where its keys are among `args`. By default the first is the only one. */
  readonly keys?: (args: readonly Bytes[]) => number[];
  /** Checks the arguments and sends nothing. It throws Redis's own error for those that Redis would refuse. */
  prepare(args: Bytes[], caller: Caller, name: Keyword): Call;
}

export type Commands = Record<Keyword, Command>;

/** The same caller, for one call whose reads count against `memory`. */
export function withMemory(caller: Caller, memory: ReadMemory | undefined): Caller {
  return memory ? { ...caller, limit: onlyOnMemory(memory) } : caller;
}

export function collectionAt(caller: Caller, key: Bytes, type: CollectionType): Collection {
  return new Collection(caller.connection, key, type, caller.creationFor(key));
}

/**
 * Sends the command itself if the key is plain. It suits only commands that take a bounded time however big the key
 * is. `check` may throw to refuse the reply.
 */
export function nativeOnPlain(
  key: LiveKey,
  name: Keyword,
  args: Bytes[],
  check?: (reply: unknown) => void,
): Direct {
  return {
    key,
    worksAt: (whereabouts) => whereabouts === null,
    send() {
      const request = key.connection.send(key.slot, name, args);
      if (!check) return request;
      return request.then((reply) => {
        check(reply);
        return reply;
      });
    },
  };
}

/** The shapes of reply in which each element takes two items. */
const IN_PAIRS: ReadonlySet<Shape> = new Set(['map', 'pairs', 'scored']);

/** Throws if a reply is a list, and is over the caller's limits. */
export function checkSize({ limit }: Caller, shape: Shape, reply: unknown): void {
  if (!Array.isArray(reply)) return;
  const isInPairs = IN_PAIRS.has(shape);
  const items = isInPairs ? flatPairs(reply) : (reply as Bytes[]);
  limit(isInPairs ? items.length / 2 : items.length, bytesOf(items));
}

export function indexesFrom(first: number, count: number): number[] {
  return Array.from({ length: count }, (_, offset) => first + offset);
}
