import type { Socket } from 'node:net';
import { Queue } from '../queue';
import { SocketWriter } from '../adapters/sockets/socket-writer';

/** One reply's place in the order. */
export class ReplyPlace {
  next: ReplyPlace | undefined = undefined;
  onFirst: (() => void) | undefined = undefined;
  /** What has come of it while an earlier reply is still owed. */
  pieces: Buffer[] | undefined = undefined;
  hasBegun = false;
  /** `cut`: the reply will never come, so neither may any after it. */
  state: 'open' | 'whole' | 'cut' = 'open';

  constructor(
    /** What it counts for against the limit on replies that are owed. */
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

  constructor(
    socket: Socket,
    private readonly onProgress: () => void,
  ) {
    this.writer = new SocketWriter(socket, onProgress);
  }

  get first(): ReplyPlace | undefined {
    return this.places.first;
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
    if (place.isMuted) return;
    if (place === this.places.first) {
      this.write(piece);
      return;
    }
    place.pieces ??= [];
    place.pieces.push(piece);
  }

  close(place: ReplyPlace, state: 'whole' | 'cut'): void {
    place.state = state;
    const { places } = this;
    if (place !== places.first) return;
    while (places.first?.state === 'whole') {
      this.load -= places.shift()!.weight;
      const next = places.first as ReplyPlace | undefined;
      for (const piece of next?.pieces?.splice(0) ?? []) this.write(piece);
    }
    if (state === 'whole') places.first?.onFirst?.();
    this.onProgress();
  }

  write(bytes: Buffer): void {
    this.writer.write(bytes);
  }

  flush(): void {
    this.writer.flush();
  }
}
