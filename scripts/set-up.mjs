// Lets `npm test` and `npm start` work in a fresh clone: installs what is missing, then compiles.
import { execFileSync } from 'node:child_process';
import { existsSync, lstatSync, rmSync, statSync } from 'node:fs';

const run = (command, ...args) => execFileSync(command, args, { stdio: ['ignore', 2, 2] });
const installed = 'node_modules/.package-lock.json';

const isOutdated =
  !existsSync(installed) || statSync(installed).mtimeMs < statSync('package-lock.json').mtimeMs - 5000;
// A link leads to another checkout's packages, and `npm ci` would delete them there.
const isLinked = lstatSync('node_modules', { throwIfNoEntry: false })?.isSymbolicLink();

if (isOutdated && !isLinked) {
  run('npm', 'ci', '--ignore-scripts', '--include=dev');
}

// Each file is compiled by itself, which takes a third of the time. `npm run typecheck` checks the types.
const withoutTypes = ['--noCheck', '--noResolve', '--isolatedModules'];
const withSourceMaps = ['--inlineSourceMap', '--sourceRoot', process.cwd()];
const output = ['--noEmit', 'false', '--outDir', '.cache/build'];

// The tests and their child processes run this build: through ts-node each process would take seconds to start.
rmSync('.cache/build', { recursive: true, force: true });
run(process.execPath, 'node_modules/typescript/bin/tsc', ...withoutTypes, ...withSourceMaps, ...output);
