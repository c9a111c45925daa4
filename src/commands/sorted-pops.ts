import type { Collection } from '../collections/collection';
import { type Element, flatElements } from '../collections/placement';
import { SMALL_KEY } from '../collections/read-all';
import { popEnd } from '../collections/sorted/removal';
import { parseFloatAsRedis } from '../collections/sorted/scores';
import { SORTED_SET } from '../protocol/collection-types';
import type { Bytes } from '../redis/bytes';
import type { Reply } from '../redis/replies';
import {
  type Call,
  type Caller,
  collectionAt,
  type Command,
  type Commands,
  indexesFrom,
  type Waiting,
} from './command';
import { type NativeForm, nativeOr } from './native-if-small';
import { atLeast, countedKeys, isWord, popCount, refuse, syntaxError } from './parsing';
import { checkPopSize, popCall } from './whole-calls';

// The pops of a sorted set. A blocking one is a pop, and a wait if that finds nothing: see blocking.ts.

/** The end of a sorted set that a pop takes from. */
type End = 'MIN' | 'MAX';

async function pop(caller: Caller, key: Collection, count: number, end: End): Promise<Element[]> {
  // A count of 0 removes nothing, but must still fail on a key of another type, as reading the length does.
  if (count === 0) await key.length();
  await checkPopSize(key, count, caller);
  return popEnd(key, count, end === 'MAX');
}

/** ZPOPMIN and ZPOPMAX. */
function popCommand(end: End): Command {
  return {
    arity: -2,
    effect: 'shrink',
    prepare(args, caller, name) {
      if (args.length > 2) syntaxError();
      const key = collectionAt(caller, args[0]!, SORTED_SET);
      const hasCount = args.length === 2;
      const count = hasCount ? popCount(args[1]!) : 1;
      const inSteps = async (): Promise<Reply> => flatElements(await pop(caller, key, count, end), true);
      return popCall(caller, name, args, { key, count, shape: hasCount ? 'scored' : 'oneScored', inSteps });
    },
  };
}

/** Reads the words that follow ZMPOP's keys: MIN or MAX, and then perhaps COUNT and a number. */
function popOptionsIn([endWord, countWord, countText, ...extra]: Bytes[]): { end: End; count: number } {
  const end = endWord?.toUpperCase();
  if (end !== 'MIN' && end !== 'MAX') syntaxError();
  if (countWord === undefined) return { end, count: 1 };
  if (!isWord(countWord, 'COUNT') || countText === undefined) syntaxError();
  const count = atLeast(1, countText, 'count should be greater than 0');
  if (extra.length > 0) syntaxError();
  return { end, count };
}

/** Pops from the first of `keys` that has any element. */
async function popFromFirst(
  caller: Caller,
  keys: readonly Bytes[],
  count: number,
  end: End,
): Promise<[key: Bytes, popped: Element[]] | null> {
  for (const key of keys) {
    const popped = await pop(caller, collectionAt(caller, key, SORTED_SET), count, end);
    if (popped.length > 0) return [key, popped];
  }
  return null;
}

/** A call of ZMPOP, with the keys that it names and the words that follow them. */
function popFromSeveral(caller: Caller, args: Bytes[]): { call: Call; keys: Bytes[]; options: Bytes[] } {
  const keyCount = atLeast(1, args[0], 'numkeys should be greater than 0');
  const keys = args.slice(1, 1 + keyCount);
  const options = args.slice(1 + keyCount);
  const { end, count } = popOptionsIn(options);
  const costsLike = count <= SMALL_KEY ? undefined : 'union';
  const form: NativeForm = { name: 'ZMPOP', args, keys, effect: 'shrink', costsLike };
  const call = nativeOr(caller, form, 'poppedFrom', () => popFromFirst(caller, keys, count, end));
  return { call, keys, options };
}

/** Reads a timeout in seconds, and gives it in milliseconds. */
function timeoutIn(text: Bytes): number {
  const seconds = parseFloatAsRedis(text);
  if (Number.isNaN(seconds)) refuse('timeout is not a float or out of range');
  const ms = Math.ceil(seconds * 1000);
  if (ms < 0) refuse('timeout is negative');
  if (ms + Date.now() >= 2 ** 63) refuse('timeout is out of range');
  return ms;
}

const BZMPOP: Command = {
  arity: -5,
  effect: 'shrink',
  keys: countedKeys(1),
  prepare([timeout, ...args], caller) {
    const { call, keys, options } = popFromSeveral(caller, args);
    const argsFor: Waiting['argsFor'] = (given, seconds) => [seconds, given.length, ...given, ...options];
    return { ...call, waiting: { keys, timeoutMs: timeoutIn(timeout!), argsFor } };
  },
};

/** BZPOPMIN and BZPOPMAX. */
function blockingPop(end: End): Command {
  return {
    arity: -3,
    effect: 'shrink',
    keys: (args) => indexesFrom(0, args.length - 1),
    prepare(args, caller) {
      const keys = args.slice(0, -1);
      const run = async (): Promise<Reply> => {
        const found = await popFromFirst(caller, keys, 1, end);
        return found && [found[0], ...found[1][0]!];
      };
      const argsFor: Waiting['argsFor'] = (given, seconds) => [...given, seconds];
      return { shape: 'onePopped', run, waiting: { keys, timeoutMs: timeoutIn(args.at(-1)!), argsFor } };
    },
  };
}

export const POP_COMMANDS: Commands = {
  BZMPOP,
  BZPOPMAX: blockingPop('MAX'),
  BZPOPMIN: blockingPop('MIN'),
  ZMPOP: {
    arity: -4,
    effect: 'shrink',
    keys: countedKeys(0),
    prepare: (args, caller) => popFromSeveral(caller, args).call,
  },
  ZPOPMAX: popCommand('MAX'),
  ZPOPMIN: popCommand('MIN'),
};
