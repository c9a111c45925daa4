import { setTimeout as sleep } from 'node:timers/promises';
import type { Connection } from '../../redis/connection';
import { primaries } from '../../redis/nodes';
import { SLOT_COUNT } from '../../redis/slots';

const REFRESH_PAUSE_MS = 200;

export interface Node {
  readonly host: string;
  readonly port: number;
  readonly tls: boolean;
  readonly path?: string;
  readonly family?: number;
  /** The host that the user gave, which a certificate may name instead. */
  readonly givenHost?: string;
}

export function addressOfNode({ host, port }: Node): string {
  return `${host}:${port}`;
}

/** Where the primaries are. */
export class Servers {
  readonly isCluster: boolean;
  /** In slot order. The same address is always the same object. */
  primaries: Node[];
  /** Called when Sentinel has chosen another primary. */
  onFailover = (): void => undefined;
  private readonly known = new Map<string, Node>();
  private readonly owners = new Array<Node | undefined>(SLOT_COUNT);
  private isRefreshing = false;

  private constructor(
    readonly control: Connection,
    private readonly first: Node,
  ) {
    this.isCluster = control.isCluster;
    this.primaries = [first];
  }

  /** `control` is connected, with the proxy's own credentials, and `first` is the address that it was given. */
  static async behind(control: Connection, first: Node): Promise<Servers> {
    const servers = new Servers(control, first);
    if (control.isCluster) await servers.readSlots();
    control.transport.followSentinel?.((address) => servers.notePrimary(address));
    return servers;
  }

  /** A node that announces no host is reached where the first one is. */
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
    if (found.length > 0) this.primaries = found.map(({ address }) => this.at(address));
  }

  private notePrimary(address: string): void {
    const [before] = this.primaries;
    const primary = this.at(address);
    this.primaries = [primary];
    if (before !== this.first && before !== primary) this.onFailover();
  }
}
