import type { Socket } from 'node:net';
import { keywordOf } from '../client/request';
import { Router } from '../client/router';
import type { Scope } from '../client/scope';
import { peekLayout } from '../collections/layout-cache';
import { CommandError } from '../commands/parsing';
import { memoized } from '../memoized';
import { toBytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { optionAt } from '../redis/command-options';
import { collectThrough } from '../protocol/collector/collector';
import { Connection } from '../redis/connection';
import { isReplyError } from '../redis/failures';
import { ClientRequest, type Host } from './client-request';
import { refusalOnCluster } from './cluster-commands';
import type { Collectors } from './collectors';
import { ClusterUpstream } from './cluster-upstream';
import { Outbox, Slot } from './outbox';
import { ProxyWire } from './proxy-wire';
import { type Frame, ProtocolError, RequestFramer } from './request-framer';
import { encodeError, orError } from './resp';
import type { Servers } from './servers';
import { SUBSCRIBES } from './subscriptions';
import { type Downstream, Upstream } from './upstream';

/** How many commands of one client are under way at once. A whole read of a sharded key counts for many. */
const WINDOW = 1024;
const WHOLE_READ_WEIGHT = 512;
/** Some clients write a whole pipeline before they read, so input is taken in well past the window. */
const MAX_BACKLOG = 64 * 1024 * 1024;
/** A client that neither reads nor can write would wait for ever. */
const STALEMATE_MS = 30_000;
/** A command that may block, and has no reply after this long, is taken to be blocked. */
const BLOCKED_MS = 50;
const MAX_UNSENT = 256 * 1024;

const CHANGES_THE_CONNECTION = /^(AUTH|HELLO|SELECT|RESET|MONITOR|QUIT|[PS]?(UN)?SUBSCRIBE)$/;
const MAY_BLOCK = /^(B[LRZ]|XREAD|WAIT)/;
const READS_MANY = /^(H(GETALL|KEYS|VALS)|SMEMBERS|[SZ](UNION|INTER|DIFF)|Z(REV)?RANGE\w*)$/;
const NOTHING = Buffer.alloc(0);

interface Manners {
  readonly changesTheConnection: boolean;
  readonly mayBlock: boolean;
  readonly readsMany: boolean;
}

const mannersOf = memoized((name: Keyword): Manners => ({
  changesTheConnection: CHANGES_THE_CONNECTION.test(name),
  mayBlock: MAY_BLOCK.test(name),
  readsMany: READS_MANY.test(name),
}));

/**
 * To a client that has sent CLIENT CAPA redirect, a Valkey replica answers with its primary's address, which would
 * lead the client past the proxy. Valkey ignores a capability that it does not know, so it is sent one instead.
 */
function withoutRedirects(name: Keyword, frame: Frame): Frame {
  const { words } = frame;
  if (name !== 'CLIENT' || optionAt(words, 1) !== 'CAPA') return frame;
  const kept = words.map((word, at) => (optionAt(words, at) === 'REDIRECT' ? Buffer.from('none') : word));
  return { words: kept, bytes: undefined };
}

/** One client of the proxy. */
export class ClientSession implements Host, Downstream {
  readonly upstream: Upstream;
  readonly outbox: Outbox;
  isLost = false;
  isCongested = false;
  private readonly router: Router<Buffer>;
  private readonly framer = new RequestFramer();
  /** `ending`: what has been received is still run. `ended`: nothing more is. */
  private input: 'open' | 'ending' | 'ended' = 'open';
  private replies: 'ON' | 'OFF' | 'SKIP' = 'ON';
  private isPumping = false;
  private isProbing = false;
  private stalemate: NodeJS.Timeout | undefined;
  private isLeaving = false;
  private isClosed = false;

  constructor(
    private readonly socket: Socket,
    servers: Servers,
    scope: Scope,
    collectors: Collectors,
    private readonly onClosed: () => void,
  ) {
    this.upstream = new (servers.isCluster ? ClusterUpstream : Upstream)(servers, this);
    this.outbox = new Outbox(socket, () => this.pump());
    const connection = Connection.of(this.upstream);
    collectThrough(connection, () => collectors.of(this.upstream));
    this.router = new Router<Buffer>(connection, new ProxyWire(this.upstream), scope);
    socket
      .on('data', (chunk: Buffer) => this.receive(chunk))
      .on('drain', () => this.pump())
      .on('error', () => undefined)
      .on('end', () => this.finish())
      .on('close', () => this.finish());
  }

  /** Runs and answers what has been received, but for commands that block, and closes. */
  finish(): void {
    if (this.input === 'open') this.input = 'ending';
    this.isLeaving = true;
    this.pump();
  }

  destroy(): void {
    this.socket.destroy();
    this.upstream.disconnect();
  }

  deliver(message: Buffer): void {
    this.outbox.write(message);
  }

  onLoss(): void {
    [this.isLost, this.input] = [true, 'ended'];
    queueMicrotask(() => this.pump());
  }

  forward(request: ClientRequest): void {
    const refusal = this.refusalOf(request);
    if (refusal) request.answer(refusal);
    else if (mannersOf(request.name).changesTheConnection) this.forwardAlone(request);
    else this.upstream.send(request, request);
  }

  private refusalOf(request: ClientRequest): Error | undefined {
    if (request.name === 'SYNC' || request.name === 'PSYNC') {
      return new CommandError('ERR keyshard proxy does not carry replication. Connect to Redis directly.');
    }
    return this.upstream.isCluster ? refusalOnCluster(request) : undefined;
  }

  /** What comes after it depends on its outcome. */
  private forwardAlone(request: ClientRequest): void {
    const { upstream } = this;
    const { holds } = this.router;
    const end = holds.begin();
    holds.whenIdle(() => undefined);
    const answer = (reply: Buffer | Error): void => {
      upstream.subscriptions.stopExpecting();
      if (!(reply instanceof Error)) upstream.noteApplied(request);
      request.answer(reply);
      end();
    };
    this.outbox.whenFirst(request.slot, () => {
      if (SUBSCRIBES.test(request.name)) {
        upstream.subscriptions.expect(
          request.name,
          request.args.length,
          () => (upstream.home.stopWaiting(), answer(NOTHING)),
        );
      }
      upstream.send(request, { onReply: (frame) => answer(orError(frame)), onLoss: answer });
    });
  }

  private receive(chunk: Buffer): void {
    if (this.input !== 'open') return;
    this.framer.push(chunk);
    this.pump();
  }

  /** Call it whenever something may have become possible. */
  private pump(): void {
    if (this.isPumping || this.isClosed) return;
    this.isPumping = true;
    const { socket, outbox } = this;
    let isDry = false;
    while (
      !isDry &&
      !this.checkCongestion() &&
      this.input !== 'ended' &&
      outbox.load < WINDOW &&
      !this.isProbing
    ) {
      isDry = this.routeSome();
    }
    this.isPumping = false;
    // A single request may be far longer than the backlog.
    if (!isDry && this.input === 'open' && this.framer.backlog > MAX_BACKLOG) socket.pause();
    else if (socket.isPaused()) socket.resume();
    if (this.isCongested && socket.isPaused()) {
      this.stalemate ??= setTimeout(() => this.destroy(), STALEMATE_MS).unref();
    } else if (this.stalemate) this.stalemate = void clearTimeout(this.stalemate);
    if (this.input === 'open') return;
    const { first } = outbox;
    if (first ? first.state === 'cut' : this.input === 'ended' || (isDry && !this.isProbing)) this.close();
    else if (first?.blocksSince !== undefined && this.isLeaving) {
      // A pop for a client that has gone would lose its element. Only commands behind it are a reason to wait.
      const waitMs = first.next || !isDry ? first.blocksSince + BLOCKED_MS - performance.now() : 0;
      if (waitMs <= 0) this.upstream.end();
      else setTimeout(() => this.pump(), waitMs).unref();
    }
  }

  private checkCongestion(): boolean {
    const { socket } = this;
    const isCongested = !socket.destroyed && socket.writableLength > MAX_UNSENT;
    if (isCongested !== this.isCongested) this.upstream.setPaused((this.isCongested = isCongested));
    return isCongested;
  }

  /** True if no whole command is left. */
  private routeSome(): boolean {
    const { framer, outbox } = this;
    const requests: ClientRequest[] = [];
    let frame: Frame | undefined;
    try {
      while (outbox.load < WINDOW && this.input !== 'ended' && (frame = framer.next())) {
        const request = this.requestFrom(frame);
        if (request) requests.push(request);
      }
    } catch (error) {
      if (!(error instanceof ProtocolError)) throw error;
      this.refuseInput(error);
    }
    if (requests.length === 1) this.router.route(requests[0]!);
    else this.router.routeAll(requests);
    if (framer.needsTrust) this.probe(framer.needsTrust);
    return frame === undefined;
  }

  private requestFrom(frame: Frame): ClientRequest | undefined {
    const { words } = frame;
    const name = keywordOf(words[0]!.toString('latin1'));
    const { mayBlock, readsMany } = mannersOf(name);
    const isHeavy =
      readsMany &&
      words.slice(1, 3).some((key) => peekLayout(Connection.of(this.upstream), toBytes(key)) !== null);
    // The server is not told, since every command must get a reply here.
    const mode =
      name === 'CLIENT' && /^REPLY (ON|OFF|SKIP)$/i.exec(words.slice(1, 4).join(' '))?.[1]!.toUpperCase();
    const isMuted = mode ? mode !== 'ON' : this.replies !== 'ON';
    if (mode && !(mode === 'SKIP' && this.replies === 'OFF')) this.replies = mode as typeof this.replies;
    else if (this.replies === 'SKIP' || name === 'RESET') this.replies = 'ON';
    if (name === 'QUIT') this.input = 'ended';

    const slot = this.outbox.reserve(
      new Slot(isHeavy ? WHOLE_READ_WEIGHT : 1, mayBlock ? performance.now() : undefined, isMuted),
    );
    const request = new ClientRequest(this, name, withoutRedirects(name, frame), slot);
    return mode ? void request.answer(Buffer.from('+OK\r\n')) : request;
  }

  /** Only the server knows whether this client may send a big request, or must log in first. */
  private probe(refusal: ProtocolError): void {
    const { router } = this;
    this.isProbing = true;
    const decide = (outcome: unknown): void => {
      if (isReplyError(outcome, 'NOAUTH')) this.refuseInput(refusal);
      [this.framer.isTrusted, this.isProbing] = [true, false];
      this.pump();
    };
    router.holds.when(
      () => true,
      () => void router.session.wire.request('PING', []).send().then(decide, decide),
    );
  }

  private refuseInput({ message }: ProtocolError): void {
    this.input = 'ended';
    const slot = this.outbox.reserve(new Slot(1, undefined, false));
    this.outbox.add(slot, encodeError(new CommandError(`ERR Protocol error: ${message}`)));
    this.outbox.close(slot, 'whole');
  }

  private close(): void {
    this.isClosed = true;
    this.outbox.flush();
    this.upstream.disconnect();
    if (this.socket.destroyed) this.onClosed();
    else this.socket.once('close', this.onClosed).destroySoon();
  }
}
