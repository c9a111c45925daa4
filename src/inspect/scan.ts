import { connectionOf } from '../adapters/connection-of';
import { invalidArgument, list, onlyKnownOptions, wholeNumber } from '../arguments';
import { KeyshardError, messageOf } from '../errors';
import { globToRegExp, KeyPattern } from '../layout/key-pattern';
import { checkPaceOptions, Pacer, stopOn } from '../pacing/pacer';
import { sum } from '../quantities';
import { type Bytes, nameToBytes, toBytes } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Keyword } from '../redis/command';
import type { Connection } from '../redis/connection';
import { isReplyError, isTransient } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { escapeGlob, type KeyspaceOptions, KeyspaceWalk } from '../redis/keyspace';
import { primaries, type Primary, type PrimaryInfo, readInfo } from '../redis/nodes';
import { Census, type Located, MAX_FINDINGS, plainRow, stemOf } from './census';
import { biggest, databasesIn, inDatabase, mergeReports } from './databases';
import { groupedRows } from './grouped-rows';
import { DEFAULT_SAMPLES, Measurer, pacedNames, type Walk } from './measure';
import { diagnosed } from './remedies';
import { DEFAULT_LIMITS, type KeyRow, type Limits, type ScanReport } from './scan-report';
import { nodeRow, otherDatabases, settingsAdvice, skewOf, slowKeys } from './server-facts';

export interface WalkOptions {
  /** A SCAN pattern. Default: every key. */
  match?: string;
  /** Keys a second, on each node. By default as fast as the node's latency allows. */
  rate?: number;
  signal?: AbortSignal;
}

export interface ScanOptions extends WalkOptions, Partial<Limits> {
  /** Cover every database that holds keys, and not only the client's. */
  allDatabases?: boolean;
  /** On a cluster, read a replica of each primary. */
  replicas?: boolean;
  /** SCAN patterns of keys that count in the totals, and are never listed. */
  ignore?: readonly string[];
  /** The length of each ranking. Default 20. */
  top?: number;
  /** How many elements of a key MEMORY USAGE may look at. Default 10,000. */
  samples?: number;
  onProgress?: (keysScanned: number) => void;
}

const MAX_TEMPLATES = 200;

/** Visits the primaries side by side, each with a pacer of its own. */
export async function walkNodes(
  connection: Connection,
  { match, rate, signal }: WalkOptions,
  keyspaceOptions: KeyspaceOptions,
  visit: (walk: Walk, node: Primary) => Promise<void>,
): Promise<void> {
  const pattern =
    match === undefined && connection.prefix === ''
      ? undefined
      : new KeyPattern((escapeGlob(connection.prefix) + toBytes(match ?? '*')) as Bytes);
  const keyspace = new KeyspaceWalk(connection, { match: pattern?.coarse, ...keyspaceOptions });
  const failure = new AbortController();
  const checkpoint = stopOn(
    AbortSignal.any([failure.signal, ...(signal ? [signal] : [])]),
    'There is no report.',
  );
  const stopOthers = (error: unknown): never => {
    setImmediate(() => failure.abort());
    throw error;
  };
  const visitAll = async (): Promise<void> => {
    for await (const nodes of keyspace.rounds()) {
      await fanOutOver(nodes, (node) => {
        const pacer = new Pacer(connection, { rate, onlyReads: true });
        return orNoReport(visit({ connection, keyspace, pattern, pacer, checkpoint }, node), node).catch(
          stopOthers,
        );
      });
    }
    await checkpoint(null);
  };
  return orNoReport(visitAll());
}

/** A node that is missing from a report would look like one with no problems. */
export async function orNoReport<Result>(work: Promise<Result>, node?: Primary): Promise<Result> {
  try {
    return await work;
  } catch (error) {
    if (error instanceof KeyshardError || !(isTransient(error) || isReplyError(error))) throw error;
    const code = isTransient(error) ? 'UNAVAILABLE' : 'REDIS_ERROR';
    throw new KeyshardError(
      code,
      `There is no report, because ${node?.address ?? 'a node'} could not be read: ${messageOf(error)}`,
      { cause: error },
    );
  }
}

export async function readNodes(connection: Connection, section?: Keyword): Promise<PrimaryInfo[]> {
  const nodes = await orNoReport(primaries(connection));
  return fanOutOver(nodes, async (node) => ({
    ...node,
    info: await orNoReport(readInfo(connection, node, section), node),
  }));
}

/** Finds the big keys on every primary. It reads only a big string's first and last byte, and changes nothing. */
export async function scanKeys(client: RedisClient, options: ScanOptions = {}): Promise<ScanReport> {
  onlyKnownOptions('A scan', options, [
    'match',
    'rate',
    'signal',
    'ignore',
    'allDatabases',
    'replicas',
    'top',
    'samples',
    'onProgress',
    ...Object.keys(DEFAULT_LIMITS),
  ]);
  checkPaceOptions(options);
  const limits = { ...DEFAULT_LIMITS };
  for (const name of Object.keys(limits) as (keyof Limits)[]) {
    limits[name] = wholeNumber(name, options[name] ?? limits[name], 0);
  }
  const top = wholeNumber('top', options.top ?? 20, 1, MAX_FINDINGS);
  const own = connectionOf(client);
  if (options.replicas && !own.isCluster) {
    throw invalidArgument("--replicas is for a cluster. For one server, give a replica's own address.");
  }
  const connection = options.replicas ? own.duplicate(own.database, true) : own;
  try {
    // Read first, so that the traffic figures are not the scan's own.
    const nodes = await readNodes(connection);
    const behind = nodes.find(({ info }) => info?.master_link_status === 'down');
    if (behind) {
      throw new KeyshardError(
        'UNAVAILABLE',
        `There is no report, because ${behind.address} is a replica that is not in sync with its primary.`,
      );
    }
    const reports: ScanReport[] = [];
    for (const database of options.allDatabases ? databasesIn(connection, nodes) : [connection.database]) {
      const before = sum(reports.map(({ keysScanned }) => keysScanned));
      const onProgress = (keys: number): void => options.onProgress?.(before + keys);
      reports.push(
        await inDatabase(connection, database, (there) =>
          scanDatabase(there, nodes, { ...options, onProgress }, limits, top),
        ),
      );
    }
    const report = mergeReports(reports, top, MAX_TEMPLATES);
    const isBlind = nodes.some(({ info }) => !info);
    const unseen = !options.allDatabases
      ? otherDatabases(connection, nodes)
      : isBlind
        ? [`INFO is blocked, so only database ${connection.database} was scanned.`]
        : [];
    return { ...report, notices: [...report.notices, ...unseen] };
  } finally {
    if (connection !== own) connection.close();
  }
}

async function scanDatabase(
  connection: Connection,
  nodes: PrimaryInfo[],
  options: ScanOptions,
  limits: Limits,
  top: number,
): Promise<ScanReport> {
  const measurer = new Measurer(
    connection,
    wholeNumber('samples', options.samples ?? DEFAULT_SAMPLES, 1, 1_000_000),
  );
  const ignored = list('ignore', options.ignore ?? []).map((glob) =>
    globToRegExp((escapeGlob(connection.prefix) + nameToBytes('Each of ignore', glob)) as Bytes),
  );
  const isIgnored = (key: Bytes): boolean => ignored.some((pattern) => pattern.test(key));
  const census = new Census(limits, top, isIgnored);
  const keyCounts = new Map<string, number>();
  await walkNodes(connection, options, { onlyOnce: true }, async (walk, node) => {
    for await (const names of pacedNames(walk, node)) {
      for (const key of await measurer.measure(names)) census.add({ ...key, node: node.address });
      keyCounts.set(node.address, (keyCounts.get(node.address) ?? 0) + names.length);
      options.onProgress?.(census.keys);
    }
  });
  return orNoReport(
    compile(connection, census, nodes, keyCounts, { limits, top, knowsBytes: !measurer.isMemoryBlocked }),
  );
}

async function compile(
  connection: Connection,
  census: Census,
  nodes: PrimaryInfo[],
  keyCounts: Map<string, number>,
  { limits, top, knowsBytes }: { limits: Limits; top: number; knowsBytes: boolean },
): Promise<ScanReport> {
  const grouped = await groupedRows(connection, census, limits, knowsBytes);
  const inGroupedRow = new Set(
    grouped.rows.filter(({ layout }) => layout !== 'family').map(({ key }) => toBytes(key)),
  );
  const isInFamily = (key: Located): boolean => census.numbered.get(stemOf(key)!)?.isFamily === true;
  const rowsOf = (keys: Located[]): KeyRow[] =>
    keys
      .filter((key) => !isInFamily(key) && !inGroupedRow.has(key.name))
      .map((key) => plainRow(key, limits, connection.database));
  const bigGroups = grouped.rows.filter(({ over }) => over.length > 0);
  const foldedFindings = sum(
    [...census.numbered.values()].map((group) => (group.isOneFinding ? group.findings.length : 0)),
  );

  const bigNames = new Set([
    ...census.findings.sorted().map(({ name }) => name),
    ...bigGroups.map(({ key }) => toBytes(key)),
  ]);
  const slow = await slowKeys(connection, nodes, (name) => bigNames.has(name));
  const { advice, isPartial } = await settingsAdvice(
    connection,
    nodes,
    grouped.rows.some(({ layout }) => layout === 'sharded'),
  );
  const nodeRows = nodes.map((node) => nodeRow(node, keyCounts.get(node.address) ?? 0));
  const notices = [
    !knowsBytes &&
      'MEMORY is blocked, so collections have no size in bytes, and are judged by their elements alone.',
    !slow && 'SLOWLOG is blocked, so slow commands are not shown.',
    isPartial && 'CONFIG is blocked, so the lazy-free settings were not checked.',
    nodes.some(({ info }) => !info) &&
      "INFO is blocked, so the nodes' memory, traffic, connections and eviction policy are not shown.",
    census.owned.hasDropped &&
      'There are very many sharded keys, so the smallest are left out or counted short.',
  ];
  return {
    at: new Date().toISOString(),
    limits,
    databases: [connection.database],
    keysScanned: census.keys,
    bytesScanned: census.memory,
    bigKeys: await fanOutOver(
      biggest([...rowsOf(census.findings.sorted()), ...bigGroups], 'bytes', MAX_FINDINGS),
      (row) => diagnosed(connection, row, census.templates),
      16,
    ),
    bigKeyCount: census.findings.seen - foldedFindings + bigGroups.length,
    damagedKeys: grouped.damaged,
    noticeKeys: rowsOf(census.notices.sorted()),
    noticeCount: census.notices.seen,
    topByBytes: biggest(
      [...rowsOf(census.byBytes.sorted()), ...grouped.rows.filter(({ bytes }) => bytes !== null)],
      'bytes',
      top,
    ),
    topByElements: biggest(
      [...rowsOf(census.byElements.sorted()), ...grouped.rows.filter(({ elements }) => elements !== null)],
      'elements',
      top,
    ),
    shardedKeys: biggest(
      grouped.rows.filter(({ shards }) => shards !== undefined),
      'bytes',
      MAX_FINDINGS,
    ),
    awaitingCleanup: grouped.awaitingCleanup.sort((a, b) => b.bytes - a.bytes),
    templates: census.templates
      .rows()
      .sort((a, b) => b.bytes - a.bytes || b.keys - a.keys)
      .slice(0, MAX_TEMPLATES)
      .map((row) => ({ ...row, database: connection.database })),
    nodes: nodeRows,
    skew: skewOf(nodeRows),
    slowKeys: slow?.filter(({ key }) => !census.isIgnored(toBytes(key))).slice(0, top) ?? [],
    advice,
    notices: notices.filter((notice) => notice !== false),
  };
}
