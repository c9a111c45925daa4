import { KeyNames } from '../../layout/names';
import { deadlineIn, nextLook, type Subject } from '../../protocol/collector/entries';
import { defineKeeper } from '../../protocol/collector/looks';
import type { Bytes } from '../../redis/bytes';
import type { Partition } from './partition';
import { sweep } from './scripts';

// The collector's look at a split object. The entry names its parts, since nothing else does once the object is gone.

const OBJECT = 'object';

export function objectSubject(key: Bytes, { parts }: Partition): Subject {
  return { kind: `${OBJECT}:${parts.join(',')}`, key };
}

defineKeeper(OBJECT, async (connection, { kind, key }, now) => {
  const names = new KeyNames(key);
  const parts = kind.slice(OBJECT.length + 1).split(',');
  const [freed, deadline] = await Promise.all([
    connection.run(sweep, names.slot, [key, ...parts.map((part) => names.companion(`part.${part}`))]),
    connection.call('PEXPIRETIME', key),
  ]);
  if (freed !== null) return Number(freed) > 0 ? 'freed' : 'not found';
  // It may have expired between the two.
  return Number(deadline) === -2 ? { at: now, reason: 'overdue' } : nextLook(deadlineIn(deadline), now);
});
