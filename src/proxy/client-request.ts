import { setImmediate as yieldToIo } from 'node:timers/promises';
import type { Receiver } from '../adapters/sockets/link';
import { asDropped } from '../adapters/sockets/partial-reply';
import { encodeError, encodeRequest } from '../adapters/sockets/resp';
import { asItIs, Settling } from '../adapters/sockets/settling';
import type { Framed, Upstream } from '../adapters/sockets/upstream';
import { allKeysOf, traitsOf } from '../commands/traits';
import { FENCE_MARK } from '../layout/kinds';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { isReplyError } from '../redis/failures';
import type { Reply, Shape } from '../redis/replies';
import { type Survival, survivingSpelling } from '../redis/spelling';
import type { Request } from '../redis/transport';
import { encodeInSlices, isLongList, sizeOfList } from './long-reply';
import type { Outbox, ReplyPlace } from './outbox';
import { ReadClaim } from './read-claim';
import { errorIfNotOfferedInMulti, withoutRedirect } from './not-offered';
import type { ClientMemory } from './reply-memory';
import type { Frame } from './request-framer';
import type { Tally } from './tally';

export const NOTHING = Buffer.alloc(0);
/** Up to this much of a client's replies may wait for an earlier one, whatever other clients hold. */
const FREE_BACKLOG_BYTES = 4_000_000;
/** The first byte of an error. */
const ERROR = '-'.charCodeAt(0);

/** The session of the client that a request comes from. */
export interface Host {
  readonly upstream: Upstream;
  readonly outbox: Outbox;
  readonly memory: ClientMemory;
  readonly tally: Tally;
  /** Whether the session's connection to Redis has broken. */
  readonly isLost: boolean;
  forward(request: ClientRequest): Promise<void> | undefined;
}

/** One command of a client's. As a receiver, it lets the reply flow to the client as it comes. */
export class ClientRequest implements Request<Buffer>, Framed, Receiver {
  next: Receiver | undefined = undefined;
  readonly name: Keyword;
  readonly args: Buffer[];
  private claim: ReadClaim | undefined = undefined;
  /** Set once its reply has been dropped, for want of memory. */
  private refusal: Error | undefined = undefined;

  constructor(
    private readonly host: Host,
    private readonly frame: Frame,
    readonly place: ReplyPlace,
    /** Whether the command writes. For an EXEC, whether a command of its transaction does. */
    private readonly writes: boolean,
  ) {
    if (writes) host.memory.writesOwed++;
    this.name = frame.name;
    this.args = frame.words.slice(1);
  }

  get bytes(): Buffer {
    return this.frame.bytes ?? encodeRequest(this.frame.words);
  }

  get key(): Bytes | undefined {
    return allKeysOf(this)[0];
  }

  get memory(): ReadClaim {
    this.claim ??= new ReadClaim(this.host.memory, !this.writes);
    return this.claim;
  }

  /**
   * Sends the command. A long reply flows to the client as it comes, if the rest of it cannot reveal a fence: a fence
   * makes most commands fail, and shows at the start of the reply to a GET. Any other reply is held until it is whole.
   */
  send(): Promise<Buffer> {
    const mayFlow = this.name === 'GET' || traitsOf(this.name).guard === 'error';
    return mayFlow ? this.sendLettingFlow() : this.host.upstream.ask(this);
  }

  forward(): Promise<void> | undefined {
    return this.host.forward(this);
  }

  errorInTransaction(): Error | undefined {
    return errorIfNotOfferedInMulti(this, this.host.upstream.isCluster);
  }

  /** The first word is a slice of the frame, so this changes what is sent. */
  markSurviving(survival: Survival): void {
    this.frame.words[0]!.write(survivingSpelling(this.name, survival), 'latin1');
  }

  answer(given: Buffer | Error): void {
    const { place, host } = this;
    const { outbox } = host;
    if (place.state !== 'open') return;
    this.claim?.release();
    if (this.writes) host.memory.writesOwed--;
    const reply = this.refusal ?? given;
    const isError = reply instanceof Error;
    // The client's connection is cut in two cases. An error cannot follow half a reply. And if the link to Redis broke,
    // the command may have been applied, so the client must see a broken connection too.
    if (isError && (place.hasBegun || (host.isLost && !isReplyError(reply)))) {
      outbox.close(place, 'cut');
      return;
    }
    if (isError) host.tally.noteError(reply, this.name);
    const frame = isError ? encodeError(reply) : reply;
    const isErrorFrame = !place.hasBegun && frame[0] === ERROR;
    if (isErrorFrame) host.tally.noteErrorFrame(frame);
    outbox.add(place, isErrorFrame && host.upstream.isCluster ? withoutRedirect(frame) : frame);
    outbox.close(place, 'whole');
  }

  answerWith(reply: Reply, shape: Shape): void {
    const fail = (error: unknown): void => this.answer(error as Error);
    try {
      if (isLongList(reply, shape)) this.answerInSlices(reply, shape).catch(fail);
      else this.answer(this.host.upstream.replies.encode(reply, shape));
    } catch (error) {
      fail(error);
    }
  }

  /**
   * Passes on a piece of a long reply. One that has to wait for an earlier reply piles up in memory, since Redis cannot
   * be told to hold it back. It is dropped if there is no room for it.
   */
  onPiece(piece: Buffer): void {
    const { place } = this;
    const { outbox, memory } = this.host;
    if (this.refusal) return;
    const isPilingUp = place !== outbox.first && memory.used > FREE_BACKLOG_BYTES;
    const noRoom = isPilingUp ? this.errorIfNoRoomFor(piece) : undefined;
    if (noRoom) {
      this.refusal = asDropped(noRoom);
      outbox.empty(place);
    } else {
      outbox.add(place, piece);
    }
  }

  onReply(frame: Buffer): void {
    this.answer(frame);
  }

  onLoss(error: Error): void {
    this.answer(error);
  }

  /** The reply of a write may pass the limit, and that of a read may not. */
  private errorIfNoRoomFor({ length }: Buffer): Error | undefined {
    const { memory } = this.host;
    const total = this.place.heldBytes + length;
    if (this.writes) return memory.reasonToDrop(total, length);
    return memory.errorIfOverLimit(total, length);
  }

  /** Resolves to what is still to be given to the client, which after a long reply is nothing. */
  private sendLettingFlow(): Promise<Buffer> {
    const { upstream } = this.host;
    return new Promise((resolve, reject) => {
      const ofShortReply = new Settling(asItIs, resolve, reject);
      let start: Buffer | undefined;
      let isFence = false;
      const onPiece = (piece: Buffer): void => {
        if (!start) isFence = this.name === 'GET' && upstream.replies.startsWith(piece, FENCE_MARK);
        start ??= piece;
        if (!isFence) this.onPiece(piece);
      };
      const onReply = (frame: Buffer): void => {
        if (!start) {
          ofShortReply.onReply(frame);
          return;
        }
        onPiece(frame);
        resolve(isFence ? start : NOTHING);
      };
      upstream.forward(this, { onPiece, onReply, onLoss: (error) => ofShortReply.onLoss(error) });
    });
  }

  private async answerInSlices(items: Reply[], shape: Shape): Promise<void> {
    const { outbox, upstream } = this.host;
    const { protocol } = upstream;
    // The encoded size is counted, since a list that repeats its items takes more memory once it is encoded. A write
    // other than SORT is exempt: its reply may be all that is left of what a pop has removed.
    const { writes, isSort } = traitsOf(this.name);
    if (!writes || isSort) this.memory.take(0, await sizeOfList(items));
    for (const slice of encodeInSlices(items, shape, protocol)) {
      outbox.add(this.place, slice);
      await yieldToIo();
    }
    this.answer(NOTHING);
  }
}
