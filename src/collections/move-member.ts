import { KeyNames } from '../layout/names';
import { hashField } from '../layout/routing';
import { withLock } from '../pacing/lock';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Collection } from './collection';
import { addElements, removeFields, valuesOf } from './fields';

/**
 * As SMOVE. It adds before it removes, and never undoes the addition. So a caller that dies in between leaves the
 * member in both sets, and does not lose it. Callers that move the same member go one at a time.
 */
export function moveMember(from: Collection, to: Collection, member: Bytes): Promise<number> {
  const attempt = async (): Promise<number> => {
    const [value] = await valuesOf(from, [member]);
    if (value === null) {
      // Redis minds the destination's type only if the source exists.
      if ((await from.length()) > 0) await valuesOf(to, [member]);
      return 0;
    }
    if (from.name === to.name) return 1;
    await addElements(to, [[member, NO_BYTES]]);
    await removeFields(from, [member]);
    return 1;
  };
  // Both keys are locked, or two opposite moves would both add and then both remove. Every caller takes the locks in
  // the same order, so that none waits for ever.
  const names = [...new Set([from.name, to.name])].sort();
  const [first, second] = names.map((name) => new KeyNames(name).companion(`transfer.${hashField(member)}`));
  const { connection } = from;
  return withLock(connection, first!, () => (second ? withLock(connection, second, attempt) : attempt()));
}
