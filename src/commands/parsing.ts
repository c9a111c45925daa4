import type { Window } from '../collections/sorted/ordered';
import { parseFloatAsRedis, scoreOfBound } from '../collections/sorted/scores';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { CommandError } from '../redis/failures';
import { indexesFrom } from './command';

// Reads arguments by Redis's rules, and refuses bad ones in Redis's words.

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

/** Whether Redis takes `text` for an integer: 64 bits, with no plus sign and no leading zeros. */
function isInteger(text: Bytes | undefined): text is Bytes {
  if (text === undefined || !/^(0|-?[1-9]\d{0,18})$/.test(text)) return false;
  return text.length < 19 || (BigInt(text) < INT64_LIMIT && BigInt(text) >= -INT64_LIMIT);
}

/** Reads an integer, or refuses it with `reason`. Past 2^53 it is rounded, which is harmless in a count or a rank. */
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

/** HINCRBYFLOAT takes numbers that a double cannot hold, so their size is left to Redis. */
export function checkLongFloat(text: Bytes): void {
  if (Number.isNaN(parseFloatAsRedis(text))) refuse('value is not a valid float');
  if (/^[+-]?inf/i.test(text)) refuse('value is NaN or Infinity');
}

/** A bound of a range of members is - or +, or a member after ( or [. Redis reads - and + only up to a zero byte. */
function checkLexBound(bound: Bytes): void {
  if (!/^([+-](\0|$)|[([])/.test(bound)) refuse('min or max not valid string range item');
}

function checkScoreBound(bound: Bytes): void {
  if (Number.isNaN(scoreOfBound(bound))) refuse('min or max is not a float');
}

/** Checks the two bounds of a range, and gives the part of a sorted set between them, in ascending order. */
export function windowIn(by: 'score' | 'lex', min: Bytes, max: Bytes): Window {
  const checkBound = by === 'lex' ? checkLexBound : checkScoreBound;
  checkBound(min);
  checkBound(max);
  return { by, min, max, isReversed: false };
}

/** Finds the keys of a command that gives their number at index `at`, and then lists them. A bad number gives none. */
export function countedKeys(at: number): (args: readonly Bytes[]) => number[] {
  return (args) => {
    const count = isInteger(args[at]) ? Number(args[at]) : 0;
    return count > 0 && count < args.length - at ? indexesFrom(at + 1, count) : [];
  };
}

/** Finds the keys of a command whose every argument is one. */
export function allKeys(args: readonly Bytes[]): number[] {
  return indexesFrom(0, args.length);
}
