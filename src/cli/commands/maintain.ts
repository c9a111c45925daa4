import { setTimeout as sleep } from 'node:timers/promises';
import { type Command, Option } from 'commander';
import { connectionOf } from '../../adapters/connection-of';
import { hasCode, messageOf } from '../../errors';
import { DEFAULT_RETENTION_MS, emptyReport, type MaintenanceReport } from '../../migrations/maintenance';
import { collectorOf, ROUND_MS } from '../../protocol/collector/collector';
import { formatBytes, formatCount } from '../../quantities';
import { isTransient } from '../../redis/failures';
import { type Context, defineAction } from '../context';
import { checkWritable, replaceFile } from '../files';
import { addFolderFlag, addLedgerFlag, addRehearsalFlags, parseCount, parseDuration } from '../flags';
import { type MigratorFlags, migratorFor } from '../migrator';
import { show, withTime } from '../output';
import { gauge, prometheusText, singleGauge, unixSeconds } from '../reports/prometheus';

const LEAST_PAUSE_MS = 100;

interface Flags extends MigratorFlags {
  every?: number;
  retention: number;
  prometheus?: boolean;
  metricsFile?: string;
}

function describeAction({ migration, key, action, detail }: MaintenanceReport['actions'][number]): string {
  const subject = key === null ? migration : `${migration}: ${show(key)}`;
  return `${subject}: ${action}: ${detail}`;
}

function describeTotals({ counts, bytesFreed }: MaintenanceReport): string {
  const totals = Object.entries(counts)
    .filter(([, count]) => count > 0)
    .map(([action, count]) => `${formatCount(count)} ${action}`);
  if (totals.length === 0) return 'Nothing to do.';
  const freed = bytesFreed > 0 ? ` About ${formatBytes(bytesFreed)} freed.` : '';
  return `Keys: ${totals.join(', ')}.${freed}`;
}

function describe(report: MaintenanceReport): string[] {
  if (!report.ran) return ['Another run holds the ledger, so nothing was looked at.'];
  return [...report.actions.map(describeAction), ...report.notices, describeTotals(report)];
}

/** The Prometheus text for one run. `report` is undefined if the run ended with an error. */
function metrics(startedAt: string, report: MaintenanceReport | undefined): string {
  const { ran, counts, bytesFreed } = report ?? emptyReport();
  const byAction = Object.entries(counts).map(([action, value]) => ({ labels: { action }, value }));
  const hasFailed = !report || counts.failed > 0;
  return prometheusText([
    singleGauge('maintain_timestamp_seconds', 'When the last run began.', unixSeconds(startedAt)),
    singleGauge('maintain_failed', '1 if the last run, or its work on some key, failed.', Number(hasFailed)),
    singleGauge('maintain_ran', '0 if the last run failed, or another held the ledger.', Number(ran)),
    gauge('maintain_keys', 'What the last run did, by action.', byAction),
    singleGauge('maintain_freed_bytes', 'Memory that the last run freed.', bytesFreed),
  ]);
}

/**
 * Runs `maintain` once. The metrics are written even if the run fails, because those of the previous run would
 * otherwise go on saying that all is well.
 */
async function runOnce(context: Context<Flags>): Promise<MaintenanceReport> {
  const { retention, prometheus, metricsFile } = context.flags;
  const startedAt = new Date().toISOString();
  let report: MaintenanceReport | undefined;
  try {
    const migrator = await migratorFor(context);
    report = await migrator.maintain({ retentionMs: retention });
    if (!prometheus) context.result(report, describe(report).map(withTime));
    return report;
  } finally {
    // An interrupted run has not failed, so it writes no metrics.
    const text = report || !context.signal.aborted ? metrics(startedAt, report) : '';
    if (prometheus) process.stdout.write(text);
    if (metricsFile !== undefined && text !== '') await replaceFile(metricsFile, text);
  }
}

/**
 * Repeats the run until it is interrupted. An error that may be temporary is printed as a notice, and the loop goes on.
 * If Redis has never been reached, any error ends the loop, since the address is probably wrong.
 */
async function keepRunning(context: Context<Flags>, everyMs: number): Promise<void> {
  const { signal } = context;
  let collecting: NodeJS.Timeout | undefined;
  while (!signal.aborted) {
    try {
      await runOnce(context);
      collecting ??= await keepCollecting(context);
    } catch (error) {
      const mayPass = isTransient(error) || hasCode(error, 'MOVE_STOPPED', 'REDIS_ERROR');
      if (!context.isConnected || (!mayPass && !signal.aborted)) throw error;
      context.display.onNotice(messageOf(error));
    }
    await sleep(Math.max(everyMs, LEAST_PAUSE_MS), undefined, { signal }).catch(() => undefined);
  }
}

/**
 * Keeps the collector going between runs, so that the shards of expired keys are freed without waiting for the next
 * run. The collector works only in a client that is in use, so a timer reports a call to it once a round.
 */
async function keepCollecting(context: Context<Flags>): Promise<NodeJS.Timeout> {
  const connection = connectionOf(await context.connectAsApplication());
  return setInterval(() => collectorOf(connection).noteCall(connection.prefix), ROUND_MS).unref();
}

export function addMaintain(program: Command): void {
  const command = program
    .command('maintain')
    .description('keep applied migrations true, and free what is due');
  addFolderFlag(command);
  addLedgerFlag(command);
  command
    .option('--every <duration>', 'run again this long after each run, until stopped', parseDuration)
    .addOption(
      new Option('--retention <duration>', 'keep old copies for this long')
        .argParser(parseDuration)
        .default(DEFAULT_RETENTION_MS, '1d'),
    )
    .option('--rate <elements/s>', 'go no faster than this', parseCount)
    .addOption(new Option('--prometheus', 'print Prometheus text').conflicts('json'))
    .option('--metrics-file <file>', 'also replace this file with Prometheus text after each run');
  addRehearsalFlags(command);

  defineAction<Flags>(command, {}, async (context) => {
    const { every, metricsFile } = context.flags;
    await checkWritable(metricsFile);
    context.display.showsTimes = true;
    if (every === undefined) {
      const { counts } = await runOnce(context);
      if (counts.failed > 0) process.exitCode = 1;
    } else {
      await keepRunning(context, every);
    }
  });
}
