import { memoryOf } from '../collections/memory-usage';
import { awaitsReplicas, type Generation } from '../layout/manifest';
import type { StoredKey } from '../layout/stored-key';
import { confirmLeftovers } from '../protocol/leftovers';
import { cleanRetired } from '../protocol/transitions';
import type { Bytes } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import { assertExists, onKey } from './on-key';
import { type Decision, Runner } from './runner/runner';

export interface CleanupResult {
  /** How many old copies were freed. */
  freed: number;
  /** About how much memory that was. Null where MEMORY is blocked. */
  bytesFreed: number | null;
}

/** Frees the old copies that finished moves kept, and what a raw DEL left. They are the last backup, so give replicas time first. */
export function cleanupKey(client: RedisClient, key: string | Buffer): Promise<CleanupResult> {
  return onKey(client, key, cleanupStoredKey);
}

/** The names of all Redis keys in which a generation may have elements. */
export function dataKeysOf(key: StoredKey, generation: Generation): Bytes[] {
  const shards = Array.from({ length: generation.shards }, (_, shard) =>
    key.names.shardKeys(generation, shard),
  );
  return shards.flatMap(({ data, frozen, touched }) => [data, frozen, touched]);
}

export function cleanupStoredKey(key: StoredKey): Promise<CleanupResult> {
  let freed = 0;
  let bytesFreed: number | null = 0;
  return new Runner(key, {}).drive(async (layout): Promise<Decision<CleanupResult>> => {
    const { retired, remains } = layout.manifest;
    assertExists(layout);
    if (awaitsReplicas(layout.manifest)) {
      await confirmLeftovers(layout);
      return 'look again';
    }
    if (retired.length === 0 && !remains) return { result: { freed, bytesFreed } };
    freed = Math.max(freed, retired.length + Number(remains !== null));
    // What a raw DEL left first becomes an old copy like the others. All are measured at the next look.
    const names = remains ? [] : retired.flatMap((generation) => dataKeysOf(key, generation));
    const bytes = await memoryOf(key.connection, names);
    bytesFreed = bytes === null || bytesFreed === null ? null : bytesFreed + bytes;
    await cleanRetired(layout);
    return 'look again';
  });
}
