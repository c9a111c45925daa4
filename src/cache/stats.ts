export interface CacheStats {
  hits: { local: number; replica: number; primary: number };
  /** Reads that the loader answered. */
  misses: number;
  /** Calls of the loader. */
  loads: number;
  loadErrors: number;
  /** Reads answered by the last good value or the fallback. */
  degraded: number;
  /** Reads that rejected. */
  failures: number;
  redisErrors: number;
  /** Of the last minute or two of reads that were not local hits. */
  p95Ms: number;
  p99Ms: number;
  /** This process's most read ids, with counts that halve every ten seconds. */
  topKeys: { id: string; count: number }[];
}

/** The length of `topKeys`. */
export const SHOWN_KEYS = 10;
