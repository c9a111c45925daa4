import { connect, type Socket } from 'node:net';
import { connect as connectTls } from 'node:tls';
import { CommandError } from '../commands/parsing';
import { Queue } from '../queue';
import { tlsFor } from '../redis/tls';
import { ReplyFramer } from './reply-framer';
import { orError } from './resp';
import type { Node } from './servers';
import { SocketWriter } from './socket-writer';

const CONNECT_MS = 5000;
const KEEP_ALIVE_MS = 60_000;
const [ERROR, PUSH] = Buffer.from('->') as unknown as [number, number];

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
  private pieces: Buffer[] = [];
  private isStreaming: boolean | undefined;

  constructor(
    readonly node: Node,
    private readonly owner: LinkOwner,
  ) {}

  get stream(): Socket | undefined {
    return this.socket;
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
    socket
      .once(tls ? 'secureConnect' : 'connect', () => (clearTimeout(timer), (this.hasConnected = true)))
      .on('data', (chunk: Buffer) => this.read(chunk))
      .on('error', (error: NodeJS.ErrnoException) => (cause = error.message || error.code!))
      .on('close', () => (clearTimeout(timer), this.lose(cause)));
    if (this.owner.hasLeft) socket.destroy();
    else if (this.owner.isPaused) socket.pause();
    this.greet(socket, (this.writer = new SocketWriter(socket)));
    return socket;
  }

  write(request: Buffer | string, receiver: Receiver): void {
    const { loss } = this;
    if (loss) return queueMicrotask(() => receiver.onLoss(loss));
    this.open();
    this.waiting.push(receiver);
    this.writer!.write(request);
  }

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
        else if (at === greeting.length - 1) writer.release();
      };
      this.waiting.push({ onReply, onLoss: () => undefined });
    });
    writer.write(Buffer.concat(greeting));
    writer.hold();
  }

  private read(chunk: Buffer): void {
    const { owner, waiting } = this;
    for (let at = 0; at < chunk.length;) {
      const kind = chunk[at];
      this.isStreaming ??=
        kind !== ERROR && kind !== PUSH && !owner.expectsMessages && waiting.first?.onPiece !== undefined;
      const end = this.framer.endIn(chunk, at);
      const piece =
        at === 0 && (end < 0 || end === chunk.length) ? chunk : chunk.subarray(at, end < 0 ? undefined : end);
      if (end < 0) return void (this.isStreaming ? waiting.first!.onPiece!(piece) : this.pieces.push(piece));
      const frame = this.pieces.length > 0 ? Buffer.concat([...this.pieces.splice(0), piece]) : piece;
      const isUnasked = !this.isStreaming && (frame[0] === PUSH || !waiting.first);
      const mayBeMessage = isUnasked || (!this.isStreaming && owner.expectsMessages);
      this.isStreaming = undefined;
      at = end;
      if (!mayBeMessage || !owner.takeMessage(frame, isUnasked)) waiting.shift()!.onReply(frame);
    }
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
    const address = `${this.node.host}:${this.node.port}`;
    this.loss ??= this.hasConnected
      ? new Error(`The connection to ${address} was lost, so the command may or may not have been applied.`)
      : new CommandError(`ERR keyshard proxy cannot reach Redis at ${address}: ${cause}`);
    this.pieces = [];
    this.owner.onClose(this);
    for (let receiver; (receiver = this.waiting.shift());) receiver.onLoss(this.loss);
  }
}
