import { integer, invalidArgument } from '../../arguments';
import { EVERY_SCORE, type Window } from './ordered';
import { toBound } from './scores';

export type RangeArgument = 'WITHSCORES' | 'BYSCORE' | 'REV' | 'LIMIT' | (string & {}) | number;

export interface Range {
  readonly window: Window;
  readonly withScores: boolean;
  /** Ranks as in ZRANGE, where negative ones count from the end; or an offset and a count within the window. */
  readonly extent: { start: number; stop: number } | { offset: number; count: number };
}

/** Reads the arguments of ZRANGE. The older range commands are that with some words put first. */
export function parseRange(from: unknown, to: unknown, args: readonly RangeArgument[]): Range {
  const words = new Set<string>();
  let limit: { offset: number; count: number } | undefined;
  for (let at = 0; at < args.length; at++) {
    const word = String(args[at]).toUpperCase();
    if (word === 'LIMIT')
      limit = { offset: integer('The offset', args[++at]), count: integer('The count', args[++at]) };
    else if (['WITHSCORES', 'BYSCORE', 'REV'].includes(word)) words.add(word);
    else throw invalidArgument('A range takes only BYSCORE, REV, LIMIT and WITHSCORES.');
  }
  const [isReversed, withScores] = [words.has('REV'), words.has('WITHSCORES')];
  if (!words.has('BYSCORE')) {
    if (limit) throw invalidArgument('LIMIT goes only with a range by score.');
    return {
      window: { ...EVERY_SCORE, isReversed },
      withScores,
      extent: { start: integer('start', from), stop: integer('stop', to) },
    };
  }
  const [min, max] = isReversed ? [to, from] : [from, to];
  const { offset = 0, count = -1 } = limit ?? {};
  const extent = offset < 0 ? { offset: 0, count: 0 } : { offset, count: count < 0 ? Infinity : count };
  return { window: { min: toBound(min), max: toBound(max), isReversed }, withScores, extent };
}
