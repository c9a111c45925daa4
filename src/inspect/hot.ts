import { setTimeout as sleep } from 'node:timers/promises';
import { connectionOf } from '../adapters/connection-of';
import { onlyKnownOptions, wholeNumber } from '../arguments';
import { READS_SUFFIX, ROUTES_SUFFIX } from '../cache/cache-keys';
import { KeyNames, parseCompanion } from '../layout/names';
import { checkPaceOptions } from '../pacing/pacer';
import { type Bytes, toName } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import { unlessBlocked } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { owns, type Primary, type PrimaryInfo } from '../redis/nodes';
import { defineScript } from '../redis/script';
import { slotOf } from '../redis/slots';
import { Top } from './bounded';
import { MAX_MONITOR_MS, sampleNode } from './key-traffic';
import { pacedNames, type Walk } from './measure';
import { orNoReport, readNodes, walkNodes, type WalkOptions } from './scan';
import { trackHotKeys } from './server-hot-keys';
import { type Traffic, trafficBetween } from './traffic';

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
  /** Of its node's accesses in the MONITOR sample. */
  shareOfNode?: number;
  /** These two are from the server's HOTKEYS. The share is of its node's time in commands. */
  shareOfCpu?: number;
  bytesPerSecond?: number;
  /** Redis's logarithmic counter, from 0 to 255. */
  lfuCounter?: number;
  /** What HotCache processes report. Replicas spread these over the nodes. */
  cacheReadsPerSecond?: number;
  isOverLimit: boolean;
}

export interface HotReport extends Traffic {
  sources: ('HOTKEYS' | 'LFU counters' | 'MONITOR' | 'HotCache reports')[];
  windowSeconds: number;
  hotKeys: HotKey[];
  notices: string[];
}

/** A new key's counter starts at 5, and a few accesses take it this far. */
const LFU_NOISE = 7;

const topReads = defineScript(
  'reads',
  `return redis.call('ZRANGE', KEYS[1], 0, ARGV[1] - 1, 'REV', 'WITHSCORES')`,
);

/** Undefined where the node keeps no counters, or OBJECT is blocked. */
async function lfuCounters(walk: Walk, node: Primary, top: number): Promise<[Bytes, number][] | undefined> {
  const highest = new Top<[Bytes, number]>(top, ([, counter]) => counter);
  for await (const names of pacedNames(walk, node)) {
    const counters = await unlessBlocked(
      Promise.all(names.map((name) => walk.connection.send(slotOf(name), 'OBJECT', ['FREQ', name]))),
    );
    if (!counters) return undefined;
    names.forEach(
      (name, at) => Number(counters[at]) > LFU_NOISE && highest.add([name, Number(counters[at])]),
    );
  }
  return highest.sorted();
}

/** The counts themselves are replaced each second, so caches are found by their route tables, which stay. */
async function cacheReports(walk: Walk, node: Primary, top: number): Promise<[Bytes, number][]> {
  const reads: [Bytes, number][] = [];
  for await (const page of pacedNames(walk, node)) {
    for (const cache of page.map(parseCompanion).filter((found) => found !== undefined)) {
      const names = new KeyNames(cache.key);
      const flat = await walk.connection.run<Bytes[]>(
        topReads,
        names.slot,
        [names.companion(READS_SUFFIX)],
        [top],
      );
      for (let i = 0; i < flat.length; i += 2) {
        reads.push([(names.key + flat[i]!) as Bytes, Number(flat[i + 1])]);
      }
    }
  }
  return reads;
}

/** Ranks the hot keys of every primary. It never changes a server's settings. */
export async function findHotKeys(client: RedisClient, options: HotOptions = {}): Promise<HotReport> {
  onlyKnownOptions('findHotKeys', options, ['monitorMs', 'windowMs', 'maxRate', 'top', 'rate', 'signal']);
  checkPaceOptions(options);
  const { monitorMs, signal } = options;
  if (monitorMs !== undefined) wholeNumber('The MONITOR time in milliseconds', monitorMs, 1, MAX_MONITOR_MS);
  const [top, maxRate] = [
    wholeNumber('top', options.top ?? 20, 1, 10_000),
    wholeNumber('maxRate', options.maxRate ?? 1000, 1),
  ];
  const windowMs = wholeNumber('windowMs', options.windowMs ?? 2000, 1, 600_000);
  const connection = connectionOf(client);

  const before = await readNodes(connection, 'ALL');
  const startedAt = performance.now();
  const onNodes = <Result>(visit: (node: PrimaryInfo) => Promise<Result>): Promise<Result[]> =>
    fanOutOver(before, (node) => orNoReport(visit(node), node));
  const trackers = await onNodes((node) => trackHotKeys(connection, node, top, monitorMs ?? windowMs));
  const samples =
    monitorMs === undefined ? [] : await onNodes((node) => sampleNode(connection, node, monitorMs, signal));
  if (!samples.some(Boolean)) await sleep(windowMs, undefined, { signal }).catch(() => undefined);
  const windowSeconds = (performance.now() - startedAt) / 1000;
  const tracked = await Promise.all(trackers.map(async (end) => end?.()));
  // The scans below come after the window, so that they are not in it.
  const traffic = trafficBetween(before, await readNodes(connection, 'ALL'), windowSeconds);
  const reported: [Bytes, number][] = [];
  await walkNodes(connection, options, { match: `*:ks*:${ROUTES_SUFFIX}` as Bytes }, async (walk, node) => {
    reported.push(...(await cacheReports(walk, node, top)));
  });
  const counters: Awaited<ReturnType<typeof lfuCounters>>[] = [];
  await walkNodes(connection, options, {}, async (walk, node) => {
    const policy = before.find(({ address }) => address === node.address)?.info?.maxmemory_policy;
    counters.push(
      policy?.endsWith('lfu') === false || tracked.every(Boolean)
        ? undefined
        : await lfuCounters(walk, node, top),
    );
  });

  const rows = new Map<Bytes, HotKey>();
  const note = (name: Bytes, facts: Partial<HotKey>): void => {
    const owner = parseCompanion(name)?.key;
    const node = before.find((primary) => owns(primary, slotOf(name)))?.address ?? 'unknown';
    rows.set(name, {
      key: toName(name),
      ...(owner !== undefined && { partOf: toName(owner) }),
      node,
      isOverLimit: false,
      ...rows.get(name),
      ...facts,
    });
  };
  for (const { byKey, seconds, accesses } of samples.filter((sample) => sample !== undefined)) {
    for (const [name, { reads, writes }] of byKey) {
      note(name, {
        readsPerSecond: reads / seconds,
        writesPerSecond: writes / seconds,
        shareOfNode: (reads + writes) / accesses,
        isOverLimit: (reads + writes) / seconds > maxRate,
      });
    }
  }
  for (const [name, facts] of tracked.flatMap((run) => run?.keys ?? [])) note(name, facts);
  for (const [name, lfuCounter] of counters.flatMap((found) => found ?? [])) note(name, { lfuCounter });
  for (const [name, cacheReadsPerSecond] of reported) note(name, { cacheReadsPerSecond });

  const rateOf = (row: HotKey): number =>
    Math.max((row.readsPerSecond ?? 0) + (row.writesPerSecond ?? 0), row.cacheReadsPerSecond ?? 0);
  const notices = [
    monitorMs === undefined &&
      'MONITOR was not used, so reads and writes are not told apart. --monitor <seconds> samples it, at a cost to the server.',
    samples.includes(undefined) && 'MONITOR is blocked, so reads and writes are not told apart.',
    tracked.some((run) => run?.isBorrowed) &&
      'A HOTKEYS run that someone else started was read, and left as it is. Once it is no longer wanted, HOTKEYS STOP and HOTKEYS RESET make way for a new one.',
    counters.includes(undefined) &&
      !tracked.every(Boolean) &&
      'LFU counters were not read: they need an LFU maxmemory-policy, and OBJECT not blocked.',
    before.some(({ info }) => !info) &&
      "INFO is blocked, so the nodes' shares and the command mix are not shown.",
  ];
  const sources = [
    tracked.some(Boolean) && 'HOTKEYS',
    counters.some(Boolean) && 'LFU counters',
    samples.some(Boolean) && 'MONITOR',
    reported.length > 0 && 'HotCache reports',
  ] as const;
  return {
    sources: sources.filter((source) => source !== false),
    windowSeconds,
    hotKeys: [...rows.values()]
      .sort(
        (a, b) =>
          rateOf(b) - rateOf(a) ||
          (b.shareOfCpu ?? 0) - (a.shareOfCpu ?? 0) ||
          (b.lfuCounter ?? 0) - (a.lfuCounter ?? 0),
      )
      .slice(0, top),
    ...traffic,
    notices: notices.filter((notice) => notice !== false),
  };
}
