import { randomBytes } from 'node:crypto';
import { hasCode } from '../../errors';
import { type EvictionOptions, refuseEviction } from '../../layout/eviction';
import { FORMATS } from '../../layout/formats';
import { warnIfShardsAreHidden } from '../../layout/hidden-shards';
import type { KeyNames } from '../../layout/names';
import { collectorOf } from '../../protocol/collector/collector';
import { type Bytes, NO_BYTES } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import type { Connection } from '../../redis/connection';
import { fanOutOver } from '../../redis/fan-out';
import { quoted } from '../../redis/quoting';
import type { Script } from '../../redis/script';
import { type Bucket, bucketsOf, claimsKey, dealBucketSlots, firstBucketKeys } from './buckets';
import { notACounter } from './failures';
import * as lifeScripts from './life-scripts';
import { PlainCounter } from './plain-counter';
import * as bucketScripts from './scripts';
import {
  type CounterRecord,
  type CounterState,
  counterSubject,
  isDueForConversion,
  hasOldFormat,
  KEY_IS_BUCKET,
  markerText,
  nextDuty,
  readState,
  recordKey,
} from './state';
import { tally } from './tally';

// The steps that begin and end a counter's life. Each is given the state that its caller read, and does nothing if
// that has changed. So the caller reads the state again afterwards, and any number of clients may race.

export interface CreationOptions extends EvictionOptions {
  readonly buckets?: number;
}

/** How long a counter of the old form keeps it after this version first meets it. */
const GRACE_MS = 24 * 3_600_000;

export function randomId(): Bytes {
  return randomBytes(8).toString('hex') as Bytes;
}

/** Runs one of life-scripts.ts, with `next` as the record to store. False if the state had changed. */
async function swap(
  connection: Connection,
  names: KeyNames,
  state: CounterState,
  script: Script,
  next: CounterRecord | undefined,
  moreArgs: Arg[] = [],
): Promise<boolean> {
  const keys = [names.key, recordKey(names), ...firstBucketKeys(names)];
  const nextText = next ? (JSON.stringify(next) as Bytes) : NO_BYTES;
  const args = [state.atKey, state.stored, nextText, ...moreArgs];
  return Number(await connection.run(script, names.slot, keys, args)) === 1;
}

/** As `swap`, but first lists the counter in the collector's index, so that nothing is written which nobody would free. */
async function beginLife(
  connection: Connection,
  names: KeyNames,
  state: CounterState,
  script: Script,
  record: CounterRecord,
  moreArgs: Arg[] = [],
): Promise<void> {
  await collectorOf(connection).listNew(counterSubject(names), nextDuty(record, state.deadline));
  await swap(connection, names, state, script, record, moreArgs);
}

/**
 * Chooses the buckets of a key that is absent or an integer, and has no record.
 * 'unrecorded' means that nothing was written, and that the key is to be used as a plain integer.
 */
export async function createCounter(
  connection: Connection,
  names: KeyNames,
  state: CounterState,
  options: CreationOptions,
): Promise<'recorded' | 'unrecorded'> {
  // A debt in one bucket would not hold back takes from the others.
  if (state.atKey === 'integer' && (await new PlainCounter(connection, names).total()) < 0) {
    throw await notACounter(connection, names);
  }
  const slots = await dealBucketSlots(connection, names, options.buckets);
  if (options.buckets === undefined) {
    const warning = 'a new ShardedCounter gets one bucket. Pass `buckets` to spread it.';
    await warnIfShardsAreHidden(connection, names, warning);
  }
  const hasTtl = state.expiresAt !== Infinity;
  if (slots.length === 1) {
    // A key with a TTL gets no record, since the record would outlive it.
    if (hasTtl) return 'unrecorded';
    await beginLife(connection, names, state, lifeScripts.recordOneBucket, { format: KEY_IS_BUCKET, slots });
    return 'recorded';
  }
  try {
    await refuseEviction(connection, quoted(names.key), options);
  } catch (error) {
    // On a server that may evict, a key with a TTL is not an error. It stays a plain integer, which is evicted whole.
    if (hasTtl && hasCode(error, 'MAY_EVICT')) return 'unrecorded';
    throw error;
  }
  const id = randomId();
  const record = { format: FORMATS.counter, slots, id };
  const marker = markerText(names, id, options);
  await beginLife(connection, names, state, lifeScripts.spread, record, [id, marker, 0]);
  return 'recorded';
}

/** Meets a counter of the old form: gives its life an id, and starts its day of grace. Clients of 0.2.0 ignore both. */
export async function meetOldCounter(
  connection: Connection,
  names: KeyNames,
  state: CounterState,
  { cache }: CreationOptions,
): Promise<void> {
  const { slots, convertsAt = Date.now() + GRACE_MS } = state.record!;
  const id = randomId();
  const record = { format: KEY_IS_BUCKET, slots, id, convertsAt, cache };
  await beginLife(connection, names, state, lifeScripts.meet, record, [id]);
}

/** Brings a living counter of the old form to the present one. Its life goes on, and its other buckets stay. */
export async function convertOldCounter(
  connection: Connection,
  names: KeyNames,
  state: CounterState,
): Promise<void> {
  const life = state.life!;
  const id = life.id as Bytes;
  const { total, inFirstBucket, taken } = await tally(connection, names, bucketsOf(names, life));
  // 0.2.0 books nothing. All that was ever added is what is there now, and what was taken.
  const bookedElsewhere = String(BigInt(total - inFirstBucket) + taken) as Bytes;
  const record = { format: FORMATS.counter, slots: life.slots, id, inherits: true };
  const marker = markerText(names, id, life);
  await swap(connection, names, state, lifeScripts.spread, record, [id, marker, bookedElsewhere]);
}

/** Ends the life as a DEL would. False if the state had changed. */
export function removeKey(connection: Connection, names: KeyNames, state: CounterState): Promise<boolean> {
  return swap(connection, names, state, lifeScripts.removeKey, undefined);
}

/**
 * Opens a bucket for the life in `bucket.lifeId`, so that its stock counts for that life.
 *
 * A client may stall between any two commands, and must not then take the bucket from a later life. So it claims the
 * bucket, checks that its life goes on, and only then opens it. Opening or freeing a bucket voids all claims to it.
 *
 * Resolves to the life's present record, or to undefined if the life has ended. The claim may have been void, so the
 * caller still has to check that the bucket is open.
 */
export async function openBucket(
  connection: Connection,
  names: KeyNames,
  bucket: Bucket,
): Promise<CounterRecord | undefined> {
  const claims = claimsKey(names, bucket);
  const token = randomId();
  await connection.run(bucketScripts.claim, bucket.slot, [claims], [token]);
  const { life } = await readState(connection, names);
  if (!life || life.id !== bucket.lifeId) {
    await connection.call('SREM', claims, token);
    return undefined;
  }
  // The bucket is named anew, since a conversion meanwhile would have moved the first one.
  const { slot, key, account, lifeId, idIfNone } = bucketsOf(names, life)[bucket.index]!;
  const isUsersKey = key === names.key;
  const args = [lifeId, idIfNone, token, Number(isUsersKey)];
  await connection.run(bucketScripts.open, slot, [key, account, claims], args);
  return life;
}

/** An ended counter of the old form whose buckets are freed. Its record stays, so that 0.2.0 can use it again. */
export function isKeptForOldClients({ record, hasEnded }: CounterState): boolean {
  if (!record || !hasEnded || record.ended || record.id !== undefined) return false;
  return record.convertsAt !== undefined && !isDueForConversion(record);
}

/**
 * Deletes the buckets of a life that has ended. The record is marked `ended` first and removed last, so that anyone
 * can finish the job after a crash, and no new life begins meanwhile.
 */
export async function freeBuckets(
  connection: Connection,
  names: KeyNames,
  state: CounterState,
): Promise<void> {
  const record = state.record!;
  const ended: CounterRecord = { ...record, ended: true };
  if (!(await swap(connection, names, state, lifeScripts.retire, ended))) return;
  await fanOutOver(bucketsOf(names, record).slice(1), (bucket) => {
    const keys = [bucket.key, bucket.account, claimsKey(names, bucket)];
    return connection.run(bucketScripts.release, bucket.slot, keys, [bucket.lifeId]);
  });
  const { format, slots, convertsAt } = record;
  const isInGrace = hasOldFormat(record) && convertsAt !== undefined && !isDueForConversion(record);
  const kept = isInGrace ? { format, slots, convertsAt } : undefined;
  const endedState = { ...state, stored: JSON.stringify(ended) as Bytes };
  await swap(connection, names, endedState, lifeScripts.retire, kept);
}

/**
 * Frees all that a counter left, if its key is gone or replaced. It is safe beside any other call, and can be run again
 * after a crash. A caller that has just read the state passes it as `justRead`.
 *
 * Resolves to the state afterwards. That still has a record if the counter is in use, has been created anew, or is of
 * the old form and in its day of grace.
 */
export async function freeEndedCounter(
  connection: Connection,
  names: KeyNames,
  justRead?: CounterState,
): Promise<CounterState> {
  let state = justRead ?? (await readState(connection, names));
  while (state.hasEnded && !isKeptForOldClients(state)) {
    await freeBuckets(connection, names, state);
    state = await readState(connection, names);
  }
  return state;
}
