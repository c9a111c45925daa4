import { KeyshardError } from '../../errors';
import { kindOf, wrongType } from '../../layout/kinds';
import type { KeyNames } from '../../layout/names';
import type { Connection } from '../../redis/connection';
import { quoted } from '../../redis/quoting';

/** The key no longer holds the counter that a call was made on. The call is made again, on what it holds now. */
export class Outdated extends Error {}

export function tooLarge({ key }: KeyNames): KeyshardError {
  return new KeyshardError(
    'INVALID_VALUE',
    `${quoted(key)} cannot count past the largest safe integer. Take from it, or clear it.`,
  );
}

export async function notACounter(connection: Connection, { key }: KeyNames): Promise<KeyshardError> {
  const kind = await kindOf(connection, key);
  if (!['string', 'none', 'counter'].includes(kind)) return wrongType(key, kind, 'counter');
  return new KeyshardError(
    'INVALID_VALUE',
    `${quoted(key)} holds something other than a count of 0 or more. Correct it, or check the key name.`,
  );
}

export function strayMarker({ key }: KeyNames): KeyshardError {
  return new KeyshardError(
    'LAYOUT_DAMAGED',
    `${quoted(key)} holds a counter's marker without its buckets, which do not follow a RENAME, COPY or RESTORE. Set the key to the count, or delete it.`,
  );
}

export function outOfReach({ key }: KeyNames): KeyshardError {
  return new KeyshardError(
    'UNAVAILABLE',
    `Nothing was taken from ${quoted(key)}: the buckets that can be reached hold too little. Try again.`,
  );
}

export function keepsChanging({ key }: KeyNames): KeyshardError {
  return new KeyshardError(
    'UNAVAILABLE',
    `${quoted(key)} was replaced again and again during this call, which changed nothing. Try again.`,
  );
}
