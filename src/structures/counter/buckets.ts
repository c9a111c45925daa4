import type { KeyNames } from '../../layout/names';
import { hashField } from '../../layout/routing';
import { type Bytes, NO_BYTES } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { owns, primaries, slotOn } from '../../redis/nodes';
import { bucketKey, type CounterRecord, inheritsBuckets, KEY_IS_BUCKET } from './state';

export interface Bucket {
  readonly index: number;
  readonly slot: number;
  /** Holds its stock, as an integer. */
  readonly key: Bytes;
  /** A hash with the id of the bucket's life, what was taken from it, and its transfers. */
  readonly ledger: Bytes;
  /** How a script tells that the bucket is this life's: the life's id, then the id to assume where there is none. */
  readonly owner: readonly [id: Bytes, idIfNone: Bytes];
}

/** The first bucket of format 2, and the first bucket's ledger. */
export function firstBucketKeys(names: KeyNames): [key: Bytes, ledger: Bytes] {
  return [names.companion('bucket.0'), names.companion('inbox')];
}

/** The names do not depend on the life, so that a take can guess them while the key's node is down. */
export function bucketsOf(names: KeyNames, record: CounterRecord): Bucket[] {
  const id = (record.id ?? '') as Bytes;
  const isOld = record.format === KEY_IS_BUCKET;
  const idIfNone = inheritsBuckets(record) ? id : NO_BYTES;
  return record.slots.map((slot, index): Bucket => {
    if (index === 0) {
      const [key, ledger] = firstBucketKeys(names);
      return { index, slot, key: isOld ? names.key : key, ledger, owner: [id, NO_BYTES] };
    }
    const key = bucketKey(names, index, slot);
    const ledger = names.companion(`outbox.${index}`, slot);
    return { index, slot, key, ledger, owner: [id, idIfNone] };
  });
}

/** The set of those who are about to open a bucket. See `openBucket`. */
export function claimsKey(names: KeyNames, { index, slot }: Bucket): Bytes {
  return names.companion(`claims.${index}`, slot);
}

/** Deals buckets to the primaries in turn. All clients that see the same cluster choose alike. */
export async function dealBucketSlots(
  connection: Connection,
  names: KeyNames,
  count?: number,
): Promise<number[]> {
  const nodes = await primaries(connection);
  const home = Math.max(
    0,
    nodes.findIndex((node) => owns(node, names.slot)),
  );
  return Array.from({ length: count ?? nodes.length }, (_, index) =>
    index === 0
      ? names.slot
      : slotOn(nodes[(home + index) % nodes.length]!, hashField(names.key) + index * 7919),
  );
}
