import { inBatches } from '../../redis/batches';
import { type Bytes, NO_BYTES, toBytes } from '../../redis/bytes';
import { joinMembers } from '../json-text';
import type { HashFields, Members } from './members';
import { Partition } from './partition';
import { type Form, nameInPart, type OldForm } from './reading';
import type { Command } from './stored-object';

// The Redis commands that store an object in each of its forms.

/** Undefined for a part that shares the object's TTL, and Infinity for one whose own has not begun. */
export type PartTtls = (part: string) => number | undefined;

export function setFields(
  part: string | undefined,
  pairs: [Bytes, Bytes][],
  condition?: Command['condition'],
): Command[] {
  return Array.from(
    inBatches(pairs, () => 0),
    (batch) => ({ part, condition, words: ['HSET', ...batch.flat()] }),
  );
}

export function pairsInPart(partition: Partition, part: string, members: Members): [Bytes, Bytes][] {
  return [...members]
    .filter(([field]) => partition.partOf(field) === part)
    .map(([field, json]) => [nameInPart(field), toBytes(json)]);
}

export function createPart(
  part: string,
  pairs: [Bytes, Bytes][],
  ttlMs: number | undefined,
  condition?: 'IF MISSING',
): Command[] {
  const commands = setFields(part, [[NO_BYTES, NO_BYTES], ...pairs], condition);
  if (ttlMs === undefined) return commands;
  if (ttlMs !== Infinity) commands.push({ part, condition, words: ['PEXPIRE', ttlMs] });
  return [...commands, { part, condition, words: ['NOTE'] }];
}

/** Also the parts of `own`, in case a raw DEL or SET has left some behind. */
export function removeObject(stored: Form, own: Partition): Command[] {
  const parts = new Set([...(stored instanceof Partition ? stored.parts : []), ...own.parts]);
  return [undefined, ...parts].map((part) => ({ part, words: ['UNLINK'] }));
}

/** Says that the object is in the index. Whoever sends it must see to that, by `listAsNew`. */
export const LISTED: Command = { words: ['LISTED'] };

export function storeSplit(partition: Partition, members: Members, ttlOf: PartTtls): Command[] {
  const parts = partition.parts.flatMap((part) =>
    createPart(part, pairsInPart(partition, part, members), ttlOf(part)),
  );
  return [...parts, LISTED];
}

/** `oldForm` is what `migrate down` turns the object back into. */
export function createMarker(partition: Partition, oldForm: OldForm | '', condition?: 'IF MISSING'): Command {
  return { condition, words: ['RPUSH', partition.marker, oldForm as Bytes] };
}

export async function storeOld(form: OldForm, members: Members, hashFields: HashFields): Promise<Command[]> {
  if (form === 'string') return [{ words: ['SET', toBytes(joinMembers(await hashFields.typed(members)))] }];
  if (members.size === 0) throw new Error('an old hash cannot hold an object with no fields');
  return setFields(undefined, await hashFields.toHash(members));
}
