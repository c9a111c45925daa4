import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { adopt } from './children';
import { compiled } from './paths';
import { QUICK_START } from './quick-start/options';

export function startProcess(command: string, args: string[], options: { env?: object; cwd?: string } = {}) {
  const env = { ...process.env, REDIS_URL: undefined, ...options.env };
  const child = adopt(spawn(command, args, { env, cwd: options.cwd, stdio: ['ignore', 'pipe', 'pipe'] }));
  const output = { stdout: '', stderr: '' };
  child.stdout.setEncoding('utf8').on('data', (chunk) => (output.stdout += chunk));
  child.stderr.setEncoding('utf8').on('data', (chunk) => (output.stderr += chunk));
  const result = once(child, 'close').then(([code]) => ({ code: code as number | null, ...output }));
  return { child, output, result };
}

export function startCli(
  url: string | undefined,
  args: (string | number)[],
  options: { env?: object; cwd?: string } = {},
) {
  return startProcess(process.execPath, [...QUICK_START, compiled('src/cli/main'), ...args.map(String)], {
    ...options,
    env: { REDIS_URL: url, ...options.env },
  });
}

export function cli(url: string | undefined, ...args: (string | number)[]) {
  return startCli(url, args).result;
}
