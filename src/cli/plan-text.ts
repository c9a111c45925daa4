import type { ListPlan } from '../migrations/migration';
import type { MigrationOutcome } from '../migrations/migrator';
import type { SplitPlan } from '../move/plan/plan';
import { collectionType } from '../protocol/collection-types';
import { formatBytes, formatCount, formatDuration, plural } from '../quantities';
import { facts, show, table } from './output';

export function layoutName(shards: number): string {
  return shards === 1 ? 'a plain key' : plural(shards, 'shard');
}

function describeChoices({ choices, reason, type }: SplitPlan): string[] {
  if (!choices || reason === undefined || choices.auto.shards === choices.compact.shards) return [];
  const length = collectionType(type)!.length.toLowerCase();
  const rows = Object.entries(choices).map(([rule, { shards, bytes }]) => [
    rule,
    formatCount(shards),
    formatBytes(bytes),
    plural(shards, 'command'),
  ]);
  return table([['choice', 'shards', 'memory', `each ${length}`], ...rows], '  ');
}

function nobodySeen(ms: number): string {
  return `no caller that would break, in ${formatDuration(ms)}`;
}

export function describeSplitPlan(plan: SplitPlan): string[] {
  const { key, type, action, fromShards, shards, forecast } = plan;
  const subject = `${type} ${show(key)}`;
  if (action === 'none') {
    return [`The ${subject} is already ${shards === 1 ? '' : 'in '}${layoutName(shards)}. Nothing to do.`];
  }
  if (action === 'create') {
    return [`The ${subject} does not exist. Create it empty, in ${layoutName(shards)}.`];
  }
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
      plan.expiring && ['TTL', 'kept'],
      plan.cache && ['cache', 'Redis may evict any part of this key'],
      fromShards === 1 && ['old code', 'calls that use the key directly will get WRONGTYPE'],
      !!plan.rehearsedMs && ['rehearsal', nobodySeen(plan.rehearsedMs)],
    ]),
    ...describeChoices(plan),
    ...(nodes.length > 1 ? table([['node', 'shards', 'memory'], ...spread], '  ') : []),
  ];
}

const MAX_KEYS_SHOWN = 20;

function describeListPlan({
  key,
  length,
  keep,
  max,
  cut,
  head,
  tail,
  bytesNow,
  bytesAfter,
}: ListPlan): string[] {
  const end = (name: string, sample: string[]): [string, string] => [
    `${name} (${name === keep ? 'kept' : 'goes'})`,
    sample.map((element) => `"${element}"`).join(', '),
  ];
  return [
    `Cut the list ${show(key)} from ${formatCount(length)} to ${plural(max, 'element')}: ${formatCount(cut)} go.`,
    ...facts([
      end('head', head),
      end('tail', tail),
      [
        'memory',
        `about ${formatBytes(bytesNow)} now and during the migration, ${formatBytes(bytesAfter)} after cleanup`,
      ],
    ]),
  ];
}

function describeSkipped({ skipped, skippedCount }: MigrationOutcome): string[] {
  const more =
    skippedCount > skipped.length
      ? [`...and ${formatCount(skippedCount - skipped.length)} more left untouched.`]
      : [];
  return [...skipped.map(({ key, reason }) => `Left untouched: ${show(key)}: ${reason}.`), ...more];
}

function section({ name, kind, summary }: MigrationOutcome, lines: string[]): string[] {
  return [`${name}: ${kind}, ${summary}`, ...lines.map((line) => `  ${line}`)];
}

export function describeMigrationPlan(outcome: MigrationOutcome): string[] {
  const {
    changed,
    splits,
    lists,
    others,
    bytesByPart,
    extraBytes,
    refusal,
    rehearsal,
    warnings = [],
  } = outcome;
  if (refusal) return section(outcome, [`Would be refused: ${refusal}`, ...warnings]);
  const keys = [
    ...splits.map(describeSplitPlan),
    ...lists.map(describeListPlan),
    ...others.map(({ key, summary }) => [`${show(key)}: ${summary}`]),
  ].slice(0, MAX_KEYS_SHOWN);
  const parts = Object.entries(bytesByPart).map(([part, bytes]): [string, string] => [
    part,
    `${formatBytes(bytes / changed)} on average, ${formatBytes(bytes)} in all`,
  ]);
  return section(outcome, [
    ...(changed === 0 ? ['No key changes.'] : []),
    ...keys.flat(),
    ...(keys.length > 0 && changed > keys.length
      ? [`...and ${plural(changed - keys.length, 'more key')}; --json lists more.`]
      : []),
    ...(parts.length > 0
      ? [
          `Convert ${plural(changed, 'key')}, each in place.`,
          ...facts([
            ...parts,
            ['memory', `about ${formatBytes(extraBytes)} more than now, during the migration and after it`],
          ]),
        ]
      : []),
    ...(rehearsal?.ms ? [`Rehearsal: ${nobodySeen(rehearsal.ms)}.`] : []),
    ...warnings,
    ...new Set(splits.flatMap((split) => split.notices)),
    ...describeSkipped(outcome),
  ]);
}

export function describeMigrationResult(outcome: MigrationOutcome, verb: string): string[] {
  return section(outcome, [
    `${verb}: ${plural(outcome.changed, 'key')} changed${outcome.bytesFreed > 0 ? `, about ${formatBytes(outcome.bytesFreed)} freed` : ''}.`,
    ...outcome.splits.flatMap(({ key, action }) =>
      action === 'create' ? `${show(key)} did not exist, and was created empty.` : [],
    ),
    ...describeSkipped(outcome),
  ]);
}
