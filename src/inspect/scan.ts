import { connectionOf } from '../adapters/connection-of';
import { invalidArgument, list, onlyKnownOptions, wholeNumber } from '../arguments';
import { KeyshardError } from '../errors';
import { globToRegExp } from '../layout/key-pattern';
import { adviceOn, openSlots } from '../move/plan/open-slots';
import { checkPaceOptions } from '../pacing/pacer';
import { sum } from '../quantities';
import { type Bytes, nameToBytes } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Connection } from '../redis/connection';
import { escapeGlob } from '../redis/keyspace';
import type { PrimaryInfo } from '../redis/nodes';
import { Census, MAX_FINDINGS } from './census';
import { databaseReport, MAX_TEMPLATES } from './database-report';
import { allDatabases, inDatabase, mergeReports, unscannedDatabases } from './databases';
import { DEFAULT_SAMPLES, Measurer } from './measure';
import { DEFAULT_LIMITS, type Limits, type ScanReport } from './scan-report';
import { orNoReport, readNodes, walkNodes, type WalkOptions } from './walk';

export interface ScanOptions extends WalkOptions, Partial<Limits> {
  /** Cover every database that has keys, and not only the client's. */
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

/** The options, checked and with their defaults. */
type Settings = ScanOptions & { limits: Limits; top: number };

function settingsOf(options: ScanOptions): Settings {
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
  return { ...options, limits, top: wholeNumber('top', options.top ?? 20, 1, MAX_FINDINGS) };
}

/**
 * Finds the big keys on every primary, and changes nothing. It reads a few short samples of a big string to suggest a
 * remedy, but no stored value goes into the report.
 */
export async function scanKeys(client: RedisClient, options: ScanOptions = {}): Promise<ScanReport> {
  const settings = settingsOf(options);
  const connection = connectionOf(client);
  if (!options.replicas) return scanServers(connection, settings);
  if (!connection.isCluster) {
    throw invalidArgument("--replicas is for a cluster. For one server, give a replica's own address.");
  }
  const toReplicas = connection.duplicate(connection.database, { usesReplicas: true });
  return scanServers(toReplicas, settings).finally(() => toReplicas.close());
}

/**
 * Throws if a cluster slot is being migrated. Its keys pass between nodes meanwhile, and no layout can be loaded in it.
 */
async function assertNoSlotOpen(connection: Connection): Promise<void> {
  const [open] = (await openSlots(connection)) ?? [];
  if (!open) return;
  const { problem, commands } = await adviceOn(connection, open);
  const message = `There is no report, because the cluster is rebalancing. ${problem}`;
  throw Object.assign(new KeyshardError('SLOT_MIGRATING', message), { commands });
}

async function scanServers(connection: Connection, settings: Settings): Promise<ScanReport> {
  // Read first, so that the traffic figures are not the scan's own.
  const nodes = await readNodes(connection);
  assertInSync(nodes);
  if (!connection.usesReplicas) await orNoReport(assertNoSlotOpen(connection));
  const databases = settings.allDatabases ? allDatabases(connection, nodes) : [connection.database];
  const reports: ScanReport[] = [];
  for (const database of databases) {
    const keysBefore = sum(reports.map(({ keysScanned }) => keysScanned));
    const onProgress = (keys: number): void => settings.onProgress?.(keysBefore + keys);
    const scan = (there: Connection): Promise<ScanReport> =>
      scanDatabase(there, nodes, { ...settings, onProgress });
    reports.push(await inDatabase(connection, database, scan));
  }

  const report = mergeReports(reports, settings.top, MAX_TEMPLATES);
  if (!settings.allDatabases) {
    report.notices.push(...unscannedDatabases(connection, nodes));
  } else if (nodes.some(({ info }) => !info)) {
    report.notices.push(`INFO is blocked, so only database ${connection.database} was scanned.`);
  }
  return report;
}

function assertInSync(nodes: PrimaryInfo[]): void {
  const behind = nodes.find(({ info }) => info?.master_link_status === 'down');
  if (!behind) return;
  throw new KeyshardError(
    'UNAVAILABLE',
    `There is no report, because ${behind.address} is a replica that is not in sync with its primary.`,
  );
}

async function scanDatabase(
  connection: Connection,
  nodes: PrimaryInfo[],
  settings: Settings,
): Promise<ScanReport> {
  const { limits, top } = settings;
  const samples = wholeNumber('samples', settings.samples ?? DEFAULT_SAMPLES, 1, 1_000_000);
  const ignored = list('ignore', settings.ignore ?? []).map((glob) =>
    globToRegExp((escapeGlob(connection.prefix) + nameToBytes('Each of ignore', glob)) as Bytes),
  );
  const measurer = new Measurer(connection, samples);
  const census = new Census(limits, top, (key) => ignored.some((pattern) => pattern.test(key)));
  const keysByNode = new Map<string, number>();
  await walkNodes(connection, settings, { onlyOnce: true }, async (pages, { address }) => {
    for await (const names of pages) {
      for (const key of await measurer.measure(names)) census.add({ ...key, node: address });
      keysByNode.set(address, (keysByNode.get(address) ?? 0) + names.length);
      settings.onProgress?.(census.keys);
    }
  });
  const knowsBytes = !measurer.isMemoryBlocked;
  return orNoReport(databaseReport(connection, { census, nodes, keysByNode, knowsBytes, limits, top }));
}
