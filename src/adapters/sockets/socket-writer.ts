import type { Socket } from 'node:net';

const FLUSH_BYTES = 64 * 1024;

let due: SocketWriter[] = [];

function flushAll(): void {
  const writers = due;
  due = [];
  for (const writer of writers) writer.flush();
}

function flushSoon(writer: SocketWriter): void {
  if (due.length === 0) setImmediate(flushAll);
  due.push(writer);
}

function joined(pieces: (Buffer | string)[]): Buffer | string {
  if (pieces.length === 1) return pieces[0]!;
  if (pieces.every((piece) => typeof piece === 'string')) return pieces.join('');
  return Buffer.concat(pieces.map((piece) => (typeof piece === 'string' ? Buffer.from(piece) : piece)));
}

/**
 * Gathers writes to a socket, and sends them once all the input of this turn of the event loop has been read. Waking a
 * peer costs more than a write does, and a burst of writes wakes it only once.
 */
export class SocketWriter {
  private pieces: (Buffer | string)[] = [];
  private length = 0;
  private isPaused = false;

  /** Strings that are written must be ASCII. `onFull` is called after a write has filled the socket's buffer. */
  constructor(
    private readonly socket: Socket,
    private readonly onFull?: () => void,
  ) {}

  write(piece: Buffer | string): void {
    if (piece.length >= FLUSH_BYTES) this.flush();
    if (this.pieces.length === 0) flushSoon(this);
    this.pieces.push(piece);
    this.length += piece.length;
    if (this.length >= FLUSH_BYTES) this.flush();
  }

  /** What is written from now on waits for `resume`. */
  pause(): void {
    this.flush();
    this.isPaused = true;
  }

  resume(): void {
    this.isPaused = false;
    this.flush();
  }

  flush(): void {
    const { pieces, socket } = this;
    if (pieces.length === 0 || this.isPaused) return;
    this.pieces = [];
    this.length = 0;
    if (!socket.writable) return;
    const isFull = !socket.write(joined(pieces));
    if (isFull && this.onFull) process.nextTick(this.onFull);
  }
}
