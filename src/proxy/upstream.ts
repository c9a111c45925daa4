import type { Writable } from 'node:stream';
import { Redis } from 'ioredis';
import { isWord } from '../commands/parsing';
import { toBytes } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Keyword } from '../redis/command';
import { Link, type LinkOwner, type Receiver } from './link';
import { decode, encodeRequest, orError } from './resp';
import type { Node, Servers } from './servers';
import { Subscriptions } from './subscriptions';

/** A command on its way to Redis. */
export interface Outgoing {
  readonly name: Keyword;
  readonly args: readonly (string | Buffer)[];
  readonly bytes: Buffer;
}

/** One of the table's own commands: see `redis/command.ts`. */
export interface OwnCommand {
  readonly promise: Promise<unknown>;
  getSlot(): number;
  toWritable(socket: Writable): string | Buffer;
  resolve(reply: unknown): void;
  reject(error: Error): void;
}

export interface Downstream {
  readonly isCongested: boolean;
  deliver(message: Buffer): void;
  onLoss(): void;
}

/**
 * Redis Cloud and Redis Enterprise push these notices to name the address that a client should go to next. The
 * proxy's client would then reach Redis directly. It stays, and connects again once Redis closes the old connection.
 */
const NAMES_A_NEW_ADDRESS = /^>\d+\r\n(\+|\$\d+\r\n)(MOVING|SMIGRATING|SMIGRATED)\r\n/;

export function receiverFor(command: OwnCommand): Receiver {
  return {
    onReply(frame) {
      const reply = orError(frame);
      if (reply instanceof Error) command.reject(reply);
      else command.resolve(decode(reply));
    },
    onLoss: (error) => command.reject(error),
  };
}

/**
 * One client's way to one server. To the command table it is an ioredis client, so the table's commands share the
 * client's connection, and with it the client's user, database and order.
 */
export class Upstream implements RedisClient, LinkOwner {
  readonly isCluster: boolean = false;
  readonly options = {};
  readonly status = 'ready';
  readonly condition = { select: 0, protocol: 2 };
  readonly subscriptions = new Subscriptions();
  /** It holds what is not tied to a key: the login, subscriptions and the client's name. */
  home: Link;
  hasLeft = false;
  /** `commandClassOf` learns ioredis's Command class from it. */
  // eslint-disable-next-line @typescript-eslint/unbound-method
  readonly ping = Redis.prototype.ping;
  protected readonly links = new Map<Node, Link>();
  private credentials: Buffer[] = [];
  private login: { of: Buffer[]; text: string } | undefined;

  constructor(
    readonly servers: Servers,
    protected readonly downstream?: Downstream,
  ) {
    const { primaries } = servers;
    this.home = this.linkTo(primaries[Math.floor(Math.random() * primaries.length)]!);
  }

  get greeting(): Buffer[] {
    const { select, protocol } = this.condition;
    return [
      ...(this.credentials.length > 0 ? [encodeRequest(['AUTH', ...this.credentials])] : []),
      ...(protocol === 3 ? [encodeRequest(['HELLO', 3])] : []),
      ...(select > 0 ? [encodeRequest(['SELECT', select])] : []),
    ];
  }

  /** The same for clients that act as one user on one database. */
  get identity(): string {
    const { credentials } = this;
    if (this.login?.of !== credentials) {
      this.login = { of: credentials, text: encodeRequest(credentials).toString('latin1') };
    }
    return `${this.condition.select} ${this.login.text}`;
  }

  get expectsMessages(): boolean {
    return this.subscriptions.isActive;
  }

  get isPaused(): boolean {
    return this.downstream?.isCongested ?? false;
  }

  get stream(): Writable | undefined {
    return this.home.stream;
  }

  send({ bytes }: Outgoing, receiver: Receiver): void {
    this.home.write(bytes, receiver);
  }

  sendTogether(requests: readonly Outgoing[], link = this.home): Promise<(Buffer | Error)[]> {
    return Promise.all(requests.map(({ bytes }) => link.ask(bytes)));
  }

  sendCommand(command: OwnCommand, link = this.home): Promise<unknown> {
    link.write(command.toWritable(link.open()), receiverFor(command));
    return command.promise;
  }

  /** For a command that the server has accepted. */
  noteApplied({ name, args }: Omit<Outgoing, 'bytes'>): void {
    const { condition } = this;
    // Copies, so that a password keeps no chunk of input alive.
    const copies = (words: readonly (string | Buffer)[]): Buffer[] => words.map((word) => Buffer.from(word));
    if (name === 'SELECT') condition.select = Number(args[0]);
    else if (name === 'AUTH') this.credentials = copies(args);
    else if (name === 'MONITOR') this.subscriptions.isMonitoring = true;
    else if (name === 'RESET') {
      [condition.select, condition.protocol, this.credentials] = [0, 2, []];
      this.subscriptions.reset();
    } else if (name === 'HELLO' && args.length > 0) {
      condition.protocol = Number(args[0]);
      for (let at = 1; at < args.length; at += 2) {
        if (isWord(toBytes(args[at]!), 'AUTH')) this.credentials = copies(args.slice(++at, at + 2));
      }
    }
  }

  takeMessage(frame: Buffer, isUnasked: boolean): boolean {
    if (isUnasked && NAMES_A_NEW_ADDRESS.test(frame.toString('latin1', 0, 32))) return true;
    return this.subscriptions.take(frame, isUnasked, this.condition.protocol, (message) =>
      this.downstream?.deliver(message),
    );
  }

  onClose(link: Link): void {
    if (link === this.home) this.downstream?.onLoss();
  }

  setPaused(isPaused: boolean): void {
    for (const { stream } of this.links.values()) void (isPaused ? stream?.pause() : stream?.resume());
  }

  end(): void {
    for (const link of this.links.values()) link.end();
  }

  disconnect(): void {
    this.hasLeft = true;
    for (const { stream } of this.links.values()) stream?.destroy();
  }

  duplicate(): Upstream {
    const copy = new (this.constructor as typeof Upstream)(this.servers);
    Object.assign(copy.condition, this.condition);
    copy.credentials = this.credentials;
    return copy;
  }

  /** Failures reach callers through their commands. */
  on(): void {}

  protected linkTo(node: Node): Link {
    return this.links.get(node) ?? this.links.set(node, new Link(node, this)).get(node)!;
  }
}
