import type { Redis } from 'ioredis';

export const KEY = 'user:online';
export const FULL_SIZE = 2_841_902;

export function fieldAt(index: number): string {
  return String(10_000_000 + index);
}

/** 55 bytes. */
export function firstValueAt(index: number): string {
  return `{"device":"ios","region":"eu","seenAt":${String(1_767_225_600_000_000 / 10 + index)}}`;
}

export async function fill(redis: Redis, key: string, size: number): Promise<void> {
  for (let start = 0; start < size; start += 2000) {
    const indexes = Array.from({ length: Math.min(2000, size - start) }, (_, offset) => start + offset);
    await redis.hset(
      key,
      indexes.flatMap((index) => [fieldAt(index), firstValueAt(index)]),
    );
  }
}
