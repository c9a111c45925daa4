import { formatBytes } from '../../format';
import type { Connection } from '../../redis/connection';
import { infoOfPrimaries, type PrimaryInfo, replicaOffsets } from '../../redis/nodes';
import { MEMORY_CEILING } from '../plan/preflight';

/** Replicas acknowledge once a second, so a smaller lag cannot be seen. */
const MAX_LAG_MS = 2000;

/** Watches the primaries for a reason to stop adding load. */
export class Health {
  private readonly offsetHistory = new Map<string, { at: number; offset: number }[]>();

  constructor(
    private readonly connection: Connection,
    private readonly watchesMemory: boolean,
  ) {}

  async concern(): Promise<string | undefined> {
    const nodes = await infoOfPrimaries(this.connection);
    return nodes.map((node) => this.replicaLag(node) ?? this.memoryPressure(node)).find(Boolean);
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
