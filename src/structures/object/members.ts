import { isUtf8 } from 'node:buffer';
import { isDeepStrictEqual } from 'node:util';
import { describe } from '../../arguments';
import { messageOf } from '../../errors';
import { type Bytes, toBuffer, toBytes, toText } from '../../redis/bytes';
import { type Codec, decodeText, encodeText } from '../codecs';
import { parseJson, stringifyJson } from '../json-text';
import { checkCodec } from '../values';

/**
 * An object's fields, each as JSON text. Text that came from an old hash with no codec to type it is kept
 * as it was, behind UNTYPED, so that each reader's own field codecs still apply.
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

/** Bytes that are not UTF-8 would be changed by being read as text. */
export function strictText(bytes: Bytes): string {
  const text = toText(bytes);
  if (text.includes('\ufffd') && !isUtf8(toBuffer(bytes))) throw new Error('it is not UTF-8 text');
  return text;
}

async function naming<Result>(field: string, work: () => Promise<Result>): Promise<Result> {
  try {
    return await work();
  } catch (cause) {
    throw new Error(`field ${JSON.stringify(field)}: ${messageOf(cause)}`, { cause });
  }
}

/** Translates between JSON members and the strings of an old hash. It never guesses a type. */
export class HashFields {
  private readonly codecs: Map<string, Codec<unknown>>;

  constructor(codecs: object = {}) {
    this.codecs = new Map(
      Object.entries(codecs as Record<string, Codec<unknown>>).map(([field, codec]) => [
        field,
        checkCodec(codec),
      ]),
    );
  }

  /** Leaves no UNTYPED member: one with no codec is a string. */
  async typed(members: Members): Promise<Members> {
    for (const [field, member] of members) {
      if (!member.startsWith(UNTYPED)) continue;
      const [codec, text] = [this.codecs.get(field), member.slice(1)];
      members.set(field, codec ? await naming(field, () => decodeToJson(codec, text)) : JSON.stringify(text));
    }
    return members;
  }

  /** For a conversion. It types the members that have a codec, in such a way that `toHash` gives the same text back. */
  async typedExactly(members: Members): Promise<Members> {
    for (const [field, member] of members) {
      const [codec, text] = [this.codecs.get(field), member.slice(1)];
      if (!codec || !member.startsWith(UNTYPED)) continue;
      const type = async (): Promise<string> => {
        const json = await decodeToJson(codec, text);
        const exact = isSpellingOf(json, text) ? text : json;
        if ((await this.encode(field, exact)) === text) return exact;
        throw new Error('its codec in `fields` would not write the same text back');
      };
      members.set(field, await naming(field, type));
    }
    return members;
  }

  async toHash(members: Members): Promise<[Bytes, Bytes][]> {
    const pairs: [Bytes, Bytes][] = [];
    for (const [field, member] of members) {
      pairs.push([toBytes(field), toBytes(await naming(field, () => this.encode(field, member)))]);
    }
    return pairs;
  }

  private async encode(field: string, member: string): Promise<string> {
    if (member.startsWith(UNTYPED)) return member.slice(1);
    const [codec, value] = [this.codecs.get(field), parseJson(member)];
    if (!codec && typeof value === 'string') return value;
    if (!codec) throw new Error('an old hash holds only strings; give this field a codec in `fields`');
    // An old hash's own spelling, such as 9.90.
    const json = stringifyJson(value);
    if (member !== json && (await decodeToJson(codec, member).catch(() => undefined)) === json) return member;
    const stored = await encodeText(codec, value);
    if (!isDeepStrictEqual(await decodeText(codec, stored), value)) {
      throw new Error('its codec in `fields` would change the value');
    }
    return stored;
  }
}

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
