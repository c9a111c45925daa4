import type { Request } from '../client/request';
import type { Keyword } from '../redis/command';
import { isReplyError } from '../redis/failures';
import { survivingSpelling } from '../redis/spelling';
import type { Receiver } from './link';
import type { Outbox, Slot } from './outbox';
import { ask } from './proxy-wire';
import type { Frame } from './request-framer';
import { encodeError, encodeRequest } from './resp';
import type { Outgoing, Upstream } from './upstream';

export interface Host {
  readonly upstream: Upstream;
  readonly outbox: Outbox;
  readonly isLost: boolean;
  forward(request: ClientRequest): void;
}

/** One command of a client's. As a receiver, it lets the reply flow to the client as it comes. */
export class ClientRequest implements Request<Buffer>, Outgoing, Receiver {
  next: Receiver | undefined = undefined;
  readonly args: Buffer[];

  constructor(
    private readonly host: Host,
    readonly name: Keyword,
    private readonly frame: Frame,
    readonly slot: Slot,
  ) {
    this.args = frame.words.slice(1);
  }

  get bytes(): Buffer {
    return this.frame.bytes ?? encodeRequest(this.frame.words);
  }

  send(): Promise<Buffer> {
    return ask(this.host.upstream, this);
  }

  passThrough(): void {
    this.host.forward(this);
  }

  /** The frame's bytes are the word's too. */
  markSurviving(): void {
    this.frame.words[0]!.write(survivingSpelling(this.name), 'latin1');
  }

  answer(reply: Buffer | Error): void {
    const { host, slot } = this;
    if (slot.state !== 'open') return;
    const isError = reply instanceof Error;
    if (isError && (slot.hasBegun || (host.isLost && !isReplyError(reply)))) {
      return host.outbox.close(slot, 'cut');
    }
    host.outbox.add(slot, isError ? encodeError(reply) : reply);
    host.outbox.close(slot, 'whole');
  }

  onPiece(piece: Buffer): void {
    this.host.outbox.add(this.slot, piece);
  }

  onReply(frame: Buffer): void {
    this.answer(frame);
  }

  onLoss(error: Error): void {
    this.answer(error);
  }
}
