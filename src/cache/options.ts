import { invalidArgument, onlyKnownOptions, wholeNumber } from '../arguments';
import type { Codec } from '../structures/codecs';
import type { CacheProblem, ReadEvent } from './events';

type Loaded<T> = T | null | undefined;
type LoadedMany<T> = ReadonlyMap<string | number | bigint, Loaded<T>>;

export interface Tuning {
  /** How long Redis keeps a value, less up to a tenth for jitter. Default 300,000. */
  ttlMs: number;
  /** How long this process keeps its own copy; 0 turns that off. Default 3,000. */
  localTtlMs: number;
  /** How long "not found" is kept. Default 5,000. */
  notFoundTtlMs: number;
  /** Bounds of the local tier. Default 10,000 and 64,000,000. */
  maxLocalEntries: number;
  maxLocalBytes: number;
  /** How long a read waits for Redis before it goes to the loader, and a write before it rejects. Default 900. */
  timeoutMs: number;
  /** Default 30,000. */
  loadTimeoutMs: number;
  /** Loads that this process runs at once, and how many more may wait. Default 32 and 1,000. */
  maxLoads: number;
  maxQueuedLoads: number;
  /** Redis reads a second, over all processes, at which a key gains replicas. Default 1,000. */
  hotThreshold: number;
  /** Up to 16, the default. 0 turns replicas off. */
  maxReplicas: number;
  /** A key that has cooled loses one replica each time this passes. Default 5,000. */
  coolStepMs: number;
  /** Reads a second that this cache may send to one node, over all processes. Default 0, no limit. */
  nodeLimit: number;
  /** For how long past its time the last good value may stand in when a read fails. Default 0, never. */
  staleIfErrorMs: number;
}

export interface HotCacheOptions<T> extends Partial<Tuning> {
  /** Null or undefined means "not found". `signal` fires after `loadTimeoutMs`. */
  load?: (id: string, context: { signal: AbortSignal }) => Loaded<T> | Promise<Loaded<T>>;
  /** For `getMany`, and for `get` if there is no `load`. An id that the Map lacks is "not found". */
  loadMany?: (ids: string[], context: { signal: AbortSignal }) => LoadedMany<T> | Promise<LoadedMany<T>>;
  /**
   * Gets each Redis error and each change of a breaker. Without it, an error that will not pass is a process warning,
   * once.
   */
  onProblem?: (problem: CacheProblem) => unknown;
  /** Default: JSON, with Dates. */
  codec?: Codec<T>;
  /** Stands in when a read fails and there is no last good value. Undefined declines. */
  fallback?: (id: string) => Loaded<NoInfer<T>> | Promise<Loaded<NoInfer<T>>>;
  /** Gets a sample of the reads. */
  onEvent?: (event: ReadEvent) => unknown;
  /** The share of reads in that sample. Default 0.01. */
  sampleRate?: number;
}

const LONGEST_TIMER_MS = 2 ** 31 - 1;

const RANGES: Record<keyof Tuning, [byDefault: number, min: number, max?: number]> = {
  ttlMs: [300_000, 1, 1e12],
  localTtlMs: [3000, 0, LONGEST_TIMER_MS],
  notFoundTtlMs: [5000, 1, 1e12],
  maxLocalEntries: [10_000, 1, 10_000_000],
  maxLocalBytes: [64_000_000, 1],
  timeoutMs: [900, 1, LONGEST_TIMER_MS],
  loadTimeoutMs: [30_000, 1, LONGEST_TIMER_MS],
  maxLoads: [32, 1],
  maxQueuedLoads: [1000, 0],
  hotThreshold: [1000, 1],
  maxReplicas: [16, 0, 16],
  coolStepMs: [5000, 1],
  nodeLimit: [0, 0],
  staleIfErrorMs: [0, 0],
};

/** Checks the options, and fills in the defaults of the numbers. */
export function tuningOf<T>(options: HotCacheOptions<T>): Tuning {
  onlyKnownOptions('HotCache', options, [
    'load',
    'loadMany',
    'onProblem',
    'codec',
    'fallback',
    'onEvent',
    'sampleRate',
    ...Object.keys(RANGES),
  ]);
  const { load, loadMany, fallback, onEvent, onProblem, sampleRate = 1 } = options;
  const callbacks = [load, loadMany, fallback, onEvent, onProblem].filter((given) => given !== undefined);
  if (!(load ?? loadMany) || callbacks.some((given) => typeof given !== 'function')) {
    throw invalidArgument(
      'load or loadMany is required, and they, fallback, onEvent and onProblem must be functions.',
    );
  }
  if (!(sampleRate > 0 && sampleRate <= 1)) {
    throw invalidArgument('sampleRate must be above 0 and at most 1.');
  }
  const entries = Object.entries(RANGES).map(([name, [byDefault, min, max]]) => [
    name,
    wholeNumber(name, options[name as keyof Tuning] ?? byDefault, min, max),
  ]);
  return Object.fromEntries(entries) as Tuning;
}

/** Up to a tenth less than `ms`, so that entries do not expire together. Never more, since a TTL bounds staleness. */
export function jittered(ms: number): number {
  return Math.ceil(ms * (1 - Math.random() / 10));
}
