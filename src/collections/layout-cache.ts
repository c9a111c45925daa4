import { LRUCache } from 'lru-cache';
import { hasCode } from '../errors';
import { restsOnPlain } from '../layout/manifest';
import { type Layout, StoredKey } from '../layout/stored-key';
import { noteLayout } from '../protocol/listing';
import { loadForCalls } from '../protocol/upkeep';
import type { Bytes } from '../redis/bytes';
import { perDatabase } from '../redis/client-state';
import type { Connection } from '../redis/connection';
import { type Creation, recreationOf } from './creation';

const MAX_CACHED_KEYS = 10_000;
const REFRESH_MS = 1000;
/** No call goes by a layout that was asked for longer than this before the call was made. */
export const LEASE_MS = 2000;

/** Where a client takes a key to be. Null is the user's own key, whose fence refuses if that is wrong. */
export type Whereabouts = Layout | null;

/** In place of a key's whereabouts, while its layout has to be loaded first. */
export const NOT_LOADED = Symbol('not loaded');
export type NotLoaded = typeof NOT_LOADED;

export function whereaboutsIn(layout: Layout): Whereabouts {
  return restsOnPlain(layout.manifest) ? null : layout;
}

/** A layout is kept for as long as it is alike, so its `ttl` says only whether the key had one. */
function isAlike(one: Layout | undefined, other: Layout | undefined): boolean {
  return one?.stored === other?.stored && !one?.ttl === !other?.ttl;
}

// With `max`, the cache would take room for all its entries at once, for each client of the proxy.
const trackersOf = perDatabase(
  () => new LRUCache<Bytes, LayoutTracker>({ maxSize: MAX_CACHED_KEYS, sizeCalculation: () => 1 }),
);

/**
 * What one client knows of a key that is not plain. Shards refuse a layout that a move has replaced, but they cannot
 * know that the key has expired. So a cached layout is a lease: it ends after LEASE_MS, or with the key's TTL.
 */
class LayoutTracker {
  /** Set while the key does not exist, and was sharded. */
  recreation: (Creation & { readonly type: string }) | undefined;
  private layout: Layout | undefined;
  private leaseEndsAt = -Infinity;
  private askedAt = -Infinity;
  private socketsSeen = 0;
  private loadsSent = 0;
  private newestAnswered = 0;
  private unsent: Promise<Layout> | undefined;
  private isDamaged = false;

  constructor(
    private readonly key: StoredKey,
    private readonly trackers: LRUCache<Bytes, LayoutTracker>,
  ) {}

  /** Starts a refresh beside the caller's command when one is due. */
  peek(calledAt?: number): Whereabouts | NotLoaded {
    const { layout } = this;
    if (this.isDamaged) return NOT_LOADED;
    if (!layout && !this.recreation) return null;
    const now = performance.now();
    if (layout && (calledAt ?? now) > this.leaseEndsAt) return NOT_LOADED;
    if (now - this.askedAt > REFRESH_MS || this.socketsSeen !== this.key.connection.socketsSeen) {
      this.fetch(true).catch(() => undefined);
    }
    return layout ?? null;
  }

  /** A layout from a request that is sent after this call. Callers in one tick share it. */
  reload(): Promise<Layout> {
    return (this.unsent ??= new Promise<void>((resolve) => process.nextTick(resolve)).then(() => {
      this.unsent = undefined;
      return this.fetch(false);
    }));
  }

  private async fetch(impatient: boolean): Promise<Layout> {
    const { connection } = this.key;
    const number = ++this.loadsSent;
    const askedAt = (this.askedAt = performance.now());
    this.socketsSeen = connection.socketsSeen;
    try {
      const layout = await loadForCalls(this.key, { impatient });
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

  private keep(number: number, layout: Layout | undefined): void {
    if (number < this.newestAnswered) return;
    this.newestAnswered = number;
    this.isDamaged = !layout;
    const sharded = (layout && whereaboutsIn(layout)) ?? undefined;
    if (!isAlike(sharded, this.layout)) this.layout = sharded;
    if (layout) void noteLayout(layout);
    this.recreation = layout && recreationOf(layout);
    const { trackers, key } = this;
    if (this.layout || this.isDamaged || this.recreation) trackers.set(key.name, this);
    else if (number === this.loadsSent && trackers.peek(key.name) === this) trackers.delete(key.name);
  }
}

function trackerFor(connection: Connection, key: Bytes): LayoutTracker {
  const trackers = trackersOf(connection);
  let tracker = trackers.get(key);
  if (!tracker) trackers.set(key, (tracker = new LayoutTracker(new StoredKey(connection, key), trackers)));
  return tracker;
}

/**
 * A key counts as plain until it has refused a call. After NOT_LOADED, `reloadLayout` is due. A call that has
 * waited for that gives the time at which it began to, or a server slower than the lease would never be called.
 */
export function peekLayout(connection: Connection, key: Bytes, calledAt?: number): Whereabouts | NotLoaded {
  const trackers = trackersOf(connection);
  const tracker = trackers.size > 0 && trackers.get(key);
  return tracker ? tracker.peek(calledAt) : null;
}

/** How to make a key again that this client has seen deleted. */
export function rememberedCreation(connection: Connection, key: Bytes, type: string): Creation | undefined {
  const trackers = trackersOf(connection);
  const recreation = trackers.size > 0 ? trackers.peek(key)?.recreation : undefined;
  return recreation?.type === type ? recreation : undefined;
}

export function reloadLayout(connection: Connection, key: Bytes): Promise<Layout> {
  return trackerFor(connection, key).reload();
}
