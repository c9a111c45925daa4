import { Link, type LinkOwner } from '../adapters/sockets/link';
import { encodeRequest } from '../adapters/sockets/resp';
import { addressOfNode, type Node, type Servers } from '../adapters/sockets/servers';
import { formatDuration } from '../quantities';
import { isReplyError } from '../redis/failures';
import { withDeadline } from '../waiting';

const ROUND_MS = 1000;
const ANSWER_MS = 3000;
/**
 * A cluster is asked for its primaries once in this many rounds, and in every round while a primary cannot be reached.
 */
const ROUNDS_PER_REFRESH = 5;
const PING = encodeRequest(['PING']);

/** A server that turns the proxy's own user away is still there for the clients, who log in as themselves. */
function isAboutRights(error: Error): boolean {
  return isReplyError(error, 'NOAUTH', 'NOPERM', 'WRONGPASS', 'ERR AUTH');
}

/** Asks one primary whether it is there, on a connection of its own. */
class Probe implements LinkOwner {
  readonly mayLogInLater = false;
  readonly expectsMessages = false;
  readonly isPaused = false;
  readonly memory = undefined;
  hasLeft = false;
  isUp = true;
  /**
   * When the server last answered. An outage counts from then, since it takes some seconds to notice a server that
   * hangs.
   */
  private lastAnswerAt = performance.now();
  private link: Link | undefined;
  private isAsking = false;

  constructor(
    private readonly node: Node,
    readonly greeting: Buffer[],
    private readonly log: (line: string) => void,
  ) {}

  takeMessage(_frame: Buffer, isUnasked: boolean): boolean {
    return isUnasked;
  }

  onClose(link: Link): void {
    if (link === this.link) this.link = undefined;
  }

  async check(): Promise<void> {
    if (this.isAsking) return;
    this.isAsking = true;
    const wasConnected = this.link !== undefined;
    let failure = await this.ping();
    // A connection may be closed while its server is well.
    if (failure && wasConnected && failure.wasClosed) failure = await this.ping();
    this.isAsking = false;
    if (!this.hasLeft) this.note(failure?.cause);
  }

  close(): void {
    this.hasLeft = true;
    this.link?.stream?.destroy();
  }

  private async ping(): Promise<{ cause: string; wasClosed: boolean } | undefined> {
    this.link ??= new Link(this.node, this);
    const { link } = this;
    const silence = new Error(`no answer within ${ANSWER_MS / 1000} s`);
    const reply = await withDeadline(link.ask(PING), ANSWER_MS, () => silence).catch(() => silence);
    if (!(reply instanceof Error) || isAboutRights(reply)) return undefined;
    const failure = { cause: link.causeOfLoss ?? reply.message, wasClosed: link.isLost };
    this.link = undefined;
    link.stream?.destroy();
    return failure;
  }

  private note(cause: string | undefined): void {
    const redis = `Redis at ${addressOfNode(this.node)}`;
    const wasUp = this.isUp;
    this.isUp = cause === undefined;
    if (cause !== undefined) {
      if (wasUp) this.log(`${redis} cannot be reached: ${cause.replace(/\.$/, '')}.`);
      return;
    }
    const now = performance.now();
    if (!wasUp) this.log(`${redis} is back after ${formatDuration(now - this.lastAnswerAt)}.`);
    this.lastAnswerAt = now;
  }
}

/** Finds out once a second which primaries can be reached, and logs each change. */
export class RedisHealth {
  private readonly probes = new Map<Node, Probe>();
  private readonly timer = setInterval(() => this.round(), ROUND_MS).unref();
  private rounds = 0;

  /** `greeting` logs in as the proxy's own user. */
  constructor(
    private readonly servers: Servers,
    private readonly greeting: Buffer[],
    private readonly log: (line: string) => void,
  ) {
    this.followPrimaries();
    servers.onPrimariesChange(() => {
      const addresses = servers.primaries.map(addressOfNode).join(', ');
      log(servers.isCluster ? `The primaries are now ${addresses}.` : `The primary is now ${addresses}.`);
      this.followPrimaries();
    });
  }

  get primaries(): { address: string; isUp: boolean }[] {
    return Array.from(this.probes, ([node, { isUp }]) => ({ address: addressOfNode(node), isUp }));
  }

  close(): void {
    clearInterval(this.timer);
    for (const probe of this.probes.values()) probe.close();
  }

  private followPrimaries(): void {
    const { probes } = this;
    const { primaries } = this.servers;
    for (const [node, probe] of probes) {
      if (primaries.includes(node)) continue;
      probe.close();
      probes.delete(node);
    }
    for (const node of primaries) {
      if (!probes.has(node)) probes.set(node, new Probe(node, this.greeting, this.log));
    }
  }

  private round(): void {
    this.rounds++;
    const isAnyDown = this.primaries.some(({ isUp }) => !isUp);
    if (isAnyDown || this.rounds % ROUNDS_PER_REFRESH === 0) this.servers.refresh();
    for (const probe of this.probes.values()) void probe.check();
  }
}
