import { optionAt, type Words } from '../redis/command-options';

/**
 * What a SET needs of the key that it replaces, going by its options. With `any key` it either replaces whatever is
 * there, or does nothing. `unknown` means that it has an option which keyshard does not know.
 */
export type SetNeeds = 'any key' | 'a key that exists' | 'a string' | 'unknown';

const READS_OLD_VALUE = new Set(['GET', 'IFEQ', 'IFNE', 'IFDEQ', 'IFDNE']);
const FLAGS = new Set(['NX', 'KEEPTTL']);
const EXPIRIES = new Set(['EX', 'PX', 'EXAT', 'PXAT']);

export function setOptionsIn(args: Words): SetNeeds {
  let needs: SetNeeds = 'any key';
  for (let at = 2; at < args.length; at++) {
    const option = optionAt(args, at);
    if (READS_OLD_VALUE.has(option)) return 'a string';
    if (option === 'XX') needs = 'a key that exists';
    else if (EXPIRIES.has(option)) at += 1;
    else if (!FLAGS.has(option)) return 'unknown';
  }
  return needs;
}
