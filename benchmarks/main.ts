// npm run bench [-- section ...]
import { execFileSync } from 'node:child_process';
import { cpus } from 'node:os';
import { type Deployment, startCluster, startStandalone } from '../test/support/deployment';
import { againstPeers, spread } from './cache';
import { calls } from './calls';
import { dropIn, transactions } from './client';
import { MISSED, type Row } from './compare';
import { contention } from './contention';
import { withDelay } from './delay';
import { freeing } from './freeing';
import { inPlace } from './in-place';
import { pagedReads } from './latency';
import { manyKeys } from './many-keys';
import { nodeRedis } from './node-redis';
import { plainKeys } from './plain';
import { proxy } from './proxy';
import { scanSpeed } from './scan';
import { setCalls, SORTED_QUERY_COLUMNS, sortedQueries } from './sets';
import { cliSplitSpeed, splitLatency, splitMemory, splitSpeed } from './split';
import { slidingTtl } from './ttl';
import { waitingPops } from './waiting';

interface Section {
  /** Yields usual rows, or the cells of each row if the section has `columns` of its own. */
  readonly rows: (deployment: Deployment) => AsyncGenerator<Row | string[]>;
  readonly columns?: string[];
  /** Starts its servers. The default is one standalone server. */
  readonly start?: () => Promise<Deployment>;
}

const USUAL_COLUMNS = ['Work', 'Result', 'Target'];

const SECTIONS: Record<string, Section> = {
  calls: { rows: calls },
  client: { rows: dropIn },
  'node-redis': { rows: nodeRedis },
  transactions: { rows: transactions },
  proxy: { rows: proxy },
  ttl: { rows: slidingTtl },
  plain: { rows: plainKeys },
  delay: { rows: withDelay },
  contention: { rows: contention },
  'paged-reads': { rows: pagedReads },
  'in-place': { rows: inPlace },
  freeing: { rows: freeing },
  'split-cli': { rows: cliSplitSpeed },
  'many-keys': { rows: manyKeys },
  'split-speed': { rows: splitSpeed },
  'split-latency': { rows: splitLatency },
  'split-memory': { rows: splitMemory },
  sets: { rows: setCalls },
  'sorted-queries': { rows: sortedQueries, columns: SORTED_QUERY_COLUMNS },
  waiting: { rows: waitingPops, start: startCluster },
  scan: { rows: scanSpeed },
  cache: { rows: againstPeers },
  'cache-spread': { rows: spread, start: startCluster },
};

function cellsOf({ work, result, target = '', isMet = true }: Row): string[] {
  return [work, result, isMet ? target : target + MISSED];
}

function printRow(cells: string[]): void {
  console.log(`| ${cells.join(' | ')} |`);
}

/** Prints a section's Markdown table, as docs/benchmarks.md has it. */
async function runSection(name: string): Promise<void> {
  const { rows, columns = USUAL_COLUMNS, start = startStandalone } = SECTIONS[name]!;
  const deployment = await start();
  const server = await deployment.servers[0]!.info('redis_version');
  console.log(
    `\n${name}: Redis ${server}, Node ${process.versions.node}, ${cpus().length} ${process.arch} cores\n`,
  );
  printRow(columns);
  printRow(columns.map(() => '---'));
  for await (const row of rows(deployment)) printRow(Array.isArray(row) ? row : cellsOf(row));
}

/** Each section gets a process of its own, so that none inherits another's heap or connections. */
async function main(names: string[]): Promise<void> {
  const allNames = Object.keys(SECTIONS);
  if (names.some((name) => !allNames.includes(name))) {
    throw new Error(`The sections are: ${allNames.join(', ')}`);
  }
  if (names.length === 1) return runSection(names[0]!);
  const chosen = names.length > 0 ? names : allNames;
  for (const name of chosen) execFileSync(process.execPath, [__filename, name], { stdio: 'inherit' });
}

main(process.argv.slice(2)).then(
  () => process.exit(),
  (error: unknown) => {
    console.error(error);
    process.exit(1);
  },
);
