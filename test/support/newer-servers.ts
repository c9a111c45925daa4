// Servers for the tests that depend on the version. Run as a program, this unpacks them from Debian.
import { readdirSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { unpackDebian } from './debian';
import { ROOT } from './paths';
import { type Binary, versionOf } from './redis-binary';

const UNPACKED = join(ROOT, '.cache/newer');
const LIBRARIES =
  'libc6 libatomic1 libgcc-s1 libjemalloc2 liblzf1 libssl3t64 libstdc++6 libsystemd0 libzstd1 zlib1g';

export const NEWER_SERVERS = {
  'Redis 8': { program: 'redis', major: 8, variable: 'KEYSHARD_REDIS_8' },
  'Valkey 9': { program: 'valkey', major: 9, variable: 'KEYSHARD_VALKEY_9' },
};
export type NewerServer = keyof typeof NEWER_SERVERS;

/** Looking for a server runs it, which costs too much to repeat for each test. */
const found = new Map<NewerServer, Binary | undefined>();

/** Undefined if there is none on this machine. */
export function newerBinary(name: NewerServer) {
  if (!found.has(name)) found.set(name, find(name));
  return found.get(name);
}

function find(name: NewerServer) {
  const { program, major, variable } = NEWER_SERVERS[name];
  const chosen = process.env[variable];
  const command = [
    chosen ?? join(UNPACKED, `${program}-server`),
    ...(chosen ? [] : [`${program}-server`]),
  ].find((candidate) => versionOf(candidate) >= major);
  if (chosen && !command) throw new Error(`${variable} is ${chosen}, which is not ${name} or later.`);
  return command ? { command, env: process.env } : undefined;
}

/** They need a newer libc than the machine may have, so each starts through that one's loader. */
function unpack() {
  rmSync(UNPACKED, { recursive: true, force: true });
  const packages = ['redis-tools/experimental', 'valkey-tools', ...LIBRARIES.split(' ')];
  unpackDebian(UNPACKED, packages, ['sid', 'experimental']);
  const libraries = `usr/lib/${readdirSync(join(UNPACKED, 'usr/lib')).find((name) => name.includes('-linux-'))}`;
  const loader = readdirSync(join(UNPACKED, libraries)).find((name) => name.startsWith('ld-linux'));
  for (const { program } of Object.values(NEWER_SERVERS)) {
    // One program, whose name selects its mode.
    symlinkSync(`${program}-check-rdb`, join(UNPACKED, `usr/bin/${program}-server`));
    const start = `exec "$here/${libraries}/${loader}" --library-path "$here/${libraries}" "$here/usr/bin/${program}-server" "$@"`;
    writeFileSync(join(UNPACKED, `${program}-server`), `#!/bin/sh\nhere=$(dirname "$0")\n${start}\n`, {
      mode: 0o755,
    });
  }
}

if (require.main === module) {
  const missing = () => (Object.keys(NEWER_SERVERS) as NewerServer[]).filter((name) => !find(name));
  try {
    if (missing().length > 0) unpack();
  } catch (error) {
    console.error(String(error));
  }
  for (const name of missing()) console.error(`There is no ${name} here, so its tests will be skipped.`);
}
