import assert from 'node:assert/strict';
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { ROOT } from '../support/paths';

function proseOf(path: string) {
  return readFileSync(path, 'utf8').replace(/^ *```[^]*?^ *```/gm, '');
}

function anchorsOf(path: string) {
  return Array.from(proseOf(path).matchAll(/^#+ (.*)/gm), ([, heading]) =>
    heading!
      .toLowerCase()
      .replace(/[^\w\- ]/g, '')
      .replaceAll(' ', '-'),
  );
}

function brokenLinksIn(page: string) {
  const links = Array.from(proseOf(page).matchAll(/\]\((?!https?:)([^)]+)\)/g), ([, link]) => link!);
  return links.filter((link) => {
    const [file, anchor] = link.split('#');
    const target = file ? join(dirname(page), file) : page;
    return !existsSync(target) || (anchor !== undefined && !anchorsOf(target).includes(anchor));
  });
}

function filesIn(folder: string, extension: string) {
  const names = readdirSync(join(ROOT, folder), { recursive: true, encoding: 'utf8' });
  return names.filter((name) => name.endsWith(extension)).map((name) => join(ROOT, folder, name));
}

/** The manual's links, and the pages that messages and comments name. */
export function checkLinks() {
  const pages = [join(ROOT, 'README.md'), join(ROOT, 'CHANGELOG.md'), ...filesIn('docs', '.md')];
  const named = filesIn('src', '.ts').flatMap(
    (file) => readFileSync(file, 'utf8').match(/docs\/[\w-]+\.md/g) ?? [],
  );
  assert.deepEqual(
    [...pages.flatMap(brokenLinksIn), ...named.filter((page) => !existsSync(join(ROOT, page)))],
    [],
  );
}
