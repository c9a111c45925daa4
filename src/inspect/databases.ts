import { sum } from '../quantities';
import type { Connection } from '../redis/connection';
import type { PrimaryInfo } from '../redis/nodes';
import { MAX_FINDINGS } from './census';
import type { KeyRow, ScanReport } from './scan-report';

/** Those that hold keys, and the client's own. */
export function databasesIn(connection: Connection, nodes: PrimaryInfo[]): number[] {
  const listed = nodes.flatMap(({ info }) =>
    Object.keys(info ?? {}).flatMap((name) => /^db(\d+)$/.exec(name)?.[1] ?? []),
  );
  return [...new Set([connection.database, ...listed.map(Number)])].sort((a, b) => a - b);
}

export async function inDatabase<Result>(
  connection: Connection,
  database: number,
  work: (connection: Connection) => Promise<Result>,
): Promise<Result> {
  if (database === connection.database) return work(connection);
  const other = connection.duplicate(database);
  return work(other).finally(() => other.close());
}

export function biggest<Row extends Pick<KeyRow, 'bytes'> & Partial<KeyRow>>(
  rows: Row[],
  figure: 'bytes' | 'elements',
  count: number,
): Row[] {
  return rows
    .sort((a, b) => (b[figure] ?? 0) - (a[figure] ?? 0) || (b.elements ?? 0) - (a.elements ?? 0))
    .slice(0, count);
}

/** One report for several databases of the same servers. */
export function mergeReports(reports: ScanReport[], top: number, mostTemplates: number): ScanReport {
  const [first] = reports as [ScanReport];
  const total = (figure: 'keysScanned' | 'bytesScanned' | 'bigKeyCount' | 'noticeCount'): number =>
    sum(reports.map((report) => report[figure]));
  const ranked = (
    list: 'bigKeys' | 'noticeKeys' | 'topByBytes' | 'topByElements' | 'shardedKeys',
    count: number,
  ): KeyRow[] =>
    biggest(
      reports.flatMap((report) => report[list]),
      list === 'topByElements' ? 'elements' : 'bytes',
      count,
    );
  return {
    ...first,
    at: reports.at(-1)!.at,
    databases: reports.flatMap(({ databases }) => databases),
    keysScanned: total('keysScanned'),
    bytesScanned: total('bytesScanned'),
    bigKeys: ranked('bigKeys', MAX_FINDINGS),
    bigKeyCount: total('bigKeyCount'),
    damagedKeys: reports.flatMap(({ damagedKeys }) => damagedKeys),
    noticeKeys: ranked('noticeKeys', top),
    noticeCount: total('noticeCount'),
    topByBytes: ranked('topByBytes', top),
    topByElements: ranked('topByElements', top),
    shardedKeys: ranked('shardedKeys', MAX_FINDINGS),
    awaitingCleanup: reports.flatMap(({ awaitingCleanup }) => awaitingCleanup),
    templates: biggest(
      reports.flatMap(({ templates }) => templates),
      'bytes',
      mostTemplates,
    ),
    nodes: first.nodes.map((node, at) => ({
      ...node,
      keys: sum(reports.map(({ nodes }) => nodes[at]?.keys ?? 0)),
    })),
    slowKeys: first.slowKeys.map((row, at) => ({
      ...row,
      isBigKey: reports.some(
        ({ slowKeys }) => slowKeys[at]?.isBigKey && String(slowKeys[at].key) === String(row.key),
      ),
    })),
    advice: [...new Map(reports.flatMap(({ advice }) => advice).map((one) => [one.line, one])).values()],
    notices: [...new Set(reports.flatMap(({ notices }) => notices))],
  };
}
