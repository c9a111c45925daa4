import { evicts } from '../layout/eviction';
import { parseCompanion } from '../layout/names';
import { formatCount, sum } from '../quantities';
import { type Bytes, toName } from '../redis/bytes';
import { keysOf } from '../redis/command-keys';
import type { Connection } from '../redis/connection';
import { unlessBlocked } from '../redis/failures';
import { infoFields, type PrimaryInfo, readConfig } from '../redis/nodes';
import type { Advice, NodeRow, ScanReport, SlowRow } from './scan-report';

const SLOW_ENTRIES = 1000;
const CUT_SHORT = /^\.\.\. \(\d+ more arguments\)$/;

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
  };
}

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

export function otherDatabases(connection: Connection, nodes: PrimaryInfo[]): string[] {
  const names = new Set(nodes.flatMap(({ info }) => Object.keys(info ?? {})));
  return [...names]
    .filter((name) => /^db\d+$/.test(name) && name !== `db${connection.database}`)
    .map((name) => {
      const keys = sum(nodes.map(({ info }) => Number(infoFields(info?.[name]).keys ?? 0)));
      return `Database ${name.slice(2)} was not scanned; it has ${formatCount(keys)} keys.`;
    });
}

/** Undefined where SLOWLOG is blocked. A shard's entries go to its user key. */
export async function slowKeys(
  connection: Connection,
  nodes: PrimaryInfo[],
  isBig: (name: Bytes) => boolean,
): Promise<SlowRow[] | undefined> {
  type Entry = [id: number, at: number, micros: number, words: Bytes[]];
  const logs = await unlessBlocked(
    Promise.all(nodes.map((node) => connection.send<Entry[]>(node, 'SLOWLOG', ['GET', SLOW_ENTRIES]))),
  );
  const rows = new Map<Bytes, SlowRow>();
  for (const [, , micros, logged] of logs?.flat() ?? []) {
    const words = logged.filter((word) => !CUT_SHORT.test(word));
    for (const name of new Set(keysOf(words).map((key) => parseCompanion(key)?.key ?? key))) {
      const row = rows.get(name) ?? {
        key: toName(name),
        commands: [],
        count: 0,
        worstMs: 0,
        isBigKey: isBig(name),
      };
      const commands = [...new Set([...row.commands, words[0]!.toUpperCase()])];
      rows.set(name, {
        ...row,
        commands,
        count: row.count + 1,
        worstMs: Math.max(row.worstMs, Number(micros) / 1000),
      });
    }
  }
  return logs && [...rows.values()].sort((a, b) => b.worstMs - a.worstMs);
}

/** It only reads settings. `isPartial` says that CONFIG is blocked. */
export async function settingsAdvice(
  connection: Connection,
  nodes: PrimaryInfo[],
  hasShardedKeys: boolean,
): Promise<{ advice: Advice[]; isPartial: boolean }> {
  const advice: Advice[] = [];
  let isPartial = false;
  const where = (chosen: PrimaryInfo[]): string =>
    chosen.length === nodes.length ? '' : ` on ${chosen.map(({ address }) => address).join(', ')}`;
  for (const [setting, harm] of Object.entries(LAZY_FREE)) {
    const values = await Promise.all(nodes.map((node) => readConfig(connection, node, setting)));
    const off = nodes.filter((_, at) => values[at] === 'no');
    isPartial ||= values.includes(undefined);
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
  return { advice, isPartial };
}
