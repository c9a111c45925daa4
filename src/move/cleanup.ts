import { memoryOf } from '../collections/memory-usage';
import { awaitsReplicas } from '../layout/manifest';
import type { StoredKey } from '../layout/stored-key';
import { confirmLeftovers } from '../protocol/leftovers';
import { cleanRetired } from '../protocol/transitions';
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

export function cleanupStoredKey(key: StoredKey): Promise<CleanupResult> {
  let [freed, bytesFreed]: [number, number | null] = [0, 0];
  return new Runner(key, {}).drive(async (layout): Promise<Decision<CleanupResult>> => {
    const { retired, remains } = layout.manifest;
    assertExists(layout);
    if (awaitsReplicas(layout.manifest)) return confirmLeftovers(layout).then(() => 'look again');
    if (retired.length === 0 && !remains) return { result: { freed, bytesFreed } };
    freed = Math.max(freed, retired.length + Number(remains !== null));
    const parts = remains
      ? []
      : retired.flatMap((generation) =>
          Array.from({ length: generation.shards }, (_, shard) => key.names.shardKeys(generation, shard)),
        );
    const bytes = await memoryOf(
      key.connection,
      parts.flatMap(({ data, frozen, touched }) => [data, frozen, touched]),
    );
    bytesFreed = bytes === null || bytesFreed === null ? null : bytesFreed + bytes;
    await cleanRetired(layout);
    return 'look again';
  });
}
