import type { Bytes } from '../redis/bytes';
import { effectOf, keysOf } from '../redis/command-keys';
import type { Connection } from '../redis/connection';
import { monitor, type SeenCommand, unescapeWord } from '../redis/monitor';
import type { Primary } from '../redis/nodes';
import { HeavyMap } from './bounded';

export const MAX_MONITOR_MS = 30_000;
/** A sample ends early after this many commands, which are enough to show the hot keys. */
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

/** Watches one node for at most `ms`, on a connection of its own. Undefined where MONITOR is blocked. */
export async function sampleNode(
  connection: Connection,
  node: Primary,
  ms: number,
  signal?: AbortSignal,
): Promise<MonitorSample | undefined> {
  const byKey = new HeavyMap<Bytes, KeyTraffic>(MAX_KEYS, ({ reads, writes }) => reads + writes);
  let accesses = 0;
  const count = ({ database, words }: SeenCommand): void => {
    const keys = database === connection.database ? keysOf(words) : [];
    if (keys.length === 0) return;
    // A script neither reads nor writes by itself, so it is not counted. MONITOR also shows each command that it runs,
    // and those are.
    const effect = effectOf(words[0]!);
    if (!effect) return;
    for (const key of keys) {
      const traffic = byKey.obtain(unescapeWord(key), () => ({ reads: 0, writes: 0 }));
      traffic[effect]++;
      accesses++;
    }
  };
  const seconds = await monitor(connection, node, { ms, commands: MAX_COMMANDS, signal }, count);
  return seconds === undefined ? undefined : { seconds, byKey, accesses };
}
