import { type Bytes, NO_BYTES, toBuffer } from '../../redis/bytes';
import { type Arg, type Delivery, encodeCommand, type Keyword, type Socket } from '../../redis/command';
import { CommandError } from '../../redis/failures';
import { ownSpelling } from '../../redis/spelling';
import { Traffic } from '../../redis/traffic';
import type { CommandWords, Endpoint, Outgoing, OutgoingOptions, Relay, Target } from '../../redis/transport';
import { Link, type LinkOwner, type Receiver } from './link';
import { Login } from './login';
import type { FrameMemory } from './partial-reply';
import { decode, encodeRequest, FrameReplies, itemsOf, orError } from './resp';
import type { Node, Servers } from './servers';
import { asItIs, Settling } from './settling';
import { changesSubscriptions, Subscriptions } from './subscriptions';

/** A command in Redis's protocol, on its way to the server. */
export interface Framed extends CommandWords, Outgoing<Buffer> {
  readonly bytes: Buffer;
  /** The key by which a cluster routes the command. */
  readonly key: Bytes | undefined;
}

/** The proxy's client. */
export interface Downstream {
  readonly isCongested: boolean;
  /** Whether the client waits for no reply. */
  readonly isIdle: boolean;
  readonly memory: FrameMemory;
  /** Where the client reaches the proxy. */
  readonly proxyAddress: Endpoint;
  deliver(message: Buffer): void;
  /** For an error among the results of a transaction. */
  noteError(error: Error): void;
  onLoss(): void;
}

/** A command of keyshard's own, encoded. */
export interface OwnCommand {
  readonly request: Buffer | string;
  readonly delivery: Delivery | undefined;
}

/**
 * Matches the notices by which Redis Cloud and Redis Enterprise name the address that a client should go to next. They
 * are not passed on, since the proxy's client would then reach Redis directly. The client stays with the proxy, and
 * connects again once Redis closes the old connection.
 */
const NAMES_A_NEW_ADDRESS = /^>\d+\r\n(\+|\$\d+\r\n)(MOVING|SMIGRATING|SMIGRATED)\r\n/;

/**
 * One proxy client's way to one server, as a transport. keyshard's own commands share the client's connection, and
 * with it the client's user, database and order. Replies for the client are whole frames, as the server sent them.
 */
export class Upstream implements Relay<Buffer>, LinkOwner {
  readonly isCluster: boolean = false;
  readonly prefix = NO_BYTES;
  readonly stringNumbers = false;
  /** Always true: a link connects when it is first used, and a failure to connect shows in its commands. */
  readonly isReady = true;
  readonly hasEnded = false;
  readonly traffic = new Traffic();
  readonly replies = new FrameReplies(
    () => this.protocol,
    (error) => this.downstream?.noteError(error),
  );
  readonly subscriptions = new Subscriptions();
  login: Login;
  /** The link that has whatever is not tied to a key: the client's subscriptions and its name. */
  home: Link;
  hasLeft = false;
  protected readonly links = new Map<Node, Link>();
  private readonly endListeners: (() => void)[] = [];

  constructor(
    readonly servers: Servers,
    protected readonly downstream?: Downstream,
  ) {
    const { primaries } = servers;
    this.login = this.loginAtStart;
    this.home = this.linkTo(primaries[Math.floor(Math.random() * primaries.length)]!);
  }

  get database(): number {
    return this.login.database;
  }

  get protocol(): number {
    return this.login.protocol;
  }

  get greeting(): Buffer[] {
    return this.login.greeting;
  }

  get mayLogInLater(): boolean {
    return this.login.isUntouched;
  }

  get memory(): FrameMemory | undefined {
    return this.downstream?.memory;
  }

  get expectsMessages(): boolean {
    return this.subscriptions.isActive;
  }

  get isPaused(): boolean {
    return this.downstream?.isCongested ?? false;
  }

  private get loginAtStart(): Login {
    return new Login([], 2, this.servers.database);
  }

  send(target: Target, name: Keyword, args: Arg[], delivery?: Delivery): Promise<unknown> {
    const request = encodeCommand(ownSpelling(name), args);
    return new Promise((resolve, reject) => {
      this.writeTo(target, { request, delivery }, new Settling(decode, resolve, reject));
    });
  }

  prepare(name: Keyword, args: Arg[], { key, spelling }: OutgoingOptions = {}): Framed {
    const command: Framed = {
      name,
      key,
      bytes: encodeRequest([(spelling ?? ownSpelling(name)) as Bytes, ...args]),
      get args() {
        return args.map((arg) => toBuffer(String(arg) as Bytes));
      },
      send: () => this.ask(command),
    };
    return command;
  }

  /** Sends a command, and gives its reply to `receiver`. */
  forward({ bytes }: Framed, receiver: Receiver): void {
    this.home.write(bytes, receiver);
  }

  /** As `forward`. It rejects with Redis's error. */
  ask(command: Framed): Promise<Buffer> {
    return new Promise((resolve, reject) => this.forward(command, new Settling(asItIs, resolve, reject)));
  }

  async sendTogether(
    given: readonly Outgoing<Buffer>[],
    key: Bytes | undefined,
  ): Promise<(Buffer | Error)[]> {
    const commands = given as Framed[];
    // A first login inside a transaction would leave the client in database 0, and not in that of the proxy's URL.
    const isFirstLogin =
      this.login.isUntouched && commands.some(({ name }) => name === 'AUTH' || name === 'HELLO');
    if (isFirstLogin && this.servers.database > 0) {
      throw new CommandError('ERR Log in before MULTI, not inside it.');
    }
    const replies = await this.askOneNode(commands, key);
    this.noteTransaction(commands, replies.at(-1)!);
    return replies;
  }

  /** The same for every key, since behind the proxy any EXEC ends the client's WATCH. */
  nodeOf(): undefined {
    return undefined;
  }

  nodeAddresses(): string[] {
    return [];
  }

  addressOf(socket: Socket): string | undefined {
    const link = this.isCluster
      ? [...this.links.values()].find(({ stream }) => stream === socket)
      : undefined;
    return link?.address;
  }

  duplicate(database = this.database): Upstream {
    const copy = new (this.constructor as typeof Upstream)(this.servers);
    copy.login = new Login(this.login.credentials, this.protocol, database);
    return copy;
  }

  onEnd(listener: () => void): void {
    this.endListeners.push(listener);
  }

  close(): void {
    this.hasLeft = true;
    for (const listener of this.endListeners.splice(0)) listener();
    for (const { stream } of this.links.values()) stream?.destroy();
  }

  /**
   * Connects to every primary now, while the client's password is known to work. After a change of password, Redis
   * keeps open connections logged in, but accepts no new login with the old one.
   */
  logInEverywhere(): void {
    if (this.login.credentials.length === 0) return;
    for (const node of this.servers.primaries) this.linkTo(node).open();
  }

  /** The client has sent something. */
  noteActivity(): void {
    // There is nothing to keep alive: Redis sees the activity on the client's one connection.
  }

  /**
   * Runs a command that changes the connection, such as AUTH or SUBSCRIBE. No other reply may be owed. A change of
   * subscriptions that succeeds has no reply: its confirmations go to the client as messages.
   */
  changeConnection(command: Framed, answer: (reply?: Buffer | Error) => void): void {
    const { name, args } = command;
    const { subscriptions } = this;
    const selectsAfter = this.servers.database > 0 && Login.isChangedBy(name);
    // The default user may have no right to select the URL's database, so that waits until the client has logged in.
    if (selectsAfter && this.login.isUntouched) this.home.open([]);
    const end = (reply?: Buffer | Error): void => {
      subscriptions.stopExpecting();
      if (!(reply instanceof Error)) this.noteApplied(command);
      if (selectsAfter && !subscriptions.isActive && this.home.stream) {
        this.home.greet([encodeRequest(['SELECT', this.database])]);
      }
      answer(reply);
    };
    const onConfirmed = (): void => {
      this.home.stopWaiting();
      end();
    };
    if (changesSubscriptions(name)) subscriptions.expect(name, args.length, onConfirmed);
    this.forward(command, { onReply: (frame) => end(orError(frame)), onLoss: end });
  }

  /** For a command that the server has accepted. */
  noteApplied(command: CommandWords): void {
    this.login = this.login.after(command, this.loginAtStart);
    if (command.name === 'MONITOR') this.subscriptions.isMonitoring = true;
    if (command.name === 'RESET') this.subscriptions.reset();
  }

  takeMessage(frame: Buffer, isUnasked: boolean): boolean {
    if (isUnasked && NAMES_A_NEW_ADDRESS.test(frame.toString('latin1', 0, 32))) return true;
    return this.subscriptions.take(frame, isUnasked, this.protocol, (message) => this.deliver(message));
  }

  onClose(link: Link): void {
    if (link === this.home) this.downstream?.onLoss();
  }

  setPaused(isPaused: boolean): void {
    for (const link of this.links.values()) link.setPaused(isPaused);
  }

  /**
   * Closes the sending side of each link. Redis then answers what it has been sent, except a command that blocks, and
   * closes.
   */
  end(): void {
    for (const link of this.links.values()) link.end();
  }

  protected deliver(message: Buffer): void {
    this.downstream?.deliver(message);
  }

  protected writeTo(_target: Target, command: OwnCommand, receiver: Receiver): void {
    this.home.write(this.writing(command, this.home), receiver);
  }

  /** Gives the bytes of a command, just before they are written to `link`. */
  protected writing({ request, delivery }: OwnCommand, link: Link): Buffer | string {
    this.traffic.beforeWrite(link.open(), request.length, delivery);
    return request;
  }

  // eslint-disable-next-line @typescript-eslint/no-unused-vars -- a cluster picks its node by the key
  protected askOneNode(commands: readonly Framed[], _key: Bytes | undefined): Promise<(Buffer | Error)[]> {
    return Promise.all(commands.map(({ bytes }) => this.home.ask(bytes)));
  }

  protected linkTo(node: Node): Link {
    let link = this.links.get(node);
    if (!link) {
      link = new Link(node, this);
      this.links.set(node, link);
    }
    return link;
  }

  /** A SELECT or a HELLO inside a transaction takes effect with its EXEC. */
  private noteTransaction(commands: readonly Framed[], ofLast: Buffer | Error): void {
    const hasRun = commands.at(-1)!.name === 'EXEC' && !(ofLast instanceof Error);
    if (!hasRun || !commands.some(({ name }) => Login.isChangedBy(name))) return;
    const body = commands.slice(commands.findIndex(({ name }) => name === 'MULTI') + 1);
    itemsOf(ofLast)?.forEach((result, at) => {
      if (!(result instanceof Error)) this.noteApplied(body[at]!);
    });
  }
}
