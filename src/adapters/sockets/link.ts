import { connect, type Socket } from 'node:net';
import { connect as connectTls } from 'node:tls';
import { Queue } from '../../queue';
import { CommandError, isReplyError, PROXY_CANNOT_CONNECT } from '../../redis/failures';
import { tlsFor } from '../../redis/tls';
import { type FrameMemory, PartialReply } from './partial-reply';
import { ReplyFramer } from './reply-framer';
import { encodeError, orError } from './resp';
import { addressOfNode, type Node } from './servers';
import { SocketWriter } from './socket-writer';

const CONNECT_MS = 5000;
const KEEP_ALIVE_MS = 60_000;
/** A reply is passed on in pieces only once it is longer than this. */
const STREAM_FROM_BYTES = 64 * 1024;
/** The first bytes of an error, and of a message that was not asked for. */
const ERROR = '-'.charCodeAt(0);
const PUSH = '>'.charCodeAt(0);

/** All links read into this one buffer, which spares each read an allocation and the way through a stream. */
const INPUT = Buffer.allocUnsafe(64 * 1024);

/** Waits for one reply. */
export interface Receiver {
  next?: Receiver | undefined;
  /** With this method, a long reply comes in pieces, and `onReply` gets the last piece. An error always comes whole. */
  readonly onPiece?: (piece: Buffer) => void;
  onReply(frame: Buffer): void;
  onLoss(error: Error): void;
}

export interface LinkOwner {
  /** The commands that give a new connection the owner's user, protocol and database. */
  readonly greeting: Buffer[];
  /** The client has not logged in, so the server may turn the greeting down for now. */
  readonly mayLogInLater: boolean;
  /** Where long replies are counted while they are held. */
  readonly memory: FrameMemory | undefined;
  /** Whether any frame may be a message and not a reply. In RESP2 only a frame's content tells the two apart. */
  readonly expectsMessages: boolean;
  readonly isPaused: boolean;
  /**
   * Whether the owner has closed. A link is then destroyed as it opens, so that work which outlasts a client leaves no
   * connection open in its name.
   */
  readonly hasLeft: boolean;
  /**
   * Offers a frame that may be a message. True if the owner has taken it, and false if it is the reply to a command.
   */
  takeMessage(frame: Buffer, isUnasked: boolean): boolean;
  /** Called when a link has closed, before the receivers that wait on it are told. */
  onClose(link: Link): void;
}

/** One connection to one server, made on first use. It is never made again, so nothing is sent twice. */
export class Link {
  private socket: Socket | undefined;
  private writer: SocketWriter | undefined;
  hasConnected = false;
  /** Whether the link has been given a command other than its greeting. */
  wasUsed = false;
  /** What the server has made of the latest greeting. */
  greeted: 'not yet' | 'accepted' | 'put off' | 'refused' = 'not yet';
  /** Resolves once the server has answered the latest greeting, or the link is lost. */
  whenGreeted: Promise<void> = Promise.resolve();
  /** Why the connection ended, in a few words. */
  causeOfLoss: string | undefined;
  private loss: Error | undefined;
  private readonly waiting = new Queue<Receiver>();
  private readonly framer = new ReplyFramer();
  private partial: PartialReply | undefined;
  /** The present reply goes to its receiver piece by piece. */
  private isStreaming = false;
  /** A frame was thrown away that may have been a reply, so the later ones cannot be matched with their commands. */
  private isGarbled = false;

  constructor(
    readonly node: Node,
    private readonly owner: LinkOwner,
  ) {}

  get stream(): Socket | undefined {
    return this.socket;
  }

  get address(): string {
    return addressOfNode(this.node);
  }

  /** A link that is lost stays so. */
  get isLost(): boolean {
    return this.loss !== undefined;
  }

  get owesReplies(): boolean {
    return this.waiting.first !== undefined;
  }

  open(greeting?: Buffer[]): Socket {
    return this.socket ?? this.connect(greeting ?? this.owner.greeting);
  }

  private connect(greeting: Buffer[]): Socket {
    const { host, port, tls, path, family, givenHost = host } = this.node;
    const onread = { buffer: INPUT, callback: (length: number) => this.receive(length) };
    const where = path === undefined ? { host, port, family, onread } : { path, onread };
    const socket = tls ? connectTls({ ...where, ...tlsFor(host, () => [givenHost]) }) : connect(where);
    this.socket = socket.setNoDelay(true).setKeepAlive(true, KEEP_ALIVE_MS);
    let cause = `no answer within ${CONNECT_MS / 1000} s`;
    const timer = setTimeout(() => socket.destroy(), CONNECT_MS);
    socket.once(tls ? 'secureConnect' : 'connect', () => {
      clearTimeout(timer);
      this.hasConnected = true;
      cause = 'it closed the connection';
    });
    socket.on('error', (error: NodeJS.ErrnoException) => {
      cause = error.message || error.code!;
    });
    socket.on('close', () => {
      clearTimeout(timer);
      this.lose(cause);
    });
    if (this.owner.hasLeft) socket.destroy();
    else if (this.owner.isPaused) socket.pause();
    this.writer = new SocketWriter(socket);
    this.greet(greeting);
    return socket;
  }

  write(request: Buffer | string, receiver: Receiver): void {
    const { loss } = this;
    if (loss) {
      queueMicrotask(() => receiver.onLoss(loss));
      return;
    }
    this.open();
    this.wasUsed = true;
    this.waiting.push(receiver);
    this.writer!.write(request);
  }

  /** Resolves to the reply, or to its error. */
  ask(request: Buffer): Promise<Buffer | Error> {
    return new Promise((resolve) =>
      this.write(request, { onReply: (frame) => resolve(orError(frame)), onLoss: resolve }),
    );
  }

  /**
   * Sends commands that set the user, the protocol or the database of an open link. Later commands are held back until
   * the server has accepted these, since they would otherwise run with the wrong settings.
   */
  greet(greeting: Buffer[]): void {
    if (this.loss) return;
    this.greeted = greeting.length === 0 ? 'accepted' : 'not yet';
    if (greeting.length === 0) return;
    this.whenGreeted = new Promise((resolve) => {
      greeting.forEach((_, at) => {
        const isLast = at === greeting.length - 1;
        const onReply = (frame: Buffer): void => {
          this.takeReplyToGreeting(orError(frame), isLast);
          if (isLast) resolve();
        };
        this.waiting.push({ onReply, onLoss: () => resolve() });
      });
    });
    this.writer!.write(Buffer.concat(greeting));
    this.writer!.pause();
  }

  private takeReplyToGreeting(reply: Buffer | Error, isLast: boolean): void {
    const isPutOff = this.owner.mayLogInLater && isReplyError(reply, 'NOAUTH');
    if (reply instanceof Error && !isPutOff) this.loss ??= reply;
    if (this.loss) {
      this.greeted = 'refused';
      this.socket!.destroy();
    } else if (isLast) {
      this.greeted = isPutOff ? 'put off' : 'accepted';
      this.writer!.resume();
    }
  }

  /** True tells the socket to go on reading. */
  private receive(length: number): true {
    const chunk = Buffer.allocUnsafe(length);
    INPUT.copy(chunk, 0, 0, length);
    this.read(chunk);
    return true;
  }

  private read(chunk: Buffer): void {
    for (let start = 0; start < chunk.length && !this.isGarbled;) {
      const end = this.framer.endIn(chunk, start);
      if (end < 0) {
        this.takePiece(start === 0 ? chunk : chunk.subarray(start));
        return;
      }
      this.takeLastPiece(start === 0 && end === chunk.length ? chunk : chunk.subarray(start, end));
      start = end;
    }
  }

  /**
   * Whether the present reply may be passed on in pieces. An error or a possible message may not, since it has to be
   * looked at first.
   */
  private mayStream(firstByte: number): boolean {
    if (firstByte === ERROR || firstByte === PUSH || this.owner.expectsMessages) return false;
    return this.waiting.first?.onPiece !== undefined;
  }

  private takePiece(piece: Buffer): void {
    if (this.isStreaming) {
      this.waiting.first!.onPiece!(piece);
      return;
    }
    this.partial ??= new PartialReply(piece[0]!, this.owner.memory);
    const { partial } = this;
    partial.add(piece, this.framer.valuesSeen);
    if (partial.length <= STREAM_FROM_BYTES || !this.mayStream(partial.firstByte)) return;
    this.isStreaming = true;
    this.partial = undefined;
    this.waiting.first!.onPiece!(partial.end() as Buffer);
  }

  private takeLastPiece(piece: Buffer): void {
    const { owner, waiting, isStreaming, partial } = this;
    partial?.add(piece, this.framer.valuesSeen);
    const frame = partial?.end() ?? piece;
    this.isStreaming = false;
    this.partial = undefined;
    this.framer.valuesSeen = 0;
    if (frame instanceof Error) {
      this.refuseReply(frame, partial!.firstByte);
      return;
    }
    const isUnasked = frame[0] === PUSH || !waiting.first;
    const mayBeMessage = !isStreaming && (isUnasked || owner.expectsMessages);
    if (!mayBeMessage || !owner.takeMessage(frame, isUnasked)) waiting.shift()!.onReply(frame);
  }

  /**
   * Handles a frame that was dropped for lack of memory. If it was a reply, its receiver gets the error instead. If it
   * may have been a message, the link is closed, since a subscriber must not miss one unawares.
   */
  private refuseReply(noRoom: Error, firstByte: number): void {
    const { owner, waiting } = this;
    if (firstByte !== PUSH && !owner.expectsMessages && waiting.first) {
      waiting.shift()!.onReply(encodeError(noRoom));
      return;
    }
    this.isGarbled = true;
    this.socket!.destroy();
  }

  /** Closes the sending side. Redis then answers what it has been sent, except a command that blocks, and closes. */
  end(): void {
    this.writer?.flush();
    this.socket?.end();
  }

  /** Stops or resumes reading. While the link is paused, the replies wait in Redis. */
  setPaused(isPaused: boolean): void {
    if (isPaused) this.socket?.pause();
    else this.socket?.resume();
  }

  /** Drops the first receiver. It is for a command such as SUBSCRIBE, which is answered by messages alone. */
  stopWaiting(): void {
    this.waiting.shift();
  }

  private lose(cause: string): void {
    const { address } = this;
    this.loss ??= this.hasConnected
      ? new Error(`The connection to ${address} was lost, so the command may or may not have been applied.`)
      : new CommandError(`${PROXY_CANNOT_CONNECT} at ${address}: ${cause}`);
    this.causeOfLoss = cause;
    this.partial?.discard();
    this.owner.onClose(this);
    while (this.waiting.first) this.waiting.shift()!.onLoss(this.loss);
  }
}
