import { evicts } from '../layout/eviction';
import { formatBytes } from '../quantities';
import type { Connection } from '../redis/connection';
import { infoFields, infoOfPrimaries, type PrimaryInfo } from '../redis/nodes';

/** What a batch carries. */
export interface Load {
  readonly elements: number;
  readonly bytes: number;
}

/** Redis holds a batch's bytes in the request and in the key, and its allocator rounds both up. */
const COPIES_OF_EACH_BYTE = 3;
/** Generous for an entry of a hash table or a skip list. */
const OVERHEAD_PER_ELEMENT = 200;
/** Batches leave this share of maxmemory to the application. */
const RESERVED_SHARE = 0.05;
/** Even work that may fill the server leaves this much, for its own reads and scripts. */
const RESERVED_BYTES = 1_000_000;
const READING_FRESH_MS = 250;
/** Others write too, so a reading is trusted for no more than this share of maxmemory, or for one batch. */
const SHARE_PER_READING = 0.01;

/** A volatile policy evicts only keys with a TTL, so without any it is like noeviction. */
function hasKeysToEvict(node: PrimaryInfo): boolean {
  const databases = Object.entries(node.info ?? {}).filter(([name]) => /^db\d+$/.test(name));
  const hasTtls = databases.some(([, counts]) => infoFields(counts).expires !== '0');
  return evicts(node, hasTtls || databases.length === 0);
}

/**
 * The memory that bulk work may still take before Redis would evict keys. Such a server refuses no write, and a
 * copy can fill it between two readings of INFO. So each batch is counted against the last reading before it is sent.
 */
export class Room {
  /** The most that all batches so far can have taken, and the part of it that Redis has answered. */
  private claimed = 0;
  private answered = 0;
  /** How far `claimed` may go, by the last reading of the fullest node. */
  private limit = { bytes: 0, address: '' };
  /** The time, and the value of `claimed`, from which a new reading is needed. */
  private stale = { at: -Infinity, claimed: 0 };

  constructor(
    private readonly connection: Connection,
    /** For work that leads to freeing memory, and so must go on for as long as it can. */
    private readonly mayFillUp: boolean,
  ) {}

  /** Claims room for a batch, or says why there is none. */
  async claim(load: Load): Promise<string | undefined> {
    const cost = costOf(load);
    const fits = (): boolean => this.claimed + cost <= this.limit.bytes;
    const isStale = performance.now() >= this.stale.at || this.claimed >= this.stale.claimed;
    if (isStale || !fits()) await this.read();
    if (!fits())
      return `memory on ${this.limit.address} is so near its maxmemory that ${formatBytes(cost)} more could make Redis evict keys`;
    this.claimed += cost;
    return undefined;
  }

  /** Redis has answered the batch, so later readings include what it took. */
  settle(load: Load): void {
    this.answered += costOf(load);
  }

  private async read(): Promise<void> {
    const { answered } = this;
    const limit = { bytes: Infinity, address: '' };
    const stale = { at: performance.now() + READING_FRESH_MS, claimed: Infinity };
    for (const node of await infoOfPrimaries(this.connection)) {
      const maxmemory = Number(node.info?.maxmemory);
      if (!(maxmemory > 0) || !hasKeysToEvict(node)) continue;
      const reserve = Math.min(maxmemory * RESERVED_SHARE, this.mayFillUp ? RESERVED_BYTES : Infinity);
      const bytes = answered + maxmemory - reserve - Number(node.info?.used_memory);
      if (bytes < limit.bytes) Object.assign(limit, { bytes, address: node.address });
      stale.claimed = Math.min(stale.claimed, this.claimed + maxmemory * SHARE_PER_READING);
    }
    this.limit = limit;
    this.stale = stale;
  }
}

function costOf({ elements, bytes }: Load): number {
  return bytes * COPIES_OF_EACH_BYTE + elements * OVERHEAD_PER_ELEMENT;
}
