import { type ChildProcess, fork } from 'node:child_process';
import { adopt } from '../test/support/children';
import type { Deployment } from '../test/support/deployment';
import { compiled } from '../test/support/paths';
import { until } from '../test/support/wait';
import type { SplitTask } from './split-process';

/** A log of every quicker command would itself take megabytes. */
const LOGGED_FROM_MICROS = 3000;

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
  await redis.config('SET', 'slowlog-log-slower-than', LOGGED_FROM_MICROS, 'slowlog-max-len', 100_000);
  await Promise.all([redis.config('RESETSTAT'), redis.slowlog('RESET')]);
  const result = await work();
  const percentiles = (await redis.info('latencystats')).matchAll(/_(?:eval|[hsz]scan):.*p99=([\d.]+)/g);
  const slow = ((await redis.slowlog('GET', -1)) as number[][]).map((entry) => entry[2]! / 1000);
  await redis.config('SET', 'slowlog-log-slower-than', 10_000);
  const p99Ms = Math.max(...Array.from(percentiles, ([, micros]) => Number(micros) / 1000));
  return {
    result,
    p99Ms,
    slowestMs: slow.reduce((a, b) => Math.max(a, b), p99Ms),
    over10Ms: slow.filter((ms) => ms > 10).length,
  };
}
