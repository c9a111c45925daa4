import { KeyNames } from '../layout/names';
import { type Bytes, toBytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';

export interface Place {
  readonly slot: number;
  readonly key: Bytes;
}

export const ROUTES_SUFFIX = 'cache.routes';
export const READS_SUFFIX = 'cache.reads';

/**
 * The names of one cache's keys and channel. An id's keys start with `<name>:<id>`, but none is exactly that key, which
 * the application may be using.
 */
export class CacheKeys {
  readonly channel: Bytes;
  /** Makes the names of the keys that belong to the whole cache, and not to one id. */
  readonly common: KeyNames;
  /** An entry's suffix. It has the length of the cache's name, to tell "a" with the id "b:c" from "a:b" with "c". */
  private readonly entrySuffix: string;

  constructor(connection: Connection, name: Bytes) {
    this.common = new KeyNames(`${name}:` as Bytes);
    this.entrySuffix = `cache.${name.length}`;
    this.channel = `keyshard:cache:${connection.database}:${name}` as Bytes;
  }

  get slot(): number {
    return this.common.slot;
  }

  /** The route table, then the read counts of all processes for this second and for the last. */
  get routing(): Bytes[] {
    return [ROUTES_SUFFIX, 'cache.counting', READS_SUFFIX].map((suffix) => this.common.companion(suffix));
  }

  /** The count of this second's reads on the node that owns `slot`. */
  limit(slot: number): Bytes {
    return this.common.companion('cache.limit', slot);
  }

  entry(id: string): Place {
    const names = this.namesOf(id);
    return { slot: names.slot, key: names.companion(this.entrySuffix) };
  }

  replica(id: string, slot: number): Place {
    return { slot, key: this.namesOf(id).companion(`${this.entrySuffix}.replica`, slot) };
  }

  private namesOf(id: string): KeyNames {
    return new KeyNames((this.common.key + toBytes(id)) as Bytes);
  }
}
