import type { Socket } from 'node:net';
import { ClusterUpstream } from '../adapters/sockets/cluster-upstream';
import { encodeError } from '../adapters/sockets/resp';
import type { Servers } from '../adapters/sockets/servers';
import { type Downstream, Upstream } from '../adapters/sockets/upstream';
import { peekLayout } from '../collections/layout-cache';
import { CHANGES_THE_CONNECTION, MAY_BLOCK, READS_MANY } from '../commands/command-lists';
import { traitsOf } from '../commands/traits';
import { Router } from '../execute/router';
import type { Sequence } from '../execute/scheduler/sequence';
import type { Scope } from '../execute/scope';
import { collectThrough } from '../protocol/collector/collector';
import { toBytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { Connection } from '../redis/connection';
import { CommandError, isReplyError } from '../redis/failures';
import type { Endpoint } from '../redis/transport';
import { Muting, replyModeIn, withoutRedirectCapability } from './client-commands';
import { ClientRequest, type Host, NOTHING } from './client-request';
import type { Collectors } from './collectors';
import { Outbox, ReplyPlace } from './outbox';
import { errorIfNotOffered } from './not-offered';
import { ClientMemory, type ReplyMemory } from './reply-memory';
import { type Frame, ProtocolError, RequestFramer } from './request-framer';
import { SentScripts } from './sent-scripts';
import type { Tally } from './tally';
import { Tracking } from './tracking';

/** How many commands of one client are under way at once. A whole read of a sharded key counts for many. */
const WINDOW = 1024;
const WHOLE_READ_WEIGHT = 512;
/**
 * How many bytes of a client's input may wait to be run. It is far more than the window needs, since some clients write
 * a whole pipeline before they read.
 */
const MAX_BACKLOG = 64 * 1024 * 1024;
/**
 * How long a client may stay unable to write while it reads no replies, before it is closed. It would otherwise wait
 * for ever.
 */
const STALEMATE_MS = 30_000;
/** A command that may block, and has no reply after this long, is taken to be blocked. */
const BLOCKED_MS = 50;

const OK = Buffer.from('+OK\r\n');

/** What all the clients of a proxy share. */
export interface Shared {
  readonly servers: Servers;
  readonly scope: Scope;
  readonly collectors: Collectors;
  readonly memory: ReplyMemory;
  readonly tally: Tally;
  /** Where clients reach the proxy, if that is not the address that it sees them connect to. */
  readonly announced: Endpoint | undefined;
}

/** One client of the proxy. */
export class ClientSession implements Host, Downstream {
  readonly upstream: Upstream;
  readonly outbox: Outbox;
  readonly memory: ClientMemory;
  readonly tally: Tally;
  isLost = false;
  /** The client is slow to read its replies, so nothing more is read from it or from Redis. */
  isCongested = false;
  private readonly connection: Connection;
  private readonly router: Router<Buffer>;
  private readonly sequence: Sequence | undefined;
  private readonly scripts: SentScripts;
  /** Undefined in front of a cluster, where CLIENT TRACKING is not offered. */
  private readonly tracking: Tracking | undefined;
  private readonly framer = new RequestFramer();
  private readonly muting = new Muting();
  /** `ending`: what has been received is still run. `ended`: nothing more is. */
  private input: 'open' | 'ending' | 'ended' = 'open';
  private hasWrittenSinceMulti = false;
  private isPumping = false;
  private isProbing = false;
  private stalemate: NodeJS.Timeout | undefined;
  private isLeaving = false;
  private isClosed = false;

  constructor(
    private readonly socket: Socket,
    private readonly shared: Shared,
    private readonly onClosed: () => void,
  ) {
    const { servers, scope, collectors, memory, tally } = shared;
    this.tally = tally;
    this.memory = new ClientMemory(memory, () => {
      tally.evictions++;
      this.destroy();
    });
    this.upstream = servers.isCluster ? new ClusterUpstream(servers, this) : new Upstream(servers, this);
    this.outbox = new Outbox(socket, this.memory, () => this.pump());
    this.connection = Connection.over(this.upstream);
    collectThrough(this.connection, () => collectors.of(this.upstream));
    this.router = new Router<Buffer>(this.upstream, scope);
    this.scripts = new SentScripts(this.upstream);
    this.tracking = servers.isCluster ? undefined : new Tracking(this.connection, scope);
    this.sequence = this.router.newSequence();
    socket
      .on('data', (chunk: Buffer) => this.receive(chunk))
      .on('drain', () => this.onDrain())
      .on('error', () => undefined)
      .on('end', () => this.finish())
      .on('close', () => {
        this.memory.isGone = true;
        this.finish();
      });
  }

  get isIdle(): boolean {
    return this.outbox.first === undefined;
  }

  get proxyAddress(): Endpoint {
    const { localAddress = '', localPort = 0 } = this.socket;
    // A listener on IPv6 gives an IPv4 address this prefix.
    return this.shared.announced ?? { host: localAddress.replace(/^::ffff:(?=\d+\.)/, ''), port: localPort };
  }

  /** Runs and answers the commands that have been received, except those that block, and then closes the session. */
  finish(): void {
    if (this.input === 'open') this.input = 'ending';
    this.isLeaving = true;
    this.pump();
  }

  destroy(): void {
    this.socket.destroy();
    this.upstream.close();
  }

  deliver(message: Buffer): void {
    this.tracking?.noteMessage(message);
    this.outbox.addMessage(message);
  }

  noteError(error: Error): void {
    this.tally.noteError(error, 'EXEC');
  }

  onLoss(): void {
    this.isLost = true;
    this.input = 'ended';
    queueMicrotask(() => this.pump());
  }

  forward(request: ClientRequest): Promise<void> | undefined {
    const notOffered = errorIfNotOffered(request, this.upstream.isCluster);
    if (!notOffered && CHANGES_THE_CONNECTION.has(request.name)) return this.changeConnection(request);
    if (notOffered) request.answer(notOffered);
    else this.upstream.forward(request, request);
    return undefined;
  }

  /**
   * Runs a command such as HELLO or SUBSCRIBE, once no earlier reply is owed. How later replies are read depends on its
   * outcome.
   */
  private changeConnection(request: ClientRequest): Promise<void> {
    return new Promise((resolve) => {
      const answer = (reply: Buffer | Error = NOTHING): void => {
        request.answer(reply);
        resolve();
      };
      this.outbox.whenFirst(request.place, () => this.upstream.changeConnection(request, answer));
    });
  }

  private receive(chunk: Buffer): void {
    if (this.input !== 'open') return;
    this.upstream.noteActivity();
    this.framer.push(chunk);
    this.pump();
  }

  /** Restarts the time for which the client counts as stalled: it has read something, even if it is still behind. */
  private onDrain(): void {
    this.memory.setSlow(this.isCongested);
    this.pump();
  }

  /**
   * Writes the replies that are ready, starts more commands, and closes the session if it is done. Call it whenever one
   * of those may have become possible.
   */
  private pump(): void {
    if (this.isPumping || this.isClosed) return;
    this.isPumping = true;
    this.outbox.advance();
    let isDry = false;
    while (!isDry && !this.checkCongestion() && this.mayTakeMore && !this.isProbing) isDry = this.routeSome();
    this.isPumping = false;
    this.limitInput(isDry);
    if (this.input !== 'open') this.closeIfDone(isDry);
  }

  private get mayTakeMore(): boolean {
    return this.input !== 'ended' && this.outbox.load < WINDOW;
  }

  private checkCongestion(): boolean {
    const isCongested = this.outbox.isFull;
    if (isCongested !== this.isCongested) {
      this.isCongested = isCongested;
      this.memory.setSlow(isCongested);
      this.upstream.setPaused(isCongested);
    }
    return isCongested;
  }

  /**
   * Stops reading from a client whose backlog is too long, and closes one that then reads no replies either. `isDry`
   * says that no whole command is waiting. Reading then goes on, since a single request may be far longer than
   * MAX_BACKLOG.
   */
  private limitInput(isDry: boolean): void {
    const { socket } = this;
    if (!isDry && this.input === 'open' && this.framer.backlog > MAX_BACKLOG) socket.pause();
    else if (socket.isPaused()) socket.resume();
    if (this.isCongested && socket.isPaused()) {
      this.stalemate ??= setTimeout(() => this.destroy(), STALEMATE_MS).unref();
    } else {
      clearTimeout(this.stalemate);
      this.stalemate = undefined;
    }
  }

  /** Closes a session that takes no more input, once it owes no reply that can still come. */
  private closeIfDone(isDry: boolean): void {
    const owed = this.outbox.first;
    const hasRunAll = this.input === 'ended' || (isDry && !this.isProbing);
    if (owed ? owed.state === 'cut' : hasRunAll) {
      this.close();
      return;
    }
    if (owed?.blocksSince === undefined || !this.isLeaving) return;
    // A blocked pop would lose its element if the client has gone, so the links are ended. If commands are behind it,
    // it first gets BLOCKED_MS to be answered, so that they can still run.
    const hasMoreBehind = owed.next !== undefined || !isDry;
    const waitMs = hasMoreBehind ? owed.blocksSince + BLOCKED_MS - performance.now() : 0;
    if (waitMs <= 0) this.upstream.end();
    else setTimeout(() => this.pump(), waitMs).unref();
  }

  /** Routes as many commands as the window allows. True if no whole command is left. */
  private routeSome(): boolean {
    const { framer } = this;
    const requests: ClientRequest[] = [];
    let isDry = false;
    try {
      while (!isDry && this.mayTakeMore) {
        const frame = framer.next();
        const request = frame && this.requestFrom(frame);
        if (request) requests.push(request);
        isDry = !frame;
      }
    } catch (error) {
      if (!(error instanceof ProtocolError)) throw error;
      this.refuseInput(error);
    }
    if (requests.length > 0) this.router.admitAll(requests, this.sequence);
    if (framer.needsTrust) this.probe(framer.needsTrust);
    return isDry;
  }

  /** Undefined for a command that the proxy has answered itself. */
  private requestFrom(given: Frame): ClientRequest | undefined {
    const frame = this.upstream.isCluster ? this.scripts.withText(given) : given;
    const { name } = frame;
    this.tally.commands++;
    const replyMode = replyModeIn(frame);
    if (name === 'QUIT') this.input = 'ended';
    const blocksSince = MAY_BLOCK.has(name) ? performance.now() : undefined;
    const place = new ReplyPlace(this.weightOf(frame), blocksSince, this.muting.mutes(name, replyMode));
    const writes = this.isWrite(name);
    if (name === 'MULTI') this.hasWrittenSinceMulti = false;
    else if (writes) this.hasWrittenSinceMulti = true;
    const request = new ClientRequest(
      this,
      withoutRedirectCapability(frame),
      this.outbox.reserve(place),
      writes,
    );
    const postscript = this.tracking?.postscriptFor(request);
    // RESP2 has no way to push a message.
    if (postscript) place.postscript = () => (this.upstream.protocol === 3 ? postscript() : undefined);
    if (replyMode === undefined) return request;
    request.answer(OK);
    return undefined;
  }

  /** An EXEC is a write if a command since its MULTI is. */
  private isWrite(name: Keyword): boolean {
    if (name === 'EXEC') return this.hasWrittenSinceMulti;
    return name !== 'MULTI' && traitsOf(name).writes;
  }

  /**
   * What a command counts for against WINDOW. Only two arguments are looked at, since the first key of a whole read is
   * its first argument or follows a count.
   */
  private weightOf({ name, words }: Frame): number {
    const isSharded = (key: Buffer): boolean => peekLayout(this.connection, toBytes(key)) !== null;
    return READS_MANY.has(name) && words.slice(1, 3).some(isSharded) ? WHOLE_READ_WEIGHT : 1;
  }

  /**
   * Sends a PING to learn whether the client may send a big request or must log in first, which only the server knows.
   */
  private probe(errorBeforeLogin: ProtocolError): void {
    const decide = (outcome: unknown): void => {
      if (isReplyError(outcome, 'NOAUTH')) this.refuseInput(errorBeforeLogin);
      this.framer.isTrusted = true;
      this.isProbing = false;
      this.pump();
    };
    this.isProbing = true;
    this.router.ask('PING').then(decide, decide);
  }

  private refuseInput({ message }: ProtocolError): void {
    this.input = 'ended';
    const place = this.outbox.reserve(new ReplyPlace(1, undefined, false));
    this.outbox.add(place, encodeError(new CommandError(`ERR Protocol error: ${message}`)));
    this.outbox.close(place, 'whole');
  }

  private close(): void {
    this.isClosed = true;
    this.outbox.shut();
    this.memory.setSlow(false);
    this.upstream.close();
    if (this.socket.destroyed) this.onClosed();
    else this.socket.once('close', this.onClosed).destroySoon();
  }
}
