import type { Bytes } from '../../redis/bytes';
import type { Window } from './ordered';
import { scoreOfBound, type Scored } from './scores';

/** Below 0 if an element is under a bound, above 0 if it is over, and 0 if it is on it. */
type Comparison = (element: Scored) => number;

function sign<Value>(own: Value, bound: Value): number {
  return Number(own > bound) - Number(own < bound);
}

function comparisonWith(by: Window['by'], bound: Bytes): Comparison {
  if (by === 'score') {
    const score = scoreOfBound(bound);
    return ({ value }) => sign(value, score);
  }
  if (bound.startsWith('-')) return () => 1;
  if (bound.startsWith('+')) return () => -1;
  const member = bound.slice(1);
  return ({ element }) => sign<string>(element[0], member);
}

/** Gives a function that says whether an element is in the window, as Redis would. */
export function windowTest({ by, min, max }: Window): (element: Scored) => boolean {
  if (by === 'rank') return () => true;
  const toMin = comparisonWith(by, min);
  const toMax = comparisonWith(by, max);
  const leastOverMin = min.startsWith('(') ? 1 : 0;
  const mostOverMax = max.startsWith('(') ? -1 : 0;
  return (element) => toMin(element) >= leastOverMin && toMax(element) <= mostOverMax;
}
