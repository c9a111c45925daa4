import { isDeepStrictEqual } from 'node:util';
import { LRUCache } from 'lru-cache';
import { connectionOf } from '../../adapters/connection-of';
import { invalidArgument, list, onlyKnownOptions, wholeNumber } from '../../arguments';
import { onceNameIsFree } from '../../collections/emptiness';
import { KeyNames } from '../../layout/names';
import { collectorOf } from '../../protocol/collector/collector';
import { type Bytes, nameToBytes } from '../../redis/bytes';
import type { RedisClient } from '../../redis/client';
import { perDatabase } from '../../redis/client-state';
import { explain } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';
import { quoted } from '../../redis/quoting';
import { inTurn, type Manner } from '../../execute/turns';
import { type Codec, decodeText, encodeText, UNCHECKED_JSON } from '../codecs';
import { joinMembers, parseJson, splitMembers } from '../json-text';
import { isOldForm, type NewForm } from '../rollout';
import { checkCodec, observed } from '../values';
import { type FieldCodecs, HashFields, type Members, membersOf } from './members';
import { checkPrefix, COLD, HOT, type PartDefinition, Partition } from './partition';
import { fillMissingParts, type Reading } from './reading';
import { type Family, rolloutOf, StoredObject } from './stored-object';
import { notFound, ObjectWriter, type WriteRules } from './writer';

export type Field<T> = keyof T & string;
export type NumericField<T> = { [Name in Field<T>]-?: number extends T[Name] ? Name : never }[Field<T>];
export type PartsOf<T> = Readonly<Record<string, PartDefinition<Field<T>>>>;
export type Id = string | number | bigint;

export interface SplitObjectOptions<T, Hot extends Field<T>, Parts extends PartsOf<T>> {
  /** A codec that writes a JSON object. Default: `json()`. */
  codec?: Codec<T>;
  /** The fields that `getHot` reads. */
  hot?: readonly Hot[];
  /** More groups of fields, each stored by itself. Fields named nowhere go to the cold part. */
  parts?: Parts;
  /** Stand in for the fields of a part that has expired. */
  defaults?: NoInfer<Partial<T>>;
  /** The types of an old hash's fields. One with no codec is a string. */
  fields?: NoInfer<FieldCodecs<T>>;
  /** The whole object expires this long after `set`. */
  ttlMs?: number;
  /** The form of a new object. By default that of the prefix's old objects, until their migration has run; otherwise 'split'. */
  createAs?: 'split' | 'json' | 'hash';
}

const OPTIONS = ['codec', 'hot', 'parts', 'defaults', 'fields', 'ttlMs', 'createAs'];
const READS_IN_FLIGHT = 200;

const FORM_TO_CREATE: Record<string, NewForm> = { split: 'new', json: 'string', hash: 'hash' };

/** What a call does. An increment is a write that, on a split object, takes only one command. */
type Effect = 'read' | 'increment' | 'write';

/** By key, the marker of each object that this client last saw split by the calling wrapper's own partition. */
const knownMarkersOf = perDatabase(() => new LRUCache<Bytes, Bytes>({ max: 1000 }));

/** Turns a failure of `encode` into an error which says that nothing was written to the object. */
async function failingAsInvalidValue<Result>(
  object: StoredObject,
  encode: () => Result | Promise<Result>,
): Promise<Result> {
  try {
    return await encode();
  } catch (error) {
    throw object.invalid('write', error);
  }
}

function optionalTtl(ttlMs: number | undefined): number | undefined {
  return ttlMs === undefined ? undefined : wholeNumber('ttlMs', ttlMs, 1);
}

/** Objects at `<prefix>:<id>` whose often-read fields are stored apart from the rest. */
export class SplitObject<
  T extends object = Record<string, unknown>,
  Hot extends Field<T> = never,
  const Parts extends PartsOf<T> = Record<never, never>,
> {
  private readonly family: Family;
  private readonly codec: Codec<T>;
  private readonly rules: WriteRules;
  private readonly ttlMs: number | undefined;

  constructor(
    private readonly client: RedisClient,
    prefix: string | Buffer,
    options: SplitObjectOptions<T, Hot, Parts>,
  ) {
    onlyKnownOptions('SplitObject', options, OPTIONS);
    const { hot, parts, defaults = {}, createAs } = options;
    if (![undefined, 'split', 'json', 'hash'].includes(createAs)) {
      throw invalidArgument(`createAs must be 'split', 'json' or 'hash'.`);
    }
    const connection = connectionOf(client);
    const partition = Partition.define(hot, parts);
    this.family = {
      connection,
      names: new KeyNames((connection.prefix + checkPrefix(prefix)) as Bytes),
      partition,
      lastForm: partition,
    };
    this.codec = checkCodec(options.codec ?? (UNCHECKED_JSON as Codec<T>));
    this.ttlMs = optionalTtl(options.ttlMs);
    if (Object.values(defaults).includes(undefined)) {
      throw invalidArgument('A default cannot be undefined. Use null.');
    }
    this.rules = {
      createAs: createAs && FORM_TO_CREATE[createAs],
      rollout: rolloutOf(this.family),
      ttlOf: (part) => parts?.[part]?.ttlMs,
      defaults: membersOf(defaults),
      hashFields: new HashFields(options.fields),
    };
  }

  /** Null if there is no such object, or if a part is gone and has no defaults. */
  get(id: Id): Promise<T | null> {
    return this.on(id, 'get', 'read', async (object) => {
      const found = await object.readAll();
      return this.decode(object, found, (members) => this.decodeWhole(members));
    });
  }

  /** Reads no cold bytes of a split object. A schema in the codec is not run on part of an object. */
  getHot(id: Id): Promise<Pick<T, Hot> | null> {
    return this.readPart(id, HOT);
  }

  getPart<Name extends keyof Parts & string>(
    id: Id,
    part: Name,
  ): Promise<Pick<T, Parts[Name]['fields'][number]> | null> {
    return this.readPart(id, part);
  }

  async getMany(ids: readonly Id[]): Promise<(T | null)[]> {
    return fanOutOver(list('ids', ids), (id) => this.get(id), READS_IN_FLIGHT);
  }

  async getManyHot(ids: readonly Id[]): Promise<(Pick<T, Hot> | null)[]> {
    return fanOutOver(list('ids', ids), (id) => this.getHot(id), READS_IN_FLIGHT);
  }

  /** Replaces the object and its TTLs, atomically. */
  set(id: Id, value: T, options: { ttlMs?: number } = {}): Promise<void> {
    // It is encoded at once, since the caller may change it before this call's turn comes.
    const encoded = observed(this.encodeWhole(value));
    return this.on(id, 'set', 'write', async (object) => {
      onlyKnownOptions('set', options, ['ttlMs']);
      const ttlMs = optionalTtl(options.ttlMs) ?? this.ttlMs;
      const members = await failingAsInvalidValue(object, () => encoded);
      const writer = new ObjectWriter(object, this.rules);
      await collectorOf(this.family.connection).withRoom(() => writer.set(members, ttlMs));
    });
  }

  /** Replaces some fields, atomically, and keeps the TTLs. Rejects with KEY_NOT_FOUND if there is no object. */
  update(id: Id, patch: Partial<T>): Promise<void> {
    const isChecked = this.codec !== UNCHECKED_JSON;
    // As in `set`, it is encoded at once. The promise keeps a failure until the call's turn.
    const encoded = observed(
      new Promise<Members>((resolve) => resolve(membersOf(patch, { allowDates: isChecked }))),
    );
    return this.on(id, 'update', 'write', async (object) => {
      const members = await failingAsInvalidValue(object, () => encoded);
      if (isChecked) await this.checkPatch(object, members);
      await new ObjectWriter(object, this.rules).update(members);
    });
  }

  /**
   * Adds to a number, atomically and once, even if ioredis resends the call. Resolves to the new value.
   * A decrease that would end below `floor` changes nothing and rejects with BELOW_FLOOR.
   */
  increment(id: Id, field: NumericField<T>, amount = 1, options: { floor?: number } = {}): Promise<number> {
    return this.on(id, 'increment', 'increment', (object) => {
      onlyKnownOptions('increment', options, ['floor']);
      const { floor } = options;
      const isFloorSound = floor === undefined || Number.isFinite(floor);
      if (typeof field !== 'string' || !Number.isFinite(amount) || !isFloorSound) {
        throw invalidArgument("increment takes a field's name, a finite amount and perhaps a finite floor.");
      }
      return new ObjectWriter(object, this.rules).increment({ field, amount, floor });
    });
  }

  /** Gives the object a new TTL. A part with its own TTL keeps that. */
  pexpire(id: Id, ttlMs: number): Promise<boolean> {
    return this.on(id, 'pexpire', 'write', (object) =>
      new ObjectWriter(object, this.rules).expire(wholeNumber('ttlMs', ttlMs, 1)),
    );
  }

  persist(id: Id): Promise<boolean> {
    return this.on(id, 'persist', 'write', (object) =>
      new ObjectWriter(object, this.rules).expire(undefined),
    );
  }

  pttl(id: Id): Promise<number> {
    return this.on(id, 'pttl', 'read', (object) => object.timeLeft());
  }

  /** Resolves to whether there was an object. */
  delete(id: Id): Promise<boolean> {
    return this.on(id, 'delete', 'write', (object) => new ObjectWriter(object, this.rules).delete());
  }

  /** @internal For HotObject: the names of the parts, and what its caches need. */
  get layout(): { client: RedisClient; prefix: Bytes; partition: Partition } {
    const { connection, names, partition } = this.family;
    return {
      client: this.client,
      prefix: names.key.slice(connection.prefix.length, -1) as Bytes,
      partition,
    };
  }

  /** @internal Any part as plain JSON, the cold one included. */
  getRawPart(id: Id, part: string): Promise<object | null> {
    if (part !== COLD) return this.readPart(id, part);
    const { partition } = this.family;
    const parseCold = (members: Members): object => {
      const cold = [...members].filter(([field]) => partition.partOf(field) === COLD);
      return parseJson(joinMembers(cold)) as object;
    };
    return this.on(id, 'getPart', 'read', async (object) => {
      // The cold part's fields are not known in advance, so all is read. It does not matter if another part is gone.
      const found = await object.readAll();
      const missingParts = found.missingParts.filter((missing) => missing === COLD);
      return this.decode(object, { ...found, missingParts }, parseCold);
    });
  }

  /** @internal Runs the codec on what `getRawPart` gave. */
  assemble(id: Id, parts: object[]): Promise<T> {
    const whole = Object.fromEntries(parts.flatMap((part) => Object.entries(part)));
    if (this.codec === UNCHECKED_JSON) return Promise.resolve(whole as T);
    return this.on(id, 'get', 'read', async (object) => {
      const members = membersOf(whole);
      try {
        return await this.decodeWhole(members);
      } catch (error) {
        throw object.invalid('read', error);
      }
    });
  }

  /** Every call goes through here. It runs `work` on one object, in its turn among this client's calls on that key. */
  private async on<Result>(
    id: Id,
    method: string,
    effect: Effect,
    work: (object: StoredObject) => Promise<Result>,
  ): Promise<Result> {
    const { family, rules } = this;
    const key = this.keyOf(id);
    collectorOf(family.connection).noteCall(key);
    const manner = this.mannerOf(key, effect);
    try {
      const result = await inTurn(family.connection, key, method, manner, () =>
        this.runInTurn(key, manner, work),
      );
      if (!rules.createAs && isOldForm(family.lastForm)) await rules.rollout.reportOldForm(family.lastForm);
      return result;
    } catch (error) {
      throw explain(error, key, manner.writes ? 'write' : 'read');
    }
  }

  private keyOf(id: Id): Bytes {
    const name = nameToBytes('An id', id);
    const key = (this.family.names.key + name) as Bytes;
    if (name === '' || name.includes(':')) {
      throw invalidArgument(
        `${quoted(key)} is not an object of this prefix: an id is not empty and has no colon.`,
      );
    }
    return key;
  }

  /**
   * On an object that is known to be split, a read or an increment is one command. The socket keeps such calls in
   * order, so they form a group and need not wait for each other. That is decided when the call's turn comes.
   */
  private mannerOf(key: Bytes, effect: Effect): Manner {
    const knownMarkers = knownMarkersOf(this.family.connection);
    const { marker } = this.family.partition;
    return {
      writes: effect !== 'read',
      get group() {
        const isOneCommand = effect !== 'write' && knownMarkers.get(key) === marker;
        return isOneCommand ? marker : undefined;
      },
    };
  }

  private async runInTurn<Result>(
    key: Bytes,
    manner: Manner,
    work: (object: StoredObject) => Promise<Result>,
  ): Promise<Result> {
    const { family } = this;
    const object = new StoredObject(family, key);
    // A call in a group does not make later calls wait, so a second attempt would be overtaken by them. Its first guess
    // at the form must therefore be the one that this object is known to have.
    if (manner.group) family.lastForm = family.partition;
    try {
      const ifAbsent = manner.writes ? undefined : (name: Bytes) => work(new StoredObject(family, name));
      const result = await onceNameIsFree(family.connection, key, () => work(object), ifAbsent);
      // The call already has its answer, so a failure of this upkeep is ignored. The next call tries it again.
      if (object.isOutOfStep) await object.bringIntoStep(this.rules.ttlOf).catch(() => undefined);
      return result;
    } finally {
      const knownMarkers = knownMarkersOf(family.connection);
      if (object.formSeen === family.partition) knownMarkers.set(key, family.partition.marker);
      else knownMarkers.delete(key);
    }
  }

  private readPart<Part>(id: Id, part: string): Promise<Part | null> {
    return this.on(id, 'getPart', 'read', async (object) => {
      const fields = this.family.partition.fieldsOf(part);
      if (!fields) throw invalidArgument(`This SplitObject has no ${JSON.stringify(part)} fields.`);
      const found = await object.readSome(fields);
      return this.decode(object, found, (members) => parseJson(joinMembers(members)) as Part, fields);
    });
  }

  /** Null if there is no object, or if a part is gone whose fields, or whose `wanted` ones, lack defaults. */
  private async decode<Value>(
    object: StoredObject,
    found: Reading,
    parse: (members: Members) => Value | Promise<Value>,
    wanted?: readonly string[],
  ): Promise<Value | null> {
    const { form, members } = found;
    const { defaults, hashFields } = this.rules;
    if (found.hasOrphans) object.sweep(this.family.partition.parts).catch(() => undefined);
    if (form === 'none') return null;
    const missingPart = fillMissingParts(found, defaults, wanted);
    if (missingPart !== undefined) return null;
    try {
      return await parse(await hashFields.typed(members));
    } catch (error) {
      throw object.invalid('read', error);
    }
  }

  private decodeWhole(members: Members): T | Promise<T> {
    return decodeText(this.codec, joinMembers(members));
  }

  /** Only a whole object can be checked against a schema, so this reads it. */
  private async checkPatch(object: StoredObject, members: Members): Promise<void> {
    const found = await object.readAll();
    const missing = fillMissingParts(found, new Map([...this.rules.defaults, ...members]));
    if (found.form === 'none' || missing !== undefined) throw notFound(object, missing);
    const whole = new Map([...found.members, ...members]);
    await failingAsInvalidValue(object, async () => {
      const typed = await this.rules.hashFields.typed(whole);
      const patched = await this.decodeWhole(typed);
      await this.encodeWhole(patched);
    });
  }

  /**
   * Encodes a whole object. It throws if the codec would change a field outside the cold part, since a read of one part
   * does not run the codec.
   */
  private async encodeWhole(value: T): Promise<Members> {
    const text = await encodeText(this.codec, value);
    const members = new Map(splitMembers(text));
    if (this.codec === UNCHECKED_JSON) return members;
    const decoded = (await this.decodeWhole(members)) as Record<string, unknown>;
    for (const [field, json] of members) {
      if (this.family.partition.partOf(field) === COLD) continue;
      if (!isDeepStrictEqual(decoded[field], JSON.parse(json))) {
        throw new Error(
          `the codec transforms ${JSON.stringify(field)}, which a read of one part could not do; leave that field cold`,
        );
      }
    }
    return members;
  }
}
