import { describe, invalidArgument, listFrom } from '../arguments';
import { countOnFields, type FieldCommand, itemsOnFields, onField, onFields } from '../move/access/fields';
import type { Element } from '../move/access/scan';
import { length } from '../move/access/whole';
import { HASH } from '../move/protocol/collection-types';
import { type Bytes, type Name, nameToBytes, toBuffer, toText } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import { type Codec, string } from './codecs';
import { HDEL, HEXISTS, HGET, HINCRBY, HINCRBYFLOAT, HMGET, HSET, HSETNX, HSTRLEN } from './hash-commands';
import { type ScanArgument, ShardedCollection, type ShardedOptions } from './sharded-collection';
import { type Input, Values } from './values';

export interface ShardedHashOptions<T> extends ShardedOptions {
  /** Default: strings. */
  codec?: Codec<T>;
}

type Entries<T> =
  Readonly<Record<string, Input<T>>> | ReadonlyMap<Name, Input<T>> | readonly (Name | Input<T>)[];

function toField(field: unknown): Bytes {
  return nameToBytes('A field', field);
}

function fieldsAndValues(args: readonly unknown[]): [Bytes[], unknown[]] {
  const [first] = args;
  if (args.length === 1 && typeof first === 'object' && first !== null && !Array.isArray(first)) {
    if (first instanceof Map)
      return [Array.from(first.keys(), toField), [...(first as Map<unknown, unknown>).values()]];
    if (Object.prototype.toString.call(first) === '[object Object]')
      return [Object.keys(first).map(toField), Object.values(first)];
  }
  const flat = listFrom('hset', args);
  if (flat.length % 2 !== 0)
    throw invalidArgument(
      `hset needs a value for every field, but ends with ${describe(flat.at(-1))} alone.`,
    );
  const at = (offset: number): unknown[] =>
    Array.from({ length: flat.length / 2 }, (_, pair) => flat[pair * 2 + offset]);
  return [at(0).map(toField), at(1)];
}

/** A Redis hash that may be plain, sharded or on the move. Methods are ioredis's, minus the key. */
export class ShardedHash<T = string> extends ShardedCollection {
  private readonly codec: Values<T>;

  constructor(client: RedisClient, key: string | Buffer, options: ShardedHashOptions<T> = {}) {
    super(HASH, client, key, options);
    this.codec = new Values(options.codec ?? (string() as Codec<T>), this.collection.name);
  }

  async hget(field: Name): Promise<T | null> {
    const name = toField(field);
    return this.codec.decodeOrNull(await onField<Bytes | null>(this.collection, HGET, name), name);
  }

  async hmget(...fields: Name[] | [readonly Name[]]): Promise<(T | null)[]> {
    const names = Array.from(listFrom('hmget', fields), toField);
    return this.codec.decodeAllOrNull(
      await itemsOnFields<Bytes | null>(this.collection, HMGET, names),
      names,
    );
  }

  async hexists(field: Name): Promise<number> {
    return Number(await onField(this.collection, HEXISTS, toField(field)));
  }

  async hstrlen(field: Name): Promise<number> {
    return Number(await onField(this.collection, HSTRLEN, toField(field)));
  }

  /** Atomic per shard and batch. If any value is rejected, nothing is written. */
  hset(field: Name, value: Input<T>, ...more: (Name | Input<T>)[]): Promise<number>;
  hset(entries: Entries<T>): Promise<number>;
  hset<Fields extends { [Field in keyof Fields]: Input<T> }>(entries: Fields & object): Promise<number>;
  hset(...args: unknown[]): Promise<number> {
    return args.length === 2 ? this.writeOne(HSET, args[0], args[1]) : this.writeMany(args);
  }

  hmset(field: Name, value: Input<T>, ...more: (Name | Input<T>)[]): Promise<'OK'>;
  hmset(entries: Entries<T>): Promise<'OK'>;
  hmset<Fields extends { [Field in keyof Fields]: Input<T> }>(entries: Fields & object): Promise<'OK'>;
  async hmset(...args: unknown[]): Promise<'OK'> {
    await this.hset(...(args as [Entries<T>]));
    return 'OK';
  }

  hsetnx(field: Name, value: Input<T>): Promise<number> {
    return this.writeOne(HSETNX, field, value);
  }

  async hdel(...fields: Name[] | [readonly Name[]]): Promise<number> {
    const names = Array.from(listFrom('hdel', fields), toField);
    if (names.length === 1) return Number(await onField(this.collection, HDEL, names[0]!));
    return countOnFields(this.collection, HDEL, { fields: names });
  }

  /** As in ioredis, a reply past 2^53 is rounded unless the client has `stringNumbers`. What is stored is exact. */
  async hincrby(field: Name, increment: number | string | bigint): Promise<number> {
    const reply = await this.increment(HINCRBY, field, increment);
    const keepsDigits = this.collection.connection.stringNumbers && !Number.isSafeInteger(Number(reply));
    return keepsDigits ? (reply as unknown as number) : Number(reply);
  }

  async hincrbyfloat(field: Name, increment: number | string): Promise<string> {
    return this.increment(HINCRBYFLOAT, field, increment);
  }

  /** Visits every shard. */
  hlen(): Promise<number> {
    return length(this.collection);
  }

  /** Visits every shard, so that all fields are equally likely. */
  hrandfield(): Promise<string | null>;
  hrandfield(count: number | string): Promise<string[]>;
  hrandfield(count: number | string, withValues: 'WITHVALUES'): Promise<(string | T)[]>;
  async hrandfield(count?: number | string, withValues?: string): Promise<unknown> {
    if (withValues !== undefined && withValues.toUpperCase() !== 'WITHVALUES')
      throw invalidArgument('hrandfield takes only WITHVALUES after its count.');
    const fields = await this.random(count ?? 1);
    if (count === undefined) return fields.length > 0 ? toText(fields[0]!) : null;
    if (withValues === undefined) return fields.map(toText);
    const elements = new Array<Element | undefined>(fields.length);
    let bytes = 0;
    const onReply = (values: (Bytes | null)[], indexes: number[]): void => {
      values.forEach((value, at) => {
        if (value !== null) elements[indexes[at]!] = [fields[indexes[at]!]!, value];
        this.refuseOver(0, (bytes += value?.length ?? 0));
      });
    };
    await onFields(this.collection, HMGET, { fields, onReply });
    return (
      await this.decoded(
        elements.filter((element) => element !== undefined),
        toText,
      )
    ).flat(1);
  }

  /** The cursor is opaque. A field that is there throughout comes at least once, and may come again. */
  async hscan(
    cursor: string | number,
    ...args: ScanArgument[]
  ): Promise<[cursor: string, elements: (string | T)[]]> {
    const [next, elements] = await this.scanPage(cursor, args);
    return [next, (await this.decoded(elements, toText)).flatMap((pair) => pair)];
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
    for await (const page of this.pages()) for (const [field] of page) yield toText(field);
  }

  async *values(): AsyncGenerator<T> {
    for await (const [, value] of this.entries()) yield value;
  }

  /** Reads in pages, and refuses a hash over `maxReadElements` or `maxReadBytes`. So do `hkeys` and `hvals`. */
  async hgetall(): Promise<Record<string, T>> {
    return Object.fromEntries(await this.decoded([...(await this.readAll())], toText));
  }

  async hkeys(): Promise<string[]> {
    return Array.from((await this.readAll()).keys(), toText);
  }

  async hvals(): Promise<T[]> {
    const all = await this.readAll();
    return this.codec.decodeAll([...all.values()], [...all.keys()]);
  }

  private async writeOne(command: FieldCommand, field: unknown, value: unknown): Promise<number> {
    const name = toField(field);
    const encoded = this.codec.encode(value, name);
    return Number(
      await onField(this.collection, command, name, [
        name,
        encoded instanceof Promise ? await encoded : encoded,
      ]),
    );
  }

  private async writeMany(args: unknown[]): Promise<number> {
    const [fields, given] = fieldsAndValues(args);
    const encoded = this.codec.encodeAll(given, fields);
    const values = encoded instanceof Promise ? await encoded : encoded;
    const argsFor = (indexes: number[]): Bytes[] =>
      indexes.flatMap((index) => [fields[index]!, values[index]!]);
    return countOnFields(this.collection, HSET, { fields, values, argsFor });
  }

  private increment(command: FieldCommand, field: unknown, by: unknown): Promise<string> {
    const name = toField(field);
    return onField(this.collection, command, name, [name, nameToBytes('An increment', by)]);
  }

  private async decoded<Field>(
    elements: Element[],
    fieldFrom: (field: Bytes) => Field,
  ): Promise<[Field, T][]> {
    const fields = elements.map(([field]) => field);
    const values = await this.codec.decodeAll(
      elements.map(([, value]) => value),
      fields,
    );
    return fields.map((field, at) => [fieldFrom(field), values[at]!]);
  }
}
