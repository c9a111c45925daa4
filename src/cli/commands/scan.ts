import { type Command, Option } from 'commander';
import { invalidArgument } from '../../arguments';
import { readReport, withGrowth } from '../../inspect/growth';
import { scanKeys, type ScanOptions } from '../../inspect/scan';
import type { Limits, ScanReport } from '../../inspect/scan-report';
import { emitMigrations, type Emitted } from '../../migrations/emit';
import { describeRefusedCall } from '../../move/plan/noted-needs';
import { formatCount } from '../../quantities';
import type { RedisClient } from '../../redis/client';
import { withBackup } from '../backup-server';
import { type Context, defineAction } from '../context';
import { checkWritable, saveFile } from '../files';
import { parseBytes, parseCount, repeated } from '../flags';
import { printLines, show } from '../output';
import { scanCsv, scanPrometheus, scanText } from '../reports/scan-formats';
import { scanHtml } from '../reports/scan-page';
import { parseWebhook, sendWebhook } from '../webhook';

interface Flags extends Partial<Limits> {
  match?: string;
  ignore?: string[];
  rate?: number;
  top: number;
  samples?: number;
  csv?: boolean;
  prometheus?: boolean;
  html?: string;
  since?: string;
  webhook?: string;
  emitMigrations?: string;
  rdb?: string;
  db?: number;
  replicas?: boolean;
  redisServer?: string;
}

interface Outcome {
  report: ScanReport;
  /** Only with --emit-migrations. */
  migrations?: Emitted[];
}

/**
 * Removes the traffic figures, the slow log and the advice on settings from the report of a backup. They describe the
 * throwaway server that loaded the file, and would mislead.
 */
function asOfBackup(report: ScanReport): ScanReport {
  const nodes = report.nodes.map((node) => ({ ...node, opsPerSecond: null, connections: null }));
  const notice =
    'This is a backup: it has no traffic, slow log or settings, and keys that have expired since are left out.';
  return {
    ...report,
    nodes,
    skew: { ...report.skew, opsPerSecond: null, connections: null },
    slowKeys: [],
    advice: [],
    notices: [...report.notices, notice],
  };
}

function scanOptionsOf(context: Context<Flags>): ScanOptions {
  const { flags } = context;
  const namedDatabase = flags.rdb === undefined ? context.address.db : flags.db;
  return {
    match: flags.match,
    ignore: flags.ignore,
    replicas: flags.replicas,
    allDatabases: namedDatabase === undefined,
    rate: flags.rate,
    top: flags.top,
    samples: flags.samples,
    maxStringBytes: flags.maxStringBytes,
    noticeStringBytes: flags.noticeStringBytes,
    maxElements: flags.maxElements,
    maxBytes: flags.maxBytes,
    signal: context.signal,
    onProgress: (keys) => context.display.onStatus(`${formatCount(keys)} keys scanned`),
  };
}

/**
 * Scans the server or the backup, and writes any migration files. Writing them samples the keys, so it has to happen
 * before a backup's server is stopped.
 */
async function scanAndEmit(context: Context<Flags>): Promise<Outcome> {
  const { rdb, db = 0, redisServer, keyPrefix, emitMigrations: folder } = context.flags;
  const options = scanOptionsOf(context);
  const run = async (client: RedisClient): Promise<Outcome> => {
    const report = await scanKeys(client, options);
    return {
      report: rdb ? asOfBackup(report) : report,
      migrations: folder === undefined ? undefined : await emitMigrations(client, report, folder),
    };
  };
  if (rdb === undefined) return run(await context.connectAsApplication({ takesReplica: true }));
  return withBackup(rdb, { server: redisServer, db, keyPrefix, signal: context.signal }, run);
}

function describeEmitted({ key, path, note = '' }: Emitted): string {
  const subject = path ? `Wrote ${path}.` : `${show(key)}:`;
  return `${subject} ${note}`.trim();
}

function print(context: Context<Flags>, { report, migrations }: Outcome): void {
  const { csv, prometheus, top } = context.flags;
  const emitted = migrations?.map(describeEmitted) ?? [];
  if (!csv && !prometheus) {
    context.result({ ...report, migrations }, [...scanText(report, top), ...emitted]);
    return;
  }
  context.display.stop();
  process.stdout.write(csv ? scanCsv(report) : scanPrometheus(report));
  // CSV and Prometheus text have no place for sentences, so these go to stderr.
  const problems = report.damagedKeys.map(({ problem }) => problem);
  const refusals = report.refusingKeys.map((row) => `${show(row.key)} refused ${describeRefusedCall(row)}`);
  printLines(process.stderr, [...problems, ...refusals, ...report.notices, ...emitted]);
}

async function runScan(context: Context<Flags>): Promise<void> {
  const { flags } = context;
  if (flags.db !== undefined && flags.rdb === undefined) {
    throw invalidArgument('--db goes with --rdb. For a server, put the database in the URL.');
  }
  // A scan may take long, so the flags that are used only after it are checked first.
  const webhook = flags.webhook ? parseWebhook(flags.webhook) : undefined;
  const earlier = flags.since === undefined ? undefined : await readReport(flags.since);
  await checkWritable(flags.html);

  const { report: scanned, migrations } = await scanAndEmit(context);
  const report = earlier ? withGrowth(scanned, earlier) : scanned;
  print(context, { report, migrations });
  if (flags.html !== undefined) await saveFile(flags.html, scanHtml(report));
  if (report.bigKeyCount + report.damagedKeys.length + report.refusingKeys.length === 0) return;
  process.exitCode = 1;
  if (webhook) await sendWebhook(webhook, report);
}

export function addScan(program: Command): void {
  const command = program
    .command('scan')
    .description('find the big keys in every database, or the one in the URL')
    .option('--match <pattern>', 'only keys that match')
    .option('--ignore <pattern>', 'leave keys out of the findings; repeat it for more', repeated)
    .option('--replicas', 'on a cluster, read a replica of each primary')
    .option('--max-elements <n>', 'the limit for a collection (default: 10000)', parseCount)
    .option('--max-bytes <size>', 'the limit for a collection (default: 10MB)', parseBytes)
    .option('--max-string-bytes <size>', 'the limit for a string (default: 1MB)', parseBytes)
    .option('--notice-string-bytes <size>', 'mention strings over this (default: 10kB)', parseBytes)
    .option('--top <n>', 'the length of each ranking', parseCount, 10)
    .option(
      '--samples <n>',
      'elements of a key that may be sampled for its size (default: 10000)',
      parseCount,
    )
    .option('--rate <keys/s>', 'go no faster than this on each node', parseCount)
    .option('--emit-migrations <folder>', 'write a migration file for each finding')
    .addOption(new Option('--csv', 'print CSV').conflicts(['json', 'prometheus']))
    .addOption(new Option('--prometheus', 'print Prometheus text').conflicts('json'))
    .option('--html <file>', 'also write a page with a treemap')
    .option('--since <file>', 'show growth since this earlier --json report')
    .addOption(
      new Option('--webhook <url>', 'POST the findings here, if there are any').env('KEYSHARD_WEBHOOK'),
    )
    .option('--rdb <file>', 'scan a backup in a throwaway local server, instead of --url')
    .option('--db <n>', 'the database of the backup (default: all)', (text) =>
      text === '0' ? 0 : parseCount(text),
    )
    .addOption(
      new Option('--redis-server <path>', 'the server program for --rdb').env('KEYSHARD_REDIS_SERVER'),
    );

  defineAction<Flags>(command, {}, runScan);
}
