import { unreachableNode } from '../../redis/failures';
import { redirectIn } from '../../redis/redirects';
import type { Endpoint, Target } from '../../redis/transport';
import { outsideAnyRequest } from '../outside-any-request';
import type { Cluster, ClusterNode } from './internals';
import { Link } from './link';
import type { Sending, Servers } from './servers';
import { closedError, SocketCloser } from './side-clients';
import { WaitingLine } from './waiting-line';

/** node-redis's own default. */
const MAX_REDIRECTS = 16;

/** For a copy of the client that keyshard has made for itself. */
interface Side {
  readonly closer: SocketCloser;
  readonly usesReplicas: boolean;
}

/**
 * The nodes of a cluster client. This class looks a node up in the client's table of slots, and sends to it at once.
 * The client's own methods first await a number of promises that differs from command to command, so a later command
 * could get ahead.
 */
export class ClusterServers implements Servers {
  readonly isCluster = true;
  readonly database = 0;
  private untilConnected: WaitingLine | undefined = undefined;

  constructor(
    private readonly cluster: Cluster,
    private readonly side?: Side,
  ) {
    if (side) this.connect();
  }

  get isReady(): boolean {
    return this.cluster.isOpen && this.cluster.masters.length > 0;
  }

  get hasEnded(): boolean {
    return !this.cluster.isOpen;
  }

  reach<Result>(destination: Target | Link, send: Sending<Result>): Promise<Result> {
    if (this.untilConnected) return this.untilConnected.join(() => this.reach(destination, send));
    if (!this.isReady) return Promise.reject(closedError());
    if (destination instanceof Link) return this.following(destination, send);
    // A node that announces no host is reached by its slot.
    const hasAddress = typeof destination !== 'number' && !destination.address.startsWith(':');
    const slot = typeof destination === 'number' ? destination : destination.slot;
    const node = hasAddress ? this.cluster.nodeByAddress.get(destination.address) : this.nodeFor(slot);
    if (node) return this.following(this.linkTo(node), send);
    // The cluster may have a new node, or a replica may have taken over.
    void this.rediscover(this.linkAt(undefined)!);
    return Promise.reject(unreachableNode(hasAddress ? destination.address : `slot ${slot}`));
  }

  linkAt(address: string | undefined): Link | undefined {
    const { masters, nodeByAddress } = this.cluster;
    const node =
      address === undefined
        ? masters[Math.floor(Math.random() * masters.length)]
        : nodeByAddress.get(address);
    return node && this.linkTo(node);
  }

  ownerOf(slot: number): string | undefined {
    return this.cluster.slots[slot]?.master.address;
  }

  addresses(): string[] {
    return this.cluster.masters.map(({ address }) => address);
  }

  connectedLinks(): [string, Link][] {
    const nodes = [...this.cluster.nodeByAddress.values()];
    return nodes.flatMap(({ address, client }) => (client?.isReady ? [[address, Link.to(client)]] : []));
  }

  reachedAt(node: Endpoint): Endpoint {
    const { nodeAddressMap } = this.cluster._options;
    const address = `${node.host}:${node.port}`;
    return (
      (typeof nodeAddressMap === 'function' ? nodeAddressMap(address) : nodeAddressMap?.[address]) ?? node
    );
  }

  duplicate(_: number, usesReplicas: boolean): ClusterServers {
    const closer = new SocketCloser();
    const copy = this.cluster.duplicate({
      defaults: closer.optionsLike(this.cluster._options.defaults),
      useReplicas: usesReplicas,
      minimizeConnections: true,
      clientSideCache: undefined,
    });
    copy.on('error', () => undefined);
    return new ClusterServers(copy, { closer, usesReplicas });
  }

  onEnd(listener: () => void): void {
    this.cluster.on('disconnect', listener);
  }

  close(): void {
    this.side?.closer.close(this.cluster);
  }

  private connect(): void {
    const line = new WaitingLine();
    this.untilConnected = line;
    const start = (): void => {
      this.untilConnected = undefined;
      line.start();
    };
    outsideAnyRequest(() => this.cluster.connect()).then(start, start);
  }

  private nodeFor(slot: number): ClusterNode | undefined {
    const nodes = this.cluster.slots[slot];
    return (this.side?.usesReplicas ? nodes?.replicas?.[0] : undefined) ?? nodes?.master;
  }

  /**
   * The link to a node, which starts to connect if it has no client yet. The client queues commands in their order
   * while it connects, and fails them if it cannot connect.
   */
  private linkTo(node: ClusterNode): Link {
    if (!node.client) outsideAnyRequest(() => this.cluster.nodeClient(node)).catch(() => undefined);
    return Link.to(node.client!);
  }

  private rediscover({ client }: Link): Promise<void> {
    return outsideAnyRequest(() => this.cluster._slots.rediscover(client)).catch(() => undefined);
  }

  /** Runs `send` on `link`, and again wherever a MOVED or an ASK leads. */
  private following<Result>(
    link: Link,
    send: Sending<Result>,
    isAsking = false,
    redirects = 0,
  ): Promise<Result> {
    return send(link, isAsking).catch(async (error: unknown) => {
      const redirect = redirectIn(error);
      if (!redirect || redirects >= (this.cluster._options.maxCommandRedirections ?? MAX_REDIRECTS)) {
        throw error;
      }
      const { address, slot, isAsk } = redirect;
      const isKnown = isAsk ? this.cluster.nodeByAddress.has(address) : this.ownerOf(slot) === address;
      if (!isKnown) await this.rediscover(link);
      // A new node owns no slot while its first one migrates to it, and until then node-redis cannot reach it.
      const next = this.linkAt(address);
      if (!next) throw error;
      return this.following(next, send, isAsk, redirects + 1);
    });
  }
}
