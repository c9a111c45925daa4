import { execFileSync, spawnSync } from 'node:child_process';
import { existsSync, mkdirSync, mkdtempSync, readdirSync, renameSync, rmSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { ROOT } from './paths';

const DEBIAN_PACKAGES = ['redis-tools', 'libjemalloc2', 'liblzf1', 'libatomic1'];
const UNPACKED = join(ROOT, '.cache/redis');

function isRecentEnough(command: string, env = process.env) {
  const { stdout } = spawnSync(command, ['--version'], { encoding: 'utf8', env });
  return Number(/v=(\d+)/.exec(stdout ?? '')?.[1]) >= 7;
}

/** Needs no root: the package lists are private, and the packages are only unpacked. */
function unpackDebianPackages() {
  mkdirSync(join(ROOT, '.cache'), { recursive: true });
  const work = mkdtempSync(`${UNPACKED}-`);
  try {
    mkdirSync(join(work, 'lists/partial'), { recursive: true });
    const settings = [`Dir::State::lists=${work}/lists`, `Dir::Cache=${work}`, 'Debug::NoLocking=1'];
    const apt = (...args: string[]) =>
      execFileSync('apt-get', [...settings.flatMap((setting) => ['-o', setting]), ...args], {
        cwd: work,
        stdio: 'pipe',
      });
    apt('update');
    apt('download', ...DEBIAN_PACKAGES);
    for (const file of readdirSync(work).filter((name) => name.endsWith('.deb'))) {
      execFileSync('dpkg', ['-x', file, 'root'], { cwd: work });
    }
    // One program, whose name selects its mode.
    symlinkSync('redis-check-rdb', join(work, 'root/usr/bin/redis-server'));
    renameSync(join(work, 'root'), UNPACKED);
  } finally {
    rmSync(work, { recursive: true, force: true });
  }
}

function find() {
  const chosen = process.env.KEYSHARD_REDIS_SERVER;
  const command = (chosen ? [chosen] : ['redis-server', 'valkey-server']).find((name) =>
    isRecentEnough(name),
  );
  if (command) return { command, env: process.env };
  if (chosen)
    throw new Error(`KEYSHARD_REDIS_SERVER is ${chosen}, which is not Redis 7.0 or later, or Valkey.`);

  const hint = process.platform === 'darwin' ? 'brew install redis' : 'sudo apt-get install redis-server';
  const missing = `Redis 7.0 or later is needed. Run \`${hint}\`, or set KEYSHARD_REDIS_SERVER to a server's path.`;
  try {
    if (!existsSync(UNPACKED)) unpackDebianPackages();
  } catch (cause) {
    if (!existsSync(UNPACKED)) throw new Error(missing, { cause });
  }
  const libraries = readdirSync(join(UNPACKED, 'usr/lib')).map((folder) => join(UNPACKED, 'usr/lib', folder));
  const unpacked = {
    command: join(UNPACKED, 'usr/bin/redis-server'),
    env: { ...process.env, LD_LIBRARY_PATH: libraries.join(':') },
  };
  if (!isRecentEnough(unpacked.command, unpacked.env)) throw new Error(missing);
  return unpacked;
}

let found: ReturnType<typeof find> | undefined;

export function redisBinary() {
  return (found ??= find());
}
