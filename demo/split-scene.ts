import { once } from 'node:events';
import { connect } from 'node:net';
import { keyStatus } from '../src';
import { table } from '../src/cli/output';
import { formatBytes, formatCount, formatDuration } from '../src/quantities';
import type { Deployment } from '../test/support/deployment';
import { HOST } from '../test/support/server';
import { fill, KEY } from './online-users';
import { heading, keyshard } from './stage';
import { underWriters, WRITERS } from './writers';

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

export async function splitScene(deployment: Deployment, size: number): Promise<boolean> {
  heading(`Split a hash of ${formatCount(size)} fields while ${WRITERS} processes write to it`);
  console.log(
    'They are written for raw ioredis, with a sliding TTL, pipelines and transactions. One line wraps their client.',
  );
  await fill(deployment.redis, KEY, size);
  const before = await describe(deployment, KEY);

  const { isRight, lines } = await underWriters(deployment, size, async () => {
    await keyshard(deployment, 'split', KEY, '--shards', 'auto', '--yes');
    // Only spread shards are made by a copy, which stays until it is freed.
    if (deployment.site.kind === 'cluster') await keyshard(deployment, 'cleanup', KEY, '--yes');
  });
  const after = await describe(deployment, (await deployment.keys(`${KEY}*:1`))[0]!);

  const names = ['shards', 'fields', 'fields in the biggest key', 'memory', 'stall from HGETALL of one key'];
  const rows = names.map((name, row) => [name, before[row]!, after[row]!]);
  console.log(['', ...table([['', 'before', 'after'], ...rows]), '', ...lines].join('\n'));
  return isRight;
}
