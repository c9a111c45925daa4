import { KeyNames } from '../../layout/names';
import { deadlineIn, nextLook, type Subject } from '../../protocol/collector/entries';
import { defineKeeper, graceFor } from '../../protocol/collector/looks';
import type { Bytes } from '../../redis/bytes';
import type { Partition } from './partition';
import * as scripts from './scripts';

// What the collector does with a split object in its index: it frees the parts once the object's own key has gone.
// The entry's kind names those parts, since by then nothing else does.

const OBJECT = 'object';

export function objectSubject(key: Bytes, { parts }: Partition): Subject {
  return { kind: `${OBJECT}:${parts.join(',')}`, key };
}

defineKeeper(OBJECT, async (connection, entry, now) => {
  const { kind, key } = entry;
  const names = new KeyNames(key);
  const found = await connection.run<[Bytes, number] | null>(scripts.readMarker, names.slot, [key]);
  if (found) {
    const [, deadline] = found;
    return nextLook(deadlineIn(deadline), now);
  }

  const partNames = kind.slice(OBJECT.length + 1).split(',');
  const parts = partNames.map((part) => names.companion(`part.${part}`));
  const partsLeft = Number(await connection.send(names.slot, 'EXISTS', parts));
  if (partsLeft === 0) return 'not found';
  const grace = await graceFor(connection, entry, now);
  if (grace) return grace;
  const freed = await connection.run<number | null>(scripts.sweep, names.slot, [key, ...parts]);
  return Number(freed) > 0 ? 'freed' : 'not found';
});
