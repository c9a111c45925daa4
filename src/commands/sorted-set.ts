import type { Combination, Operation } from '../collections/algebra';
import type { Collection } from '../collections/collection';
import { type Element, flatElements } from '../collections/placement';
import { SMALL_KEY } from '../collections/read-all';
import { popEnd } from '../collections/sorted/removal';
import { SORTED_SET } from '../protocol/collection-types';
import type { Bytes } from '../redis/bytes';
import {
  countCall,
  failingAfterTypeCheck,
  nativeIfSmall,
  nativeOr,
  readCall,
  storeCall,
} from './across-keys';
import {
  type Caller,
  collectionAt,
  type Command,
  type Commands,
  indexesFrom,
  nativeOnPlain,
  type Reply,
} from './command';
import { onEachField, onField, onPairs } from './field-calls';
import { atLeast, countedKeys, floatIn, integerIn, isWord, popCount, refuse, syntaxError } from './parsing';
import { RANGE_COMMANDS } from './sorted-ranges';
import { checkPopSize, lengthCommand, randomCommand, scanCommand } from './whole-calls';

const ZADD_FLAG = /^(NX|XX|GT|LT|CH|INCR)$/i;

const ZADD: Command = {
  arity: -4,
  effect: 'grow',
  prepare(args, caller, name) {
    const flags: string[] = [];
    while (ZADD_FLAG.test(args[flags.length + 1] ?? '')) flags.push(args[flags.length + 1]!.toUpperCase());
    const has = (flag: string): boolean => flags.includes(flag);
    const pairs = (args.length - flags.length - 1) / 2;
    if (pairs === 0 || !Number.isInteger(pairs)) syntaxError();
    if (has('NX') && has('XX')) refuse('XX and NX options at the same time are not compatible');
    if (['GT', 'LT', 'NX'].filter(has).length > 1) {
      refuse('GT, LT, and/or NX options at the same time are not compatible');
    }
    if (has('INCR') && pairs > 1) refuse('INCR option supports a single increment-element pair');
    // Redis would refuse only the batch that holds a bad score.
    for (let at = flags.length + 1; at < args.length; at += 2) floatIn(args[at]!);
    return onPairs(
      collectionAt(caller, args[0]!, SORTED_SET),
      name,
      has('INCR') ? 'score' : 'integer',
      args,
      flags.length,
      1,
    );
  },
};

async function pop(caller: Caller, key: Collection, count: number, isReversed: boolean): Promise<Element[]> {
  // A count of 0 removes nothing, but minds the key's type.
  if (count === 0) await key.length();
  await checkPopSize(key, count, caller);
  return popEnd(key, count, isReversed);
}

function popCommand(isReversed: boolean): Command {
  return {
    arity: -2,
    effect: 'shrink',
    prepare(args, caller, name) {
      if (args.length > 2) syntaxError();
      const [key, count] = [
        collectionAt(caller, args[0]!, SORTED_SET),
        args.length === 1 ? 1 : popCount(args[1]!),
      ];
      const direct = count <= SMALL_KEY ? nativeOnPlain(key, name, args) : undefined;
      const run = async (): Promise<Reply> => flatElements(await pop(caller, key, count, isReversed), true);
      return {
        shape: args.length === 1 ? 'oneScored' : 'scored',
        direct,
        run: direct ? run : () => nativeIfSmall(caller, name, args, 'shrink', run),
      };
    },
  };
}

const ZMPOP: Command = {
  arity: -4,
  effect: 'shrink',
  keys: countedKeys(0),
  prepare(args, caller, name) {
    const keys = args.slice(1, 1 + atLeast(1, args[0], 'numkeys should be greater than 0'));
    const [end, word, given, ...rest] = args.slice(1 + keys.length);
    if (!isWord(end, 'MIN') && !isWord(end, 'MAX')) syntaxError();
    if (word !== undefined && (!isWord(word, 'COUNT') || given === undefined)) syntaxError();
    const count = word === undefined ? 1 : atLeast(1, given, 'count should be greater than 0');
    if (rest.length > 0) syntaxError();
    const inSteps = async (): Promise<Reply> => {
      for (const key of keys) {
        const popped = await pop(caller, collectionAt(caller, key, SORTED_SET), count, isWord(end, 'MAX'));
        if (popped.length > 0) return [key, popped];
      }
      return null;
    };
    const form = {
      name,
      args,
      keys,
      effect: 'shrink',
      like: count <= SMALL_KEY ? undefined : 'union',
    } as const;
    return { shape: 'poppedFrom', run: () => nativeOr(caller, form, inSteps) };
  },
};

type Output = 'read' | 'store' | 'count';

interface AlgebraOptions {
  weights?: number[];
  aggregate: Combination['aggregate'];
  withScores: boolean;
  most: number;
}

function algebraOptions(words: Bytes[], count: number, operation: Operation, output: Output): AlgebraOptions {
  const isWeighted = operation !== 'diff' && output !== 'count';
  const options: AlgebraOptions = { aggregate: 'SUM', withScores: false, most: 0 };
  while (words.length > 0) {
    const word = words.shift()!.toUpperCase();
    if (word === 'WEIGHTS' && isWeighted && words.length >= count) {
      options.weights = words
        .splice(0, count)
        .map((weight) => floatIn(weight, 'weight value is not a float'));
    } else if (word === 'AGGREGATE' && isWeighted) {
      const given = words.shift();
      options.aggregate =
        (['SUM', 'MIN', 'MAX'] as const).find((known) => isWord(given, known)) ?? syntaxError();
    } else if (word === 'WITHSCORES' && output === 'read') options.withScores = true;
    else if (word === 'LIMIT' && output === 'count' && words.length > 0) {
      options.most = atLeast(0, words.shift(), "LIMIT can't be negative");
    } else syntaxError();
  }
  return options;
}

function algebraCommand(operation: Operation, output: Output): Command {
  const countAt = output === 'store' ? 1 : 0;
  return {
    arity: -3 - countAt,
    effect: output === 'store' ? 'grow' : 'read',
    keys: (args) => [...indexesFrom(0, countAt), ...countedKeys(countAt)(args)],
    prepare(args, caller, name) {
      const count = integerIn(args[countAt]);
      if (count < 1) refuse(`at least 1 input key is needed for '${name.toLowerCase()}' command`);
      if (count >= args.length - countAt) syntaxError();
      const [keys, words] = [args.slice(countAt + 1, countAt + 1 + count), args.slice(countAt + 1 + count)];
      let options: AlgebraOptions;
      try {
        options = algebraOptions(words, count, operation, output);
      } catch (error) {
        return failingAfterTypeCheck(caller, keys, error as Error);
      }
      const { weights, aggregate, withScores, most } = options;
      const algebra = { type: SORTED_SET, operation, keys, weights };
      if (output === 'count') return countCall(caller, name, args, algebra, most);
      if (output === 'store') return storeCall(caller, name, args, { ...algebra, aggregate });
      return readCall(caller, name, args, { ...algebra, aggregate }, withScores);
    },
  };
}

export const SORTED_SET_COMMANDS: Commands = {
  ...RANGE_COMMANDS,
  ZADD,
  ZCARD: lengthCommand(SORTED_SET),
  ZDIFF: algebraCommand('diff', 'read'),
  ZDIFFSTORE: algebraCommand('diff', 'store'),
  ZINCRBY: onField(SORTED_SET, 4, 'score', 'grow', 2),
  ZINTER: algebraCommand('inter', 'read'),
  ZINTERCARD: algebraCommand('inter', 'count'),
  ZINTERSTORE: algebraCommand('inter', 'store'),
  ZMPOP,
  ZMSCORE: onEachField(SORTED_SET, 'scores', (scores) => scores),
  ZPOPMAX: popCommand(true),
  ZPOPMIN: popCommand(false),
  ZRANDMEMBER: randomCommand(SORTED_SET, ['WITHSCORES', 'scored']),
  ZREM: onEachField(SORTED_SET, 'integer', 'shrink'),
  ZSCAN: scanCommand(SORTED_SET),
  ZSCORE: onField(SORTED_SET, 3, 'score', ([score]) => score),
  ZUNION: algebraCommand('union', 'read'),
  ZUNIONSTORE: algebraCommand('union', 'store'),
};
