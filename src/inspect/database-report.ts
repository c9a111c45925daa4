import { sum } from '../quantities';
import { toBytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { fanOutOver } from '../redis/fan-out';
import type { PrimaryInfo } from '../redis/nodes';
import type { Top } from './bounded';
import { type Census, MAX_FINDINGS, plainRow } from './census';
import { biggest } from './databases';
import { groupedRows } from './grouped-rows';
import { type Located, stemOf } from './key-groups';
import { diagnosed } from './remedies';
import type { KeyRow, Limits, ScanReport } from './scan-report';
import { nodeRow, settingsAdvice, skewOf, slowKeys } from './server-facts';

export const MAX_TEMPLATES = 200;
const DIAGNOSES_AT_ONCE = 16;

/** What the walk of one database has gathered, and what it was asked for. */
export interface Scanned {
  readonly census: Census;
  readonly nodes: PrimaryInfo[];
  readonly keysByNode: Map<string, number>;
  /** False where MEMORY is blocked. */
  readonly knowsBytes: boolean;
  readonly limits: Limits;
  readonly top: number;
}

type KeyLists = Pick<
  ScanReport,
  'bigKeys' | 'bigKeyCount' | 'noticeKeys' | 'topByBytes' | 'topByElements' | 'shardedKeys'
>;

/** Ranks single keys together with the `grouped` rows. A key that is part of such a row is not listed again. */
function keyLists({ census, limits, top }: Scanned, grouped: KeyRow[], database: number): KeyLists {
  const groupedNames = new Set(
    grouped.filter(({ layout }) => layout !== 'family').map(({ key }) => toBytes(key)),
  );
  const isInFamily = (key: Located): boolean => census.numbered.get(stemOf(key)!)?.isFamily === true;
  const singleRows = (keys: Top<Located>): KeyRow[] =>
    keys
      .sorted()
      .filter((key) => !isInFamily(key) && !groupedNames.has(key.name))
      .map((key) => plainRow(key, limits, database));

  const bigGroups = grouped.filter(({ over }) => over.length > 0);
  const withBytes = grouped.filter(({ bytes }) => bytes !== null);
  const withElements = grouped.filter(({ elements }) => elements !== null);
  const withShards = grouped.filter(({ shards }) => shards !== undefined);
  const bigFamilies = [...census.numbered.values()].filter((group) => group.isOneFinding);
  const findingsInFamilies = sum(bigFamilies.map((family) => family.findings.length));
  return {
    bigKeys: biggest([...singleRows(census.findings), ...bigGroups], 'bytes', MAX_FINDINGS),
    bigKeyCount: census.findings.seen - findingsInFamilies + bigGroups.length,
    noticeKeys: singleRows(census.notices),
    topByBytes: biggest([...singleRows(census.byBytes), ...withBytes], 'bytes', top),
    topByElements: biggest([...singleRows(census.byElements), ...withElements], 'elements', top),
    shardedKeys: biggest(withShards, 'bytes', MAX_FINDINGS),
  };
}

function templateRows({ templates }: Census, database: number): ScanReport['templates'] {
  const sorted = templates.rows().sort((a, b) => b.bytes - a.bytes || b.keys - a.keys);
  return sorted.slice(0, MAX_TEMPLATES).map((row) => ({ ...row, database }));
}

function noticesOf(
  { census, nodes, knowsBytes }: Scanned,
  { isSlowLogBlocked, isConfigBlocked }: { isSlowLogBlocked: boolean; isConfigBlocked: boolean },
): string[] {
  const notices: string[] = [];
  if (!knowsBytes) {
    notices.push(
      'MEMORY is blocked, so collections have no size in bytes, and are judged by their elements alone.',
    );
  }
  if (isSlowLogBlocked) notices.push('SLOWLOG is blocked, so slow commands are not shown.');
  if (isConfigBlocked) notices.push('CONFIG is blocked, so the lazy-free settings were not checked.');
  if (nodes.some(({ info }) => !info)) {
    notices.push(
      "INFO is blocked, so the nodes' memory, traffic, connections and eviction policy are not shown.",
    );
  }
  if (census.companions.hasDropped) {
    notices.push('There are very many sharded keys, so the smallest are left out or counted short.');
  }
  return notices;
}

/** Makes the report of one database. It asks Redis for the rest: layouts, TTLs, the slow log and the settings. */
export async function databaseReport(connection: Connection, scanned: Scanned): Promise<ScanReport> {
  const { census, nodes, keysByNode, limits, top } = scanned;
  const { database } = connection;
  const grouped = await groupedRows(connection, census, scanned);
  const lists = keyLists(scanned, grouped.rows, database);

  const bigNames = new Set([
    ...census.findings.sorted().map(({ name }) => name),
    ...grouped.rows.filter(({ over }) => over.length > 0).map(({ key }) => toBytes(key)),
  ]);
  const slow = await slowKeys(connection, nodes, (name) => bigNames.has(name));
  const hasShardedKeys = grouped.rows.some(({ layout }) => layout === 'sharded');
  const { advice, isConfigBlocked } = await settingsAdvice(connection, nodes, { hasShardedKeys });
  const nodeRows = nodes.map((node) => nodeRow(node, keysByNode.get(node.address) ?? 0));
  const diagnose = (row: KeyRow): Promise<KeyRow> => diagnosed(connection, row, census.templates);
  return {
    at: new Date().toISOString(),
    limits,
    databases: [database],
    keysScanned: census.keys,
    bytesScanned: census.memory,
    bigKeys: await fanOutOver(lists.bigKeys, diagnose, DIAGNOSES_AT_ONCE),
    bigKeyCount: lists.bigKeyCount,
    damagedKeys: grouped.damaged,
    refusingKeys: grouped.refusing,
    noticeKeys: lists.noticeKeys,
    noticeCount: census.notices.seen,
    topByBytes: lists.topByBytes,
    topByElements: lists.topByElements,
    shardedKeys: lists.shardedKeys,
    awaitingCleanup: grouped.awaitingCleanup.sort((a, b) => b.bytes - a.bytes),
    templates: templateRows(census, database),
    nodes: nodeRows,
    skew: skewOf(nodeRows),
    slowKeys: slow?.filter(({ key }) => !census.isIgnored(toBytes(key))).slice(0, top) ?? [],
    advice,
    notices: noticesOf(scanned, { isSlowLogBlocked: !slow, isConfigBlocked }),
  };
}
