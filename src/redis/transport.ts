import type { Bytes } from './bytes';
import type { Arg, Delivery, Keyword, Socket } from './command';
import type { Words } from './command-options';
import type { Reply, Shape } from './replies';
import type { Survival } from './spelling';
import type { Traffic } from './traffic';

// All that keyshard needs of a Redis client. Each folder of src/adapters/ implements it.

/**
 * Where a command goes. A slot stands for the primary that owns it. A command with no key needs the node's address too,
 * since a cluster never redirects such a command.
 */
export type Target = number | { readonly address: string; readonly slot: number };

/** A way to one server or one cluster. */
export interface Transport {
  readonly isCluster: boolean;
  /** What the client puts before each of the application's keys. keyshard's own commands name keys in full. */
  readonly prefix: Bytes;
  /** The application gets integers as strings. */
  readonly stringNumbers: boolean;
  /** The selected database, which can change at any time. */
  readonly database: number;
  readonly isReady: boolean;
  readonly hasEnded: boolean;
  readonly traffic: Traffic;

  /**
   * Sends one of keyshard's own commands before it returns, behind all that was sent so far, and follows a cluster's
   * redirects. Strings in the reply are Bytes. An error from Redis has the name 'ReplyError'.
   */
  send(target: Target, name: Keyword, args: Arg[], delivery?: Delivery): Promise<unknown>;
  /** The nodes of a cluster that it knows of. A single server has none. */
  nodeAddresses(): string[];
  /** The cluster node that a socket leads to. */
  addressOf(socket: Socket): string | undefined;
  /**
   * Opens a second connection to the same servers. It logs in with `login` if that is given, and otherwise as this one
   * did. With `usesReplicas`, a cluster's replicas get every command.
   */
  duplicate(database: number, usesReplicas: boolean, login?: Credentials): Transport;
  onEnd(listener: () => void): void;
  close(): void;

  /** Runs `send`, which sends a command and its check and does nothing else, so that they leave as one write. */
  inOneWrite?<Result>(send: () => Result): Result;
  /** Shows a tracer one call. Undefined if no tracer is listening. */
  startSpan?(name: string, key: Bytes): EndSpan | undefined;
  /** Under Sentinel, tells `listener` the primary's address: at once, and after each reconnect. It must be connected. */
  followSentinel?(listener: (address: string) => void): void;
  /** Opens a connection for HotCache's subscriptions. Undefined while no node is known. */
  openSubscriber?(listener: SubscriberListener): Subscriber | undefined;
  /**
   * Opens a connection to `node`, which the client need not know of. It takes the settings of the cluster's primary at
   * `address`.
   */
  openNode?(address: string, node: Endpoint): Transport;
  /** Opens a connection for MONITOR to the primary at `address`, or to `replica` if that is given. */
  openMonitor?(address: string, replica?: Endpoint): Monitor;
}

export type EndSpan = (error?: unknown) => void;

export interface Credentials {
  readonly username: string | undefined;
  readonly password: string;
}

export interface Endpoint {
  readonly host: string;
  readonly port: number;
}

export interface SubscriberListener {
  onMessage(channel: Bytes, message: Bytes): void;
  onClose(): void;
}

/** A connection for subscriptions. It does not reconnect, and does not keep the process alive once it has answered. */
export interface Subscriber {
  subscribe(channel: Bytes): Promise<unknown>;
  unsubscribe(channel: Bytes): Promise<unknown>;
  ping(): Promise<unknown>;
  close(): void;
}

/** A connection for MONITOR. */
export interface Monitor {
  /** Resolves once the lines have begun to come, or to false if the server refuses. */
  start(onLine: (line: string) => void): Promise<boolean>;
  /** Resolves to the cause when the connection fails or is closed. */
  readonly loss: Promise<unknown>;
  close(): void;
}

/**
 * A transport that also carries the application's commands, for `withSharding` and the proxy. `Raw` is a reply in the
 * form that the application gets it.
 */
export interface Relay<Raw> extends Transport {
  readonly replies: RawReplies<Raw>;
  /** A command of keyshard's own, whose reply may stand in for the application's. */
  prepare(name: Keyword, args: Arg[], options?: OutgoingOptions): Outgoing<Raw>;
  /** Sends commands to the node of `key` with nothing in between, and resolves to the reply or error of each. */
  sendTogether(commands: readonly Outgoing<Raw>[], key: Bytes | undefined): Promise<(Raw | Error)[]>;
  /** A value that is equal for keys whose commands share a socket, and so share a WATCH. */
  nodeOf(key: Bytes): unknown;
  /** A script that the application has given to its client, which sends it by its SHA1. */
  definedScript?(sha: string): { name: string; text: Bytes } | undefined;
}

export interface OutgoingOptions {
  /** The key by which a cluster routes the command when it is sent alone. */
  readonly key?: Bytes;
  /** How the command's name is written. See `spelling.ts`. */
  readonly spelling?: string;
  /**
   * The application's call that this command's reply will answer. That call's settings may decide the form of the
   * reply, and the node.
   */
  readonly inPlaceOf?: CommandWords;
}

/** Makes and reads replies in a relay's own form. */
export interface RawReplies<Raw> {
  encode(reply: Reply, shape: Shape): Raw;
  decode(raw: Raw): Reply;
  /** Whether the reply is a string that begins with `start`. */
  startsWith(raw: Raw, start: string): boolean;
  list(items: (Raw | Error)[] | null): Raw;
  itemsOf(raw: Raw): (Raw | Error)[] | null;
}

/** A command that is ready to be sent, any number of times. */
export interface Outgoing<Raw> {
  readonly name: Keyword;
  /** It rejects with Redis's error. */
  send(): Promise<Raw>;
}

/** A command as the application gave it. */
export interface CommandWords {
  readonly name: Keyword;
  /** With keys in full. A string is text, and not Bytes. */
  readonly args: Words;
}

/** A command of the application's that waits for its answer. `send` only fetches a reply; `answer` hands one over. */
export interface Request<Raw> extends CommandWords, Outgoing<Raw> {
  /**
   * Does the work of `passThrough`, for a front end that has to follow what a SELECT or a SUBSCRIBE changes. The proxy
   * has to; a client library follows that by itself.
   */
  forward?(): Promise<void> | undefined;
  /**
   * Changes the case of the command's name, to tell a rehearsal on which shards it would work. See `survivingSpelling`.
   */
  markSurviving(survival: Survival): void;
  /**
   * The error for a command that the front end does not allow between MULTI and EXEC. The transaction is then discarded
   * at its EXEC.
   */
  errorInTransaction?(): Error | undefined;
  /** Only the first answer counts. */
  answer(reply: Raw | Error): void;
  /**
   * Answers with a reply that keyshard has put together. A front end has this method so that it need not encode a long
   * reply all at once.
   */
  answerWith?(reply: Reply, shape: Shape): void;
  /** Set if the elements gathered for this request count against a limit on memory. Answering releases that memory. */
  readonly memory?: ReadMemory;
}

/** The memory for what one call gathers. Amounts are the call's totals so far. Past the limit, a method fails. */
export interface ReadMemory {
  /** Call it before a read in pages, when only the number of elements is known. */
  begin(elements: number): Promise<void>;
  /** Counts memory for a call that can wait until there is room. */
  reserve(elements: number, bytes: number): Promise<void>;
  /** Counts memory at once, for a call that cannot wait. */
  take(elements: number, bytes: number): void;
}

/** Where a relay's commands go, in place of the server. */
export interface Interceptor<Raw> {
  /** Whether a command may go straight to the server. If not, `take` must get it at once. */
  letsPass(command: CommandWords): boolean;
  /** Whether a whole pipeline or transaction may go straight to the server. If not, `takeAll` must get it. */
  letsAllPass(commands: readonly CommandWords[]): boolean;
  /** Call it for a command that has gone straight to the server. Of a pipeline, it gets only the last command. */
  notePassed?(command: CommandWords): void;
  /** Call it when the server has ended the application's WATCHes unasked, as a reconnect does. */
  noteWatchesLost?(): void;
  take(request: Request<Raw>): void;
  /** Takes commands that came together. Those of one pipeline depend on each other, whatever their keys. */
  takeAll(requests: readonly Request<Raw>[], origin: 'one pipeline' | 'separate calls'): void;
  /** Runs `step` once all the commands so far have been answered. */
  whenIdle(step: () => void): void;
}
