import { formatBytes, sum } from '../quantities';
import type { Connection } from '../redis/connection';
import { primaries, type Primary, type PrimaryInfo, readInfo, replicaOffsets } from '../redis/nodes';

/** A move leaves this much of maxmemory to the application's own writes. */
export const MEMORY_CEILING = 0.9;

/** Replicas acknowledge once a second, so a smaller lag cannot be seen. */
const MAX_LAG_MS = 2000;
const TRAFFIC_WINDOW_MS = 500;
/** A few hundred commands. */
const IDLE_BYTES_PER_SECOND = 20_000;

/** Reasons to wait. Memory is a reason only for work that adds data. */
export interface Concerns {
  readonly lag?: string;
  readonly memory?: string;
}

/** Watches the primaries for a reason to stop adding load. */
export class Health {
  /** Whether other clients are sending commands. Until that is known, they are taken to be. */
  isShared = true;
  private traffic: { at: number; othersBytes: number } | undefined;
  private readonly offsetHistory = new Map<string, { at: number; offset: number }[]>();

  constructor(
    private readonly connection: Connection,
    private readonly watchesMemory: boolean,
  ) {}

  async concerns(): Promise<Concerns> {
    const nodes = await primaries(this.connection).then((found) => this.readAll(found));
    return {
      lag: nodes.map((node) => this.replicaLag(node)).find(Boolean),
      memory: nodes.map((node) => this.memoryPressure(node)).find(Boolean),
    };
  }

  /** Our own bytes are counted as INFO is sent, so that all of them have reached the servers before it. */
  private async readAll(nodes: Primary[]): Promise<PrimaryInfo[]> {
    const [at, ownBytes] = [performance.now(), this.connection.bytesSent];
    const read = await Promise.all(
      nodes.map(async (node) => ({ ...node, info: await readInfo(this.connection, node) })),
    );
    const othersBytes = sum(read.map(({ info }) => Number(info?.total_net_input_bytes))) - ownBytes;
    const since = (this.traffic ??= { at, othersBytes });
    if (at - since.at >= TRAFFIC_WINDOW_MS) {
      this.isShared = !(((othersBytes - since.othersBytes) * 1000) / (at - since.at) < IDLE_BYTES_PER_SECOND);
      this.traffic = { at, othersBytes };
    }
    return read;
  }

  private memoryPressure({ address, info }: PrimaryInfo): string | undefined {
    const [used, limit] = [Number(info?.used_memory), Number(info?.maxmemory)];
    if (!this.watchesMemory || !(limit > 0 && used > limit * MEMORY_CEILING)) return undefined;
    return `memory on ${address} is over ${MEMORY_CEILING * 100}% of its maxmemory of ${formatBytes(limit)}`;
  }

  private replicaLag({ address, info }: PrimaryInfo): string | undefined {
    if (!info?.master_replid) return undefined;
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
