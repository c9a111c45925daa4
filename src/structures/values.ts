import { describe, invalidArgument } from '../arguments';
import { KeyshardError, messageOf } from '../errors';
import { type Bytes, isAscii, toBuffer, toBytes, toText } from '../redis/bytes';
import { neutralize, quoted } from '../redis/quoting';
import { type Codec, string } from './codecs';

/** Where values are strings, ioredis takes numbers and Buffers too. */
export type Input<T> = string extends T ? T | number | Buffer : T;

export function checkCodec<T>(codec: Codec<T>): Codec<T> {
  if (typeof codec?.encode === 'function' && typeof codec.decode === 'function') return codec;
  throw invalidArgument(`codec must have encode and decode, as json() does; it is ${describe(codec)}.`);
}

/** For a value that is awaited only when its call's turn comes, and must not reject unobserved meanwhile. */
export function observed<Value>(value: Value): Value {
  if (value instanceof Promise) value.catch(() => undefined);
  return value;
}

function storedBytes(stored: unknown): Bytes {
  if (typeof stored === 'string') return toBytes(stored);
  if (stored instanceof Uint8Array) {
    return toBytes(Buffer.from(stored.buffer, stored.byteOffset, stored.byteLength));
  }
  throw new Error(`the codec gave ${describe(stored)}, not a string or bytes`);
}

function mapAll<Item, Result>(
  items: readonly Item[],
  convert: (item: Item, index: number) => Result | Promise<Result>,
): Result[] | Promise<Result[]> {
  const results: (Result | Promise<Result>)[] = [];
  let isAnyPending = false;
  try {
    for (let index = 0; index < items.length; index++) {
      const result = convert(items[index]!, index);
      isAnyPending ||= typeof result === 'object' && result instanceof Promise;
      results.push(result);
    }
  } catch (error) {
    // Checks that are already under way must not be left to reject unobserved.
    void Promise.allSettled(results.filter((result) => result instanceof Promise));
    throw error;
  }
  return isAnyPending ? Promise.all(results) : (results as Result[]);
}

/** A codec at work on one key: bytes in and out, and errors that say where. It stays synchronous if it can. */
export class Values<T> {
  constructor(
    private readonly codec: Codec<T>,
    private readonly key: Bytes,
  ) {
    checkCodec(codec);
  }

  encode(value: unknown, field?: Bytes): Bytes | Promise<Bytes> {
    try {
      const stored = this.codec.encode(value as T);
      return stored instanceof Promise
        ? stored.then(storedBytes).catch((error: unknown) => this.fail('write', error, field))
        : storedBytes(stored);
    } catch (error) {
      return this.fail('write', error, field);
    }
  }

  decode(stored: Bytes, field?: Bytes): T | Promise<T> {
    const { codec } = this;
    try {
      const value = codec.binary ? codec.decode(toBuffer(stored)) : codec.decode(toText(stored));
      return value instanceof Promise
        ? value.catch((error: unknown) => this.fail('read', error, field))
        : value;
    } catch (error) {
      return this.fail('read', error, field);
    }
  }

  /** These two never hold a value as Bytes, which for a huge one would be another copy. */
  async encodeBuffer(value: unknown): Promise<Uint8Array> {
    try {
      const encoded = this.codec.encode(value as T);
      const stored = encoded instanceof Promise ? await encoded : encoded;
      // A copy, since the caller may use its Buffer again before this one has been sent.
      return typeof stored === 'string' || stored instanceof Uint8Array
        ? Buffer.from(stored)
        : toBuffer(storedBytes(stored));
    } catch (error) {
      return this.fail('write', error, undefined);
    }
  }

  async decodeBuffer(stored: Buffer): Promise<T> {
    try {
      return await (this.codec.binary ? this.codec.decode(stored) : this.codec.decode(stored.toString()));
    } catch (error) {
      return this.fail('read', error, undefined);
    }
  }

  /** For what a failed pop has to hand over: values, or Buffers if the codec cannot read them all. */
  async decodeOrBytes(stored: Bytes[]): Promise<unknown[]> {
    try {
      return await this.decodeAll(stored);
    } catch {
      return stored.map(toBuffer);
    }
  }

  /** Whether these are their own values, as ASCII is with the default codec. */
  leavesAsIs(stored: readonly Bytes[]): boolean {
    return this.codec === (string() as Codec<unknown>) && stored.every(isAscii);
  }

  decodeOrNull(stored: Bytes | null, field?: Bytes): T | null | Promise<T> {
    return stored === null ? null : this.decode(stored, field);
  }

  encodeOne(value: unknown): Bytes[] | Promise<Bytes[]> {
    const encoded = this.encode(value);
    return typeof encoded === 'string' ? [encoded] : encoded.then((bytes) => [bytes]);
  }

  encodeAll(values: readonly unknown[], fields?: readonly Bytes[]): Bytes[] | Promise<Bytes[]> {
    return mapAll(values, (value, index) => this.encode(value, fields?.[index]));
  }

  decodeAll(stored: readonly Bytes[], fields?: readonly Bytes[]): T[] | Promise<T[]> {
    if (this.leavesAsIs(stored)) return stored as T[];
    return mapAll(stored, (value, index) => this.decode(value, fields?.[index]));
  }

  decodeAllOrNull(
    stored: readonly (Bytes | null)[],
    fields?: readonly Bytes[],
  ): (T | null)[] | Promise<(T | null)[]> {
    return mapAll<Bytes | null, T | null>(stored, (value, index) =>
      this.decodeOrNull(value, fields?.[index]),
    );
  }

  private fail(action: 'read' | 'write', cause: unknown, field: Bytes | undefined): never {
    const place = `${field === undefined ? '' : `${quoted(field)} in `}${quoted(this.key)}`;
    const lead = action === 'read' ? `The codec cannot read ${place}` : `Nothing was written to ${place}`;
    throw new KeyshardError('INVALID_VALUE', `${lead}: ${neutralize(messageOf(cause))}.`, { cause });
  }
}
