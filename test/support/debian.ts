import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, mkdtempSync, readdirSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';

/** The machine's own mirror, whatever that is. */
function mirror() {
  const uris = execFileSync('apt-get', ['--print-uris', 'update'], { encoding: 'utf8' });
  return /^'(\S+)(?<!-security)\/dists\//m.exec(uris)![1]!;
}

function renameUnlessTaken(from: string, to: string) {
  try {
    renameSync(from, to);
    return true;
  } catch (error) {
    if (existsSync(to)) return false;
    throw error;
  }
}

/**
 * Unpacks Debian packages into `folder`, from `suites` or else from the machine's own. It needs no root:
 * the package lists are private, and nothing is installed. False if another process has filled `folder` meanwhile.
 */
export function unpackDebian(folder: string, packages: string[], suites?: string[]) {
  mkdirSync(dirname(folder), { recursive: true });
  const work = mkdtempSync(`${folder}-`);
  try {
    mkdirSync(join(work, 'lists/partial'), { recursive: true });
    const settings = [`Dir::State::lists=${work}/lists`, `Dir::Cache=${work}`, 'Debug::NoLocking=1'];
    if (suites) {
      writeFileSync(join(work, 'sources'), suites.map((suite) => `deb ${mirror()} ${suite} main\n`).join(''));
      settings.push(`Dir::Etc::sourcelist=${work}/sources`, 'Dir::Etc::sourceparts=-');
    }
    const apt = (...args: string[]) =>
      execFileSync('apt-get', [...settings.flatMap((setting) => ['-o', setting]), ...args], {
        cwd: work,
        stdio: 'pipe',
      });
    apt('update');
    apt('download', ...packages);
    for (const file of readdirSync(work).filter((name) => name.endsWith('.deb')))
      execFileSync('dpkg', ['-x', file, 'root'], { cwd: work });
    return renameUnlessTaken(join(work, 'root'), folder);
  } finally {
    rmSync(work, { recursive: true, force: true });
  }
}
