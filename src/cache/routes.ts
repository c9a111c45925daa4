import { KeyshardError } from '../errors';
import { warnIfShardsAreHidden } from '../layout/hidden-shards';
import { type Bytes, NO_BYTES, toBytes, toText } from '../redis/bytes';
import type { Arg } from '../redis/command';
import type { Connection } from '../redis/connection';
import { withDeadline } from '../waiting';
import type { CacheKeys } from './cache-keys';
import type { NodeCaller } from './node-caller';
import type { Tuning } from './options';
import { exchange } from './route-script';

const REPORT_WAIT_MS = 1000;
const RECENT_MS = 1000;

/** How many replicas a hot id has. Their slots follow from the topology. */
export interface Route {
  readonly replicas: number;
  /** Epoch milliseconds, on the server's clock. */
  readonly until: number;
  readonly pinnedUntil?: number;
  /** Hits and misses over all processes, by slot. */
  readonly usage?: Record<string, [hits: number, misses: number]>;
}

/** What one process has seen since it last told Redis. */
export interface Report {
  readonly reads: [id: string, count: number][];
  readonly usage: [id: string, slot: number, hits: number, misses: number][];
  /** From `HotCache.pin`: the id gets its replicas for this long, whatever its rate. A duration of 0 ends that. */
  readonly pin?: [id: string, forMs: number];
}

type Exchanged = [now: number, revision: Bytes, fieldsAndValues: Bytes[] | null];

/** A route's field is '=' and the id. The table's other fields are the script's own. */
function parseTable(fieldsAndValues: Bytes[]): Map<string, Route> {
  const routes = new Map<string, Route>();
  for (let at = 0; at < fieldsAndValues.length; at += 2) {
    const field = toText(fieldsAndValues[at]!);
    if (field.startsWith('=')) routes.set(field.slice(1), JSON.parse(fieldsAndValues[at + 1]!) as Route);
  }
  return routes;
}

/** This process's copy of the route table. Reads consult only the copy, so the table is never a hot key. */
export class Routes {
  private routes = new Map<string, Route>();
  private revision = NO_BYTES;
  /** The request that callers of `ensureRecent` share, and when it must be made again. */
  private recentFetch = Promise.resolve(false);
  private recentUntil = -Infinity;
  /** How far the server's clock is ahead of this process's. */
  private clockOffsetMs = 0;

  constructor(
    private readonly connection: Connection,
    private readonly keys: CacheKeys,
    private readonly nodeCaller: NodeCaller,
    private readonly tuning: Tuning,
  ) {}

  get all(): ReadonlyMap<string, Route> {
    return this.routes;
  }

  /** The slots of an id's replicas, on distinct primaries as the cluster is now. */
  slotsOf(id: string): number[] {
    const route = this.routes.get(id);
    if (!route || route.until <= Date.now() + this.clockOffsetMs) return [];
    return this.possibleSlotsOf(id).slice(0, route.replicas);
  }

  /** The slots that an id's replicas would have if it had as many as allowed. */
  possibleSlotsOf(id: string): number[] {
    const { key, slot } = this.keys.entry(id);
    return this.nodeCaller.topology.replicaSlots(key, slot, this.tuning.maxReplicas);
  }

  /**
   * Fetches the table unless that was tried within the last second, and says whether it came. A writer needs this,
   * since only reads keep the copy up to date.
   */
  ensureRecent(): Promise<boolean> {
    if (performance.now() > this.recentUntil) this.recentFetch = this.fetchRecent();
    return this.recentFetch;
  }

  /** As `exchange`, with the present topology and the whole table. */
  async exchangeNow(report: Report): Promise<void> {
    const late = (): Error => new KeyshardError('UNAVAILABLE', 'Redis did not answer in time. Try again.');
    await withDeadline(this.nodeCaller.topology.refresh(), this.tuning.timeoutMs, late);
    await this.exchange(report, NO_BYTES);
  }

  /** Sends a report, and takes the table in return unless it still has the `known` revision. */
  async exchange(report: Report, known = this.revision): Promise<void> {
    const { connection, keys, nodeCaller, tuning } = this;
    const mostReplicas = nodeCaller.topology.replicaSlots(keys.channel, keys.slot, tuning.maxReplicas).length;
    if (mostReplicas === 0 && this.callsForReplicas(report)) {
      void warnIfShardsAreHidden(
        connection,
        keys.common,
        'HotCache cannot spread replicas of a hot key. Its local tier still works.',
      );
    }
    const args: Arg[] = [
      tuning.hotThreshold,
      mostReplicas,
      tuning.coolStepMs,
      toBytes(JSON.stringify(report)),
      known,
    ];
    const [now, revision, fieldsAndValues] = await nodeCaller.call(keys.slot, REPORT_WAIT_MS, () =>
      connection.runOnce<Exchanged>(exchange, keys.slot, keys.routing, args),
    );
    this.clockOffsetMs = Number(now) - Date.now();
    if (!fieldsAndValues) return;
    this.revision = revision;
    this.routes = parseTable(fieldsAndValues);
  }

  private callsForReplicas({ pin, reads }: Report): boolean {
    const { maxReplicas, hotThreshold } = this.tuning;
    if (maxReplicas === 0) return false;
    return pin !== undefined || reads.some(([, count]) => count >= hotThreshold);
  }

  private async fetchRecent(): Promise<boolean> {
    const askedAt = performance.now();
    this.recentUntil = Infinity;
    try {
      await this.exchangeNow({ reads: [], usage: [] });
      this.recentUntil = askedAt + RECENT_MS;
      return true;
    } catch {
      this.recentUntil = performance.now() + RECENT_MS;
      return false;
    }
  }
}
