import { KeyNames } from '../../layout/names';
import { deadlineIn, nextLook, type Subject } from '../../protocol/collector/entries';
import { defineKeeper, graceFor } from '../../protocol/collector/looks';
import type { Bytes } from '../../redis/bytes';
import type { Partition } from './partition';
import { marker, sweep } from './scripts';

// The collector's look at a split object. The entry names its parts, since nothing else does once the object is gone.

const OBJECT = 'object';

export function objectSubject(key: Bytes, { parts }: Partition): Subject {
  return { kind: `${OBJECT}:${parts.join(',')}`, key };
}

defineKeeper(OBJECT, async (connection, entry, now) => {
  const { kind, key } = entry;
  const names = new KeyNames(key);
  const found = await connection.run<[Bytes, number] | null>(marker, names.slot, [key]);
  if (found) return nextLook(deadlineIn(found[1]), now);

  const partNames = kind.slice(OBJECT.length + 1).split(',');
  const parts = partNames.map((part) => names.companion(`part.${part}`));
  if (Number(await connection.send(names.slot, 'EXISTS', parts)) === 0) return 'not found';
  const grace = await graceFor(connection, entry, now);
  if (grace) return grace;
  const freed = await connection.run<number | null>(sweep, names.slot, [key, ...parts]);
  return Number(freed) > 0 ? 'freed' : 'not found';
});
