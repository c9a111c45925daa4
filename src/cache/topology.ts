import { hashField } from '../layout/routing';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { owns, primaries, type Primary, slotOn } from '../redis/nodes';

const REFRESH_MS = 2000;

/** A client's view of the primaries. A look-up refreshes an old view in the background, and never waits for that. */
export class Topology {
  private nodes: Primary[] = [];
  private askedAt = -Infinity;

  constructor(private readonly connection: Connection) {}

  async refresh(): Promise<void> {
    this.askedAt = performance.now();
    this.nodes = await primaries(this.connection);
  }

  /** Undefined until the first answer has come. */
  ownerOf(slot: number): Primary | undefined {
    if (performance.now() - this.askedAt > REFRESH_MS) this.refresh().catch(() => undefined);
    return this.nodes.find((node) => owns(node, slot));
  }

  /** A slot on each of up to `count` other primaries. All processes with the same topology choose alike. */
  replicaSlots(key: Bytes, homeSlot: number, count: number): number[] {
    const home = this.nodes.indexOf(this.ownerOf(homeSlot)!);
    const afterHome = this.nodes.slice(home + 1);
    const beforeHome = this.nodes.slice(0, Math.max(home, 0));
    const chosen = [...afterHome, ...beforeHome].slice(0, count);
    return chosen.map((node) => slotOn(node, hashField(key)));
  }
}
