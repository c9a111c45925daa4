export { type ErrorCode, KeyshardError } from './errors';
export type { RedisClient } from './redis/client';

export { BoundedList, type BoundedListOptions } from './structures/bounded-list';
export { ChunkedString, type ChunkedStringOptions } from './structures/chunked-string';
export { buffer, type Codec, json, number, string } from './structures/codecs';
export type { ShardedOptions } from './structures/sharded-collection';
export { ShardedCounter, type ShardedCounterOptions } from './structures/sharded-counter';
export { ShardedHash, type ShardedHashOptions } from './structures/sharded-hash';
export { ShardedSet, type ShardedSetOptions } from './structures/sharded-set';
export { ShardedSortedSet, type ShardedSortedSetOptions } from './structures/sharded-sorted-set';
export { SplitObject, type SplitObjectOptions } from './structures/split-object';

export type { Audit, ReplicaAudit } from './hot/audit';
export { type Answer, type GetOptions, HotCache } from './hot/hot-cache';
export { HotObject, type HotObjectOptions } from './hot/hot-object';
export type { HotCacheOptions, ReadEvent, Tier } from './hot/options';
export type { CacheStats } from './hot/telemetry';

export type { Forecast, SplitPlan } from './move/plan/plan';
export type { Progress } from './move/protocol/progress-record';
export { type Diagnosis, diagnoseKey, repairKey, type RepairOptions, type RepairResult } from './move/repair';
export { planSplit, splitKey, type SplitOptions, type SplitResult } from './move/split';
export { type KeyStatus, keyStatus, listKeys, type UnreadableKey } from './inspect/status';
export {
  abortMove,
  type AbortOptions,
  type AbortResult,
  cleanupKey,
  type CleanupResult,
  pauseMove,
  resumeMove,
} from './move/steer';

export { boundList, type BoundListOptions } from './migrations/kinds/bound-list';
export { chunkString, type ChunkStringOptions } from './migrations/kinds/chunk-string';
export { importShards, type ImportShardsOptions } from './migrations/kinds/import-shards';
export { shardHash, type ShardOptions, shardSet, shardSortedSet } from './migrations/kinds/shard-collection';
export { splitObjects, type SplitObjectsOptions } from './migrations/kinds/split-objects';
export type { Migration } from './migrations/migration';
export { type MigrationOutcome, Migrator, type MigratorOptions } from './migrations/migrator';
export type { MigrationStatus } from './migrations/order';
export { createMigration } from './migrations/template';

export { Bench, type BenchOptions, type BenchReport } from './bench/bench';
export { deleteKey, type DeleteOptions, type DeleteResult } from './inspect/delete';
export { findHotKeys, type HotKey, type HotOptions, type HotReport } from './inspect/hot';
export { scanKeys, type ScanOptions } from './inspect/scan';
export type { KeyRow, ScanReport } from './inspect/scan-report';
