import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import { constants, rmSync } from 'node:fs';
import { copyFile, mkdtemp, open } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Redis } from 'ioredis';
import { invalidArgument } from '../arguments';
import { KeyshardError } from '../errors';

export interface BackupOptions {
  /** The program to start. Default: redis-server, or else valkey-server. */
  server?: string;
  db: number;
  keyPrefix?: string;
  signal: AbortSignal;
}

const HEADER_BYTES = 9;
const LOG_CHARACTERS_KEPT = 20_000;

async function readHeader(path: string): Promise<string> {
  const file = await open(path);
  try {
    const { buffer } = await file.read(Buffer.alloc(HEADER_BYTES), 0, HEADER_BYTES, 0);
    return buffer.toString('latin1');
  } finally {
    await file.close();
  }
}

async function checkHeader(path: string): Promise<void> {
  let header: string;
  try {
    header = await readHeader(path);
  } catch (error) {
    throw invalidArgument(`Cannot read ${path}: ${(error as Error).message}`);
  }
  if (!/^(REDIS\d{4}|VALKEY\d{3})/.test(header)) {
    throw invalidArgument(`${path} is not an RDB file. If it is compressed, unpack it first.`);
  }
}

/** Starts the first of `programs` that is installed. */
async function launch(programs: string[], folder: string): Promise<ChildProcess> {
  // No TCP port, and nothing saved: the copy can be reached only through a socket in a private folder.
  const settings = {
    port: 0,
    unixsocket: 'redis.sock',
    dir: folder,
    dbfilename: 'copy.rdb',
    save: '',
    databases: 1024,
  };
  const args = Object.entries(settings).flatMap(([name, value]) => [`--${name}`, String(value)]);
  for (const program of programs) {
    const child = spawn(program, args, { stdio: ['ignore', 'pipe', 'pipe'] });
    try {
      await once(child, 'spawn');
      return child;
    } catch {
      // This program could not be started, so try the next.
    }
  }
  throw invalidArgument(
    `--rdb needs a Redis server on this machine, and ${programs.join(' or ')} could not be started. Install one, or pass --redis-server <path>.`,
  );
}

/** Resolves when the server has loaded the file, and rejects with the likely reason if it exits instead. */
function untilLoaded(child: ChildProcess, path: string, signal: AbortSignal): Promise<void> {
  return new Promise((resolve, reject) => {
    let log = '';
    const onOutput = (chunk: Buffer): void => {
      log = (log + chunk.toString()).slice(-LOG_CHARACTERS_KEPT);
      if (/ready to accept connections/i.test(log)) resolve();
    };
    child.stdout!.on('data', onOutput);
    child.stderr!.on('data', onOutput);
    const interrupt = (): void =>
      reject(new KeyshardError('INTERRUPTED', 'Interrupted. There is no report.'));
    if (signal.aborted) interrupt();
    signal.addEventListener('abort', interrupt);
    child.once('close', () => {
      const version = /version=([\d.]+)/.exec(log)?.[1] ?? 'of unknown version';
      const isNewer = /Can't handle RDB format version|Wrong signature/.test(log);
      // The log is not shown: for a damaged file it can quote stored data.
      const problem = isNewer
        ? `is newer than the local server (${version}) can read. Pass a newer one with --redis-server <path>`
        : `could not be loaded by the local server (${version}): it is cut short or damaged, or needs a module or more memory`;
      reject(invalidArgument(`${path} ${problem}.`));
    });
  });
}

/** Loads a copy of an RDB file into a throwaway server, and removes both afterwards. */
export async function withBackup<Result>(
  path: string,
  { server, db, keyPrefix = '', signal }: BackupOptions,
  use: (client: Redis) => Promise<Result>,
): Promise<Result> {
  await checkHeader(path);
  const folder = await mkdtemp(join(tmpdir(), 'keyshard-rdb-'));
  let child: ChildProcess | undefined;
  const removeAll = (): void => {
    child?.kill('SIGKILL');
    rmSync(folder, { recursive: true, force: true });
  };
  process.once('exit', removeAll);
  const client = new Redis({
    path: join(folder, 'redis.sock'),
    keyPrefix,
    protocol: 2,
    lazyConnect: true,
    retryStrategy: null,
    disconnectTimeout: 0,
  }).on('error', () => undefined);
  try {
    await copyFile(path, join(folder, 'copy.rdb'), constants.COPYFILE_FICLONE);
    child = await launch(server ? [server] : ['redis-server', 'valkey-server'], folder);
    await untilLoaded(child, path, signal);
    await client.select(db);
    return await use(client);
  } finally {
    client.disconnect();
    removeAll();
    process.off('exit', removeAll);
  }
}
