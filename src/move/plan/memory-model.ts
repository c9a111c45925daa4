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
  /** The large elements, if all were counted. A sample may miss them, or make them seem common. */
  readonly large?: { readonly elements: number; readonly bytes: number };
}

const LARGE_ELEMENT_BYTES = 4096;

export function isLarge(fieldBytes: number, valueBytes: number): boolean {
  return fieldBytes + valueBytes > LARGE_ELEMENT_BYTES;
}

/** Up to these, Redis packs a collection into one allocation. No entries means that it never does. */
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

function stringBytes(length: number): number {
  return allocated(length + 1 + (length < 32 ? 1 : length < 256 ? 3 : length < 65_536 ? 5 : 9));
}

function packedBytes(item: Bytes): number {
  if (!/^(0|-?[1-9]\d{0,17})$/.test(item)) {
    return item.length + (item.length < 64 ? 2 : item.length < 126 ? 3 : 4);
  }
  const size = Math.abs(Number(item));
  return size < 2 ** 7
    ? 2
    : size < 2 ** 12
      ? 3
      : size < 2 ** 15
        ? 4
        : size < 2 ** 23
          ? 5
          : size < 2 ** 31
            ? 6
            : 10;
}

const DICT_ENTRY = allocated(24);
const SKIPLIST_NODE = 53;
const DICT = 64;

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
  const [average, spread] = [elements / shards, Math.log(shards)];
  return Math.min(elements, Math.ceil(average + Math.sqrt(2 * average * spread) + spread / 3));
}

/** Shard sizes from -2 to +2 standard deviations, with their weights. */
const SIZE_SPREAD = [-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2].map((z) => [z, Math.exp((-z * z) / 2)] as const);
const SIZE_SPREAD_WEIGHT = sum(SIZE_SPREAD.map(([, weight]) => weight));

/** The memory that a collection takes in `shards` shards, on Redis 7 with jemalloc. */
export function forecastBytes(shape: Shape, shards: number, limits: PackingLimits): number {
  const { large } = shape;
  if (!large) return forecastFromSample(shape, shards, limits);
  const elements = Math.max(0, shape.elements - large.elements);
  const sample = shape.sample.filter(([field, value]) => !isLarge(field.length, value.length));
  return large.bytes + forecastFromSample({ ...shape, elements, sample }, shards, limits);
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
    const asTable = DICT + size * perTableElement + 8 * 2 ** Math.ceil(Math.log2(Math.max(size, 4)));
    // One element that is too big turns its whole shard into a table.
    const chancePacked = size <= limits.entries ? packable ** size : 0;
    const data = chancePacked * allocated(7 + size * perPackedElement) + (1 - chancePacked) * asTable;
    return Math.min(size, 1) * keyOverhead + data;
  };
  if (shards === 1) return Math.round(shardBytes(shape.elements));

  const average = shape.elements / shards;
  const weighted = SIZE_SPREAD.map(
    ([z, weight]) => weight * shardBytes(Math.max(0, average + z * Math.sqrt(average))),
  );
  const gate = keyOverhead + 64;
  return Math.round(shards * (gate + sum(weighted) / SIZE_SPREAD_WEIGHT));
}
