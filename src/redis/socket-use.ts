import { Socket } from 'node:net';
import type { Writable } from 'node:stream';

/** Fewer commands than this are not worth a system call of their own. */
const SMALLEST_SHARE = 32;

/** Longer requests gain nothing from being joined, and would be copied. */
const MOST_JOINED = 16_384;

/** Node sends one string much faster than the same bytes in pieces. */
function joinPieces(socket: Socket): void {
  const writeEach = socket._writev!.bind(socket);
  socket._writev = (pieces, done) => {
    let text = '';
    for (const { chunk, encoding } of pieces as { chunk: string; encoding: string }[]) {
      if (encoding !== 'utf8' || (text += chunk).length > MOST_JOINED) return writeEach(pieces, done);
    }
    socket._write(text, 'utf8', done);
  };
}

function endTick(use: SocketUse): void {
  use.flush();
}

/** What keyshard has written to one socket. */
export class SocketUse {
  private inThisTick = 0;
  private inLastTick = 0;

  constructor(
    readonly socket: Writable,
    private readonly clock: { ticks: number },
  ) {
    if (socket instanceof Socket) joinPieces(socket);
  }

  /**
   * Call it before each write. One system call carries all the commands of a tick, in the order they were made.
   * Under sustained load the first half goes ahead, or client and server would take turns to be idle.
   */
  gather(): void {
    const { socket, inLastTick } = this;
    if (this.inThisTick === 0) {
      socket.cork();
      process.nextTick(endTick, this);
    } else if (
      inLastTick >= SMALLEST_SHARE / 2 &&
      this.inThisTick === Math.max(SMALLEST_SHARE, inLastTick >> 1)
    ) {
      socket.uncork();
      socket.cork();
    }
    this.inThisTick++;
  }

  flush(): void {
    this.inLastTick = this.inThisTick;
    this.inThisTick = 0;
    this.clock.ticks++;
    this.socket.uncork();
  }
}
