import type { EventEmitter } from 'node:events';
import { KeyshardError } from '../../errors';
import type { Endpoint } from '../../redis/transport';

// The parts of node-redis that this adapter uses. Those that start with an underscore, and the queue, are not
// documented. `checkInternals` refuses a version that lacks one.

export type Word = string | Buffer;
export type Method = (...args: unknown[]) => unknown;

/** Which JavaScript type each kind of value in a reply gets, by the byte that begins that kind in RESP. */
export type TypeMapping = Partial<Record<number, unknown>>;

export interface CommandOptions {
  readonly typeMapping?: TypeMapping | undefined;
  /**
   * This and `abortSignal` end a command that has not been written yet. With `rejectInFlight`, they also end one that
   * waits for its reply.
   */
  readonly timeout?: number | undefined;
  readonly abortSignal?: AbortSignal | undefined;
  readonly rejectInFlight?: boolean | undefined;
  /** Groups commands. If the socket breaks partway through a group, node-redis drops the rest of the group. */
  readonly chainId?: symbol | undefined;
}

export interface QueuedCommand {
  readonly args: readonly Word[];
  readonly typeMapping?: TypeMapping | undefined;
}

export type DecoderClass = new (handlers: {
  onReply(reply: object): void;
  onErrorReply(error: object): void;
  getTypeMapping(): TypeMapping;
}) => { write(chunk: Buffer): unknown };

/** Where a client keeps its commands until it writes them, which it does once in each turn of the event loop. */
export interface Queue {
  readonly pendingCount: number;
  readonly decoder: { readonly constructor: DecoderClass };
  addCommand: (args: readonly Word[], options?: CommandOptions) => Promise<unknown>;
  /** For a pipeline or a transaction. Version 6.2 and those before it lack it. */
  addBatch?: (commands: readonly QueuedCommand[], options: CommandOptions) => Promise<unknown>[];
  reset: (...args: unknown[]) => Promise<unknown>;
  extendPubSubListeners: (type: unknown, listeners: unknown) => Promise<unknown> | undefined;
}

export interface ClientOptions {
  readonly socket?: object;
  readonly database?: number;
  /** True for the client of a cluster's replica. */
  readonly readonly?: boolean;
  readonly disableOfflineQueue?: boolean;
  readonly commandsQueueMaxLength?: number;
  readonly emitInvalidate?: boolean;
  readonly clientSideCache?: object;
  readonly commandOptions?: CommandOptions;
  /** The options of each connection: a cluster has them in `defaults`, and a Sentinel client in `nodeClientOptions`. */
  readonly defaults?: ClientOptions;
  readonly nodeClientOptions?: ClientOptions;
  readonly scripts?: Record<string, { readonly SHA1: string; readonly SCRIPT: Word }>;
}

/** Any kind of node-redis client. */
export interface AnyClient {
  /** `withTypeMapping` and the like give views of a client. This is the client itself. */
  readonly _self: this;
  /** From 6.1 on. */
  readonly _keyPrefix?: Word;
  readonly isOpen: boolean;
  readonly clientSideCache?: object;
}

/** One connection to one server. Every other kind of client is made of these. */
export interface Client extends AnyClient, EventEmitter {
  readonly options: ClientOptions;
  readonly isReady: boolean;
  readonly isWatching: boolean;
  /** Rises with each reconnect. */
  readonly socketEpoch: number;
  readonly _commandOptions?: CommandOptions;
  /** OpenTelemetry marks a method that it has wrapped. */
  readonly sendCommand: { readonly __wrapped?: boolean } & ((
    args: readonly Word[],
    options?: CommandOptions,
  ) => Promise<unknown>);
  readonly hGetAll: (this: unknown, key: string) => Promise<unknown>;
  /** Puts in the socket to which a managed service has handed the client off. */
  _insertSocket: (socket: unknown) => void;
  _getQueue(): Queue;
  extendPubSubListeners(marker: unknown): Promise<unknown>;
  subscribe(
    channel: string,
    listener: (message: Buffer, channel: Buffer) => void,
    asBuffers: true,
  ): Promise<void>;
  unsubscribe(channel: string): Promise<void>;
  monitor(onLine: (line: Word) => void): Promise<void>;
  duplicate(overrides: object): Client;
  connect(): Promise<unknown>;
  unref(): void;
  destroy(): void;
}

export interface ClusterNode {
  /** As the node announces it. */
  readonly address: string;
  readonly client?: Client;
}

export interface ClusterOptions extends ClientOptions {
  readonly maxCommandRedirections?: number;
  readonly nodeAddressMap?: Partial<Record<string, Endpoint>> | ((address: string) => Endpoint | undefined);
}

export interface Cluster extends AnyClient, EventEmitter {
  readonly slots: readonly (
    { readonly master: ClusterNode; readonly replicas?: ClusterNode[] } | undefined
  )[];
  readonly masters: readonly ClusterNode[];
  readonly nodeByAddress: ReadonlyMap<string, ClusterNode>;
  readonly _options: ClusterOptions;
  readonly _slots: {
    /** Asks who owns the slots, beginning with the node of `client`. */
    rediscover(client: Client): Promise<void>;
    getClientAndSlotNumber(...args: unknown[]): Promise<{ client: Client }>;
  };
  /** If the node has no client, it gets one before this returns. */
  nodeClient(node: ClusterNode): Promise<Client>;
  duplicate(overrides: object): Cluster;
  connect(): Promise<unknown>;
  destroy(): void;
}

export interface Sentinel extends AnyClient, EventEmitter {
  readonly isReady: boolean;
  /** Lends a client of the primary, or of a replica, until the promise of `use` settles. */
  _execute(mayUseReplica: boolean, use: (client: Client) => Promise<unknown>): Promise<unknown>;
  /** From version 6 on. */
  duplicate(overrides?: object): Sentinel;
  connect(): Promise<unknown>;
  destroy(): Promise<void>;
}

/** A lease is what a Sentinel client's `acquire` gives. */
export type Kind = 'client' | 'cluster' | 'sentinel' | 'lease' | 'pool';

/** For each kind, a documented method that only it has, and the other members that it must have. */
const KINDS: readonly [kind: Kind, method: string, members: string[]][] = [
  [
    'client',
    'createPool',
    ['socketEpoch', '_getQueue', '_insertSocket', '_executeCommand', '_executeMulti', '_executePipeline'],
  ],
  ['cluster', 'nodeClient', ['_options', '_slots', '_execute', 'identity']],
  ['sentinel', 'acquire', ['_execute', '_executeMulti', '_executePipeline', 'identity']],
  ['lease', 'release', ['_execute', '_executeMulti', '_executePipeline']],
  ['pool', 'execute', ['identity']],
];

const OF_A_QUEUE = ['addCommand', 'pendingCount', 'decoder', 'reset', 'extendPubSubListeners'];

export function keyPrefixOf(client: AnyClient): Word {
  return client._keyPrefix ?? '';
}

/** Whether it comes from node-redis, in any version. No other library spells its methods both ways. */
export function isNodeRedis(value: unknown): value is AnyClient {
  const methods = value as Record<string, unknown> | null | undefined;
  return typeof methods?.hGetAll === 'function' && typeof methods.HGETALL === 'function';
}

export function unsupportedClient(problem: string): KeyshardError {
  return new KeyshardError('UNSUPPORTED_CLIENT', `keyshard cannot work with ${problem}`);
}

function refuseIfMissing(object: object, members: readonly string[]): void {
  const missing = members.filter((member) => !(member in object));
  if (missing.length === 0) return;
  throw unsupportedClient(
    `this node-redis client, which has no ${missing.join(', ')}. Use createClient, createCluster or createSentinel from redis 5.12 to 6.4, or upgrade keyshard.`,
  );
}

/** Says what kind a client is. It throws if one of the members is missing, since commands could then go past keyshard. */
export function checkInternals(client: AnyClient): Kind {
  const [kind, , members] = KINDS.find(([, method]) => method in client) ?? KINDS[0]!;
  refuseIfMissing(client, ['_self', ...members]);
  if (kind === 'client') refuseIfMissing((client as Client)._getQueue(), OF_A_QUEUE);
  return kind;
}

/**
 * The options of a Sentinel client, which shows them only to the constructor of a duplicate. So `duplicate` is called
 * on an object whose constructor keeps the options and makes no client.
 */
export function optionsOfSentinel(sentinel: Sentinel): ClientOptions {
  class Options {
    constructor(readonly options: ClientOptions) {}
  }
  const receiver = Object.assign(new Options({}), { _self: sentinel._self });
  const { options } = sentinel.duplicate.call(receiver) as unknown as Options;
  return options;
}

/**
 * The version of RESP that a client speaks. The default differs between releases, so the options cannot tell. Instead
 * `hGetAll` runs on a stub, to see whether it would reshape its reply, which only RESP2 needs.
 */
export function protocolOf(client: Client): 2 | 3 {
  let isReshaped = false;
  const _executeCommand = (...[, , , reshape]: unknown[]): void => {
    isReshaped = reshape !== undefined;
  };
  void client.hGetAll.call({ _self: { _executeCommand } }, '');
  return isReshaped ? 2 : 3;
}

/**
 * Decodes `frame` with the application's own copy of node-redis, to find out which classes that copy uses in replies.
 */
export function decodedSample(queue: Queue, frame: string): object {
  let sample: object | undefined;
  const keep = (value: object): void => {
    sample = value;
  };
  const decoder = new queue.decoder.constructor({
    onReply: keep,
    onErrorReply: keep,
    getTypeMapping: () => ({}),
  });
  decoder.write(Buffer.from(frame));
  return sample!;
}
