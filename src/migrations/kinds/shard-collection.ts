import { onlyKnownOptions, wholeNumber } from '../../arguments';
import { createSharded, isAbsent } from '../../collections/creation';
import { ObservedCollection } from '../../collections/observed';
import { hasCode } from '../../errors';
import { wrongType } from '../../layout/kinds';
import { destination, restsOnPlain } from '../../layout/manifest';
import { refuseUnfitSharding } from '../../layout/server-fitness';
import { type Layout, StoredKey } from '../../layout/stored-key';
import { abortStoredKey } from '../../move/abort';
import { cleanupStoredKey } from '../../move/cleanup';
import { fullestShard } from '../../move/plan/memory-model';
import { checkShardCount, type Goal, type SplitPlan } from '../../move/plan/plan';
import { isShardRule, MAX_SHARD_BYTES, MAX_SHARD_ELEMENTS } from '../../move/plan/shard-count';
import type { Watched } from '../../move/rehearsal/direct-calls';
import { planStoredKey, raisesFence, Split } from '../../move/split';
import { type CollectionType, HASH, SET, SORTED_SET } from '../../protocol/collection-types';
import { tended } from '../../protocol/upkeep';
import { formatBytes, plural } from '../../quantities';
import { type Bytes, toName } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { fanOutOver } from '../../redis/fan-out';
import { type Maintenance, reportingFailure } from '../maintenance';
import {
  addListed,
  type Effects,
  type EffectsWith,
  MIGRATION,
  type Migration,
  type MigrationContext,
  noEffects,
  skip,
} from '../migration';
import {
  checkSelection,
  manifestsOf,
  matcherOf,
  selected,
  type Selection,
  SELECTION_OPTIONS,
} from '../selection';
import { finishAbandoned, freeWhenDue, isRolledBack } from '../upkeep';

export type ShardOptions = Selection &
  Goal & {
    /** Leave keys with fewer elements than this as they are. */
    minSize?: number;
  };

// A move of a small key is mostly round trips, so those go side by side.
const SMALL_KEY_ELEMENTS = 10_000;
const SMALL_KEYS_AT_ONCE = 64;

interface Candidate {
  readonly key: StoredKey;
  readonly layout: Layout;
  readonly elements: number;
}

/** A key may expire, be deleted or be replaced at any time. */
function unlessDeleted(error: unknown): undefined {
  if (hasCode(error, 'KEY_NOT_FOUND', 'WRONG_TYPE')) return undefined;
  throw error;
}

async function visitAll(
  candidates: Candidate[],
  visit: (candidate: Candidate) => Promise<void>,
): Promise<void> {
  await fanOutOver(
    candidates.filter(({ elements }) => elements <= SMALL_KEY_ELEMENTS),
    visit,
    SMALL_KEYS_AT_ONCE,
  );
  await fanOutOver(
    candidates.filter(({ elements }) => elements > SMALL_KEY_ELEMENTS),
    visit,
    1,
  );
}

class ShardCollection implements Migration {
  readonly [MIGRATION] = true;
  readonly summary: string;
  readonly isFinalAfterCleanup = false;
  readonly needsMemory = true;
  private readonly goal: Goal;

  constructor(
    readonly kind: string,
    private readonly type: CollectionType,
    readonly options: ShardOptions,
  ) {
    onlyKnownOptions(kind, options, [...SELECTION_OPTIONS, 'shards', 'minSize', 'expiring', 'cache']);
    const { shards, cache, minSize } = options;
    const subject = checkSelection(options);
    checkShardCount(shards);
    if (minSize !== undefined) wholeNumber('minSize', minSize, 0);
    this.goal = { shards, cache };
    this.summary = `${subject} into ${isShardRule(shards) ? 'a fitting number of shards' : plural(shards, 'shard')}`;
  }

  watched(connection: Connection): Watched {
    return { ...matcherOf(connection, this.options), types: [this.type.name], staysNative: true };
  }

  plan(context: MigrationContext): Promise<Effects> {
    return this.forEachChange(context, () => Promise.resolve());
  }

  up(context: MigrationContext): Promise<Effects> {
    return this.forEachChange(context, (candidate, plan) => this.move(context, candidate, plan));
  }

  async maintain(context: MigrationContext, maintenance: Maintenance): Promise<void> {
    const { connection } = context;
    const isOwn = (name: Bytes): boolean => !maintenance.isSuperseded(name, this.type.name);
    // A key that has expired is found only by its manifest.
    for await (const names of manifestsOf(context, this.options)) {
      const tend = (name: Bytes): Promise<void> =>
        this.tend(context, maintenance, new StoredKey(connection, name)).catch(
          reportingFailure(maintenance, name),
        );
      await fanOutOver(names.filter(isOwn), tend, 4);
    }
    if (!maintenance.isApplied) return;
    for await (const names of selected(context, this.options, false)) {
      await visitAll(
        await this.candidates(context, names.filter(isOwn), false, maintenance),
        async (candidate) => {
          const failed = reportingFailure(maintenance, candidate.key.name);
          if (await isRolledBack(candidate.layout, context.journal))
            return maintenance.report(
              candidate.key.name,
              'left',
              'it was merged, or its move was aborted; `keyshard split` shards it again',
            );
          const plan = await this.planUpkeep(candidate).catch(failed);
          if (!plan) return;
          if (raisesFence(plan)) await context.beforeFence();
          await context.checkpoint(null);
          const detail = `${plural(candidate.elements, this.type.elementNoun)} into ${plural(plan.shards, 'shard')}`;
          await this.move(context, candidate, plan).then(
            () => maintenance.report(candidate.key.name, plan.fromShards > 1 ? 'resplit' : 'moved', detail),
            failed,
          );
        },
      );
    }
  }

  async down(context: MigrationContext): Promise<Effects> {
    const effects = noEffects();
    for await (const notes of context.journal.pages()) {
      const shardsBefore = new Map(notes.filter(([, shards]) => shards !== ''));
      await visitAll(await this.candidates(context, [...shardsBefore.keys()]), async ({ key, layout }) => {
        const [shards, options] = [
          parseInt(shardsBefore.get(key.name)!, 10),
          context.runnerOptions(key.name),
        ];
        const { manifest } = layout;
        if (manifest.phase === 'copying' && manifest.target.shards !== shards)
          await abortStoredKey(key, options);
        // A key that has been made again, plain, was never this migration's to shard.
        const isOwn = !isAbsent(layout) && (!restsOnPlain(manifest) || this.goal.shards === 1);
        if (isOwn)
          await new Split(key, { ...options, shards, onlyType: this.type }).run().catch(unlessDeleted);
        await context.journal.markUndone(key.name);
        effects.changed++;
      });
    }
    return effects;
  }

  async cleanup(context: MigrationContext): Promise<Effects> {
    const effects = noEffects();
    for await (const notes of context.journal.pages()) {
      const cleanUp = async ([name]: [Bytes, Bytes]): Promise<void> => {
        await context.checkpoint(null);
        const key = new StoredKey(context.connection, name);
        const { retired, remains } = (await tended(key)).manifest;
        if (retired.length === 0 && !remains) return;
        const { freed, bytesFreed } = await cleanupStoredKey(key);
        effects.changed += Number(freed > 0);
        effects.bytesFreed += bytesFreed ?? 0;
      };
      await fanOutOver(notes, cleanUp, 4);
    }
    return effects;
  }

  private async move(
    context: MigrationContext,
    { key, layout, elements }: Candidate,
    plan: SplitPlan,
  ): Promise<void> {
    await this.noteShards(context, layout);
    const { shards, cache } = plan;
    if (isAbsent(layout)) await createSharded(key, this.type, { shards, cache, assumeNoEviction: true });
    const options = { ...context.runnerOptions(key.name), ...this.goal, shards, onlyType: this.type };
    const isOneOfMany = this.options.match !== undefined && elements <= SMALL_KEY_ELEMENTS;
    await new Split(
      key,
      isOneOfMany ? { ...options, isWatched: true, onProgress: undefined } : options,
      plan.action === 'move' ? { plan, layout } : undefined,
    )
      .run()
      .catch(unlessDeleted);
  }

  private noteShards({ journal }: MigrationContext, { key, manifest }: Layout): Promise<void> {
    const before = manifest.phase === 'copying' ? manifest.source : destination(manifest);
    return journal.note(key.name, String(before?.shards ?? 1));
  }

  private async tend(context: MigrationContext, maintenance: Maintenance, key: StoredKey): Promise<void> {
    await context.checkpoint(null);
    const layout = await tended(key);
    const { manifest } = layout;
    if ((manifest.type ?? manifest.remains?.type ?? this.type.name) !== this.type.name) return;
    if (manifest.phase === 'rest') {
      const bytes = await freeWhenDue(layout, maintenance.retentionMs);
      return bytes === undefined
        ? undefined
        : maintenance.report(key.name, 'freed', `about ${formatBytes(bytes)}`, bytes);
    }
    const reason = await finishAbandoned(layout, context, () => this.noteShards(context, layout));
    maintenance.report(key.name, reason ? 'left' : 'finished', reason ?? 'its runner had died');
  }

  /** A sharded key keeps its count, whoever chose it, until it outgrows a rule. */
  private async planUpkeep({ key, layout, elements }: Candidate): Promise<SplitPlan | undefined> {
    const { manifest } = layout;
    if (manifest.phase !== 'rest' || elements === 0) return undefined;
    if (manifest.home ? !isShardRule(this.goal.shards) : elements < (this.options.minSize ?? 0))
      return undefined;
    const plan = await planStoredKey(key, this.goal);
    if (!plan.forecast || plan.shards <= plan.fromShards) return undefined;
    const isOutgrown =
      fullestShard(elements, plan.fromShards) > MAX_SHARD_ELEMENTS ||
      plan.forecast.bytesNow / plan.fromShards > MAX_SHARD_BYTES ||
      (this.goal.shards === 'compact' && plan.shards >= 2 * plan.fromShards);
    return !manifest.home || isOutgrown ? plan : undefined;
  }

  private async forEachChange(
    context: MigrationContext,
    change: (candidate: Candidate, plan: SplitPlan) => Promise<void>,
  ): Promise<Effects> {
    const { minSize = 0, match } = this.options;
    const effects: EffectsWith<'splits'> = { ...noEffects(), splits: [] };
    const visit = async (candidate: Candidate): Promise<void> => {
      const { key, layout, elements } = candidate;
      const isTooSmall = elements < minSize && layout.manifest.phase === 'rest';
      const plan = isTooSmall ? undefined : await this.planKey(layout);
      const reason =
        layout.keyType === 'none'
          ? 'it does not exist'
          : `it has only ${plural(elements, this.type.elementNoun)}`;
      if (!plan && match === undefined) skip(effects, { key: toName(key.name), reason });
      if (!plan || plan.action === 'none' || plan.type !== this.type.name) return;
      if (raisesFence(plan)) await context.beforeFence();
      await context.checkpoint(null);
      await change(candidate, plan);
      effects.changed++;
      context.onKeyChanged(key.name);
      addListed(effects.splits, plan);
    };
    for await (const names of selected(context, this.options))
      await visitAll(await this.candidates(context, names, match === undefined), visit);
    return effects;
  }

  /** A named key that does not exist is created empty, so that a new environment ends up like an old one. */
  private async planKey(layout: Layout): Promise<SplitPlan | undefined> {
    if (layout.keyType !== 'none') return planStoredKey(layout.key, this.goal).catch(unlessDeleted);
    const { shards, cache = false } = this.goal;
    if (this.options.match !== undefined || isShardRule(shards) || shards === 1 || !isAbsent(layout))
      return undefined;
    return {
      key: toName(layout.key.name),
      type: this.type.name,
      action: 'create',
      fromShards: 1,
      shards,
      expiring: false,
      cache,
      notices: await refuseUnfitSharding(layout.key, this.type.name, shards),
    };
  }

  /** The keys of this migration's type. Another type is an error only if the key was named. */
  private async candidates(
    context: MigrationContext,
    names: Bytes[],
    isNamed = false,
    maintenance?: Maintenance,
  ): Promise<Candidate[]> {
    const examine = async (name: Bytes): Promise<Candidate[]> => {
      const key = new StoredKey(context.connection, name);
      const layout = await key.load();
      const actual = restsOnPlain(layout.manifest) ? layout.keyType : layout.manifest.type!;
      if (actual !== this.type.name && actual !== 'none') {
        if (isNamed) throw wrongType(name, actual, this.type.noun);
        return [];
      }
      // Counting a key that is on the move would take steps of that move, and a plan writes nothing.
      const isResting = layout.manifest.phase === 'rest';
      return [
        {
          key,
          layout,
          elements: isResting
            ? await new ObservedCollection(context.connection, name, this.type).length()
            : Infinity,
        },
      ];
    };
    const examineOrReport = async (name: Bytes): Promise<Candidate[]> =>
      (await (maintenance ? examine(name).catch(reportingFailure(maintenance, name)) : examine(name))) ?? [];
    return (await fanOutOver(names, examineOrReport, SMALL_KEYS_AT_ONCE)).flat();
  }
}

/** Moves live hashes to `shards` shards. `down` moves each back to the count that it had. */
export function shardHash(options: ShardOptions): Migration {
  return new ShardCollection('shardHash', HASH, options);
}

export function shardSet(options: ShardOptions): Migration {
  return new ShardCollection('shardSet', SET, options);
}

export function shardSortedSet(options: ShardOptions): Migration {
  return new ShardCollection('shardSortedSet', SORTED_SET, options);
}
