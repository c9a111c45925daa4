import { describe, invalidArgument } from '../arguments';
import { KeyshardError, messageOf } from '../errors';
import { type Bytes, isAscii, toBuffer, toBytes, toText } from '../redis/bytes';
import { neutralize, quoted } from '../redis/quoting';
import { type Codec, string } from './codecs';
import { mapAll } from './maybe-promise';

/** Where values are strings, ioredis takes numbers and Buffers too. */
export type Input<T> = string extends T ? T | number | Buffer : T;

export function checkCodec<T>(codec: Codec<T>): Codec<T> {
  if (typeof codec?.encode === 'function' && typeof codec.decode === 'function') return codec;
  throw invalidArgument(`codec must have encode and decode, as json() does; it is ${describe(codec)}.`);
}

/**
 * Returns its argument. If that is a promise, it is marked as handled, so that it may reject before it is awaited
 * without ending the process.
 */
export function observed<Value>(value: Value): Value {
  if (value instanceof Promise) value.catch(() => undefined);
  return value;
}

function notStorable(encoded: unknown): Error {
  return new Error(`the codec gave ${describe(encoded)}, not a string or bytes`);
}

function storedBytes(encoded: unknown): Bytes {
  if (typeof encoded === 'string') return toBytes(encoded);
  if (!(encoded instanceof Uint8Array)) throw notStorable(encoded);
  return toBytes(Buffer.from(encoded.buffer, encoded.byteOffset, encoded.byteLength));
}

/**
 * Runs a codec on the values of one key, and turns its failures into errors that name the key and the field.
 * The methods that are not async give a promise only if the codec does.
 */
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

  /** As `encode`, for a huge value. It gives a Buffer, since a string of Bytes would be one more copy. */
  async encodeBuffer(value: unknown): Promise<Uint8Array> {
    try {
      const encoded = this.codec.encode(value as T);
      const stored = encoded instanceof Promise ? await encoded : encoded;
      if (typeof stored !== 'string' && !(stored instanceof Uint8Array)) throw notStorable(stored);
      // A copy, since the caller may use its Buffer again before this one has been sent.
      return Buffer.from(stored);
    } catch (error) {
      return this.fail('write', error, undefined);
    }
  }

  /** As `decode`, for a huge value. */
  async decodeBuffer(stored: Buffer): Promise<T> {
    try {
      return await (this.codec.binary ? this.codec.decode(stored) : this.codec.decode(stored.toString()));
    } catch (error) {
      return this.fail('read', error, undefined);
    }
  }

  /**
   * Decodes the elements that a failed pop hands over in its error. If the codec cannot read them all, they stay
   * Buffers.
   */
  async decodeOrBytes(stored: Bytes[]): Promise<unknown[]> {
    try {
      return await this.decodeAll(stored);
    } catch {
      return stored.map(toBuffer);
    }
  }

  /** Whether decoding can be skipped. With the default codec, ASCII bytes are already the strings that they stand for. */
  leavesAsIs(stored: readonly Bytes[]): boolean {
    return this.codec === (string() as Codec<unknown>) && stored.every(isAscii);
  }

  decodeOrNull(stored: Bytes | null, field?: Bytes): T | null | Promise<T> {
    return stored === null ? null : this.decode(stored, field);
  }

  /** Encodes a value as a list of one argument. */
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
    const place = field === undefined ? quoted(this.key) : `${quoted(field)} in ${quoted(this.key)}`;
    const lead = action === 'read' ? `The codec cannot read ${place}` : `Nothing was written to ${place}`;
    throw new KeyshardError('INVALID_VALUE', `${lead}: ${neutralize(messageOf(cause))}.`, { cause });
  }
}
