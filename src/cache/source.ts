import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { bulkhead, type BulkheadPolicy, isBulkheadRejectedError } from 'cockatiel';
import { hasCode, KeyshardError, messageOf } from '../errors';
import { Renewal } from '../pacing/renewal';
import type { Bytes } from '../redis/bytes';
import { neutralize } from '../redis/quoting';
import { LEASE_MS } from './entry-scripts';
import { withDeadline } from './guard';
import { joined } from './joined';
import { LoadBatch } from './load-batch';
import { jittered, type Tuning } from './options';
import type { Problems } from './problems';
import type { Copy, ReadRequest, SharedTier, Stored } from './shared-tier';
import type { Telemetry } from './telemetry';

export const NOT_FOUND = '-' as Stored;

export interface Fetched extends Copy {
  /** 'no' if a write overtook its load; 'blindly' if Redis failed, so that nothing could be announced anyway. */
  readonly mayKeep: 'yes' | 'no' | 'blindly';
}

export type FetchOptions = Omit<ReadRequest, 'token' | 'giveUpAt'> & {
  readonly giveUpAt?: number;
  readonly ttlMs?: number;
  /** Only for background work, which this ends, and which keeps no process alive. */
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

const FIRST_POLL_MS = 5;
const LAST_POLL_MS = 100;

/** Gets a value from Redis, or else from the loader: once across all processes, while Redis is there. */
export class Source {
  private readonly loads: BulkheadPolicy;
  private readonly tokenStem = randomUUID();
  private tokens = 0;
  /** By lease token. Only a caller that has just seen that lease in Redis joins, so none joins an overtaken load. */
  private readonly underLease = new Map<Bytes, Promise<Fetched>>();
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

  async fetch(
    id: string,
    fetchOptions: FetchOptions,
    awaited?: { holder: Bytes; pollMs: number },
  ): Promise<Fetched> {
    fetchOptions.signal?.throwIfAborted();
    const token = `${this.tokenStem}.${this.tokens++}` as Bytes;
    let answer: Copy | Bytes;
    try {
      const read = this.shared.read(id, {
        ...fetchOptions,
        token,
        giveUpAt: fetchOptions.giveUpAt ?? performance.now() + this.tuning.timeoutMs,
      });
      // Not a poll for another's load, whose own batch may be waiting for this one.
      answer = await (fetchOptions.batch && !awaited ? fetchOptions.batch.whileReading(read) : read);
    } catch (error) {
      // The limit protects Redis; sending its overflow to the database would be worse.
      if (hasCode(error, 'RATE_LIMITED')) throw error;
      this.noteError(error);
      fetchOptions.signal?.throwIfAborted();
      if (fetchOptions.standIn !== undefined) {
        return { ...this.fetched(fetchOptions.standIn, fetchOptions, 'blindly'), tier: 'stale' };
      }
      return joined(this.withoutRedis, id, async () =>
        this.fetched(await this.load(id, fetchOptions), fetchOptions, 'blindly'),
      );
    }
    if (typeof answer !== 'string') return { ...answer, mayKeep: 'yes' };

    const holder = answer;
    if (holder === token) {
      return joined(this.underLease, token, () => this.loadAndStore(id, token, fetchOptions));
    }
    const again = async (pollMs: number): Promise<Fetched> => {
      await sleep(pollMs, undefined, { ref: !fetchOptions.signal });
      return this.fetch(
        id,
        { ...fetchOptions, giveUpAt: undefined, skipsReplicas: true },
        { holder, pollMs },
      );
    };
    // A reader must not join background work, which may be stopped.
    return holder === awaited?.holder || fetchOptions.signal
      ? again(Math.min((awaited?.pollMs ?? FIRST_POLL_MS) * 2, LAST_POLL_MS))
      : joined(this.underLease, holder, () => again(FIRST_POLL_MS));
  }

  private async loadAndStore(id: string, token: Bytes, fetchOptions: FetchOptions): Promise<Fetched> {
    const { shared } = this;
    const renewal = new Renewal(LEASE_MS / 3, () => shared.keepLease(id, token, true));
    try {
      const stored = await this.load(id, fetchOptions);
      const [sentAt, ttlMs] = [performance.now(), this.ttlOf(stored, fetchOptions.ttlMs)];
      const mayKeep = await shared.storeLoaded(id, token, stored, ttlMs).then(
        (isStored) => (isStored ? 'yes' : 'no'),
        (error: unknown) => {
          this.noteError(error);
          void shared.keepLease(id, token, false);
          return 'blindly' as const;
        },
      );
      return { stored, tier: 'loader', until: sentAt + ttlMs, mayKeep };
    } catch (error) {
      void shared.keepLease(id, token, false);
      throw error;
    } finally {
      renewal.stop();
    }
  }

  private fetched(stored: Stored, fetchOptions: FetchOptions, mayKeep: Fetched['mayKeep']): Fetched {
    return {
      stored,
      tier: 'loader',
      until: performance.now() + this.ttlOf(stored, fetchOptions.ttlMs),
      mayKeep,
    };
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

  /** A load that has timed out keeps its place under the cap until it really ends. */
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
