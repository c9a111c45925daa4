import type { Writable } from 'node:stream';
import { KeyshardError } from '../../errors';
import type { IoredisClient } from '../../redis/client';

// The parts of ioredis that this adapter uses, many of which ioredis does not document. They are declared here, and
// `checkInternals` refuses a version that lacks one.

/** The settings of a client that keyshard has to know about. */
export interface Settings extends ReplyContext {
  keyPrefix?: string | Buffer;
  stringNumbers?: boolean;
  commandTimeout?: number;
  host?: string;
  port?: number;
  connectionName?: string;
  natMap?: Partial<Record<string, Settings>> | ((address: string) => Settings | null);
  db?: number;
  sentinels?: unknown;
  /** A cluster's settings for its nodes. */
  redisOptions?: Settings;
}

/** Decides the form of replies. ioredis 5 has neither setting, and speaks only RESP2. */
export interface ReplyContext {
  readonly protocol?: number;
  readonly replyMapping?: string;
}

export interface Command {
  name: string;
  args: unknown[];
  promise: Promise<unknown>;
  /** `resolve` and `reject` are properties of each instance. ioredis and tracers replace them with wrappers. */
  resolve: (reply: unknown) => unknown;
  reject: (error: Error) => void;
  isReadOnly?: boolean;
  /** If true, ioredis does not publish the command on its tracing channel. */
  isTraced: boolean;
  /** After a reconnect, ioredis uses this and `pipelineIndex` to drop what is left of a transaction. */
  inTransaction: boolean;
  pipelineIndex?: number;
  getKeys(): unknown[];
  getSlot(): number | null | undefined;
  toWritable(socket: Writable): string | Buffer;
  transformReply(reply: unknown): unknown;
  setTimeout(ms: number): void;
  /** From ioredis 6 on. */
  setReplyContext?(context: ReplyContext): void;
  /** From ioredis 6.1 on. */
  extendTimeout?(ms: number, createTimeoutError: () => Error): void;
}

export type CommandClass = new (name: string, args: unknown[], options?: object) => Command;

export interface Pipeline {
  /** The client through which the pipeline sends its commands. */
  redis: Client;
  isCluster: boolean;
  readonly _queue: Command[];
  sendCommand(command: Command): unknown;
  exec: (...args: unknown[]) => unknown;
}

/** What ioredis writes a pipeline's commands to, and by which it knows that they belong together. */
export interface PipelineStream {
  readonly isPipeline: true;
  readonly containsMulti: boolean;
  readonly destination: { readonly redis: Client };
  write(bytes: string | Buffer): void;
}

/** A Redis or a Cluster. */
export interface Client extends IoredisClient {
  readonly options: Settings;
  /** What `defineCommand` has been given, by name. */
  readonly scriptsSet: Record<string, { readonly lua: string; readonly sha: string }>;
  sendCommand(command: Command, stream?: unknown, node?: unknown): unknown;
  duplicate(...overrides: unknown[]): Client;
  pipeline(...args: unknown[]): Pipeline;
  on(event: string, listener: (...args: never[]) => void): unknown;
  /** A Redis has this and `condition` once it has begun to connect. */
  readonly stream?: Writable;
  readonly condition?: (ReplyContext & { readonly select: number }) | null;
  /** From ioredis 6.1 on, a client hears of a service's maintenance, and meanwhile gives its commands more time. */
  readonly maintenanceManager?: {
    commandTimeoutPolicy(): { readonly timeout: number; readonly createTimeoutError: () => Error } | null;
  } | null;
  /**
   * Describes a command for ioredis's tracing channel, with values masked. In a Cluster only the nodes have this
   * method. iovalkey has no such channel.
   */
  _buildCommandContext?(command: Command): object;
}

export interface Cluster extends Client {
  /** For each slot, the addresses of its primary and its replicas. */
  readonly slots: (string[] | undefined)[];
  nodes(...args: unknown[]): Client[];
  refreshSlotsCache(): void;
}

const OF_EVERY_CLIENT = ['_autoPipelines', '_runningAutoPipelines', 'scriptsSet'];
const OF_A_REDIS = ['condition', 'offlineQueue'];
const OF_A_CLUSTER = ['slots', 'nodes', 'refreshSlotsCache'];
const OF_A_PIPELINE = ['_queue', 'redis', 'isCluster', 'sendCommand'];
const OF_A_COMMAND = [
  'args',
  'promise',
  'resolve',
  'reject',
  'inTransaction',
  'getKeys',
  'getSlot',
  'toWritable',
  'transformReply',
  'setTimeout',
];

/** The last of an object's prototypes that has `method`: ioredis's own, whatever overrides it. */
function basePrototypeWith(method: string, object: object): object {
  const parent = Object.getPrototypeOf(object) as object | null;
  return parent && method in parent ? basePrototypeWith(method, parent) : object;
}

/** Has ioredis make a command without sending it. */
function sampleCommand(client: Client): Command {
  const { ping } = basePrototypeWith('ping', client) as { ping: (this: object) => Command };
  return ping.call({ options: {}, sendCommand: (command: Command) => command });
}

/**
 * The Command class of the client's own copy of ioredis. A Command from another copy does not work, and a client does
 * not expose the class, so it is taken from a sample.
 */
export function commandClassOf(client: Client): CommandClass {
  return sampleCommand(client).constructor as CommandClass;
}

/** Whether it has the documented methods of an ioredis client. */
export function isIoredis(value: unknown): value is Client {
  const methods = ['sendCommand', 'duplicate', 'defineCommand', 'pipeline', 'ping'];
  return methods.every(
    (name) => typeof (value as Record<string, unknown> | undefined)?.[name] === 'function',
  );
}

function missingFrom(object: object, owner: string, members: readonly string[]): string[] {
  return members.filter((member) => !(member in object)).map((member) => `${owner}.${member}`);
}

/**
 * Throws if the client lacks a member that this adapter relies on. Commands could otherwise bypass keyshard with no
 * error.
 */
export function checkInternals(client: Client): void {
  const ofItsKind = client.isCluster ? OF_A_CLUSTER : OF_A_REDIS;
  // A Redis gets its condition as it begins to connect.
  const isDue = (member: string): boolean => member !== 'condition' || client.stream !== undefined;
  const command = sampleCommand(client);
  const missing = [
    ...missingFrom(client, client.isCluster ? 'Cluster' : 'Redis', [
      ...OF_EVERY_CLIENT,
      ...ofItsKind.filter(isDue),
    ]),
    ...missingFrom(client.pipeline(), 'Pipeline', OF_A_PIPELINE),
    ...missingFrom(command, 'Command', OF_A_COMMAND),
  ];
  if (!client.isCluster && client.status === 'ready') {
    missing.push(...missingFrom(client, 'Redis', ['stream']));
  }
  // ioredis 4 has every member above, but its `toWritable` is not given the socket, which keyshard needs.
  if (command.toWritable?.length === 0) missing.push('Command.toWritable(socket)');
  if (missing.length === 0) return;
  throw new KeyshardError(
    'UNSUPPORTED_CLIENT',
    `keyshard cannot work with this version of ioredis, which has no ${missing.join(', ')}. Use ioredis 5.11 to 6.2 or iovalkey 0.4, or upgrade keyshard.`,
  );
}
