import type { Combination, Operation } from '../collections/algebra';
import { SORTED_SET } from '../protocol/collection-types';
import type { Bytes } from '../redis/bytes';
import { type Algebra, countCall, failingAfterTypeCheck, readCall, storeCall } from './algebra-calls';
import { collectionAt, type Command, type Commands, indexesFrom } from './command';
import { onEachField, onField, onGroups, withIncrement } from './field-calls';
import { GEO_COMMANDS } from './geo';
import { atLeast, countedKeys, floatIn, integerIn, isWord, refuse, syntaxError } from './parsing';
import { POP_COMMANDS } from './sorted-pops';
import { RANGE_COMMANDS } from './sorted-ranges';
import { lengthCommand, randomCommand, scanCommand } from './whole-calls';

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
    return onGroups(key, name, has('INCR') ? 'score' : 'integer', args, {
      firstAt: firstPairAt,
      width: 2,
      fieldAt: 1,
    });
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
  ...POP_COMMANDS,
  ...GEO_COMMANDS,
  ZADD,
  ZCARD: lengthCommand(SORTED_SET),
  ZDIFF: algebraCommand('diff', 'read'),
  ZDIFFSTORE: algebraCommand('diff', 'store'),
  ZINCRBY: withIncrement(onField(SORTED_SET, 4, 'score', 'grow', 2), 1, floatIn),
  ZINTER: algebraCommand('inter', 'read'),
  ZINTERCARD: algebraCommand('inter', 'count'),
  ZINTERSTORE: algebraCommand('inter', 'store'),
  ZMSCORE: onEachField(SORTED_SET, 'scores', (scores) => scores),
  ZRANDMEMBER: randomCommand(SORTED_SET, { word: 'WITHSCORES', shape: 'scored' }),
  ZREM: onEachField(SORTED_SET, 'integer', 'shrink'),
  ZSCAN: scanCommand(SORTED_SET),
  ZSCORE: onField(SORTED_SET, 3, 'score', ([score]) => score),
  ZUNION: algebraCommand('union', 'read'),
  ZUNIONSTORE: algebraCommand('union', 'store'),
};
