import { isUtf8 } from 'node:buffer';
import { isDeepStrictEqual } from 'node:util';
import { describe } from '../../arguments';
import { messageOf } from '../../errors';
import { type Bytes, toBuffer, toBytes, toText } from '../../redis/bytes';
import { type Codec, decodeText, encodeText } from '../codecs';
import { parseJson, stringifyJson } from '../json-text';
import { checkCodec } from '../values';

/**
 * An object's fields, each as JSON text. The exception is a field of an old hash that no codec has typed yet. That is
 * UNTYPED followed by its text as it was stored, so that each reader can still apply its own field codecs.
 */
export type Members = Map<string, string>;

export const UNTYPED = '~';

export type FieldCodecs<T> = { readonly [Field in keyof T]?: Codec<Exclude<T[Field], undefined>> };

export function membersOf(fields: object, options?: { allowDates: boolean }): Members {
  if (typeof fields !== 'object' || fields === null || Array.isArray(fields)) {
    throw new Error(`expected an object, got ${describe(fields)}`);
  }
  return new Map(Object.entries(fields).map(([field, value]) => [field, stringifyJson(value, options)]));
}

/** As `toText`, but it throws for bytes that are not UTF-8, since decoding would change them. */
export function strictText(bytes: Bytes): string {
  const text = toText(bytes);
  if (text.includes('\ufffd') && !isUtf8(toBuffer(bytes))) throw new Error('it is not UTF-8 text');
  return text;
}

/** Puts the field's name into the error of `work`. */
async function withFieldInErrors<Result>(field: string, work: () => Promise<Result>): Promise<Result> {
  try {
    return await work();
  } catch (cause) {
    throw new Error(`field ${JSON.stringify(field)}: ${messageOf(cause)}`, { cause });
  }
}

/** Translates between JSON members and the strings of an old hash. It never guesses a type. */
export class HashFields {
  private readonly codecs = new Map<string, Codec<unknown>>();

  constructor(codecs: object = {}) {
    for (const [field, codec] of Object.entries(codecs as Record<string, Codec<unknown>>)) {
      this.codecs.set(field, checkCodec(codec));
    }
  }

  /** For a reader. Turns every UNTYPED member into JSON, in place. One with no codec becomes a string. */
  async typed(members: Members): Promise<Members> {
    for (const [field, member] of members) {
      if (!member.startsWith(UNTYPED)) continue;
      const codec = this.codecs.get(field);
      const text = member.slice(UNTYPED.length);
      const json = codec
        ? await withFieldInErrors(field, () => decodeToJson(codec, text))
        : JSON.stringify(text);
      members.set(field, json);
    }
    return members;
  }

  /** For a conversion. It types the members that have a codec, in such a way that `toHash` gives the same text back. */
  async typedExactly(members: Members): Promise<Members> {
    for (const [field, member] of members) {
      const codec = this.codecs.get(field);
      if (!codec || !member.startsWith(UNTYPED)) continue;
      const text = member.slice(UNTYPED.length);
      const json = await withFieldInErrors(field, () => this.decodeExactly(field, codec, text));
      members.set(field, json);
    }
    return members;
  }

  /** The fields and values of an old hash with these members. */
  async toHash(members: Members): Promise<[Bytes, Bytes][]> {
    const pairs: [Bytes, Bytes][] = [];
    for (const [field, member] of members) {
      const text = await withFieldInErrors(field, () => this.encode(field, member));
      pairs.push([toBytes(field), toBytes(text)]);
    }
    return pairs;
  }

  private async decodeExactly(field: string, codec: Codec<unknown>, text: string): Promise<string> {
    const json = await decodeToJson(codec, text);
    const member = isSpellingOf(json, text) ? text : json;
    const writtenBack = await this.encode(field, member);
    if (writtenBack !== text) throw new Error('its codec in `fields` would not write the same text back');
    return member;
  }

  /** A member as an old hash stores it. */
  private async encode(field: string, member: string): Promise<string> {
    if (member.startsWith(UNTYPED)) return member.slice(UNTYPED.length);
    const codec = this.codecs.get(field);
    const value = parseJson(member);
    if (!codec) {
      if (typeof value === 'string') return value;
      throw new Error('an old hash holds only strings; give this field a codec in `fields`');
    }
    const json = stringifyJson(value);
    if (member !== json) {
      // A spelling that came from an old hash, such as 9.90, goes back as it is if the codec reads it rightly.
      const asRead = await decodeToJson(codec, member).catch(() => undefined);
      if (asRead === json) return member;
    }
    const stored = await encodeText(codec, value);
    if (!isDeepStrictEqual(await decodeText(codec, stored), value)) {
      throw new Error('its codec in `fields` would change the value');
    }
    return stored;
  }
}

/** Whether `text` is JSON for the same value as `json`, as 9.90 is for 9.9. */
function isSpellingOf(json: string, text: string): boolean {
  try {
    return stringifyJson(parseJson(text)) === json;
  } catch {
    return false;
  }
}

async function decodeToJson(codec: Codec<unknown>, stored: string): Promise<string> {
  const value = await decodeText(codec, stored);
  const text = stringifyJson(value);
  if (!isDeepStrictEqual(JSON.parse(text), value)) {
    throw new Error('its codec in `fields` gives a value that JSON cannot hold');
  }
  return text;
}
