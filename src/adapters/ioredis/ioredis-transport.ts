import type { TLSSocket } from 'node:tls';
import { memoized } from '../../memoized';
import { type Bytes, toBytes, toName } from '../../redis/bytes';
import type { Arg, Delivery, Keyword, Socket } from '../../redis/command';
import { indexOfMulti } from '../../redis/redirects';
import { slotOf, tagFor } from '../../redis/slots';
import { ownSpelling } from '../../redis/spelling';
import { Traffic } from '../../redis/traffic';
import type {
  Credentials,
  Endpoint,
  EndSpan,
  Monitor,
  Outgoing,
  OutgoingOptions,
  Relay,
  Subscriber,
  SubscriberListener,
  Target,
} from '../../redis/transport';
import { outsideAnyRequest } from '../outside-any-request';
import { type CommandClasses, commandClassesOn, type OwnCommandSpec, type Sender } from './commands';
import {
  checkInternals,
  type Client,
  type Command,
  commandClassOf,
  type ReplyContext,
  type Settings,
} from './internals';
import { JoinedWrite } from './joined-write';
import { addressOfNode, likelyNode, nodeAt, nodesOf, ownerOf, reachedAt } from './nodes';
import { IoredisReplies } from './replies';
import { monitorOn, subscriberOn } from './side-connections';
import { Tracing } from './tracing';

/** The least `commandTimeout` of a second connection. Its commands may wait, and a short timeout would cut them off. */
const LEAST_TIMEOUT_MS = 15_000;

const OF_ONE_NODE = { lazyConnect: true, enableOfflineQueue: true, retryStrategy: null };

/** The names under which some of keyshard's commands are given to ioredis. They do not change what is sent. */
const SPECIAL_NAMES = new Map([
  // ioredis knows a transaction only by these, in lower case.
  ['MULTI', 'multi'],
  ['EXEC', 'exec'],
  // A tracer shows all the arguments of an EVAL, values among them, and masks those of a name that it does not know.
  ['EVAL', 'keyshard'],
  ['EVAL_RO', 'keyshard'],
  ['EVALSHA', 'keyshard'],
  ['EVALSHA_RO', 'keyshard'],
]);

const nameOnOneServer = memoized((name: string) => SPECIAL_NAMES.get(name) ?? name.toLowerCase());

/**
 * The name under which a command is given to a Cluster. Upper case keeps a read on the primary: under `scaleReads` a
 * Cluster sends a read to a replica only if it knows the name, and it knows none in upper case.
 */
function nameOnACluster(name: string): string {
  return SPECIAL_NAMES.get(name) ?? name;
}

/** A command that makes a new ioredis Command each time that it is sent. */
export interface IoredisOutgoing extends Outgoing<unknown> {
  /** Whether the command is the application's, and not keyshard's own. */
  readonly isForwarded: boolean;
  makeCommand(): Command;
}

/** The application's ioredis client, as a transport. */
export class IoredisTransport implements Relay<unknown>, Sender {
  readonly isCluster: boolean;
  readonly prefix: Bytes;
  readonly stringNumbers: boolean;
  readonly traffic = new Traffic();
  readonly replies: IoredisReplies;
  readonly tracing: Tracing;
  readonly classes: CommandClasses;
  /** The client's settings. For a cluster, they are the settings of its nodes. */
  readonly settings: Settings;
  replyContext: ReplyContext | undefined;
  private readonly ofCheckedCommand: JoinedWrite;
  private readonly ofTransaction: JoinedWrite;
  /** Whichever of the two joined writes above is open. */
  private joinedWrite: JoinedWrite | undefined = undefined;

  constructor(
    readonly client: Client,
    /** Given for a connection that keyshard has opened for itself. */
    private readonly side?: { readonly usesReplicas: boolean },
  ) {
    checkInternals(client);
    this.settings = client.options.redisOptions ?? client.options;
    this.isCluster = client.isCluster;
    this.prefix = toBytes(client.options.keyPrefix ?? '');
    this.stringNumbers = this.settings.stringNumbers ?? false;
    this.replies = new IoredisReplies(this.stringNumbers, () => this.currentContext);
    this.tracing = new Tracing((slot) => likelyNode(client, slot));
    this.ofCheckedCommand = new JoinedWrite(client, false);
    this.ofTransaction = new JoinedWrite(client, true);
    this.classes = commandClassesOn(commandClassOf(client));
  }

  get database(): number {
    return Number(this.client.condition?.select ?? this.settings.db ?? 0);
  }

  get isReady(): boolean {
    return this.client.status === 'ready';
  }

  get hasEnded(): boolean {
    return this.client.status === 'end';
  }

  /**
   * The protocol and reply mapping that were agreed with the server. Before it has been reached, those of the settings.
   */
  get currentContext(): ReplyContext {
    return this.client.condition ?? this.replyContext ?? this.settings;
  }

  send(target: Target, name: Keyword, args: Arg[], delivery?: Delivery): Promise<unknown> {
    const slot = typeof target === 'number' ? target : target.slot;
    const command = this.ownCommand(name, {
      spelling: ownSpelling(name),
      args,
      slot,
      delivery,
      isRaw: false,
    });
    if (this.side?.usesReplicas) command.isReadOnly = true;
    return this.dispatch(command, typeof target === 'number' ? undefined : target.address);
  }

  prepare(name: Keyword, args: Arg[], { key, spelling }: OutgoingOptions = {}): IoredisOutgoing {
    const spec = {
      spelling: spelling ?? ownSpelling(name),
      args,
      slot: this.isCluster && key !== undefined ? slotOf(key) : 0,
      delivery: undefined,
      isRaw: true,
    };
    const makeCommand = (): Command => this.ownCommand(name, spec);
    return { name, isForwarded: false, makeCommand, send: () => this.dispatch(makeCommand()) };
  }

  /** Gives a command to the client, or to its node at `address`. No tracer sees it. */
  dispatch(command: Command, address?: string): Promise<unknown> {
    const { promise } = command;
    try {
      const client = address === undefined ? this.client : nodeAt(this.client, address);
      if (this.side) outsideAnyRequest(() => this.sendUnseen(client, command));
      else this.sendUnseen(client, command);
    } catch (error) {
      // A node may be out of reach, and a Cluster throws for a command that lacks its key.
      return Promise.reject(error);
    }
    return promise;
  }

  sendTogether(given: readonly Outgoing<unknown>[], key: Bytes | undefined): Promise<unknown[]> {
    const outgoing = given as IoredisOutgoing[];
    const commands = outgoing.map((each) => each.makeCommand());
    const multiAt = indexOfMulti(outgoing);
    commands.forEach((command, at) => {
      command.pipelineIndex = at;
      command.inTransaction = at >= multiAt && at < commands.length - 1;
    });
    if (this.isCluster) return this.sendToOneNode(outgoing, commands, key);
    this.gather();
    const sendEach = (): Promise<unknown>[] =>
      commands.map((command) => this.dispatch(command).catch((error: unknown) => error));
    return Promise.all(this.joining(this.ofTransaction, sendEach));
  }

  inOneWrite<Result>(send: () => Result): Result {
    return this.isCluster || this.joinedWrite ? send() : this.joining(this.ofCheckedCommand, send);
  }

  nodeOf(key: Bytes): unknown {
    if (!this.isCluster) return undefined;
    return ownerOf(this.client, slotOf(key)) ?? slotOf(key);
  }

  definedScript(sha: string): { name: string; text: Bytes } | undefined {
    const defined = Object.entries(this.client.scriptsSet).find(([, script]) => script.sha === sha);
    return defined && { name: defined[0], text: toBytes(defined[1].lua) };
  }

  /** Lets the application's own commands of this tick share a system call. */
  gather(): void {
    const { stream } = this.client;
    if (this.isReady && stream) this.traffic.gather(stream);
  }

  nodeAddresses(): string[] {
    return this.isCluster ? nodesOf(this.client).map(addressOfNode) : [];
  }

  addressOf(socket: Socket): string | undefined {
    const node = this.isCluster ? nodesOf(this.client).find(({ stream }) => stream === socket) : undefined;
    return node && addressOfNode(node);
  }

  duplicate(database: number, usesReplicas: boolean, login?: Credentials): IoredisTransport {
    const { client } = this;
    const { commandTimeout } = this.settings;
    const ofClient = { enableOfflineQueue: true, lazyConnect: true };
    const ofNodes = {
      ...login,
      db: database,
      commandTimeout: commandTimeout && Math.max(commandTimeout, LEAST_TIMEOUT_MS),
    };
    const ofCluster = {
      redisOptions: { ...client.options.redisOptions, ...ofNodes },
      ...(usesReplicas && { scaleReads: 'slave' }),
    };
    const copy = this.isCluster
      ? client.duplicate([], { ...ofClient, ...ofCluster })
      : client.duplicate({ ...ofClient, ...ofNodes });
    // Failures reach the caller through its commands.
    copy.on('error', () => undefined);
    return new IoredisTransport(copy, { usesReplicas });
  }

  onEnd(listener: () => void): void {
    this.client.on('end', listener);
  }

  close(): void {
    this.client.disconnect();
  }

  startSpan(name: string, key: Bytes): EndSpan | undefined {
    if (!this.tracing.isOn) return undefined;
    const spec = { spelling: name, args: [], slot: slotOf(key), delivery: undefined, isRaw: true };
    const command = new this.classes.Own(this, name, spec);
    command.args = [toName(key)];
    command.promise.catch(() => undefined);
    this.tracing.show(command);
    return (error) => (error === undefined ? command.resolve(null) : command.reject(error as Error));
  }

  followSentinel(listener: (address: string) => void): void {
    const { client } = this;
    if (!client.options.sentinels) return;
    const tell = (): void => {
      const { servername, remoteAddress, remotePort } = client.stream as TLSSocket;
      listener(`${servername || remoteAddress}:${remotePort}`);
    };
    tell();
    client.on('ready', tell);
  }

  /**
   * Subscribes on a random node, since a message reaches every node of a cluster. ioredis's own cluster subscriber is
   * not used, because it hides its reconnects.
   */
  openSubscriber(listener: SubscriberListener): Subscriber | undefined {
    const nodes = nodesOf(this.client);
    const node = nodes[Math.floor(Math.random() * nodes.length)];
    return node && subscriberOn(node, listener);
  }

  openNode(address: string, node: Endpoint): IoredisTransport {
    const where = reachedAt(this.client, node);
    const client = nodeAt(this.client, address).duplicate({ ...where, ...OF_ONE_NODE });
    client.on('error', () => undefined);
    return new IoredisTransport(client, { usesReplicas: false });
  }

  openMonitor(address: string, replica?: Endpoint): Monitor {
    const ping = (client: Client): Promise<unknown> => new IoredisTransport(client).send(0, 'PING', []);
    return monitorOn(nodeAt(this.client, address), replica, ping);
  }

  private sendUnseen(client: Client, command: Command): void {
    const stream = this.joinedWrite;
    if (this.tracing.isOn) {
      this.tracing.hide([command], client.isCluster, () => client.sendCommand(command, stream));
    } else client.sendCommand(command, stream);
  }

  private ownCommand(name: Keyword, spec: OwnCommandSpec): Command {
    return new this.classes.Own(this, this.isCluster ? nameOnACluster(name) : nameOnOneServer(name), spec);
  }

  private joining<Result>(write: JoinedWrite, send: () => Result): Result {
    this.joinedWrite = write;
    write.open();
    try {
      return send();
    } finally {
      this.joinedWrite = undefined;
      write.close();
    }
  }

  /**
   * Sends commands in a pipeline of the Cluster's, which follows a redirect as a whole. The pipeline picks its node by
   * the keys of its commands.
   */
  private async sendToOneNode(
    outgoing: readonly IoredisOutgoing[],
    commands: readonly Command[],
    key: Bytes | undefined,
  ): Promise<unknown[]> {
    // ioredis misreads some braces in keys, so it is not shown the keys of keyshard's own commands. If the
    // application's commands have no keys either, it is shown a made-up key in the slot of `key`.
    const hasOwnKeys = commands.some(
      (command, at) => outgoing[at]!.isForwarded && command.getKeys().length > 0,
    );
    const shownKeys = hasOwnKeys || key === undefined ? [] : [`{${tagFor(slotOf(key))}}`];
    const pipeline = this.client.pipeline();
    commands.forEach((command, at) => {
      if (!outgoing[at]!.isForwarded) command.getKeys = () => shownKeys;
      pipeline.sendCommand(command);
    });
    let results: unknown;
    const exec = (): void => {
      results = pipeline.exec();
    };
    if (this.tracing.isOn) this.tracing.hide(commands, false, exec);
    else exec();
    const outcomes = (await results) as [Error | null, unknown?][];
    return outcomes.map(([error, reply]) => error ?? reply);
  }
}
