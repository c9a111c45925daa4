import { setTimeout as sleep } from 'node:timers/promises';
import { KeyshardError } from '../errors';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { unlessBlocked } from '../redis/failures';
import type { Primary } from '../redis/nodes';
import { HeavyMap } from './bounded';
import { effectOf, keysOf } from './command-keys';

export const MAX_MONITOR_MS = 30_000;
/** MONITOR can halve a busy server's throughput, and by this many commands the picture is clear. */
const MAX_COMMANDS = 200_000;
const MAX_KEYS = 50_000;

export interface KeyTraffic {
  reads: number;
  writes: number;
}

export interface MonitorSample {
  readonly seconds: number;
  readonly byKey: Map<Bytes, KeyTraffic>;
  readonly accesses: number;
}

interface Monitor {
  on(
    event: string,
    listener: (time: string, words: string[], source: string, database: string) => void,
  ): unknown;
  once(event: string, listener: (error?: Error) => void): unknown;
  disconnect(): void;
}

const ESCAPES: Record<string, string> = { n: '\n', r: '\r', t: '\t', a: '\x07', b: '\b' };

/** ioredis undoes only the escaped quotes. */
function unescapeWord(word: string): Bytes {
  return word.replace(/\\(x[\da-f]{2}|[nrtab\\])/g, (_, escape: string) =>
    escape.length === 3 ? String.fromCharCode(parseInt(escape.slice(1), 16)) : (ESCAPES[escape] ?? escape),
  ) as Bytes;
}

/** Watches one node for at most `ms`, on a connection of its own. Undefined where MONITOR is blocked. */
export async function sampleNode(
  connection: Connection,
  node: Primary,
  ms: number,
  signal?: AbortSignal,
): Promise<MonitorSample | undefined> {
  const options = {
    monitor: true,
    lazyConnect: false,
    retryStrategy: null,
    enableOfflineQueue: true,
    enableReadyCheck: false,
    protocol: 2,
  };
  const monitor = connection.clientAt(node.address).duplicate(options) as unknown as Monitor;
  const byKey = new HeavyMap<Bytes, KeyTraffic>(MAX_KEYS, ({ reads, writes }) => reads + writes);
  const enough = new AbortController();
  let [commands, accesses] = [0, 0];

  // A script is not counted itself: the commands that it runs are shown too.
  monitor.on('monitor', (_, words, __, database) => {
    if (++commands === MAX_COMMANDS) enough.abort();
    const keys = Number(database) === connection.database ? keysOf(words) : [];
    const effect = keys.length > 0 && effectOf(words[0]!);
    for (const key of effect ? keys : []) {
      byKey.obtain(unescapeWord(key), () => ({ reads: 0, writes: 0 }))[effect as keyof KeyTraffic]++;
      accesses++;
    }
  });
  const failed = new Promise<never>((_, reject) => {
    monitor.on('error', reject);
    monitor.once('end', () =>
      reject(
        new KeyshardError(
          'UNAVAILABLE',
          `There is no report, because ${node.address} closed the MONITOR connection.`,
        ),
      ),
    );
  });
  const watch = async (): Promise<MonitorSample> => {
    await new Promise((resolve) => monitor.once('monitoring', resolve));
    const startedAt = performance.now();
    await sleep(ms, undefined, {
      signal: AbortSignal.any([enough.signal, ...(signal ? [signal] : [])]),
    }).catch(() => undefined);
    return { seconds: (performance.now() - startedAt) / 1000, byKey, accesses };
  };
  try {
    return await unlessBlocked(Promise.race([watch(), failed]));
  } finally {
    enough.abort();
    monitor.disconnect();
  }
}
