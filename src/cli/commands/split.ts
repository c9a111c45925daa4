import { type Command, InvalidArgumentError } from 'commander';
import { MAX_SHARDS } from '../../layout/routing';
import { isShardRule, type ShardRule } from '../../move/plan/shard-count';
import { planSplit, splitKey } from '../../move/split';
import { formatCount } from '../../quantities';
import { defineAction, parseCount, withRehearsal } from '../context';
import { show, suggest } from '../output';
import { describeSplitPlan, layoutName } from '../plan-text';

interface Flags {
  shards: number | ShardRule;
  rate?: number;
  cache?: boolean;
  allowDirectCalls?: boolean;
  rehearse?: number;
  dryRun?: boolean;
}

export function parseShards(text: string): number {
  if (/^\d+$/.test(text) && Number(text) >= 1 && Number(text) <= MAX_SHARDS) return Number(text);
  throw new InvalidArgumentError(`A shard count is a whole number from 1 to ${formatCount(MAX_SHARDS)}.`);
}

export function addSplit(program: Command): void {
  const command = program
    .command('split <key>')
    .description('move a live hash, set or sorted set to n shards, or resume that move')
    .requiredOption(
      '--shards <n|auto|compact>',
      'the new shard count: 1 is a plain key, auto the fewest under the limits, compact the fewest listpacks',
      (text) => (isShardRule(text) ? text : parseShards(text)),
    )
    .option('--rate <elements/s>', 'copy and verify no faster than this', parseCount)
    .option('--cache', 'the data may be lost: allow a server that evicts keys, if the second copy fits')
    .option('--dry-run', 'rehearse, print the plan and change nothing');
  withRehearsal(command);

  defineAction<Flags>(command, { changesData: true }, async (context, name) => {
    const { shards, rate, cache, allowDirectCalls, rehearse, dryRun } = context.flags;
    const [client, key] = [await context.connect(), context.key(name)];
    const plan = await planSplit(client, key, { shards, cache, allowDirectCalls, rehearseMs: rehearse });
    const planText = describeSplitPlan(plan);
    if (dryRun || plan.action === 'none') {
      return context.result({ ...plan, moved: false }, [...planText, ...plan.notices]);
    }

    await context.confirm([...planText, ...plan.notices]);
    const { onNotice, ...observers } = context.observers;
    const result = await splitKey(client, key, {
      ...observers,
      onNotice: (notice) => plan.notices.includes(notice) || onNotice(notice),
      shards: plan.shards,
      rate,
      cache,
      allowDirectCalls,
      rehearseMs: 0,
    });
    context.result(result, [
      `Done: ${show(key)} is ${result.shards === 1 ? '' : 'in '}${layoutName(result.shards)}.`,
      ...(result.copiesAwaitingCleanup > 0 ? [`The old copy stays until ${suggest('cleanup', key)}.`] : []),
    ]);
  });
}
