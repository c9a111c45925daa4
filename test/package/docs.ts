import assert from 'node:assert/strict';
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { ROOT } from '../support/paths';
import { run } from './run';

const GIVEN = `declare const redis: import('ioredis').Redis;
declare const db: { product(id: string): Promise<{ title: string; price: number; stock: number } | null> };
`;

function textOf(page: string) {
  return readFileSync(join(ROOT, page), 'utf8');
}

function blocksOf(text: string, language: string) {
  return Array.from(
    text.matchAll(new RegExp(`^\`\`\`${language}\\n([^]*?)^\`\`\``, 'gm')),
    ([, code]) => code!,
  );
}

function withoutTime(line: string) {
  return line.replace(/^\d{4}-\d\d-\d\dT[\d:.]+Z/, 'TIME');
}

/** Writes the files of the migrations' worked example, and runs its commands. A comment after a command is its output. */
function followGuide(project: string, url: string) {
  const guide = /^## A worked example$[^]*?^## /m.exec(textOf('docs/migrations.md'))![0];
  for (const code of blocksOf(guide, 'ts')) {
    const path = join(project, /^\/\/ (\S+)/.exec(code)![1]!);
    mkdirSync(dirname(path), { recursive: true });
    writeFileSync(path, code);
  }
  const lines = blocksOf(guide, 'sh').flatMap((block) => block.trim().split('\n'));
  assert.ok(lines.length > 5);
  for (const [command, due] of lines.map((line) => line.split(' # '))) {
    const output = run(project, 'sh', ['-c', command!], { REDIS_URL: url, NO_COLOR: '1' });
    if (due) assert.equal(withoutTime(output.trim()), withoutTime(due));
  }
}

/** In a project that has keyshard installed: compiles every TypeScript example, and follows the guide. */
export function checkDocs(project: string, url: string) {
  const pages = ['README.md', ...readdirSync(join(ROOT, 'docs')).map((page) => `docs/${page}`)].filter(
    (page) => page.endsWith('.md'),
  );
  const examples = pages.flatMap((page) =>
    blocksOf(textOf(page), 'ts').map(
      (code, index) => [`${page.replace(/\W/g, '-')}-${index}.mts`, code] as const,
    ),
  );
  for (const [file, code] of [...examples, ['given.d.ts', GIVEN] as const])
    writeFileSync(join(project, file), code);
  run(project, 'npx', [
    'tsc',
    '--strict',
    '--noEmit',
    '--module',
    'node20',
    '--types',
    'node',
    'given.d.ts',
    ...examples.map(([file]) => file),
  ]);
  followGuide(project, url);
}
