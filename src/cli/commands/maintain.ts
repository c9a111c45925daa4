import { setTimeout as sleep } from 'node:timers/promises';
import { type Command, Option } from 'commander';
import { connectionOf } from '../../adapters/connection-of';
import { hasCode, messageOf } from '../../errors';
import { DEFAULT_RETENTION_MS, type MaintenanceReport } from '../../migrations/maintenance';
import { collectorOf, ROUND_MS } from '../../protocol/collector/collector';
import { formatBytes, formatCount } from '../../quantities';
import { isTransient } from '../../redis/failures';
import { type Context, defineAction } from '../context';
import { checkWritable, replaceFile } from '../files';
import { addFolderFlag, addLedgerFlag, addRehearsalFlags, parseCount, parseDuration } from '../flags';
import { type MigratorFlags, migratorFor } from '../migrator';
import { show } from '../output';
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

function metrics({ at, ran, counts, bytesFreed }: MaintenanceReport): string {
  const byAction = Object.entries(counts).map(([action, value]) => ({ labels: { action }, value }));
  return prometheusText([
    singleGauge('maintain_timestamp_seconds', 'When the last run began.', unixSeconds(at)),
    singleGauge('maintain_ran', '0 if another run held the ledger.', Number(ran)),
    gauge('maintain_keys', 'What the last run did, by action.', byAction),
    singleGauge('maintain_freed_bytes', 'Memory that the last run freed.', bytesFreed),
  ]);
}

/** Runs again and again until it is interrupted. A failure that may pass is only a notice. */
async function keepRunning(
  context: Context<Flags>,
  everyMs: number,
  run: () => Promise<unknown>,
): Promise<void> {
  const { signal } = context;
  const connection = connectionOf(await context.connectAsApplication());
  // The collector works only in a client that is in use. This keeps it going, so expired keys need not wait for a run.
  setInterval(() => collectorOf(connection).noteCall(connection.prefix), ROUND_MS).unref();
  while (!signal.aborted) {
    try {
      await run();
    } catch (error) {
      const mayPass = isTransient(error) || hasCode(error, 'MOVE_STOPPED', 'REDIS_ERROR');
      if (!mayPass && !signal.aborted) throw error;
      context.display.onNotice(messageOf(error));
    }
    await sleep(Math.max(everyMs, LEAST_PAUSE_MS), undefined, { signal }).catch(() => undefined);
  }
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
    const { every, retention, prometheus, metricsFile } = context.flags;
    await checkWritable(metricsFile);
    const migrator = await migratorFor(context);
    const runOnce = async (): Promise<MaintenanceReport> => {
      const report = await migrator.maintain({ retentionMs: retention });
      if (prometheus) process.stdout.write(metrics(report));
      else context.result(report, describe(report));
      if (metricsFile !== undefined) await replaceFile(metricsFile, metrics(report));
      return report;
    };
    if (every === undefined) {
      const { counts } = await runOnce();
      if (counts.failed > 0) process.exitCode = 1;
    } else {
      await keepRunning(context, every, runOnce);
    }
  });
}
