import { createHash } from 'node:crypto';
import { readdir, readFile } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { join, resolve } from 'node:path';
import { KeyshardError, messageOf } from '../errors';
import { neutralize } from '../redis/quoting';
import { MIGRATION, type Migration } from './migration';

export const DEFAULT_FOLDER = 'migrations';

export interface MigrationFile {
  /** The file's name without its extension, so that a compiled file is the same migration. */
  readonly name: string;
  readonly checksum: string;
  readonly migration: Migration;
}

const EXTENSION = /\.[cm]?[jt]s$/i;

/** Hidden files, those that start with an underscore, and type declarations. */
const IGNORED = /^[._]|\.d\.[cm]?ts$/;

export function nameOf(file: string): string {
  return file.replace(EXTENSION, '');
}

export function isMigrationFile(file: string): boolean {
  return EXTENSION.test(file) && !IGNORED.test(file);
}

function broken(path: string, problem: string, cause?: unknown): KeyshardError {
  const oneLine = problem.replace(/\s*\n\s*/g, ' ').replace(/\.$/, '');
  return new KeyshardError('BAD_MIGRATION', neutralize(`${path}: ${oneLine}. Nothing was run.`), { cause });
}

/**
 * Reads a file as UTF-8, with its line endings normalized and no byte order mark. Those differ between checkouts of the
 * same file, and must not change its checksum.
 */
async function readSource(path: string): Promise<string> {
  const bytes = await readFile(path);
  try {
    return new TextDecoder('utf-8', { fatal: true }).decode(bytes).replace(/\r\n?/g, '\n');
  } catch {
    throw new Error('it is not UTF-8 text; save it as UTF-8');
  }
}

async function evaluate(source: string, filename: string): Promise<unknown> {
  // jiti is slow to load, so it is loaded only when there is a file to evaluate.
  const load = createRequire(__filename);
  const { createJiti } = load('jiti') as typeof import('jiti');
  // A file's import of 'keyshard' is given the running library, since a CLI that is installed globally is not in the
  // project's node_modules.
  const jiti = createJiti(filename, {
    virtualModules: { keyshard: load('../index') },
    fsCache: false,
    moduleCache: false,
    tryNative: false,
  });
  const exported = (await jiti.evalModule(source, { filename, async: true, forceTranspile: true })) as {
    default?: unknown;
  };
  return exported?.default ?? exported;
}

async function loadFile(folder: string, file: string): Promise<MigrationFile> {
  const path = join(folder, file);
  try {
    const source = await readSource(path);
    const migration = (await evaluate(source, resolve(path))) as Migration | undefined;
    if (!migration?.[MIGRATION]) {
      throw new Error('its default export is not a migration, such as shardHash({ ... })');
    }
    const checksum = createHash('sha256')
      .update(source.trimEnd())
      .update(JSON.stringify(migration.options))
      .digest('hex');
    return { name: nameOf(file).normalize(), checksum, migration };
  } catch (error) {
    throw broken(path, messageOf(error), error);
  }
}

/** Loads every file, so that a broken one is found before anything runs. */
export async function loadMigrations(folder: string): Promise<MigrationFile[]> {
  const names = await readdir(folder).catch((error: NodeJS.ErrnoException) => {
    const problem =
      error.code === 'ENOENT'
        ? 'there is no such folder; pass --dir, or run `keyshard migrate create`'
        : error.message;
    throw broken(folder, problem, error);
  });
  const files: MigrationFile[] = [];
  for (const file of names.filter(isMigrationFile).sort()) {
    const loaded = await loadFile(folder, file);
    if (files.some(({ name }) => name === loaded.name)) {
      throw broken(join(folder, file), 'another file has the same name, with another extension');
    }
    files.push(loaded);
  }
  return files;
}
