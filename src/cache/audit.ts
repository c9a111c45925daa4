import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { unlessBlocked } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import type { CacheKeys, Place } from './cache-keys';
import { inspect } from './entry-scripts';
import type { Routes } from './routes';
import type { Topology } from './topology';

export interface ReplicaAudit {
  id: string;
  node: string;
  /** Null if it has no value at the moment; the next read fills it. */
  version: number | null;
  primaryVersion: number | null;
  ttlMs: number | null;
  /** Over all processes, since the route was made. Null before the first read. */
  hitRate: number | null;
  bytes: number;
  problems: ('version differs' | 'no TTL')[];
}

export interface Audit {
  replicas: ReplicaAudit[];
  /** The replicas that have a problem. A write that is under way can put one here for a moment. */
  faulty: ReplicaAudit[];
  bytes: number;
}

/** What Redis has under the key of an entry or a replica. */
interface Contents {
  /** Null if it has no value. */
  version: number | null;
  /** As PTTL gives it. */
  ttlMs: number;
  bytes: number;
}

const NO_TTL = -1;

async function contentsAt(connection: Connection, { slot, key }: Place): Promise<Contents> {
  type Reply = [version: Bytes | null, ttlMs: number, valueBytes: number];
  const [version, ttlMs, valueBytes] = await connection.run<Reply>(inspect, slot, [key]);
  const memory = await unlessBlocked(connection.send(slot, 'MEMORY', ['USAGE', key]));
  const hasValue = version !== null && Number(valueBytes) > 0;
  return {
    version: hasValue ? Number(version) : null,
    ttlMs: Number(ttlMs),
    bytes: Number(memory ?? valueBytes),
  };
}

function problemsOf(replica: Contents, primary: Contents): ReplicaAudit['problems'] {
  const problems: ReplicaAudit['problems'] = [];
  if (replica.version !== null && replica.version !== primary.version) problems.push('version differs');
  if (replica.ttlMs === NO_TTL) problems.push('no TTL');
  return problems;
}

/** Looks at every replica of the ids that have a route. */
export async function audit(
  connection: Connection,
  keys: CacheKeys,
  topology: Topology,
  routes: Routes,
): Promise<Audit> {
  const perId = await fanOutOver([...routes.all], async ([id, { usage = {} }]) => {
    const primary = await contentsAt(connection, keys.entry(id));
    // A slot that has been read from may still have a replica, although the route has shrunk since.
    const slotsReadFrom = Object.keys(usage).map(Number);
    const slots = [...new Set([...routes.slotsOf(id), ...slotsReadFrom])];
    return fanOutOver(slots, async (slot): Promise<ReplicaAudit> => {
      const replica = await contentsAt(connection, keys.replica(id, slot));
      const [hits, misses] = usage[slot] ?? [0, 0];
      return {
        id,
        node: topology.ownerOf(slot)?.address ?? 'unknown',
        version: replica.version,
        primaryVersion: primary.version,
        ttlMs: replica.ttlMs < 0 ? null : replica.ttlMs,
        hitRate: hits + misses > 0 ? hits / (hits + misses) : null,
        bytes: replica.bytes,
        problems: problemsOf(replica, primary),
      };
    });
  });
  const replicas = perId.flat();
  return {
    replicas,
    faulty: replicas.filter(({ problems }) => problems.length > 0),
    bytes: replicas.reduce((total, { bytes }) => total + bytes, 0),
  };
}
