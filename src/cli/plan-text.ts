import type { ListPlan } from '../migrations/effects';
import type { MigrationOutcome } from '../migrations/migrator';
import { DEFAULT_LIMITS } from '../inspect/scan-report';
import type { Forecast, NodeForecast } from '../move/plan/forecast';
import type { SplitPlan } from '../move/plan/plan';
import { collectionType } from '../protocol/collection-types';
import { formatBytes, formatCount, formatDuration, plural, sum } from '../quantities';
import { type Fact, facts, show, table } from './output';

export function layoutName(shards: number): string {
  return shards === 1 ? 'a plain key' : plural(shards, 'shard');
}

/** The words that complete "The key is ...": "a plain key", or "in 8 shards". */
export function inLayout(shards: number): string {
  return shards === 1 ? layoutName(shards) : `in ${layoutName(shards)}`;
}

/**
 * A table that compares the shard counts of the rules `auto` and `compact`. It is empty if the user gave a number, or
 * if the two rules agree.
 */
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

/** Where the shards go, and what that means. */
function describePlacement({ together }: SplitPlan, { nodes }: Forecast): string {
  const onOneNode =
    'this cures stalls, and saves memory only if the shards are very small (--shards compact)';
  if (together) {
    return `together on one ${nodes.length > 1 ? 'node' : 'server'}, so transactions work; ${onOneNode}`;
  }
  if (nodes.length <= 1) return `spread over the slots of one server; ${onOneNode}`;
  return 'spread over the nodes, which share its memory and load; a transaction may then touch only one field, unless you pass --together';
}

const COST_OF_FREEING = 'so there is no backup, and an abort takes as long as the move has run';

function describeOldCopy({ inPlace, oldCopy, whyNotKept, fieldTtls }: SplitPlan): string {
  if (inPlace) return 'none is kept, and an abort takes as long as the move has run';
  if (oldCopy === 'keep') return 'kept until cleanup, so an abort is quick';
  if (fieldTtls) return `freed as the move goes (its fields expire), ${COST_OF_FREEING}`;
  return `freed as the move goes${whyNotKept === undefined ? '' : ' (no room to keep it)'}, ${COST_OF_FREEING}`;
}

/**
 * A warning for a move on a cluster that keeps a big old copy. That copy is as big as the key was, so MIGRATE can still
 * time out on it.
 */
export function rebalanceWarning({ oldCopy, fromShards, forecast }: SplitPlan): string[] {
  if (oldCopy === 'free' || !forecast || forecast.nodes.length <= 1) return [];
  const isBig =
    forecast.bytesNow / fromShards > DEFAULT_LIMITS.maxBytes ||
    forecast.elements / fromShards > DEFAULT_LIMITS.maxElements;
  return isBig ? ['Until cleanup, the old copy can block a rebalance just as the key did.'] : [];
}

function describeCache({ nodes }: Forecast): string {
  const evicted = sum(nodes.map(({ bytesEvicted = 0 }) => bytesEvicted));
  const now = evicted > 0 ? `, and will evict about ${formatBytes(evicted)} to make room for the move` : '';
  return `Redis may evict any part of this key${now}`;
}

function factsOfMove(plan: SplitPlan, forecast: Forecast): Fact[] {
  const { elements, fullestShard, bytesNow, bytesDuring, bytesAfter } = forecast;
  const afterwards = plan.oldCopy === 'free' ? 'afterwards' : 'after cleanup';
  const rows: Fact[] = [
    ['size', `${plural(elements, 'element')}, about ${formatBytes(bytesNow)}`],
    ['fullest shard', `about ${plural(fullestShard, 'element')}`],
    ['memory', `about ${formatBytes(bytesDuring)} during the move, ${formatBytes(bytesAfter)} ${afterwards}`],
  ];
  if (plan.shards > 1) rows.push(['placement', describePlacement(plan, forecast)]);
  if (plan.whyTogether !== undefined) rows.push(['not spread', plan.whyTogether]);
  rows.push(['old copy', describeOldCopy(plan)]);
  if (plan.reason !== undefined) rows.push(['why', plan.reason]);
  if (plan.expiring) rows.push(['TTL', 'kept']);
  if (plan.fieldTtls) rows.push(['field TTLs', 'kept']);
  if (plan.cache) rows.push(['cache', describeCache(forecast)]);
  if (plan.fromShards === 1) {
    rows.push([
      'old code',
      'calls that use the key directly will get WRONGTYPE, and a DUMP will hold none of its data',
    ]);
  }
  if (plan.rehearsedMs) rows.push(['rehearsal', nobodySeen(plan.rehearsedMs)]);
  return rows;
}

/** How full a node is, and will be once the old copy is gone. */
function describeFullness({ usedBytes, maxmemory, bytes, bytesNow, bytesEvicted }: NodeForecast): string {
  if (usedBytes === null || maxmemory === null) return '';
  const percent = (used: number): string => `${Math.round((100 * used) / maxmemory)}%`;
  const after = Math.max(0, usedBytes + bytes - bytesNow - (bytesEvicted ?? 0));
  const evicted = bytesEvicted === undefined ? '' : `, evicting ${formatBytes(bytesEvicted)}`;
  return `${percent(usedBytes)} to ${percent(after)}${evicted}`;
}

function describeNodes({ nodes }: Forecast): string[] {
  if (nodes.length <= 1) return [];
  const rows = nodes.map((node) => [
    node.address,
    formatCount(node.shards),
    formatBytes(node.bytes),
    describeFullness(node),
  ]);
  const hasLimits = nodes.some(({ maxmemory }) => maxmemory !== null);
  return table([['node', 'shards', 'memory', hasLimits ? 'of maxmemory' : ''], ...rows], '  ');
}

export function describeSplitPlan(plan: SplitPlan): string[] {
  const { key, type, action, fromShards, shards, forecast } = plan;
  const subject = `${type} ${show(key)}`;
  if (action === 'none') {
    return [`The ${subject} is already ${inLayout(shards)}. Nothing to do.`];
  }
  if (action === 'create') {
    return [`The ${subject} does not exist. Create it empty, in ${layoutName(shards)}.`];
  }
  if (!forecast) {
    return [
      `Resume the move of the ${subject}, to ${layoutName(shards)}.`,
      ...facts([['old copy', describeOldCopy(plan)]]),
    ];
  }

  const placement = plan.together ? ' that are together' : ' that are spread';
  const changesOnlyPlacement = fromShards === shards;
  return [
    `Move the ${subject} from ${layoutName(fromShards)} to ${layoutName(shards)}${changesOnlyPlacement ? placement : ''}.`,
    ...facts(factsOfMove(plan, forecast)),
    ...describeChoices(plan),
    ...describeNodes(forecast),
    ...rebalanceWarning(plan),
  ];
}

const MAX_KEYS_SHOWN = 20;

function describeListPlan(plan: ListPlan): string[] {
  const { key, length, keep, max, cut, head, tail, bytesNow, bytesAfter } = plan;
  const end = (name: string, sample: string[]): Fact => [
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
  const lines = skipped.map(({ key, reason }) => `Left untouched: ${show(key)}: ${reason}.`);
  const unlisted = skippedCount - skipped.length;
  if (unlisted > 0) lines.push(`...and ${formatCount(unlisted)} more left untouched.`);
  return lines;
}

function section({ name, kind, summary }: MigrationOutcome, lines: string[]): string[] {
  return [`${name}: ${kind}, ${summary}`, ...lines.map((line) => `  ${line}`)];
}

function describeKeys({ changed, splits, lists, others }: MigrationOutcome): string[] {
  const shown = [
    ...splits.map(describeSplitPlan),
    ...lists.map(describeListPlan),
    ...others.map(({ key, summary }) => [`${show(key)}: ${summary}`]),
  ].slice(0, MAX_KEYS_SHOWN);
  const lines = shown.flat();
  const unlisted = changed - shown.length;
  if (shown.length > 0 && unlisted > 0) {
    lines.push(`...and ${plural(unlisted, 'more key')}; --json lists more.`);
  }
  return lines;
}

/** The sizes of the parts, for a migration that splits objects. */
function describeParts({ changed, bytesByPart, extraBytes }: MigrationOutcome): string[] {
  const parts = Object.entries(bytesByPart).map(([part, bytes]): Fact => [
    part,
    `${formatBytes(bytes / changed)} on average, ${formatBytes(bytes)} in all`,
  ]);
  if (parts.length === 0) return [];
  const memory = `about ${formatBytes(extraBytes)} more than now, during the migration and after it`;
  return [`Convert ${plural(changed, 'key')}, each in place.`, ...facts([...parts, ['memory', memory]])];
}

export function describeMigrationPlan(outcome: MigrationOutcome): string[] {
  const { changed, splits, refusal, rehearsal, warnings = [] } = outcome;
  if (refusal) return section(outcome, [`Would be refused: ${refusal}`, ...warnings]);
  const lines = [...describeKeys(outcome), ...describeParts(outcome)];
  if (changed === 0) lines.unshift('No key changes.');
  if (rehearsal?.ms) lines.push(`Rehearsal: ${nobodySeen(rehearsal.ms)}.`);
  const notices = new Set(splits.flatMap((split) => split.notices));
  return section(outcome, [...lines, ...warnings, ...notices, ...describeSkipped(outcome)]);
}

export function describeMigrationResult(outcome: MigrationOutcome, verb: string): string[] {
  const { changed, bytesFreed, splits } = outcome;
  const freed = bytesFreed > 0 ? `, about ${formatBytes(bytesFreed)} freed` : '';
  const created = splits.filter(({ action }) => action === 'create');
  return section(outcome, [
    `${verb}: ${plural(changed, 'key')} changed${freed}.`,
    ...created.map(({ key }) => `${show(key)} did not exist, and was created empty.`),
    ...describeSkipped(outcome),
  ]);
}
