import { isWord } from '../commands/parsing';
import type { CollectionType } from '../protocol/collection-types';
import { type Bytes, nameToBytes } from '../redis/bytes';

/** A caller's string, number or Buffer as an argument of a command. The infinities get Redis's spelling. */
export function toArgument(given: unknown): Bytes {
  if (given === Infinity) return 'inf' as Bytes;
  if (given === -Infinity) return '-inf' as Bytes;
  return nameToBytes('An argument', given);
}

/** As `toArgument`, for several. Arrays are flattened, and optional arguments left out at the end are dropped. */
export function toArguments(...given: unknown[]): Bytes[] {
  const lastGiven = given.findLastIndex((arg) => arg !== undefined);
  const flat = given.slice(0, lastGiven + 1).flat();
  return flat.map(toArgument);
}

/**
 * Whether the options of a scan ask it to leave the values out, as NOVALUES does. The word after MATCH is a pattern,
 * even if it is spelt like that option.
 */
export function scansOnlyFields(given: unknown[], { onlyFields }: CollectionType): boolean {
  const options = toArguments(...given);
  return options.some((option, at) => isWord(option, onlyFields!) && !isWord(options[at - 1], 'MATCH'));
}
