// Lets `npm test` and `npm start` work in a fresh clone: installs what is missing, then compiles.
import { execFileSync } from 'node:child_process';
import { existsSync, rmSync, statSync } from 'node:fs';

const run = (command, ...args) => execFileSync(command, args, { stdio: ['ignore', 2, 2] });
const installed = 'node_modules/.package-lock.json';

if (!existsSync(installed) || statSync(installed).mtimeMs < statSync('package-lock.json').mtimeMs - 5000) {
  run('npm', 'ci', '--ignore-scripts', '--include=dev');
}

// Child processes start from this build: through ts-node each would take seconds.
rmSync('.cache/build', { recursive: true, force: true });
run(
  process.execPath,
  'node_modules/typescript/bin/tsc',
  '--noEmit',
  'false',
  '--noCheck',
  '--outDir',
  '.cache/build',
);
