import { invalidArgument, onlyKnownOptions, optionalBoolean, wholeNumber } from '../../arguments';
import { Collection } from '../../collections/collection';
import { isAbsent } from '../../collections/creation';
import { addElements } from '../../collections/fields';
import { reloadLayout } from '../../collections/layout-cache';
import type { Element } from '../../collections/placement';
import { Plain } from '../../collections/plain';
import { KeyshardError } from '../../errors';
import { evictingNode, mayEvict } from '../../layout/eviction';
import { MAX_SHARDS } from '../../layout/routing';
import type { ShardSet } from '../../layout/names';
import { refuseUnfitSharding } from '../../layout/server-fitness';
import { type Layout, StoredKey } from '../../layout/stored-key';
import { deleteStoredKey } from '../../move/delete';
import { hasFieldTtls, mayHaveFieldTtls } from '../../move/plan/field-ttls';
import { forecastBytes, fullestShard } from '../../move/plan/memory-model';
import { checkShardCount, generationFor, decideOnSlots, typeOfLayout } from '../../move/plan/plan';
import { moveRefused, shardsOn, worstShortage } from '../../move/plan/preflight';
import { isShardRule, recommendShards, type ShardRule } from '../../move/plan/shard-count';
import { packingLimits, type SurveyedShape, surveyKeys } from '../../move/plan/survey';
import type { Load } from '../../pacing/room';
import { type CollectionType, collectionType } from '../../protocol/collection-types';
import { formatBytes, formatCount, plural, sum } from '../../quantities';
import { BATCH_BYTES, BATCH_ELEMENTS } from '../../redis/batches';
import { type Bytes, toName } from '../../redis/bytes';
import { fanOutOver } from '../../redis/fan-out';
import { infoOfPrimaries, type PrimaryInfo } from '../../redis/nodes';
import { printable, quoted } from '../../redis/quoting';
import { type Effects, type EffectsWith, free, noEffects, skip } from '../effects';
import { Fingerprint } from '../fingerprint';
import { MIGRATION, type Migration, type MigrationContext } from '../migration';
import { checkName } from '../selection';

export interface ImportShardsOptions {
  /** The new key. It must not exist. */
  key: string | Buffer;
  /** The old keys are `<from>:0` to `<from>:<count - 1>`; default: `key`. Or a list of all their names. */
  from?: string | Buffer | readonly (string | Buffer)[];
  count?: number;
  shards: number | ShardRule;
  /** Keep the shards in one slot. Default true on one server, and false on a cluster. */
  together?: boolean;
  /** The data may be lost: run even on a server that evicts keys. */
  cache?: boolean;
}

/** What an import would make of the old keys. */
interface Survey {
  readonly type: CollectionType;
  readonly shards: number;
  readonly together: boolean;
  readonly effects: EffectsWith<'others'>;
}

/**
 * The journal's note for the new key until the import has been verified. From then on, the new key's note is its
 * fingerprint, and each old key's note is the fingerprint that it had when it was copied.
 */
const UNDER_WAY = 'importing';

function hadElements(fingerprint: string | null): boolean {
  return parseInt(fingerprint ?? '', 10) > 0;
}

/** The fingerprint of a key as it is now, in the form of a note. */
async function fingerprintOf(context: MigrationContext, name: Bytes, type: CollectionType): Promise<string> {
  return String(await Fingerprint.of(context, new Collection(context.connection, name, type)));
}

/** The names of the old keys, without the client's keyPrefix. */
function sourcesOf({ key, from = key, count }: ImportShardsOptions): Bytes[] {
  if (Array.isArray(from)) {
    if (count !== undefined) throw invalidArgument('count does not go with a list of names.');
    return from.map((name) => checkName('from', name));
  }
  const length = wholeNumber('count', count, 1, MAX_SHARDS);
  const stem = checkName('from', from);
  return Array.from({ length }, (_, index) => `${stem}:${index}` as Bytes);
}

/** The one type of all old keys, given what TYPE says of each. */
function commonType(key: StoredKey, typeNames: string[]): CollectionType {
  const distinct = [...new Set(typeNames)].filter((name) => name !== 'none');
  const type = distinct.length === 1 ? collectionType(distinct[0]!) : undefined;
  if (type) return type;
  throw moveRefused(
    key,
    `the old keys must be all hashes, all sets or all sorted sets, and they are: ${distinct.join(', ')}.`,
  );
}

/** A page of a scan joins up to this many replies. */
const REPLIES_PER_PAGE = 8;

/**
 * The most that one page of the import may hold. The import reads by ordinary scans, so at worst a page is filled with
 * the largest elements.
 */
function largestPage({ large, largest }: SurveyedShape, totalBytes: number): Load {
  const elements = 2 * BATCH_ELEMENTS;
  const largeBytes = Math.min(large?.bytes ?? 0, elements * largest.bytes);
  return { elements, bytes: Math.min(totalBytes, largeBytes + REPLIES_PER_PAGE * BATCH_BYTES) };
}

class ImportShards implements Migration {
  readonly [MIGRATION] = true;
  readonly kind = 'importShards';
  readonly summary: string;
  readonly isFinalAfterCleanup = true;
  readonly needsMemory = true;
  private readonly sources: Bytes[];
  private readonly target: Bytes;

  constructor(readonly options: ImportShardsOptions) {
    onlyKnownOptions(this.kind, options, ['key', 'from', 'count', 'shards', 'together', 'cache']);
    this.target = checkName('key', options.key);
    checkShardCount(options.shards);
    optionalBoolean('together', options.together);
    this.sources = sourcesOf(options);
    const allNames = [...this.sources, this.target];
    if (this.sources.length === 0 || new Set(allNames).size < allNames.length) {
      throw invalidArgument('from must name one or more keys, each once, and not key itself.');
    }
    this.summary = `${printable(this.sources[0]!)} to ${printable(this.sources.at(-1)!)} into ${printable(this.target)}`;
  }

  async plan(context: MigrationContext): Promise<Effects> {
    return (await this.survey(context))?.effects ?? this.nothingToImport(context);
  }

  async up(context: MigrationContext): Promise<Effects> {
    const survey = await this.survey(context);
    if (!survey) return this.nothingToImport(context);
    const { type, shards, together } = survey;
    const key = this.targetKey(context);
    await this.removeTarget(context);
    // This client may still have the layout of an attempt that another process has purged.
    await reloadLayout(context.connection, key.name);
    await context.journal.set(key.name, UNDER_WAY);
    const creation =
      shards > 1
        ? { shards, together, cache: this.options.cache ?? false, assumeNoEviction: true }
        : undefined;
    try {
      await this.copyAndVerify(context, type, new Collection(context.connection, key.name, type, creation));
    } catch (error) {
      // Half an import must not pass for the data. If this fails too, the next run removes it.
      await this.removeTarget(context).catch(() => undefined);
      throw error;
    }
    return survey.effects;
  }

  async down(context: MigrationContext): Promise<Effects> {
    const key = this.targetKey(context);
    const wasImported = Boolean(await context.journal.get(key.name));
    if (wasImported) await this.removeTarget(context);
    return { ...noEffects(), changed: Number(wasImported), keepsNoCopy: true };
  }

  /**
   * Throws if freeing the old keys would lose data. That is so if the new key is gone, or if a writer that was not
   * stopped has changed an old key since the import.
   */
  async checkCleanup(context: MigrationContext): Promise<void> {
    const key = this.targetKey(context);
    const imported = await context.journal.get(key.name);
    if (!imported) return;
    const isTargetGone = hadElements(imported) && (await key.load()).keyType === 'none';
    const refuse = (reason: string): KeyshardError =>
      new KeyshardError('MOVE_REFUSED', `Nothing was freed: ${reason}`);
    for (const name of this.sourceNames(context)) {
      const typeName = await context.connection.call<string>('TYPE', name);
      if (typeName === 'none') continue;
      if (isTargetGone) {
        throw refuse(
          `${key.label} is gone, so the old keys are the only copy. Revert this migration, or delete them yourself.`,
        );
      }
      const type = collectionType(typeName);
      const isUnchanged =
        type && (await fingerprintOf(context, name, type)) === (await context.journal.get(name));
      if (!isUnchanged) {
        throw refuse(
          `${quoted(name)} has changed since the import. Stop its writer, carry the change over, and delete it.`,
        );
      }
    }
  }

  async cleanup(context: MigrationContext): Promise<Effects> {
    const effects = noEffects();
    if (await context.journal.get(this.targetKey(context).name)) {
      await free(context.connection, this.sourceNames(context), effects);
    }
    return effects;
  }

  private targetKey({ connection }: MigrationContext): StoredKey {
    return new StoredKey(connection, (connection.prefix + this.target) as Bytes);
  }

  private sourceNames({ connection }: MigrationContext): Bytes[] {
    return this.sources.map((name) => (connection.prefix + name) as Bytes);
  }

  private nothingToImport(context: MigrationContext): Effects {
    const effects = noEffects();
    skip(effects, { key: toName(this.targetKey(context).name), reason: 'none of the old keys exists' });
    return effects;
  }

  /** Deletes the new key, if this migration has made it. It throws if that would lose data. */
  private async removeTarget(context: MigrationContext): Promise<void> {
    const key = this.targetKey(context);
    const note = await context.journal.get(key.name);
    const layout = await key.load();
    if (!note) return;
    if (note !== UNDER_WAY && layout.keyType !== 'none') await this.refuseIfOnlyCopy(context, layout, note);
    await deleteStoredKey(key, { purge: true });
    await reloadLayout(context.connection, key.name);
    await context.journal.markUndone(key.name);
  }

  /** Throws unless the old keys still have all that the new key has. `imported` is its fingerprint from the import. */
  private async refuseIfOnlyCopy(context: MigrationContext, layout: Layout, imported: string): Promise<void> {
    const { connection, journal } = context;
    const { key } = layout;
    if ((await fingerprintOf(context, key.name, typeOfLayout(layout))) !== imported) {
      throw new KeyshardError(
        'IRREVERSIBLE',
        `${key.label} has been written to since the import, and those writes are in none of the old keys. To give them up, run ${key.command('delete', '--purge')} first.`,
      );
    }
    for (const name of this.sourceNames(context)) {
      if (!hadElements(await journal.get(name))) continue;
      if (Number(await connection.call('EXISTS', name)) === 0) {
        throw new KeyshardError(
          'IRREVERSIBLE',
          `${quoted(name)} has been deleted, so ${key.label} is the only copy of its data.`,
        );
      }
    }
  }

  /** Throws if the new key is taken, or the old keys that are `present` cannot be imported whole. */
  private async checkKeys(context: MigrationContext, present: Bytes[]): Promise<void> {
    const { connection, journal } = context;
    const key = this.targetKey(context);
    if (!isAbsent(await key.load()) && !(await journal.get(key.name))) {
      throw moveRefused(key, 'it already exists. Import into a new key.');
    }
    const ttls = await fanOutOver(present, (name) => connection.call<number>('PTTL', name));
    if (ttls.some((ttl) => ttl >= 0)) {
      throw moveRefused(key, 'some old keys have a TTL, which an import cannot keep.');
    }

    const { count } = this.options;
    if (count === undefined) return;
    // Check that `count` is not too low. The first old key's name ends in :0, so this is the name after the last.
    const next = (connection.prefix + this.sources[0]!.replace(/0$/, String(count))) as Bytes;
    if (Number(await connection.call('EXISTS', next)) === 1) {
      throw moveRefused(key, `${quoted(next)} exists too. Raise count.`);
    }
  }

  /** Plans the import, and throws if it would be refused. Undefined if none of the old keys exists. */
  private async survey(context: MigrationContext): Promise<Survey | undefined> {
    const { connection } = context;
    const key = this.targetKey(context);
    const names = this.sourceNames(context);
    const typeNames = await fanOutOver(names, (name) => connection.call<string>('TYPE', name));
    const present = names.filter((_, at) => typeNames[at] !== 'none');
    if (present.length === 0) return undefined;
    const type = commonType(key, typeNames);
    await this.checkKeys(context, present);

    const shape = await surveyKeys(connection, type, present);
    const limits = await packingLimits(connection, type.name);
    const shards = isShardRule(this.options.shards)
      ? recommendShards(shape, limits, this.options.shards).shards
      : this.options.shards;
    const bytes = forecastBytes(shape, shards, limits);
    const { allowDirectCalls } = context.runnerOptions(key.name);
    const { together } = await decideOnSlots(key, type, null, { ...this.options, shards, allowDirectCalls });
    const example = generationFor({ shards, together });
    for (const notice of await refuseUnfitSharding(key, type.name, example)) context.notice(notice);
    await this.checkServers(key, example, bytes, largestPage(shape, bytes));
    const summary =
      `${plural(shape.elements, type.elementNoun)} from ${plural(present.length, 'key')} into ${plural(shards, 'shard')}, the fullest with about ` +
      `${formatCount(fullestShard(shape.elements, shards))}; about ${formatBytes(bytes)} more until cleanup. Their writers must be stopped.`;
    return {
      type,
      shards,
      together,
      effects: { ...noEffects(), changed: 1, others: [{ key: toName(key.name), summary }] },
    };
  }

  private async checkServers(key: StoredKey, example: ShardSet, bytes: number, largest: Load): Promise<void> {
    const { shards } = example;
    const nodes = await infoOfPrimaries(key.connection, 'MEMORY');
    const bytesOn = (node: PrimaryInfo): number => (bytes * shardsOn(node, key, example).length) / shards;
    const evicting = evictingNode(nodes, false);
    const shortage = worstShortage(nodes, bytesOn, largest);
    if (evicting && shards > 1 && !this.options.cache) {
      throw mayEvict(evicting, key.label, '`cache: true`', shortage);
    }
    if (shortage) throw moveRefused(key, shortage);
  }

  /**
   * Throws if an old key has per-field TTLs. Such a key changes by itself, so its fingerprint could not show later that
   * nobody has written to it.
   */
  private async refuseFieldTtls(context: MigrationContext, type: CollectionType): Promise<void> {
    const { connection } = context;
    if (!(await mayHaveFieldTtls(this.targetKey(context), type))) return;
    const beforePage = (): Promise<void> => context.checkpoint(null);
    for (const name of this.sourceNames(context)) {
      if (
        await hasFieldTtls(new StoredKey(connection, name), new Plain(connection, type, name), beforePage)
      ) {
        throw moveRefused(
          this.targetKey(context),
          `${quoted(name)} has per-field TTLs, which an import cannot keep.`,
        );
      }
    }
  }

  /** Copies the old keys, and then reads both sides again, to prove that they are equal and that nobody wrote meanwhile. */
  private async copyAndVerify(
    context: MigrationContext,
    type: CollectionType,
    target: Collection,
  ): Promise<void> {
    const key = this.targetKey(context);
    const stop = (reason: string): KeyshardError =>
      new KeyshardError(
        'MOVE_STOPPED',
        `${key.label} was not imported: ${reason} The old keys are untouched.`,
      );
    const add = (page: Element[]): Promise<number> => {
      const load = {
        elements: page.length,
        bytes: sum(page.map(([field, value]) => field.length + value.length)),
      };
      return context.pacer.sendWhenItFits(load, context.checkpoint, () => addElements(target, page));
    };
    const sources = this.sourceNames(context).map((name) => new Collection(context.connection, name, type));
    await this.refuseFieldTtls(context, type);

    const copied: string[] = [];
    const whole = new Fingerprint();
    for (const source of sources) {
      const fingerprint = await Fingerprint.of(context, source, add);
      copied.push(String(fingerprint));
      whole.include(fingerprint);
    }
    const imported = await Fingerprint.of(context, target);
    for (const [at, source] of sources.entries()) {
      const again = await Fingerprint.of(context, source);
      if (String(again) !== copied[at] || again.count !== (await source.length())) {
        throw stop(`${quoted(source.name)} changed meanwhile. Stop its writers, then run this again.`);
      }
      await context.journal.set(source.name, copied[at]);
    }
    if (imported.count < whole.count) {
      throw stop(
        `${plural(whole.count - imported.count, type.elementNoun)} appeared in more than one old key${this.options.cache ? ', or were evicted from the new one' : ''}. Remove the copies that are out of date.`,
      );
    }
    // From here on, a new key that differs from this note has writes of its own, and is not removed.
    await context.journal.set(key.name, String(whole));
    if (String(imported) !== String(whole)) {
      throw stop(
        `the new key differs from the old ones, so something else is writing to it. It is kept for those writes: to give them up, run ${key.command('delete', '--purge')}.`,
      );
    }
  }
}

/** Copies a family that was sharded by hand into one keyshard key. Its writers must be stopped. */
export function importShards(options: ImportShardsOptions): Migration {
  return new ImportShards(options);
}
