import { describe, invalidArgument, listFrom } from '../arguments';
import { type Element, elementsOf } from '../collections/placement';
import { isWord } from '../commands/parsing';
import { withPopped } from '../errors';
import { HASH } from '../protocol/collection-types';
import { type Bytes, type Name, nameToBytes, toBuffer, toText } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import { type Codec, string } from './codecs';
import { scansOnlyFields, toArguments } from './command-arguments';
import { ExpiringFields, type FieldArguments } from './expiring-fields';
import { andThen } from './maybe-promise';
import { columnsOf, interleaved } from './pairs';
import type { ScanArgument } from './sharded-collection';
import { type Input, Values } from './values';
import type { ShardedOptions } from './wrapper-terms';

export interface ShardedHashOptions<T> extends ShardedOptions {
  /** Default: strings. */
  codec?: Codec<T>;
}

type Entries<T> =
  Readonly<Record<string, Input<T>>> | ReadonlyMap<Name, Input<T>> | readonly (Name | Input<T>)[];

function toField(field: unknown): Bytes {
  return nameToBytes('A field', field);
}

function isPlainObject(value: unknown): value is object {
  return Object.prototype.toString.call(value) === '[object Object]';
}

/** The arguments of `hset` may be one Map, one plain object, or a list in which each field is followed by its value. */
function fieldsAndValues(args: readonly unknown[]): [fields: Bytes[], values: unknown[]] {
  const only = args.length === 1 ? args[0] : undefined;
  if (only instanceof Map) return [Array.from(only.keys(), toField), Array.from<unknown>(only.values())];
  if (isPlainObject(only)) return [Object.keys(only).map(toField), Object.values(only)];
  const flat = listFrom('hset', args);
  if (flat.length % 2 !== 0) {
    throw invalidArgument(
      `hset needs a value for every field, but ends with ${describe(flat.at(-1))} alone.`,
    );
  }
  const [fields, values] = columnsOf(flat);
  return [fields.map(toField), values];
}

/** An object from a list in which each name is followed by its value. */
function recordOf<Value>(flat: unknown[]): Record<string, Value> {
  const record: Record<string, Value> = {};
  for (let at = 0; at < flat.length; at += 2) {
    const name = flat[at] as string;
    const value = flat[at + 1] as Value;
    if (name === '__proto__') {
      // An assignment would take this field for the prototype.
      Object.defineProperty(record, name, { value, enumerable: true, writable: true, configurable: true });
    } else {
      record[name] = value;
    }
  }
  return record;
}

/** A Redis hash that may be plain, sharded or on the move. Methods are ioredis's, minus the key. */
export class ShardedHash<T = string> extends ExpiringFields {
  private readonly codec: Values<T>;

  constructor(client: RedisClient, key: string | Buffer, options: ShardedHashOptions<T> = {}) {
    super(HASH, client, key, options, 'ShardedHash');
    this.codec = new Values(options.codec ?? (string() as Codec<T>), this.key);
  }

  hget(field: Name): Promise<T | null> {
    let name: Bytes;
    const args = (): Bytes[] => {
      name = toField(field);
      return [name];
    };
    return this.call('HGET', args, (value: Bytes | null) => this.codec.decodeOrNull(value, name));
  }

  async hmget(...fields: Name[] | [readonly Name[]]): Promise<(T | null)[]> {
    const names = Array.from(listFrom('hmget', fields), toField);
    if (names.length === 0) return [];
    const stored = await this.call<(Bytes | null)[]>('HMGET', names);
    return this.codec.decodeAllOrNull(stored, names);
  }

  async hexists(field: Name): Promise<number> {
    return await this.call('HEXISTS', [toField(field)]);
  }

  async hstrlen(field: Name): Promise<number> {
    return await this.call('HSTRLEN', [toField(field)]);
  }

  /** Atomic per shard and batch. If any value is rejected, nothing is written. */
  hset(field: Name, value: Input<T>, ...more: (Name | Input<T>)[]): Promise<number>;
  hset(entries: Entries<T>): Promise<number>;
  hset<Fields extends { [Field in keyof Fields]: Input<T> }>(entries: Fields & object): Promise<number>;
  hset(...args: unknown[]): Promise<number> {
    if (args.length !== 2) return this.setMany(args);
    return this.call('HSET', () => this.pair(args[0], args[1]));
  }

  hmset(field: Name, value: Input<T>, ...more: (Name | Input<T>)[]): Promise<'OK'>;
  hmset(entries: Entries<T>): Promise<'OK'>;
  hmset<Fields extends { [Field in keyof Fields]: Input<T> }>(entries: Fields & object): Promise<'OK'>;
  async hmset(...args: unknown[]): Promise<'OK'> {
    await this.hset(...(args as [Entries<T>]));
    return 'OK';
  }

  async hsetnx(field: Name, value: Input<T>): Promise<number> {
    return await this.call('HSETNX', this.pair(field, value));
  }

  async hdel(...fields: Name[] | [readonly Name[]]): Promise<number> {
    const names = Array.from(listFrom('hdel', fields), toField);
    return names.length === 0 ? 0 : await this.call('HDEL', names);
  }

  /** Any options, then 'FIELDS', their number, and each field with its value. */
  async hsetex(...args: (Name | Input<T>)[]): Promise<number> {
    const firstAt = args.findIndex((arg) => typeof arg === 'string' && arg.toUpperCase() === 'FIELDS') + 2;
    const end = firstAt + 2 * Number(args[firstAt - 1]);
    if (firstAt < 2 || !(end <= args.length)) {
      throw invalidArgument(
        `hsetex takes options, 'FIELDS', a number, and that many fields with their values.`,
      );
    }
    const [names, given] = columnsOf(args.slice(firstAt, end));
    const fields = names.map(toField);
    const before = toArguments(...args.slice(0, firstAt));
    const after = toArguments(...args.slice(end));
    const encoding = this.codec.encodeAll(given, fields);
    return await this.call(
      'HSETEX',
      andThen(encoding, (values) => before.concat(interleaved(fields, values), after)),
    );
  }

  hgetex(...args: FieldArguments): Promise<(T | null)[]> {
    return this.getListed('HGETEX', args);
  }

  /** If the codec cannot read a value, the error's `popped` has all that was removed, as Buffers. */
  hgetdel(...args: FieldArguments): Promise<(T | null)[]> {
    return this.getListed('HGETDEL', args);
  }

  /** As in ioredis, a reply past 2^53 is rounded unless the client has `stringNumbers`. What is stored is exact. */
  async hincrby(field: Name, increment: number | string | bigint): Promise<number> {
    const reply = await this.call<number | bigint>('HINCRBY', [
      toField(field),
      nameToBytes('An increment', increment),
    ]);
    const keepsDigits = typeof reply === 'bigint' && this.terms.connection.stringNumbers;
    return keepsDigits ? (String(reply) as unknown as number) : Number(reply);
  }

  async hincrbyfloat(field: Name, increment: number | string): Promise<string> {
    return await this.call('HINCRBYFLOAT', [toField(field), nameToBytes('An increment', increment)]);
  }

  /** Visits every shard. */
  hlen(): Promise<number> {
    return this.call('HLEN', []);
  }

  /** Visits every shard, so that all fields are equally likely. */
  hrandfield(): Promise<string | null>;
  hrandfield(count: number | string): Promise<string[]>;
  hrandfield(count: number | string, withValues: 'WITHVALUES'): Promise<(string | T)[]>;
  async hrandfield(count?: number | string, withValues?: string): Promise<unknown> {
    const reply = await this.call<Bytes | Bytes[] | null>('HRANDFIELD', toArguments(count, withValues));
    if (!Array.isArray(reply)) return reply === null ? null : toText(reply);
    if (withValues === undefined) return reply.map(toText);
    return this.decodeFlat(reply);
  }

  /** The cursor is opaque. A field that is there throughout comes at least once, and may come again. */
  hscan(
    cursor: string | number,
    ...args: [...ScanArgument[], 'NOVALUES']
  ): Promise<[cursor: string, fields: string[]]>;
  hscan(
    cursor: string | number,
    ...args: ScanArgument[]
  ): Promise<[cursor: string, elements: (string | T)[]]>;
  async hscan(
    cursor: string | number,
    ...args: ScanArgument[]
  ): Promise<[cursor: string, elements: (string | T)[]]> {
    const [next, items] = await this.call<[Bytes, Bytes[]]>('HSCAN', toArguments(cursor, ...args));
    return [next, scansOnlyFields(args, HASH) ? items.map(toText) : await this.decodeFlat(items)];
  }

  /** Reads in pages, with no size limit. As with `hscan`, a field may come more than once. */
  async *entries(): AsyncGenerator<[field: string, value: T]> {
    for await (const page of this.pages()) yield* await this.decoded(page, toText);
  }

  /** As `entries`, for field names that are not text. */
  async *entriesBuffer(): AsyncGenerator<[field: Buffer, value: T]> {
    for await (const page of this.pages()) yield* await this.decoded(page, toBuffer);
  }

  async *keys(): AsyncGenerator<string> {
    for await (const page of this.pages()) {
      for (const [field] of page) yield toText(field);
    }
  }

  async *values(): AsyncGenerator<T> {
    for await (const [, value] of this.entries()) yield value;
  }

  /** Reads a big hash in pages, and refuses one over `maxReadElements` or `maxReadBytes`. So do `hkeys` and `hvals`. */
  hgetall(): Promise<Record<string, T>> {
    return this.call('HGETALL', [], (items: Bytes[]) => {
      if (this.codec.leavesAsIs(items)) return recordOf<T>(items);
      const [fields, stored] = columnsOf(items);
      const decoding = this.codec.decodeAll(stored, fields);
      return andThen(decoding, (values) => recordOf<T>(interleaved(fields.map(toText), values)));
    });
  }

  async hkeys(): Promise<string[]> {
    return (await this.call<Bytes[]>('HKEYS', [])).map(toText);
  }

  async hvals(): Promise<T[]> {
    // HVALS would leave out the fields, and a codec's error names the field.
    const [fields, stored] = columnsOf(await this.call<Bytes[]>('HGETALL', []));
    return this.codec.decodeAll(stored, fields);
  }

  private async getListed(name: 'HGETDEL' | 'HGETEX', given: FieldArguments): Promise<(T | null)[]> {
    const args = toArguments(...given);
    const stored = await this.call<(Bytes | null)[]>(name, args);
    const fields = args.slice(args.findIndex((arg) => isWord(arg, 'FIELDS')) + 2);
    try {
      return await this.codec.decodeAllOrNull(stored, fields);
    } catch (error) {
      if (name === 'HGETEX') throw error;
      const removed = stored.map((value) => (value === null ? null : toBuffer(value)));
      throw withPopped(error, removed, removed.filter(Boolean).length);
    }
  }

  private async setMany(args: unknown[]): Promise<number> {
    const [fields, given] = fieldsAndValues(args);
    if (fields.length === 0) return 0;
    const encoding = this.codec.encodeAll(given, fields);
    const pairs = andThen(encoding, (values) => interleaved(fields, values));
    return this.call('HSET', pairs);
  }

  private pair(field: unknown, value: unknown): Bytes[] | Promise<Bytes[]> {
    const name = toField(field);
    const encoded = this.codec.encode(value, name);
    return typeof encoded === 'string' ? [name, encoded] : encoded.then((bytes) => [name, bytes]);
  }

  /** For a reply in which each field is followed by its value. */
  private async decodeFlat(items: Bytes[]): Promise<(string | T)[]> {
    const entries = await this.decoded(elementsOf(items, 2), toText);
    return entries.flatMap((entry) => entry);
  }

  private async decoded<Field>(
    elements: Element[],
    fieldFrom: (field: Bytes) => Field,
  ): Promise<[Field, T][]> {
    const fields = elements.map(([field]) => field);
    const stored = elements.map(([, value]) => value);
    const values = await this.codec.decodeAll(stored, fields);
    return fields.map((field, at) => [fieldFrom(field), values[at]!]);
  }
}
