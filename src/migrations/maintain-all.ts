import { type Bytes, toName } from '../redis/bytes';
import { addAction, type Maintenance, type MaintenanceReport, reportingFailure } from './maintenance';
import type { Runnable } from './order';
import { type Run, RunContext } from './run-context';

/** Has each migration that has begun look after its keys, oldest first, and adds what they do to `report`. */
export async function maintainAll(
  run: Run,
  begun: readonly Runnable[],
  retentionMs: number,
  report: MaintenanceReport,
): Promise<void> {
  const failedKeys = new Set<Bytes>();
  for (const [at, one] of begun.entries()) {
    const later = begun.slice(at + 1).flatMap(({ file }) => file.migration.watched?.(run.connection) ?? []);
    const maintenance: Maintenance = {
      retentionMs,
      isApplied: one.entry!.state === 'applied',
      isSuperseded: (key, type) => later.some((other) => other.types.includes(type) && other.matches(key)),
      report(key, action, detail, bytesFreed = 0) {
        // Several steps may stumble on the same damaged key, and one report of it is enough.
        if (action === 'failed' && key !== null) {
          if (failedKeys.has(key)) return;
          failedKeys.add(key);
        }
        report.bytesFreed += bytesFreed;
        addAction(report, { migration: one.name, key: key === null ? null : toName(key), action, detail });
      },
    };
    const context = new RunContext(run, one);
    await one.file.migration
      .maintain?.(context, maintenance)
      .catch(reportingFailure(maintenance, null))
      .finally(() => context.end());
    for (const notice of context.rehearsal?.notices ?? []) {
      if (!report.notices.includes(notice)) report.notices.push(notice);
    }
  }
}
