import { KeyshardError } from '../../errors';
import type { Members } from './members';
import type { Outcome, StoredObject } from './stored-object';

export interface Increment {
  readonly field: string;
  readonly amount: number;
  /** A decrease may not end below this. */
  readonly floor: number | undefined;
}

/** Does to the members of an old JSON string what the `increment` script does to a hash. */
export function incrementMember(members: Members, { field, amount, floor }: Increment): Outcome {
  const before = JSON.parse(members.get(field) ?? '0') as unknown;
  if (typeof before !== 'number') return { status: 'not a number' };
  const after = before + amount;
  if (Math.max(Math.abs(before), Math.abs(after)) > Number.MAX_SAFE_INTEGER) return { status: 'too large' };
  if (floor !== undefined && amount < 0 && after < floor) return { status: 'below', detail: String(before) };
  members.set(field, String(after));
  return { status: 'done', detail: String(after) };
}

/** The error for an increment that the field's present value does not allow. */
export function refusedIncrement(
  object: StoredObject,
  { field, amount, floor }: Increment,
  { status, detail }: Outcome,
): KeyshardError {
  const name = JSON.stringify(field);
  if (status === 'too large') return object.invalid('write', `${name} would pass the largest safe integer`);
  if (status !== 'below') return object.invalid('write', `${name} is not a number`);
  return new KeyshardError(
    'BELOW_FLOOR',
    `${name} of ${object.label} is ${detail}, so adding ${amount} would pass the floor of ${floor}. Nothing was changed.`,
  );
}
