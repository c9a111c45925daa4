// The tests start about 300 processes, and each would find and compile the same 500 files. Node.js 20 has no compile
// cache, so `npm test` first records that work once (record.ts), and each process replays it (replay.ts).
import Module from 'node:module';
import { dirname, join } from 'node:path';
import { Script } from 'node:vm';

export interface Recording {
  /** The file that each `require` has led to, by `lookupOf`. */
  resolved: Map<string, string>;
  /** By file. A source is kept as bytes, so that a process decodes only those that it loads. */
  compiled: Map<string, { source: Buffer; bytecode: Buffer }>;
}

export const RECORDING_FILE = join(__dirname, 'recording.bin');

/** The private side of the CommonJS loader. */
export const loader = Module as any;

/** What decides which file a `require` leads to. */
export function lookupOf(name: string, caller: Module | undefined, options?: { paths?: string[] }) {
  return `${name}\n${options?.paths?.join() ?? caller?.path}`;
}

/** V8 compiles the source if the bytecode was made with other flags. */
export function compile(file: string, source: string, bytecode?: Buffer) {
  return new Script(Module.wrap(source), { filename: file, cachedData: bytecode });
}

/** Runs a module's code as the loader would. */
export function execute(module: Module, file: string, script: Script) {
  module.filename = file;
  const body = script.runInThisContext();
  body.call(module.exports, module.exports, Module.createRequire(file), module, file, dirname(file));
  module.loaded = true;
}
