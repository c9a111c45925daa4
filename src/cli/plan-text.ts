import { formatBytes, formatCount, plural } from '../format';
import type { SplitPlan } from '../move/plan/plan';
import { facts, show, table } from './output';

export function layoutName(shards: number): string {
  return shards === 1 ? 'a plain key' : plural(shards, 'shard');
}

export function describeSplitPlan(plan: SplitPlan): string[] {
  const { key, type, action, fromShards, shards, forecast } = plan;
  const subject = `${type} ${show(key)}`;
  if (action === 'none')
    return [`The ${subject} is already ${shards === 1 ? '' : 'in '}${layoutName(shards)}. Nothing to do.`];
  if (!forecast) return [`Resume the move of the ${subject}, to ${layoutName(shards)}.`];

  const { elements, fullestShard, bytesNow, bytesDuring, bytesAfter, nodes } = forecast;
  const spread = nodes.map((node) => [node.address, formatCount(node.shards), formatBytes(node.bytes)]);
  return [
    `Move the ${subject} from ${layoutName(fromShards)} to ${layoutName(shards)}.`,
    ...facts([
      ['size', `${plural(elements, 'element')}, about ${formatBytes(bytesNow)}`],
      ['fullest shard', `about ${plural(fullestShard, 'element')}`],
      [
        'memory',
        `about ${formatBytes(bytesDuring)} during the move, ${formatBytes(bytesAfter)} after cleanup`,
      ],
      plan.reason !== undefined && ['why', plan.reason],
      plan.expiring && ['TTL', 'allowed, and kept'],
      plan.cache && ['cache', 'Redis may evict any part of this key'],
      fromShards === 1 && ['old code', 'calls that use the key directly will get WRONGTYPE'],
    ]),
    ...(nodes.length > 1 ? table([['node', 'shards', 'memory'], ...spread], '  ') : []),
  ];
}
