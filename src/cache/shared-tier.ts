import { LRUCache } from 'lru-cache';
import { hashField } from '../layout/routing';
import { type Bytes, NO_BYTES, toBytes } from '../redis/bytes';
import type { Arg } from '../redis/command';
import type { Connection } from '../redis/connection';
import { allEnded } from '../redis/fan-out';
import type { Script } from '../redis/script';
import type { CacheKeys, Place } from './cache-keys';
import * as scripts from './entry-scripts';
import type { NodeCaller } from './node-caller';
import { NodeLimit } from './node-limit';
import type { Tuning } from './options';
import type { Problems } from './problems';
import type { Report, Routes } from './routes';
import type { Stored } from './stored';

/** A value that has been read or loaded. */
export interface Copy {
  readonly stored: Stored;
  readonly tier: 'replica' | 'primary' | 'loader' | 'stale';
  /** On the clock of performance.now(), and never later than the entry's real end. */
  readonly until: number;
}

export interface ReadRequest {
  /** Names the caller's lease, should it get one. */
  readonly token: Bytes;
  /** On the clock of performance.now(). */
  readonly giveUpAt: number;
  readonly skipsReplicas?: boolean;
  readonly stickTo?: string;
  /** An older value counts as missing. */
  readonly maxAgeMs?: number;
}

// The replies of the scripts.
type Written = [version: Bytes, expiresAt: number, replicaSlots: Bytes[], isNew: number | null];
type ReplicaRead = [version: Bytes, stored: Stored, leftMs: number] | null;
type PrimaryRead =
  | [kind: 'lease', token: Bytes]
  | [kind: 'hit', version: Bytes, stored: Stored, leftMs: number, replicaExpiresAt: number];

interface RunOptions<Reply> {
  readonly waitMs?: number;
  /** Gets a reply that comes after the call has been given up on. */
  readonly ifLate?: (reply: Reply) => unknown;
}

interface ReplicaUsage {
  readonly id: string;
  readonly slot: number;
  hits: number;
  misses: number;
}

/** A replica gets this share of `timeoutMs`, which leaves time to ask the primary copy. */
const REPLICA_SHARE_OF_WAIT = 1 / 3;
/**
 * The primary copy gets at least this share of `timeoutMs`, even if the read's time is up. The delay may have been in
 * this process, and not in Redis.
 */
const LEAST_SHARE_OF_WAIT = 1 / 2;
const VERSIONS_REMEMBERED = 10_000;

/** Chooses among an id's replicas and its primary copy, which takes an equal share. Undefined is the primary copy. */
function chooseReplica(slots: number[], stickTo: string | undefined): number | undefined {
  const copies = slots.length + 1;
  const chosen =
    stickTo === undefined ? Math.floor(Math.random() * copies) : hashField(toBytes(stickTo)) % copies;
  return slots[chosen];
}

/** The tier that all processes share: a cache's entries in Redis, and their replicas. */
export class SharedTier {
  private readonly limit: NodeLimit | undefined;
  /** By id, the newest version that this process has heard of. A replica with an older one counts as a miss. */
  private readonly newest = new LRUCache<string, number>({
    maxSize: VERSIONS_REMEMBERED,
    sizeCalculation: () => 1,
  });
  private usage = new Map<string, ReplicaUsage>();

  constructor(
    private readonly connection: Connection,
    private readonly keys: CacheKeys,
    private readonly nodeCaller: NodeCaller,
    private readonly routes: Routes,
    private readonly tuning: Tuning,
    private readonly problems: Problems,
  ) {
    if (tuning.nodeLimit > 0) this.limit = new NodeLimit(connection, keys, nodeCaller, tuning.nodeLimit);
  }

  sawVersion(id: string, version: number): void {
    if (version > (this.newest.get(id) ?? 0)) this.newest.set(id, version);
  }

  /** The hits and misses on each replica since the last call. */
  takeUsage(): Report['usage'] {
    const usage: Report['usage'] = [];
    for (const { id, slot, hits, misses } of this.usage.values()) usage.push([id, slot, hits, misses]);
    this.usage = new Map();
    return usage;
  }

  /** A copy of the value; or, if there is none, the token of whoever has the lease to load it. */
  read(id: string, request: ReadRequest): Promise<Copy | Bytes> {
    const outcome = this.readAnyCopy(id, request);
    this.connection.showToTracers('get', this.keys.entry(id).key, outcome);
    return outcome;
  }

  private async readAnyCopy(id: string, request: ReadRequest): Promise<Copy | Bytes> {
    const slots = request.skipsReplicas ? [] : this.routes.slotsOf(id);
    const slot = chooseReplica(slots, request.stickTo);
    let slotToFill: number | undefined;
    if (slot !== undefined) {
      try {
        const copy = await this.readReplica(id, slot);
        if (copy) return copy;
        slotToFill = slot;
      } catch {
        // The primary copy answers instead, and a replica that has failed is not filled.
      }
    }
    return this.readPrimary(id, request, { slotToFill, hasReplicas: slots.length > 0 });
  }

  /** It never rejects: if the lease lapses, the worst outcome is a second load. */
  renewLease(id: string, token: Bytes): Promise<unknown> {
    return this.run(scripts.renewLease, this.keys.entry(id), [token]).catch(() => undefined);
  }

  /** It never rejects: a lease that could not be released lapses within LEASE_MS. */
  releaseLease(id: string, token: Bytes): Promise<unknown> {
    return this.run(scripts.releaseLease, this.keys.entry(id), [token]).catch(() => undefined);
  }

  /** False if a write has overtaken the load. */
  async storeLoaded(id: string, token: Bytes, stored: Stored, ttlMs: number): Promise<boolean> {
    const place = this.keys.entry(id);
    const written = await this.run<Written | null>(scripts.storeLoaded, place, [token, stored, ttlMs]);
    if (!written) return false;
    const [version, , listedSlots] = written;
    this.sawVersion(id, Number(version));
    await this.outdateReplicas(id, version, listedSlots).catch(() => undefined);
    return true;
  }

  /** Sets the value, or with no `stored` removes it. Rejects unless the entry and all its replicas were reached. */
  async write(id: string, stored: Stored | undefined, ttlMs: number): Promise<void> {
    const place = this.keys.entry(id);
    const { channel } = this.keys;
    const announce = ([version]: Written): Promise<unknown> =>
      this.connection.send(place.slot, 'PUBLISH', [channel, `${version} ${toBytes(id)}` as Bytes]);
    const script = stored === undefined ? scripts.invalidate : scripts.set;
    const args = stored === undefined ? [channel, NO_BYTES, 0] : [channel, stored, ttlMs];
    const written = await this.run<Written>(script, place, args, { ifLate: announce });
    await allEnded([
      this.nodeCaller.call(place.slot, this.tuning.timeoutMs, () => announce(written)),
      this.outdateAfterWrite(id, written),
    ]);
  }

  private async run<Reply>(
    script: Script,
    { slot, key }: Place,
    args: Arg[],
    { waitMs = this.tuning.timeoutMs, ifLate }: RunOptions<Reply> = {},
  ): Promise<Reply> {
    let request: Promise<Reply> | undefined;
    const send = (): Promise<Reply> => {
      request = this.connection.runOnce<Reply>(script, slot, [key], args);
      return request;
    };
    try {
      return await this.nodeCaller.call(slot, waitMs, send, this.problems.onBreaker);
    } catch (error) {
      request?.then(ifLate).catch(() => undefined);
      throw error;
    }
  }

  private async outdateAfterWrite(id: string, [version, , listedSlots, isNew]: Written): Promise<void> {
    this.sawVersion(id, Number(version));
    // An entry that seems new may have been evicted, along with its list of replicas. Then only the route tells where
    // those replicas are.
    const needsRoute = isNew && this.connection.isCluster;
    if (needsRoute && !(await this.routes.ensureRecent())) {
      // The route could not be fetched, so every slot that could have a replica is told. Few of them have one, so a
      // failure here is no reason to reject the write.
      const possibleSlots = this.routes.possibleSlotsOf(id);
      await Promise.allSettled(possibleSlots.map((slot) => this.outdateReplica(id, slot, version)));
    }
    await this.outdateReplicas(id, version, listedSlots);
  }

  /** Empties the replicas that the entry lists, and those of the route, in case an eviction has lost the list. */
  private async outdateReplicas(id: string, version: Bytes, listedSlots: Bytes[]): Promise<void> {
    const slots = [...new Set([...listedSlots.map(Number), ...this.routes.slotsOf(id)])];
    await allEnded(slots.map((slot) => this.outdateReplica(id, slot, version)));
  }

  private outdateReplica(id: string, slot: number, version: Bytes): Promise<unknown> {
    return this.run(scripts.writeReplica, this.keys.replica(id, slot), [version, '', 0, 0]);
  }

  /** Null if the replica has no value, or an outdated one. */
  private async readReplica(id: string, slot: number): Promise<Copy | null> {
    const place = this.keys.replica(id, slot);
    const sentAt = performance.now();
    const waitMs = this.tuning.timeoutMs * REPLICA_SHARE_OF_WAIT;
    if (this.limit) await this.limit.take(slot, waitMs);
    const reply = await this.run<ReplicaRead>(scripts.readReplica, place, [], { waitMs });
    const usage = this.usageOf(id, slot);
    if (reply) {
      const [version, stored, leftMs] = reply;
      if (Number(version) >= (this.newest.get(id) ?? 0)) {
        usage.hits++;
        this.sawVersion(id, Number(version));
        return { stored, tier: 'replica', until: sentAt + Number(leftMs) };
      }
    }
    usage.misses++;
    return null;
  }

  private usageOf(id: string, slot: number): ReplicaUsage {
    const name = `${slot} ${id}`;
    const usage = this.usage.get(name) ?? { id, slot, hits: 0, misses: 0 };
    this.usage.set(name, usage);
    return usage;
  }

  /** Reads the entry itself. A hit is copied to the replica in `slotToFill`, in the background. */
  private async readPrimary(
    id: string,
    request: ReadRequest,
    { slotToFill, hasReplicas }: { slotToFill: number | undefined; hasReplicas: boolean },
  ): Promise<Copy | Bytes> {
    const place = this.keys.entry(id);
    const sentAt = performance.now();
    const timeLeftMs = (): number =>
      Math.max(this.tuning.timeoutMs * LEAST_SHARE_OF_WAIT, request.giveUpAt - performance.now());
    if (this.limit) await this.limit.take(place.slot, timeLeftMs());
    // A read that timed out may still get the lease. Nobody would load under it, and other readers would wait until it
    // lapsed, so it is released.
    const ifLate = async ([kind]: PrimaryRead): Promise<void> => {
      if (kind !== 'lease') return;
      await this.connection.runOnce(scripts.releaseLease, place.slot, [place.key], [request.token]);
    };
    const args: Arg[] = [request.token, request.maxAgeMs ?? '', slotToFill ?? ''];
    const reply = await this.run<PrimaryRead>(scripts.read, place, args, { waitMs: timeLeftMs(), ifLate });
    if (reply[0] === 'lease') return reply[1];

    const [, version, stored, leftMs, replicaExpiresAt] = reply;
    if (hasReplicas) this.sawVersion(id, Number(version));
    if (slotToFill !== undefined) {
      const copy = [version, stored, replicaExpiresAt, Math.min(Number(leftMs), scripts.REPLICA_TTL_MS)];
      this.run(scripts.writeReplica, this.keys.replica(id, slotToFill), copy).catch(() => undefined);
    }
    return { stored, tier: 'primary', until: sentAt + Number(leftMs) };
  }
}
