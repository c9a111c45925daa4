import { performance } from 'node:perf_hooks';
import { LRUCache } from 'lru-cache';
import { hasCode } from '../errors';
import { restsOnPlain } from '../layout/manifest';
import { type Layout, type LoadOptions, StoredKey } from '../layout/stored-key';
import { noteLayout } from '../protocol/listing';
import { loadForCalls } from '../protocol/upkeep';
import type { Bytes } from '../redis/bytes';
import { perDatabase } from '../redis/client-state';
import type { Connection } from '../redis/connection';
import { countReload } from '../redis/counters';
import { type Creation, type Recreation, recreationOf } from './creation';

const MAX_CACHED_KEYS = 10_000;
/** A layout older than this is reloaded in the background at the next call, so a busy key's lease never ends. */
const REFRESH_MS = 1000;
/** How long a cached layout may be used: from when its load was sent, to when a call is made. */
export const LEASE_MS = 2000;

/** Where a client takes a key's data to be. Null means that it is plain; if that is wrong, the fence refuses the command. */
export type Whereabouts = Layout | null;

/** In place of a key's whereabouts, while its layout has to be loaded first. */
export const NOT_LOADED = Symbol('not loaded');
export type NotLoaded = typeof NOT_LOADED;

export function whereaboutsIn(layout: Layout): Whereabouts {
  return restsOnPlain(layout.manifest) ? null : layout;
}

/**
 * Whether a cached layout can be kept in place of a newer one, which saves rebuilding its placement. Deadlines are not
 * compared, so the `ttl` of a cached layout says only whether the key has a TTL.
 */
function isAlike(one: Layout | undefined, other: Layout | undefined): boolean {
  return one?.stored === other?.stored && !one?.ttl === !other?.ttl;
}

function endOfTick(): Promise<void> {
  return new Promise((resolve) => process.nextTick(resolve));
}

// `maxSize` is used since `max` would allocate room for all entries at once, for each client of the proxy.
const trackersOf = perDatabase(
  () => new LRUCache<Bytes, LayoutTracker>({ maxSize: MAX_CACHED_KEYS, sizeCalculation: () => 1 }),
);

/**
 * What one client knows of a key that is not plain. Shards refuse a layout that a move has replaced, but they cannot
 * know that the key has expired. So a cached layout is a lease: it ends after LEASE_MS, or with the key's TTL.
 */
class LayoutTracker {
  /** Set while the key does not exist, and was sharded. */
  recreation: Recreation | undefined;
  private layout: Layout | undefined;
  private leaseEndsAt = -Infinity;
  private askedAt = -Infinity;
  private socketsSeen = 0;
  /** Loads are numbered, since they may be answered out of order. */
  private loadsSent = 0;
  private newestAnswered = 0;
  /** The reload that this tick's callers share. */
  private unsent: Promise<Layout> | undefined;
  private isDamaged = false;

  constructor(
    private readonly key: StoredKey,
    private readonly trackers: LRUCache<Bytes, LayoutTracker>,
  ) {}

  /** The cached whereabouts. It starts a refresh beside the caller's command when one is due, or after a reconnect. */
  peek(calledAt?: number): Whereabouts | NotLoaded {
    const { layout } = this;
    if (this.isDamaged) return NOT_LOADED;
    if (!layout && !this.recreation) return null;
    const now = performance.now();
    if (layout && (calledAt ?? now) > this.leaseEndsAt) return NOT_LOADED;
    if (now - this.askedAt > REFRESH_MS || this.socketsSeen !== this.key.connection.socketsSeen) {
      this.fetch({ impatient: true }).catch(() => undefined);
    }
    return layout ?? null;
  }

  /** A layout from a request that is sent after this call. Callers in one tick share it. */
  reload(): Promise<Layout> {
    this.unsent ??= endOfTick().then(() => {
      this.unsent = undefined;
      countReload();
      return this.fetch({ impatient: false });
    });
    return this.unsent;
  }

  private async fetch(options: LoadOptions): Promise<Layout> {
    const { connection } = this.key;
    this.loadsSent++;
    const number = this.loadsSent;
    const askedAt = performance.now();
    this.askedAt = askedAt;
    this.socketsSeen = connection.socketsSeen;
    try {
      const layout = await loadForCalls(this.key, options);
      this.socketsSeen = connection.socketsSeen;
      if (number > this.newestAnswered) {
        this.leaseEndsAt = askedAt + Math.min(LEASE_MS, layout.ttl?.leftMs ?? Infinity);
      }
      this.keep(number, layout);
      return layout;
    } catch (error) {
      if (hasCode(error, 'LAYOUT_DAMAGED', 'NEWER_FORMAT')) this.keep(number, undefined);
      throw error;
    }
  }

  /**
   * Caches the answer to load `number`, unless a later load has been answered. `layout` is undefined if the manifest is
   * damaged or of a newer format.
   */
  private keep(number: number, layout: Layout | undefined): void {
    if (number < this.newestAnswered) return;
    this.newestAnswered = number;
    this.isDamaged = !layout;
    const sharded = layout && !restsOnPlain(layout.manifest) ? layout : undefined;
    if (!isAlike(sharded, this.layout)) this.layout = sharded;
    if (layout) void noteLayout(layout);
    this.recreation = layout && recreationOf(layout);

    // An ordinary plain key needs no tracker.
    const { trackers, key } = this;
    if (this.layout || this.isDamaged || this.recreation) trackers.set(key.name, this);
    else if (number === this.loadsSent && trackers.peek(key.name) === this) trackers.delete(key.name);
  }
}

function trackerFor(connection: Connection, key: Bytes): LayoutTracker {
  const trackers = trackersOf(connection);
  let tracker = trackers.get(key);
  if (!tracker) {
    tracker = new LayoutTracker(new StoredKey(connection, key), trackers);
    trackers.set(key, tracker);
  }
  return tracker;
}

/**
 * What the client knows of a key, without asking Redis. A key counts as plain until it has refused a call.
 *
 * After NOT_LOADED, call `reloadLayout` and then this again, with `calledAt` the time at which the wait began. The lease is
 * then judged as of that time; otherwise, on a server that is slower than the lease, no layout would ever be fresh enough.
 */
export function peekLayout(connection: Connection, key: Bytes, calledAt?: number): Whereabouts | NotLoaded {
  const trackers = trackersOf(connection);
  const tracker = trackers.size > 0 ? trackers.get(key) : undefined;
  return tracker ? tracker.peek(calledAt) : null;
}

/** How to make a key again that this client has seen deleted. */
export function rememberedCreation(connection: Connection, key: Bytes, type: string): Creation | undefined {
  const trackers = trackersOf(connection);
  const recreation = trackers.size > 0 ? trackers.peek(key)?.recreation : undefined;
  return recreation?.type === type ? recreation : undefined;
}

/** Loads a key's layout, by a request that is sent after this call, and caches it. */
export function reloadLayout(connection: Connection, key: Bytes): Promise<Layout> {
  return trackerFor(connection, key).reload();
}
