import { memoryOf } from '../../collections/memory-usage';
import type { Generation } from '../../layout/manifest';
import { type Layout, StoredKey, typeNameOf } from '../../layout/stored-key';
import { fullestShard } from '../../move/plan/memory-model';
import { describeRefusedCall, isRefusedByNotes, refusedCallsWithRemedies } from '../../move/plan/noted-needs';
import type { SplitPlan } from '../../move/plan/plan';
import { isShardRule, MAX_SHARD_BYTES, MAX_SHARD_ELEMENTS } from '../../move/plan/shard-count';
import { planStoredKey, raisesFence, Split } from '../../move/split';
import { describeCall } from '../../protocol/notes';
import { tend } from '../../protocol/upkeep';
import { formatBytes, plural } from '../../quantities';
import type { Bytes } from '../../redis/bytes';
import { unlessWrongType } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';
import { type Maintenance, reportingFailure } from '../maintenance';
import type { MigrationContext } from '../migration';
import { selectedOrLeft, startOfSelection } from '../selection';
import {
  collectFor,
  finishAbandoned,
  freeWhenDue,
  isOwnSplit,
  keepListed,
  noteIfOwnSplit,
  pruneJournal,
  syncRollback,
} from '../upkeep';
import {
  type Candidate,
  CLEANUPS_AT_ONCE,
  countElements,
  moveKey,
  noteShards,
  requestFor,
  type Sharding,
  SMALL_KEYS_AT_ONCE,
  visitAll,
} from './shard-moves';

/**
 * One run of `maintain` for a migration that shards collections. It finishes abandoned moves, frees old copies that are
 * due, undoes its own splits where they refuse calls, and moves the keys that have grown.
 */
export class ShardUpkeep {
  constructor(
    private readonly sharding: Sharding,
    private readonly context: MigrationContext,
    private readonly maintenance: Maintenance,
  ) {}

  async run(): Promise<void> {
    const { context, maintenance } = this;
    const { selection } = this.sharding;
    for await (const names of selectedOrLeft(context, selection)) await this.lookAfter(names);
    await collectFor(context, startOfSelection(selection));
    await pruneJournal(context, maintenance.retentionMs);
  }

  private async lookAfter(names: Bytes[]): Promise<void> {
    const { context, maintenance, sharding } = this;
    const keys = names
      .filter((name) => !maintenance.isSuperseded(name, sharding.type.name))
      .map((name) => ({ key: new StoredKey(context.connection, name) }));
    const found = await this.mapKeys(keys, ({ key }) => key.load(), SMALL_KEYS_AT_ONCE);
    const tended = await this.mapKeys(found, (layout) => this.finishAndFree(layout), CLEANUPS_AT_ONCE);
    if (!maintenance.isApplied) return;
    const layouts = await this.mapKeys(tended, (layout) => this.unlessRefusing(layout), CLEANUPS_AT_ONCE);
    const candidates = await this.mapKeys(
      layouts,
      (layout) => this.growthCandidate(layout),
      SMALL_KEYS_AT_ONCE,
    );
    await visitAll(candidates, (candidate) => this.moveIfGrown(candidate));
  }

  /**
   * Runs `step` for each key, and resolves to the results that are not undefined. A key whose step fails is reported,
   * and left out.
   */
  private async mapKeys<Item extends { key: StoredKey }, Result>(
    items: Item[],
    step: (item: Item) => Promise<Result | undefined>,
    atOnce: number,
  ): Promise<Result[]> {
    const attempt = (item: Item): Promise<Result | void> =>
      step(item).catch(reportingFailure(this.maintenance, item.key.name));
    const results = await fanOutOver(items, attempt, atOnce);
    return results.filter((result): result is Result => result !== undefined);
  }

  /** Finishes a key's abandoned move, or frees its old copies if they are due. Resolves to its layout after that. */
  private async finishAndFree(found: Layout): Promise<Layout> {
    const { context, maintenance, sharding } = this;
    if (found.stored === '') return found;
    await context.checkpoint(null);
    const layout = await tend(found);
    const { key, manifest } = layout;
    await keepListed(layout);
    const typeName = manifest.type ?? manifest.remains?.type;
    if (typeName && typeName !== sharding.type.name) return layout;

    if (manifest.phase === 'rest') {
      const bytes = await freeWhenDue(layout, maintenance.retentionMs);
      if (bytes === undefined) return layout;
      maintenance.report(key.name, 'freed', `about ${formatBytes(bytes)}`, bytes);
    } else {
      const whyLeft = await finishAbandoned(layout, context, () => noteShards(context, layout));
      if (whyLeft) maintenance.report(key.name, 'left', whyLeft);
      else maintenance.report(key.name, 'finished', 'its runner had died');
    }
    return key.load();
  }

  /**
   * Deals with a key whose shards have refused a call. If `maintain` split the key, it is made plain again, and the
   * result is undefined. If someone else did, the refusal is only reported. Every key that is left as it was resolves
   * to its layout.
   */
  private async unlessRefusing(layout: Layout): Promise<Layout | undefined> {
    const { context, maintenance, sharding } = this;
    const { key, manifest } = layout;
    const isAtRestWithOurType = manifest.phase === 'rest' && manifest.type === sharding.type.name;
    const [refused] = isAtRestWithOurType ? await refusedCallsWithRemedies(layout) : [];
    if (!refused) return layout;
    if (!(await isOwnSplit(layout, context.journal))) {
      maintenance.report(key.name, 'failed', `it refused ${describeRefusedCall(refused)}`);
      return layout;
    }
    await context.checkpoint(null);
    await new Split(key, { ...context.runnerOptions(key.name), shards: 1, onlyType: sharding.type }).run();
    await syncRollback(await key.load(), context.journal);
    maintenance.report(key.name, 'undone', `it is plain again, because it refused ${describeCall(refused)}`);
    return undefined;
  }

  /** A cheap test of whether a key may need a move, which spares most keys a full plan. Undefined if it needs none. */
  private async growthCandidate(layout: Layout): Promise<Candidate | undefined> {
    const { type, minSize } = this.sharding;
    const { key, manifest, stored } = layout;
    if (typeNameOf(layout) !== type.name || manifest.phase !== 'rest') return undefined;
    if (manifest.home) {
      if (!(await this.mayBeOutgrown(key, manifest.home))) return undefined;
      return { key, layout, elements: await countElements(key, type) };
    }
    const length = await unlessWrongType(key.connection.call(type.length, key.name));
    const elements = Number(length ?? 0);
    // A plain key that has a manifest is a candidate however small it is. It may have been merged, and `syncRollback`
    // must record that in the journal before the manifest expires.
    return elements >= minSize || stored !== '' ? { key, layout, elements } : undefined;
  }

  /**
   * Whether a sharded key may have outgrown its shards. That never holds for a fixed count, and always may for
   * 'compact'. For 'auto' it measures one shard: shards fill evenly, so if that one is under half the limits, all are
   * within them.
   */
  private async mayBeOutgrown({ connection, names }: StoredKey, home: Generation): Promise<boolean> {
    const { type, goal } = this.sharding;
    if (!isShardRule(goal.shards)) return false;
    if (goal.shards === 'compact') return true;
    const { data } = names.shard(home, 0);
    const [elements, bytes] = await Promise.all([
      unlessWrongType(connection.call(type.length, data)),
      memoryOf(connection, [data]),
    ]);
    return Number(elements) > MAX_SHARD_ELEMENTS / 2 || (bytes ?? Infinity) > MAX_SHARD_BYTES / 2;
  }

  private async moveIfGrown(candidate: Candidate): Promise<void> {
    const { context, maintenance, sharding } = this;
    const { name } = candidate.key;
    const isRolledBack = await syncRollback(candidate.layout, context.journal);
    if (isRolledBack) {
      maintenance.report(
        name,
        'left',
        'it was merged, or its split was aborted or undone; only `keyshard split` shards it again',
      );
      return;
    }
    const reportFailure = (error: unknown): void => {
      if (isRefusedByNotes(error)) maintenance.report(name, 'left', error.message);
      else reportingFailure(maintenance, name)(error);
    };
    const plan = await this.planGrowth(candidate).catch(reportFailure);
    if (!plan) return;
    if (raisesFence(plan)) await context.beforeFence();
    await context.checkpoint(null);
    try {
      await noteIfOwnSplit(candidate.layout, plan.shards, context.journal);
      await moveKey(context, sharding, candidate, plan);
      const detail = `${plural(candidate.elements, sharding.type.elementNoun)} into ${plural(plan.shards, 'shard')}`;
      maintenance.report(name, plan.fromShards > 1 ? 'resplit' : 'moved', detail);
    } catch (error) {
      reportFailure(error);
    }
  }

  /**
   * The move that a key needs, if any. A sharded key keeps its count, whoever chose it, unless the migration asks for
   * 'auto' or 'compact' and the key has outgrown that rule.
   */
  private async planGrowth({ key, layout, elements }: Candidate): Promise<SplitPlan | undefined> {
    const { goal, minSize } = this.sharding;
    const { manifest } = layout;
    if (manifest.phase !== 'rest' || elements === 0) return undefined;
    const isSharded = manifest.home !== null;
    if (isSharded && !isShardRule(goal.shards)) return undefined;
    if (!isSharded && elements < minSize) return undefined;

    const plan = await planStoredKey(key, requestFor(this.context, this.sharding, key));
    if (!plan.forecast || plan.shards <= plan.fromShards) return undefined;
    if (!isSharded) return plan;
    const isOutgrown =
      fullestShard(elements, plan.fromShards) > MAX_SHARD_ELEMENTS ||
      plan.forecast.bytesNow / plan.fromShards > MAX_SHARD_BYTES ||
      (goal.shards === 'compact' && plan.shards >= 2 * plan.fromShards);
    return isOutgrown ? plan : undefined;
  }
}
