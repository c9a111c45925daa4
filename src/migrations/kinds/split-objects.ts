import { invalidArgument, onlyKnownOptions } from '../../arguments';
import { hasCode, KeyshardError } from '../../errors';
import { evictingNode, mayEvict } from '../../layout/eviction';
import { KeyNames } from '../../layout/names';
import { refuseUnfitServer } from '../../layout/server-fitness';
import { memoryShortage } from '../../move/plan/preflight';
import type { Watched } from '../../move/rehearsal/direct-calls';
import { plural, sum } from '../../quantities';
import { type Bytes, toBytes, toName } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { fanOutOver } from '../../redis/fan-out';
import { escapeGlob } from '../../redis/keyspace';
import { infoOfPrimaries } from '../../redis/nodes';
import { printable, quoted } from '../../redis/quoting';
import type { Codec } from '../../structures/codecs';
import { convert, type Planner, toOld, toSplit, type WriteGate } from '../../structures/object/conversion';
import { HashFields, type Members, membersOf } from '../../structures/object/members';
import { checkPrefix, COLD, type PartDefinition, Partition } from '../../structures/object/partition';
import { type Family, isObjectOf, rolloutOf, StoredObject } from '../../structures/object/stored-object';
import { type OldForm, Rollout } from '../../structures/rollout';
import type { Maintenance } from '../maintenance';
import {
  type Effects,
  type EffectsWith,
  MIGRATION,
  type Migration,
  type MigrationContext,
  noEffects,
  skip,
} from '../migration';
import { companionsMatching, type InDatabase, matching } from '../selection';
import { collectFor } from '../upkeep';

export interface SplitObjectsOptions extends InDatabase {
  prefix: string | Buffer;
  /** These four are as for SplitObject, and should be the same as there. */
  hot?: readonly string[];
  parts?: Readonly<Record<string, PartDefinition>>;
  // eslint-disable-next-line @typescript-eslint/no-explicit-any -- each field has a type of its own
  fields?: Readonly<Record<string, Codec<any>>>;
  defaults?: object;
  /** What `down` makes of an object that was created split. Default 'json'. */
  revertAs?: 'json' | 'hash';
  /** The data may be lost: run even on a server that evicts keys, though parts take more memory. */
  cache?: boolean;
}

const OBJECTS_AT_ONCE = 4;
/** Roughly what the marker list, and each part's key, take on Redis 7.0 beyond their names and contents. */
const [MARKER_BYTES, PART_BYTES] = [190, 110];

class SplitObjects implements Migration {
  readonly [MIGRATION] = true;
  readonly kind = 'splitObjects';
  readonly summary: string;
  readonly isFinalAfterCleanup = false;
  readonly needsMemory = true;
  readonly cleanupRepeats = true;
  private readonly prefix: Bytes;
  private readonly partition: Partition;
  private readonly hashFields: HashFields;
  private readonly defaults: Members;

  constructor(readonly options: SplitObjectsOptions) {
    onlyKnownOptions(this.kind, options, [
      'prefix',
      'database',
      'hot',
      'parts',
      'fields',
      'defaults',
      'revertAs',
      'cache',
    ]);
    this.prefix = checkPrefix(options.prefix);
    if (![undefined, 'json', 'hash'].includes(options.revertAs))
      throw invalidArgument(`revertAs must be 'json' or 'hash'.`);
    this.partition = Partition.define(options.hot, options.parts);
    this.hashFields = new HashFields(options.fields);
    this.defaults = membersOf(options.defaults ?? {});
    this.summary = `${this.label} into the parts ${this.partition.parts.join(', ')}`;
  }

  watched(connection: Connection): Watched {
    const names = new KeyNames((connection.prefix + this.prefix) as Bytes);
    return { matches: (key) => isObjectOf({ names }, key), types: ['string', 'hash'], staysNative: false };
  }

  async maintain(context: MigrationContext, maintenance: Maintenance): Promise<void> {
    if (!maintenance.isApplied) return;
    await collectFor(context, this.prefix);
    const { changed } = await this.cleanup(context);
    if (changed > 0) maintenance.report(null, 'freed', `${plural(changed, 'part')} of objects that are gone`);
  }

  plan(context: MigrationContext): Promise<Effects> {
    return this.split(context, true);
  }

  up(context: MigrationContext): Promise<Effects> {
    return this.split(context, false);
  }

  async down(context: MigrationContext): Promise<Effects> {
    const earlier = context.earlier.findLast(
      (other): other is SplitObjects => other instanceof SplitObjects && other.prefix === this.prefix,
    );
    const planner =
      earlier?.planner() ?? toOld(await this.returnToOldForm(context), this.hashFields, this.defaults);
    const effects = await (earlier ?? this).convertAll(context, planner, { onlySplit: true });
    const [first] = effects.skipped;
    if (!first) return effects;
    throw new KeyshardError(
      'MOVE_STOPPED',
      `${plural(effects.skippedCount, 'object')} could not be converted back, such as ${quoted(toBytes(first.key))}: ${first.reason}. Correct the file or the objects, then run this again.`,
    );
  }

  /** A conversion keeps no copy. This frees the parts of objects that are gone, and lists those of an earlier release. */
  async cleanup(context: MigrationContext): Promise<Effects> {
    const [effects, family] = [noEffects(), this.family(context)];
    for await (const companions of companionsMatching(context, `${escapeGlob(this.prefix)}*` as Bytes)) {
      await fanOutOver(companions, async (companion) => {
        if (!companion.suffix.startsWith('part.') || !isObjectOf(family, companion.key)) return;
        const object = new StoredObject(family, companion.key);
        const part = companion.suffix.slice('part.'.length);
        const swept = await object.sweep([part]);
        effects.changed += swept;
        if (part !== COLD || swept > 0) return;
        // Its key may have become something else since.
        await object.timeLeft().catch((error: unknown) => {
          if (!hasCode(error, 'WRONG_TYPE')) throw error;
        });
        if (object.isOutOfStep) await object.bringIntoStep((name) => this.options.parts?.[name]?.ttlMs);
      });
    }
    return effects;
  }

  /** Makes wrappers create old objects again. Resolves to the form for those that were created split. */
  private async returnToOldForm(context: MigrationContext): Promise<OldForm> {
    const [rollout, { revertAs }] = [rolloutOf(this.family(context)), this.options];
    const fallback = revertAs === 'hash' ? 'hash' : 'string';
    await rollout.settle(revertAs ? fallback : ((await rollout.usualOldForm()) ?? fallback));
    await Rollout.untilHeard();
    return fallback;
  }

  private planner(): Planner {
    return toSplit(
      this.partition,
      this.hashFields,
      this.defaults,
      (part) => this.options.parts?.[part]?.ttlMs,
    );
  }

  private async split(context: MigrationContext, dryRun: boolean): Promise<Effects> {
    await this.checkFitness(context);
    await this.checkEviction(context);
    await context.beforeFence();
    if (!dryRun) await rolloutOf(this.family(context)).settle('new');
    return this.convertAll(context, this.planner(), { dryRun });
  }

  /** Parts are hashes, even those of a JSON string, and their names start as their object's does. */
  private async checkFitness(context: MigrationContext): Promise<void> {
    const family = this.family(context);
    const hasHashesUnder = (prefix: Bytes): boolean =>
      family.names.key.startsWith(prefix) || isObjectOf(family, prefix);
    const notices = await refuseUnfitServer(context.connection, { label: this.label, hasHashesUnder });
    for (const notice of notices) context.notice(notice);
  }

  /** Where Redis evicts keys, the parts must fit. Only a pass over all objects shows how much they take. */
  private async checkEviction(context: MigrationContext): Promise<void> {
    const nodes = await infoOfPrimaries(context.connection, 'MEMORY');
    const evicting = evictingNode(nodes, true);
    if (!evicting) return;
    const { extraBytes } = await this.convertAll(context, this.planner(), { dryRun: true, isQuiet: true });
    const shortage = nodes
      .map((node) => memoryShortage(node, extraBytes / nodes.length, 'keeping them in parts'))
      .find(Boolean);
    if (!this.options.cache) throw mayEvict(evicting, this.label, '`cache: true`', shortage);
    if (shortage)
      throw new KeyshardError('MOVE_REFUSED', `The objects ${this.label} were not split: ${shortage}`);
  }

  private get label(): string {
    return `${printable(this.prefix)}<id>`;
  }

  private family({ connection }: MigrationContext): Family {
    return {
      connection,
      names: new KeyNames((connection.prefix + this.prefix) as Bytes),
      partition: this.partition,
      lastForm: this.partition,
    };
  }

  private async convertAll(
    context: MigrationContext,
    planner: Planner,
    { dryRun = false, onlySplit = false, isQuiet = false },
  ): Promise<EffectsWith<'extraBytes'>> {
    const effects: EffectsWith<'bytesByPart' | 'extraBytes'> = {
      ...noEffects(),
      bytesByPart: {},
      extraBytes: 0,
    };
    const family = this.family(context);
    // A walk may meet a key twice.
    const [busy, skipped] = [[] as Bytes[], new Set<Bytes>()];
    const withRoom: WriteGate = (members, write) => {
      const bytes = sum([...members].map(([field, json]) => Buffer.byteLength(field + json)));
      const elements = members.size + this.partition.parts.length;
      return context.pacer.withRoom({ elements, bytes }, context.checkpoint, write);
    };
    const visit = async (name: Bytes): Promise<void> => {
      await context.pacer.turn(1, context.checkpoint);
      const object = new StoredObject(family, name);
      if (onlySplit && !(await object.partition())) return;
      const conversion = await convert(object, planner, dryRun, withRoom);
      if (conversion.status === 'busy') busy.push(name);
      if (conversion.status === 'unconvertible' && !skipped.has(name)) {
        skipped.add(name);
        skip(effects, { key: toName(name), reason: conversion.reason });
      }
      if (conversion.status !== 'converted') return;
      effects.changed++;
      if (!isQuiet) context.onKeyChanged(name);
      if (!onlySplit)
        effects.extraBytes +=
          MARKER_BYTES +
          this.partition.marker.length +
          this.partition.parts.length * (PART_BYTES + name.length);
      for (const [part, bytes] of conversion.bytesByPart)
        effects.bytesByPart[part] = (effects.bytesByPart[part] ?? 0) + bytes;
    };
    for await (const names of matching(context, `${escapeGlob(this.prefix)}*` as Bytes)) {
      await fanOutOver(
        names.filter((name) => isObjectOf(family, name)),
        visit,
        OBJECTS_AT_ONCE,
      );
    }
    if (busy.length === 0) return effects;
    throw new KeyshardError(
      'MOVE_STOPPED',
      `${plural(busy.length, 'object')} never stopped changing, such as ${quoted(busy[0]!)}: code without keyshard is still writing. Deploy keyshard there, then run this again.`,
    );
  }
}

/** Converts live objects, stored as JSON strings or hashes, to the parts that SplitObject uses. */
export function splitObjects(options: SplitObjectsOptions): Migration {
  return new SplitObjects(options);
}
