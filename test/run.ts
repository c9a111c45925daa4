// Runs the test files whose paths contain an argument, or all of them, a few processes at a time.
// uvu alone exits 0 in several cases where no test ran, so success is "every declared test passed".
import { execFileSync, fork } from 'node:child_process';
import { once } from 'node:events';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { run } from 'uvu/run';
import { adopt } from './support/children';
import { compiled } from './support/paths';
import { IS_NODE_20, V8_FLAGS } from './support/quick-start/options';
import { redisBinary } from './support/redis-binary';
import { share } from './support/share';
import { tally } from './support/tally';

/** Tests wait for about half of their time, so this many keep two cores busy. More only slow each other down. */
const PROCESSES = Number(process.env.PROCESSES ?? 5);

/**
 * The slowest files, each with the number of parts that its tests are dealt into. They start first and in this order,
 * so that no process is left with a long one when the others have finished. Files that mostly wait stand among
 * those that mostly compute, to keep the cores evenly busy.
 */
const SLOW_FILES: Record<string, number> = {
  'faults/faults.test.ts': 2,
  'structures/store.test.ts': 1,
  'collections/lost-switch.test.ts': 1,
  'move/old-code.test.ts': 1,
  'move/rehearsal.test.ts': 1,
  'commands/model.test.ts': 3,
  'proxy/proxy.test.ts': 1,
  'pacing/pacing.test.ts': 1,
  'inspect/scan.test.ts': 1,
  'cli/split.test.ts': 1,
  'collections/collector.test.ts': 1,
  'cache/partial-failure.test.ts': 1,
  'migrations/migrator.test.ts': 1,
  'services/imitations.test.ts': 1,
  'structures/split-object.test.ts': 1,
  'structures/contract.test.ts': 1,
  'migrations/maintain.test.ts': 1,
  'move/memory.test.ts': 1,
  'move/freeing.test.ts': 1,
  'cli/operations.test.ts': 1,
  'client/node-redis-contract.test.ts': 1,
  'client/contract.test.ts': 1,
  'move/field-ttls.test.ts': 1,
  'cache/fleet.test.ts': 1,
  'cache/hot-cache.test.ts': 1,
  'client/every-command.test.ts': 1,
  'bench/bench.test.ts': 1,
  'formats/released.test.ts': 1,
  'proxy/clients.test.ts': 1,
  'proxy/whole-reads.test.ts': 1,
  'collections/lease.test.ts': 1,
  'services/reach.test.ts': 1,
  'move/preflight.test.ts': 1,
  'structures/counter-life.test.ts': 1,
};

interface Job {
  file: string;
  part: number;
  parts: number;
}

async function runJob({ file, part, parts }: Job) {
  const path = join(__dirname, file);
  // This process may have run another part of the file.
  delete require.cache[path];
  share.begin(part, parts);
  // uvu would run the earlier files again.
  Object.assign(globalThis, { UVU_QUEUE: [] });
  const name = parts > 1 ? `${file} (part ${part + 1} of ${parts})` : file;
  await run([{ name, file: path }], { bail: false });
}

/** Asks for one job after another, so that no process is left with all the slow ones. */
async function runJobs() {
  for (;;) {
    process.send!('next');
    const [job] = await once(process, 'message');
    if (!job) break;
    await runJob(job);
  }
  process.stdout.write('', () => process.send!(tally, () => process.exit()));
}

async function runInChild(waiting: Job[]) {
  // Tests trust only certificates of their own, and reading others slows the start of every process that they spawn.
  const env = { QUICK_START: '1', ...process.env, NODE_EXTRA_CA_CERTS: undefined };
  const child = adopt(fork(__filename, { silent: true, env, execArgv: [...process.execArgv, ...V8_FLAGS] }));
  let output = '';
  // A process that dies before it has reported counts as one failure.
  let counted = { declared: 1, passed: 0, skipped: 0 };
  for (const stream of [child.stdout!, child.stderr!])
    stream.on('data', (chunk) => (output += String(chunk)));
  child.on('message', (message: 'next' | typeof tally) => {
    if (message === 'next') child.send(waiting.shift() ?? '');
    else counted = message;
  });
  await once(child, 'close');
  process.stdout.write(output.replace(/\n +Total:.*\n.*\n.*\n(.*\n)\n/g, '$1'));
  return counted;
}

function jobsFor(filters: string[]): Job[] {
  const chosen = readdirSync(__dirname, { recursive: true, encoding: 'utf8' })
    .filter((file) => file.endsWith('.test.ts'))
    .filter((file) => filters.length === 0 || filters.some((filter) => file.includes(filter)));
  const slow = Object.keys(SLOW_FILES).filter((file) => chosen.includes(file));
  const others = chosen.filter((file) => !slow.includes(file)).sort();
  return [...slow, ...others].flatMap((file) => {
    const parts = SLOW_FILES[file] ?? 1;
    return Array.from({ length: parts }, (_, part) => ({ file, part, parts }));
  });
}

async function runAll(filters: string[]) {
  redisBinary();
  if (IS_NODE_20) execFileSync(process.execPath, [...V8_FLAGS, compiled('test/support/quick-start/record')]);
  const jobs = jobsFor(filters);
  const results = await Promise.all(
    Array.from({ length: Math.min(PROCESSES, jobs.length) }, () => runInChild(jobs)),
  );
  const total = (count: keyof typeof tally) => results.reduce((sum, result) => sum + result[count], 0);
  const [passed, failed] = [total('passed'), total('declared') - total('passed')];
  console.log(`${passed} passed, ${failed} failed, ${total('skipped')} skipped`);
  process.exitCode = passed > 0 && failed === 0 ? 0 : 1;
}

void (process.send ? runJobs() : runAll(process.argv.slice(2)));
