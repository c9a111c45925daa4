import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { bulkhead, type BulkheadPolicy, isBulkheadRejectedError } from 'cockatiel';
import { hasCode, KeyshardError, messageOf } from '../errors';
import { Renewal } from '../pacing/renewal';
import type { Bytes } from '../redis/bytes';
import { neutralize } from '../redis/quoting';
import { withDeadline } from '../waiting';
import { LEASE_MS } from './entry-scripts';
import { joined } from './joined';
import { LoadBatch } from './load-batch';
import { jittered, type Tuning } from './options';
import type { Problems } from './problems';
import type { Copy, ReadRequest, SharedTier } from './shared-tier';
import { NOT_FOUND, type Stored } from './stored';
import type { Telemetry } from './telemetry';

export interface Fetched extends Copy {
  /**
   * Whether the process may keep a local copy.
   *
   * - 'yes': it may, as long as it hears of writes.
   * - 'no': a write overtook the load.
   * - 'blindly': it may even without a subscription, because Redis has failed and no write could be announced anyway.
   */
  readonly mayKeep: 'yes' | 'no' | 'blindly';
}

export type FetchOptions = Omit<ReadRequest, 'token' | 'giveUpAt'> & {
  readonly giveUpAt?: number;
  readonly ttlMs?: number;
  /** Marks the fetch as background work: its polls keep no process alive, and it stops when the signal fires. */
  readonly signal?: AbortSignal;
  readonly batch?: LoadBatch;
  /** Given instead of a load if Redis is away. */
  readonly standIn?: Stored;
};

export interface Loader {
  load(id: string, signal: AbortSignal): Promise<Stored | Error>;
  /** A value that cannot be stored fails only its own id. */
  loadMany(ids: string[], signal: AbortSignal): Promise<Map<string, Stored | Error>>;
  labelOf(id: string): string;
}

/** Another caller's load, for which a fetch is polling. */
interface AwaitedLoad {
  readonly lease: Bytes;
  /** The pause before the latest poll. */
  readonly pollMs: number;
}

const FIRST_POLL_MS = 5;
const LAST_POLL_MS = 100;

/** Gets a value from Redis, or else from the loader: once across all processes, while Redis is there. */
export class Source {
  private readonly loads: BulkheadPolicy;
  private readonly tokenStem = randomUUID();
  private tokensMade = 0;
  /**
   * The loads, and the waits for other processes' loads, by lease token. Only a caller that has just seen that lease in
   * Redis joins one, so none joins a load that a write has overtaken.
   */
  private readonly underLease = new Map<Bytes, Promise<Fetched>>();
  /** The loads that began because Redis failed, by id. */
  private readonly withoutRedis = new Map<string, Promise<Fetched>>();

  constructor(
    private readonly shared: SharedTier,
    private readonly loader: Loader,
    private readonly tuning: Tuning,
    private readonly telemetry: Telemetry,
    private readonly problems: Problems,
  ) {
    this.loads = bulkhead(tuning.maxLoads, tuning.maxQueuedLoads);
  }

  ttlOf(stored: Stored, ttlMs = this.tuning.ttlMs): number {
    return jittered(stored === NOT_FOUND ? Math.min(ttlMs, this.tuning.notFoundTtlMs) : ttlMs);
  }

  newBatch(): LoadBatch {
    return new LoadBatch((ids) => this.limited(ids[0]!, (signal) => this.loader.loadMany(ids, signal)));
  }

  /** Later callers must not join a load that began before a write. */
  forget(id: string): void {
    this.withoutRedis.delete(id);
  }

  async fetch(id: string, fetchOptions: FetchOptions, awaited?: AwaitedLoad): Promise<Fetched> {
    const { batch, signal } = fetchOptions;
    signal?.throwIfAborted();
    const token = this.newToken();
    const giveUpAt = fetchOptions.giveUpAt ?? performance.now() + this.tuning.timeoutMs;
    let copyOrLease: Copy | Bytes;
    try {
      const read = this.shared.read(id, { ...fetchOptions, token, giveUpAt });
      // The batch's load waits for first reads, but not for polls. A poll may be waiting for an id in another batch,
      // which in turn is waiting for an id in this one.
      copyOrLease = await (batch && !awaited ? batch.whileReading(read) : read);
    } catch (error) {
      // A read over `nodeLimit` fails. That limit protects Redis, and sending the excess to the loader's database would
      // be worse.
      if (hasCode(error, 'RATE_LIMITED')) throw error;
      this.noteError(error);
      return this.fetchWithoutRedis(id, fetchOptions);
    }
    if (typeof copyOrLease !== 'string') return { ...copyOrLease, mayKeep: 'yes' };

    const lease = copyOrLease;
    if (lease === token) {
      // The lease's owner always loads. Another caller may have seen the lease first, and be polling for this very load.
      const loading = this.loadAndStore(id, token, fetchOptions);
      joined(this.underLease, token, () => loading).catch(() => undefined);
      return loading;
    }
    // Readers share one series of polls. Background work polls by itself, since it may be stopped.
    const isPolling = lease === awaited?.lease;
    if (!isPolling && !signal) {
      return joined(this.underLease, lease, () =>
        this.poll(id, fetchOptions, { lease, pollMs: FIRST_POLL_MS }),
      );
    }
    const pollMs = Math.min((awaited?.pollMs ?? FIRST_POLL_MS) * 2, LAST_POLL_MS);
    return this.poll(id, fetchOptions, { lease, pollMs });
  }

  private newToken(): Bytes {
    this.tokensMade++;
    return `${this.tokenStem}.${this.tokensMade}` as Bytes;
  }

  private async poll(id: string, fetchOptions: FetchOptions, awaited: AwaitedLoad): Promise<Fetched> {
    await sleep(awaited.pollMs, undefined, { ref: !fetchOptions.signal });
    return this.fetch(id, { ...fetchOptions, giveUpAt: undefined, skipsReplicas: true }, awaited);
  }

  private async fetchWithoutRedis(id: string, fetchOptions: FetchOptions): Promise<Fetched> {
    const { signal, standIn, ttlMs } = fetchOptions;
    signal?.throwIfAborted();
    const fetched = (stored: Stored, tier: Copy['tier']): Fetched => {
      const until = performance.now() + this.ttlOf(stored, ttlMs);
      return { stored, tier, until, mayKeep: 'blindly' };
    };
    if (standIn !== undefined) return fetched(standIn, 'stale');
    return joined(this.withoutRedis, id, async () => fetched(await this.load(id, fetchOptions), 'loader'));
  }

  private async loadAndStore(id: string, token: Bytes, fetchOptions: FetchOptions): Promise<Fetched> {
    const renewal = new Renewal(LEASE_MS / 3, () => this.shared.renewLease(id, token));
    try {
      const stored = await this.load(id, fetchOptions);
      const sentAt = performance.now();
      const ttlMs = this.ttlOf(stored, fetchOptions.ttlMs);
      const mayKeep = await this.store(id, token, stored, ttlMs);
      return { stored, tier: 'loader', until: sentAt + ttlMs, mayKeep };
    } catch (error) {
      void this.shared.releaseLease(id, token);
      throw error;
    } finally {
      renewal.stop();
    }
  }

  /** Stores a loaded value in Redis. It never rejects, since the reader has its value whether or not Redis takes it. */
  private async store(id: string, token: Bytes, stored: Stored, ttlMs: number): Promise<Fetched['mayKeep']> {
    try {
      const isStored = await this.shared.storeLoaded(id, token, stored, ttlMs);
      return isStored ? 'yes' : 'no';
    } catch (error) {
      this.noteError(error);
      void this.shared.releaseLease(id, token);
      return 'blindly';
    }
  }

  private noteError(error: unknown): void {
    this.problems.onError(error, 'cannot use Redis, so its reads go to the loader');
  }

  private async load(id: string, { batch }: FetchOptions): Promise<Stored> {
    const loaded = await (batch?.load(id) ?? this.limited(id, (signal) => this.loader.load(id, signal)));
    if (typeof loaded === 'string') return loaded;
    throw this.loadFailed(id, loaded);
  }

  private loadFailed(id: string, cause: unknown): KeyshardError {
    this.telemetry.count('loadErrors');
    return new KeyshardError(
      'LOAD_FAILED',
      `The loader failed for ${this.loader.labelOf(id)}: ${neutralize(messageOf(cause))}`,
      { cause },
    );
  }

  /** Runs a load within `maxLoads` and `loadTimeoutMs`. One that has timed out counts as running until it ends. */
  private async limited<Loaded>(id: string, load: (signal: AbortSignal) => Promise<Loaded>): Promise<Loaded> {
    const { loadTimeoutMs, maxLoads, maxQueuedLoads } = this.tuning;
    const timeout = new AbortController();
    const run = (): Promise<Loaded> => {
      this.telemetry.count('loads');
      return load(timeout.signal);
    };
    const late = (): Error => new Error(`no answer within loadTimeoutMs (${loadTimeoutMs})`);
    try {
      return await withDeadline(this.loads.execute(run, timeout.signal), loadTimeoutMs, late);
    } catch (cause) {
      timeout.abort();
      if (isBulkheadRejectedError(cause)) {
        throw new KeyshardError(
          'OVERLOADED',
          `${this.loader.labelOf(id)} was not loaded: ${maxLoads} loads are running and ${maxQueuedLoads} waiting. Raise maxLoads if the database can take it.`,
        );
      }
      throw this.loadFailed(id, cause);
    }
  }
}
