import { onlyKnownOptions, wholeNumber } from '../../arguments';
import { createSharded, isAbsent } from '../../collections/creation';
import { memoryOf } from '../../collections/memory-usage';
import { ObservedCollection } from '../../collections/observed';
import { hasCode } from '../../errors';
import { wrongType } from '../../layout/kinds';
import { destination, type Generation, restsOnPlain } from '../../layout/manifest';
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
import { tend, tended } from '../../protocol/upkeep';
import { formatBytes, plural } from '../../quantities';
import { type Bytes, toName } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { unlessWrongType } from '../../redis/failures';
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
  matcherOf,
  selected,
  selectedOrLeft,
  type Selection,
  SELECTION_OPTIONS,
  startOfSelection,
} from '../selection';
import { collectFor, finishAbandoned, freeWhenDue, isRolledBack, keepListed, pruneJournal } from '../upkeep';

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
    onlyKnownOptions(kind, options, [...SELECTION_OPTIONS, 'shards', 'minSize', 'cache']);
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
    const isOwn = (name: Bytes): boolean => !maintenance.isSuperseded(name, this.type.name);
    /** Leaves out the keys that fail, and those for which `step` has nothing. */
    const forEach = async <Item extends { key: StoredKey }, Result>(
      items: Item[],
      step: (item: Item) => Promise<Result | undefined>,
      atOnce: number,
    ): Promise<Result[]> => {
      const results = await fanOutOver(
        items,
        (item) => step(item).catch(reportingFailure(maintenance, item.key.name)),
        atOnce,
      );
      return results.filter((result) => result !== undefined);
    };
    for await (const names of selectedOrLeft(context, this.options)) {
      const keys = names.filter(isOwn).map((name) => ({ key: new StoredKey(context.connection, name) }));
      const found = await forEach(keys, ({ key }) => key.load(), SMALL_KEYS_AT_ONCE);
      const layouts = await forEach(found, (layout) => this.tend(context, maintenance, layout), 4);
      if (!maintenance.isApplied) continue;
      const candidates = await forEach(layouts, (layout) => this.growthCandidate(layout), SMALL_KEYS_AT_ONCE);
      await visitAll(candidates, (candidate) => this.moveIfGrown(context, maintenance, candidate));
    }
    await collectFor(context, startOfSelection(this.options));
    await pruneJournal(context, maintenance.retentionMs);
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
        if (manifest.phase === 'copying' && manifest.target.shards !== shards) {
          await abortStoredKey(key, options);
        }
        // A key that has been made again, plain, was never this migration's to shard.
        const isOwn = !isAbsent(layout) && (!restsOnPlain(manifest) || this.goal.shards === 1);
        if (isOwn) {
          await new Split(key, { ...options, shards, onlyType: this.type }).run().catch(unlessDeleted);
        }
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

  /** Finishes and frees what is due. Resolves to the key's layout after that. */
  private async tend(context: MigrationContext, maintenance: Maintenance, found: Layout): Promise<Layout> {
    if (found.stored === '') return found;
    await context.checkpoint(null);
    const layout = await tend(found);
    const { key, manifest } = layout;
    await keepListed(layout);
    if ((manifest.type ?? manifest.remains?.type ?? this.type.name) !== this.type.name) return layout;
    if (manifest.phase === 'rest') {
      const bytes = await freeWhenDue(layout, maintenance.retentionMs);
      if (bytes === undefined) return layout;
      maintenance.report(key.name, 'freed', `about ${formatBytes(bytes)}`, bytes);
    } else {
      const reason = await finishAbandoned(layout, context, () => this.noteShards(context, layout));
      maintenance.report(key.name, reason ? 'left' : 'finished', reason ?? 'its runner had died');
    }
    return key.load();
  }

  /** A key that may need a move. Most are told from that by a command or two. */
  private async growthCandidate(layout: Layout): Promise<Candidate | undefined> {
    const { key, manifest, keyType, stored } = layout;
    const actual = restsOnPlain(manifest) ? keyType : manifest.type;
    if (actual !== this.type.name || manifest.phase !== 'rest') return undefined;
    if (manifest.home) {
      if (!(await this.mayBeOutgrown(key, manifest.home))) return undefined;
      return {
        key,
        layout,
        elements: await new ObservedCollection(key.connection, key.name, this.type).length(),
      };
    }
    const elements = Number((await unlessWrongType(key.connection.call(this.type.length, key.name))) ?? 0);
    // A key with a manifest may have been merged, which the journal must learn while the manifest lasts.
    return elements >= (this.options.minSize ?? 0) || stored !== '' ? { key, layout, elements } : undefined;
  }

  /** Shards fill evenly, so one that is under half the limits speaks for all. */
  private async mayBeOutgrown({ connection, names }: StoredKey, home: Generation): Promise<boolean> {
    if (this.goal.shards !== 'auto') return this.goal.shards === 'compact';
    const { data } = names.shard(home, 0);
    const [elements, bytes] = await Promise.all([
      unlessWrongType(connection.call(this.type.length, data)),
      memoryOf(connection, [data]),
    ]);
    return Number(elements) > MAX_SHARD_ELEMENTS / 2 || (bytes ?? Infinity) > MAX_SHARD_BYTES / 2;
  }

  private async moveIfGrown(
    context: MigrationContext,
    maintenance: Maintenance,
    candidate: Candidate,
  ): Promise<void> {
    const { name } = candidate.key;
    if (await isRolledBack(candidate.layout, context.journal)) {
      maintenance.report(
        name,
        'left',
        'it was merged, or its move was aborted; `keyshard split` shards it again',
      );
      return;
    }
    const failed = reportingFailure(maintenance, name);
    const plan = await this.planUpkeep(candidate).catch(failed);
    if (!plan) return;
    if (raisesFence(plan)) await context.beforeFence();
    await context.checkpoint(null);
    const detail = `${plural(candidate.elements, this.type.elementNoun)} into ${plural(plan.shards, 'shard')}`;
    await this.move(context, candidate, plan).then(
      () => maintenance.report(name, plan.fromShards > 1 ? 'resplit' : 'moved', detail),
      failed,
    );
  }

  /** A sharded key keeps its count, whoever chose it, until it outgrows a rule. */
  private async planUpkeep({ key, layout, elements }: Candidate): Promise<SplitPlan | undefined> {
    const { manifest } = layout;
    if (manifest.phase !== 'rest' || elements === 0) return undefined;
    if (manifest.home ? !isShardRule(this.goal.shards) : elements < (this.options.minSize ?? 0)) {
      return undefined;
    }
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
    for await (const names of selected(context, this.options)) {
      await visitAll(await this.candidates(context, names, match === undefined), visit);
    }
    return effects;
  }

  /** A named key that does not exist is created empty, so that a new environment ends up like an old one. */
  private async planKey(layout: Layout): Promise<SplitPlan | undefined> {
    if (layout.keyType !== 'none') return planStoredKey(layout.key, this.goal).catch(unlessDeleted);
    const { shards, cache = false } = this.goal;
    if (this.options.match !== undefined || isShardRule(shards) || shards === 1 || !isAbsent(layout)) {
      return undefined;
    }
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
  private async candidates(context: MigrationContext, names: Bytes[], isNamed = false): Promise<Candidate[]> {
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
    return (await fanOutOver(names, examine, SMALL_KEYS_AT_ONCE)).flat();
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
