import { setTimeout as sleep } from 'node:timers/promises';
import { connectionOf } from '../adapters/connection-of';
import { onlyKnownOptions, wholeNumber } from '../arguments';
import { parseCompanion } from '../layout/names';
import { checkPaceOptions } from '../pacing/pacer';
import { type Bytes, toName } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Connection } from '../redis/connection';
import { fanOutOver } from '../redis/fan-out';
import { owns, type PrimaryInfo } from '../redis/nodes';
import { slotOf } from '../redis/slots';
import { MAX_MONITOR_MS, type MonitorSample, sampleNode } from './key-traffic';
import { type Tracked, trackHotKeys } from './server-hot-keys';
import { cacheReads, type KeyCount, lfuCounters } from './stored-counts';
import { type Traffic, trafficBetween } from './traffic';
import { orNoReport, readNodes, walkNodes, type WalkOptions } from './walk';

export interface HotOptions extends Omit<WalkOptions, 'match'> {
  /** How long to watch with MONITOR, up to 30,000. It slows the server, so by default it is not used. */
  monitorMs?: number;
  /** The window for the command mix, without MONITOR. Default 2,000. */
  windowMs?: number;
  /** A key with more accesses a second than this is over the limit. Default 1,000. */
  maxRate?: number;
  top?: number;
}

export interface HotKey {
  key: string | Buffer;
  /** The user key, if this is one of keyshard's. */
  partOf?: string | Buffer;
  node: string;
  readsPerSecond?: number;
  writesPerSecond?: number;
  /** The key's share, from 0 to 1, of its node's accesses in the MONITOR sample. */
  shareOfNode?: number;
  /**
   * This and `bytesPerSecond` come from the server's HOTKEYS. This is the key's share of the time that its node spent
   * in commands.
   */
  shareOfCpu?: number;
  bytesPerSecond?: number;
  /** Redis's logarithmic counter, from 0 to 255. */
  lfuCounter?: number;
  /** The reads that HotCache processes report. If the entry has replicas, those reads are spread over several nodes. */
  cacheReadsPerSecond?: number;
  isOverLimit: boolean;
}

export interface HotReport extends Traffic {
  sources: ('HOTKEYS' | 'LFU counters' | 'MONITOR' | 'HotCache reports')[];
  windowSeconds: number;
  hotKeys: HotKey[];
  notices: string[];
}

/** The options, checked and with their defaults. */
type Settings = HotOptions & Required<Pick<HotOptions, 'top' | 'maxRate' | 'windowMs'>>;

/** What was seen during the window. Each list has an item for each node, undefined where the source is missing. */
interface Watched {
  readonly windowSeconds: number;
  readonly tracked: (Tracked | undefined)[];
  /** Empty if MONITOR was not asked for. */
  readonly samples: (MonitorSample | undefined)[];
}

interface Evidence extends Watched {
  readonly nodes: PrimaryInfo[];
  readonly counters: (KeyCount[] | undefined)[];
  readonly cacheReads: KeyCount[];
}

function settingsOf(options: HotOptions): Settings {
  onlyKnownOptions('findHotKeys', options, ['monitorMs', 'windowMs', 'maxRate', 'top', 'rate', 'signal']);
  checkPaceOptions(options);
  const { monitorMs } = options;
  if (monitorMs !== undefined) wholeNumber('The MONITOR time in milliseconds', monitorMs, 1, MAX_MONITOR_MS);
  return {
    ...options,
    top: wholeNumber('top', options.top ?? 20, 1, 10_000),
    maxRate: wholeNumber('maxRate', options.maxRate ?? 1000, 1),
    windowMs: wholeNumber('windowMs', options.windowMs ?? 2000, 1, 600_000),
  };
}

/**
 * Watches the nodes for the length of the window: with HOTKEYS on the servers that have it, and with MONITOR if that
 * was asked for.
 */
async function watch(connection: Connection, nodes: PrimaryInfo[], settings: Settings): Promise<Watched> {
  const { top, monitorMs, windowMs, signal } = settings;
  const onNodes = <Result>(visit: (node: PrimaryInfo) => Promise<Result>): Promise<Result[]> =>
    fanOutOver(nodes, (node) => orNoReport(visit(node), node));
  const startedAt = performance.now();
  const trackingEnds = await onNodes((node) => trackHotKeys(connection, node, top, monitorMs ?? windowMs));
  const endTracking = (): Promise<Tracked | undefined>[] => trackingEnds.map(async (end) => end?.());
  let samples: Watched['samples'] = [];
  try {
    if (monitorMs !== undefined) {
      samples = await onNodes((node) => sampleNode(connection, node, monitorMs, signal));
    }
  } catch (error) {
    // A HOTKEYS run that was left behind would later pass for someone else's.
    await Promise.allSettled(endTracking());
    throw error;
  }
  if (!samples.some(Boolean)) await sleep(windowMs, undefined, { signal }).catch(() => undefined);
  const windowSeconds = (performance.now() - startedAt) / 1000;
  const tracked = await Promise.all(endTracking());
  return { windowSeconds, tracked, samples };
}

/**
 * The highest LFU counters of each node. Reading them takes a scan of all keys, so it is skipped if HOTKEYS has covered
 * every node.
 */
async function countersByNode(
  connection: Connection,
  nodes: PrimaryInfo[],
  { tracked }: Watched,
  settings: Settings,
): Promise<Evidence['counters']> {
  const counters: Evidence['counters'] = [];
  const areNeeded = !tracked.every(Boolean);
  await walkNodes(connection, settings, {}, async (pages, node) => {
    const policy = nodes.find(({ address }) => address === node.address)?.info?.maxmemory_policy;
    const mayHaveCounters = policy === undefined || policy.endsWith('lfu');
    counters.push(
      areNeeded && mayHaveCounters ? await lfuCounters(connection, pages, settings.top) : undefined,
    );
  });
  return counters;
}

/** One row for each key that any source names. */
function hotKeysIn({ nodes, samples, tracked, counters, cacheReads }: Evidence, maxRate: number): HotKey[] {
  const rows = new Map<Bytes, HotKey>();
  const newRow = (name: Bytes): HotKey => {
    const owner = parseCompanion(name)?.key;
    const node = nodes.find((primary) => owns(primary, slotOf(name)))?.address ?? 'unknown';
    return {
      key: toName(name),
      ...(owner !== undefined && { partOf: toName(owner) }),
      node,
      isOverLimit: false,
    };
  };
  const addFacts = (name: Bytes, facts: Partial<HotKey>): void => {
    const row = rows.get(name) ?? newRow(name);
    rows.set(name, { ...row, ...facts });
  };
  for (const { byKey, seconds, accesses } of samples.filter((sample) => sample !== undefined)) {
    for (const [name, { reads, writes }] of byKey) {
      addFacts(name, {
        readsPerSecond: reads / seconds,
        writesPerSecond: writes / seconds,
        shareOfNode: (reads + writes) / accesses,
        isOverLimit: (reads + writes) / seconds > maxRate,
      });
    }
  }
  for (const [name, facts] of tracked.flatMap((run) => run?.keys ?? [])) addFacts(name, facts);
  for (const [name, lfuCounter] of counters.flatMap((found) => found ?? [])) addFacts(name, { lfuCounter });
  for (const [name, cacheReadsPerSecond] of cacheReads) addFacts(name, { cacheReadsPerSecond });
  return [...rows.values()];
}

function rateOf({ readsPerSecond = 0, writesPerSecond = 0, cacheReadsPerSecond = 0 }: HotKey): number {
  return Math.max(readsPerSecond + writesPerSecond, cacheReadsPerSecond);
}

function hottestFirst(a: HotKey, b: HotKey): number {
  const byRate = rateOf(b) - rateOf(a);
  const byCpu = (b.shareOfCpu ?? 0) - (a.shareOfCpu ?? 0);
  const byCounter = (b.lfuCounter ?? 0) - (a.lfuCounter ?? 0);
  return byRate || byCpu || byCounter;
}

function sourcesOf({ tracked, counters, samples, cacheReads }: Evidence): HotReport['sources'] {
  const sources: HotReport['sources'] = [];
  if (tracked.some(Boolean)) sources.push('HOTKEYS');
  if (counters.some(Boolean)) sources.push('LFU counters');
  if (samples.some(Boolean)) sources.push('MONITOR');
  if (cacheReads.length > 0) sources.push('HotCache reports');
  return sources;
}

function noticesOf({ nodes, samples, tracked, counters }: Evidence, { monitorMs }: Settings): string[] {
  const notices: string[] = [];
  if (monitorMs === undefined) {
    notices.push(
      'MONITOR was not used, so reads and writes are not told apart. --monitor <seconds> samples it, at a cost to the server.',
    );
  }
  if (samples.includes(undefined)) {
    notices.push('MONITOR is blocked, so reads and writes are not told apart.');
  }
  if (tracked.some((run) => run?.isBorrowed)) {
    notices.push(
      'A HOTKEYS run that someone else started was read, and left as it is. Once it is no longer wanted, HOTKEYS STOP and HOTKEYS RESET make way for a new one.',
    );
  }
  if (counters.includes(undefined) && !tracked.every(Boolean)) {
    notices.push('LFU counters were not read: they need an LFU maxmemory-policy, and OBJECT not blocked.');
  }
  if (nodes.some(({ info }) => !info)) {
    notices.push("INFO is blocked, so the nodes' shares and the command mix are not shown.");
  }
  return notices;
}

/** Ranks the hot keys of every primary. It never changes a server's settings. */
export async function findHotKeys(client: RedisClient, options: HotOptions = {}): Promise<HotReport> {
  const settings = settingsOf(options);
  const connection = connectionOf(client);

  const nodes = await readNodes(connection, 'ALL');
  const watched = await watch(connection, nodes, settings);
  const traffic = trafficBetween(nodes, await readNodes(connection, 'ALL'), watched.windowSeconds);
  // The two scans come after the window, so that their own commands are not counted in it.
  const evidence: Evidence = {
    ...watched,
    nodes,
    cacheReads: await cacheReads(connection, settings, settings.top),
    counters: await countersByNode(connection, nodes, watched, settings),
  };
  return {
    sources: sourcesOf(evidence),
    windowSeconds: watched.windowSeconds,
    hotKeys: hotKeysIn(evidence, settings.maxRate).sort(hottestFirst).slice(0, settings.top),
    ...traffic,
    notices: noticesOf(evidence, settings),
  };
}
