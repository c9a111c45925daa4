import { execFileSync } from 'node:child_process';
import {
  existsSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  renameSync,
  writeFileSync,
} from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { ROOT } from './paths';

const COMMIT = '2261c41';
const BUILT = join(ROOT, '.cache/release-0.2.0');
const load = createRequire(__filename);

function build() {
  const archive = execFileSync('git', ['archive', COMMIT, 'src'], {
    cwd: ROOT,
    maxBuffer: 1e8,
    stdio: 'pipe',
  });
  mkdirSync(join(ROOT, '.cache'), { recursive: true });
  const folder = mkdtempSync(`${BUILT}-`);
  execFileSync('tar', ['-x', '-C', folder], { input: archive });
  const { transpile } = load('typescript');
  const options = {
    module: 'commonjs',
    target: 'es2023',
    useDefineForClassFields: false,
    esModuleInterop: true,
  };
  for (const file of readdirSync(folder, { recursive: true, encoding: 'utf8' }).filter((name) =>
    name.endsWith('.ts'),
  ))
    writeFileSync(
      join(folder, file.replace(/ts$/, 'js')),
      transpile(readFileSync(join(folder, file), 'utf8'), options),
    );
  renameSync(folder, BUILT);
}

/** Release 0.2.0 itself, built from the history. Undefined in a clone that lacks its commit. */
export function release020(): any {
  try {
    execFileSync('git', ['cat-file', '-e', COMMIT], { cwd: ROOT, stdio: 'pipe' });
  } catch {
    return undefined;
  }
  if (!existsSync(BUILT)) build();
  return load(join(BUILT, 'src/index.js'));
}
