import type { Combination, Operation } from '../collections/algebra';
import type { Collection } from '../collections/collection';
import { type Element, flatElements } from '../collections/placement';
import { SMALL_KEY } from '../collections/read-all';
import { popEnd } from '../collections/sorted/removal';
import { SORTED_SET } from '../protocol/collection-types';
import type { Bytes } from '../redis/bytes';
import type { Reply } from '../redis/replies';
import { type Algebra, countCall, failingAfterTypeCheck, readCall, storeCall } from './algebra-calls';
import { type Caller, collectionAt, type Command, type Commands, indexesFrom } from './command';
import { onEachField, onField, onPairs, withIncrement } from './field-calls';
import { type NativeForm, nativeOr } from './native-if-small';
import { atLeast, countedKeys, floatIn, integerIn, isWord, popCount, refuse, syntaxError } from './parsing';
import { RANGE_COMMANDS } from './sorted-ranges';
import { checkPopSize, lengthCommand, popCall, randomCommand, scanCommand } from './whole-calls';

const ZADD_FLAGS: ReadonlySet<string> = new Set(['NX', 'XX', 'GT', 'LT', 'CH', 'INCR']);
const AGGREGATES = ['SUM', 'MIN', 'MAX'] as const;

/** The flags that stand between ZADD's key and its first score, in capitals. */
function zaddFlagsIn(args: Bytes[]): string[] {
  const flags: string[] = [];
  for (let at = 1; at < args.length; at++) {
    const word = args[at]!.toUpperCase();
    if (!ZADD_FLAGS.has(word)) break;
    flags.push(word);
  }
  return flags;
}

const ZADD: Command = {
  arity: -4,
  effect: 'grow',
  prepare(args, caller, name) {
    const flags = zaddFlagsIn(args);
    const has = (flag: string): boolean => flags.includes(flag);
    const firstPairAt = 1 + flags.length;
    const pairCount = (args.length - firstPairAt) / 2;
    if (pairCount === 0 || !Number.isInteger(pairCount)) syntaxError();
    if (has('NX') && has('XX')) refuse('XX and NX options at the same time are not compatible');
    if (['GT', 'LT', 'NX'].filter(has).length > 1) {
      refuse('GT, LT, and/or NX options at the same time are not compatible');
    }
    if (has('INCR') && pairCount > 1) refuse('INCR option supports a single increment-element pair');
    // Every score is checked here, since Redis would refuse only the batch with the bad one and apply the others.
    for (let at = firstPairAt; at < args.length; at += 2) floatIn(args[at]!);

    const key = collectionAt(caller, args[0]!, SORTED_SET);
    return onPairs(key, name, has('INCR') ? 'score' : 'integer', args, { firstPairAt, fieldInPair: 1 });
  },
};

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

const ZMPOP: Command = {
  arity: -4,
  effect: 'shrink',
  keys: countedKeys(0),
  prepare(args, caller, name) {
    const keyCount = atLeast(1, args[0], 'numkeys should be greater than 0');
    const keys = args.slice(1, 1 + keyCount);
    const { end, count } = popOptionsIn(args.slice(1 + keyCount));
    const inSteps = async (): Promise<Reply> => {
      for (const key of keys) {
        const popped = await pop(caller, collectionAt(caller, key, SORTED_SET), count, end);
        if (popped.length > 0) return [key, popped];
      }
      return null;
    };
    const costsLike = count <= SMALL_KEY ? undefined : 'union';
    const form: NativeForm = { name, args, keys, effect: 'shrink', costsLike };
    return nativeOr(caller, form, 'poppedFrom', inSteps);
  },
};

/** What a command does with the union, intersection or difference that it takes. */
type Output = 'read' | 'store' | 'count';

interface AlgebraOptions {
  weights?: number[];
  aggregate: Combination['aggregate'];
  withScores: boolean;
  /** Where a count stops. 0 is no limit. */
  most: number;
}

/** Reads the words that follow the keys of ZUNION and its relatives. It uses up `words`. */
function algebraOptionsIn(
  words: Bytes[],
  keyCount: number,
  operation: Operation,
  output: Output,
): AlgebraOptions {
  const isWeighted = operation !== 'diff' && output !== 'count';
  const options: AlgebraOptions = { aggregate: 'SUM', withScores: false, most: 0 };
  while (words.length > 0) {
    const word = words.shift()!.toUpperCase();
    if (word === 'WEIGHTS' && isWeighted && words.length >= keyCount) {
      const weights = words.splice(0, keyCount);
      options.weights = weights.map((weight) => floatIn(weight, 'weight value is not a float'));
    } else if (word === 'AGGREGATE' && isWeighted) {
      const given = words.shift();
      options.aggregate = AGGREGATES.find((known) => isWord(given, known)) ?? syntaxError();
    } else if (word === 'WITHSCORES' && output === 'read') {
      options.withScores = true;
    } else if (word === 'LIMIT' && output === 'count' && words.length > 0) {
      options.most = atLeast(0, words.shift(), "LIMIT can't be negative");
    } else {
      syntaxError();
    }
  }
  return options;
}

/** ZUNION and its relatives. Their arguments are a destination if they store, a number of keys, the keys and options. */
function algebraCommand(operation: Operation, output: Output): Command {
  const keyCountAt = output === 'store' ? 1 : 0;
  const firstKeyAt = keyCountAt + 1;
  const destinationIndexes = indexesFrom(0, keyCountAt);
  const operandIndexes = countedKeys(keyCountAt);
  return {
    arity: output === 'store' ? -4 : -3,
    effect: output === 'store' ? 'grow' : 'read',
    keys: (args) => [...destinationIndexes, ...operandIndexes(args)],
    prepare(args, caller, name) {
      const keyCount = integerIn(args[keyCountAt]);
      if (keyCount < 1) refuse(`at least 1 input key is needed for '${name.toLowerCase()}' command`);
      const optionsAt = firstKeyAt + keyCount;
      if (optionsAt > args.length) syntaxError();
      const keys = args.slice(firstKeyAt, optionsAt);
      let options: AlgebraOptions;
      try {
        options = algebraOptionsIn(args.slice(optionsAt), keyCount, operation, output);
      } catch (error) {
        return failingAfterTypeCheck(caller, keys, error as Error);
      }
      const { weights, aggregate, withScores, most } = options;
      const algebra: Algebra = { type: SORTED_SET, operation, keys, weights };
      if (output === 'count') return countCall(caller, name, args, algebra, most);
      if (output === 'store') return storeCall(caller, name, args, { ...algebra, aggregate });
      return readCall(caller, name, args, { ...algebra, aggregate, withScores });
    },
  };
}

export const SORTED_SET_COMMANDS: Commands = {
  ...RANGE_COMMANDS,
  ZADD,
  ZCARD: lengthCommand(SORTED_SET),
  ZDIFF: algebraCommand('diff', 'read'),
  ZDIFFSTORE: algebraCommand('diff', 'store'),
  ZINCRBY: withIncrement(onField(SORTED_SET, 4, 'score', 'grow', 2), 1, floatIn),
  ZINTER: algebraCommand('inter', 'read'),
  ZINTERCARD: algebraCommand('inter', 'count'),
  ZINTERSTORE: algebraCommand('inter', 'store'),
  ZMPOP,
  ZMSCORE: onEachField(SORTED_SET, 'scores', (scores) => scores),
  ZPOPMAX: popCommand('MAX'),
  ZPOPMIN: popCommand('MIN'),
  ZRANDMEMBER: randomCommand(SORTED_SET, { word: 'WITHSCORES', shape: 'scored' }),
  ZREM: onEachField(SORTED_SET, 'integer', 'shrink'),
  ZSCAN: scanCommand(SORTED_SET),
  ZSCORE: onField(SORTED_SET, 3, 'score', ([score]) => score),
  ZUNION: algebraCommand('union', 'read'),
  ZUNIONSTORE: algebraCommand('union', 'store'),
};
