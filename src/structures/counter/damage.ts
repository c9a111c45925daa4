import { KeyshardError } from '../../errors';
import type { KeyNames } from '../../layout/names';
import { formatCount } from '../../quantities';
import type { Connection } from '../../redis/connection';
import { fanOutOver } from '../../redis/fan-out';
import { quoted } from '../../redis/quoting';
import { type Bucket, bucketsOf } from './buckets';
import { strayMarker } from './failures';
import * as scripts from './scripts';
import { type CounterRecord, type CounterState, readState } from './state';

/**
 * Whether a bucket is known to be lost. A bucket has two halves: its stock and its account.
 *
 * - The first bucket gets both when the counter is spread, so it is lost if either is missing.
 * - Any other gets both with its first share. With neither it may just be unused, so it is lost only if one is left.
 * - Another bucket that was inherited from 0.1.0 or 0.2.0 may always have lacked a half, so it never counts as lost.
 */
async function isLost(connection: Connection, life: CounterRecord, bucket: Bucket): Promise<boolean> {
  const { index, slot, key, account, lifeId } = bucket;
  const halves = Number(await connection.run(scripts.countHalves, slot, [key, account], [lifeId]));
  if (index === 0) return halves < 2;
  return halves === 1 && !life.inherits;
}

function lostBuckets({ key }: KeyNames, lost: Bucket[], buckets: Bucket[]): KeyshardError {
  const count = `at least ${formatCount(lost.length)} of its ${formatCount(buckets.length)} buckets`;
  return new KeyshardError(
    'LAYOUT_DAMAGED',
    `${quoted(key)} is damaged: it has lost ${count}, such as ${quoted(lost[0]!.key)}. SET the key to the right count, or DEL it.`,
  );
}

/**
 * Rejects with LAYOUT_DAMAGED if a counter is known to have lost a bucket or its record. One that was made with
 * `cache: true` is not checked, since its keys may be evicted.
 */
export async function assertCounterWhole(
  connection: Connection,
  names: KeyNames,
  { marker, life, atKey, stored }: CounterState,
): Promise<void> {
  if (!marker || marker.cache) return;
  if (!life) throw strayMarker(names);
  const buckets = bucketsOf(names, life);
  const areLost = await fanOutOver(buckets, (bucket) => isLost(connection, life, bucket));
  const lost = buckets.filter(({ index }) => areLost[index]);
  if (lost.length === 0) return;
  // The counter may have ended meanwhile, and its buckets been freed.
  const latest = await readState(connection, names);
  if (latest.atKey === atKey && latest.stored === stored) throw lostBuckets(names, lost, buckets);
}
