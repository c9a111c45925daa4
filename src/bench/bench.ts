import { randomBytes } from 'node:crypto';
import { onlyKnownOptions, wholeNumber } from '../arguments';
import { reloadLayout } from '../collections/layout-cache';
import { KeyshardError } from '../errors';
import { MAX_SHARDS } from '../layout/routing';
import { StoredKey } from '../layout/stored-key';
import { deleteStoredKey } from '../move/delete';
import { forecastBytes, type PackingLimits, type Shape } from '../move/plan/memory-model';
import { freeMemory, shardsOn } from '../move/plan/preflight';
import { type Recommendation, recommendShards } from '../move/plan/shard-count';
import { packingLimits } from '../move/plan/survey';
import { Pacer, stopOn } from '../pacing/pacer';
import { formatBytes, formatDuration, plural } from '../quantities';
import { toName } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import { explain } from '../redis/failures';
import { infoOfPrimaries } from '../redis/nodes';
import { runTrial, type Trial } from './trial';
import { Workload, type WorkloadOptions } from './workload';

export interface BenchOptions extends WorkloadOptions {
  /** The counts to compare with the plain key. Default: what `auto` would choose, and a few around it. */
  shards?: readonly number[];
  /** How long reads, and then writes, are measured for each count. Default 1,000. */
  durationMs?: number;
  /** The start of the scratch key's name. Default 'keyshard:bench:'. */
  prefix?: string;
  /** Time HGETALL and DEL even of a key so big that they stall the server. */
  allowStalls?: boolean;
}

export interface BenchReport {
  size: number;
  trials: Trial[];
  recommendation: Recommendation;
  notices: string[];
}

const MAX_COUNTS = 32;
const DEFAULT_PREFIX = 'keyshard:bench:';
const DEFAULT_DURATION_MS = 1000;

function describeMeasured(chosen: Trial, plain: Trial): string {
  const hlen = `${formatDuration(chosen.hlenMs)} for hlen`;
  if (!chosen.memoryBytes || !plain.memoryBytes) return `Measured: ${hlen}.`;
  const ratio = (chosen.memoryBytes / plain.memoryBytes).toFixed(2);
  return `Measured: ${ratio} times the plain key's memory, and ${hlen}.`;
}

/** A comparison of shard counts that has passed its checks, and has written nothing yet. */
export class Bench {
  readonly notices: string[] = [];
  /** The shard counts to measure, ascending. The first is 1, the plain key. */
  readonly counts: number[];
  private readonly shape: Shape;

  private constructor(
    private readonly key: StoredKey,
    private readonly workload: Workload,
    private readonly limits: PackingLimits,
    private readonly options: BenchOptions,
  ) {
    this.shape = workload.shape(key.name.length);
    const auto = recommendShards(this.shape, limits).shards;
    const compact = recommendShards(this.shape, limits, 'compact').shards;
    const counts = options.shards ?? [auto, compact, Math.min(compact * 4, MAX_SHARDS)];
    this.counts = [...new Set([1, ...counts])].sort((a, b) => a - b);
  }

  static async prepare(client: RedisClient, options: BenchOptions): Promise<Bench> {
    onlyKnownOptions('A bench', options, [
      'size',
      'like',
      'valueBytes',
      'shards',
      'durationMs',
      'prefix',
      'allowStalls',
    ]);
    wholeNumber('The number of shard counts', options.shards?.length ?? 1, 1, MAX_COUNTS);
    for (const count of options.shards ?? []) wholeNumber('shards', count, 1, MAX_SHARDS);
    wholeNumber('durationMs', options.durationMs ?? 1, 1, 600_000);
    const scratchName = (options.prefix ?? DEFAULT_PREFIX) + randomBytes(6).toString('hex');
    const key = StoredKey.of(client, scratchName);
    const workload = await Workload.from(client, options);
    const limits = await packingLimits(key.connection, 'hash');
    const bench = new Bench(key, workload, limits, options);
    await bench.checkMemory();
    return bench;
  }

  get scratchKey(): string | Buffer {
    return toName(this.key.name);
  }

  get size(): number {
    return this.workload.size;
  }

  /**
   * The most memory that the bench will take in Redis. The scratch key is removed after each shard count, so this is
   * the largest forecast and not their sum.
   */
  get peakBytes(): number {
    return Math.max(...this.counts.map((count) => this.forecast(count)));
  }

  /** Measures each shard count in turn. The scratch data is removed even if the run fails or `signal` stops it. */
  async run({
    signal,
    onTrial,
  }: { signal?: AbortSignal; onTrial?: (shards: number) => void } = {}): Promise<BenchReport> {
    const { workload, options } = this;
    const checkpoint = stopOn(signal, 'The scratch data has been removed.');
    const pacer = new Pacer(this.key.connection, { maxWaitMs: 5000 });
    const conditions = {
      workload,
      durationMs: options.durationMs ?? DEFAULT_DURATION_MS,
      allowStalls: options.allowStalls ?? false,
      pacer,
      checkpoint,
      signal,
    };
    const trials: Trial[] = [];
    for (const count of this.counts) {
      onTrial?.(count);
      try {
        trials.push(await runTrial(this.key, count, this.forecast(count), conditions));
      } catch (error) {
        throw explain(error, this.key.name, 'read');
      } finally {
        await deleteStoredKey(this.key, { purge: true });
        await reloadLayout(this.key.connection, this.key.name);
      }
    }
    return { size: workload.size, trials, recommendation: this.recommend(trials), notices: this.notices };
  }

  private forecast(count: number): number {
    return forecastBytes(this.shape, count, this.limits);
  }

  private async checkMemory(): Promise<void> {
    for (const node of await infoOfPrimaries(this.key.connection, 'MEMORY')) {
      const free = freeMemory(node.info);
      const bytesOnNode = (count: number): number =>
        (this.forecast(count) * shardsOn(node, this.key, { shards: count }).length) / count;
      const needed = Math.max(...this.counts.map(bytesOnNode));
      if (free === undefined) {
        this.notices.push(`Free memory on ${node.address} could not be checked: INFO does not show it.`);
      } else if (needed > Math.max(0, free)) {
        throw new KeyshardError(
          'MOVE_REFUSED',
          `The bench needs about ${formatBytes(needed)} on ${node.address}, which has ${formatBytes(Math.max(0, free))} of memory to spare. Use a smaller --size.`,
        );
      }
    }
  }

  private recommend(trials: Trial[]): Recommendation {
    const { shards, reason } = recommendShards(this.shape, this.limits, 'auto', this.counts);
    const sentences = [reason];
    if (shards > 1) {
      const chosen = trials.find((trial) => trial.shards === shards)!;
      sentences.push(describeMeasured(chosen, trials[0]!));
    }
    const auto = recommendShards(this.shape, this.limits).shards;
    if (auto !== shards) sentences.push(`From all counts, auto would choose ${plural(auto, 'shard')}.`);
    return {
      shards,
      reason: sentences.join(' '),
    };
  }
}
