import type { Bytes } from '../redis/bytes';
import { hashTag, slotOf, tagFor } from '../redis/slots';
import { shardSlot } from './routing';

export interface ShardAddress {
  readonly slot: number;
  readonly data: Bytes;
}

export interface ShardKeys extends ShardAddress {
  readonly gate: Bytes;
  readonly frozen: Bytes;
  readonly touched: Bytes;
  readonly count: Bytes;
}

export interface ShardSet {
  readonly id: string;
  readonly shards: number;
}

/** The names of the keys that keyshard keeps for one user key. They are stored format: see docs/format.md. */
export class KeyNames {
  readonly slot: number;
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

  get progress(): Bytes {
    return this.companion('progress');
  }

  /** Two markers, or "a" with an inserted tag {7} would share names with the user's own key "a{7}". */
  companion(suffix: string, slot = this.slot): Bytes {
    if (this.isTagged && slot === this.slot) return `${this.key}:kso:${suffix}` as Bytes;
    return `${this.head}{${tagFor(slot)}}${this.tail}:ks:${suffix}` as Bytes;
  }

  shard({ id, shards }: ShardSet, index: number): ShardAddress {
    const slot = shardSlot(this.slot, shards, index);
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
  const at = Math.max(name.lastIndexOf(':ks:'), name.lastIndexOf(':kso:'));
  if (at < 0) return undefined;
  const suffix = name.slice(name.indexOf(':', at + 1) + 1);
  const stem = name.slice(0, at);
  const key = (name.startsWith(':kso:', at) ? stem : stem.replace(/\{\d+\}/, '')) as Bytes;
  const isOurs = /^[\w:.-]+$/.test(suffix) && new KeyNames(key).companion(suffix, slotOf(name)) === name;
  return isOurs ? { key, suffix } : undefined;
}
