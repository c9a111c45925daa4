export { type ErrorCode, KeyshardError } from './errors';
export type { RedisClient } from './redis/client';

export { buffer, type Codec, json, number, string } from './structures/codecs';
export type { ShardedOptions } from './structures/sharded-collection';
export { ShardedHash, type ShardedHashOptions } from './structures/sharded-hash';

export type { Forecast, SplitPlan } from './move/plan/plan';
export type { Progress } from './move/protocol/progress-record';
export { type Diagnosis, diagnoseKey, repairKey, type RepairOptions, type RepairResult } from './move/repair';
export { planSplit, splitKey, type SplitOptions, type SplitResult } from './move/split';
export { type KeyStatus, keyStatus, listKeys, type UnreadableKey } from './move/status';
export {
  abortMove,
  type AbortResult,
  cleanupKey,
  type CleanupResult,
  pauseMove,
  resumeMove,
} from './move/steer';
