import { wholeSet, type Window } from '../collections/sorted/ordered';
import { boundOf, countInWindow, pagesOf, type Range, rankOf, readRange } from '../collections/sorted/ranges';
import { removeRanks, removeWindow } from '../collections/sorted/removal';
import { RANK_AND_SCORE } from '../collections/sorted/scripts';
import { store } from '../collections/store';
import { SORTED_SET } from '../protocol/collection-types';
import type { Bytes } from '../redis/bytes';
import { nativeOr } from './across-keys';
import { collectionAt, type Command, type Commands, nativeOnPlain, type Reply, withinLimit } from './command';
import { integerIn, isWord, refuse, syntaxError, windowIn, wrongArity } from './parsing';

/** A range of up to this many is read from a plain key by the command itself. */
const NATIVE_RANGE = 2000;

/** What a command's name settles. The rest is left to its arguments. */
interface Form {
  readonly by?: Window['by'];
  readonly isReversed?: boolean;
}

/** `args` starts with the two ends of the range. */
function rangeIn(
  [from, to, ...words]: Bytes[],
  form: Form,
  isStored = false,
): Range & { withScores: boolean } {
  let { by, isReversed } = form;
  let [withScores, offset, count] = [false, 0, -1];
  for (let at = 0; at < words.length; at++) {
    const word = words[at]!.toUpperCase();
    if (word === 'WITHSCORES' && !isStored) withScores = true;
    else if (word === 'LIMIT' && at + 2 < words.length) {
      [offset, count] = [integerIn(words[++at]), integerIn(words[++at])];
    } else if (word === 'REV' && isReversed === undefined) isReversed = true;
    else if (word === 'BYSCORE' && !by) by = 'score';
    else if (word === 'BYLEX' && !by) by = 'lex';
    else syntaxError();
  }
  [by, isReversed] = [by ?? 'rank', isReversed ?? false];
  if (by === 'rank' && count !== -1) {
    refuse('syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX');
  }
  if (by === 'lex' && withScores) refuse('syntax error, WITHSCORES not supported in combination with BYLEX');
  if (by === 'rank') {
    return {
      window: wholeSet(isReversed),
      extent: { start: integerIn(from), stop: integerIn(to) },
      withScores,
    };
  }
  const window = isReversed ? windowIn(by, to!, from!, true) : windowIn(by, from!, to!);
  return {
    window,
    extent: offset < 0 ? { offset: 0, count: 0 } : { offset, count: count < 0 ? Infinity : count },
    withScores,
  };
}

function rangeCommand(form: Form): Command {
  return {
    arity: -4,
    effect: 'read',
    prepare(args, caller, name) {
      const [key, range] = [collectionAt(caller, args[0]!, SORTED_SET), rangeIn(args.slice(1), form)];
      const { withScores, extent } = range;
      // Redis walks past an offset.
      const isFew = boundOf(range) + ('offset' in extent ? extent.offset : 0) <= NATIVE_RANGE;
      return {
        shape: withScores ? 'scored' : 'texts',
        direct: isFew ? nativeOnPlain(key, name, args, withinLimit(caller, withScores ? 2 : 1)) : undefined,
        run: () => readRange(key, range, withScores, caller.limit),
      };
    },
  };
}

const ZRANGESTORE: Command = {
  arity: -5,
  effect: 'grow',
  keys: () => [0, 1],
  prepare(args, caller, name) {
    const [keys, range] = [args.slice(0, 2), rangeIn(args.slice(2), {}, true)];
    const [to, from] = keys.map((key) => collectionAt(caller, key, SORTED_SET));
    const inSteps = (): Promise<number> =>
      store(to!, (add) =>
        from!.runWhole('read', async (placement) => {
          for await (const page of pagesOf(placement, range)) await add(page);
        }),
      );
    const like = range.window.by === 'rank' && boundOf(range) <= NATIVE_RANGE ? undefined : 'union';
    const form = { name, args, keys, effect: 'grow', like, destination: 0 } as const;
    return { shape: 'integer', run: () => nativeOr(caller, form, inSteps).then(Number) };
  },
};

function countCommand(by: 'score' | 'lex'): Command {
  return {
    arity: 4,
    effect: 'read',
    prepare(args, caller, name) {
      const [key, window] = [collectionAt(caller, args[0]!, SORTED_SET), windowIn(by, args[1]!, args[2]!)];
      return {
        shape: 'integer',
        direct: nativeOnPlain(key, name, args),
        run: () => countInWindow(key, window),
      };
    },
  };
}

function removalCommand(by: Window['by']): Command {
  return {
    arity: 4,
    effect: 'shrink',
    prepare([name, min, max], caller) {
      const key = collectionAt(caller, name!, SORTED_SET);
      const { window } = rangeIn([min!, max!], { by });
      return {
        shape: 'integer',
        run: () => (by === 'rank' ? removeRanks(key, [min!, max!]) : removeWindow(key, window)),
      };
    },
  };
}

function rankCommand(isReversed: boolean): Command {
  return {
    arity: -3,
    effect: 'read',
    prepare(args, caller, name) {
      if (args.length > 3) wrongArity(name);
      if (args.length === 3 && !isWord(args[2], 'WITHSCORE')) syntaxError();
      const key = collectionAt(caller, args[0]!, SORTED_SET);
      const rankAndScore = (): Promise<Reply[] | null> => rankOf(key, args[1]!, isReversed);
      if (args.length === 3) {
        // Redis 7.0 lacks WITHSCORE.
        const send = (): Promise<unknown> => key.placementIn(null).query(0, RANK_AND_SCORE, [name, args[1]!]);
        return {
          shape: 'rankAndScore',
          direct: { key, worksAt: (whereabouts) => !whereabouts, send },
          run: rankAndScore,
        };
      }
      return {
        shape: 'integer',
        direct: nativeOnPlain(key, name, args),
        run: async () => (await rankAndScore())?.[0] ?? null,
      };
    },
  };
}

export const RANGE_COMMANDS: Commands = {
  ZCOUNT: countCommand('score'),
  ZLEXCOUNT: countCommand('lex'),
  ZRANGE: rangeCommand({}),
  ZRANGEBYLEX: rangeCommand({ by: 'lex', isReversed: false }),
  ZRANGEBYSCORE: rangeCommand({ by: 'score', isReversed: false }),
  ZRANGESTORE,
  ZRANK: rankCommand(false),
  ZREMRANGEBYLEX: removalCommand('lex'),
  ZREMRANGEBYRANK: removalCommand('rank'),
  ZREMRANGEBYSCORE: removalCommand('score'),
  ZREVRANGE: rangeCommand({ by: 'rank', isReversed: true }),
  ZREVRANGEBYLEX: rangeCommand({ by: 'lex', isReversed: true }),
  ZREVRANGEBYSCORE: rangeCommand({ by: 'score', isReversed: true }),
  ZREVRANK: rankCommand(true),
};
