import { evicts } from '../layout/eviction';
import { formatBytes } from '../quantities';
import { BATCH_BYTES, BATCH_ELEMENTS } from '../redis/batches';
import type { Connection } from '../redis/connection';
import { infoFields, infoOfPrimaries, type PrimaryInfo } from '../redis/nodes';
import { MEMORY_CEILING } from './health';

/** What a batch carries. */
export interface Load {
  readonly elements: number;
  readonly bytes: number;
}

/** How many bytes batches may claim, and the node that allows no more. */
interface Limit {
  readonly bytes: number;
  readonly node?: PrimaryInfo;
}

/** Redis has a batch's bytes both in the request and in the key, and its allocator rounds both up. */
const COPIES_OF_EACH_BYTE = 3;
/** Generous for an entry of a hash table or a skip list. */
const OVERHEAD_PER_ELEMENT = 200;
/** Batches leave this share of maxmemory to the application. */
const RESERVED_SHARE = 0.05;
/** Even work that may fill the server leaves this much, for its own reads and scripts. */
const RESERVED_BYTES = 1_000_000;
const READING_FRESH_MS = 250;
/**
 * Other clients write too, so INFO is read again once batches have claimed this share of maxmemory since the last
 * reading.
 */
const SHARE_PER_READING = 0.01;

/** A forecast can be a tenth low, and the server's own use varies, so advice asks for this much more. */
const ADVICE_MARGIN = 1.25;

/**
 * Whether the node would evict keys when full. A volatile policy evicts only keys with a TTL, so without any it evicts
 * none.
 */
function hasKeysToEvict(node: PrimaryInfo): boolean {
  const databases = Object.entries(node.info ?? {}).filter(([name]) => /^db\d+$/.test(name));
  const hasTtls = databases.some(([, counts]) => infoFields(counts).expires !== '0');
  return Number(node.info?.maxmemory) > 0 && evicts(node, hasTtls || databases.length === 0);
}

/** Whether a big request or reply could make some node evict keys. */
export async function isEvicting(connection: Connection): Promise<boolean> {
  return (await infoOfPrimaries(connection)).some(hasKeysToEvict);
}

/**
 * The memory that `Room` will claim for the largest batch of some work. A plan adds it to what the work leaves in
 * Redis.
 */
export function workingBytes(largest: Load = { elements: 0, bytes: 0 }): number {
  return costOf({
    elements: Math.max(largest.elements, 2 * BATCH_ELEMENTS),
    bytes: Math.max(largest.bytes, BATCH_BYTES),
  });
}

/** How much memory to advise, where a forecast says `bytesNeeded`. */
export function withMargin(bytesNeeded: number): number {
  return bytesNeeded * ADVICE_MARGIN;
}

/** A `maxmemory` setting under which `bytesNeeded` more would fit, with a little to spare for connections. */
export function enoughMaxmemory({ info }: PrimaryInfo, bytesNeeded: number): string {
  const bytes = (Number(info?.used_memory) + withMargin(bytesNeeded)) / MEMORY_CEILING;
  return `${Math.ceil(bytes / 2 ** 20) + 1}mb`;
}

/**
 * The memory that bulk work may still take before Redis would evict keys. Such a server refuses no write, and a
 * copy can fill it between two readings of INFO. So each batch is counted against the last reading before it is sent.
 */
export class Room {
  /** The most bytes that all batches so far can have taken. */
  private claimed = 0;
  /** The part of `claimed` whose batches Redis has answered. A reading of INFO includes what those really took. */
  private answered = 0;
  /** How far `claimed` may go, by the last reading of the fullest node. */
  private limit: Limit = { bytes: 0 };
  /** The time, and the value of `claimed`, from which a new reading is needed. */
  private stale = { at: -Infinity, claimed: 0 };

  constructor(
    private readonly connection: Connection,
    /** `mayFillUp` is for work that leads to freeing memory, and so must go on for as long as it can. */
    private readonly options: { readonly mayFillUp: boolean },
  ) {}

  /** Claims room for a batch, or says why there is none. */
  async claim(load: Load): Promise<string | undefined> {
    const cost = costOf(load);
    const fits = (): boolean => this.claimed + cost <= this.limit.bytes;
    const isStale = performance.now() >= this.stale.at || this.claimed >= this.stale.claimed;
    if (isStale || !fits()) await this.read();
    const { node } = this.limit;
    if (node && !fits()) {
      return (
        `memory on ${node.address} is so near its maxmemory that ${formatBytes(cost)} more could make Redis evict keys ` +
        `(a maxmemory of ${enoughMaxmemory(node, cost)} would let this batch go)`
      );
    }
    this.claimed += cost;
    return undefined;
  }

  /** Redis has answered the batch, so later readings include what it took. */
  noteAnswered(load: Load): void {
    this.answered += costOf(load);
  }

  private async read(): Promise<void> {
    const { answered } = this;
    let limit: Limit = { bytes: Infinity };
    const stale = { at: performance.now() + READING_FRESH_MS, claimed: Infinity };
    for (const node of await infoOfPrimaries(this.connection)) {
      const maxmemory = Number(node.info?.maxmemory);
      if (!hasKeysToEvict(node)) continue;
      const reserve = Math.min(
        maxmemory * RESERVED_SHARE,
        this.options.mayFillUp ? RESERVED_BYTES : Infinity,
      );
      const bytes = answered + maxmemory - reserve - Number(node.info?.used_memory);
      if (bytes < limit.bytes) limit = { bytes, node };
      stale.claimed = Math.min(stale.claimed, this.claimed + maxmemory * SHARE_PER_READING);
    }
    this.limit = limit;
    this.stale = stale;
  }
}

function costOf({ elements, bytes }: Load): number {
  return bytes * COPIES_OF_EACH_BYTE + elements * OVERHEAD_PER_ELEMENT;
}
