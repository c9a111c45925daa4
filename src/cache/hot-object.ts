import { invalidArgument, onlyKnownOptions, wholeNumber } from '../arguments';
import { hasCode } from '../errors';
import { toText } from '../redis/bytes';
import type { Partition } from '../structures/object/partition';
import type { Field, Id, NumericField, PartsOf, SplitObject } from '../structures/object/split-object';
import { HotCache } from './hot-cache';
import type { Tuning } from './options';

export interface HotObjectOptions<Part extends string> extends Partial<Omit<Tuning, 'ttlMs'>> {
  /** For each part that may lag, by how much at most. A part that is not named is always read from the primary. */
  staleMs: Partial<Record<Part | 'hot' | 'cold', number>>;
}

/** A SplitObject behind a HotCache for each part that may lag. Writes through it reach every process at once. */
export class HotObject<T extends object, Hot extends Field<T>, Parts extends PartsOf<T>> {
  private readonly partition: Partition;
  private readonly caches = new Map<string, HotCache<object>>();
  private readonly writes = new Set<Promise<unknown>>();

  constructor(
    private readonly objects: SplitObject<T, Hot, Parts>,
    { staleMs, ...tuning }: NoInfer<HotObjectOptions<keyof Parts & string>>,
  ) {
    if (!objects?.layout) throw invalidArgument('The first argument of HotObject must be a SplitObject.');
    const { client, prefix, partition } = objects.layout;
    this.partition = partition;
    onlyKnownOptions('staleMs', staleMs, partition.parts);
    for (const [part, ttlMs] of Object.entries(staleMs)) {
      wholeNumber(`staleMs.${part}`, ttlMs, 0);
      if (ttlMs === 0) continue;
      const load = (id: string): Promise<object | null> => objects.getRawPart(id, part);
      this.caches.set(
        part,
        new HotCache<object>(client, `${toText(prefix)}:${part}`, { ...tuning, ttlMs, load }),
      );
    }
  }

  /** The whole object. Each part lags by itself, so they may be of different ages. */
  async get(id: Id): Promise<T | null> {
    const parts = await Promise.all(this.partition.parts.map((part) => this.read<object>(id, part)));
    return parts.includes(null) ? null : this.objects.assemble(id, parts as object[]);
  }

  getHot(id: Id): Promise<Pick<T, Hot> | null> {
    return this.read(id, 'hot');
  }

  getPart<Name extends keyof Parts & string>(
    id: Id,
    part: Name,
  ): Promise<Pick<T, Parts[Name]['fields'][number]> | null> {
    return this.read(id, part);
  }

  set(id: Id, value: T, options?: { ttlMs?: number }): Promise<void> {
    return this.writing(id, this.objects.set(id, value, options));
  }

  update(id: Id, patch: Partial<T>): Promise<void> {
    return this.writing(id, this.objects.update(id, patch), Object.keys(patch ?? {}));
  }

  increment(id: Id, field: NumericField<T>, amount?: number, options?: { floor?: number }): Promise<number> {
    return this.writing(id, this.objects.increment(id, field, amount, options), [field]);
  }

  delete(id: Id): Promise<boolean> {
    return this.writing(id, this.objects.delete(id));
  }

  /** The cache of a part that may lag, for its stats, pins and audit. */
  cacheOf(part: (keyof Parts & string) | 'hot' | 'cold'): HotCache<object> | undefined {
    return this.caches.get(part);
  }

  /** Closes the caches. It first waits for the writes under way, which have yet to tell the other processes. */
  async close(): Promise<void> {
    await Promise.allSettled(this.writes);
    await Promise.all(Array.from(this.caches.values(), (cache) => cache.close()));
  }

  private read<Part>(id: Id, part: string): Promise<Part | null> {
    const cache = this.caches.get(part);
    return (cache ? cache.get(id) : this.objects.getRawPart(id, part)) as Promise<Part | null>;
  }

  /** Follows a write with its invalidation, and keeps track of both for `close`. No `fields` means all of them. */
  private writing<Result>(id: Id, write: Promise<Result>, fields?: string[]): Promise<Result> {
    const tracked = this.thenInvalidate(id, write, fields).finally(() => this.writes.delete(tracked));
    this.writes.add(tracked);
    return tracked;
  }

  private async thenInvalidate<Result>(id: Id, write: Promise<Result>, fields?: string[]): Promise<Result> {
    const partsWritten = fields?.map((field) => this.partition.partOf(field)) ?? this.partition.parts;
    const touched = [...this.caches].filter(([part]) => partsWritten.includes(part));
    // A failed invalidation is ignored. If it rejected the call, the caller might repeat an increment that was applied.
    // The copies that it missed still expire within `staleMs`.
    const invalidate = (): Promise<unknown> =>
      Promise.allSettled(touched.map(([, cache]) => cache.invalidate(id)));
    try {
      const result = await write;
      await invalidate();
      return result;
    } catch (error) {
      if (hasCode(error, 'OUTCOME_UNKNOWN')) await invalidate();
      throw error;
    }
  }
}
