import { LRUCache } from 'lru-cache';
import { jittered, type Tuning } from './options';
import type { Stored } from './stored';

export interface LocalValue<T> {
  readonly stored: Stored;
  /** The decoded value, which all readers share. Undefined if it cannot be frozen, and each must decode its own. */
  readonly frozen: Promise<T | null> | undefined;
}

/** One local copy. Its times are on the clock of performance.now(). */
export interface LocalEntry<T> extends LocalValue<T> {
  readonly id: string;
  /** Until then it answers reads. */
  freshUntil: number;
  /** Until then it may stand in for a read that fails. */
  readonly staleUntil: number;
  /** The hits that the telemetry has yet to collect. */
  hits: number;
}

/** Freezes plain data. False if it contains something, such as a Date or a Buffer, that could still be changed. */
export function deepFreeze(value: unknown): boolean {
  if (typeof value !== 'object' || value === null) return true;
  const prototype: unknown = Object.getPrototypeOf(value);
  if (prototype !== Object.prototype && prototype !== Array.prototype && prototype !== null) return false;
  return Object.values(Object.freeze(value)).every(deepFreeze);
}

/** This process's copies. One that is no longer fresh is used only to stand in for a read that fails. */
export class LocalTier<T> {
  readonly entries: LRUCache<string, LocalEntry<T>>;
  /** The entries with hits that the telemetry has yet to collect. */
  readonly entriesHit: LocalEntry<T>[] = [];

  constructor(private readonly tuning: Tuning) {
    // Each entry counts as at least this size, so `maxSize` bounds their number too. The LRU's own `max` option is not
    // used, since it would allocate all its room up front.
    const smallest = Math.max(1, Math.floor(tuning.maxLocalBytes / tuning.maxLocalEntries));
    const maxSize = Math.min(tuning.maxLocalBytes, smallest * tuning.maxLocalEntries);
    this.entries = new LRUCache({
      maxSize,
      sizeCalculation: ({ id, stored }) => Math.max(smallest, id.length + stored.length),
    });
  }

  /** `entryUntil` is when the entry in Redis ends. A copy that is not fresh is kept only as the last good value. */
  put(
    id: string,
    { stored, frozen }: LocalValue<T>,
    { entryUntil, isFresh }: { entryUntil: number; isFresh: boolean },
  ): void {
    const { localTtlMs, staleIfErrorMs } = this.tuning;
    const answersReads = isFresh && localTtlMs > 0;
    if (!answersReads && staleIfErrorMs === 0) return;
    const now = performance.now();
    const freshUntil = isFresh ? Math.min(entryUntil, now + jittered(localTtlMs)) : 0;
    this.entries.set(id, {
      id,
      stored,
      frozen,
      freshUntil,
      staleUntil: Math.max(now, freshUntil) + staleIfErrorMs,
      hits: 0,
    });
  }

  lastGood(id: string): LocalEntry<T> | undefined {
    const entry = this.entries.peek(id);
    if (!entry || this.tuning.staleIfErrorMs === 0) return undefined;
    return performance.now() < entry.staleUntil ? entry : undefined;
  }

  forget(id: string): void {
    this.entries.delete(id);
  }

  expireAll(): void {
    if (this.tuning.staleIfErrorMs === 0) this.entries.clear();
    for (const entry of this.entries.values()) entry.freshUntil = 0;
  }
}
