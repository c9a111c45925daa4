import type { ChildProcess } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

const children = new Set<ChildProcess>();
let scratch: string | undefined;

process.on('exit', () => {
  for (const child of children) child.kill('SIGKILL');
  if (scratch) rmSync(scratch, { recursive: true, force: true, maxRetries: 5 });
});
for (const signal of ['SIGINT', 'SIGTERM'] as const) process.on(signal, () => process.exit(130));

/** Makes sure that a child does not outlive this process. */
export function adopt<Child extends ChildProcess>(child: Child) {
  children.add(child);
  child.once('exit', () => children.delete(child));
  return child;
}

export async function kill(child: ChildProcess) {
  if (child.exitCode !== null || child.signalCode !== null) return;
  child.kill('SIGKILL');
  await once(child, 'exit');
}

/** A new folder outside the checkout, removed when this process ends. */
export function scratchFolder() {
  scratch ??= mkdtempSync(join(tmpdir(), 'keyshard-'));
  return mkdtempSync(join(scratch, 'd'));
}
