import { setTimeout as sleep } from 'node:timers/promises';
import type { Connection } from '../../redis/connection';
import { primaries, readConfig } from '../../redis/nodes';
import { SLOT_COUNT } from '../../redis/slots';
import { atMost } from '../../waiting';

const REFRESH_PAUSE_MS = 200;
/**
 * The `timeout` that is assumed of a cluster that does not tell its own. If the real one is shorter, a busy client only
 * has to get a new connection.
 */
const ASSUMED_TIMEOUT_S = 20;
const TIMEOUT_KNOWN_MS = 4000;

export interface Node {
  readonly host: string;
  readonly port: number;
  readonly tls: boolean;
  readonly path?: string;
  readonly family?: number;
  /** The host that the user gave, which a certificate may name instead. */
  readonly givenHost?: string;
}

export function addressOfNode({ host, port, path }: Node): string {
  return path ?? `${host}:${port}`;
}

/** Where the primaries are. */
export class Servers {
  readonly isCluster: boolean;
  /** In slot order. The same address is always the same object. */
  primaries: Node[];
  /** After how long a cluster's nodes close a connection that is not used. */
  idleLimitMs = Infinity;
  private idleLimitReadAt = -Infinity;
  private readonly listeners = new Set<() => void>();
  private readonly known = new Map<string, Node>();
  private readonly owners = new Array<Node | undefined>(SLOT_COUNT);
  private isRefreshing = false;

  private constructor(
    readonly control: Connection,
    private readonly first: Node,
    /** The database in which each client starts. */
    readonly database: number,
  ) {
    this.isCluster = control.isCluster;
    this.primaries = [first];
  }

  /** `control` is connected, with the proxy's own credentials, and `first` is the address that it was given. */
  static async behind(control: Connection, first: Node, database = 0): Promise<Servers> {
    const servers = new Servers(control, first, database);
    if (control.isCluster) await servers.readSlots();
    control.transport.followSentinel?.((address) => servers.setPrimaries([servers.at(address)]));
    return servers;
  }

  /** Calls `listener` after a failover, and when a cluster has gained or lost a primary. Gives the function that ends this. */
  onPrimariesChange(listener: () => void): () => void {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }

  /** The node at `host:port`. A node that announces no host is reached at the host that the proxy was given. */
  at(address: string): Node {
    const colon = address.lastIndexOf(':');
    const host = address.slice(0, colon) || this.first.host;
    const node = { ...this.first, givenHost: this.first.host, host, port: Number(address.slice(colon + 1)) };
    const name = addressOfNode(node);
    if (!this.known.has(name)) this.known.set(name, node);
    return this.known.get(name)!;
  }

  ownerOf(slot: number): Node {
    return this.owners[slot] ?? this.primaries[0]!;
  }

  noteMoved(slot: number, node: Node): void {
    this.owners[slot] = node;
    this.refresh();
  }

  refresh(): void {
    if (this.isRefreshing || !this.isCluster) return;
    this.isRefreshing = true;
    void this.readSlots()
      // The next failure asks again.
      .catch(() => undefined)
      .then(() => sleep(REFRESH_PAUSE_MS, undefined, { ref: false }))
      .then(() => {
        this.isRefreshing = false;
      });
  }

  private async readSlots(): Promise<void> {
    const found = await primaries(this.control);
    for (const { address, ranges } of found) {
      for (const [first, last] of ranges) this.owners.fill(this.at(address), first, last + 1);
    }
    if (found.length === 0) return;
    this.setPrimaries(found.map(({ address }) => this.at(address)));
    if (performance.now() - this.idleLimitReadAt < TIMEOUT_KNOWN_MS) return;
    this.idleLimitReadAt = performance.now();
    // The node may be dead, and then takes long to fail. The limit that was last read stays.
    const reading = readConfig(this.control, found[0]!, 'timeout').then((seconds) => {
      this.idleLimitMs = 1000 * Number(seconds ?? ASSUMED_TIMEOUT_S) || Infinity;
    });
    await atMost(
      REFRESH_PAUSE_MS,
      reading.catch(() => undefined),
    );
  }

  private setPrimaries(nodes: Node[]): void {
    const before = this.primaries;
    this.primaries = nodes;
    const isSame = nodes.length === before.length && nodes.every((node) => before.includes(node));
    if (!isSame && before[0] !== this.first) for (const listener of [...this.listeners]) listener();
  }
}
