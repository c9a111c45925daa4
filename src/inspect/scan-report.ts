import type { RefusedCall } from '../move/plan/noted-needs';
import type { TemplateRow } from './templates';

export interface Limits {
  maxStringBytes: number;
  /** A string over this is a notice, not a finding. */
  noticeStringBytes: number;
  maxElements: number;
  maxBytes: number;
}

export const DEFAULT_LIMITS: Limits = {
  maxStringBytes: 1_000_000,
  noticeStringBytes: 10_000,
  maxElements: 10_000,
  maxBytes: 10_000_000,
};

export interface Size {
  elements: number | null;
  bytes: number | null;
}

export interface Remedy {
  text: string;
  /** The kind of migration that fits, if one does. */
  migration?:
    'shardHash' | 'shardSet' | 'shardSortedSet' | 'boundList' | 'chunkString' | 'splitObjects' | 'trimStream';
  /** The library whose key it is. */
  library?: string;
}

export interface KeyRow extends Size {
  database: number;
  /** For a family, the part of the names that comes before the number. */
  key: string | Buffer;
  type: string;
  /** `family` is keys sharded by hand. All but `plain` are several keys in one row. */
  layout: 'plain' | 'sharded' | 'family' | 'object' | 'chunked';
  /** Null if its keys are on several nodes. */
  node: string | null;
  /** The limits that are exceeded. A row of several keys is judged by the biggest of them. */
  over: ('elements' | 'bytes')[];
  shards?: number;
  /** Only for a family that is over a limit: the numbers of its keys that are too big. */
  bigShards?: number[];
  fullestShard?: Size;
  /** The fullest shard's elements over the mean: 1 is even. */
  balance?: number;
  // The next three are set only for a key that is over a limit.
  /** Null if the key has no TTL. It is left out for a family, and where PTTL is blocked. */
  ttlMs?: number | null;
  remedy?: Remedy;
  template?: string | Buffer;
  /** The growth since an earlier report. Null if that report did not list this key. */
  growth?: Size | null;
}

export interface NodeRow {
  address: string;
  keys: number;
  /** These three are null where INFO is blocked. */
  memoryBytes: number | null;
  opsPerSecond: number | null;
  connections: number | null;
  /** Its `maxmemory`. Null if it has none, or does not say. */
  memoryLimitBytes: number | null;
}

export interface SlowRow {
  key: string | Buffer;
  commands: string[];
  count: number;
  worstMs: number;
  isBigKey: boolean;
}

export interface Advice {
  /** A line for redis.conf. */
  line: string;
  reason: string;
}

/** The result of a scan. It has names and sizes, and never a stored value. */
export interface ScanReport {
  /** ISO 8601. */
  at: string;
  limits: Limits;
  /** The numbers of the databases that were scanned. */
  databases: number[];
  keysScanned: number;
  bytesScanned: number;
  /** The keys over a limit, biggest first: all of them, or the first 10,000 of `bigKeyCount`. */
  bigKeys: KeyRow[];
  bigKeyCount: number;
  /** Keys that cannot be read as they are, and so have no size here. */
  damagedKeys: { database: number; key: string | Buffer; problem: string }[];
  /** Sharded keys that have refused a call in the last week, each with its newest refusal. */
  refusingKeys: ({ database: number; key: string | Buffer } & RefusedCall)[];
  noticeKeys: KeyRow[];
  noticeCount: number;
  topByBytes: KeyRow[];
  topByElements: KeyRow[];
  /** Sharded keys and families, whether or not they are over a limit. */
  shardedKeys: KeyRow[];
  awaitingCleanup: {
    database: number;
    key: string | Buffer;
    bytes: number;
    by: 'cleanup' | 'migrate cleanup' | 'maintain';
  }[];
  templates: (TemplateRow & { database: number; growthBytes?: number | null })[];
  nodes: NodeRow[];
  /** For each figure, the highest node's value divided by the mean: 1 is even. */
  skew: Record<'memoryBytes' | 'opsPerSecond' | 'connections', number | null>;
  slowKeys: SlowRow[];
  advice: Advice[];
  /** What is missing from this report, and why. */
  notices: string[];
  growth?: { since: string; keys: number; bytes: number };
}

export function limitsPassed(type: string, { elements, bytes }: Size, limits: Limits): KeyRow['over'] {
  const maxBytes = type === 'string' ? limits.maxStringBytes : limits.maxBytes;
  const over: KeyRow['over'] = [];
  if ((elements ?? 0) > limits.maxElements) over.push('elements');
  if ((bytes ?? 0) > maxBytes) over.push('bytes');
  return over;
}
