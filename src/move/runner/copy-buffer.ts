import { BATCH_BYTES } from '../../redis/batches';
import type { Bytes } from '../../redis/bytes';

export interface Batch {
  readonly shard: number;
  readonly fields: Bytes[];
  readonly values: Bytes[];
  bytes: number;
}

// An element is stored as three 32-bit numbers, then its field and its value. These are the offsets of each.
const NEXT_OF_SHARD = 0;
const FIELD_LENGTH = 4;
const VALUE_LENGTH = 8;
const CONTENT = 12;
/** Ends a shard's list. */
const NONE = -1;

/**
 * Elements that wait for their target shards. They are kept in one Buffer, as a linked list per shard. Kept as strings,
 * they would double the runner's memory, and its garbage collection would take two cores.
 */
export class CopyBuffer {
  elements = 0;
  bytes = 0;
  private store = Buffer.alloc(0);
  /** For each shard, where in `store` its first element is. */
  private readonly heads: Int32Array;

  constructor(shards: number) {
    this.heads = new Int32Array(shards).fill(NONE);
  }

  add(shard: number, field: Bytes, value: Bytes): void {
    const at = this.bytes;
    const end = at + CONTENT + field.length + value.length;
    if (end > this.store.length) {
      const capacity = Math.ceil(end * 1.25) + 65_536;
      this.store = Buffer.concat([this.store], capacity);
    }
    const { store, heads } = this;
    store.writeInt32LE(heads[shard]!, at + NEXT_OF_SHARD);
    store.writeInt32LE(field.length, at + FIELD_LENGTH);
    store.writeInt32LE(value.length, at + VALUE_LENGTH);
    store.write(field + value, at + CONTENT, 'latin1');
    heads[shard] = at;
    this.bytes = end;
    this.elements++;
  }

  /** Empties it, shard by shard. An element over the byte limit travels alone. */
  *takeBatches(maxElements: () => number): Generator<Batch> {
    const { heads } = this;
    for (let shard = 0; shard < heads.length; shard++) {
      while (heads[shard] !== NONE) yield this.takeBatch(shard, maxElements());
    }
    this.elements = 0;
    this.bytes = 0;
  }

  private takeBatch(shard: number, maxElements: number): Batch {
    const { store, heads } = this;
    const batch: Batch = { shard, fields: [], values: [], bytes: 0 };
    let at = heads[shard]!;
    while (at !== NONE && batch.fields.length < maxElements) {
      const fieldStart = at + CONTENT;
      const valueStart = fieldStart + store.readInt32LE(at + FIELD_LENGTH);
      const end = valueStart + store.readInt32LE(at + VALUE_LENGTH);
      if (batch.bytes > 0 && batch.bytes + end - at > BATCH_BYTES) break;
      batch.fields.push(store.toString('latin1', fieldStart, valueStart) as Bytes);
      batch.values.push(store.toString('latin1', valueStart, end) as Bytes);
      batch.bytes += end - at;
      at = store.readInt32LE(at + NEXT_OF_SHARD);
    }
    heads[shard] = at;
    return batch;
  }
}
