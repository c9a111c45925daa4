import { evicts } from '../../layout/eviction';
import type { Generation } from '../../layout/manifest';
import type { StoredKey } from '../../layout/stored-key';
import { LEAST_SHARE_FOR_A_ROUND } from '../../pacing/health';
import { type Load, withMargin, workingBytes } from '../../pacing/room';
import { BATCH_BYTES } from '../../redis/batches';
import type { Primary, PrimaryInfo } from '../../redis/nodes';
import { forecastBytes, fullestShard, type PackingLimits, peakInPlace, type Shape } from './memory-model';
import { FREEING, shardsOn, worstShortage } from './preflight';

/** What becomes of the old layout's data: it is kept until cleanup, or freed as the move goes. */
export type OldCopy = 'keep' | 'free';

export interface NodeForecast {
  address: string;
  /** How many of the new shards it gets, and their memory. */
  shards: number;
  bytes: number;
  /** What the key takes there now. */
  bytesNow: number;
  /** The node's `used_memory` now, and its `maxmemory`. Null where INFO does not say, or there is no limit. */
  usedBytes: number | null;
  maxmemory: number | null;
  /** Only for a cache on a node that has no room: about how much Redis will evict. */
  bytesEvicted?: number;
}

export interface Forecast {
  elements: number;
  fullestShard: number;
  bytesNow: number;
  /** The most that the key takes during the move. If the old copy is kept, that is both copies, until cleanup. */
  bytesDuring: number;
  bytesAfter: number;
  nodes: NodeForecast[];
}

/** A move that is being planned, and the servers that it would run on. */
export interface Outlook {
  readonly key: StoredKey;
  /** Null for a plain key. */
  readonly home: Generation | null;
  readonly target: { readonly shards: number; readonly together?: boolean };
  readonly inPlace: boolean;
  readonly cache: boolean;
  readonly shape: Shape & { readonly largest: Load };
  readonly limits: PackingLimits;
  readonly nodes: readonly PrimaryInfo[];
}

/** Each source shard leaves a gate and a fence. */
const BYTES_PER_FROZEN_SHARD = 300;
const BYTES_OF_EMPTY_SERVER = 2_000_000;

/** The share of a layout's shards that a node has. */
export function shareOn(node: Primary, key: StoredKey, layout: Outlook['target']): number {
  return shardsOn(node, key, layout).length / layout.shards;
}

/** Some memory that is shared evenly among a layout's shards. */
export interface Holding {
  readonly layout: Outlook['target'];
  readonly bytes: number;
}

/** What a node gains once one holding has arrived and another has left. Below 0 if it gets room back. */
export function netGainOn(node: Primary, key: StoredKey, arriving: Holding, leaving?: Holding): number {
  const partOf = ({ layout, bytes }: Holding): number => bytes * shareOn(node, key, layout);
  return partOf(arriving) - (leaving ? partOf(leaving) : 0);
}

/** The memory that the key takes now, at most during the move, and after it. */
interface Sizes {
  readonly now: number;
  readonly during: number;
  readonly after: number;
}

function sizesOf({ home, target, shape, limits }: Outlook, oldCopy: OldCopy): Sizes {
  const fromShards = home?.shards ?? 1;
  const now = forecastBytes(shape, fromShards, limits);
  const after = forecastBytes(shape, target.shards, limits);
  const peak = oldCopy === 'keep' ? now + after : peakInPlace(shape, fromShards, target.shards, limits);
  return { now, during: peak + fromShards * BYTES_PER_FROZEN_SHARD, after };
}

/** A plain key counts as one shard. */
function layoutBefore({ home }: Outlook): Outlook['target'] {
  return home ?? { shards: 1 };
}

/** The share of the key that a node has before the move. */
function shareBefore(outlook: Outlook, node: Primary): number {
  return shareOn(node, outlook.key, layoutBefore(outlook));
}

/** The most that the move adds to a node's memory. Below 0 if the node only gets room back. */
function gainOf(outlook: Outlook, oldCopy: OldCopy, node: PrimaryInfo): number {
  const { key, target } = outlook;
  const { now, during, after } = sizesOf(outlook, oldCopy);
  const arriving = { layout: target, bytes: after };
  if (oldCopy === 'keep') return netGainOn(node, key, arriving);
  const staysOnNode = shareOn(node, key, target) === 1 && shareBefore(outlook, node) === 1;
  if (staysOnNode) return during - now;
  return netGainOn(node, key, arriving, { layout: layoutBefore(outlook), bytes: now });
}

/** A cache whose move frees its source may make room by evicting. */
function mayEvictOn({ cache }: Outlook, oldCopy: OldCopy, node: PrimaryInfo): boolean {
  return cache && oldCopy === 'free' && evicts(node, true);
}

/** Whether a batch can be far larger than usual. In place no value leaves the server. */
function hasLargeBatches({ inPlace, shape }: Outlook): boolean {
  return !inPlace && shape.largest.bytes > BATCH_BYTES;
}

/**
 * The most memory that a node has to find for the move of a cache. Even a node that ends up with more room needs some,
 * since it has each round's elements twice for a moment.
 */
function needOfCache(outlook: Outlook, node: PrimaryInfo): number {
  const { key, target, shape } = outlook;
  const round = shareOn(node, key, target) > 0 ? Number(node.info?.maxmemory) * LEAST_SHARE_FOR_A_ROUND : 0;
  const working = hasLargeBatches(outlook) ? workingBytes(shape.largest) : 0;
  return Math.max(gainOf(outlook, 'free', node), round) + working;
}

/** Whether a node can make room by evicting other keys than this one. */
function canEvictEnough(outlook: Outlook, node: PrimaryInfo): boolean {
  if (!mayEvictOn(outlook, 'free', node)) return false;
  const ofKey = sizesOf(outlook, 'free').now * shareBefore(outlook, node);
  return (
    withMargin(ofKey + needOfCache(outlook, node)) + BYTES_OF_EMPTY_SERVER < Number(node.info?.maxmemory)
  );
}

/** Why the move does not fit, and what would be enough. Undefined if it fits. */
export function shortageOf(outlook: Outlook, oldCopy: OldCopy): string | undefined {
  const { nodes, shape } = outlook;
  const gainOn = (node: PrimaryInfo): number => Math.max(0, gainOf(outlook, oldCopy, node));
  if (oldCopy === 'keep') return worstShortage(nodes, gainOn, shape.largest);

  const largest = hasLargeBatches(outlook) ? shape.largest : undefined;
  const needingRoom = nodes.filter((node) => (largest || gainOn(node) > 0) && !canEvictEnough(outlook, node));
  return worstShortage(needingRoom, gainOn, largest, FREEING);
}

function figureOf(text: string | undefined): number | null {
  return Number(text) > 0 ? Number(text) : null;
}

export function forecastOf(outlook: Outlook, oldCopy: OldCopy): Forecast {
  const { key, target, shape } = outlook;
  const { now: bytesNow, during: bytesDuring, after: bytesAfter } = sizesOf(outlook, oldCopy);
  const forecastOn = (node: PrimaryInfo): NodeForecast => {
    const shards = shardsOn(node, key, target).length;
    const usedBytes = figureOf(node.info?.used_memory);
    const maxmemory = figureOf(node.info?.maxmemory);
    const need = mayEvictOn(outlook, oldCopy, node) ? needOfCache(outlook, node) : 0;
    const excess = Math.min(need, (usedBytes ?? 0) + need - (maxmemory ?? Infinity));
    return {
      address: node.address,
      shards,
      bytes: Math.round((bytesAfter * shards) / target.shards),
      bytesNow: Math.round(bytesNow * shareBefore(outlook, node)),
      usedBytes,
      maxmemory,
      ...(excess > 0 && { bytesEvicted: Math.round(excess) }),
    };
  };
  return {
    elements: shape.elements,
    fullestShard: fullestShard(shape.elements, target.shards),
    bytesNow,
    bytesDuring,
    bytesAfter,
    nodes: outlook.nodes.map(forecastOn),
  };
}
