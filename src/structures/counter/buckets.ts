import type { KeyNames } from '../../layout/names';
import { hashField } from '../../layout/routing';
import { type Bytes, NO_BYTES } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { owns, primaries, slotOn } from '../../redis/nodes';
import { bucketKey, type CounterRecord, inheritsBuckets, KEY_IS_BUCKET } from './state';

/** One share of a counter's stock, in a slot of its own. */
export interface Bucket {
  readonly index: number;
  readonly slot: number;
  /** Holds its stock, as an integer. */
  readonly key: Bytes;
  /** A hash with the id of the bucket's life, what was taken from it, and its transfers. */
  readonly account: Bytes;
  /** The id of the life that the caller is working on. The stock counts only if the account has this id. */
  readonly lifeId: Bytes;
  /** The id to assume for an account that has none. It is `lifeId` if the life inherits buckets, and else empty. */
  readonly idIfNone: Bytes;
}

/** The first bucket of format 2, and the first bucket's account. */
export function firstBucketKeys(names: KeyNames): [key: Bytes, account: Bytes] {
  return [names.companion('bucket.0'), names.companion('inbox')];
}

/**
 * The buckets that a record lists. Their names do not depend on the life, so that a take can guess them while the key's
 * node is down.
 */
export function bucketsOf(names: KeyNames, record: CounterRecord): Bucket[] {
  const lifeId = (record.id ?? '') as Bytes;
  const idIfNone = inheritsBuckets(record) ? lifeId : NO_BYTES;
  return record.slots.map((slot, index): Bucket => {
    if (index === 0) {
      const [ownKey, account] = firstBucketKeys(names);
      const key = record.format === KEY_IS_BUCKET ? names.key : ownKey;
      return { index, slot, key, account, lifeId, idIfNone: NO_BYTES };
    }
    const key = bucketKey(names, index, slot);
    const account = names.companion(`outbox.${index}`, slot);
    return { index, slot, key, account, lifeId, idIfNone };
  });
}

/** The key of the set of clients that are about to open a bucket. See `openBucket`. */
export function claimsKey(names: KeyNames, { index, slot }: Bucket): Bytes {
  return names.companion(`claims.${index}`, slot);
}

/** A prime. It sets a counter's buckets on one node far apart among that node's slots. */
const SLOT_STRIDE = 7919;

/**
 * Chooses a slot for each bucket, going round the primaries from the key's own. By default each gets one bucket.
 * All clients that see the same cluster choose alike.
 */
export async function dealBucketSlots(
  connection: Connection,
  names: KeyNames,
  count?: number,
): Promise<number[]> {
  const nodes = await primaries(connection);
  const ownerOfKey = nodes.findIndex((node) => owns(node, names.slot));
  const firstNode = Math.max(0, ownerOfKey);
  return Array.from({ length: count ?? nodes.length }, (_, index) => {
    if (index === 0) return names.slot;
    const node = nodes[(firstNode + index) % nodes.length]!;
    return slotOn(node, hashField(names.key) + index * SLOT_STRIDE);
  });
}
