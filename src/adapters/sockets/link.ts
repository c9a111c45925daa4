import { connect, type Socket } from 'node:net';
import { connect as connectTls } from 'node:tls';
import { Queue } from '../../queue';
import { CommandError } from '../../redis/failures';
import { tlsFor } from '../../redis/tls';
import { ReplyFramer } from './reply-framer';
import { orError } from './resp';
import { addressOfNode, type Node } from './servers';
import { SocketWriter } from './socket-writer';

const CONNECT_MS = 5000;
const KEEP_ALIVE_MS = 60_000;
/** The first bytes of an error, and of a message that was not asked for. */
const ERROR = '-'.charCodeAt(0);
const PUSH = '>'.charCodeAt(0);

/** Waits for one reply. */
export interface Receiver {
  next?: Receiver | undefined;
  /** If it has this, a long reply comes in pieces, and `onReply` gets the last. An error never does. */
  readonly onPiece?: (piece: Buffer) => void;
  onReply(frame: Buffer): void;
  onLoss(error: Error): void;
}

export interface LinkOwner {
  /** Commands that make a new connection the client's own. */
  readonly greeting: Buffer[];
  /** In RESP2 nothing but its words marks a message that was not asked for. */
  readonly expectsMessages: boolean;
  readonly isPaused: boolean;
  /** Work that outlasts a client must not leave a connection open in its name. */
  readonly hasLeft: boolean;
  /** True if it has taken the frame for such a message. */
  takeMessage(frame: Buffer, isUnasked: boolean): boolean;
  /** Before those who were waiting hear of it. */
  onClose(link: Link): void;
}

/** One connection to one server, made on first use. It is never made again, so nothing is sent twice. */
export class Link {
  private socket: Socket | undefined;
  private writer: SocketWriter | undefined;
  hasConnected = false;
  private loss: Error | undefined;
  private readonly waiting = new Queue<Receiver>();
  private readonly framer = new ReplyFramer();
  /** What has come of a reply that is not whole yet. */
  private pieces: Buffer[] = [];
  /** Whether that reply goes to its receiver piece by piece. Undefined between replies. */
  private isStreaming: boolean | undefined;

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

  open(): Socket {
    if (this.socket) return this.socket;
    const { host, port, tls, path, family, givenHost = host } = this.node;
    const where = path === undefined ? { host, port, family } : { path };
    const socket = tls ? connectTls({ ...where, ...tlsFor(host, () => [givenHost]) }) : connect(where);
    this.socket = socket.setNoDelay(true).setKeepAlive(true, KEEP_ALIVE_MS);
    let cause = `no answer within ${CONNECT_MS / 1000} s`;
    const timer = setTimeout(() => socket.destroy(), CONNECT_MS);
    socket.once(tls ? 'secureConnect' : 'connect', () => {
      clearTimeout(timer);
      this.hasConnected = true;
    });
    socket.on('data', (chunk: Buffer) => this.read(chunk));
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
    this.greet(socket, this.writer);
    return socket;
  }

  write(request: Buffer | string, receiver: Receiver): void {
    const { loss } = this;
    if (loss) {
      queueMicrotask(() => receiver.onLoss(loss));
      return;
    }
    this.open();
    this.waiting.push(receiver);
    this.writer!.write(request);
  }

  /** Resolves to the reply, or to its error. */
  ask(request: Buffer): Promise<Buffer | Error> {
    return new Promise((resolve) =>
      this.write(request, { onReply: (frame) => resolve(orError(frame)), onLoss: resolve }),
    );
  }

  /** Nothing else goes out until the server has agreed, or it would run under another user. */
  private greet(socket: Socket, writer: SocketWriter): void {
    const { greeting } = this.owner;
    if (greeting.length === 0) return;
    greeting.forEach((_, at) => {
      const onReply = (frame: Buffer): void => {
        const reply = orError(frame);
        if (reply instanceof Error) this.loss ??= reply;
        if (this.loss) socket.destroy();
        else if (at === greeting.length - 1) writer.resume();
      };
      this.waiting.push({ onReply, onLoss: () => undefined });
    });
    writer.write(Buffer.concat(greeting));
    writer.pause();
  }

  private read(chunk: Buffer): void {
    for (let start = 0; start < chunk.length;) {
      this.isStreaming ??= this.mayStream(chunk[start]!);
      const end = this.framer.endIn(chunk, start);
      if (end < 0) {
        this.takePiece(start === 0 ? chunk : chunk.subarray(start));
        return;
      }
      this.takeLastPiece(start === 0 && end === chunk.length ? chunk : chunk.subarray(start, end));
      start = end;
    }
  }

  /** What has to be looked at first, an error or a possible message, is not passed on in pieces. */
  private mayStream(firstByte: number): boolean {
    if (firstByte === ERROR || firstByte === PUSH || this.owner.expectsMessages) return false;
    return this.waiting.first?.onPiece !== undefined;
  }

  private takePiece(piece: Buffer): void {
    if (this.isStreaming) this.waiting.first!.onPiece!(piece);
    else this.pieces.push(piece);
  }

  private takeLastPiece(piece: Buffer): void {
    const { owner, waiting, isStreaming } = this;
    const frame = this.pieces.length > 0 ? Buffer.concat([...this.pieces.splice(0), piece]) : piece;
    this.isStreaming = undefined;
    const isUnasked = frame[0] === PUSH || !waiting.first;
    const mayBeMessage = !isStreaming && (isUnasked || owner.expectsMessages);
    if (!mayBeMessage || !owner.takeMessage(frame, isUnasked)) waiting.shift()!.onReply(frame);
  }

  /** Redis answers what it has been sent, unless that blocks, and closes. */
  end(): void {
    this.writer?.flush();
    this.socket?.end();
  }

  /** For a command that is answered by messages alone. */
  stopWaiting(): void {
    this.waiting.shift();
  }

  private lose(cause: string): void {
    const { address } = this;
    this.loss ??= this.hasConnected
      ? new Error(`The connection to ${address} was lost, so the command may or may not have been applied.`)
      : new CommandError(`ERR keyshard proxy cannot reach Redis at ${address}: ${cause}`);
    this.pieces = [];
    this.owner.onClose(this);
    while (this.waiting.first) this.waiting.shift()!.onLoss(this.loss);
  }
}
