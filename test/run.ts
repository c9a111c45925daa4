// Runs the usual tests, or with --extended the others, or every test of the files whose paths contain an argument.
// uvu alone exits 0 in several cases where no test ran, so success is "every declared test passed".
import { execFileSync, fork } from 'node:child_process';
import { once } from 'node:events';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import { run } from 'uvu/run';
import { adopt } from './support/children';
import { chosen, type Selection, type Share } from './support/chosen';
import { compiled } from './support/paths';
import { IS_NODE_20, V8_FLAGS } from './support/quick-start/options';
import { redisBinary } from './support/redis-binary';
import { tally } from './support/tally';

/** Tests wait for about half of their time, so this many keep two cores busy. More only slow each other down. */
const PROCESSES = Number(process.env.PROCESSES ?? 5);

/**
 * The slowest files. They start first and in this order, so that no process is left with a long one when the others
 * have finished. Files that mostly wait stand among those that mostly compute, to keep the cores evenly busy.
 */
const SLOW_FILES =
  `faults/faults commands/model structures/store collections/lost-switch move/old-code move/rehearsal
move/freeing proxy/proxy pacing/pacing inspect/scan cli/split collections/collector collections/evicted-keys
cache/partial-failure migrations/migrator services/imitations structures/split-object structures/contract
proxy/whole-reads move/memory cli/operations collections/replica-reads move/field-ttls client/every-command
adapters/node-redis structures/counter-life migrations/maintain client/node-redis-contract formats/released
proxy/monitoring cache/fleet cache/hot-cache bench/bench together/drain collections/lease services/reach
move/preflight redis/walks move/stuck-rebalance client/contract client/behaviour structures/sharded-hash`
    .split(/\s+/)
    .map((name) => `${name}.test.ts`);

/** The extended tests of these files are too slow for one process, and are dealt out to this many. */
const PARTS: Record<string, number> = { 'faults/faults.test.ts': 3, 'commands/model.test.ts': 3 };

interface Job extends Share {
  file: string;
}

async function runJob(job: Job) {
  const { file, part, parts } = job;
  const path = join(__dirname, file);
  // This process may have run another part of the file.
  delete require.cache[path];
  chosen.begin(job);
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

function jobsFor(filters: string[], selection: Selection): Job[] {
  const files = readdirSync(__dirname, { recursive: true, encoding: 'utf8' })
    .filter((file) => file.endsWith('.test.ts'))
    .filter((file) => filters.length === 0 || filters.some((filter) => file.includes(filter)));
  const slow = SLOW_FILES.filter((file) => files.includes(file));
  const others = files.filter((file) => !slow.includes(file)).sort();
  return [...slow, ...others].flatMap((file) => {
    const parts = selection === 'usual' ? 1 : (PARTS[file] ?? 1);
    return Array.from({ length: parts }, (_, part) => ({ file, selection, part, parts }));
  });
}

/** Someone who names files wants all of their tests. */
function selectionFor(filters: string[], { extended }: { extended?: boolean }): Selection {
  if (extended) return 'extended';
  return filters.length > 0 ? 'all' : 'usual';
}

async function runAll() {
  const { values, positionals: filters } = parseArgs({
    options: { extended: { type: 'boolean' } },
    allowPositionals: true,
  });
  redisBinary();
  if (IS_NODE_20) execFileSync(process.execPath, [...V8_FLAGS, compiled('test/support/quick-start/record')]);
  const jobs = jobsFor(filters, selectionFor(filters, values));
  const results = await Promise.all(
    Array.from({ length: Math.min(PROCESSES, jobs.length) }, () => runInChild(jobs)),
  );
  const total = (count: keyof typeof tally) => results.reduce((sum, result) => sum + result[count], 0);
  const [passed, failed] = [total('passed'), total('declared') - total('passed')];
  console.log(`${passed} passed, ${failed} failed, ${total('skipped')} skipped`);
  process.exitCode = passed > 0 && failed === 0 ? 0 : 1;
}

void (process.send ? runJobs() : runAll());
