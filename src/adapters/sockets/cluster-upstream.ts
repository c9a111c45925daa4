import { setTimeout as sleep } from 'node:timers/promises';
import { type Bytes, toBytes } from '../../redis/bytes';
import { titleOf } from '../../redis/command-options';
import { CommandError, unreachableNode } from '../../redis/failures';
import { IN_SEVERAL_SLOTS, indexOfMulti, redirectIn } from '../../redis/redirects';
import { slotOf } from '../../redis/slots';
import type { CommandWords, Endpoint, Target } from '../../redis/transport';
import { atMost } from '../../waiting';
import { type ClusterLinks, runWithoutKey } from './keyless-on-cluster';
import { eventSubscriptionsIn, isEvent, KeyspaceEvents } from './keyspace-events';
import type { Link, Receiver } from './link';
import { Login, nameInHello } from './login';
import { encodeError, encodeRequest, orError } from './resp';
import { addressOfNode, type Node } from './servers';
import { type Framed, type OwnCommand, Upstream } from './upstream';

const MAX_REDIRECTS = 16;
const TRY_AGAIN_MS = 50;
/**
 * How long the reply to a login waits for the other nodes to accept the login too. A node that hangs must not hold the
 * reply up.
 */
const LOGIN_WAIT_MS = 500;
/** How often, within Redis's `timeout`, the idle links of a busy client are sent a PING. */
const PINGS_PER_TIMEOUT = 4;
const PING = encodeRequest(['PING']);
const ASKING = encodeRequest(['ASKING']);
const UNWATCH = encodeRequest(['UNWATCH']);
const QUEUED = Buffer.from('+QUEUED\r\n');

/** Gives the bytes of a command, just before they are written to `link`. */
type Writing = (link: Link) => Buffer | string;

/** Where to send a command, and how. */
interface Way {
  readonly node: Node;
  /** The slot that a redirect named. */
  readonly slot?: number;
  /** After an ASK, the command needs an ASKING before it. */
  readonly isAsking?: boolean;
  /** After a TRYAGAIN, it goes to the same node a moment later. */
  readonly mustWait?: boolean;
}

function ignoring(): Receiver {
  return { onReply: () => undefined, onLoss: () => undefined };
}

function acrossSlots(): Error {
  return new CommandError("CROSSSLOT Watched keys and their transaction don't hash to the same slot");
}

/** The replies to a transaction whose commands were all queued, and whose EXEC gave `ofExec`. */
function endingIn(replies: (Buffer | Error)[], ofExec: Buffer | Error): (Buffer | Error)[] {
  const beforeExec = replies.slice(0, -1).map((reply) => (reply instanceof Error ? QUEUED : reply));
  return [...beforeExec, ofExec];
}

/** Sends a transaction, and what goes ahead of it. */
function askTogether(link: Link, commands: readonly Framed[], isAsking = false): Promise<(Buffer | Error)[]> {
  const multiAt = indexOfMulti(commands);
  const ask = ({ bytes }: Framed, at: number): Promise<Buffer | Error> => {
    if (isAsking && at <= multiAt) link.write(ASKING, ignoring());
    return link.ask(bytes);
  };
  return Promise.all(commands.map(ask));
}

/** One proxy client's way to a cluster: a connection to each node that it uses. */
export class ClusterUpstream extends Upstream implements ClusterLinks {
  override readonly isCluster = true;
  /**
   * The slot and the link of the client's WATCH. Its EXEC must go through the same link, or the WATCH would not hold.
   */
  private watch: { slot: number; link: Link } | undefined;
  private events: KeyspaceEvents | undefined;
  /** The client's name, and the link that has been given it. */
  private naming: { name: Buffer; link: Link } | undefined;
  private pingedAt = performance.now();
  private isEnding = false;

  get proxyAddress(): Endpoint {
    return this.downstream!.proxyAddress;
  }

  get primaryLinks(): Link[] {
    return this.servers.primaries.map((node) => this.linkTo(node));
  }

  override nodeAddresses(): string[] {
    return this.servers.primaries.map(addressOfNode);
  }

  override forward(command: Framed, receiver: Receiver): void {
    const { name, key } = command;
    if (name === 'UNWATCH') this.unwatch();
    if (key === undefined) {
      const setsName = titleOf(name, command.args) === 'CLIENT SETNAME';
      runWithoutKey(this, command, setsName ? this.notingName(command, receiver) : receiver);
      return;
    }
    const slot = slotOf(key);
    if (name === 'WATCH' && this.watch && this.watch.slot !== slot) {
      queueMicrotask(() => receiver.onReply(encodeError(acrossSlots())));
      return;
    }
    if (name === 'WATCH') this.forwardWatch(command, slot, receiver);
    else this.follow({ node: this.servers.ownerOf(slot) }, () => command.bytes, receiver);
  }

  /**
   * Pings the client's links now and then. Redis's `timeout` would otherwise close those that a busy client happens not
   * to use.
   */
  override noteActivity(): void {
    const { idleLimitMs } = this.servers;
    if (idleLimitMs === Infinity || performance.now() - this.pingedAt < idleLimitMs / PINGS_PER_TIMEOUT) {
      return;
    }
    this.pingedAt = performance.now();
    for (const link of this.links.values()) {
      if (link.greeted === 'accepted' && !link.owesReplies) link.write(PING, ignoring());
    }
  }

  override changeConnection(command: Framed, answer: (reply?: Buffer | Error) => void): void {
    const end = (reply?: Buffer | Error): void => {
      this.pruneEvents();
      const hasLoggedIn = Login.isChangedBy(command.name) && !(reply instanceof Error);
      if (hasLoggedIn) void this.whenAllGreeted().then(() => answer(reply));
      else answer(reply);
    };
    if (eventSubscriptionsIn(command).length === 0) {
      super.changeConnection(command, end);
      return;
    }
    // The client gets the confirmation from the home link, so the other nodes are subscribed to first.
    this.events ??= new KeyspaceEvents(this, this.downstream!);
    void this.events.subscribe(command).then((failure) => {
      if (failure) end(failure);
      else super.changeConnection(command, end);
    });
  }

  override noteApplied(command: CommandWords): void {
    const before = this.login;
    super.noteApplied(command);
    const name = command.name === 'HELLO' ? nameInHello(command.args) : undefined;
    if (name) this.naming = { name, link: this.home };
    if (command.name === 'RESET') {
      this.watch = undefined;
      this.naming = undefined;
    }
    if (this.login !== before) this.spreadLogin(command);
    // The links for keyspace events would stay in the old protocol, so a client that subscribes to events is closed.
    if (this.login.protocol !== before.protocol) this.events?.onClose();
  }

  /**
   * Forgets a lost link, which is made again when it is next needed. If the client has to know of the loss, as when the
   * link had its WATCH, the client is closed instead.
   */
  override onClose(link: Link): void {
    this.servers.refresh();
    const isInUse = this.links.get(link.node) === link;
    if (link.hasConnected && (link === this.watch?.link || (isInUse && this.endsClient(link)))) {
      this.downstream?.onLoss();
      return;
    }
    if (isInUse) this.links.delete(link.node);
    if (link === this.watch?.link) this.watch = undefined;
    if (link !== this.home) return;
    const { primaries } = this.servers;
    this.home = this.linkTo(primaries[(primaries.indexOf(link.node) + 1) % primaries.length]!);
  }

  override setPaused(isPaused: boolean): void {
    super.setPaused(isPaused);
    for (const link of this.events?.links ?? []) link.setPaused(isPaused);
  }

  override end(): void {
    this.isEnding = true;
    super.end();
  }

  override close(): void {
    super.close();
    this.events?.close();
  }

  /** Writes to the home link. If that cannot connect, another primary becomes the home, and the command goes there. */
  writeHome(bytes: Buffer, receiver: Receiver, triesLeft = this.servers.primaries.length): void {
    const { home: link, naming } = this;
    if (naming && naming.link !== link) {
      naming.link = link;
      link.write(encodeRequest(['CLIENT', 'SETNAME', naming.name]), ignoring());
    }
    link.write(bytes, {
      onReply: (frame) => receiver.onReply(frame),
      onLoss: (error) => {
        if (link.hasConnected || triesLeft === 1) receiver.onLoss(error);
        else this.writeHome(bytes, receiver, triesLeft - 1);
      },
    });
  }

  /** Leaves out keyspace events, since `events` delivers those of every node, including the home link's node. */
  protected override deliver(message: Buffer): void {
    if (!this.events || !isEvent(message)) super.deliver(message);
  }

  protected override writeTo(target: Target, command: OwnCommand, receiver: Receiver): void {
    const { servers } = this;
    const writing: Writing = (link) => this.writing(command, link);
    if (typeof target === 'number') {
      this.follow({ node: servers.ownerOf(target) }, writing, receiver);
      return;
    }
    const node = servers.at(target.address);
    if (!servers.primaries.includes(node)) {
      servers.refresh();
      throw unreachableNode(target.address);
    }
    const link = this.linkTo(node);
    link.write(writing(link), receiver);
  }

  /**
   * Sends a transaction, and follows redirects. A redirect aborts the transaction, so it is safe to send it again
   * whole.
   */
  protected override async askOneNode(
    commands: readonly Framed[],
    key: Bytes | undefined,
  ): Promise<(Buffer | Error)[]> {
    const { watch } = this;
    const slot = key === undefined ? watch?.slot : slotOf(key);
    if (watch && slot !== watch.slot) {
      this.unwatch();
      throw acrossSlots();
    }
    this.watch = undefined;
    const owner = slot === undefined ? this.home.node : this.servers.ownerOf(slot);
    let way: Way = { node: watch?.link.node ?? owner };
    const slotsNamed = new Set(watch && [watch.slot]);
    for (let redirects = 0; ; redirects++) {
      const replies = await askTogether(this.linkTo(way.node), commands, way.isAsking);
      const wasAborted = replies.at(-1) instanceof Error;
      const ways = wasAborted ? replies.flatMap((reply) => this.wayAfter(reply, way) ?? []) : [];
      for (const { slot: named } of ways) if (named !== undefined) slotsNamed.add(named);
      // The keys are in several slots, so each node would redirect the transaction to another. It gets the error that a
      // node with all the keys would give.
      if (slotsNamed.size > 1) return endingIn(replies, new CommandError(IN_SEVERAL_SLOTS));
      const [next] = ways;
      if (!next || redirects === MAX_REDIRECTS) return replies;
      // The WATCH did not move with the slot, so it is as if a watched key had changed.
      if (watch) return endingIn(replies, this.replies.list(null));
      way = next;
      if (way.mustWait) await sleep(TRY_AGAIN_MS);
    }
  }

  /** Whether the loss of a link that had connected has to close the client's connection too. */
  private endsClient(link: Link): boolean {
    if (!this.downstream) return false;
    const hadSubscriptions = link === this.home && this.subscriptions.isActive;
    // The client's password has changed since it logged in, and it can give the new one only by connecting again.
    const isLoginStale = link.greeted === 'refused' && link.wasUsed;
    // No other link is open. Redis closes all the links of a client that is idle or has been killed.
    const isLastLink = [...this.links.values()].every((other) => other === link || !other.stream);
    return this.isEnding || hadSubscriptions || isLoginStale || (isLastLink && this.downstream.isIdle);
  }

  /** Gives the other nodes a login that the home has accepted. */
  private spreadLogin({ name, args }: CommandWords): void {
    for (const link of this.links.values()) {
      if (link === this.home) continue;
      if (link.greeted === 'accepted' && name !== 'RESET') {
        link.greet([encodeRequest([name, ...args.map(toBytes)])]);
      } else {
        this.links.delete(link.node);
        link.stream?.destroy();
      }
    }
    this.logInEverywhere();
  }

  private whenAllGreeted(): Promise<void> {
    const greetings = Array.from(this.links.values(), ({ whenGreeted }) => whenGreeted);
    return atMost(LOGIN_WAIT_MS, Promise.all(greetings));
  }

  private notingName({ args }: Framed, receiver: Receiver): Receiver {
    const onReply = (frame: Buffer): void => {
      if (orError(frame) === frame) this.naming = { name: Buffer.from(args[1]!), link: this.home };
      receiver.onReply(frame);
    };
    return { onReply, onLoss: (error) => receiver.onLoss(error) };
  }

  private pruneEvents(): void {
    this.events?.prune();
    if (!this.events?.isEmpty) return;
    this.events.close();
    this.events = undefined;
  }

  /** A WATCH counts from when it is written, since a transaction may follow at once. If it fails, it counts no longer. */
  private forwardWatch({ bytes }: Framed, slot: number, receiver: Receiver): void {
    const earlier = this.watch;
    let written: typeof earlier;
    const writing: Writing = (link) => {
      written = { slot, link };
      this.watch = written;
      return bytes;
    };
    const onReply = (frame: Buffer): void => {
      if (orError(frame) !== frame && this.watch === written) this.watch = earlier;
      receiver.onReply(frame);
    };
    this.follow({ node: this.servers.ownerOf(slot) }, writing, {
      onReply,
      onLoss: (error) => receiver.onLoss(error),
    });
  }

  private unwatch(): void {
    this.watch?.link.write(UNWATCH, ignoring());
    this.watch = undefined;
  }

  /** Writes a command, and again wherever the cluster redirects it. */
  private follow(way: Way, writing: Writing, receiver: Receiver, redirects = 0): void {
    const link = this.linkTo(way.node);
    let hasReplyBegun = false;
    const onPiece = (piece: Buffer): void => {
      hasReplyBegun = true;
      receiver.onPiece!(piece);
    };
    const onReply = (frame: Buffer): void => {
      const mayBeRedirect = !hasReplyBegun && redirects < MAX_REDIRECTS;
      const next = mayBeRedirect ? this.wayAfter(orError(frame), way) : undefined;
      const again = (): void => this.follow(next!, writing, receiver, redirects + 1);
      if (!next) receiver.onReply(frame);
      else if (next.mustWait) setTimeout(again, TRY_AGAIN_MS);
      else again();
    };
    if (way.isAsking) link.write(ASKING, ignoring());
    link.write(writing(link), {
      onReply,
      onPiece: receiver.onPiece && onPiece,
      onLoss: (error) => receiver.onLoss(error),
    });
  }

  /** Where to send a command next, after a MOVED, an ASK or a TRYAGAIN. Undefined for any other reply. */
  private wayAfter(reply: Buffer | Error, way: Way): Way | undefined {
    if (!(reply instanceof Error)) return undefined;
    if (reply.message.startsWith('TRYAGAIN ')) return { ...way, mustWait: true };
    const redirect = redirectIn(reply);
    if (!redirect) return undefined;
    const { slot, address, isAsk } = redirect;
    const node = this.servers.at(address);
    if (!isAsk) this.servers.noteMoved(slot, node);
    return { node, slot, isAsking: isAsk };
  }
}
