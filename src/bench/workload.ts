import { invalidArgument, wholeNumber } from '../arguments';
import { ObservedCollection } from '../collections/observed';
import type { Element } from '../collections/placement';
import { KeyshardError } from '../errors';
import { StoredKey } from '../layout/stored-key';
import type { Shape } from '../move/plan/memory-model';
import { missingKey, typeOfLayout } from '../move/plan/plan';
import { surveyShape } from '../move/plan/survey';
import { HASH } from '../protocol/collection-types';
import type { Bytes } from '../redis/bytes';
import type { RedisClient } from '../redis/client';

const MAX_BENCH_SIZE = 50_000_000;
const MAX_VALUE_BYTES = 1_000_000;
const DEFAULT_VALUE_BYTES = 55;
/** Without a key to imitate, the fields are ids of this length. */
const DEFAULT_FIELD = '10000000' as Bytes;

export interface WorkloadOptions {
  /** How many fields. With `like`, the default is that key's length. */
  size?: number;
  /** A hash whose fields and values are sampled, and imitated. */
  like?: string | Buffer;
  /** The size of each value. It cannot be combined with `like`. Default 55. */
  valueBytes?: number;
}

/** The fields and values of a hash of any size, made on demand from a sample. */
export class Workload {
  private readonly digits: number;

  private constructor(
    readonly size: number,
    private readonly sample: readonly Element[],
  ) {
    this.digits = String(size - 1).length;
  }

  static async from(client: RedisClient, { size, like, valueBytes }: WorkloadOptions): Promise<Workload> {
    if (size !== undefined) wholeNumber('size', size, 1, MAX_BENCH_SIZE);
    if (like === undefined) {
      if (size === undefined) throw invalidArgument('Give a size, or a key to imitate with --like.');
      const length = wholeNumber('valueBytes', valueBytes ?? DEFAULT_VALUE_BYTES, 0, MAX_VALUE_BYTES);
      return new Workload(size, [[DEFAULT_FIELD, 'v'.repeat(length) as Bytes]]);
    }
    if (valueBytes !== undefined) {
      throw invalidArgument('--like takes its values from the key, so it cannot go with --value-bytes.');
    }
    const key = StoredKey.of(client, like);
    if (typeOfLayout(await key.load()) !== HASH) {
      throw new KeyshardError('WRONG_TYPE', `${key.label} is not a hash, and only a hash can be imitated.`);
    }
    const { elements, sample } = await surveyShape(new ObservedCollection(key.connection, key.name, HASH));
    if (sample.length === 0) throw missingKey(key);
    return new Workload(wholeNumber('size', size ?? elements, 1, MAX_BENCH_SIZE), sample);
  }

  /**
   * The field with this index: a sampled field whose last characters are replaced by `index`. That makes it unique, and
   * keeps it about as long as the sample, and numeric if the sample was.
   */
  fieldAt(index: number): Bytes {
    const [field] = this.sample[index % this.sample.length]!;
    // At least one character comes first, since a number that began with zeros would be stored as text.
    const start = field.slice(0, Math.max(1, field.length - this.digits)) || '1';
    return (start + String(index).padStart(this.digits, '0')) as Bytes;
  }

  valueAt(index: number): Bytes {
    return this.sample[index % this.sample.length]![1];
  }

  /** What the memory forecast needs to know of the hash. */
  shape(keyBytes: number): Shape {
    const sample = this.sample.map((_, index): Element => [
      this.fieldAt(index % this.size),
      this.valueAt(index % this.size),
    ]);
    return { type: 'hash', elements: this.size, keyBytes, sample };
  }
}
