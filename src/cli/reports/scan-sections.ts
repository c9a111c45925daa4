import type { KeyRow, NodeRow, ScanReport } from '../../inspect/scan-report';
import { describeCall } from '../../protocol/notes';
import { formatBytes, formatCount, formatDuration, plural } from '../../quantities';
import { orDash, show, suggest } from '../output';

/** What the terminal and the HTML page both show. The first row is the header. */
export interface Section {
  readonly title: string;
  readonly rows: string[][];
}

function signed(format: (value: number) => string): (value: number) => string {
  return (value) => (value < 0 ? '' : '+') + format(value);
}

export function nameOf({ key, layout, shards }: KeyRow): string {
  return layout === 'family' ? `${show(key)}0 to ${shards! - 1}` : show(key);
}

function layoutOf({ layout, shards, fullestShard, balance }: KeyRow): string {
  if (layout === 'object') return 'split object';
  if (layout === 'chunked') return plural(shards!, 'chunk');
  if (layout === 'plain') return '';
  const pieces = plural(shards!, layout === 'family' ? 'numbered key' : 'shard');
  return `${pieces}, fullest ${formatCount(fullestShard!.elements!)} (${balance!.toFixed(2)}x the mean)`;
}

/** A report of database 0 alone does not mention databases. */
function namesDatabases({ databases }: ScanReport): boolean {
  return databases.some((database) => database !== 0);
}

export function inItsDatabase(report: ScanReport, database: number, name: string): string {
  return namesDatabases(report) ? `${name} (db ${database})` : name;
}

interface Column<Row> {
  readonly title: string;
  readonly cell: (row: Row) => string;
  /** Default true. */
  readonly isShown?: boolean;
}

function tableOf<Row>(rows: Row[], columns: Column<Row>[]): string[][] {
  const shown = columns.filter(({ isShown = true }) => isShown);
  return [shown.map(({ title }) => title), ...rows.map((row) => shown.map(({ cell }) => cell(row)))];
}

function growthOf({ growth }: KeyRow): string {
  return growth ? orDash(growth.bytes, signed(formatBytes)) : 'new';
}

function ttlOf({ ttlMs }: KeyRow): string {
  return ttlMs === null ? 'none' : orDash(ttlMs, formatDuration);
}

function keyTable(report: ScanReport, keys: KeyRow[], { areFindings = false } = {}): string[][] {
  return tableOf(keys, [
    { title: 'key', cell: nameOf },
    { title: 'db', cell: ({ database }) => String(database), isShown: namesDatabases(report) },
    { title: 'type', cell: ({ type }) => type },
    { title: 'elements', cell: ({ elements }) => orDash(elements, formatCount) },
    { title: 'size', cell: ({ bytes }) => orDash(bytes, formatBytes) },
    { title: 'growth', cell: growthOf, isShown: report.growth !== undefined },
    { title: 'node', cell: ({ node }) => node ?? 'several', isShown: report.nodes.length > 1 },
    { title: 'TTL', cell: ttlOf, isShown: areFindings },
    { title: '', cell: layoutOf },
    { title: 'remedy', cell: ({ remedy }) => remedy?.text ?? '', isShown: areFindings },
  ]);
}

function damageTable(report: ScanReport, most: number): string[][] {
  return tableOf(report.damagedKeys.slice(0, most), [
    { title: 'key', cell: ({ database, key }) => inItsDatabase(report, database, show(key)) },
    { title: 'problem', cell: ({ problem }) => problem },
  ]);
}

function refusalTable(report: ScanReport, most: number): string[][] {
  return tableOf(report.refusingKeys.slice(0, most), [
    { title: 'key', cell: ({ database, key }) => inItsDatabase(report, database, show(key)) },
    { title: 'last refused', cell: describeCall },
    { title: 'remedy', cell: ({ remedy }) => remedy },
  ]);
}

function cleanupTable(report: ScanReport, most: number): string[][] {
  const howToFree = ({ database, key, by }: ScanReport['awaitingCleanup'][number]): string => {
    const command = by === 'cleanup' ? suggest(by, key) : `\`keyshard ${by}\``;
    return namesDatabases(report) ? `${command}, with /${database} in the URL` : command;
  };
  return tableOf(report.awaitingCleanup.slice(0, most), [
    { title: 'key', cell: ({ database, key }) => inItsDatabase(report, database, show(key)) },
    { title: 'size', cell: ({ bytes }) => formatBytes(bytes) },
    { title: 'to free it', cell: howToFree },
  ]);
}

function templateTable(report: ScanReport, most: number): string[][] {
  return tableOf(report.templates.slice(0, most), [
    { title: 'template', cell: ({ database, template }) => inItsDatabase(report, database, show(template)) },
    { title: 'keys', cell: ({ keys }) => formatCount(keys) },
    { title: 'memory', cell: ({ bytes }) => formatBytes(bytes) },
    {
      title: 'growth',
      cell: ({ growthBytes }) => orDash(growthBytes, signed(formatBytes)),
      isShown: report.growth !== undefined,
    },
  ]);
}

function describeMemory({ memoryBytes, memoryLimitBytes }: NodeRow): string {
  const used = orDash(memoryBytes, formatBytes);
  if (memoryBytes === null || memoryLimitBytes === null) return used;
  return `${used} (${Math.round((100 * memoryBytes) / memoryLimitBytes)}% of maxmemory)`;
}

function nodeTable({ nodes, skew }: ScanReport): string[][] {
  const rows = tableOf(nodes, [
    { title: 'node', cell: ({ address }) => address },
    { title: 'keys', cell: ({ keys }) => formatCount(keys) },
    { title: 'memory', cell: describeMemory },
    { title: 'ops/s', cell: ({ opsPerSecond }) => orDash(opsPerSecond, formatCount) },
    { title: 'connections', cell: ({ connections }) => orDash(connections, formatCount) },
  ]);
  if (nodes.length > 1) {
    const times = (ratio: number | null): string => orDash(ratio, (value) => `${value.toFixed(2)}x`);
    rows.push([
      'skew (most / mean)',
      '',
      times(skew.memoryBytes),
      times(skew.opsPerSecond),
      times(skew.connections),
    ]);
  }
  return rows;
}

function slowTable({ slowKeys }: ScanReport): string[][] {
  return tableOf(slowKeys, [
    { title: 'key', cell: ({ key }) => show(key) },
    { title: 'times', cell: ({ count }) => formatCount(count) },
    { title: 'worst', cell: ({ worstMs }) => `${worstMs.toFixed(1)} ms` },
    { title: 'commands', cell: ({ commands }) => commands.join(' ') },
    { title: '', cell: ({ isBigKey }) => (isBigKey ? 'over a limit' : '') },
  ]);
}

function adviceTable({ advice }: ScanReport): string[][] {
  return tableOf(advice, [
    { title: 'line for redis.conf', cell: ({ line }) => line },
    { title: 'otherwise', cell: ({ reason }) => reason },
  ]);
}

export function summaryOf(report: ScanReport): string {
  const { keysScanned, bytesScanned, nodes, bigKeyCount, damagedKeys, refusingKeys, databases, growth } =
    report;
  const inDatabases = databases.length > 1 ? `, in the databases ${databases.join(', ')}` : '';
  const sentences = [
    `Scanned ${plural(keysScanned, 'key')} (${formatBytes(bytesScanned)}) on ${plural(nodes.length, 'node')}${inDatabases}.`,
    bigKeyCount === 0 ? 'None is over a limit.' : `${formatCount(bigKeyCount)} over a limit.`,
  ];
  if (damagedKeys.length > 0) sentences.push(`${plural(damagedKeys.length, 'key')} cannot be read.`);
  if (refusingKeys.length > 0) {
    sentences.push(`${plural(refusingKeys.length, 'sharded key')} refused a call.`);
  }
  if (growth) {
    const keys = signed(formatCount)(growth.keys);
    const bytes = signed(formatBytes)(growth.bytes);
    sentences.push(`Since ${growth.since}: ${keys} keys, ${bytes}.`);
  }
  return sentences.join(' ');
}

/** What a title adds if its list is cut short. */
function biggestOf(shown: KeyRow[], total: number): string {
  return total > shown.length ? `, the biggest ${shown.length} of ${formatCount(total)}` : '';
}

/** The sections that have something to show. A list that may be very long is cut to `most` rows. */
export function sectionsOf(report: ScanReport, most: number): Section[] {
  const bigKeys = report.bigKeys.slice(0, most);
  const noticeKeys = report.noticeKeys.slice(0, most);
  const noticeSize = formatBytes(report.limits.noticeStringBytes);
  const sections: Section[] = [
    {
      title: `Over a limit${biggestOf(bigKeys, report.bigKeyCount)}`,
      rows: keyTable(report, bigKeys, { areFindings: true }),
    },
    { title: 'Cannot be read', rows: damageTable(report, most) },
    { title: 'Refusing calls', rows: refusalTable(report, most) },
    {
      title: `Notice: strings over ${noticeSize}${biggestOf(noticeKeys, report.noticeCount)}`,
      rows: keyTable(report, noticeKeys),
    },
    { title: 'Sharded', rows: keyTable(report, report.shardedKeys.slice(0, most)) },
    { title: 'Copies awaiting cleanup', rows: cleanupTable(report, most) },
    { title: 'Biggest by size', rows: keyTable(report, report.topByBytes) },
    { title: 'Biggest by elements', rows: keyTable(report, report.topByElements) },
    { title: 'By template', rows: templateTable(report, most) },
    { title: 'Nodes', rows: nodeTable(report) },
    { title: 'In the slow log', rows: slowTable(report) },
    { title: 'Settings to change', rows: adviceTable(report) },
  ];
  return sections.filter(({ rows }) => rows.length > 1);
}
