import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import type { Redis } from 'ioredis';
import { Migrator, type MigratorOptions } from '../../src';
import { scratchFolder } from './children';

/** `call` is source code, such as `boundList({ ... })`. */
export function sourceOf(call: string) {
  return `import { ${call.split('(')[0]}, json, number } from 'keyshard';\nexport default ${call};\n`;
}

/** A folder with the files 1.ts, 2.ts and so on. */
export function migrationFolder(...calls: string[]) {
  const dir = scratchFolder();
  calls.forEach((call, index) => writeFileSync(join(dir, `${index + 1}.ts`), sourceOf(call)));
  return dir;
}

export function migrator(redis: Redis, dir: string, options: MigratorOptions = {}) {
  return new Migrator(redis, { dir, allowDirectCalls: true, ...options });
}
