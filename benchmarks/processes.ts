import { type ChildProcess, fork } from 'node:child_process';
import { adopt } from '../test/support/children';
import type { Deployment } from '../test/support/deployment';
import { compiled } from '../test/support/paths';
import { until } from '../test/support/wait';
import type { SplitTask } from './split-process';

export function start(file: string, task: object): ChildProcess {
  return adopt(fork(compiled(`benchmarks/${file}`), [JSON.stringify(task)]));
}

export function answerOf<Answer>(child: ChildProcess): Promise<Answer> {
  return new Promise((resolve, reject) => {
    child.once('message', (answer) => resolve(answer as Answer));
    child.once('close', () => reject(new Error('A benchmark process died')));
  });
}

export function splitInProcess(
  { site }: Deployment,
  task: SplitTask,
): Promise<{ ms: number; peakBytes: number }> {
  return answerOf(start('split-process', { site, ...task }));
}

export async function usedMemory({ servers: [server] }: Deployment): Promise<number> {
  await until('freeing is over', async () => (await server!.info('lazyfree_pending_objects')) === '0');
  return Number(await server!.info('used_memory'));
}

/** The server's own timing of the commands that ran during `work`. A script counts as one command. */
export async function serverTimes<Result>(
  { redis }: Deployment,
  work: () => Promise<Result>,
): Promise<{ result: Result; p99Ms: number; slowestMs: number; over10Ms: number }> {
  await redis.config('SET', 'latency-tracking-info-percentiles', '99 100', 'slowlog-max-len', 100_000);
  await Promise.all([redis.config('RESETSTAT'), redis.slowlog('RESET')]);
  const result = await work();
  const stats = await redis.info('latencystats');
  const highestMs = (pattern: RegExp): number =>
    Math.max(...Array.from(stats.matchAll(pattern), ([, micros]) => Number(micros) / 1000));
  return {
    result,
    p99Ms: highestMs(/_(?:eval|[hsz]scan):.*p99=([\d.]+)/g),
    slowestMs: highestMs(/p100=([\d.]+)/g),
    over10Ms: Number(await redis.slowlog('LEN')),
  };
}
