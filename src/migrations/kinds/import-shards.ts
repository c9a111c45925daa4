import { invalidArgument, onlyKnownOptions, wholeNumber } from '../../arguments';
import { Collection } from '../../collections/collection';
import { isAbsent } from '../../collections/creation';
import { addElements } from '../../collections/fields';
import { reloadLayout } from '../../collections/layout-cache';
import type { Element } from '../../collections/placement';
import { Plain } from '../../collections/plain';
import { KeyshardError } from '../../errors';
import { evictingNode, mayEvict } from '../../layout/eviction';
import { MAX_SHARDS } from '../../layout/routing';
import { refuseUnfitSharding } from '../../layout/server-fitness';
import { StoredKey } from '../../layout/stored-key';
import { deleteStoredKey } from '../../move/delete';
import { mayHaveFieldTtls, refuseFieldTtls } from '../../move/plan/field-ttls';
import { forecastBytes, fullestShard } from '../../move/plan/memory-model';
import { checkShardCount, typeOfLayout } from '../../move/plan/plan';
import { refusal, shardsOn, worstShortage } from '../../move/plan/preflight';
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
import { Fingerprint } from '../fingerprint';
import {
  type Effects,
  type EffectsWith,
  free,
  MIGRATION,
  type Migration,
  type MigrationContext,
  noEffects,
  skip,
} from '../migration';
import { checkName } from '../selection';

export interface ImportShardsOptions {
  /** The new key. It must not exist. */
  key: string | Buffer;
  /** The old keys are `<from>:0` to `<from>:<count - 1>`; default: `key`. Or a list of all their names. */
  from?: string | Buffer | readonly (string | Buffer)[];
  count?: number;
  shards: number | ShardRule;
  /** The data may be lost: run even on a server that evicts keys. */
  cache?: boolean;
}

interface Survey {
  readonly type: CollectionType;
  readonly shards: number;
  readonly effects: EffectsWith<'others'>;
}

/** The journal's note for the new key, before it has been verified. */
const UNDER_WAY = 'importing';

function hadElements(fingerprint: string | null): boolean {
  return parseInt(fingerprint ?? '', 10) > 0;
}

/** A page of a scan joins up to this many replies. */
const REPLIES_PER_PAGE = 8;

/** An import reads by plain scans, so at worst one page has as many of the large elements as it can hold. */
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
    onlyKnownOptions(this.kind, options, ['key', 'from', 'count', 'shards', 'cache']);
    const { key, from = key, count, shards } = options;
    this.target = checkName('key', key);
    checkShardCount(shards);
    if (Array.isArray(from) && count !== undefined) {
      throw invalidArgument('count does not go with a list of names.');
    }
    this.sources = Array.isArray(from)
      ? from.map((name) => checkName('from', name))
      : Array.from(
          { length: wholeNumber('count', count, 1, MAX_SHARDS) },
          (_, index) => `${checkName('from', from)}:${index}` as Bytes,
        );
    if (this.sources.length === 0 || new Set([...this.sources, this.target]).size <= this.sources.length) {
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
    const { type, shards } = survey;
    const key = this.targetKey(context);
    await this.removeTarget(context);
    // This client may still have the layout of an attempt that another process has purged.
    await reloadLayout(context.connection, key.name);
    await context.journal.set(key.name, UNDER_WAY);
    const creation =
      shards > 1 ? { shards, cache: this.options.cache ?? false, assumeNoEviction: true } : undefined;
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
    if (!(await context.journal.get(key.name))) return noEffects();
    await this.removeTarget(context);
    return { ...noEffects(), changed: 1 };
  }

  /** A writer that was not stopped may have added to the old keys since, and that would be lost. */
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
      if (
        !type ||
        String(await Fingerprint.of(context, new Collection(context.connection, name, type))) !==
          (await context.journal.get(name))
      ) {
        throw refuse(
          `${quoted(name)} has changed since the import. Stop its writer, carry the change over, and delete it.`,
        );
      }
    }
  }

  async cleanup(context: MigrationContext): Promise<Effects> {
    const effects = noEffects();
    if (await context.journal.get(this.targetKey(context).name)) {
      await free(context, this.sourceNames(context), effects);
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

  /** Only what this migration has put there, and only if nobody has written to it since it was verified. */
  private async removeTarget(context: MigrationContext): Promise<void> {
    const key = this.targetKey(context);
    const [note, layout] = [await context.journal.get(key.name), await key.load()];
    if (!note) return;
    if (
      note !== UNDER_WAY &&
      layout.keyType !== 'none' &&
      String(
        await Fingerprint.of(context, new Collection(context.connection, key.name, typeOfLayout(layout))),
      ) !== note
    ) {
      throw new KeyshardError(
        'IRREVERSIBLE',
        `${key.label} has been written to since the import, and those writes are in none of the old keys. To give them up, run ${key.command('delete', '--purge')} first.`,
      );
    }
    for (const name of note === UNDER_WAY || layout.keyType === 'none' ? [] : this.sourceNames(context)) {
      if (
        hadElements(await context.journal.get(name)) &&
        Number(await context.connection.call('EXISTS', name)) === 0
      ) {
        throw new KeyshardError(
          'IRREVERSIBLE',
          `${quoted(name)} has been deleted, so ${key.label} is the only copy of its data.`,
        );
      }
    }
    await deleteStoredKey(key, { purge: true });
    await reloadLayout(context.connection, key.name);
    await context.journal.markUndone(key.name);
  }

  private async survey(context: MigrationContext): Promise<Survey | undefined> {
    const { connection, journal } = context;
    const [key, names] = [this.targetKey(context), this.sourceNames(context)];
    const types = await fanOutOver(names, (name) => connection.call<string>('TYPE', name));
    const present = names.filter((_, at) => types[at] !== 'none');
    if (present.length === 0) return undefined;
    const kinds = [...new Set(types)].filter((kind) => kind !== 'none');
    const type = kinds.length === 1 ? collectionType(kinds[0]!) : undefined;
    if (!type) {
      throw refusal(
        key,
        `the old keys must be all hashes, all sets or all sorted sets, and they are: ${kinds.join(', ')}.`,
      );
    }
    if (!isAbsent(await key.load()) && !(await journal.get(key.name))) {
      throw refusal(key, 'it already exists. Import into a new key.');
    }
    if (
      (await fanOutOver(present, (name) => connection.call<number>('PTTL', name))).some((ttl) => ttl >= 0)
    ) {
      throw refusal(key, 'some old keys have a TTL, which an import cannot keep.');
    }
    const next =
      this.options.count === undefined ? undefined : (names[0]!.replace(/0$/, String(names.length)) as Bytes);
    if (next && Number(await connection.call('EXISTS', next)) === 1) {
      throw refusal(key, `${quoted(next)} exists too. Raise count.`);
    }

    const shape = await surveyKeys(connection, type, present);
    const limits = await packingLimits(connection, type.name);
    const shards = isShardRule(this.options.shards)
      ? recommendShards(shape, limits, this.options.shards).shards
      : this.options.shards;
    const bytes = forecastBytes(shape, shards, limits);
    for (const notice of await refuseUnfitSharding(key, type.name, shards)) context.notice(notice);
    await this.checkServers(key, shards, bytes, largestPage(shape, bytes));
    const summary =
      `${plural(shape.elements, type.elementNoun)} from ${plural(present.length, 'key')} into ${plural(shards, 'shard')}, the fullest with about ` +
      `${formatCount(fullestShard(shape.elements, shards))}; about ${formatBytes(bytes)} more until cleanup. Their writers must be stopped.`;
    return {
      type,
      shards,
      effects: { ...noEffects(), changed: 1, others: [{ key: toName(key.name), summary }] },
    };
  }

  private async checkServers(key: StoredKey, shards: number, bytes: number, largest: Load): Promise<void> {
    const nodes = await infoOfPrimaries(key.connection, 'MEMORY');
    const bytesOn = (node: PrimaryInfo): number => (bytes * shardsOn(node, key, shards).length) / shards;
    const evicting = evictingNode(nodes, false);
    const shortage = worstShortage(nodes, bytesOn, largest);
    if (evicting && shards > 1 && !this.options.cache) {
      throw mayEvict(evicting, key.label, '`cache: true`', shortage);
    }
    if (shortage) throw refusal(key, shortage);
  }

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
      return context.pacer.withRoom(load, context.checkpoint, () => addElements(target, page));
    };
    const sources = this.sourceNames(context).map((name) => new Collection(context.connection, name, type));
    for (const { name } of (await mayHaveFieldTtls(key, type)) ? sources : []) {
      await refuseFieldTtls(
        new StoredKey(context.connection, name),
        new Plain(context.connection, type, name),
        () => context.checkpoint(null),
      );
    }

    const [copied, whole] = [[] as string[], new Fingerprint()];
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
    if (String(imported) !== String(whole)) {
      throw stop('the new key differs from the old ones, so something else is writing to it.');
    }
    await context.journal.set(key.name, String(imported));
  }
}

/** Copies a family that was sharded by hand into one keyshard key. Its writers must be stopped. */
export function importShards(options: ImportShardsOptions): Migration {
  return new ImportShards(options);
}
