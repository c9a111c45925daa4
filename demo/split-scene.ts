import { fork } from 'node:child_process';
import { once } from 'node:events';
import { connect } from 'node:net';
import { keyStatus, ShardedHash } from '../src';
import { table } from '../src/cli/output';
import { formatBytes, formatCount, formatDuration, sum } from '../src/quantities';
import { adopt } from '../test/support/children';
import type { Deployment } from '../test/support/deployment';
import { compiled } from '../test/support/paths';
import { HOST } from '../test/support/server';
import { fieldAt, fill, firstValueAt, KEY } from './online-users';
import { heading, keyshard } from './stage';
import type { WriterReport, WriterTask } from './writer';

const WRITERS = 3;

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

/** How long the server was busy with one HGETALL of `key`. */
async function stallFromReading(deployment: Deployment, key: string): Promise<string> {
  await deployment.onPrimaries((admin) => admin.config('RESETSTAT'));
  // A bare socket, so that the reply is thrown away unparsed. Only the key's own node runs the command.
  for (const { port } of deployment.servers) {
    const socket = connect(port, HOST).resume();
    socket.write(`HGETALL ${key}\r\nQUIT\r\n`);
    await once(socket, 'close');
  }
  const stats = (await deployment.onPrimaries((admin) => admin.info('commandstats'))).join();
  return formatDuration(Number(/cmdstat_hgetall:calls=1,usec=(\d+)/.exec(stats)![1]) / 1000);
}

async function describe(deployment: Deployment, sampleKey: string): Promise<string[]> {
  const { shards, size } = await keyStatus(deployment.redis, KEY);
  const memory = await Promise.all(deployment.servers.map((server) => server.info('used_memory')));
  return [
    formatCount(shards),
    formatCount(size!.elements),
    formatCount(size!.fullestShard),
    memory.map((bytes) => formatBytes(Number(bytes))).join(' + '),
    await stallFromReading(deployment, sampleKey),
  ];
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

export async function splitScene(deployment: Deployment, size: number): Promise<boolean> {
  heading(`Split a hash of ${formatCount(size)} fields while ${WRITERS} processes write to it`);
  console.log(
    'They are written for raw ioredis, with a sliding TTL, pipelines and transactions. One line wraps their client.',
  );
  await fill(deployment.redis, KEY, size);
  const before = await describe(deployment, KEY);

  const tasks = Array.from({ length: WRITERS }, (_, writer) => ({
    site: deployment.site,
    size,
    writer,
    writers: WRITERS,
  }));
  const stops = await Promise.all(tasks.map(startWriter));
  await keyshard(deployment, 'split', KEY, '--shards', 'auto', '--yes');
  // Only spread shards are made by a copy, which stays until it is freed.
  if (deployment.site.kind === 'cluster') await keyshard(deployment, 'cleanup', KEY, '--yes');
  const reports = await Promise.all(stops.map((stop) => stop()));

  const changed = new Map(reports.flatMap((report) => report.changed));
  changed.set('visits', String(sum(reports.map((report) => report.visits))));
  const [checked, wrongFields] = await countWrongFields(
    new ShardedHash(deployment.redis, KEY),
    size,
    changed,
  );
  const after = await describe(deployment, (await deployment.keys(`${KEY}*:1`))[0]!);

  const names = ['shards', 'fields', 'fields in the biggest key', 'memory', 'stall from HGETALL of one key'];
  console.log(
    [
      '',
      ...table([['', 'before', 'after'], ...names.map((name, row) => [name, before[row]!, after[row]!])]),
    ].join('\n'),
  );
  const errors = reports.flatMap((report) => report.errors);
  const wrongReplies = sum(reports.map((report) => report.wrongReplies));
  console.log(
    `\n${formatCount(sum(reports.map((report) => report.calls)))} calls by the writers: ${wrongReplies} wrong replies, ${errors.length} errors.`,
  );
  console.log(
    `${formatCount(checked)} fields checked against what the writers were told: ${wrongFields} wrong or lost.`,
  );
  errors.forEach((error) => console.error(error));
  return wrongReplies + errors.length + wrongFields === 0;
}
