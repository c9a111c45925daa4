import { invalidArgument, onlyKnownOptions } from '../../arguments';
import { hasCode, KeyshardError } from '../../errors';
import { evictingNode, mayEvict } from '../../layout/eviction';
import { KeyNames } from '../../layout/names';
import { refuseUnfitServer } from '../../layout/server-fitness';
import { worstShortage } from '../../move/plan/preflight';
import type { Watched } from '../../move/rehearsal/direct-calls';
import { isEvicting, type Load, workingBytes } from '../../pacing/room';
import { plural, sum } from '../../quantities';
import { type Bytes, toBytes, toName } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { unlessBlocked } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';
import { escapeGlob } from '../../redis/keyspace';
import { infoOfPrimaries } from '../../redis/nodes';
import { printable, quoted } from '../../redis/quoting';
import type { Codec } from '../../structures/codecs';
import { convert, type Planner, toOld, toSplit, type WritePacer } from '../../structures/object/conversion';
import { HashFields, type Members, membersOf } from '../../structures/object/members';
import { checkPrefix, COLD, type PartDefinition, Partition } from '../../structures/object/partition';
import { type Family, isObjectOf, rolloutOf, StoredObject } from '../../structures/object/stored-object';
import { type OldForm, Rollout } from '../../structures/rollout';
import { type Effects, type EffectsWith, noEffects, skip } from '../effects';
import type { Maintenance } from '../maintenance';
import { MIGRATION, type Migration, type MigrationContext } from '../migration';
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

/** The memory that a migration needs: what the parts add for good, and the load of converting the largest object. */
interface MemoryNeed {
  readonly extraBytes: number;
  readonly largest: Load;
}

const OBJECTS_AT_ONCE = 4;
/** Roughly what the marker list, and each part's key, take on Redis 7.0 beyond their names and contents. */
const MARKER_BYTES = 190;
const PART_BYTES = 110;
/** A part's key has this in its suffix, before the part's name. */
const PART = 'part.';

interface ConversionOptions {
  /** Write nothing. */
  readonly dryRun?: boolean;
  /** Leave alone the objects that are not split. */
  readonly onlySplit?: boolean;
  /** Do not count the objects in the migration's progress. */
  readonly isQuiet?: boolean;
}

/** The memory that an object takes in any form, learned without reading it. 0 where MEMORY USAGE is blocked. */
async function storedBytes(object: StoredObject): Promise<number> {
  const { connection } = object.family;
  const names = new KeyNames(object.key);
  const parts = (await object.partition())?.parts ?? [];
  const keys = [object.key, ...parts.map((part) => names.companion(PART + part))];
  const sizes = await fanOutOver(keys, (key) =>
    unlessBlocked(connection.send<number | null>(names.slot, 'MEMORY', ['USAGE', key, 'SAMPLES', 0])),
  );
  return sum(sizes.map((size) => Number(size ?? 0)));
}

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
    if (![undefined, 'json', 'hash'].includes(options.revertAs)) {
      throw invalidArgument(`revertAs must be 'json' or 'hash'.`);
    }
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
    return this.split(context, { dryRun: true });
  }

  async up(context: MigrationContext): Promise<Effects> {
    return { ...(await this.split(context, { dryRun: false })), keepsNoCopy: true };
  }

  async down(context: MigrationContext): Promise<Effects> {
    // If an earlier migration split the same objects, they go back to its parts. Otherwise they become whole again.
    const earlier = context.earlier.findLast(
      (other): other is SplitObjects => other instanceof SplitObjects && other.prefix === this.prefix,
    );
    let planner: Planner;
    if (earlier) {
      planner = earlier.planner();
    } else {
      const fallbackForm = await this.returnToOldForm(context);
      planner = toOld(fallbackForm, this.hashFields, this.defaults);
    }
    const effects = await (earlier ?? this).convertAll(context, planner, { onlySplit: true });
    const [first] = effects.skipped;
    if (!first) return { ...effects, keepsNoCopy: true };
    throw new KeyshardError(
      'MOVE_STOPPED',
      `${plural(effects.skippedCount, 'object')} could not be converted back, such as ${quoted(toBytes(first.key))}: ${first.reason}. Correct the file or the objects, then run this again.`,
    );
  }

  /**
   * Frees the parts of objects that are gone, and puts objects that an earlier release split in the collector's index.
   * There is no old copy to free, since a conversion keeps none.
   */
  async cleanup(context: MigrationContext): Promise<Effects> {
    const effects = noEffects();
    const family = this.family(context);
    for await (const companions of companionsMatching(context, this.glob)) {
      const parts = companions.filter(
        ({ key, suffix }) => suffix.startsWith(PART) && isObjectOf(family, key),
      );
      const freed = await fanOutOver(parts, ({ key, suffix }) =>
        this.cleanUpPart(new StoredObject(family, key), suffix.slice(PART.length)),
      );
      effects.changed += sum(freed);
    }
    return effects;
  }

  /** Resolves to 1 if it freed the part, or else to 0. */
  private async cleanUpPart(object: StoredObject, part: string): Promise<number> {
    const freed = await object.sweep([part]);
    // The rest is needed once for each object that still exists, so it runs only for the cold part.
    if (freed > 0 || part !== COLD) return freed;
    // As a side effect, `timeLeft` sets `isOutOfStep` if the parts' TTLs disagree with the object's. WRONG_TYPE means
    // that the key has become something else since.
    await object.timeLeft().catch((error: unknown) => {
      if (!hasCode(error, 'WRONG_TYPE')) throw error;
    });
    if (object.isOutOfStep) await object.bringIntoStep(this.ttlOfPart);
    return 0;
  }

  private readonly ttlOfPart = (part: string): number | undefined => this.options.parts?.[part]?.ttlMs;

  /**
   * Makes wrappers create new objects whole again. Resolves to the form that `down` gives to objects which were created
   * split, and so have no earlier form.
   */
  private async returnToOldForm(context: MigrationContext): Promise<OldForm> {
    const { revertAs } = this.options;
    const rollout = rolloutOf(this.family(context));
    const fallback = revertAs === 'hash' ? 'hash' : 'string';
    const usualForm = revertAs ? undefined : await rollout.usualOldForm();
    await rollout.settle(usualForm ?? fallback);
    await Rollout.untilHeard();
    return fallback;
  }

  private planner(): Planner {
    return toSplit(this.partition, this.hashFields, this.defaults, this.ttlOfPart);
  }

  private async split(context: MigrationContext, { dryRun }: { dryRun: boolean }): Promise<Effects> {
    await this.checkFitness(context);
    await this.checkEviction(context);
    await context.beforeFence();
    if (!dryRun) await rolloutOf(this.family(context)).settle('new');
    return this.convertAll(context, this.planner(), { dryRun });
  }

  /**
   * Throws if the server is unfit for split objects. The check is told where new hashes will appear: every part is a
   * hash, even that of a JSON string, and its name starts as its object's does.
   */
  private async checkFitness(context: MigrationContext): Promise<void> {
    const family = this.family(context);
    const hasHashesUnder = (prefix: Bytes): boolean =>
      family.names.key.startsWith(prefix) || isObjectOf(family, prefix);
    const notices = await refuseUnfitServer(context.connection, { label: this.label, hasHashesUnder });
    for (const notice of notices) context.notice(notice);
  }

  /**
   * On a server that evicts keys, throws unless `cache` is set and there is room for the parts and for converting the
   * largest object. Only a dry run shows exactly how much that is. But a dry run reads each object whole, so an
   * estimate from their sizes is checked first.
   */
  private async checkEviction(context: MigrationContext): Promise<void> {
    const nodes = await infoOfPrimaries(context.connection, 'MEMORY');
    const evicting = evictingNode(nodes, true);
    if (!evicting) return;
    const shortageOf = ({ extraBytes, largest }: MemoryNeed): string | undefined =>
      worstShortage(nodes, () => extraBytes / nodes.length, largest, { what: 'keeping them in parts' });
    const shortage =
      shortageOf(await this.needBySizes(context)) ?? shortageOf(await this.needByDryRun(context));
    if (!this.options.cache) throw mayEvict(evicting, this.label, '`cache: true`', shortage);
    if (shortage) {
      throw new KeyshardError('MOVE_REFUSED', `The objects ${this.label} were not split: ${shortage}`);
    }
  }

  private async needBySizes(context: MigrationContext): Promise<MemoryNeed> {
    const family = this.family(context);
    const largest = { elements: 1, bytes: 0 };
    let extraBytes = 0;
    const measure = async (name: Bytes): Promise<void> => {
      await context.pacer.untilDue(1, context.checkpoint, 'none');
      const object = new StoredObject(family, name);
      const bytes = await storedBytes(object);
      largest.bytes = Math.max(largest.bytes, bytes);
      if (!(await object.partition())) extraBytes += this.extraBytesOf(name);
    };
    for await (const names of this.objectNames(context)) await fanOutOver(names, measure, OBJECTS_AT_ONCE);
    return { extraBytes, largest };
  }

  private async needByDryRun(context: MigrationContext): Promise<MemoryNeed> {
    const planner = this.planner();
    let largest: Load = { elements: 0, bytes: 0 };
    const measuring: Planner = async (found, object) => {
      const plan = await planner(found, object);
      const load = plan && this.loadOf(plan.members);
      if (load && workingBytes(load) > workingBytes(largest)) largest = load;
      return plan;
    };
    const { extraBytes } = await this.convertAll(context, measuring, { dryRun: true, isQuiet: true });
    return { extraBytes, largest };
  }

  /** How much more memory an object takes in parts than whole. */
  private extraBytesOf(name: Bytes): number {
    const { marker, parts } = this.partition;
    return MARKER_BYTES + marker.length + parts.length * (PART_BYTES + name.length);
  }

  private loadOf(members: Members): Load {
    const bytes = sum([...members].map(([field, json]) => Buffer.byteLength(field + json)));
    return { elements: members.size + this.partition.parts.length, bytes };
  }

  private async *objectNames(context: MigrationContext): AsyncGenerator<Bytes[]> {
    const family = this.family(context);
    for await (const names of matching(context, this.glob)) {
      yield names.filter((name) => isObjectOf(family, name));
    }
  }

  private get glob(): Bytes {
    return `${escapeGlob(this.prefix)}*` as Bytes;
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
    { dryRun = false, onlySplit, isQuiet }: ConversionOptions,
  ): Promise<EffectsWith<'extraBytes'>> {
    const effects: EffectsWith<'bytesByPart' | 'extraBytes'> = {
      ...noEffects(),
      bytesByPart: {},
      extraBytes: 0,
    };
    const family = this.family(context);
    const { pacer, checkpoint } = context;
    const busy: Bytes[] = [];
    // A walk may meet a key twice, and must report it once.
    const skipped = new Set<Bytes>();
    const writeWhenItFits: WritePacer = (members, write) =>
      pacer.sendWhenItFits(this.loadOf(members), checkpoint, write);
    // Where Redis evicts keys, objects are converted one at a time. Otherwise another object could use up the room that
    // a read has waited for.
    const mayEvictKeys = await isEvicting(context.connection);
    const visit = async (name: Bytes): Promise<void> => {
      await pacer.untilDue(1, checkpoint);
      const object = new StoredObject(family, name);
      if (onlySplit && !(await object.partition())) return;
      if (mayEvictKeys) {
        await pacer.untilItFits({ elements: 1, bytes: await storedBytes(object) }, checkpoint);
      }
      const conversion = await convert(object, planner, dryRun, writeWhenItFits);
      if (conversion.status === 'busy') busy.push(name);
      if (conversion.status === 'unconvertible' && !skipped.has(name)) {
        skipped.add(name);
        skip(effects, { key: toName(name), reason: conversion.reason });
      }
      if (conversion.status !== 'converted') return;
      effects.changed++;
      if (!isQuiet) context.onKeyChanged(name);
      if (!onlySplit) effects.extraBytes += this.extraBytesOf(name);
      for (const [part, bytes] of conversion.bytesByPart) {
        effects.bytesByPart[part] = (effects.bytesByPart[part] ?? 0) + bytes;
      }
    };
    for await (const names of this.objectNames(context)) {
      await fanOutOver(names, visit, mayEvictKeys ? 1 : OBJECTS_AT_ONCE);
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
