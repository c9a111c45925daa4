import { type Bytes, toBytes, toText } from '../../redis/bytes';
import { splitMembers } from '../json-text';
import type { OldForm } from '../rollout';
import { type Members, strictText, UNTYPED } from './members';
import type { Partition } from './partition';

export type { OldForm };
/** How an object is stored: split by some partition, as a JSON string, as a hash, or not at all. */
export type Form = Partition | OldForm | 'none';

/** What one read found of an object. */
export interface Reading {
  readonly form: Form;
  readonly members: Members;
  /** The parts that were asked for and have expired or been evicted. */
  readonly missingParts: readonly string[];
  /** The object is not split, but a raw DEL or SET has left parts behind. */
  readonly hasOrphans: boolean;
  /** A hash of all that was read, by which a write can check that nothing has changed. Only if it was asked for. */
  readonly digest?: Bytes;
  /** What a split object was before, or empty. Only from `readAll`. */
  readonly oldForm?: string;
  /** An old hash in which some field has a TTL of its own. It is looked for only with a digest. */
  readonly hasFieldTtls?: boolean;
  /** An old JSON string that names a member twice. */
  readonly hasRepeats?: boolean;
}

/**
 * A field's name as a part stores it: as a JSON string. That is never empty, so the empty name is free to show that the
 * part exists.
 */
export function nameInPart(field: string): Bytes {
  return toBytes(JSON.stringify(field));
}

/**
 * Fills in the defaults for the fields of each part that is gone, in the reading's `members`. With `wanted`, it fills
 * in only those fields. Returns the name of the first part that the defaults do not cover, if there is one.
 */
export function fillMissingParts(
  { form, members, missingParts }: Reading,
  defaults: Members,
  wanted?: readonly string[],
): string | undefined {
  for (const part of missingParts) {
    const partition = form as Partition;
    const lost = wanted?.filter((field) => partition.partOf(field) === part) ?? partition.fieldsOf(part);
    if (!lost?.every((field) => defaults.has(field))) return part;
    for (const field of lost) members.set(field, defaults.get(field)!);
  }
  return undefined;
}

/** The members in the contents that the `readAll` script gives. An old JSON string may name one twice. */
export function entriesOf(form: Form, contents: unknown[]): [field: string, json: string][] {
  if (form === 'string') return splitMembers(strictText(contents[0] as Bytes));
  const entries: [string, string][] = [];
  for (const hash of contents as Bytes[][]) {
    for (let at = 0; at < hash.length; at += 2) {
      const name = hash[at]!;
      const value = hash[at + 1]!;
      if (form === 'hash') entries.push([strictText(name), UNTYPED + strictText(value)]);
      else if (name !== '') entries.push([JSON.parse(toText(name)) as string, toText(value)]);
    }
  }
  return entries;
}

/** The members in the contents that the `readSome` script gives for `fields`. */
export function someMembersOf(form: Form, contents: unknown[], fields: readonly string[]): Members {
  if (form === 'string') {
    const wanted = entriesOf(form, contents).filter(([field]) => fields.includes(field));
    return new Map(wanted);
  }
  const members: Members = new Map();
  if (form === 'none') return members;
  // A part's reply starts with its note, the field with the empty name.
  const firstValue = form === 'hash' ? 0 : 1;
  for (const values of contents as (Bytes | null)[][]) {
    fields.forEach((field, index) => {
      const value = values[firstValue + index] as Bytes | null;
      if (value === null) return;
      members.set(field, form === 'hash' ? UNTYPED + strictText(value) : toText(value));
    });
  }
  return members;
}
