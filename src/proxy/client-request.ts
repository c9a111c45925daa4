import type { Receiver } from '../adapters/sockets/link';
import { encodeError, encodeRequest } from '../adapters/sockets/resp';
import type { Framed, Upstream } from '../adapters/sockets/upstream';
import { allKeysOf } from '../commands/traits';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { isReplyError } from '../redis/failures';
import { type Survival, survivingSpelling } from '../redis/spelling';
import type { Request } from '../redis/transport';
import type { Outbox, ReplyPlace } from './outbox';
import type { Frame } from './request-framer';

/** The session of the client that a request comes from. */
export interface Host {
  readonly upstream: Upstream;
  readonly outbox: Outbox;
  /** Its connection to Redis has broken. */
  readonly isLost: boolean;
  forward(request: ClientRequest): Promise<void> | undefined;
}

/** One command of a client's. As a receiver, it lets the reply flow to the client as it comes. */
export class ClientRequest implements Request<Buffer>, Framed, Receiver {
  next: Receiver | undefined = undefined;
  readonly args: Buffer[];

  constructor(
    private readonly host: Host,
    readonly name: Keyword,
    private readonly frame: Frame,
    readonly place: ReplyPlace,
  ) {
    this.args = frame.words.slice(1);
  }

  get bytes(): Buffer {
    return this.frame.bytes ?? encodeRequest(this.frame.words);
  }

  get key(): Bytes | undefined {
    return allKeysOf(this)[0];
  }

  send(): Promise<Buffer> {
    return this.host.upstream.ask(this);
  }

  passThrough(): Promise<void> | undefined {
    return this.host.forward(this);
  }

  /** The first word is a slice of the frame, so this changes what is sent. */
  markSurviving(survival: Survival): void {
    this.frame.words[0]!.write(survivingSpelling(this.name, survival), 'latin1');
  }

  answer(reply: Buffer | Error): void {
    const { place } = this;
    const { outbox, isLost } = this.host;
    if (place.state !== 'open') return;
    const isError = reply instanceof Error;
    // An error cannot follow half a reply. And a client whose command may have been applied must see its connection break.
    if (isError && (place.hasBegun || (isLost && !isReplyError(reply)))) {
      outbox.close(place, 'cut');
      return;
    }
    outbox.add(place, isError ? encodeError(reply) : reply);
    outbox.close(place, 'whole');
  }

  onPiece(piece: Buffer): void {
    this.host.outbox.add(this.place, piece);
  }

  onReply(frame: Buffer): void {
    this.answer(frame);
  }

  onLoss(error: Error): void {
    this.answer(error);
  }
}
