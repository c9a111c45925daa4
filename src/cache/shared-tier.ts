import { LRUCache } from 'lru-cache';
import { hashField } from '../layout/routing';
import { type Bytes, NO_BYTES, toBytes } from '../redis/bytes';
import type { Arg } from '../redis/command';
import type { Connection } from '../redis/connection';
import type { Script } from '../redis/script';
import type { CacheKeys, Place } from './cache-keys';
import * as scripts from './entry-scripts';
import type { Guard } from './guard';
import { NodeLimit } from './node-limit';
import type { Tuning } from './options';
import type { Problems } from './problems';
import type { Report, Routes } from './routes';

/** '=' and the encoded value, or '-' for "not found". */
export type Stored = Bytes;

export interface Copy {
  readonly stored: Stored;
  readonly tier: 'replica' | 'primary' | 'loader' | 'stale';
  /** On the clock of performance.now(), and never later than the entry's real end. */
  readonly until: number;
}

export interface ReadRequest {
  readonly token: Bytes;
  readonly giveUpAt: number;
  readonly skipsReplicas?: boolean;
  readonly stickTo?: string;
  readonly maxAgeMs?: number;
}

type Written = [version: Bytes, expiresAt: number, replicaSlots: Bytes[], isNew: number | null];

const REPLICA_SHARE_OF_WAIT = 1 / 3;
/** The rest of the time may have gone by in this process. */
const LEAST_SHARE_OF_WAIT = 1 / 2;
const VERSIONS_REMEMBERED = 10_000;

/** A cache's entries in Redis, and their replicas. */
export class SharedTier {
  private readonly limit: NodeLimit | undefined;
  /** The newest version that this process has heard of. A replica behind it is passed over. */
  private readonly newest = new LRUCache<string, number>({
    maxSize: VERSIONS_REMEMBERED,
    sizeCalculation: () => 1,
  });
  private usage = new Map<string, Report['usage'][number]>();

  constructor(
    private readonly connection: Connection,
    private readonly keys: CacheKeys,
    private readonly guard: Guard,
    private readonly routes: Routes,
    private readonly tuning: Tuning,
    private readonly problems: Problems,
  ) {
    if (tuning.nodeLimit > 0) this.limit = new NodeLimit(connection, keys, guard, tuning.nodeLimit);
  }

  sawVersion(id: string, version: number): void {
    if (version > (this.newest.get(id) ?? 0)) this.newest.set(id, version);
  }

  takeUsage(): Report['usage'] {
    const usage = [...this.usage.values()];
    this.usage = new Map();
    return usage;
  }

  /** A copy of the value; or, if there is none, the token of whoever has the lease to load it. */
  async read(id: string, request: ReadRequest): Promise<Copy | Bytes> {
    const slots = request.skipsReplicas ? [] : this.routes.slotsOf(id);
    // The primary copy takes its share too: it is the index past the end.
    const slot =
      slots[
        (request.stickTo === undefined
          ? Math.floor(Math.random() * (slots.length + 1))
          : hashField(toBytes(request.stickTo))) %
          (slots.length + 1)
      ];
    const fromReplica =
      slot === undefined ? undefined : await this.readReplica(id, slot).catch(() => undefined);
    if (fromReplica) return fromReplica;
    // Null is a replica that answered without a value. One that failed is left alone.
    return this.readPrimary(id, request, fromReplica === null ? slot : undefined, slots.length > 0);
  }

  keepLease(id: string, token: Bytes, isKept: boolean): Promise<unknown> {
    return this.run(scripts.keepLease, this.keys.entry(id), [token, Number(isKept)]).catch(() => undefined);
  }

  /** False if a write has overtaken the load. */
  async storeLoaded(id: string, token: Bytes, stored: Stored, ttlMs: number): Promise<boolean> {
    const written = await this.run<Written | null>(scripts.storeLoaded, this.keys.entry(id), [
      token,
      stored,
      ttlMs,
    ]);
    if (written) await this.outdateReplicas(id, written).catch(() => undefined);
    return written !== null;
  }

  /** Rejects unless the entry and all its replicas have been reached. */
  async write(id: string, stored: Stored | undefined, ttlMs: number): Promise<void> {
    const [place, { channel }] = [this.keys.entry(id), this.keys];
    const announce = ([version]: Written): Promise<unknown> =>
      this.connection.send(place.slot, 'PUBLISH', [channel, `${version} ${toBytes(id)}` as Bytes]);
    const [script, args] =
      stored === undefined ? [scripts.invalidate, [NO_BYTES, 0]] : [scripts.set, [stored, ttlMs]];
    const written = await this.run<Written>(script, place, [channel, ...args], undefined, announce);
    const steps = [
      this.guard.call(place.slot, this.tuning.timeoutMs, () => announce(written)),
      this.outdateReplicas(id, written, true),
    ];
    await Promise.allSettled(steps);
    await Promise.all(steps);
  }

  /** `ifLate` gets a reply that comes after the call has been given up on. */
  private async run<Reply>(
    script: Script,
    { slot, key }: Place,
    args: Arg[],
    waitMs = this.tuning.timeoutMs,
    ifLate?: (reply: Reply) => unknown,
  ): Promise<Reply> {
    let request: Promise<Reply> | undefined;
    try {
      return await this.guard.call(
        slot,
        waitMs,
        () => (request = this.connection.runOnce<Reply>(script, slot, [key], args)),
        this.problems.onBreaker,
      );
    } catch (error) {
      request?.then(ifLate).catch(() => undefined);
      throw error;
    }
  }

  /** The entry lists its replicas. The route is added in case an evicted entry has lost that list. */
  private async outdateReplicas(
    id: string,
    [version, , listed, isNew]: Written,
    isWrite = false,
  ): Promise<void> {
    this.sawVersion(id, Number(version));
    const outdate = (slot: number): Promise<unknown> =>
      this.run(scripts.writeReplica, this.keys.replica(id, slot), [version, '', 0, 0]);
    const lacksRoutes = isWrite && isNew && this.connection.isCluster && !(await this.routes.isRecent());
    // Every slot that could hold one is told then. Few of them do, so one that fails is no reason to reject.
    if (lacksRoutes) await Promise.allSettled(this.routes.possibleSlotsOf(id).map(outdate));
    const slots = [...new Set([...listed.map(Number), ...this.routes.slotsOf(id)])];
    const outcomes = await Promise.allSettled(slots.map(outdate));
    for (const outcome of outcomes) if (outcome.status === 'rejected') throw outcome.reason;
  }

  private async readReplica(id: string, slot: number): Promise<Copy | null> {
    const sentAt = performance.now();
    const waitMs = (): number => this.tuning.timeoutMs * REPLICA_SHARE_OF_WAIT;
    if (this.limit) await this.limit.take(slot, waitMs());
    const reply = await this.run<[Bytes, Stored, number] | null>(
      scripts.readReplica,
      this.keys.replica(id, slot),
      [],
      waitMs(),
    );
    const isCurrent = reply !== null && Number(reply[0]) >= (this.newest.get(id) ?? 0);
    const used = this.usage.get(`${slot} ${id}`) ?? [id, slot, 0, 0];
    used[isCurrent ? 2 : 3]++;
    this.usage.set(`${slot} ${id}`, used);
    if (!isCurrent) return null;
    this.sawVersion(id, Number(reply[0]));
    return { stored: reply[1], tier: 'replica', until: sentAt + Number(reply[2]) };
  }

  private async readPrimary(
    id: string,
    request: ReadRequest,
    fillSlot: number | undefined,
    isRouted: boolean,
  ): Promise<Copy | Bytes> {
    const [place, sentAt] = [this.keys.entry(id), performance.now()];
    const waitMs = (): number =>
      Math.max(this.tuning.timeoutMs * LEAST_SHARE_OF_WAIT, request.giveUpAt - performance.now());
    if (this.limit) await this.limit.take(place.slot, waitMs());
    const args: Arg[] = [request.token, request.maxAgeMs ?? '', fillSlot ?? ''];
    const reply = await this.run<['lease', Bytes] | ['hit', Bytes, Stored, number, number]>(
      scripts.read,
      place,
      args,
      waitMs(),
      // Others would wait out a lease that was taken for nobody.
      ([kind]) =>
        kind === 'lease' &&
        this.connection.runOnce(scripts.keepLease, place.slot, [place.key], [request.token, 0]),
    );
    if (reply[0] === 'lease') return reply[1];

    const [, version, stored, leftMs, copyExpiresAt] = reply;
    if (isRouted) this.sawVersion(id, Number(version));
    if (fillSlot !== undefined) {
      const copy = [version, stored, copyExpiresAt, Math.min(Number(leftMs), scripts.REPLICA_TTL_MS)];
      this.run(scripts.writeReplica, this.keys.replica(id, fillSlot), copy).catch(() => undefined);
    }
    return { stored, tier: 'primary', until: sentAt + Number(leftMs) };
  }
}
