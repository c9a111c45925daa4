import { inBatches } from '../redis/batches';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import { fanOutOver } from '../redis/fan-out';
import { slotOf } from '../redis/slots';
import type { Collection } from './collection';
import { valuesOf } from './fields';
import type { Element } from './placement';
import type { ReadLimit } from './read-all';
import { Scan } from './scan';
import { compareScored, scoreText, scoreValue } from './sorted/scores';
import { spellScores } from './sorted/scripts';

export type Operation = 'inter' | 'union' | 'diff';

export interface Operand {
  readonly collection: Collection;
  readonly weight: number;
}

export interface Combination {
  readonly operation: Operation;
  readonly operands: readonly Operand[];
  /** Without it the result has no scores. */
  readonly aggregate?: 'SUM' | 'MIN' | 'MAX';
}

/** As in Redis, infinities that cancel out give 0. */
function orZero(score: number): number {
  return Number.isNaN(score) ? 0 : score;
}

function scoreOf(
  { operation, aggregate }: Combination,
  operands: readonly Operand[],
  values: (Bytes | null)[],
): number {
  let total: number | undefined;
  for (const [at, value] of values.entries()) {
    if (value === null) continue;
    // A set's members count as 1.
    let score = operands[at]!.weight * (value === '' ? 1 : scoreValue(value));
    if (total === undefined || operation === 'union') score = orZero(score);
    if (total === undefined) total = score;
    else if (aggregate === 'SUM') total = orZero(total + score);
    else if (aggregate === 'MIN' ? score < total : score > total) total = score;
  }
  return total!;
}

/**
 * The result in pages, in no order. A member may come again, with the same score. It holds one page at a time:
 * an intersection walks its smallest operand, a difference its first, and each page is looked up in the others.
 */
export async function* combine(combination: Combination): AsyncGenerator<Element[]> {
  const { operation, aggregate } = combination;
  const sized = await fanOutOver(combination.operands, async (operand) => ({
    ...operand,
    size: await operand.collection.length(),
  }));
  // Redis adds scores up from the smallest operand, and the order shows in the last digit.
  if (operation !== 'diff') sized.sort((a, b) => a.size - b.size);
  if (operation !== 'union' && sized[0]!.size === 0) return;
  const operands = sized.filter(({ size }) => size > 0);

  for (const walked of operation === 'union' ? operands : operands.slice(0, 1)) {
    for await (const page of new Scan(walked.collection).pages()) {
      let rows = page.map(([member, value]) => ({ member, value, values: [] as (Bytes | null)[] }));
      for (const operand of operation === 'union' && !aggregate ? [] : operands) {
        const found =
          operand === walked
            ? undefined
            : await valuesOf(
                operand.collection,
                rows.map(({ member }) => member),
              );
        rows.forEach((row, at) => row.values.push(found ? found[at]! : row.value));
        if (found && operation !== 'union') {
          rows = rows.filter((_, at) => (found[at] === null) === (operation === 'diff'));
        }
      }
      yield rows.map(({ member, values }) => [
        member,
        aggregate ? scoreText(scoreOf(combination, operands, values)) : NO_BYTES,
      ]);
    }
  }
}

/** Up to `most` elements of the result, each once. */
export async function collect(
  combination: Combination,
  limit: ReadLimit,
  most = Infinity,
): Promise<Element[]> {
  const found = new Map<Bytes, Bytes>();
  let bytes = 0;
  for await (const page of combine(combination)) {
    for (const [member, score] of page) {
      if (found.size < most && !found.has(member)) bytes += (found.set(member, score), member.length);
    }
    limit(found.size, bytes);
    if (found.size === most) break;
  }
  return [...found];
}

export function inScoreOrder(elements: Element[]): Element[] {
  return elements
    .map((element) => ({ element, value: scoreValue(element[1]) }))
    .sort((a, b) => compareScored(a.element[0], a.value, b.element[0], b.value))
    .map(({ element }) => element);
}

/** Puts the server's own spelling in place of each score that has more than one. */
export async function spellAsServer({ connection, name }: Collection, elements: Element[]): Promise<void> {
  const unsure = elements.filter(([, score]) => !/^-?(\d{1,15}|inf)$/.test(score));
  for (const batch of inBatches(unsure, () => 0)) {
    const scores = await connection.run<(Bytes | number)[]>(
      spellScores,
      slotOf(name),
      [name],
      batch.map(([, score]) => score),
    );
    batch.forEach((element, at) => (element[1] = scoreText(scores[at]!)));
  }
}
