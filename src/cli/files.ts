import { constants } from 'node:fs';
import { access, rename, writeFile } from 'node:fs/promises';
import { dirname } from 'node:path';
import { invalidArgument } from '../arguments';

function cannotWrite(path: string): (error: Error) => never {
  return (error) => {
    throw invalidArgument(`Cannot write ${path}: ${error.message}`);
  };
}

/**
 * Throws unless the file's folder is writable, so that a mistyped folder is found before a long run and not after it.
 */
export async function checkWritable(path: string | undefined): Promise<void> {
  if (path !== undefined) await access(dirname(path), constants.W_OK).catch(cannotWrite(path));
}

export function saveFile(path: string, text: string): Promise<void> {
  return writeFile(path, text).catch(cannotWrite(path));
}

/** Replaces a file atomically, for one that another program may read at any moment. */
export async function replaceFile(path: string, text: string): Promise<void> {
  const draft = `${path}.${process.pid}.tmp`;
  await saveFile(draft, text);
  await rename(draft, path).catch(cannotWrite(path));
}
