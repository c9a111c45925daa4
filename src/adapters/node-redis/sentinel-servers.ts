import { outsideAnyRequest } from '../outside-any-request';
import { type Client, optionsOfSentinel, type Sentinel } from './internals';
import { Link } from './link';
import type { Sending, Servers } from './servers';
import { closedError, SocketCloser } from './side-clients';
import { WaitingLine } from './waiting-line';

/** A client of the primary that the Sentinel client has lent. */
interface Loan {
  readonly link: Link;
  /** How many replies are awaited. */
  awaited: number;
  giveBack(): void;
}

/**
 * The primary that Sentinel names, for the typed wrappers. It borrows one client for as long as any reply is awaited,
 * since commands that each borrowed their own would not keep their order.
 */
export class SentinelServers implements Servers {
  readonly isCluster = false;
  readonly database: number;
  private loan: Loan | undefined = undefined;
  private untilLent: WaitingLine | undefined = undefined;
  private lastLink: Link | undefined = undefined;
  private readonly endListeners: (() => void)[] = [];
  private readonly linksHeard = new WeakSet<Link>();

  constructor(
    private readonly sentinel: Sentinel,
    /** Given for a copy of the client that keyshard has made for itself. */
    private readonly closer?: SocketCloser,
  ) {
    this.database = optionsOfSentinel(sentinel).nodeClientOptions?.database ?? 0;
  }

  get isReady(): boolean {
    return this.sentinel.isReady;
  }

  get hasEnded(): boolean {
    return !this.sentinel.isOpen;
  }

  reach<Result>(_: unknown, send: Sending<Result>): Promise<Result> {
    if (this.loan?.link.client.isReady) return this.sendOn(this.loan, send);
    if (this.hasEnded) return Promise.reject(closedError());
    const isFirst = this.untilLent === undefined;
    this.untilLent ??= new WaitingLine();
    const reply = this.untilLent.join(() => this.sendOn(this.loan!, send));
    if (isFirst) this.borrow(this.untilLent);
    return reply;
  }

  linkAt(): Link | undefined {
    if (this.lastLink?.client.isOpen) return this.lastLink;
    // Borrows a client with nothing to send, so that the next call finds a link to the primary.
    this.reach(0, () => Promise.resolve()).catch(() => undefined);
    return undefined;
  }

  duplicate(database: number): SentinelServers {
    const closer = new SocketCloser();
    const { nodeClientOptions } = optionsOfSentinel(this.sentinel);
    const copy = this.sentinel.duplicate({
      nodeClientOptions: { ...closer.optionsLike(nodeClientOptions), database },
      masterPoolSize: 1,
      replicaPoolSize: 0,
      reserveClient: false,
      clientSideCache: undefined,
    });
    copy.on('error', () => undefined);
    // Its commands wait for this, and fail if it does.
    outsideAnyRequest(() => copy.connect()).catch(() => undefined);
    return new SentinelServers(copy, closer);
  }

  /** The listener is also called after a failover, when the client of the old primary ends. */
  onEnd(listener: () => void): void {
    this.endListeners.push(listener);
  }

  close(): void {
    this.closer?.close(this.sentinel);
  }

  /**
   * Starts `line` once a client has been lent. Under `reserveClient` that happens before this returns, so a caller must
   * join the line first.
   */
  private borrow(line: WaitingLine): void {
    const use = (client: Client): Promise<void> =>
      new Promise((giveBack) => {
        this.untilLent = undefined;
        this.loan = { link: this.linkTo(client), awaited: 0, giveBack };
        line.start();
      });
    this.sentinel._execute(false, use).catch((cause: unknown) => {
      if (this.untilLent === line) this.untilLent = undefined;
      line.fail(closedError(cause));
    });
  }

  private linkTo(client: Client): Link {
    const link = Link.to(client);
    if (!this.linksHeard.has(link)) {
      client.on('end', () => this.endListeners.forEach((listener) => listener()));
    }
    this.linksHeard.add(link);
    this.lastLink = link;
    return link;
  }

  private sendOn<Result>(loan: Loan, send: Sending<Result>): Promise<Result> {
    const onReply = (): void => {
      loan.awaited--;
      if (loan.awaited > 0) return;
      if (this.loan === loan) this.loan = undefined;
      loan.giveBack();
    };
    loan.awaited++;
    const reply = send(loan.link, false);
    reply.then(onReply, onReply);
    return reply;
  }
}
