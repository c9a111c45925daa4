import { setTimeout as sleep } from 'node:timers/promises';
import { type Command, Option } from 'commander';
import { connectionOf } from '../../adapters/connection-of';
import { hasCode, messageOf } from '../../errors';
import { DEFAULT_FOLDER } from '../../migrations/files';
import { DEFAULT_LEDGER } from '../../migrations/ledger';
import { DEFAULT_RETENTION_MS, type MaintenanceReport } from '../../migrations/maintenance';
import { collectorOf, ROUND_MS } from '../../protocol/collector/collector';
import { formatBytes, formatCount } from '../../quantities';
import { isTransient } from '../../redis/failures';
import { defineAction, parseCount, parseDuration, withRehearsal } from '../context';
import { checkWritable, replaceFile } from '../files';
import { show } from '../output';
import { gauge } from '../reports/prometheus';
import { type MigratorFlags, migratorFor } from './migrate';

const LEAST_PAUSE_MS = 100;

interface Flags extends MigratorFlags {
  every?: number;
  retention: number;
  prometheus?: boolean;
  metricsFile?: string;
}

function describe({ ran, counts, bytesFreed, actions, notices }: MaintenanceReport): string[] {
  if (!ran) return ['Another run holds the ledger, so nothing was looked at.'];
  const totals = Object.entries(counts).flatMap(([action, count]) =>
    count > 0 ? `${formatCount(count)} ${action}` : [],
  );
  return [
    ...actions.map(
      ({ migration, key, action, detail }) =>
        `${migration}: ${key === null ? '' : `${show(key)}: `}${action}: ${detail}`,
    ),
    ...notices,
    totals.length > 0
      ? `Keys: ${totals.join(', ')}.${bytesFreed > 0 ? ` About ${formatBytes(bytesFreed)} freed.` : ''}`
      : 'Nothing to do.',
  ];
}

function metrics({ at, ran, counts, bytesFreed }: MaintenanceReport): string {
  const lines = [
    gauge('maintain_timestamp_seconds', 'When the last run began.', [
      [{}, Math.floor(Date.parse(at) / 1000)],
    ]),
    gauge('maintain_ran', '0 if another run held the ledger.', [[{}, Number(ran)]]),
    gauge(
      'maintain_keys',
      'What the last run did, by action.',
      Object.entries(counts).map(([action, count]) => [{ action }, count]),
    ),
    gauge('maintain_freed_bytes', 'Memory that the last run freed.', [[{}, bytesFreed]]),
  ];
  return `${lines.flat().join('\n')}\n`;
}

export function addMaintain(program: Command): void {
  const command = program
    .command('maintain')
    .description('keep applied migrations true, and free what is due')
    .option('--dir <folder>', 'where the migration files are', DEFAULT_FOLDER)
    .option('--ledger <key>', 'the key of the ledger', DEFAULT_LEDGER)
    .option('--every <duration>', 'run again this long after each run, until stopped', parseDuration)
    .addOption(
      new Option('--retention <duration>', 'keep old copies for this long')
        .argParser(parseDuration)
        .default(DEFAULT_RETENTION_MS, '1d'),
    )
    .option('--rate <elements/s>', 'go no faster than this', parseCount)
    .addOption(new Option('--prometheus', 'print Prometheus text').conflicts('json'))
    .option('--metrics-file <file>', 'also replace this file with Prometheus text after each run');
  withRehearsal(command);

  defineAction<Flags>(command, {}, async (context) => {
    const { every, retention, prometheus, metricsFile } = context.flags;
    await checkWritable(metricsFile);
    const migrator = await migratorFor(context);
    const runOnce = async (): Promise<boolean> => {
      const report = await migrator.maintain({ retentionMs: retention });
      if (prometheus) process.stdout.write(metrics(report));
      else context.result(report, describe(report));
      if (metricsFile !== undefined) await replaceFile(metricsFile, metrics(report));
      return report.counts.failed === 0;
    };
    if (every === undefined) return void (process.exitCode = (await runOnce()) ? 0 : 1);
    const { signal } = context;
    const connection = connectionOf(await context.connectAsApplication());
    // Expired keys should not wait for the next run.
    setInterval(() => collectorOf(connection).noteCall(connection.prefix), ROUND_MS).unref();
    while (!signal.aborted) {
      await runOnce().catch((error: unknown) => {
        if (!signal.aborted && !isTransient(error) && !hasCode(error, 'MOVE_STOPPED', 'REDIS_ERROR')) {
          throw error;
        }
        context.display.onNotice(messageOf(error));
      });
      await sleep(Math.max(every, LEAST_PAUSE_MS), undefined, { signal }).catch(() => undefined);
    }
  });
}
