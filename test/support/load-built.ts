// Preloaded with `node -r`, this serves each .ts file from the build that `npm run set-up` has made, so that no process
// compiles anything. The module keeps its source's path, by which a test finds the files beside it.
import { readFileSync } from 'node:fs';
import { relative } from 'node:path';
import { compiled, ROOT } from './paths';

require.extensions['.ts'] = (module: any, file) => {
  const built = compiled(relative(ROOT, file).replace(/\.ts$/, ''));
  module._compile(readFileSync(built, 'utf8'), file);
};
