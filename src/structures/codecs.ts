import type { StandardSchemaV1 } from '@standard-schema/spec';
import { describe } from '../arguments';
import { DECIMAL } from '../collections/sorted/scores';
import { isRounded, parseJson, stringifyJson } from './json-text';
import { andThen, type MaybePromise } from './maybe-promise';

/** Turns values into what Redis stores, and back. Either function throws to reject a value. */
export type Codec<T> =
  | {
      readonly binary?: false;
      encode(value: T): MaybePromise<string | Uint8Array>;
      decode(stored: string): MaybePromise<T>;
    }
  | {
      readonly binary: true;
      encode(value: T): MaybePromise<string | Uint8Array>;
      decode(stored: Buffer): MaybePromise<T>;
    };

/** Decodes a value that is already text, whether the codec wants text or bytes. */
export function decodeText<T>(codec: Codec<T>, text: string): MaybePromise<T> {
  return codec.binary ? codec.decode(Buffer.from(text)) : codec.decode(text);
}

/** Encodes a value as text, whether the codec gives text or bytes. */
export async function encodeText<T>(codec: Codec<T>, value: T): Promise<string> {
  const stored = await codec.encode(value);
  return typeof stored === 'string' ? stored : Buffer.from(stored).toString();
}

const STRING: Codec<string> = {
  encode(value: unknown) {
    if (typeof value === 'string' || Buffer.isBuffer(value)) return value;
    if (Number.isFinite(value) || typeof value === 'bigint') return String(value);
    throw new Error(
      `expected a string, got ${describe(value)}; for other values pass a codec such as json()`,
    );
  },
  decode: (stored: string) => stored,
};

/** The default. As in ioredis, finite numbers and Buffers may be written too. */
export function string(): Codec<string> {
  return STRING;
}

/** Finite numbers, as text that HINCRBY understands. A stored integer that a number cannot hold is an error. */
export function number(): Codec<number> {
  return {
    encode(value: number) {
      if (Number.isFinite(value)) return String(value);
      throw new Error(`expected a finite number, got ${describe(value)}`);
    },
    decode(stored: string) {
      const value = Number(stored);
      if (!DECIMAL.test(stored) || !Number.isFinite(value)) throw new Error('it is not a number');
      if (isRounded(stored, value)) {
        throw new Error('it has more digits than a number holds; read it as a string');
      }
      return value;
    },
  };
}

const BUFFER: Codec<Buffer> = {
  binary: true,
  encode(value: Buffer) {
    if (value instanceof Uint8Array) return value;
    throw new Error(`expected a Buffer, got ${describe(value)}`);
  },
  decode: (stored: Buffer) => stored,
};

/** Bytes, as they are. */
export function buffer(): Codec<Buffer> {
  return BUFFER;
}

/** Whether the codec is known to decode whatever may be stored. */
export function decodesAnything(codec: Codec<unknown>): boolean {
  return codec === STRING || codec === BUFFER;
}

const MAX_ISSUES_SHOWN = 3;

/** Such as "address.zip: expected a string". */
function describeIssue({ path = [], message }: StandardSchemaV1.Issue): string {
  const steps = path.map((step) => String(typeof step === 'object' ? step.key : step));
  return [steps.join('.'), message].filter(Boolean).join(': ');
}

function validate<T>(schema: StandardSchemaV1<unknown, T>, value: unknown): MaybePromise<T> {
  return andThen(schema['~standard'].validate(value), (result) => {
    if (!result.issues) return result.value;
    const shown = result.issues.slice(0, MAX_ISSUES_SHOWN);
    throw new Error(shown.map(describeIssue).join('; '));
  });
}

/** What `json()` gives without a schema. */
export const UNCHECKED_JSON: Codec<unknown> = { encode: (value) => stringifyJson(value), decode: parseJson };

/** JSON. With a Standard Schema validator, values are checked when read, and before they are written. */
export function json<T = unknown>(schema?: StandardSchemaV1<unknown, T>): Codec<T> {
  if (!schema) return UNCHECKED_JSON as Codec<T>;
  const decode = (stored: string): MaybePromise<T> => validate(schema, parseJson(stored));
  return {
    // The schema checks the value as it would be read back from the text, so nothing unreadable is stored.
    encode(value: T) {
      const text = stringifyJson(value, { allowDates: true });
      return andThen(decode(text), () => text);
    },
    decode,
  };
}
