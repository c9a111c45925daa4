import type { Bytes } from '../redis/bytes';
import { hashTag, slotOf, tagFor } from '../redis/slots';
import { shardSlot } from './routing';

export interface ShardAddress {
  readonly slot: number;
  /** The key that has the shard's elements. */
  readonly data: Bytes;
}

/** A shard's data key, and the keys beside it in the same slot. docs/format.md says what each contains. */
export interface ShardKeys extends ShardAddress {
  readonly gate: Bytes;
  readonly frozen: Bytes;
  readonly touched: Bytes;
  readonly count: Bytes;
}

/** As much of a generation as the names of its shards depend on. */
export interface ShardSet {
  readonly id: string;
  readonly shards: number;
  /** All its shards are in the key's own slot. Otherwise they are spread over all slots. */
  readonly together?: true;
}

/** The names of the keys that keyshard keeps for one user key. They are stored format: see docs/format.md. */
export class KeyNames {
  readonly slot: number;
  /** The key is cut in two at its first brace. A tag goes in between, since Redis heeds only the first one. */
  private readonly head: string;
  private readonly tail: string;
  private readonly isTagged: boolean;

  constructor(readonly key: Bytes) {
    const brace = key.includes('{') ? key.indexOf('{') : key.length;
    this.slot = slotOf(key);
    this.head = key.slice(0, brace);
    this.tail = key.slice(brace);
    this.isTagged = hashTag(key) !== undefined;
  }

  get manifest(): Bytes {
    return this.companion('manifest');
  }

  /** Nothing is ever stored here. Reading it gives Redis's own reply for a key that does not exist. */
  get absent(): Bytes {
    return this.companion('absent');
  }

  /** A key that exists only while a script runs. */
  get scratch(): Bytes {
    return this.companion('scratch');
  }

  /** The hash that records the calls which the key could not take since it was split. */
  get refused(): Bytes {
    return this.companion('refused');
  }

  /** The set of names that the key may have been renamed to during a move in place. */
  get renamed(): Bytes {
    return this.companion('renamed');
  }

  get progress(): Bytes {
    return this.companion('progress');
  }

  /**
   * The name of one of keyshard's own keys for this user key, in `slot`. It is marked :kso: if the user's own tag
   * puts it there, and :ks: if a tag had to be inserted. With one mark for both, the key "a" with an inserted tag {7}
   * would share names with the user's key "a{7}".
   */
  companion(suffix: string, slot = this.slot): Bytes {
    if (this.isTagged && slot === this.slot) return `${this.key}:kso:${suffix}` as Bytes;
    return `${this.head}{${tagFor(slot)}}${this.tail}:ks:${suffix}` as Bytes;
  }

  /**
   * What the names of a generation's shards start with, if they are in the key's own slot. The shard's index follows
   * it.
   */
  prefixOf({ id }: ShardSet): Bytes {
    return this.companion(`${id}:`);
  }

  shard({ id, shards, together }: ShardSet, index: number): ShardAddress {
    const slot = together ? this.slot : shardSlot(this.slot, shards, index);
    return { slot, data: this.companion(`${id}:${index}`, slot) };
  }

  /** The data key of each shard of a generation, in the order of the shards. */
  dataKeys(generation: ShardSet): Bytes[] {
    return Array.from({ length: generation.shards }, (_, index) => this.shard(generation, index).data);
  }

  shardKeys(generation: ShardSet, index: number): ShardKeys {
    const { slot, data } = this.shard(generation, index);
    return {
      slot,
      data,
      gate: `${data}:gate` as Bytes,
      frozen: `${data}:frozen` as Bytes,
      touched: `${data}:touched` as Bytes,
      count: `${data}:count` as Bytes,
    };
  }
}

/** The inverse of `KeyNames.companion`; undefined for a name that keyshard did not make. */
export function parseCompanion(name: Bytes): { key: Bytes; suffix: string } | undefined {
  const markAt = Math.max(name.lastIndexOf(':ks:'), name.lastIndexOf(':kso:'));
  if (markAt < 0) return undefined;
  const hasOwnTag = name.startsWith(':kso:', markAt);
  const mark = hasOwnTag ? ':kso:' : ':ks:';
  const stem = name.slice(0, markAt);
  const suffix = name.slice(markAt + mark.length);
  const key = (hasOwnTag ? stem : stem.replace(/\{\d+\}/, '')) as Bytes;
  // A user's key may contain a mark too, so the name counts only if keyshard would make exactly this one.
  const isOurs = /^[\w:.-]+$/.test(suffix) && new KeyNames(key).companion(suffix, slotOf(name)) === name;
  return isOurs ? { key, suffix } : undefined;
}
