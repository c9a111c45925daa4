import { setTimeout as sleep } from 'node:timers/promises';
import { allKeysOf } from '../client/traits';
import { CommandError } from '../commands/parsing';
import { slotOf } from '../redis/slots';
import { runWithoutKey } from './cluster-commands';
import type { Link, Receiver } from './link';
import { encode, encodeError, encodeRequest, orError } from './resp';
import type { Node } from './servers';
import { type Outgoing, type OwnCommand, receiverFor, Upstream } from './upstream';

const MAX_REDIRECTS = 16;
const TRY_AGAIN_MS = 50;
const ASKING = { name: 'ASKING', args: [], bytes: encodeRequest(['ASKING']) } as const;
const UNWATCH = encodeRequest(['UNWATCH']);
const IGNORED: Receiver = { onReply: () => undefined, onLoss: () => undefined };

interface Way {
  readonly node: Node;
  readonly isAsking?: boolean;
  readonly mustWait?: boolean;
}

/** One client's way to a cluster: a connection to each node that it uses. */
export class ClusterUpstream extends Upstream {
  override readonly isCluster = true;
  /** A WATCH holds only on the connection that its EXEC goes through. */
  private watch: { slot: number; link: Link } | undefined;

  override get stream(): undefined {
    return undefined;
  }

  /** As ioredis's, for commands that go to a given node. */
  nodes(): object[] {
    return this.servers.primaries.map((node) => ({
      options: node,
      stream: this.links.get(node)?.stream,
      sendCommand: (command: OwnCommand) => super.sendCommand(command, this.linkTo(node)),
    }));
  }

  refreshSlotsCache(): void {
    this.servers.refresh();
  }

  /** In slot order. */
  get primaryLinks(): Link[] {
    return this.servers.primaries.map((node) => this.linkTo(node));
  }

  override send(request: Outgoing, receiver: Receiver): void {
    const [key] = allKeysOf(request);
    if (request.name === 'UNWATCH') this.unwatch();
    if (key === undefined) return runWithoutKey(this, request, receiver);
    const slot = slotOf(key);
    if (request.name === 'WATCH' && slot !== (this.watch?.slot ?? slot)) {
      return queueMicrotask(() => receiver.onReply(encodeError(acrossSlots())));
    }
    this.follow({ node: this.servers.ownerOf(slot) }, receiver, (link) => {
      if (request.name === 'WATCH') this.watch = { slot, link };
      return request.bytes;
    });
  }

  override sendCommand(command: OwnCommand): Promise<unknown> {
    this.follow({ node: this.servers.ownerOf(command.getSlot()) }, receiverFor(command), (link) =>
      command.toWritable(link.open()),
    );
    return command.promise;
  }

  /** A redirect aborts a transaction, so it can be sent again whole. */
  override async sendTogether(requests: readonly Outgoing[]): Promise<(Buffer | Error)[]> {
    const { watch } = this;
    const [key] = requests.flatMap(allKeysOf);
    const slot = key === undefined ? watch?.slot : slotOf(key);
    if (watch && slot !== watch.slot) {
      this.unwatch();
      throw acrossSlots();
    }
    this.watch = undefined;
    let way: Way = {
      node: watch?.link.node ?? (slot === undefined ? this.home.node : this.servers.ownerOf(slot)),
    };
    for (let redirects = 0; ; redirects++) {
      const multiAt = requests.findIndex(({ name }) => name === 'MULTI');
      const sent = requests.flatMap((request, at) =>
        way.isAsking && at <= multiAt ? [ASKING, request] : [request],
      );
      const all = await super.sendTogether(sent, this.linkTo(way.node));
      const replies = all.filter((_, at) => sent[at] !== ASKING);
      const next =
        replies.at(-1) instanceof Error && replies.map((reply) => this.wayAfter(reply, way)).find(Boolean);
      if (!next || redirects === MAX_REDIRECTS) return replies;
      // The WATCH did not move with the slot.
      if (watch) {
        return [
          ...replies.slice(0, -1).map(queuedIfFailed),
          encode(null, 'poppedFrom', this.condition.protocol),
        ];
      }
      if ((way = next).mustWait) await sleep(TRY_AGAIN_MS);
    }
  }

  /** The other nodes owe nothing now, and get the new login when they are next used. */
  override noteApplied(request: Omit<Outgoing, 'bytes'>): void {
    super.noteApplied(request);
    if (!/^(AUTH|HELLO|SELECT|RESET)$/.test(request.name)) return;
    if (request.name === 'RESET') this.watch = undefined;
    for (const link of this.links.values()) {
      if (link !== this.home) {
        this.links.delete(link.node);
        link.stream?.destroy();
      }
    }
  }

  override onClose(link: Link): void {
    this.servers.refresh();
    if (link.hasConnected && (link === this.home || link === this.watch?.link)) {
      return this.downstream?.onLoss();
    }
    if (this.links.get(link.node) === link) this.links.delete(link.node);
    if (link === this.watch?.link) this.watch = undefined;
    const { primaries } = this.servers;
    if (link === this.home) {
      this.home = this.linkTo(primaries[(primaries.indexOf(link.node) + 1) % primaries.length]!);
    }
  }

  /** What never reached a node goes to the next. */
  writeHome(bytes: Buffer, receiver: Receiver, triesLeft = this.servers.primaries.length): void {
    const link = this.home;
    link.write(bytes, {
      onReply: (frame) => receiver.onReply(frame),
      onLoss: (error) =>
        link.hasConnected || triesLeft === 1
          ? receiver.onLoss(error)
          : this.writeHome(bytes, receiver, triesLeft - 1),
    });
  }

  private unwatch(): void {
    this.watch?.link.write(UNWATCH, { ...IGNORED });
    this.watch = undefined;
  }

  private follow(
    way: Way,
    receiver: Receiver,
    bytesFor: (link: Link) => Buffer | string,
    redirects = 0,
  ): void {
    const link = this.linkTo(way.node);
    const onReply = (frame: Buffer): void => {
      const next = !hasBegun && redirects < MAX_REDIRECTS && this.wayAfter(orError(frame), way);
      if (!next) return receiver.onReply(frame);
      const again = (): void => this.follow(next, receiver, bytesFor, redirects + 1);
      if (next.mustWait) setTimeout(again, TRY_AGAIN_MS);
      else again();
    };
    let hasBegun = false;
    const onPiece =
      receiver.onPiece && ((piece: Buffer): void => ((hasBegun = true), receiver.onPiece!(piece)));
    if (way.isAsking) link.write(ASKING.bytes, { ...IGNORED });
    link.write(bytesFor(link), { onReply, onPiece, onLoss: (error) => receiver.onLoss(error) });
  }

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

function queuedIfFailed(reply: Buffer | Error): Buffer {
  return reply instanceof Error ? Buffer.from('+QUEUED\r\n') : reply;
}

function acrossSlots(): Error {
  return new CommandError("CROSSSLOT Watched keys and their transaction don't hash to the same slot");
}
