import type { Element } from '../../collections/placement';
import type { CollectionName } from '../../layout/manifest';
import { sum } from '../../quantities';
import type { Bytes } from '../../redis/bytes';

/** What is known of a collection's contents. */
export interface Shape {
  readonly type: CollectionName;
  readonly elements: number;
  readonly keyBytes: number;
  readonly sample: readonly Element[];
  /** The large elements, if the whole key was measured. A sample alone may miss them, or make them seem common. */
  readonly large?: { readonly elements: number; readonly bytes: number };
}

const LARGE_ELEMENT_BYTES = 4096;

export function isLarge(fieldBytes: number, valueBytes: number): boolean {
  return fieldBytes + valueBytes > LARGE_ELEMENT_BYTES;
}

/** The limits up to which Redis packs a collection into one allocation. If `entries` is 0, it never does. */
export interface PackingLimits {
  readonly entries: number;
  readonly valueBytes: number;
}

/** jemalloc has four size classes per doubling, at least 16 bytes apart. */
function allocated(bytes: number): number {
  if (bytes <= 8) return 8;
  const step = Math.max(16, 2 ** (Math.ceil(Math.log2(bytes)) - 3));
  return Math.ceil(bytes / step) * step;
}

/** The sizes of an encoding, smallest first: each takes `bytes` for whatever is under `below`. The last takes all. */
type SizeTable = readonly { readonly below: number; readonly bytes: number }[];

/** The header of a Redis string, by the string's length. */
const STRING_HEADERS: SizeTable = [
  { below: 32, bytes: 1 },
  { below: 256, bytes: 3 },
  { below: 65_536, bytes: 5 },
  { below: Infinity, bytes: 9 },
];
/** What a listpack adds to a text, by the text's length. */
const PACKED_TEXT_OVERHEADS: SizeTable = [
  { below: 64, bytes: 2 },
  { below: 126, bytes: 3 },
  { below: Infinity, bytes: 4 },
];
/** A whole listpack entry for an integer, by its magnitude. */
const PACKED_INTEGERS: SizeTable = [
  { below: 2 ** 7, bytes: 2 },
  { below: 2 ** 12, bytes: 3 },
  { below: 2 ** 15, bytes: 4 },
  { below: 2 ** 23, bytes: 5 },
  { below: 2 ** 31, bytes: 6 },
  { below: Infinity, bytes: 10 },
];
/** The texts that a listpack stores as numbers. */
const INTEGER = /^(0|-?[1-9]\d{0,17})$/;

const DICT_ENTRY = allocated(24);
const SKIPLIST_NODE = 53;
const DICT = 64;
const BUCKET_POINTER = 8;
const LISTPACK_FRAME = 7;

function bytesBy(table: SizeTable, size: number): number {
  return table.find(({ below }) => size < below)!.bytes;
}

/** A Redis string has a header, its bytes and a closing zero. */
function stringBytes(length: number): number {
  return allocated(bytesBy(STRING_HEADERS, length) + length + 1);
}

function packedBytes(item: Bytes): number {
  if (INTEGER.test(item)) return bytesBy(PACKED_INTEGERS, Math.abs(Number(item)));
  return item.length + bytesBy(PACKED_TEXT_OVERHEADS, item.length);
}

function mean(sample: readonly Element[], bytesOf: (element: Element) => number): number {
  return sample.length === 0 ? 0 : sum(sample.map(bytesOf)) / sample.length;
}

/** The memory that one element takes where it is not packed. */
export function tableBytes(type: CollectionName, fieldBytes: number, valueBytes: number): number {
  const forValue = { hash: stringBytes(valueBytes), zset: SKIPLIST_NODE, set: 0 }[type];
  return DICT_ENTRY + stringBytes(fieldBytes) + forValue;
}

export function tableBytesPerElement({ type, sample }: Shape): number {
  return mean(sample, ([field, value]) => tableBytes(type, field.length, value.length));
}

/** The share of sampled elements that are small enough to be packed. */
export function packableShare({ type, sample }: Shape, limits: PackingLimits): number {
  const fits = ([field, value]: Element): boolean =>
    field.length <= limits.valueBytes && (type !== 'hash' || value.length <= limits.valueBytes);
  return sample.length === 0 ? 1 : sample.filter(fits).length / sample.length;
}

/** A bound that the fullest of `shards` shards rarely passes, when fields fall at random. */
export function fullestShard(elements: number, shards: number): number {
  if (shards === 1) return elements;
  const average = elements / shards;
  const logShards = Math.log(shards);
  return Math.min(elements, Math.ceil(average + Math.sqrt(2 * average * logShards) + logShards / 3));
}

/** Shard sizes from -2 to +2 standard deviations, with their weights. */
const WEIGHTED_SIZES = [-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2].map((z) => ({
  z,
  weight: Math.exp((-z * z) / 2),
}));
const TOTAL_WEIGHT = sum(WEIGHTED_SIZES.map(({ weight }) => weight));

/** The memory that a collection takes in `shards` shards, on Redis 7 with jemalloc. */
export function forecastBytes(shape: Shape, shards: number, limits: PackingLimits): number {
  const { large } = shape;
  if (!large) return forecastFromSample(shape, shards, limits);
  const elements = Math.max(0, shape.elements - large.elements);
  const sample = shape.sample.filter(([field, value]) => !isLarge(field.length, value.length));
  return large.bytes + forecastFromSample({ ...shape, elements, sample }, shards, limits);
}

/** Redis shrinks a hash table only once it is down to about this share of its size. */
const SHRINKS_AT = 0.1;

function tableOf(elements: number): number {
  return BUCKET_POINTER * 2 ** Math.ceil(Math.log2(Math.max(elements, 4)));
}

/**
 * The most that a collection takes while it is moved in place. Its source's shards are emptied one by one, and each
 * keeps its whole table until it is nearly empty. A target's table that doubles keeps its old half for a while.
 */
export function peakInPlace(shape: Shape, fromShards: number, shards: number, limits: PackingLimits): number {
  const { elements } = shape;
  const bytesNow = forecastBytes(shape, fromShards, limits);
  const bytesAfter = forecastBytes(shape, shards, limits);
  const left = SHRINKS_AT / fromShards;
  const sourceTable = (1 - SHRINKS_AT) * tableOf(elements / fromShards);
  const oldHalves = elements / shards > limits.entries ? (shards * tableOf(elements / shards)) / 2 : 0;
  const nearTheEnd = left * bytesNow + (1 - left) * bytesAfter + sourceTable + oldHalves;
  return Math.round(Math.max(bytesNow, bytesAfter, nearTheEnd));
}

function forecastFromSample(shape: Shape, shards: number, limits: PackingLimits): number {
  const perTableElement = tableBytesPerElement(shape);
  const perPackedElement = mean(
    shape.sample,
    ([field, value]) => packedBytes(field) + (shape.type === 'set' ? 0 : packedBytes(value)),
  );
  const packable = packableShare(shape, limits);
  const keyOverhead = DICT_ENTRY + 16 + 12 + stringBytes(shape.keyBytes + 32);

  const shardBytes = (size: number): number => {
    const asTable = DICT + size * perTableElement + tableOf(size);
    const asListpack = allocated(LISTPACK_FRAME + size * perPackedElement);
    // One element that is too big turns its whole shard into a table.
    const chancePacked = size <= limits.entries ? packable ** size : 0;
    const data = chancePacked * asListpack + (1 - chancePacked) * asTable;
    return Math.min(size, 1) * keyOverhead + data;
  };
  if (shards === 1) return Math.round(shardBytes(shape.elements));

  const average = shape.elements / shards;
  const weighted = WEIGHTED_SIZES.map(
    ({ z, weight }) => weight * shardBytes(Math.max(0, average + z * Math.sqrt(average))),
  );
  const gate = keyOverhead + 64;
  return Math.round(shards * (gate + sum(weighted) / TOTAL_WEIGHT));
}
