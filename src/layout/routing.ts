import { x86 } from 'murmurhash3js';
import type { Bytes } from '../redis/bytes';
import { SLOT_COUNT } from '../redis/slots';

export const MAX_SHARDS = 65_536;

/** murmurhash3js reads only the low byte of each character, so it is right for Bytes and wrong for text. */
export function hashField(field: Bytes): number {
  return x86.hash32(field);
}

export function shardOf(field: Bytes, shards: number): number {
  return shards === 1 ? 0 : hashField(field) % shards;
}

/** Shards are evenly spaced, starting at the key's own slot so that keys with few shards spread too. */
export function shardSlot(keySlot: number, shards: number, index: number): number {
  return (keySlot + Math.floor((index * SLOT_COUNT) / shards)) % SLOT_COUNT;
}
