import { setTimeout as sleep } from 'node:timers/promises';
import { LRUCache } from 'lru-cache';
import { hasCode } from '../errors';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { isSlotMigrating } from '../redis/failures';
import { restsOnPlain } from './manifest';
import { type Layout, StoredKey } from './stored-key';

const MAX_CACHED_KEYS = 10_000;
const REFRESH_MS = 1000;
const IDLE_MS = 2000;
const IDLE_WAIT_MS = 100;

/** What one client knows of one key. A stale layout is safe to try: Redis refuses what it must not apply. */
export class LayoutTracker {
  private layout: Layout | undefined;
  private askedAt = -Infinity;
  private socketsSeen = 0;
  private loadsSent = 0;
  private newestAnswered = 0;
  private unsent: Promise<Layout> | undefined;
  private awaited: Promise<Layout> | undefined;

  constructor(
    readonly key: StoredKey,
    readonly database: number,
  ) {}

  /** The layout to use now, if there is one. Starts a refresh beside the caller's command when one is due. */
  peek(mayCreate = false): Layout | undefined {
    const { layout } = this;
    if (!layout || this.awaited) return undefined;
    const age = performance.now() - this.askedAt;
    // No fence survives a flush, so after a long rest a sharded layout may name shards that nobody reads.
    // And a plain key may be gone, which matters to a caller that would create it sharded.
    if (age > IDLE_MS && (mayCreate || !restsOnPlain(layout.manifest))) return undefined;
    if (age > REFRESH_MS || this.socketsSeen !== this.key.connection.socketsSeen)
      this.fetch(true).catch(() => undefined);
    return layout;
  }

  /** For when `peek` has nothing. Callers share one request, and so go on in the order they came. */
  load(): Promise<Layout> {
    // A request that ioredis dropped may never settle, so an old one is not joined.
    if (this.awaited && performance.now() - this.askedAt < REFRESH_MS) return this.awaited;
    const cached = this.layout;
    const request = this.fetch(true);
    const load = (
      cached ? this.orCached(request, cached) : request.catch((error: unknown) => this.assumePlain(error))
    ).finally(() => {
      if (this.awaited === load) this.awaited = undefined;
    });
    return (this.awaited = load);
  }

  /** A layout from a request that is sent after this call. Callers in one tick share it. */
  reload(): Promise<Layout> {
    return (this.unsent ??= new Promise<void>((resolve) => process.nextTick(resolve)).then(() => {
      this.unsent = undefined;
      return this.fetch(false);
    }));
  }

  /** The manifest's node may be down while the shards' nodes are not. */
  private orCached(request: Promise<Layout>, cached: Layout): Promise<Layout> {
    const answered = request.catch((error: unknown) => {
      if (this.layout) return this.layout;
      throw error;
    });
    return Promise.race([answered, sleep(IDLE_WAIT_MS, cached, { ref: false })]);
  }

  private async fetch(impatient: boolean): Promise<Layout> {
    const { connection } = this.key;
    const number = ++this.loadsSent;
    this.askedAt = performance.now();
    this.socketsSeen = connection.socketsSeen;
    try {
      const layout = await this.key.load({ impatient });
      this.socketsSeen = connection.socketsSeen;
      return this.keep(number, layout);
    } catch (error) {
      if (hasCode(error, 'LAYOUT_DAMAGED', 'NEWER_FORMAT')) this.keep(number, undefined);
      throw error;
    }
  }

  private keep<Kept extends Layout | undefined>(number: number, layout: Kept): Kept {
    if (number > this.newestAnswered) [this.newestAnswered, this.layout] = [number, layout];
    return layout;
  }

  /** A plain key must keep working through a rebalance; if it is not plain, its fence refuses. */
  private async assumePlain(error: unknown): Promise<Layout> {
    if (!isSlotMigrating(error)) throw error;
    const { key } = this;
    const keyType = await key.connection.call<Bytes>('TYPE', key.name);
    if (keyType === 'string') return this.reload();
    return (this.layout ??= { key, manifest: key.neverMoved, stored: NO_BYTES, keyType });
  }
}

const caches = new WeakMap<Connection, LRUCache<Bytes, LayoutTracker>>();

export function trackerFor(connection: Connection, key: Bytes): LayoutTracker {
  let cache = caches.get(connection);
  if (!cache) caches.set(connection, (cache = new LRUCache({ max: MAX_CACHED_KEYS })));
  const { database } = connection;
  let tracker = cache.get(key);
  if (tracker?.database !== database) {
    cache.set(key, (tracker = new LayoutTracker(new StoredKey(connection, key), database)));
  }
  return tracker;
}
