import { execFileSync } from 'node:child_process';

export function run(cwd: string, command: string, args: string[], env = {}) {
  try {
    return execFileSync(command, args, {
      cwd,
      encoding: 'utf8',
      timeout: 300_000,
      env: { ...process.env, ...env },
      stdio: 'pipe',
    });
  } catch (error: any) {
    throw new Error(`${command} ${args.join(' ')}\n${error.stdout}${error.stderr}`, { cause: error });
  }
}
