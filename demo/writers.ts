import { fork } from 'node:child_process';
import { once } from 'node:events';
import { ShardedHash } from '../src';
import { formatCount, sum } from '../src/quantities';
import { adopt } from '../test/support/children';
import type { Deployment } from '../test/support/deployment';
import { compiled } from '../test/support/paths';
import { fieldAt, firstValueAt, KEY } from './online-users';
import type { WriterReport, WriterTask } from './writer';

export const WRITERS = 3;

/** What the writers were told, against what the hash has. */
export interface Verdict {
  readonly isRight: boolean;
  readonly lines: string[];
}

async function startWriter(task: WriterTask): Promise<() => Promise<WriterReport>> {
  const child = adopt(fork(compiled('demo/writer'), [JSON.stringify(task)]));
  const [first] = (await once(child, 'message')) as unknown[];
  if (first !== 'writing') throw new Error(`A writer failed: ${JSON.stringify(first)}`);
  const finished = once(child, 'message');
  return async () => {
    if (child.connected) child.send('stop');
    return ((await finished) as [WriterReport])[0];
  };
}

/** Counts the fields whose stored value is not the one due, missing and surplus fields included. */
async function countWrongFields(
  hash: ShardedHash,
  size: number,
  changed: Map<string, string | null>,
): Promise<[checked: number, wrong: number]> {
  let [checked, wrong, present] = [0, 0, 0];
  const compare = async (due: [string, string | null][]): Promise<void> => {
    const stored = await hash.hmget(due.map(([field]) => field));
    checked += due.length;
    wrong += due.filter(([, value], at) => value !== stored[at]).length;
    present += stored.filter((value) => value !== null).length;
  };
  for (let start = 0; start < size; start += 200_000) {
    const indexes = Array.from({ length: Math.min(200_000, size - start) }, (_, offset) => start + offset);
    await compare(
      indexes
        .filter((index) => !changed.has(fieldAt(index)))
        .map((index) => [fieldAt(index), firstValueAt(index)]),
    );
  }
  await compare([...changed]);
  return [checked, wrong + Math.abs((await hash.hlen()) - present)];
}

/** Runs `work` while other processes write to the hash, which began with `size` fields. Then it checks every field. */
export async function underWriters(
  deployment: Deployment,
  size: number,
  work: () => Promise<void>,
): Promise<Verdict> {
  const { site, redis } = deployment;
  const tasks = Array.from({ length: WRITERS }, (_, writer) => ({ site, size, writer, writers: WRITERS }));
  const stops = await Promise.all(tasks.map(startWriter));
  await work();
  const reports = await Promise.all(stops.map((stop) => stop()));

  const changed = new Map(reports.flatMap((report) => report.changed));
  changed.set('visits', String(sum(reports.map((report) => report.visits))));
  const [checked, wrongFields] = await countWrongFields(new ShardedHash(redis, KEY), size, changed);
  const errors = reports.flatMap((report) => report.errors);
  const wrongReplies = sum(reports.map((report) => report.wrongReplies));
  const calls = sum(reports.map((report) => report.calls));
  return {
    isRight: wrongReplies + errors.length + wrongFields === 0,
    lines: [
      `${formatCount(calls)} calls by the writers: ${wrongReplies} wrong replies, ${errors.length} errors.`,
      `${formatCount(checked)} fields checked against what the writers were told: ${wrongFields} wrong or lost.`,
      ...errors,
    ],
  };
}
