import { inBatchesByCount } from '../../redis/batches';
import { type Bytes, NO_BYTES, toBytes } from '../../redis/bytes';
import type { Arg, Keyword } from '../../redis/command';
import { joinMembers } from '../json-text';
import type { HashFields, Members } from './members';
import { Partition } from './partition';
import { type Form, nameInPart, type OldForm } from './reading';

// Builds the lists of commands that store an object in each of its forms. The `write` script runs such a list in one step.

/** A Redis command on one of an object's keys, or one of the `write` script's own two, NOTE and LISTED. */
export interface Command {
  /** The part that it works on. Undefined for the object's own key. */
  readonly part?: string;
  /** 'REQUIRED' refuses the whole list if that key is missing. 'IF MISSING' skips this command if it exists. */
  readonly condition?: 'REQUIRED' | 'IF MISSING';
  /** The command's name, and its arguments after the key. */
  readonly words: readonly [Keyword, ...Arg[]];
}

/**
 * Gives a part's own TTL in milliseconds. That is undefined for a part that just lasts as long as the object,
 * and Infinity for one whose own TTL has not begun.
 */
export type PartTtls = (part: string) => number | undefined;

/** The HSETs that write these fields, to a part or else to an old hash. */
export function setFields(
  part: string | undefined,
  pairs: [Bytes, Bytes][],
  condition?: Command['condition'],
): Command[] {
  const batches = inBatchesByCount(pairs);
  return Array.from(batches, (batch) => ({ part, condition, words: ['HSET', ...batch.flat()] }));
}

/** The members that belong in `part`, as it stores them. */
export function pairsInPart(partition: Partition, part: string, members: Members): [Bytes, Bytes][] {
  return [...members]
    .filter(([field]) => partition.partOf(field) === part)
    .map(([field, json]) => [nameInPart(field), toBytes(json)]);
}

/**
 * The commands that create a part. A part always gets a field with the empty name, so that it exists even if the object
 * has none of its fields.
 */
export function createPart(
  part: string,
  pairs: [Bytes, Bytes][],
  ttlMs: number | undefined,
  condition?: 'IF MISSING',
): Command[] {
  const commands = setFields(part, [[NO_BYTES, NO_BYTES], ...pairs], condition);
  if (ttlMs === undefined) return commands;
  if (ttlMs !== Infinity) commands.push({ part, condition, words: ['PEXPIRE', ttlMs] });
  commands.push({ part, condition, words: ['NOTE'] });
  return commands;
}

/**
 * Removes the parts of the `stored` form. It removes those of the caller's `own` partition too, since a raw DEL or SET
 * of the object may have left them behind.
 */
export function removeParts(stored: Form, own: Partition): Command[] {
  const storedParts = stored instanceof Partition ? stored.parts : [];
  const parts = new Set([...storedParts, ...own.parts]);
  return Array.from(parts, (part) => ({ part, words: ['UNLINK'] }));
}

export function removeObject(stored: Form, own: Partition): Command[] {
  return [{ words: ['UNLINK'] }, ...removeParts(stored, own)];
}

/** Gives the whole object this TTL, or none. */
export function setExpiry(ttlMs: number | undefined): Command {
  return { words: ttlMs === undefined ? ['PERSIST'] : ['PEXPIRE', ttlMs] };
}

/** Notes that the object is in the collector's index. Whoever sends it must put it there, by `listAsNew`. */
export const LISTED: Command = { words: ['LISTED'] };

/** Creates all parts of a split object, but not its marker. */
export function storeSplit(partition: Partition, members: Members, ttlOf: PartTtls): Command[] {
  const parts = partition.parts.flatMap((part) =>
    createPart(part, pairsInPart(partition, part, members), ttlOf(part)),
  );
  return [...parts, LISTED];
}

/** Creates the list at a split object's own key. `oldForm` is what `migrate down` turns the object back into. */
export function createMarker(partition: Partition, oldForm: OldForm | '', condition?: 'IF MISSING'): Command {
  return { condition, words: ['RPUSH', partition.marker, oldForm as Bytes] };
}

/** Creates a JSON string or a hash at the object's own key. Rejects if that form cannot hold the members. */
export async function storeOld(form: OldForm, members: Members, hashFields: HashFields): Promise<Command[]> {
  if (form === 'string') {
    const json = joinMembers(await hashFields.typed(members));
    return [{ words: ['SET', toBytes(json)] }];
  }
  if (members.size === 0) throw new Error('an old hash cannot hold an object with no fields');
  return setFields(undefined, await hashFields.toHash(members));
}
