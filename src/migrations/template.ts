import { mkdir, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { invalidArgument, onlyKnownOptions } from '../arguments';
import { DEFAULT_FOLDER } from './files';

/** For each kind, the options that a new file starts with. An empty name keeps it from running unedited. */
const BLANK_OPTIONS = {
  shardHash: ["key: '', // or match: 'cart:*', with minSize", "shards: 'auto',"],
  shardSet: ["key: '',", "shards: 'auto',"],
  shardSortedSet: ["key: '',", "shards: 'auto',"],
  chunkString: ["key: '', // or match: 'blob:*', with minSize in bytes"],
  importShards: [
    "key: '',",
    "from: '', // 'old' for old:0, old:1 and so on",
    'count: 256,',
    "shards: 'auto',",
  ],
  boundList: [
    "key: '', // or match: 'recent:*'",
    'max: 100,',
    "keep: '', // 'head' if LPUSH fills it, 'tail' if RPUSH does",
  ],
  trimStream: [
    "key: '', // or match: 'events:*'",
    'maxLength: undefined, // or maxAgeMs; older entries go for good',
  ],
  splitObjects: ["prefix: '',", 'hot: [],'],
};

export type Kind = keyof typeof BLANK_OPTIONS;
export const KINDS = Object.keys(BLANK_OPTIONS) as Kind[];

/** The text of a migration file. `optionLines` are source code, and go in unescaped. */
export function migrationSource(kind: Kind, optionLines: readonly string[]): string {
  const options = optionLines.map((line) => `  ${line}\n`).join('');
  return `import { ${kind} } from 'keyshard';\n\nexport default ${kind}({\n${options}});\n`;
}

/** The time as YYYYMMDDhhmmss. It is in UTC, so that files from different people sort by when they were made. */
export function timestamp(): string {
  return new Date().toISOString().replace(/\D/g, '').slice(0, 14);
}

/** Writes a migration file, and resolves to its path. It fails rather than overwrite a file. */
export async function writeMigration(folder: string, file: string, source: string): Promise<string> {
  const path = join(folder, file);
  try {
    await mkdir(folder, { recursive: true });
    await writeFile(path, source, { flag: 'wx' });
  } catch (error) {
    throw invalidArgument(`Cannot write ${path}: ${(error as Error).message}`);
  }
  return path;
}

export interface CreateOptions {
  dir?: string;
  /** Default 'shardHash'. */
  kind?: Kind;
  /** Write a .mjs file instead of TypeScript. */
  js?: boolean;
}

/** Writes a new migration file to be filled in. Resolves to its path. */
export async function createMigration(name: string, options: CreateOptions = {}): Promise<string> {
  onlyKnownOptions('createMigration', options, ['dir', 'kind', 'js']);
  const { dir = DEFAULT_FOLDER, kind = 'shardHash', js = false } = options;
  const slug = name.trim().replace(/\s+/g, '-');
  if (!/^[\p{L}\p{N}_-]{1,100}$/u.test(slug)) {
    throw invalidArgument("A migration's name is up to 100 letters, digits, _ and -.");
  }
  if (!KINDS.includes(kind)) throw invalidArgument(`kind must be one of ${KINDS.join(', ')}.`);
  return writeMigration(
    dir,
    `${timestamp()}-${slug}.${js ? 'mjs' : 'ts'}`,
    migrationSource(kind, BLANK_OPTIONS[kind]),
  );
}
