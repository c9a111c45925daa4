import { connectionOf } from '../adapters/connection-of';
import { describe, invalidArgument, list, onlyKnownOptions, wholeNumber } from '../arguments';
import { hasCode, KeyshardError, messageOf } from '../errors';
import { type Bytes, toBytes, toText } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Connection } from '../redis/connection';
import { explain, explained } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { quoted } from '../redis/quoting';
import { inTurn, type Manner, WRITE } from '../execute/turns';
import { observed } from '../structures/values';
import { type Audit, audit } from './audit';
import { CacheKeys } from './cache-keys';
import { Coherence } from './coherence';
import { Copies } from './copies';
import { EntryCodec } from './entry-codec';
import { guardOf } from './guard';
import type { LoadBatch } from './load-batch';
import { deepFreeze, type LocalEntry, LocalTier } from './local-tier';
import { type HotCacheOptions, type Tier, type Tuning, tuningOf } from './options';
import { Problems } from './problems';
import { Refresher } from './refresher';
import { Reporter } from './reporter';
import { MAX_ROUTES, Routes } from './routes';
import { SharedTier, type Stored } from './shared-tier';
import { type FetchOptions, Source } from './source';
import { type CacheStats, Telemetry } from './telemetry';

export type CacheId = string | number | bigint;

export interface GetOptions {
  /** Skips the local tier and the replicas, and never gives a degraded answer. */
  fresh?: boolean;
  /** Reads with the same value, such as a user id, go to the same replica. */
  stickTo?: CacheId;
}

export interface Answer<T> {
  value: T | null;
  tier: Tier;
  /** The read failed, and this is the last good value or the fallback. */
  degraded: boolean;
}

type Obtained<T> = Pick<LocalEntry<T>, 'stored' | 'shared'> & { readonly tier: Tier };

/** Without `loadMany` each may need a load, and only so many may wait. */
const READS_AT_ONCE = 256;
const DEFAULT_PIN_MS = 3_600_000;
/** Their order among themselves does not matter. */
const INVALIDATION: Manner = { writes: true, group: 'invalidation' };

function idText(id: unknown): string {
  if (typeof id === 'string') return id;
  if (Number.isFinite(id) || typeof id === 'bigint') return String(id);
  throw invalidArgument(`An id must be a string or a finite number, not ${describe(id)}.`);
}

/** A read-through cache for popular keys: local copies, then Redis and its replicas, then the loader. */
export class HotCache<T = unknown> {
  private readonly connection: Connection;
  private readonly name: Bytes;
  private readonly tuning: Tuning;
  private readonly keys: CacheKeys;
  private readonly routes: Routes;
  private readonly local: LocalTier<T>;
  private readonly shared: SharedTier;
  private readonly source: Source;
  private readonly telemetry: Telemetry;
  private readonly problems: Problems;
  private readonly reporter: Reporter;
  private readonly codec: EntryCodec<T>;
  private readonly copies: Copies;
  private readonly coherence: Coherence<Obtained<T>>;
  private isClosed = false;

  constructor(
    client: RedisClient,
    name: string,
    private readonly options: HotCacheOptions<T>,
  ) {
    const tuning = (this.tuning = tuningOf(options));
    const connection = (this.connection = connectionOf(client));
    this.name = connection.fullKey(name);
    const guard = guardOf(connection);
    this.codec = new EntryCodec(this.name, options);
    this.keys = new CacheKeys(connection, this.name);
    this.routes = new Routes(connection, this.keys, guard, tuning);
    this.local = new LocalTier(tuning);
    this.telemetry = new Telemetry(
      toText(this.name),
      this.local,
      options.onEvent,
      options.sampleRate ?? 0.01,
    );
    const problems = (this.problems = new Problems(toText(this.name), options.onProblem, this.telemetry));
    this.shared = new SharedTier(connection, this.keys, guard, this.routes, tuning, problems);
    this.source = new Source(this.shared, this.codec, tuning, this.telemetry, problems);
    this.copies = new Copies(this.local, this.shared, this.source);
    this.coherence = new Coherence(connection, this.keys.channel, tuning, this.copies, problems);
    this.reporter = new Reporter(this.routes, this.shared, this.telemetry, this.coherence);
  }

  /** Null if the loader found nothing. The value is frozen, since other callers may have the same one. */
  get(id: CacheId, options?: GetOptions): Promise<T | null> {
    const entry =
      options === undefined
        ? this.local.entries.get(typeof id === 'number' ? String(id) : (id as string))
        : undefined;
    if (entry?.shared === undefined || entry.freshUntil <= performance.now()) {
      return this.getAnswer(id, options).then(({ value }) => value);
    }
    this.countLocalHit(entry);
    return entry.shared;
  }

  /** As `get`, and says where the value came from and whether it is degraded. */
  getAnswer(id: CacheId, options: GetOptions = {}): Promise<Answer<T>> {
    return this.answer(id, options);
  }

  /** The values in the order of `ids`. With `loadMany`, those that Redis lacks are loaded in one call. */
  async getMany(ids: readonly CacheId[], options: GetOptions = {}): Promise<(T | null)[]> {
    const texts = list('ids', ids).map((id) => this.usable(id));
    const [distinct, batch] = [[...new Set(texts)], this.options.loadMany && this.source.newBatch()];
    const answers = await fanOutOver(
      distinct,
      (id) => this.answer(id, options, batch),
      batch ? distinct.length : READS_AT_ONCE,
    );
    const values = new Map(distinct.map((id, at) => [id, answers[at]!.value]));
    return texts.map((id) => values.get(id) as T | null);
  }

  /** Stores a value, or null for "not found", and tells every process. Rejects if Redis was not reached. */
  async set(id: CacheId, value: T | null, options: { ttlMs?: number } = {}): Promise<void> {
    onlyKnownOptions('set', options, ['ttlMs']);
    if (value === undefined) {
      throw new KeyshardError(
        'INVALID_VALUE',
        `undefined cannot be stored. Use null for "not found", or invalidate().`,
      );
    }
    const [text, ttlMs] = [
      this.usable(id),
      wholeNumber('ttlMs', options.ttlMs ?? this.tuning.ttlMs, 1, 1e12),
    ];
    const encoded = observed(this.codec.encode(text, value));
    await inTurn(this.connection, this.keys.entry(text).key, WRITE, async () => {
      const stored = await encoded;
      await this.write(text, stored, this.source.ttlOf(stored, ttlMs));
    });
  }

  /** Removes a value from every tier of every process. Rejects if Redis was not reached. */
  async invalidate(id: CacheId): Promise<void> {
    const text = this.usable(id);
    await inTurn(this.connection, this.keys.entry(text).key, INVALIDATION, () =>
      this.write(text, undefined, 0),
    );
  }

  /** Reloads an id every `everyMs`, in the background. Resolves, once it is loaded, to a function that ends this. */
  async keepFresh(cacheId: CacheId, everyMs: number): Promise<() => void> {
    const id = this.usable(cacheId);
    const ttlMs = Math.max(this.tuning.ttlMs, 3 * wholeNumber('everyMs', everyMs, 10, 1e11));
    const refresher = new Refresher(
      (fetchOptions) => this.obtain(id, fetchOptions),
      everyMs,
      ttlMs,
      this.tuning.localTtlMs,
    );
    const stop = (): void => {
      refresher.stop();
      if (this.copies.refreshers.get(id) === refresher) this.copies.refreshers.delete(id);
    };
    this.copies.refreshers.get(id)?.stop();
    this.copies.refreshers.set(id, refresher);
    await refresher.renew().catch((error: unknown) => {
      stop();
      throw error;
    });
    return stop;
  }

  /** Gives an id its replicas now, ahead of a sale. Default: for an hour. */
  async pin(cacheId: CacheId, forMs = DEFAULT_PIN_MS): Promise<void> {
    const id = this.usable(cacheId);
    await this.exchangeNow([id, wholeNumber('forMs', forMs, 1, 1e11)]);
    if (!this.routes.all.has(id)) {
      throw new KeyshardError(
        'TOO_LARGE',
        `${this.codec.labelOf(id)} was not pinned: this cache already has ${MAX_ROUTES} routes.`,
      );
    }
  }

  async unpin(id: CacheId): Promise<void> {
    await this.exchangeNow([this.usable(id), 0]);
  }

  async audit(): Promise<Audit> {
    await this.exchangeNow();
    return explained(this.name, 'read', () =>
      audit(this.connection, this.keys, guardOf(this.connection), this.routes),
    );
  }

  stats(): CacheStats {
    return this.telemetry.stats();
  }

  /** Ends its subscription and background work. The client stays open. */
  close(): Promise<void> {
    this.isClosed = true;
    this.coherence.close();
    this.reporter.stop();
    this.telemetry.close();
    for (const refresher of this.copies.refreshers.values()) refresher.stop();
    this.local.entries.clear();
    return Promise.resolve();
  }

  private async answer(cacheId: CacheId, options: GetOptions, batch?: LoadBatch): Promise<Answer<T>> {
    onlyKnownOptions('get', options, ['fresh', 'stickTo']);
    const [id, startedAt, { fresh = false }] = [this.usable(cacheId), performance.now(), options];
    const entry = fresh ? undefined : this.local.entries.get(id);
    if (entry && entry.freshUntil > startedAt) {
      this.countLocalHit(entry);
      return { value: await this.valueOf(id, entry), tier: 'local', degraded: false };
    }

    const fetchOptions = {
      batch,
      skipsReplicas: fresh,
      stickTo: options.stickTo === undefined ? undefined : idText(options.stickTo),
    };
    // Joining a read that began earlier is a form of local caching.
    const mayJoin = !fresh && this.tuning.localTtlMs > 0;
    let answer: Answer<T> | undefined;
    try {
      const obtained = await (mayJoin
        ? this.coherence.join(id, () => this.obtain(id, fetchOptions))
        : this.obtain(id, fetchOptions));
      return (answer = { value: await this.valueOf(id, obtained), tier: obtained.tier, degraded: false });
    } catch (error) {
      if (fresh || !hasCode(error, 'LOAD_FAILED', 'OVERLOADED', 'RATE_LIMITED')) throw error;
      return (answer = await this.degrade(id, error));
    } finally {
      const durationMs = performance.now() - startedAt;
      this.telemetry.countReads(id, answer?.tier ?? 'failures', 1);
      this.telemetry.time(durationMs);
      if (answer) this.telemetry.sample(id, answer.tier, durationMs);
    }
  }

  private usable(id: unknown): string {
    if (this.isClosed) throw invalidArgument(`The cache ${quoted(this.name)} has been closed.`);
    // As Redis stores it, so that a message names the same id.
    return toText(toBytes(idText(id)));
  }

  private countLocalHit(entry: LocalEntry<T>): void {
    if (entry.hits++ === 0) {
      if (this.local.entriesHit.push(entry) > this.tuning.maxLocalEntries) this.telemetry.collectLocalHits();
      this.reporter.wake();
    }
    this.telemetry.sample(entry.id, 'local', 0);
  }

  private obtain(id: string, fetchOptions: FetchOptions): Promise<Obtained<T>> {
    const giveUpAt = performance.now() + this.tuning.timeoutMs;
    this.reporter.countRedisRead(id);
    return this.coherence.watch(id, async (read) => {
      let fetched = await this.source.fetch(id, { ...fetchOptions, giveUpAt });
      const value = await this.codec.decode(id, fetched.stored).catch(async (error: unknown) => {
        if (fetched.tier === 'loader') throw error;
        // As after a deploy that changes the schema: an entry that cannot be read is a miss.
        fetched = await this.source.fetch(id, { ...fetchOptions, maxAgeMs: 0, skipsReplicas: true });
        return this.codec.decode(id, fetched.stored);
      });
      const { stored, tier, until, mayKeep } = fetched;
      const shared = deepFreeze(value) ? Promise.resolve(value) : undefined;
      if (!read.isOvertaken && mayKeep !== 'no' && !this.isClosed) {
        this.local.put(id, stored, shared, until, mayKeep === 'blindly' || this.coherence.isLive);
      }
      return { stored, tier, shared };
    });
  }

  private async write(id: string, stored: Stored | undefined, ttlMs: number): Promise<void> {
    try {
      await this.shared.write(id, stored, ttlMs);
    } catch (error) {
      this.problems.onError(error);
      if (!hasCode(error, 'UNAVAILABLE')) throw explain(error, this.codec.keyOf(id), 'write');
      throw new KeyshardError(
        'OUTCOME_UNKNOWN',
        `Outcome unknown for ${this.codec.labelOf(id)}: ${messageOf(error)}. Repeat the write, or readers may see the old value.`,
        { cause: error },
      );
    } finally {
      this.coherence.forget(id);
    }
  }

  private exchangeNow(pin?: [string, number]): Promise<void> {
    return explained(this.name, 'read', () =>
      this.routes.exchangeNow({ reads: [], usage: this.shared.takeUsage(), pin }),
    );
  }

  private async degrade(id: string, failure: unknown): Promise<Answer<T>> {
    const lastGood = this.local.lastGood(id);
    if (lastGood) return { value: await this.valueOf(id, lastGood), tier: 'stale', degraded: true };
    const snapshot = await this.options.fallback?.(id);
    if (snapshot === undefined) throw failure;
    return {
      value: await this.codec.decode(id, await this.codec.encode(id, snapshot)),
      tier: 'fallback',
      degraded: true,
    };
  }

  private valueOf(
    id: string,
    { stored, shared }: Pick<LocalEntry<T>, 'stored' | 'shared'>,
  ): Promise<T | null> {
    return shared ?? this.codec.decode(id, stored);
  }
}
