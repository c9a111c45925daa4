import { formatCount, sum } from '../quantities';
import type { Connection } from '../redis/connection';
import { infoFields, type PrimaryInfo } from '../redis/nodes';
import { MAX_FINDINGS } from './census';
import type { KeyRow, ScanReport } from './scan-report';

/** The numbers of the databases that INFO lists on any node, which are those with keys. */
function databasesWithKeys(nodes: PrimaryInfo[]): number[] {
  const fields = new Set(nodes.flatMap(({ info }) => Object.keys(info ?? {})));
  return [...fields]
    .filter((field) => /^db\d+$/.test(field))
    .map((field) => Number(field.slice('db'.length)));
}

/** The databases with keys and the client's own, in order. */
export function allDatabases(connection: Connection, nodes: PrimaryInfo[]): number[] {
  return [...new Set([connection.database, ...databasesWithKeys(nodes)])].sort((a, b) => a - b);
}

/** A notice for each database with keys, other than the client's own. */
export function unscannedDatabases(connection: Connection, nodes: PrimaryInfo[]): string[] {
  const others = databasesWithKeys(nodes).filter((database) => database !== connection.database);
  return others.map((database) => {
    const keys = sum(nodes.map(({ info }) => Number(infoFields(info?.[`db${database}`]).keys ?? 0)));
    return `Database ${database} was not scanned; it has ${formatCount(keys)} keys.`;
  });
}

/** Runs `work` in a database, on a connection of its own unless that is the client's database. */
export async function inDatabase<Result>(
  connection: Connection,
  database: number,
  work: (connection: Connection) => Promise<Result>,
): Promise<Result> {
  if (database === connection.database) return work(connection);
  const other = connection.duplicate(database);
  return work(other).finally(() => other.close());
}

/** The `count` rows with the highest `figure`. It sorts `rows` in place. */
export function biggest<Row extends Pick<KeyRow, 'bytes'> & Partial<KeyRow>>(
  rows: Row[],
  figure: 'bytes' | 'elements',
  count: number,
): Row[] {
  return rows
    .sort((a, b) => (b[figure] ?? 0) - (a[figure] ?? 0) || (b.elements ?? 0) - (a.elements ?? 0))
    .slice(0, count);
}

/**
 * Merges the reports of several databases on the same servers. Facts about the servers themselves are taken from the
 * first report.
 */
export function mergeReports(reports: ScanReport[], top: number, mostTemplates: number): ScanReport {
  const first = reports[0]!;
  const total = (figureOf: (report: ScanReport) => number): number => sum(reports.map(figureOf));
  const all = <List extends keyof ScanReport>(list: List): ScanReport[List] =>
    reports.flatMap((report): unknown => report[list]) as ScanReport[List];
  const adviceByLine = new Map(all('advice').map((advice) => [advice.line, advice]));
  return {
    ...first,
    at: reports.at(-1)!.at,
    databases: all('databases'),
    keysScanned: total((report) => report.keysScanned),
    bytesScanned: total((report) => report.bytesScanned),
    bigKeys: biggest(all('bigKeys'), 'bytes', MAX_FINDINGS),
    bigKeyCount: total((report) => report.bigKeyCount),
    damagedKeys: all('damagedKeys'),
    refusingKeys: all('refusingKeys'),
    noticeKeys: biggest(all('noticeKeys'), 'bytes', top),
    noticeCount: total((report) => report.noticeCount),
    topByBytes: biggest(all('topByBytes'), 'bytes', top),
    topByElements: biggest(all('topByElements'), 'elements', top),
    shardedKeys: biggest(all('shardedKeys'), 'bytes', MAX_FINDINGS),
    awaitingCleanup: all('awaitingCleanup'),
    templates: biggest(all('templates'), 'bytes', mostTemplates),
    nodes: first.nodes.map((node, at) => ({ ...node, keys: total((report) => report.nodes[at]?.keys ?? 0) })),
    // The slow log does not say in which database a command ran, so a big key of that name in any of them counts.
    slowKeys: first.slowKeys.map((row, at) => ({
      ...row,
      isBigKey: reports.some(
        ({ slowKeys }) => slowKeys[at]?.isBigKey && String(slowKeys[at].key) === String(row.key),
      ),
    })),
    advice: [...adviceByLine.values()],
    notices: [...new Set(all('notices'))],
  };
}
