import { type Bytes, toBytes } from '../../redis/bytes';
import type { CommandWords } from '../../redis/transport';
import { Link, type LinkOwner } from './link';
import type { FrameMemory } from './partial-reply';
import { decode, encodeRequest } from './resp';
import type { Downstream, Upstream } from './upstream';

// A cluster passes a published message to all its nodes, but a node sends keyspace events only to its own subscribers.
// So a client's subscription to such events is also made on each primary, on a separate connection.

const CHANNEL_STARTS = ['__keyspace@', '__keyevent@'];
const MESSAGE = /^[*>][34]\r\n\$[78]\r\np?message\r\n/;
const CONFIRMATION = /^[*>]3\r\n\$\d+\r\np?(un)?subscribe\r\n/;

/** The letter that starts the commands for a kind of subscription: none for a channel, and `p` for a pattern. */
type Kind = '' | 'p';

function isEventChannel(channel: Bytes): boolean {
  return CHANNEL_STARTS.some((start) => channel.startsWith(start));
}

function mayMatchEvents(pattern: Bytes): boolean {
  const [fixed] = pattern.split(/[*?[\\]/, 1) as [Bytes];
  return (
    isEventChannel(fixed) || (fixed !== pattern && CHANNEL_STARTS.some((start) => start.startsWith(fixed)))
  );
}

/** For a frame that is a keyspace event: the subscription that it came by. */
function subscriptionOfEvent(frame: Buffer): [kind: Kind, name: Bytes] | undefined {
  if (!MESSAGE.test(frame.toString('latin1', 0, 20))) return undefined;
  const words = decode(frame) as Bytes[];
  const channel = words.at(-2)!;
  return isEventChannel(channel) ? [words[0] === 'pmessage' ? 'p' : '', words[1]!] : undefined;
}

export function isEvent(frame: Buffer): boolean {
  return subscriptionOfEvent(frame) !== undefined;
}

/** The channels or patterns of a command that subscribes to keyspace events. */
export function eventSubscriptionsIn({ name, args }: CommandWords): Bytes[] {
  if (name === 'SUBSCRIBE') return args.map(toBytes).filter(isEventChannel);
  return name === 'PSUBSCRIBE' ? args.map(toBytes).filter(mayMatchEvents) : [];
}

/** One client's subscriptions to the keyspace events of each primary. */
export class KeyspaceEvents implements LinkOwner {
  readonly mayLogInLater = false;
  readonly expectsMessages = true;
  hasLeft = false;
  readonly links: Link[];
  private readonly names = { '': new Set<Bytes>(), p: new Set<Bytes>() };
  private readonly stopFollowing: () => void;

  constructor(
    private readonly client: Upstream,
    private readonly downstream: Downstream,
  ) {
    const { servers } = client;
    this.links = servers.primaries.map((node) => new Link(node, this));
    this.stopFollowing = servers.onPrimariesChange(() => this.onClose());
  }

  get greeting(): Buffer[] {
    return this.client.greeting;
  }

  get isPaused(): boolean {
    return this.client.isPaused;
  }

  get memory(): FrameMemory {
    return this.downstream.memory;
  }

  get isEmpty(): boolean {
    return this.names[''].size + this.names.p.size === 0;
  }

  /** Resolves once each node has confirmed, or to the error of one that has not. */
  async subscribe(command: CommandWords): Promise<Error | undefined> {
    const names = eventSubscriptionsIn(command);
    for (const name of names) this.names[command.name === 'PSUBSCRIBE' ? 'p' : ''].add(name);
    const requests = names.map((name) => encodeRequest([command.name, name]));
    const replies = await Promise.all(
      this.links.flatMap((link) => requests.map((request) => link.ask(request))),
    );
    return replies.find((reply) => reply instanceof Error);
  }

  /** Ends the subscriptions that the client no longer has on its home link. */
  prune(): void {
    for (const kind of ['', 'p'] as const) {
      for (const name of this.names[kind]) {
        if (this.client.subscriptions.has(kind, name)) continue;
        this.names[kind].delete(name);
        const request = encodeRequest([kind === 'p' ? 'PUNSUBSCRIBE' : 'UNSUBSCRIBE', name]);
        for (const link of this.links) void link.ask(request);
      }
    }
    // A link may have been lost before the home link confirmed the subscription, and `onClose` did nothing then.
    if (this.links.some(({ isLost }) => isLost)) this.onClose();
  }

  /**
   * Delivers keyspace events only. Any other message that matches a pattern reaches the client through its home link.
   */
  takeMessage(frame: Buffer, isUnasked: boolean): boolean {
    const start = frame.toString('latin1', 0, 32);
    if (!MESSAGE.test(start)) return isUnasked && !CONFIRMATION.test(start);
    const subscription = subscriptionOfEvent(frame);
    if (subscription && this.client.subscriptions.has(...subscription)) this.downstream.deliver(frame);
    return true;
  }

  /**
   * Closes the client if it subscribes to events, since it would miss some from now on. That tells it to subscribe
   * again.
   */
  onClose(): void {
    const { subscriptions } = this.client;
    const isSubscribed = (kind: Kind): boolean =>
      [...this.names[kind]].some((name) => subscriptions.has(kind, name));
    if (!this.hasLeft && (isSubscribed('') || isSubscribed('p'))) this.downstream.onLoss();
  }

  close(): void {
    this.hasLeft = true;
    this.stopFollowing();
    for (const link of this.links) link.stream?.destroy();
  }
}
