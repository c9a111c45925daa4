import { stringify } from 'csv-stringify/sync';
import type { KeyRow, NodeRow, ScanReport } from '../../inspect/scan-report';
import { toBytes } from '../../redis/bytes';
import { show, table } from '../output';
import { gauge, type Labels, prometheusText, type Sample, singleGauge, unixSeconds } from './prometheus';
import { sectionsOf, summaryOf } from './scan-sections';

export function scanText(report: ScanReport, top: number): string[] {
  const sections = sectionsOf(report, top).flatMap(({ title, rows }) => [title, ...table(rows, '  '), '']);
  return [...sections, ...report.notices, summaryOf(report)];
}

type ListedKey = KeyRow & { level: string };

/** Each key that the report names, once, at the gravest level at which it is listed. */
function listedKeys(report: ScanReport): ListedKey[] {
  const lists = {
    over: report.bigKeys,
    notice: report.noticeKeys,
    ok: [...report.shardedKeys, ...report.topByBytes, ...report.topByElements],
  };
  const rows = new Map<string, ListedKey>();
  for (const [level, keys] of Object.entries(lists)) {
    for (const row of keys) {
      const id = row.database + row.layout + toBytes(row.key);
      if (!rows.has(id)) rows.set(id, { ...row, level });
    }
  }
  return [...rows.values()];
}

/** Keeps a spreadsheet from running a key's name as a formula. */
function asPlainText(cell: string): string {
  return /^\s*[=+\-@＝＋－＠]/.test(cell) ? `'${cell}` : cell;
}

const CSV_COLUMNS: Record<string, (row: ListedKey) => string | number | null | undefined> = {
  key: (row) => asPlainText(show(row.key)),
  type: (row) => row.type,
  level: (row) => row.level,
  layout: (row) => row.layout,
  elements: (row) => row.elements,
  bytes: (row) => row.bytes,
  shards: (row) => row.shards,
  node: (row) => row.node,
  growth_elements: (row) => row.growth?.elements,
  growth_bytes: (row) => row.growth?.bytes,
  database: (row) => row.database,
};

export function scanCsv(report: ScanReport): string {
  const rows = listedKeys(report).map((row) => Object.values(CSV_COLUMNS).map((cellOf) => cellOf(row)));
  // The byte order mark makes spreadsheets read it as UTF-8.
  return stringify([Object.keys(CSV_COLUMNS), ...rows], { quoted_string: true, bom: true });
}

/**
 * The label for a database. Database 0 gets none, so that the metrics of a server which uses no other never mention
 * databases.
 */
function databaseLabel(database: number): Labels {
  return database === 0 ? {} : { database: String(database) };
}

export function scanPrometheus(report: ScanReport): string {
  const keys = listedKeys(report);
  const byKey = (figure: 'bytes' | 'elements'): Sample[] =>
    keys.map((row) => {
      const { key, type, layout, level, database } = row;
      return {
        labels: { key: show(key), type, layout, level, ...databaseLabel(database) },
        value: row[figure],
      };
    });
  const byTemplate = (figure: 'bytes' | 'keys'): Sample[] =>
    report.templates.map((row) => ({
      labels: { template: show(row.template), ...databaseLabel(row.database) },
      value: row[figure],
    }));
  const byNode = (figure: Exclude<keyof NodeRow, 'address'>): Sample[] =>
    report.nodes.map((node) => ({ labels: { node: node.address }, value: node[figure] }));
  return prometheusText([
    singleGauge('scan_timestamp_seconds', 'When the scan ended.', unixSeconds(report.at)),
    singleGauge('big_keys', 'Keys over a limit.', report.bigKeyCount),
    singleGauge('damaged_keys', 'Keys that cannot be read.', report.damagedKeys.length),
    singleGauge(
      'refusing_keys',
      'Sharded keys that refused a call in the last week.',
      report.refusingKeys.length,
    ),
    singleGauge('scan_notices', 'Parts of the report that are missing.', report.notices.length),
    gauge('key_bytes', 'The size of a listed key.', byKey('bytes')),
    gauge('key_elements', 'The elements of a listed key.', byKey('elements')),
    gauge('template_bytes', 'Memory by key template.', byTemplate('bytes')),
    gauge('template_keys', 'Keys by key template.', byTemplate('keys')),
    gauge('node_keys', 'Keys scanned on a primary.', byNode('keys')),
    gauge('node_memory_bytes', 'Memory used by a primary.', byNode('memoryBytes')),
    gauge('node_memory_limit_bytes', 'The maxmemory of a primary that has one.', byNode('memoryLimitBytes')),
    gauge('node_ops_per_second', 'Commands a second on a primary.', byNode('opsPerSecond')),
    gauge('node_connections', 'Clients of a primary.', byNode('connections')),
  ]);
}
