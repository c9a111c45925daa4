import { describe, invalidArgument } from '../../arguments';
import type { Bytes } from '../../redis/bytes';
import { DECIMAL } from '../codecs';

export type Score = number | string;

const INFINITE = /^[+-]?inf(inity)?$/i;

export function scoreValue(text: string): number {
  const value = Number(text);
  return Number.isNaN(value) && INFINITE.test(text) ? (text.startsWith('-') ? -Infinity : Infinity) : value;
}

/** RESP3 reply mapping gives a number, where every other setting gives Redis's own text. */
export function scoreText(reply: string | number): string {
  return typeof reply === 'string' ? reply : String(reply).replace('Infinity', 'inf');
}

/** Checked here, because Redis would refuse only the batch that holds a bad one. */
export function toScore(score: unknown): Bytes {
  if (typeof score === 'number' && !Number.isNaN(score)) return scoreText(score) as Bytes;
  if (
    typeof score === 'string' &&
    ((DECIMAL.test(score) && Number.isFinite(Number(score))) || INFINITE.test(score))
  )
    return score as Bytes;
  throw invalidArgument(`A score must be a number, not ${describe(score)}.`);
}

/** A score, or '(' and a score to leave that one out. */
export function toBound(bound: unknown): Bytes {
  return typeof bound === 'string' && bound.startsWith('(')
    ? (`(${toScore(bound.slice(1))}` as Bytes)
    : toScore(bound);
}
