import type { Writable } from 'node:stream';
import type { Delivery, Socket } from './command';

/** Fewer commands than this are not worth a system call of their own. */
const SMALLEST_SHARE = 32;

/** Corks a socket for the length of a tick, so that one system call carries the tick's commands, in their order. */
class Gatherer {
  private inThisTick = 0;
  private inLastTick = 0;

  constructor(
    private readonly socket: Writable,
    private readonly traffic: Traffic,
  ) {}

  /** Call it before each write. */
  gather(): void {
    const { socket } = this;
    if (this.inThisTick === 0) {
      socket.cork();
      process.nextTick(this.endTick);
    } else if (this.isHalfway) {
      socket.uncork();
      socket.cork();
    }
    this.inThisTick++;
  }

  /**
   * Whether to write out the commands gathered so far, which are about half as many as the last tick had. Under
   * sustained load, client and server would otherwise take turns to be idle.
   */
  private get isHalfway(): boolean {
    const { inThisTick, inLastTick } = this;
    return inLastTick >= SMALLEST_SHARE / 2 && inThisTick === Math.max(SMALLEST_SHARE, inLastTick >> 1);
  }

  private readonly endTick = (): void => {
    this.inLastTick = this.inThisTick;
    this.inThisTick = 0;
    this.traffic.ticks++;
    this.socket.uncork();
  };
}

/** What keyshard has written through one transport. */
export class Traffic {
  /** How many sockets have been used. A change means a new connection, so something may have been missed meanwhile. */
  socketsSeen = 0;
  bytesSent = 0;
  /** A count that rises each time the commands of one event-loop tick are written out. */
  ticks = 0;
  private readonly gatherers = new WeakMap<Writable, Gatherer>();
  private readonly answering = new WeakSet<Socket>();
  private isInTick = false;

  /** A transport calls this just before it writes one of keyshard's own commands. */
  beforeWrite(socket: Writable, bytes: number, delivery: Delivery | undefined): void {
    this.gather(socket);
    this.bytesSent += bytes;
    if (!delivery) return;
    delivery.wasResent ||= delivery.socket !== undefined && delivery.socket !== socket;
    delivery.socket = socket;
    delivery.sockets?.push(socket);
  }

  /** In place of `beforeWrite`, for a client that hides its socket and writes a tick's commands together by itself. */
  beforeQueueing(words: readonly { readonly length: number }[]): void {
    for (const { length } of words) this.bytesSent += length;
    if (this.isInTick) return;
    this.isInTick = true;
    process.nextTick(this.endTick);
  }

  /**
   * A transport that uses `beforeQueueing` calls this for each reply, with an object that stands for the hidden socket.
   */
  noteAnswer(socket: Socket, delivery: Delivery | undefined): void {
    if (delivery) delivery.socket = socket;
    if (this.answering.has(socket)) return;
    this.answering.add(socket);
    this.socketsSeen++;
  }

  /** Makes the next write share a system call with the others of this tick. */
  gather(socket: Writable): void {
    let gatherer = this.gatherers.get(socket);
    if (!gatherer) {
      gatherer = new Gatherer(socket, this);
      this.gatherers.set(socket, gatherer);
      this.socketsSeen++;
    }
    gatherer.gather();
  }

  private readonly endTick = (): void => {
    this.isInTick = false;
    this.ticks++;
  };
}
