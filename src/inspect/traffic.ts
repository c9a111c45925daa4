import { sum } from '../quantities';
import { type Info, infoFields, type PrimaryInfo } from '../redis/nodes';

export interface Traffic {
  nodes: { address: string; opsPerSecond: number; share: number }[];
  commands: { name: string; perSecond: number; share: number; meanMicros: number }[];
}

interface CommandStats {
  readonly calls: number;
  readonly micros: number;
}

const STATS_PREFIX = 'cmdstat_';
const NO_CALLS: CommandStats = { calls: 0, micros: 0 };

/** A node's totals for each command, since it started or its statistics were reset. */
function commandStats(info: Info | undefined): Map<string, CommandStats> {
  const stats = new Map<string, CommandStats>();
  for (const [field, value] of Object.entries(info ?? {})) {
    if (!field.startsWith(STATS_PREFIX)) continue;
    const { calls, usec } = infoFields(value);
    stats.set(field.slice(STATS_PREFIX.length), { calls: Number(calls), micros: Number(usec) });
  }
  return stats;
}

/** The commands that one node ran between two readings. */
function statsBetween(before: Info | undefined, after: Info | undefined): Map<string, CommandStats> {
  const earlier = commandStats(before);
  const added = new Map<string, CommandStats>();
  for (const [name, { calls, micros }] of commandStats(after)) {
    const from = earlier.get(name) ?? NO_CALLS;
    if (calls > from.calls) added.set(name, { calls: calls - from.calls, micros: micros - from.micros });
  }
  return added;
}

/** What the nodes did between two readings of INFO. */
export function trafficBetween(before: PrimaryInfo[], after: PrimaryInfo[], seconds: number): Traffic {
  const statsByNode = after.map(({ address, info }) => {
    const earlier = before.find((node) => node.address === address);
    return statsBetween(earlier?.info, info);
  });
  const mix = new Map<string, CommandStats>();
  for (const [name, { calls, micros }] of statsByNode.flatMap((stats) => [...stats])) {
    const total = mix.get(name) ?? NO_CALLS;
    mix.set(name, { calls: total.calls + calls, micros: total.micros + micros });
  }
  const callsByNode = statsByNode.map((stats) => sum(Array.from(stats.values(), ({ calls }) => calls)));
  const all = Math.max(1, sum(callsByNode));
  return {
    nodes: after.flatMap(({ address, info }, at) =>
      info ? [{ address, opsPerSecond: callsByNode[at]! / seconds, share: callsByNode[at]! / all }] : [],
    ),
    commands: Array.from(mix, ([name, { calls, micros }]) => ({
      name: name.toUpperCase(),
      perSecond: calls / seconds,
      share: calls / all,
      meanMicros: micros / calls,
    })).sort((a, b) => b.perSecond - a.perSecond),
  };
}
