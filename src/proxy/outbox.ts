import type { Socket } from 'node:net';
import type { FrameMemory } from '../adapters/sockets/partial-reply';
import { SocketWriter } from '../adapters/sockets/socket-writer';
import { Queue } from '../queue';
import type { Postscript } from './tracking';

/** The socket is given about this much at a time. The rest waits here, where it is counted. */
const MAX_UNSENT = 256 * 1024;

/** One reply's place in the order. */
export class ReplyPlace {
  next: ReplyPlace | undefined = undefined;
  onFirst: (() => void) | undefined = undefined;
  /**
   * The pieces of the reply that have come but have not been written, because an earlier reply is owed or the client is
   * slow.
   */
  pieces: Buffer[] | undefined = undefined;
  heldBytes = 0;
  /** Messages that came after the reply had begun. They go out behind it. */
  messages: Buffer[] | undefined = undefined;
  postscript: Postscript | undefined = undefined;
  hasBegun = false;
  /** `cut`: the reply will never come, so neither may any after it. */
  state: 'open' | 'whole' | 'cut' = 'open';

  constructor(
    /** What the reply counts for against the limit on replies that are owed. */
    readonly weight: number,
    /** For a command that may block: when it came. */
    readonly blocksSince: number | undefined,
    /** The client has turned this reply off, by CLIENT REPLY. */
    readonly isMuted: boolean,
  ) {}
}

/** Writes replies to a client in the order of its commands. */
export class Outbox {
  /** The weight of the replies that are owed. */
  load = 0;
  private readonly places = new Queue<ReplyPlace>();
  private readonly writer: SocketWriter;
  private isShut = false;

  constructor(
    private readonly socket: Socket,
    private readonly memory: FrameMemory,
    private readonly onProgress: () => void,
  ) {
    this.writer = new SocketWriter(socket, onProgress);
  }

  get first(): ReplyPlace | undefined {
    return this.places.first;
  }

  /** The client has yet to read much of what it has been sent. */
  get isFull(): boolean {
    return this.socket.writableLength > MAX_UNSENT && !this.socket.destroyed;
  }

  reserve(place: ReplyPlace): ReplyPlace {
    this.places.push(place);
    this.load += place.weight;
    return place;
  }

  /** Runs `step` once every earlier reply has been written. */
  whenFirst(place: ReplyPlace, step: () => void): void {
    if (place === this.places.first) step();
    else place.onFirst = step;
  }

  add(place: ReplyPlace, piece: Buffer): void {
    place.hasBegun = true;
    if (place.isMuted || this.isShut) return;
    const isNext = place === this.places.first && place.heldBytes === 0;
    if (isNext && piece.length <= MAX_UNSENT && !this.isFull) {
      this.writer.write(piece);
      return;
    }
    place.pieces ??= [];
    for (let at = 0; at < piece.length; at += MAX_UNSENT) {
      place.pieces.push(piece.subarray(at, at + MAX_UNSENT));
    }
    this.count(place, piece.length);
    if (isNext) this.writePieces(place);
  }

  /**
   * Forgets the pieces that are held of a reply. Another reply can take its place only if it is not first in the order,
   * since part of the first may have been written.
   */
  empty(place: ReplyPlace): void {
    this.count(place, -place.heldBytes);
    place.pieces = undefined;
    place.hasBegun = false;
  }

  close(place: ReplyPlace, state: 'whole' | 'cut'): void {
    place.state = state;
    if (place !== this.places.first) return;
    this.advance();
    this.onProgress();
  }

  /**
   * Sends a message that the client has not asked for. The message neither splits a reply nor overtakes one that is
   * ready to go.
   */
  addMessage(message: Buffer): void {
    let last = this.places.first;
    if (!last?.hasBegun) {
      this.writer.write(message);
      return;
    }
    while (last.next?.hasBegun) last = last.next;
    last.messages ??= [];
    last.messages.push(message);
  }

  /** Writes what is next in the order, for as long as the socket takes it. */
  advance(): void {
    const { places } = this;
    for (let place = places.first; place; place = places.first) {
      if (place.heldBytes > 0) this.writePieces(place);
      if (place.heldBytes > 0 || place.state !== 'whole') break;
      this.load -= places.shift()!.weight;
      const postscript = place.postscript?.();
      if (postscript) this.writer.write(postscript);
      if (place.messages) for (const message of place.messages) this.writer.write(message);
    }
    const step = places.first?.onFirst;
    if (!step) return;
    places.first!.onFirst = undefined;
    step();
  }

  /** Sends what has been written, and gives up the rest. */
  shut(): void {
    this.isShut = true;
    this.writer.flush();
    for (let place = this.places.first; place; place = place.next) this.empty(place);
  }

  private writePieces(place: ReplyPlace): void {
    while (place.heldBytes > 0 && !this.isFull) {
      const piece = place.pieces!.shift()!;
      this.count(place, -piece.length);
      this.writer.write(piece);
    }
  }

  private count(place: ReplyPlace, bytes: number): void {
    place.heldBytes += bytes;
    this.memory.add(bytes);
  }
}
