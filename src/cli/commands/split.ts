import { type Command, Option } from 'commander';
import { KeyshardError } from '../../errors';
import type { OldCopy } from '../../move/plan/forecast';
import type { SplitPlan } from '../../move/plan/plan';
import { isShardRule, type ShardRule } from '../../move/plan/shard-count';
import { planSplit, splitKey } from '../../move/split';
import { type Context, defineAction } from '../context';
import {
  addPlacementFlags,
  addRehearsalFlags,
  parseCount,
  parseShards,
  type PlacementFlags,
  togetherIn,
} from '../flags';
import { show, suggest } from '../output';
import { describeSplitPlan, inLayout, rebalanceWarning } from '../plan-text';

interface Flags extends PlacementFlags {
  shards: number | ShardRule;
  oldCopy?: OldCopy;
  rate?: number;
  cache?: boolean;
  allowDirectCalls?: boolean;
  rehearse?: number;
  dryRun?: boolean;
}

/**
 * Prints the plan of a refused split, if the error has one, so that the operator still sees what the move would take.
 * Then it rethrows.
 */
function showRefusedPlan(context: Context<Flags>, error: unknown): never {
  if (error instanceof KeyshardError && error.plan) {
    const plan = error.plan as SplitPlan;
    context.result({ ...plan, moved: false, refusal: error.message }, describeSplitPlan(plan));
  }
  throw error;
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
    .option('--rate <elements/s>', 'move no faster than this', parseCount)
    .addOption(
      new Option(
        '--old-copy <what>',
        'for spread shards: keep it until cleanup, or free it as the move goes (default: keep if there is room)',
      ).choices(['keep', 'free']),
    )
    .option('--cache', 'the data may be lost: allow a server that evicts keys')
    .option('--dry-run', 'rehearse, print the plan and change no data');
  addPlacementFlags(command);
  addRehearsalFlags(command);

  defineAction<Flags>(command, { changesData: true }, async (context, name) => {
    const { shards, oldCopy, rate, cache, allowDirectCalls, rehearse, dryRun } = context.flags;
    const client = await context.connect();
    const key = context.key(name);
    const together = togetherIn(context.flags);
    const plan = await planSplit(client, key, {
      shards,
      together,
      oldCopy,
      cache,
      allowDirectCalls,
      rehearseMs: rehearse,
    }).catch((error: unknown) => showRefusedPlan(context, error));
    const planText = [...describeSplitPlan(plan), ...plan.notices];
    const staysOnOneNode = plan.action === 'none' && plan.shards > 1 && plan.together && client.isCluster;
    if (staysOnOneNode && together === undefined) {
      planText.push('Its shards are together, on one node. --spread spreads them.');
    }
    if (dryRun || plan.action === 'none') {
      context.result({ ...plan, moved: false }, planText);
      return;
    }

    await context.confirm(planText);
    const { onNotice, ...observers } = context.observers;
    const result = await splitKey(client, key, {
      ...observers,
      onNotice: (notice) => {
        if (!plan.notices.includes(notice)) onNotice(notice);
      },
      shards: plan.shards,
      together,
      oldCopy: plan.oldCopy,
      rate,
      cache,
      allowDirectCalls,
      // The plan has rehearsed already.
      rehearseMs: 0,
    });
    const lines = [`Done: ${show(result.key)} is ${inLayout(result.shards)}.`];
    if (result.copiesAwaitingCleanup > 0) {
      lines.push(`The old copy stays until ${suggest('cleanup', key)}.`, ...rebalanceWarning(plan));
    }
    context.result(result, lines);
  });
}
