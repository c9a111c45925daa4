// Preloaded with `node -r`, this serves modules from the recording. Any that it lacks are loaded as usual.
import { readFileSync } from 'node:fs';
import type Module from 'node:module';
import { deserialize } from 'node:v8';
import { compile, execute, loader, lookupOf, type Recording, RECORDING_FILE } from './recording';

const { resolved, compiled } = deserialize(readFileSync(RECORDING_FILE)) as Recording;

const resolveAsUsual = loader._resolveFilename;
loader._resolveFilename = (name: string, caller: Module | undefined, isMain: boolean, options?: object) =>
  resolved.get(lookupOf(name, caller, options)) ?? resolveAsUsual.call(loader, name, caller, isMain, options);

const loadAsUsual = loader.prototype.load;
loader.prototype.load = function (this: Module, file: string) {
  const found = compiled.get(file);
  if (!found) return loadAsUsual.call(this, file);
  execute(this, file, compile(file, found.source.toString(), found.bytecode));
};
