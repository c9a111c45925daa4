import { onlyKnownOptions, optionalBoolean, wholeNumber } from '../../arguments';
import { isAbsent } from '../../collections/creation';
import { wrongType } from '../../layout/kinds';
import { restsOnPlain } from '../../layout/manifest';
import { refuseUnfitSharding } from '../../layout/server-fitness';
import { type Layout, StoredKey, typeNameOf } from '../../layout/stored-key';
import { abortStoredKey } from '../../move/abort';
import { cleanupStoredKey } from '../../move/cleanup';
import {
  checkOldCopy,
  checkShardCount,
  generationFor,
  type Goal,
  decideOnSlots,
  type SplitPlan,
} from '../../move/plan/plan';
import { isRefusedByNotes } from '../../move/plan/noted-needs';
import { isShardRule } from '../../move/plan/shard-count';
import type { Watched } from '../../move/rehearsal/direct-calls';
import { planStoredKey, raisesFence, Split, type SplitResult, tryPlan } from '../../move/split';
import { type CollectionType, HASH, SET, SORTED_SET } from '../../protocol/collection-types';
import { tended } from '../../protocol/upkeep';
import { plural } from '../../quantities';
import { type Bytes, toName } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { fanOutOver } from '../../redis/fan-out';
import { addListed, type Effects, type EffectsWith, noEffects, skip } from '../effects';
import type { Maintenance } from '../maintenance';
import { MIGRATION, type Migration, type MigrationContext } from '../migration';
import { checkSelection, matcherOf, selected, type Selection, SELECTION_OPTIONS } from '../selection';
import {
  type Candidate,
  CLEANUPS_AT_ONCE,
  countElements,
  moveKey,
  requestFor,
  type Sharding,
  SMALL_KEYS_AT_ONCE,
  unlessDeleted,
  visitAll,
} from './shard-moves';
import { ShardUpkeep } from './shard-upkeep';

export type ShardOptions = Selection &
  Goal & {
    /** Leave keys with fewer elements than this as they are. */
    minSize?: number;
  };

class ShardCollection implements Migration {
  readonly [MIGRATION] = true;
  readonly summary: string;
  readonly isFinalAfterCleanup = false;
  readonly needsMemory = true;
  private readonly sharding: Sharding;

  constructor(
    readonly kind: string,
    private readonly type: CollectionType,
    readonly options: ShardOptions,
  ) {
    onlyKnownOptions(kind, options, [
      ...SELECTION_OPTIONS,
      'shards',
      'together',
      'oldCopy',
      'minSize',
      'cache',
    ]);
    const { shards, oldCopy, cache, minSize = 0 } = options;
    const subject = checkSelection(options);
    checkShardCount(shards);
    checkOldCopy(oldCopy);
    wholeNumber('minSize', minSize, 0);
    const together = optionalBoolean('together', options.together);
    this.sharding = { type, selection: options, goal: { shards, together, oldCopy, cache }, minSize };
    this.summary = `${subject} into ${isShardRule(shards) ? 'a fitting number of shards' : plural(shards, 'shard')}`;
  }

  watched(connection: Connection): Watched {
    const { together } = this.options;
    return { ...matcherOf(connection, this.options), types: [this.type.name], staysNative: true, together };
  }

  plan(context: MigrationContext): Promise<Effects> {
    return this.forEachChange(context, ({ key }, plan) => tryPlan(key, plan));
  }

  async up(context: MigrationContext): Promise<Effects> {
    let keepsNoCopy = true;
    const effects = await this.forEachChange(context, async (candidate, plan) => {
      const result = await moveKey(context, this.sharding, candidate, plan);
      if (result?.copiesAwaitingCleanup) keepsNoCopy = false;
    });
    return { ...effects, keepsNoCopy };
  }

  maintain(context: MigrationContext, maintenance: Maintenance): Promise<void> {
    return new ShardUpkeep(this.sharding, context, maintenance).run();
  }

  async down(context: MigrationContext): Promise<Effects> {
    const effects = { ...noEffects(), keepsNoCopy: true };
    for await (const notes of context.journal.pages()) {
      const notesToUndo = new Map(notes.filter(([, note]) => note !== ''));
      const candidates = await this.candidates(context, [...notesToUndo.keys()]);
      await visitAll(candidates, async ({ key, layout }) => {
        // A note starts with the number of shards that the key had.
        const result = await this.moveBack(context, layout, parseInt(notesToUndo.get(key.name)!, 10));
        if (result?.copiesAwaitingCleanup) effects.keepsNoCopy = false;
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
        if (freed > 0) effects.changed++;
        effects.bytesFreed += bytesFreed ?? 0;
      };
      await fanOutOver(notes, cleanUp, CLEANUPS_AT_ONCE);
    }
    return effects;
  }

  private async moveBack(
    context: MigrationContext,
    layout: Layout,
    shards: number,
  ): Promise<SplitResult | undefined> {
    const { key, manifest } = layout;
    const options = context.runnerOptions(key.name);
    if (manifest.phase === 'copying' && manifest.target.shards !== shards) await abortStoredKey(key, options);
    // If the key is plain although this migration sharded it, it has been made anew since, and `down` must not shard
    // it. A migration to 1 shard is the exception: its keys are meant to be plain.
    const wasMadeAgain = restsOnPlain(manifest) && this.options.shards !== 1;
    if (isAbsent(layout) || wasMadeAgain) return undefined;
    // If the migration asked for spread shards, so does the move back. It is then a copy too, and keeps an old copy as
    // `up` did.
    const together = this.options.together === false ? false : undefined;
    return new Split(key, { ...options, shards, together, onlyType: this.type }).run().catch(unlessDeleted);
  }

  /** Plans each selected key, and calls `change` for those that need a move. */
  private async forEachChange(
    context: MigrationContext,
    change: (candidate: Candidate, plan: SplitPlan) => Promise<void>,
  ): Promise<Effects> {
    const isNamed = this.options.match === undefined;
    const effects: EffectsWith<'splits'> = { ...noEffects(), splits: [] };
    const visit = async (candidate: Candidate): Promise<void> => {
      const { key, layout, elements } = candidate;
      const isTooSmall = elements < this.sharding.minSize && layout.manifest.phase === 'rest';
      // If a noted call forbids the split, a pattern skips this key and goes on. A migration of one named key fails
      // instead.
      const skipIfNoted = (error: unknown): undefined => {
        if (isNamed || !isRefusedByNotes(error)) throw error;
        skip(effects, { key: toName(key.name), reason: error.message });
      };
      const plan = isTooSmall ? undefined : await this.planKey(context, layout).catch(skipIfNoted);
      if (!plan && isNamed) {
        const size = plural(elements, this.type.elementNoun);
        const reason = layout.keyType === 'none' ? 'it does not exist' : `it has only ${size}`;
        skip(effects, { key: toName(key.name), reason });
      }
      if (!plan || plan.action === 'none' || plan.type !== this.type.name) return;
      if (raisesFence(plan)) await context.beforeFence();
      await context.checkpoint(null);
      await change(candidate, plan);
      effects.changed++;
      context.onKeyChanged(key.name);
      addListed(effects.splits, plan);
    };
    for await (const names of selected(context, this.options)) {
      await visitAll(await this.candidates(context, names, { refusesOtherTypes: isNamed }), visit);
    }
    return effects;
  }

  /**
   * Plans the move of one key. If a named key does not exist, the plan is to create it empty, so that a new environment
   * ends up like an old one.
   */
  private async planKey(context: MigrationContext, layout: Layout): Promise<SplitPlan | undefined> {
    const goal = requestFor(context, this.sharding, layout.key);
    if (layout.keyType !== 'none') return planStoredKey(layout.key, goal).catch(unlessDeleted);
    const { shards, cache = false } = goal;
    if (this.options.match !== undefined || !isAbsent(layout)) return undefined;
    // An empty key needs only one shard by either rule, and one shard is a plain key.
    if (isShardRule(shards) || shards === 1) return undefined;
    const { together } = await decideOnSlots(layout.key, this.type, null, goal);
    return {
      key: toName(layout.key.name),
      type: this.type.name,
      action: 'create',
      fromShards: 1,
      shards,
      together,
      inPlace: false,
      oldCopy: 'keep',
      expiring: false,
      cache,
      notices: await refuseUnfitSharding(layout.key, this.type.name, generationFor({ shards, together })),
    };
  }

  /** Those of `names` that are of this migration's type, or do not exist. */
  private async candidates(
    context: MigrationContext,
    names: Bytes[],
    { refusesOtherTypes = false } = {},
  ): Promise<Candidate[]> {
    const examine = async (name: Bytes): Promise<Candidate | undefined> => {
      const key = new StoredKey(context.connection, name);
      const layout = await key.load();
      const actual = typeNameOf(layout);
      if (actual !== this.type.name && actual !== 'none') {
        if (refusesOtherTypes) throw wrongType(name, actual, this.type.noun);
        return undefined;
      }
      // A moving key is not counted. Counting it would carry out steps of its move, and a plan must write nothing.
      const elements = layout.manifest.phase === 'rest' ? await countElements(key, this.type) : Infinity;
      return { key, layout, elements };
    };
    const examined = await fanOutOver(names, examine, SMALL_KEYS_AT_ONCE);
    return examined.filter((candidate) => candidate !== undefined);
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
