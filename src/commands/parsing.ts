import type { Window } from '../collections/sorted/ordered';
import { parseFloatAsRedis } from '../collections/sorted/scores';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { indexesFrom } from './command';

/** An error in Redis's own words. Its cause, if it has one, says more. */
export class CommandError extends Error {
  override readonly name = 'ReplyError';
}

export const WRONG_TYPE = 'WRONGTYPE Operation against a key holding the wrong kind of value';
const NOT_AN_INTEGER = 'value is not an integer or out of range';
const INT64_LIMIT = 2n ** 63n;

export function refuse(reason: string): never {
  throw new CommandError(`ERR ${reason}`);
}

export function syntaxError(): never {
  return refuse('syntax error');
}

export function wrongArity(name: string): never {
  return refuse(`wrong number of arguments for '${name.toLowerCase()}' command`);
}

export function isWord(arg: Bytes | undefined, word: Keyword): boolean {
  return arg?.toUpperCase() === word;
}

export function isInteger(text: Bytes | undefined): text is Bytes {
  if (text === undefined || !/^(0|-?[1-9]\d{0,18})$/.test(text)) return false;
  return text.length < 19 || (BigInt(text) < INT64_LIMIT && BigInt(text) >= -INT64_LIMIT);
}

/** Past 2^53 it is rounded, which no count or rank minds. */
export function integerIn(text: Bytes | undefined, reason = NOT_AN_INTEGER): number {
  return isInteger(text) ? Number(text) : refuse(reason);
}

export function atLeast(min: number, text: Bytes | undefined, reason: string): number {
  const value = integerIn(text, reason);
  return value >= min ? value : refuse(reason);
}

export function popCount(text: Bytes): number {
  return atLeast(0, text, 'value is out of range, must be positive');
}

export function floatIn(text: Bytes, reason = 'value is not a valid float'): number {
  const value = parseFloatAsRedis(text, true);
  return Number.isNaN(value) ? refuse(reason) : value;
}

export function windowIn(by: 'score' | 'lex', min: Bytes, max: Bytes, isReversed = false): Window {
  for (const bound of [min, max]) {
    if (by === 'lex' && !/^([+-](\0|$)|[([])/.test(bound)) refuse('min or max not valid string range item');
    const score = bound.replace(/^\(|\0.*/gs, '');
    if (by === 'score' && score !== '' && Number.isNaN(parseFloatAsRedis(score.replace(/^[ \t-\r]+/, '')))) {
      refuse('min or max is not a float');
    }
  }
  return { by, min, max, isReversed };
}

/** The keys that follow a count of them at `at`. None if that count is not valid. */
export function countedKeys(at: number): (args: readonly Bytes[]) => number[] {
  return (args) => {
    const count = isInteger(args[at]) ? Number(args[at]) : 0;
    return count > 0 && count < args.length - at ? indexesFrom(at + 1, count) : [];
  };
}

export function allKeys(args: readonly Bytes[]): number[] {
  return indexesFrom(0, args.length);
}
