import { keyStatus } from '../src';
import { table } from '../src/cli/output';
import { formatBytes, formatCount } from '../src/quantities';
import type { Deployment } from '../test/support/deployment';
import { alongside } from '../test/support/wait';
import { fill, KEY } from './online-users';
import { heading, keyshard } from './stage';
import { underWriters, WRITERS } from './writers';

const SIZE = 400_000;
const FULLNESS = 0.88;
const SAMPLE_EVERY_MS = 50;
/** The shares of the move at which the nodes' memory is shown. */
const MILESTONES = [0.25, 0.5, 0.75];

function memoryOf({ servers }: Deployment): Promise<number[]> {
  return Promise.all(servers.map(async (server) => Number(await server.info('used_memory'))));
}

/** One of three nodes is nearly full because of one hash, so there is no room for a second copy of it. */
export async function fullNodeScene(deployment: Deployment): Promise<boolean> {
  heading(
    `One hash of ${formatCount(SIZE)} fields fills a node. Split it while ${WRITERS} processes write to it`,
  );
  await fill(deployment.redis, KEY, SIZE);
  const before = await memoryOf(deployment);
  const maxmemory = Math.round(Math.max(...before) / FULLNESS);
  await deployment.configure('maxmemory', maxmemory);
  console.log(`Each of the three nodes has a maxmemory of ${formatBytes(maxmemory)}.`);

  const rowOf = (label: string, used: number[]): string[] => [
    label,
    ...used.map((bytes) => `${Math.round((100 * bytes) / maxmemory)}%`),
  ];
  const during: string[][] = [];
  let peaks = before;
  const sample = async (): Promise<void> => {
    const used = await memoryOf(deployment);
    peaks = peaks.map((peak, node) => Math.max(peak, used[node]!));
    const progress = (await keyStatus(deployment.redis, KEY)).move?.progress;
    const share = progress?.stage === 'move' ? progress.done / progress.total : 0;
    const isDue = share >= (MILESTONES[during.length] ?? Infinity);
    if (isDue) during.push(rowOf(`${Math.round(100 * share)}% moved`, used));
  };
  const { isRight, lines } = await underWriters(deployment, SIZE, () =>
    alongside(keyshard(deployment, 'split', KEY, '--shards', 'auto', '--yes'), SAMPLE_EVERY_MS, sample),
  );

  const header = ['of maxmemory', ...before.map((_, node) => `node ${node + 1}`)];
  const after = rowOf('after', await memoryOf(deployment));
  const rows = [header, rowOf('before', before), ...during, after, rowOf('at most', peaks)];
  console.log(['', ...table(rows), '', ...lines].join('\n'));
  return isRight;
}
