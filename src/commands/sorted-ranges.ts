import { wholeSet, type Window } from '../collections/sorted/ordered';
import {
  boundOf,
  countInWindow,
  pagesOf,
  type Range,
  rankOf,
  readRange,
  readRangeOfPlain,
} from '../collections/sorted/ranges';
import { removeFewOfPlain, removeRanks, removeWindow } from '../collections/sorted/removal';
import { RANK_AND_SCORE } from '../collections/sorted/scripts';
import { store } from '../collections/store';
import { SORTED_SET } from '../protocol/collection-types';
import type { Bytes } from '../redis/bytes';
import type { Reply } from '../redis/replies';
import { checkSize, collectionAt, type Command, type Commands, nativeOnPlain } from './command';
import { type NativeForm, nativeOr } from './native-if-small';
import { integerIn, isWord, refuse, syntaxError, windowIn, wrongArity } from './parsing';

// Sorted-set commands that work on a range of ranks, scores or members, or find a rank.

/** A range of up to this many elements is read from a plain key by the command itself. */
const NATIVE_RANGE = 2000;

/** What a command's name settles about its range, as ZREVRANGEBYSCORE's does. Its arguments may say the rest. */
interface RangeForm {
  readonly by?: Window['by'];
  readonly isReversed?: boolean;
  /** The range is stored and not returned, so WITHSCORES is refused. */
  readonly isStored?: boolean;
}

interface RangeOptions {
  readonly by: Window['by'];
  readonly isReversed: boolean;
  readonly withScores: boolean;
  readonly offset: number;
  /** Negative if there is no limit. */
  readonly count: number;
}

/** Reads the words that follow the two ends of a range. */
function rangeOptionsIn(words: Bytes[], form: RangeForm): RangeOptions {
  let { by, isReversed } = form;
  let withScores = false;
  let offset = 0;
  let count = -1;
  for (let at = 0; at < words.length; at++) {
    const word = words[at]!.toUpperCase();
    if (word === 'WITHSCORES' && !form.isStored) {
      withScores = true;
    } else if (word === 'LIMIT' && at + 2 < words.length) {
      offset = integerIn(words[at + 1]);
      count = integerIn(words[at + 2]);
      at += 2;
    } else if (word === 'REV' && isReversed === undefined) {
      isReversed = true;
    } else if (word === 'BYSCORE' && !by) {
      by = 'score';
    } else if (word === 'BYLEX' && !by) {
      by = 'lex';
    } else {
      syntaxError();
    }
  }
  return { by: by ?? 'rank', isReversed: isReversed ?? false, withScores, offset, count };
}

/** Reads a range from arguments that start with its two ends. */
function rangeIn([from, to, ...words]: Bytes[], form: RangeForm): Range & { withScores: boolean } {
  const { by, isReversed, withScores, offset, count } = rangeOptionsIn(words, form);
  if (by === 'rank') {
    if (count !== -1) {
      refuse('syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX');
    }
    const extent = { start: integerIn(from), stop: integerIn(to) };
    return { window: wholeSet(isReversed), extent, withScores };
  }
  if (by === 'lex' && withScores) refuse('syntax error, WITHSCORES not supported in combination with BYLEX');
  // A reversed range names its upper end first.
  const window = isReversed ? { ...windowIn(by, to!, from!), isReversed } : windowIn(by, from!, to!);
  // Redis gives nothing for a negative offset.
  if (offset < 0) return { window, extent: { offset: 0, count: 0 }, withScores };
  return { window, extent: { offset, count: count < 0 ? Infinity : count }, withScores };
}

/** ZRANGE and its older relatives. */
function rangeCommand(form: RangeForm): Command {
  return {
    arity: -4,
    effect: 'read',
    prepare(args, caller, name) {
      const key = collectionAt(caller, args[0]!, SORTED_SET);
      const range = rangeIn(args.slice(1), form);
      const { withScores, extent } = range;
      // Redis walks over the elements that an offset skips, so they count towards the cost.
      const skipped = 'offset' in extent ? extent.offset : 0;
      const isFew = skipped + boundOf(range) <= NATIVE_RANGE;
      const shape = withScores ? 'scored' : 'texts';
      return {
        shape,
        direct: isFew
          ? nativeOnPlain(key, name, args, (reply) => checkSize(caller, shape, reply))
          : undefined,
        whilePlain: () => readRangeOfPlain(key, range, withScores, caller.limit),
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
    const range = rangeIn(args.slice(2), { isStored: true });
    const to = collectionAt(caller, args[0]!, SORTED_SET);
    const from = collectionAt(caller, args[1]!, SORTED_SET);
    const inSteps = (): Promise<number> =>
      store(to, (add) =>
        from.runWhole('read', async (placement) => {
          for await (const page of pagesOf(placement, range)) await add(page);
        }),
      );
    const isFew = range.window.by === 'rank' && boundOf(range) <= NATIVE_RANGE;
    const form: NativeForm = {
      name,
      args,
      keys: args.slice(0, 2),
      effect: 'grow',
      costsLike: isFew ? undefined : 'union',
      destination: { index: 0, type: SORTED_SET },
    };
    return nativeOr(caller, form, 'integer', inSteps);
  },
};

/** ZCOUNT and ZLEXCOUNT. */
function countCommand(by: 'score' | 'lex'): Command {
  return {
    arity: 4,
    effect: 'read',
    prepare(args, caller, name) {
      const key = collectionAt(caller, args[0]!, SORTED_SET);
      const window = windowIn(by, args[1]!, args[2]!);
      return {
        shape: 'integer',
        direct: nativeOnPlain(key, name, args),
        run: () => countInWindow(key, window),
      };
    },
  };
}

/** ZREMRANGEBYRANK, ZREMRANGEBYSCORE and ZREMRANGEBYLEX. */
function removalCommand(by: Window['by']): Command {
  return {
    arity: 4,
    effect: 'shrink',
    prepare([keyName, min, max], caller) {
      const key = collectionAt(caller, keyName!, SORTED_SET);
      const { window } = rangeIn([min!, max!], { by });
      const run = (): Promise<number> =>
        by === 'rank' ? removeRanks(key, [min!, max!]) : removeWindow(key, window);
      const whilePlain = async (): Promise<number> =>
        (await removeFewOfPlain(key, { ...window, min: min!, max: max! })) ?? run();
      return { shape: 'integer', run, whilePlain };
    },
  };
}

/** ZRANK and ZREVRANK. */
function rankCommand({ isReversed }: { isReversed: boolean }): Command {
  return {
    arity: -3,
    effect: 'read',
    prepare(args, caller, name) {
      if (args.length > 3) wrongArity(name);
      const withScore = args.length === 3;
      if (withScore && !isWord(args[2], 'WITHSCORE')) syntaxError();
      const key = collectionAt(caller, args[0]!, SORTED_SET);
      const rankAndScore = (): Promise<Reply[] | null> => rankOf(key, args[1]!, isReversed);
      if (withScore) {
        // Redis 7.0 lacks WITHSCORE, so even a plain key gets a script.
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
  ZRANK: rankCommand({ isReversed: false }),
  ZREMRANGEBYLEX: removalCommand('lex'),
  ZREMRANGEBYRANK: removalCommand('rank'),
  ZREMRANGEBYSCORE: removalCommand('score'),
  ZREVRANGE: rangeCommand({ by: 'rank', isReversed: true }),
  ZREVRANGEBYLEX: rangeCommand({ by: 'lex', isReversed: true }),
  ZREVRANGEBYSCORE: rangeCommand({ by: 'score', isReversed: true }),
  ZREVRANK: rankCommand({ isReversed: true }),
};
