import { type Bytes, toBytes } from '../redis/bytes';
import { quoted } from '../redis/quoting';
import type { Codec } from '../structures/codecs';
import { Values } from '../structures/values';
import { JSON_WITH_DATES } from './json-with-dates';
import type { HotCacheOptions } from './options';
import type { Loader } from './source';
import { NOT_FOUND, type Stored, VALUE_MARK } from './stored';

/** Turns the user's values, "not found" included, into entries and back. */
export class EntryCodec<T> implements Loader {
  private readonly values: Values<T>;

  constructor(
    private readonly cacheName: Bytes,
    private readonly options: HotCacheOptions<T>,
  ) {
    this.values = new Values(options.codec ?? (JSON_WITH_DATES as Codec<T>), cacheName);
  }

  keyOf(id: string): Bytes {
    return `${this.cacheName}:${toBytes(id)}` as Bytes;
  }

  labelOf(id: string): string {
    return quoted(this.keyOf(id));
  }

  async load(id: string, signal: AbortSignal): Promise<Stored | Error> {
    const { load } = this.options;
    if (load) return this.encode(id, await load(id, { signal }));
    const loaded = await this.loadMany([id], signal);
    return loaded.get(id)!;
  }

  async loadMany(ids: string[], signal: AbortSignal): Promise<Map<string, Stored | Error>> {
    const loaded = await this.options.loadMany!([...ids], { signal });
    if (!(loaded instanceof Map)) throw new Error('loadMany must give a Map from ids to values');
    // The ids went out as text, but a database gives them back as numbers.
    const byText = new Map(Array.from(loaded as Map<unknown, T>, ([id, value]) => [String(id), value]));
    const entries = ids.map(async (id) => {
      const storedOrError = await this.encode(id, byText.get(id)).catch((error: Error) => error);
      return [id, storedOrError] as const;
    });
    return new Map(await Promise.all(entries));
  }

  async encode(id: string, value: T | null | undefined): Promise<Stored> {
    if (value === null || value === undefined) return NOT_FOUND;
    const encoded = await this.values.encode(value, toBytes(id));
    return (VALUE_MARK + encoded) as Stored;
  }

  async decode(id: string, stored: Stored): Promise<T | null> {
    if (stored === NOT_FOUND) return null;
    return this.values.decode(stored.slice(VALUE_MARK.length) as Bytes, toBytes(id));
  }
}
