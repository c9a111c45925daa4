import { FORMATS, parseRecord, unreadable, type Versioned } from '../../layout/formats';
import { COUNTER_MARKER } from '../../layout/kinds';
import type { KeyNames } from '../../layout/names';
import { hashField } from '../../layout/routing';
import type { Subject } from '../../protocol/collector/entries';
import { sum } from '../../quantities';
import type { Bytes } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { fanOutOver } from '../../redis/fan-out';
import { quoted } from '../../redis/quoting';
import * as scripts from './life-scripts';

// A counter with several buckets has lives. One begins when the count is spread, and ends when the user's key is
// deleted, is replaced or expires. Each life has a random id, which is in the marker at the key, in the record
// beside the key, and in every bucket. A bucket with another id holds nothing as far as this life is concerned.
//
// The *old form* is that of 0.1.0 and 0.2.0: it has no marker and no ids, and the user's key is its first bucket.
// When this version first uses such a counter, it *meets* it, which gives its life an id. The counter keeps its form
// for a *day of grace*, so that 0.2.0 can share it during a deploy, and is then converted.

/** The format whose first bucket is the user's key itself: a counter with one bucket, or one of 0.1.0 or 0.2.0. */
export const KEY_IS_BUCKET = 1;

/** Lists a counter's buckets. It outlasts the key, so that they can still be found and freed. */
export interface CounterRecord extends Versioned {
  readonly slots: number[];
  /** The id of the life. A record of format 1 has none until this version has met it. */
  readonly id?: string;
  /** The life was converted from format 1, so a bucket with no id belongs to it. */
  readonly inherits?: boolean;
  /** Until then, in epoch milliseconds, a counter of format 1 keeps that form, for clients of 0.2.0. */
  readonly convertsAt?: number;
  /** It was met with `cache: true`, which its conversion puts in the marker. */
  readonly cache?: boolean;
  /** Its buckets are being freed, so nothing at the key can bring this life back. */
  readonly ended?: boolean;
}

/** Stands at the user's key while the counter is spread, as the only element of a list. */
interface Marker extends Versioned {
  readonly id: string;
  /** The hash of the key at which it was made, by which a renamed or copied marker is noticed. */
  readonly keyHash: number;
  /** The counter was made with `cache: true`, so its record may be evicted. */
  readonly cache: boolean;
}

/** The user's key and the record, at one instant. */
export interface CounterState {
  /** What is at the key: a marker's text, 'integer', or else the key's type. */
  readonly atKey: Bytes;
  readonly marker: Marker | undefined;
  /** The record's exact bytes; empty if there is none. */
  readonly stored: Bytes;
  readonly record: CounterRecord | undefined;
  /** The record is of a counter whose key is gone or replaced. */
  readonly hasEnded: boolean;
  /** The record, if it is of a counter that has several buckets and has not ended. */
  readonly life: CounterRecord | undefined;
  /** When the key expires, on the clock of `performance.now()`. Infinity if it has no TTL. */
  readonly expiresAt: number;
  /** The same in epoch milliseconds, or null. */
  readonly deadline: number | null;
}

/** A counter's kind in the collector's index. */
export const COUNTER = 'counter';

export function counterSubject({ key }: KeyNames): Subject {
  return { kind: COUNTER, key };
}

export function recordKey(names: KeyNames): Bytes {
  return names.companion('counter');
}

/** The key of a bucket other than the first. */
export function bucketKey(names: KeyNames, index: number, slot: number): Bytes {
  return names.companion(`bucket.${index}`, slot);
}

export function markerText(names: KeyNames, id: string, { cache = false }: { cache?: boolean }): Bytes {
  const marker: Marker = { format: FORMATS.counter, id, keyHash: hashField(names.key), cache };
  return (COUNTER_MARKER + JSON.stringify(marker)) as Bytes;
}

/** A counter of 0.1.0 or 0.2.0 with several buckets, which has not been converted yet. */
export function hasOldFormat({ format, slots }: CounterRecord): boolean {
  return format === KEY_IS_BUCKET && slots.length > 1;
}

/** A living counter of the old form that this version has not given an id yet. */
export function isUnmet({ life }: CounterState): boolean {
  return life !== undefined && life.id === undefined;
}

/** Whether a bucket that has no id belongs to this counter. */
export function inheritsBuckets({ format, inherits }: CounterRecord): boolean {
  return format === KEY_IS_BUCKET || inherits === true;
}

/** For the old form: its day of grace is over. */
export function isDueForConversion({ convertsAt }: CounterRecord): boolean {
  return convertsAt !== undefined && convertsAt <= Date.now();
}

/** When the collector is needed next: at the key's deadline, or at the end of the day of grace if that is sooner. */
export function nextDuty({ convertsAt }: CounterRecord, deadline: number | null): number | null {
  return convertsAt === undefined ? deadline : Math.min(convertsAt, deadline ?? Infinity);
}

function decodeRecord(stored: Bytes, names: KeyNames): CounterRecord {
  const label = quoted(names.key);
  const isSound = ({ slots }: CounterRecord): boolean => slots.length > 0 && slots.every(Number.isInteger);
  return parseRecord('counter', stored, label, isSound) ?? unreadable(label, 'list of buckets');
}

function decodeMarker(atKey: Bytes, names: KeyNames): Marker | undefined {
  if (!atKey.startsWith(COUNTER_MARKER)) return undefined;
  const label = quoted(names.key);
  const json = atKey.slice(COUNTER_MARKER.length);
  const isSound = ({ id }: Marker): boolean => typeof id === 'string';
  return parseRecord('counter', json, label, isSound) ?? unreadable(label, 'marker');
}

/** Anything less likely than this is taken not to have happened. */
const NEGLIGIBLE_CHANCE = 1e-9;

/**
 * Whether a counter of the old form may never have had its key. 0.2.0 always created it, and 0.1.0 did so with the
 * first share for the first bucket. An add went round the buckets from a random one, so each unit of stock missed
 * the first with a chance of at most 1 - 1/buckets. Only a little stock can have missed it every time.
 */
async function mayNeverHaveHadKey(
  connection: Connection,
  names: KeyNames,
  { slots }: CounterRecord,
): Promise<boolean> {
  const others = slots.map((slot, index) => bucketKey(names, index, slot)).slice(1);
  const stocks = await fanOutOver(others, (key) => connection.call<Bytes | null>('GET', key));
  const stock = sum(stocks.map((text) => Number(text) || 0));
  const chance = (1 - 1 / slots.length) ** stock;
  return chance >= NEGLIGIBLE_CHANCE;
}

/** Whether what is at the user's key shows that the counter of this record has not ended. */
async function isKeptAlive(
  connection: Connection,
  names: KeyNames,
  record: CounterRecord,
  atKey: string,
  marker: Marker | undefined,
): Promise<boolean> {
  if (record.ended) return false;
  if (record.format !== KEY_IS_BUCKET) return marker?.id === record.id;
  if (atKey === 'integer') return true;
  // Meeting an old counter creates its key, so from then on an absent key has been deleted.
  const isNewToUs = hasOldFormat(record) && record.convertsAt === undefined;
  return atKey === 'none' && isNewToUs && mayNeverHaveHadKey(connection, names, record);
}

type StateReply = [atKey: Bytes, record: Bytes, ttl: number, deadline: number | null];

export async function readState(connection: Connection, names: KeyNames): Promise<CounterState> {
  const askedAt = performance.now();
  const keys = [names.key, recordKey(names)];
  const [atKey, stored, ttl, deadline] = await connection.run<StateReply>(scripts.read, names.slot, keys);
  const record = stored === '' ? undefined : decodeRecord(stored, names);
  const marker = decodeMarker(atKey, names);
  const isAlive = record !== undefined && (await isKeptAlive(connection, names, record, atKey, marker));
  return {
    atKey,
    marker,
    stored,
    record,
    hasEnded: record !== undefined && !isAlive,
    life: isAlive && record.slots.length > 1 ? record : undefined,
    expiresAt: Number(ttl) < 0 ? Infinity : askedAt + Number(ttl),
    deadline: deadline === null ? null : Number(deadline),
  };
}
