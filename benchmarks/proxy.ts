import assert from 'node:assert/strict';
import { execFile, spawn, spawnSync } from 'node:child_process';
import { existsSync, readdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { withSharding } from '../src';
import { adopt, kill, scratchFolder } from '../test/support/children';
import { fillHash, split } from '../test/support/data';
import { unpackDebian } from '../test/support/debian';
import type { Deployment } from '../test/support/deployment';
import { BareClient, withProxy } from '../test/support/keyshard-proxy';
import { ROOT } from '../test/support/paths';
import { type Binary, debianRedis } from '../test/support/redis-binary';
import { freePort, HOST } from '../test/support/server';
import { alongside, until } from '../test/support/wait';
import { atLeast, atMost, interleave, type Row, thousands } from './compare';

const IDLE_CLIENTS = 1000;
const TARGETS = { forwarded: 0.4, sharded: 0.3 };
const WHOLE_READ = { clients: 6, values: 400_000, valueBytes: 100 };

function onPath(command: string): Binary | undefined {
  const { error } = spawnSync(command, ['--version']);
  return error ? undefined : { command, env: process.env };
}

/** twemproxy from Debian's package, unpacked into .cache/ if need be. */
function debianTwemproxy(): Binary {
  const folder = join(ROOT, '.cache/twemproxy');
  if (!existsSync(folder)) unpackDebian(folder, ['nutcracker', 'libyaml-0-2']);
  const libraries = readdirSync(join(folder, 'usr/lib')).map((name) => join(folder, 'usr/lib', name));
  const env = { ...process.env, LD_LIBRARY_PATH: libraries.join(':') };
  return { command: join(folder, 'usr/sbin/nutcracker'), env };
}

/** HSETs a second from 50 clients. */
async function hsetRate(port: number, key: string): Promise<number> {
  const { command, env } = onPath('redis-benchmark') ?? debianRedis('redis-benchmark');
  const args = `-h ${HOST} -p ${port} -c 50 -n 60000 -r 100000 --csv HSET ${key} __rand_int__ value`;
  const { stdout } = await promisify(execFile)(command, args.split(' '), { env });
  return Number(/value","([\d.]+)"/.exec(stdout)![1]);
}

async function startTwemproxy(serverPort: number): Promise<{ port: number; stop(): Promise<void> }> {
  const { command, env } = onPath('nutcracker') ?? debianTwemproxy();
  const port = await freePort();
  const statsPort = await freePort();
  const folder = scratchFolder();
  const file = join(folder, 'pool.yml');
  writeFileSync(
    file,
    `pool:\n  listen: ${HOST}:${port}\n  redis: true\n  servers:\n    - ${HOST}:${serverPort}:1\n`,
  );
  // Debian's build would otherwise write these two under /var/log and /run.
  const ownFiles = ['-o', join(folder, 'log'), '-p', join(folder, 'pid')];
  const args = ['-c', file, '-a', HOST, '-s', String(statsPort), ...ownFiles];
  const child = adopt(spawn(command, args, { env, stdio: 'ignore' }));
  await until('twemproxy listens', async () => (await new BareClient(port).ask('PING')).length);
  return { port, stop: () => kill(child) };
}

/** Several clients read all of one hash at once, while another measures how long the proxy takes to answer it. */
async function* wholeReads({ redis, url }: Deployment): AsyncGenerator<Row> {
  const { clients, values, valueBytes } = WHOLE_READ;
  const sharded = withSharding(redis, { keys: ['whole'], shards: 64 });
  const value = 'v'.repeat(valueBytes);
  for (let first = 0; first < values; first += 5000) {
    await sharded.hset(
      'whole',
      Array.from({ length: 5000 }, (_, at) => [`user:${first + at}`, value]).flat(),
    );
  }
  let slowestMs = 0;
  const bytes = await withProxy(url, ['--keys', 'whole'], async (running) => {
    const other = running.bare();
    const reading = Promise.all(Array.from({ length: clients }, () => running.bare().ask('HVALS whole')));
    const replies = await alongside(reading, 10, async () => {
      const startedAt = performance.now();
      await other.ask('PING');
      slowestMs = Math.max(slowestMs, performance.now() - startedAt);
    });
    for (const [reply] of replies) assert.ok(reply!.startsWith(`*${values}\r\n`));
    return running.residentBytes();
  });
  yield atMost(
    'Peak memory while six clients each read 400,000 values of 100 bytes',
    bytes / 1e6,
    400,
    ' MB',
  );
  yield { work: "Another client's slowest PING meanwhile", result: `${slowestMs.toFixed(0)} ms` };
}

/** It needs Linux. `redis-benchmark` and twemproxy's `nutcracker` come from the PATH, or else from Debian's packages. */
export async function* proxy(deployment: Deployment): AsyncGenerator<Row> {
  const { redis, url, site } = deployment;
  const direct = site.ports[0]!;
  await fillHash(redis, 'big', 10_000);
  await split(redis, 'big', 64);
  const twemproxy = await startTwemproxy(direct);
  const rounds = await withProxy(url, ['--keys', 'big'], ({ port }) =>
    interleave(5, {
      direct: () => hsetRate(direct, 'plain'),
      twemproxy: () => hsetRate(twemproxy.port, 'plain'),
      forwarded: () => hsetRate(port, 'plain'),
      sharded: () => hsetRate(port, 'big'),
    }),
  );
  await twemproxy.stop();
  for (const name of ['forwarded', 'sharded'] as const) {
    const work = `HSET from 50 clients, ${name}, against a direct connection`;
    yield atLeast(work, rounds.ratio(name, 'direct'), TARGETS[name], thousands(rounds.median(name)));
  }
  yield { work: 'The same through twemproxy', result: `${rounds.ratio('twemproxy', 'direct').toFixed(2)}x` };

  const bytes = await withProxy(url, ['--keys', 'big'], async (running) => {
    for (let client = 0; client < IDLE_CLIENTS; client++) await running.bare().ask('HGET big f1');
    return running.residentBytes();
  });
  yield atMost(
    'Peak memory with 1,000 idle clients that have each used a sharded key',
    bytes / 1e6,
    200,
    ' MB',
  );
  yield* wholeReads(deployment);
}
