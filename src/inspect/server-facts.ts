import { evicts } from '../layout/eviction';
import { parseCompanion } from '../layout/names';
import { sum } from '../quantities';
import { type Bytes, toName } from '../redis/bytes';
import { keysOf } from '../redis/command-keys';
import type { Connection } from '../redis/connection';
import { unlessBlocked } from '../redis/failures';
import { type PrimaryInfo, readConfig } from '../redis/nodes';
import type { Advice, NodeRow, ScanReport, SlowRow } from './scan-report';

const SLOW_ENTRIES = 1000;
/** What the slow log has in place of the end of a long command. */
const CUT_SHORT = /^\.\.\. \(\d+ more arguments\)$/;

/** Each setting, with the harm that it does while it is off. */
const LAZY_FREE = {
  'lazyfree-lazy-user-del': 'DEL of a big key blocks the server',
  'lazyfree-lazy-expire': 'a big key that expires blocks the server',
  'lazyfree-lazy-eviction': 'a big key that is evicted blocks the server',
  'lazyfree-lazy-server-del': 'overwriting a big key with SET or RENAME blocks the server',
};

export function nodeRow({ address, info }: PrimaryInfo, keys: number): NodeRow {
  const figure = (name: string): number | null => (info?.[name] === undefined ? null : Number(info[name]));
  return {
    address,
    keys,
    memoryBytes: figure('used_memory'),
    opsPerSecond: figure('instantaneous_ops_per_sec'),
    connections: figure('connected_clients'),
    memoryLimitBytes: figure('maxmemory') || null,
  };
}

/** For each figure, the highest node's value divided by the mean. Null if some node does not give the figure. */
export function skewOf(nodes: NodeRow[]): ScanReport['skew'] {
  const skew = (figure: keyof ScanReport['skew']): number | null => {
    const values = nodes.map((node) => node[figure]);
    if (values.includes(null)) return null;
    const total = sum(values as number[]);
    return total === 0 ? 1 : (Math.max(...(values as number[])) * values.length) / total;
  };
  return {
    memoryBytes: skew('memoryBytes'),
    opsPerSecond: skew('opsPerSecond'),
    connections: skew('connections'),
  };
}

/** The keys in the slow logs, slowest first. A shard counts as its user key. Undefined where SLOWLOG is blocked. */
export async function slowKeys(
  connection: Connection,
  nodes: PrimaryInfo[],
  isBig: (name: Bytes) => boolean,
): Promise<SlowRow[] | undefined> {
  type SlowLogRecord = [id: number, at: number, micros: number, words: Bytes[]];
  const logs = await unlessBlocked(
    Promise.all(
      nodes.map((node) => connection.send<SlowLogRecord[]>(node, 'SLOWLOG', ['GET', SLOW_ENTRIES])),
    ),
  );
  if (!logs) return undefined;
  const rows = new Map<Bytes, SlowRow>();
  for (const [, , micros, logged] of logs.flat()) {
    const words = logged.filter((word) => !CUT_SHORT.test(word));
    const userKeys = new Set(keysOf(words).map((key) => parseCompanion(key)?.key ?? key));
    for (const name of userKeys) {
      const row = rows.get(name) ?? {
        key: toName(name),
        commands: [],
        count: 0,
        worstMs: 0,
        isBigKey: isBig(name),
      };
      rows.set(name, row);
      const command = words[0]!.toUpperCase();
      if (!row.commands.includes(command)) row.commands.push(command);
      row.count++;
      row.worstMs = Math.max(row.worstMs, Number(micros) / 1000);
    }
  }
  return [...rows.values()].sort((a, b) => b.worstMs - a.worstMs);
}

/** Advice on the server settings that make a big key more harmful than it need be. It changes none of them. */
export async function settingsAdvice(
  connection: Connection,
  nodes: PrimaryInfo[],
  { hasShardedKeys }: { hasShardedKeys: boolean },
): Promise<{ advice: Advice[]; isConfigBlocked: boolean }> {
  const advice: Advice[] = [];
  let isConfigBlocked = false;
  const where = (chosen: PrimaryInfo[]): string =>
    chosen.length === nodes.length ? '' : ` on ${chosen.map(({ address }) => address).join(', ')}`;
  for (const [setting, harm] of Object.entries(LAZY_FREE)) {
    const values = await Promise.all(nodes.map((node) => readConfig(connection, node, setting)));
    const off = nodes.filter((_, at) => values[at] === 'no');
    isConfigBlocked ||= values.includes(undefined);
    if (off.length > 0) advice.push({ line: `${setting} yes`, reason: harm + where(off) });
  }
  const unlimited = nodes.filter(({ info }) => info?.maxmemory === '0');
  if (unlimited.length > 0) {
    advice.push({
      line: 'maxmemory <bytes>',
      reason: `nothing stops a growing key before the machine runs out of memory${where(unlimited)}`,
    });
  }
  const evicting = nodes.filter((node) => evicts(node, false));
  if (evicting.length > 0 && hasShardedKeys) {
    advice.push({
      line: 'maxmemory-policy noeviction',
      reason: `unless this is a cache: single shards may be evicted${where(evicting)}`,
    });
  }
  return { advice, isConfigBlocked };
}
