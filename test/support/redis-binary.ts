import { spawnSync } from 'node:child_process';
import { existsSync, readdirSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { unpackDebian } from './debian';
import { ROOT } from './paths';

export interface Binary {
  command: string;
  env: NodeJS.ProcessEnv;
}

const DEBIAN_PACKAGES = ['redis-tools', 'libjemalloc2', 'liblzf1', 'libatomic1'];
const UNPACKED = join(ROOT, '.cache/redis');

/** The major version, or NaN if it does not run. */
export function versionOf(command: string, env = process.env) {
  const { stdout } = spawnSync(command, ['--version'], { encoding: 'utf8', env });
  return Number(/v=(\d+)/.exec(stdout ?? '')?.[1]);
}

function isRecentEnough(command: string, env = process.env) {
  return versionOf(command, env) >= 7;
}

function unpackDebianPackages() {
  if (!unpackDebian(UNPACKED, DEBIAN_PACKAGES)) return;
  // One program, whose name selects its mode.
  symlinkSync('redis-check-rdb', join(UNPACKED, 'usr/bin/redis-server'));
}

/** A program of Debian's Redis package, unpacked if need be. */
export function debianRedis(program: string): Binary {
  if (!existsSync(UNPACKED)) unpackDebianPackages();
  const libraries = readdirSync(join(UNPACKED, 'usr/lib')).map((folder) => join(UNPACKED, 'usr/lib', folder));
  return {
    command: join(UNPACKED, 'usr/bin', program),
    env: { ...process.env, LD_LIBRARY_PATH: libraries.join(':') },
  };
}

function find(): Binary {
  const chosen = process.env.KEYSHARD_REDIS_SERVER;
  const command = (chosen ? [chosen] : ['redis-server', 'valkey-server']).find((name) =>
    isRecentEnough(name),
  );
  if (command) return { command, env: process.env };
  if (chosen)
    throw new Error(`KEYSHARD_REDIS_SERVER is ${chosen}, which is not Redis 7.0 or later, or Valkey.`);

  const hint = process.platform === 'darwin' ? 'brew install redis' : 'sudo apt-get install redis-server';
  const missing = `Redis 7.0 or later is needed. Run \`${hint}\`, or set KEYSHARD_REDIS_SERVER to a server's path.`;
  let unpacked: Binary;
  try {
    unpacked = debianRedis('redis-server');
  } catch (cause) {
    throw new Error(missing, { cause });
  }
  if (!isRecentEnough(unpacked.command, unpacked.env)) throw new Error(missing);
  return unpacked;
}

let found: ReturnType<typeof find> | undefined;

export function redisBinary() {
  return (found ??= find());
}
