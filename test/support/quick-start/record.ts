// Loads the modules that the tests' processes need, and saves where each was found and its bytecode.
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import Module from 'node:module';
import { dirname, join } from 'node:path';
import { serialize } from 'node:v8';
import type { Script } from 'node:vm';
import { compiled } from '../paths';
import { compile, execute, loader, lookupOf, type Recording, RECORDING_FILE } from './recording';

const resolved: Recording['resolved'] = new Map();
const scripts = new Map<string, { source: string; script: Script }>();

/** Undefined for a file that only the usual loader can run: JSON, an ES module, or one that hands out `import()`. */
function compileIfCommonJs(file: string) {
  if (!/\.c?js$/.test(file)) return undefined;
  const source = readFileSync(file, 'utf8').replace(/^\/\/# sourceMappingURL=.*/m, '');
  const usesImport = file.startsWith(dirname(compiled('src'))) ? /\bimport\(/ : /=> import\(/;
  if (usesImport.test(source)) return undefined;
  try {
    return { source, script: compile(file, source) };
  } catch {
    return undefined;
  }
}

function watchLoader() {
  const resolveAsUsual = loader._resolveFilename;
  loader._resolveFilename = (name: string, caller: Module | undefined, isMain: boolean, options?: object) => {
    const file = resolveAsUsual.call(loader, name, caller, isMain, options);
    resolved.set(lookupOf(name, caller, options), file);
    return file;
  };
  const loadAsUsual = loader.prototype.load;
  loader.prototype.load = function (this: Module, file: string) {
    const found = compileIfCommonJs(file);
    if (!found) return loadAsUsual.call(this, file);
    scripts.set(file, found);
    execute(this, file, found.script);
  };
}

function loadWhatProcessesNeed() {
  const load = Module.createRequire(__filename);
  const commandFolder = join(dirname(compiled('src/cli/main')), 'commands');
  for (const file of readdirSync(commandFolder)) load(join(commandFolder, file));
  for (const path of ['src/index', 'test/support/data', 'test/support/deployment']) load(compiled(path));
  // V8 compiles a function when it is first called, so this adds the parts of Babel that loading a migration runs.
  const migration =
    "import { shardHash } from 'keyshard';\nexport default shardHash({ key: 'a' as string });";
  const jiti = load('jiti').createJiti(__filename, { fsCache: false });
  jiti.transform({ source: migration, filename: 'migration.ts', ts: true, async: true });
}

function save() {
  const recording: Recording = { resolved, compiled: new Map() };
  for (const [file, { source, script }] of scripts)
    recording.compiled.set(file, { source: Buffer.from(source), bytecode: script.createCachedData() });
  writeFileSync(RECORDING_FILE, serialize(recording));
}

watchLoader();
loadWhatProcessesNeed();
save();
