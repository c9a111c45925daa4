import { tracingChannel } from 'node:diagnostics_channel';
import type { Socket } from '../../redis/command';
import { noteCommandFailure } from '../../redis/failures';
import { keywordOf } from '../../redis/spelling';
import { outsideAnyRequest } from '../outside-any-request';
import {
  checkInternals,
  type Client,
  type CommandOptions,
  decodedSample,
  protocolOf,
  type Queue,
  type TypeMapping,
  type Word,
} from './internals';

/** Gets a command that was about to enter the client's queue, and resolves to its reply. */
export type Taker = (args: readonly Word[], options: CommandOptions) => Promise<unknown>;

/** node-redis shows each command here, for Sentry and its own metrics among others. */
const commandChannel = tracingChannel('node-redis:command');

/**
 * A marker for `extendPubSubListeners`, which makes the client write its queue and do nothing else. A client writes its
 * queue only when one of its methods asks for that. This method asks whenever the queue gives it a promise, and no
 * tracer watches it.
 */
const ONLY_WRITE = Symbol('only write');
const DONE = Promise.resolve();

/** The options of a command that has no timeout and no abort signal. */
export const NO_LIMITS: CommandOptions = {};

/** An error that Redis gave, under the name by which keyshard knows those. */
export class ErrorFromRedis extends Error {
  override readonly name = 'ReplyError';

  constructor(readonly original: Error) {
    super(original.message);
  }
}

const links = new WeakMap<Client, Link>();

/**
 * keyshard's access to one connection of node-redis's. It wraps the methods that add to the client's queue, where it
 * can divert the commands of a call. By that point node-redis has done its own part of the call: it has built the
 * words, checked its state, and told the tracers. Commands that are not diverted enter the queue as before.
 */
export class Link {
  readonly protocol: 2 | 3;
  /** node-redis knows an error of Redis's by this class. */
  readonly ReplyError: ErrorConstructor;
  /** The prototype that node-redis gives a map in a reply. In version 5 it is null. */
  readonly mapPrototype: object | null;
  /**
   * Puts a command in the queue, without asking the client to write it. That is enough inside a taker, since the
   * client's method that is running asks by itself.
   */
  readonly enqueue: Taker;
  private readonly queue: Queue;
  private taker: Taker | undefined = undefined;
  private epoch: number;
  private currentSocket: Socket = { destroyed: false };
  /** The selected database. Undefined if node-redis has to be asked for it. */
  private selected: number | undefined = undefined;

  private constructor(readonly client: Client) {
    checkInternals(client);
    this.queue = client._getQueue();
    this.epoch = client.socketEpoch;
    this.protocol = protocolOf(client);
    this.ReplyError = decodedSample(this.queue, '-ERR\r\n').constructor as ErrorConstructor;
    this.mapPrototype = Object.getPrototypeOf(decodedSample(this.queue, '%0\r\n')) as object | null;
    const addCommand = this.queue.addCommand.bind(this.queue);
    this.enqueue = (args, options) => this.notingSelect(args, addCommand(args, options));
    this.standAtEntrance();
    this.listenForNewStarts();
  }

  static to({ _self: client }: Client): Link {
    let link = links.get(client);
    if (!link) {
      link = new Link(client);
      links.set(client, link);
    }
    return link;
  }

  /**
   * An object that stands for the client's socket, which node-redis hides. A reconnect, a handoff or a RESET makes a
   * new one.
   */
  get socket(): Socket {
    if (this.client.socketEpoch !== this.epoch) this.startAnew(undefined);
    return this.currentSocket;
  }

  get database(): number {
    if (this.client.socketEpoch !== this.epoch) this.startAnew(undefined);
    this.selected ??= this.askForDatabase();
    return this.selected;
  }

  get isTraced(): boolean {
    return commandChannel.start.hasSubscribers || this.client.sendCommand.__wrapped === true;
  }

  /**
   * Runs `call`. The commands that it gives to the client before it returns go to `taker`, or to the queue if there is
   * no taker.
   */
  diverting<Result>(taker: Taker | undefined, call: () => Result): Result {
    const before = this.taker;
    this.taker = taker;
    try {
      return call();
    } finally {
      this.taker = before;
    }
  }

  /**
   * Puts a command straight into the queue, so that no tracer sees it. `limits` are its timeout and its signal, by
   * default the client's. It rejects with node-redis's own errors: see `failureOf`.
   */
  send(
    args: readonly Word[],
    typeMapping?: TypeMapping,
    limits: CommandOptions = this.client._commandOptions ?? NO_LIMITS,
    chainId?: symbol,
  ): Promise<unknown> {
    if (this.wouldRefuse) return this.errorOfClosedClient();
    const { timeout, abortSignal, rejectInFlight } = limits;
    const reply = this.enqueue(args, { typeMapping, timeout, abortSignal, rejectInFlight, chainId });
    void this.client.extendPubSubListeners(ONLY_WRITE);
    return reply;
  }

  /** As `send`, for commands that must all be written, or none: a part of them could leave a transaction open. */
  sendAll(
    commands: readonly (readonly Word[])[],
    typeMapping: TypeMapping,
    limits: CommandOptions = this.client._commandOptions ?? NO_LIMITS,
  ): Promise<unknown>[] {
    const { commandsQueueMaxLength: most } = this.client.options;
    if (most && this.queue.pendingCount + commands.length > most) {
      return commands.map(() => Promise.reject(new Error('The queue is full')));
    }
    const chainId = Symbol('keyshard');
    const { addBatch } = this.queue;
    // Without `addBatch` the commands go with no limits, since a timeout or a signal could end only some of them.
    if (!addBatch || this.wouldRefuse) {
      return commands.map((args) => this.send(args, typeMapping, NO_LIMITS, chainId));
    }
    const { timeout, abortSignal, rejectInFlight } = limits;
    const batch = commands.map((args) => ({ args, typeMapping }));
    const replies = this.diverting(undefined, () =>
      addBatch(batch, { timeout, abortSignal, rejectInFlight, chainId }),
    );
    void this.client.extendPubSubListeners(ONLY_WRITE);
    return replies;
  }

  isReplyError(error: Error): boolean {
    return error instanceof this.ReplyError;
  }

  /** An error from node-redis, as keyshard's code expects it. */
  failureOf(error: Error): Error {
    const failure = this.isReplyError(error) ? new ErrorFromRedis(error) : error;
    noteCommandFailure(failure);
    return failure;
  }

  /**
   * Whether the client would reject a command instead of queueing it. `disableOfflineQueue` is ignored while it
   * connects for the first time, since a cluster's node may be connecting only because keyshard needs it.
   */
  private get wouldRefuse(): boolean {
    const { isOpen, isReady, socketEpoch, options } = this.client;
    return !isOpen || (!isReady && socketEpoch > 0 && options.disableOfflineQueue === true);
  }

  /** The client's own error for a command that it will not queue. */
  private errorOfClosedClient(): Promise<unknown> {
    return outsideAnyRequest(() => this.client.sendCommand(['PING']));
  }

  private standAtEntrance(): void {
    const { queue } = this;
    const addBatch = queue.addBatch?.bind(queue);
    const extendPubSubListeners = queue.extendPubSubListeners.bind(queue);
    queue.addCommand = (args, options = {}) => (this.taker ?? this.enqueue)(args, options);
    queue.extendPubSubListeners = (type, listeners) =>
      type === ONLY_WRITE ? DONE : extendPubSubListeners(type, listeners);
    if (!addBatch) return;
    queue.addBatch = (commands, options) => {
      const { taker } = this;
      if (taker) return commands.map(({ args, typeMapping }) => taker(args, { ...options, typeMapping }));
      return addBatch(commands, options).map((reply, at) => this.notingSelect(commands[at]!.args, reply));
    };
  }

  /**
   * Notices a RESET and a handoff to another socket. Both start the connection anew, and neither changes `socketEpoch`.
   */
  private listenForNewStarts(): void {
    const { client, queue } = this;
    const reset = queue.reset.bind(queue);
    const insertSocket = client._insertSocket.bind(client);
    queue.reset = (...args) => {
      this.startAnew(client.options.database ?? 0);
      return reset(...args);
    };
    client._insertSocket = (socket) => {
      insertSocket(socket);
      this.startAnew(undefined);
    };
  }

  private startAnew(database: number | undefined): void {
    this.epoch = this.client.socketEpoch;
    this.currentSocket = { destroyed: false };
    this.selected = database;
  }

  /**
   * Follows the selected database. A SELECT counts as soon as it is queued, since the commands behind it go to its
   * database. If it fails, the database is unknown again.
   */
  private notingSelect(args: readonly Word[], reply: Promise<unknown>): Promise<unknown> {
    if (args.length !== 2 || keywordOf(String(args[0])) !== 'SELECT') return reply;
    const select = (): void => {
      this.selected = Number(String(args[1]));
    };
    const forget = (): void => {
      this.selected = undefined;
    };
    select();
    reply.then(select, forget);
    return reply;
  }

  /**
   * Finds out the selected database, which the client tells only to tracers. So this listens as a tracer, and gives the
   * client a PING that is never sent.
   */
  private askForDatabase(): number {
    const { client } = this;
    let database = client.options.database ?? 0;
    if (client.socketEpoch === 0) return database;
    const onCommand = (context: unknown): void => {
      ({ database } = context as { database: number });
    };
    const answerAtOnce: Taker = () => Promise.resolve('PONG');
    const ping = (): Promise<unknown> => outsideAnyRequest(() => client.sendCommand(['PING']));
    commandChannel.start.subscribe(onCommand);
    // A client that is closed refuses it, and still names its database.
    this.diverting(answerAtOnce, ping).catch(() => undefined);
    commandChannel.start.unsubscribe(onCommand);
    return database;
  }
}
