import { evicts } from '../layout/eviction';
import { formatBytes, sum } from '../quantities';
import type { Connection } from '../redis/connection';
import { primaries, type Primary, type PrimaryInfo, readInfo, replicaOffsets } from '../redis/nodes';

/** Bulk work fills no more than this share of maxmemory. The rest is left for the application's own writes. */
export const MEMORY_CEILING = 0.9;

/**
 * The share of maxmemory that a move which frees its source may plan to reach. It is higher than MEMORY_CEILING,
 * because such a move takes only a little extra memory, and gives that back at its end.
 */
export const CEILING_IF_FREEING = 0.97;
/**
 * The share of maxmemory above which a move that frees its source waits. Waiting frees nothing, so this lies above the
 * planned ceiling, and is reached only if the forecast was wrong.
 */
export const MOVE_MEMORY_CEILING = 0.99;
/**
 * Even above MOVE_MEMORY_CEILING such a move goes on, while memory has grown by no more than this share of maxmemory since the
 * first reading.
 */
export const DRIFT_IF_FREEING = 0.01;

/** On a node with no room at all, what a move has copied and not yet freed may still take this share of maxmemory. */
export const LEAST_SHARE_FOR_A_ROUND = 0.005;

/** Redis evicts to stay within maxmemory. A node that is this far over it has nothing left to evict. */
const CEILING_OF_A_CACHE = 1.02;

/** Replicas acknowledge once a second, so a smaller lag cannot be seen. */
const MAX_LAG_MS = 2000;
const TRAFFIC_WINDOW_MS = 500;
/** A server that gets less than this from other clients counts as idle. It is a few hundred commands. */
const IDLE_BYTES_PER_SECOND = 20_000;

/**
 * What a batch does to memory, which decides when it must wait:
 * - `adds data`: it needs new memory, and waits above MEMORY_CEILING.
 * - `moves data`: it takes data out of one key and puts it in another, and waits above MOVE_MEMORY_CEILING.
 * - `may evict`: it moves the data of a cache, for which Redis may evict keys to make room.
 * - `none`: it never waits for memory.
 */
export type MemoryNeed = 'adds data' | 'moves data' | 'may evict' | 'none';

/** Reasons to wait. */
export interface Concerns {
  readonly lag?: string;
  /** By a node's address: why a batch with each need must wait. */
  readonly memory?: ReadonlyMap<string, Partial<Record<MemoryNeed, string>>>;
}

function ceilingOfCache(node: PrimaryInfo): number {
  return evicts(node, true) ? CEILING_OF_A_CACHE : MOVE_MEMORY_CEILING;
}

/** Watches the primaries for a reason to stop adding load. */
export class Health {
  /** Whether other clients are sending commands. Until that is known, they are taken to be. */
  isShared = true;
  /** When the present window of traffic began, and how many bytes other clients had sent by then. */
  private windowStart: { at: number; othersBytes: number } | undefined;
  /** By replication id: the offsets that a primary had reached, and when, that some replica has yet to acknowledge. */
  private readonly offsetHistory = new Map<string, { at: number; offset: number }[]>();
  /** By a node's address: its used memory at the first reading. */
  private readonly firstUsed = new Map<string, number>();

  constructor(
    private readonly connection: Connection,
    private readonly options: { readonly ignoreMemory: boolean; readonly ignoreLag: boolean },
  ) {}

  async concerns(): Promise<Concerns> {
    const nodes = await this.readAll(await primaries(this.connection));
    return {
      lag: nodes.map((node) => this.replicaLag(node)).find(Boolean),
      memory: new Map(nodes.map((node) => [node.address, this.memoryConcerns(node)])),
    };
  }

  private async readAll(nodes: Primary[]): Promise<PrimaryInfo[]> {
    const at = performance.now();
    // Our own bytes are counted as INFO is sent, so that all of them have reached the servers before it.
    const ownBytes = this.connection.bytesSent;
    const read = await Promise.all(
      nodes.map(async (node) => ({ ...node, info: await readInfo(this.connection, node) })),
    );
    const allBytes = sum(read.map(({ info }) => Number(info?.total_net_input_bytes)));
    this.noteTraffic(at, allBytes - ownBytes);
    return read;
  }

  private noteTraffic(at: number, othersBytes: number): void {
    this.windowStart ??= { at, othersBytes };
    const elapsedMs = at - this.windowStart.at;
    if (elapsedMs < TRAFFIC_WINDOW_MS) return;
    const bytesPerSecond = ((othersBytes - this.windowStart.othersBytes) * 1000) / elapsedMs;
    // Where INFO does not count bytes the rate is NaN, and so the server is not taken for idle.
    const isIdle = bytesPerSecond < IDLE_BYTES_PER_SECOND;
    this.isShared = !isIdle;
    this.windowStart = { at, othersBytes };
  }

  private memoryConcerns(node: PrimaryInfo): Partial<Record<MemoryNeed, string>> {
    return {
      'adds data': this.memoryPressure(node),
      'moves data': this.memoryGrowth(node, MOVE_MEMORY_CEILING),
      'may evict': this.memoryGrowth(node, ceilingOfCache(node)),
    };
  }

  private memoryPressure({ address, info }: PrimaryInfo): string | undefined {
    const limit = Number(info?.maxmemory);
    const isOverCeiling = limit > 0 && Number(info?.used_memory) > limit * MEMORY_CEILING;
    if (this.options.ignoreMemory || !isOverCeiling) return undefined;
    return `memory on ${address} is over ${MEMORY_CEILING * 100}% of its maxmemory of ${formatBytes(limit)}`;
  }

  private memoryGrowth({ address, info }: PrimaryInfo, share: number): string | undefined {
    const limit = Number(info?.maxmemory);
    const used = Number(info?.used_memory);
    if (!this.firstUsed.has(address)) this.firstUsed.set(address, used);
    const ceiling = Math.max(limit * share, this.firstUsed.get(address)! + limit * DRIFT_IF_FREEING);
    if (!(limit > 0 && used > ceiling)) return undefined;
    return `memory on ${address} has grown to over ${share * 100}% of its maxmemory of ${formatBytes(limit)}`;
  }

  private replicaLag({ address, info }: PrimaryInfo): string | undefined {
    if (this.options.ignoreLag || !info?.master_replid) return undefined;
    const now = performance.now();
    const acknowledged = Math.min(...replicaOffsets(info));
    const history = [
      ...(this.offsetHistory.get(info.master_replid) ?? []),
      { at: now, offset: Number(info.master_repl_offset) },
    ];
    const unacknowledged = history.filter(({ offset }) => offset > acknowledged);
    this.offsetHistory.set(info.master_replid, unacknowledged);
    const isLagging = unacknowledged.some(({ at }) => now - at > MAX_LAG_MS);
    return isLagging ? `a replica of ${address} lags by more than ${MAX_LAG_MS / 1000} s` : undefined;
  }
}
