import { stringify } from 'csv-stringify/sync';
import type { KeyRow, ScanReport } from '../../inspect/scan-report';
import { toBytes } from '../../redis/bytes';
import { show, table } from '../output';
import { gauge, type Sample } from './prometheus';
import { sectionsOf, summaryOf } from './scan-sections';

export function scanText(report: ScanReport, top: number): string[] {
  const sections = sectionsOf(report, top).flatMap(({ title, rows }) => [title, ...table(rows, '  '), '']);
  return [...sections, ...report.notices, summaryOf(report)];
}

/** Each key that the report names, once. */
function listedKeys(report: ScanReport): (KeyRow & { level: string })[] {
  const lists = {
    over: report.bigKeys,
    notice: report.noticeKeys,
    ok: [...report.shardedKeys, ...report.topByBytes, ...report.topByElements],
  };
  const rows = new Map<string, KeyRow & { level: string }>();
  for (const [level, keys] of Object.entries(lists)) {
    for (const row of keys) {
      if (!rows.has(row.database + row.layout + toBytes(row.key))) {
        rows.set(row.database + row.layout + toBytes(row.key), { ...row, level });
      }
    }
  }
  return [...rows.values()];
}

export function scanCsv(report: ScanReport): string {
  const header = [
    'key',
    'type',
    'level',
    'layout',
    'elements',
    'bytes',
    'shards',
    'node',
    'growth_elements',
    'growth_bytes',
    'database',
  ];
  // Only text can be a formula: a negative number must stay a number.
  const text = (cell: string): string => (/^\s*[=+\-@＝＋－＠]/.test(cell) ? `'${cell}` : cell);
  const rows = listedKeys(report).map((row) => [
    text(show(row.key)),
    row.type,
    row.level,
    row.layout,
    row.elements,
    row.bytes,
    row.shards,
    row.node,
    row.growth?.elements,
    row.growth?.bytes,
    row.database,
  ]);
  // The mark makes spreadsheets read it as UTF-8.
  return stringify([header, ...rows], { quoted_string: true, bom: true });
}

/** To Prometheus an absent label is an empty one, so database 0 needs none. */
function labelOf(database: number): Record<string, string> {
  return database === 0 ? {} : { database: String(database) };
}

export function scanPrometheus(report: ScanReport): string {
  const keys = listedKeys(report).map((row) => ({
    row,
    labels: {
      key: show(row.key),
      type: row.type,
      layout: row.layout,
      level: row.level,
      ...labelOf(row.database),
    },
  }));
  const byNode = (figure: 'keys' | 'memoryBytes' | 'opsPerSecond' | 'connections'): Sample[] =>
    report.nodes.map((node) => [{ node: node.address }, node[figure]]);
  const lines = [
    gauge('scan_timestamp_seconds', 'When the scan ended.', [[{}, Math.floor(Date.parse(report.at) / 1000)]]),
    gauge('big_keys', 'Keys over a limit.', [[{}, report.bigKeyCount]]),
    gauge('damaged_keys', 'Keys that cannot be read.', [[{}, report.damagedKeys.length]]),
    gauge('scan_notices', 'Parts of the report that are missing.', [[{}, report.notices.length]]),
    gauge(
      'key_bytes',
      'The size of a listed key.',
      keys.map(({ row, labels }) => [labels, row.bytes]),
    ),
    gauge(
      'key_elements',
      'The elements of a listed key.',
      keys.map(({ row, labels }) => [labels, row.elements]),
    ),
    gauge(
      'template_bytes',
      'Memory by key template.',
      report.templates.map(({ database, template, bytes }) => [
        { template: show(template), ...labelOf(database) },
        bytes,
      ]),
    ),
    gauge(
      'template_keys',
      'Keys by key template.',
      report.templates.map(({ database, template, keys: count }) => [
        { template: show(template), ...labelOf(database) },
        count,
      ]),
    ),
    gauge('node_keys', 'Keys scanned on a primary.', byNode('keys')),
    gauge('node_memory_bytes', 'Memory used by a primary.', byNode('memoryBytes')),
    gauge('node_ops_per_second', 'Commands a second on a primary.', byNode('opsPerSecond')),
    gauge('node_connections', 'Clients of a primary.', byNode('connections')),
  ];
  return `${lines.flat().join('\n')}\n`;
}
