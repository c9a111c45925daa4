import { setTimeout as sleep } from 'node:timers/promises';
import { KeyshardError } from '../../errors';
import type { Bytes } from '../../redis/bytes';
import { CommandError } from '../../redis/failures';
import { slotOf } from '../../redis/slots';
import type { CommandWords, Target } from '../../redis/transport';
import { type ClusterLinks, runWithoutKey } from './keyless-on-cluster';
import type { Link, Receiver } from './link';
import { Login } from './login';
import { encodeError, encodeRequest, orError } from './resp';
import { addressOfNode, type Node } from './servers';
import { type Framed, Upstream, type Writing } from './upstream';

const MAX_REDIRECTS = 16;
const TRY_AGAIN_MS = 50;
const ASKING = encodeRequest(['ASKING']);
const UNWATCH = encodeRequest(['UNWATCH']);
const QUEUED = Buffer.from('+QUEUED\r\n');

/** Where to send a command, and how. */
interface Way {
  readonly node: Node;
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

/** Sends a transaction, and what goes ahead of it. An ASKING before the MULTI holds for all that is inside. */
function askTogether(link: Link, commands: readonly Framed[], isAsking = false): Promise<(Buffer | Error)[]> {
  const multiAt = commands.findIndex(({ name }) => name === 'MULTI');
  const ask = ({ bytes }: Framed, at: number): Promise<Buffer | Error> => {
    if (isAsking && at <= multiAt) link.write(ASKING, ignoring());
    return link.ask(bytes);
  };
  return Promise.all(commands.map(ask));
}

/** One proxy client's way to a cluster: a connection to each node that it uses. */
export class ClusterUpstream extends Upstream implements ClusterLinks {
  override readonly isCluster = true;
  /** A WATCH holds only on the connection that its EXEC goes through. */
  private watch: { slot: number; link: Link } | undefined;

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
      runWithoutKey(this, command, receiver);
      return;
    }
    const slot = slotOf(key);
    if (name === 'WATCH' && this.watch && this.watch.slot !== slot) {
      queueMicrotask(() => receiver.onReply(encodeError(acrossSlots())));
      return;
    }
    const writing: Writing = (link) => {
      if (name === 'WATCH') this.watch = { slot, link };
      return command.bytes;
    };
    this.follow({ node: this.servers.ownerOf(slot) }, writing, receiver);
  }

  /** After a change of login the other nodes owe no reply, and get the new one when they are next used. */
  override noteApplied(command: CommandWords): void {
    super.noteApplied(command);
    if (!Login.isChangedBy(command.name)) return;
    if (command.name === 'RESET') this.watch = undefined;
    for (const link of this.links.values()) {
      if (link === this.home) continue;
      this.links.delete(link.node);
      link.stream?.destroy();
    }
  }

  /** The client is cut off only if the link had something of its own: its subscriptions, or its WATCH. */
  override onClose(link: Link): void {
    this.servers.refresh();
    if (link.hasConnected && (link === this.home || link === this.watch?.link)) {
      this.downstream?.onLoss();
      return;
    }
    if (this.links.get(link.node) === link) this.links.delete(link.node);
    if (link === this.watch?.link) this.watch = undefined;
    if (link !== this.home) return;
    const { primaries } = this.servers;
    this.home = this.linkTo(primaries[(primaries.indexOf(link.node) + 1) % primaries.length]!);
  }

  /** What never reached a node goes to the next. */
  writeHome(bytes: Buffer, receiver: Receiver, triesLeft = this.servers.primaries.length): void {
    const link = this.home;
    link.write(bytes, {
      onReply: (frame) => receiver.onReply(frame),
      onLoss: (error) => {
        if (link.hasConnected || triesLeft === 1) receiver.onLoss(error);
        else this.writeHome(bytes, receiver, triesLeft - 1);
      },
    });
  }

  protected override writeTo(target: Target, writing: Writing, receiver: Receiver): void {
    const { servers } = this;
    if (typeof target === 'number') {
      this.follow({ node: servers.ownerOf(target) }, writing, receiver);
      return;
    }
    const node = servers.at(target.address);
    if (!servers.primaries.includes(node)) {
      servers.refresh();
      throw new KeyshardError(
        'UNAVAILABLE',
        `The node at ${target.address} cannot be reached. Try again when it is back.`,
      );
    }
    const link = this.linkTo(node);
    link.write(writing(link), receiver);
  }

  /** A redirect aborts a transaction, so it can be sent again whole. */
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
    for (let redirects = 0; ; redirects++) {
      const replies = await askTogether(this.linkTo(way.node), commands, way.isAsking);
      const wasAborted = replies.at(-1) instanceof Error;
      const next = wasAborted ? replies.map((reply) => this.wayAfter(reply, way)).find(Boolean) : undefined;
      if (!next || redirects === MAX_REDIRECTS) return replies;
      // The WATCH did not move with the slot.
      if (watch) return this.asIfWatchedKeyChanged(replies);
      way = next;
      if (way.mustWait) await sleep(TRY_AGAIN_MS);
    }
  }

  private asIfWatchedKeyChanged(replies: (Buffer | Error)[]): Buffer[] {
    const beforeExec = replies.slice(0, -1).map((reply) => (reply instanceof Error ? QUEUED : reply));
    return [...beforeExec, this.replies.list(null)];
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

  /** Undefined unless the reply is a redirect. */
  private wayAfter(reply: Buffer | Error, way: Way): Way | undefined {
    if (!(reply instanceof Error)) return undefined;
    if (reply.message.startsWith('TRYAGAIN ')) return { ...way, mustWait: true };
    const [, kind, slot, address] = /^(MOVED|ASK) (\d+) (\S+)$/.exec(reply.message) ?? [];
    if (!kind) return undefined;
    const node = this.servers.at(address!);
    if (kind === 'MOVED') this.servers.noteMoved(Number(slot), node);
    return { node, isAsking: kind === 'ASK' };
  }
}
