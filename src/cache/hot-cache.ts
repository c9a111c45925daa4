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
import type { Tier } from './events';
import type { LoadBatch } from './load-batch';
import { deepFreeze, type LocalEntry, LocalTier, type LocalValue } from './local-tier';
import { nodeCallerOf } from './node-caller';
import { type HotCacheOptions, type Tuning, tuningOf } from './options';
import { Problems } from './problems';
import { Refresher } from './refresher';
import { Reporter } from './reporter';
import { MAX_ROUTES } from './route-script';
import { type Report, Routes } from './routes';
import { SharedTier } from './shared-tier';
import { type FetchOptions, Source } from './source';
import type { CacheStats } from './stats';
import type { Stored } from './stored';
import { Telemetry } from './telemetry';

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

/** The result of a read that went beyond the local tier. */
interface Obtained<T> extends LocalValue<T> {
  readonly tier: Tier;
}

/**
 * How many reads `getMany` runs at once without `loadMany`. Each may need a load of its own, and the queue of loads is
 * limited by `maxQueuedLoads`.
 */
const READS_AT_ONCE = 256;
const DEFAULT_PIN_MS = 3_600_000;
const DEFAULT_SAMPLE_RATE = 0.01;
/** An entry that is kept fresh lasts for at least this many periods, so that it outlives a reload that fails. */
const PERIODS_KEPT = 3;
/** Invalidations of one id keep their order with `set`, but need not wait for each other. */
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
    const tuning = tuningOf(options);
    const connection = connectionOf(client);
    const nodeCaller = nodeCallerOf(connection);
    this.tuning = tuning;
    this.connection = connection;
    this.name = connection.fullKey(name);
    this.codec = new EntryCodec(this.name, options);
    this.keys = new CacheKeys(connection, this.name);
    this.routes = new Routes(connection, this.keys, nodeCaller, tuning);
    this.local = new LocalTier(tuning);
    const sampleRate = options.sampleRate ?? DEFAULT_SAMPLE_RATE;
    this.telemetry = new Telemetry(toText(this.name), this.local, options.onEvent, sampleRate);
    const problems = new Problems(toText(this.name), options.onProblem, this.telemetry);
    this.problems = problems;
    this.shared = new SharedTier(connection, this.keys, nodeCaller, this.routes, tuning, problems);
    this.source = new Source(this.shared, this.codec, tuning, this.telemetry, problems);
    this.copies = new Copies(this.local, this.shared, this.source);
    this.coherence = new Coherence(connection, this.keys.channel, tuning, this.copies, problems);
    this.reporter = new Reporter(this.routes, this.shared, this.telemetry, this.coherence);
  }

  /** Null if the loader found nothing. The value is frozen, since other callers may have the same one. */
  get(id: CacheId, options?: GetOptions): Promise<T | null> {
    // A local hit is by far the most common read, so it returns a promise that is already there, and makes none.
    if (options === undefined) {
      const entry = this.local.entries.get(typeof id === 'number' ? String(id) : (id as string));
      if (entry?.frozen !== undefined && entry.freshUntil > performance.now()) {
        this.countLocalHit(entry);
        return entry.frozen;
      }
    }
    return this.getAnswer(id, options).then(({ value }) => value);
  }

  /** As `get`, and says where the value came from and whether it is degraded. */
  getAnswer(id: CacheId, options: GetOptions = {}): Promise<Answer<T>> {
    return this.answer(id, options);
  }

  /** The values in the order of `ids`. With `loadMany`, those that Redis lacks are loaded in one call. */
  async getMany(ids: readonly CacheId[], options: GetOptions = {}): Promise<(T | null)[]> {
    const texts = list('ids', ids).map((id) => this.checkedId(id));
    const distinct = [...new Set(texts)];
    const batch = this.options.loadMany ? this.source.newBatch() : undefined;
    const atOnce = batch ? distinct.length : READS_AT_ONCE;
    const answers = await fanOutOver(distinct, (id) => this.answer(id, options, batch), atOnce);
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
    const text = this.checkedId(id);
    const ttlMs = wholeNumber('ttlMs', options.ttlMs ?? this.tuning.ttlMs, 1, 1e12);
    // Encoding starts before the call's turn comes, since the caller may change the value meanwhile.
    const encoded = observed(this.codec.encode(text, value));
    await inTurn(this.connection, this.keys.entry(text).key, 'set', WRITE, async () => {
      const stored = await encoded;
      await this.write(text, stored, this.source.ttlOf(stored, ttlMs));
    });
  }

  /** Removes a value from every tier of every process. Rejects if Redis was not reached. */
  async invalidate(id: CacheId): Promise<void> {
    const text = this.checkedId(id);
    await inTurn(this.connection, this.keys.entry(text).key, 'invalidate', INVALIDATION, () =>
      this.write(text, undefined, 0),
    );
  }

  /** Reloads an id every `everyMs`, in the background. Resolves, once it is loaded, to a function that ends this. */
  async keepFresh(cacheId: CacheId, everyMs: number): Promise<() => void> {
    const id = this.checkedId(cacheId);
    wholeNumber('everyMs', everyMs, 10, 1e11);
    const ttlMs = Math.max(this.tuning.ttlMs, PERIODS_KEPT * everyMs);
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
    const id = this.checkedId(cacheId);
    await this.exchangeNow([id, wholeNumber('forMs', forMs, 1, 1e11)]);
    if (!this.routes.all.has(id)) {
      throw new KeyshardError(
        'TOO_LARGE',
        `${this.codec.labelOf(id)} was not pinned: this cache already has ${MAX_ROUTES} routes.`,
      );
    }
  }

  async unpin(id: CacheId): Promise<void> {
    await this.exchangeNow([this.checkedId(id), 0]);
  }

  /** Compares every replica with its entry. */
  async audit(): Promise<Audit> {
    await this.exchangeNow();
    const { topology } = nodeCallerOf(this.connection);
    return explained(this.name, 'read', () => audit(this.connection, this.keys, topology, this.routes));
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
    const id = this.checkedId(cacheId);
    const startedAt = performance.now();
    const { fresh = false } = options;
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
    // Joining a read that began earlier may give a slightly older value. That is allowed only where a local copy would
    // be too.
    const mayJoin = !fresh && this.tuning.localTtlMs > 0;
    let answer: Answer<T> | undefined;
    try {
      const obtain = (): Promise<Obtained<T>> => this.obtain(id, fetchOptions);
      const obtained = await (mayJoin ? this.coherence.join(id, obtain) : obtain());
      answer = { value: await this.valueOf(id, obtained), tier: obtained.tier, degraded: false };
      return answer;
    } catch (error) {
      if (fresh || !hasCode(error, 'LOAD_FAILED', 'OVERLOADED', 'RATE_LIMITED')) throw error;
      answer = await this.degrade(id, error);
      return answer;
    } finally {
      const durationMs = performance.now() - startedAt;
      this.telemetry.countReads(id, answer?.tier ?? 'failures', 1);
      this.telemetry.time(durationMs);
      if (answer) this.telemetry.sample(id, answer.tier, durationMs);
    }
  }

  /** Checks that the cache is open and the id valid, and gives the id as text. */
  private checkedId(id: unknown): string {
    if (this.isClosed) throw invalidArgument(`The cache ${quoted(this.name)} has been closed.`);
    // The id goes through UTF-8 and back, as the id in an announcement of a write does. The two then match even if the
    // id has a lone surrogate.
    return toText(toBytes(idText(id)));
  }

  /** Hits are counted on the entry, which is cheap, and the telemetry collects them later. */
  private countLocalHit(entry: LocalEntry<T>): void {
    entry.hits++;
    if (entry.hits === 1) {
      const { entriesHit } = this.local;
      entriesHit.push(entry);
      if (entriesHit.length > this.tuning.maxLocalEntries) this.telemetry.collectLocalHits();
      this.reporter.wake();
    }
    this.telemetry.sample(entry.id, 'local', 0);
  }

  /** Reads an id from Redis or the loader, and keeps a local copy unless a write has overtaken the read. */
  private obtain(id: string, fetchOptions: FetchOptions): Promise<Obtained<T>> {
    const giveUpAt = performance.now() + this.tuning.timeoutMs;
    this.reporter.countRedisRead(id);
    return this.coherence.watch(id, async (read) => {
      let fetched = await this.source.fetch(id, { ...fetchOptions, giveUpAt });
      const value = await this.codec.decode(id, fetched.stored).catch(async (error: unknown) => {
        if (fetched.tier === 'loader') throw error;
        // An entry that cannot be decoded, as after a deploy that changes the schema, counts as a miss.
        fetched = await this.source.fetch(id, { ...fetchOptions, maxAgeMs: 0, skipsReplicas: true });
        return this.codec.decode(id, fetched.stored);
      });
      const { stored, tier, until, mayKeep } = fetched;
      const frozen = deepFreeze(value) ? Promise.resolve(value) : undefined;
      if (!read.isOvertaken && mayKeep !== 'no' && !this.isClosed) {
        const isFresh = mayKeep === 'blindly' || this.coherence.isLive;
        this.local.put(id, { stored, frozen }, { entryUntil: until, isFresh });
      }
      return { stored, tier, frozen };
    });
  }

  /** Sets the value in Redis, or removes it if there is no `stored`. This process's copies go whatever the outcome. */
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

  /** Fetches the routes, after making or ending the `pin` if one is given. */
  private exchangeNow(pin?: Report['pin']): Promise<void> {
    return explained(this.name, 'read', () =>
      this.routes.exchangeNow({ reads: [], usage: this.shared.takeUsage(), pin }),
    );
  }

  /** Answers a read that has failed with the last good value, or else the fallback. With neither, it rejects. */
  private async degrade(id: string, failure: unknown): Promise<Answer<T>> {
    const lastGood = this.local.lastGood(id);
    if (lastGood) return { value: await this.valueOf(id, lastGood), tier: 'stale', degraded: true };
    const snapshot = await this.options.fallback?.(id);
    if (snapshot === undefined) throw failure;
    // The fallback goes through the codec, so that it has the form that a stored value would have.
    const stored = await this.codec.encode(id, snapshot);
    return { value: await this.codec.decode(id, stored), tier: 'fallback', degraded: true };
  }

  private valueOf(id: string, { stored, frozen }: LocalValue<T>): Promise<T | null> {
    return frozen ?? this.codec.decode(id, stored);
  }
}
