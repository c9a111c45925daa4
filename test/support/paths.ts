import { dirname, join } from 'node:path';

export const ROOT = dirname(require.resolve('keyshard/package.json'));

/** The build of a source file, given from the root and without its extension. */
export function compiled(path: string) {
  return join(ROOT, '.cache/build', `${path}.js`);
}
