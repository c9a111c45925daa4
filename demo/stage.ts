import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { adopt } from '../test/support/children';
import type { Deployment } from '../test/support/deployment';
import { compiled, ROOT } from '../test/support/paths';

export function heading(text: string): void {
  console.log(`\n== ${text} ==`);
}

/** Runs the real command line, in view. */
export async function keyshard({ url }: Deployment, ...args: string[]): Promise<void> {
  console.log(`\n$ keyshard ${args.join(' ')}`);
  const options = { cwd: ROOT, stdio: 'inherit', env: { ...process.env, REDIS_URL: url } } as const;
  const [code] = (await once(
    adopt(spawn(process.execPath, [compiled('src/cli/main'), ...args], options)),
    'exit',
  )) as [number];
  if (code !== 0) throw new Error(`keyshard ${args[0]} exited with ${code}`);
}
