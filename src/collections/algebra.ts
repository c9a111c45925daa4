import { type Bytes, NO_BYTES } from '../redis/bytes';
import { fanOutOver } from '../redis/fan-out';
import type { Collection } from './collection';
import { valuesOf } from './fields';
import { mapInSlices, sortInSlices } from './in-slices';
import type { Element } from './placement';
import { makeRoom, type ReadLimit } from './read-all';
import { Scan } from './scan';
import { compareScored, scored, scoreText, scoreValue } from './sorted/scores';

// Intersections, unions and differences of sets and sorted sets, worked out by the client.

export type Operation = 'inter' | 'union' | 'diff';

export interface Operand {
  readonly collection: Collection;
  readonly weight: number;
}

export interface Combination {
  readonly operation: Operation;
  readonly operands: readonly Operand[];
  /** How to combine a member's scores. If it is not given, the result has no scores. */
  readonly aggregate?: 'SUM' | 'MIN' | 'MAX';
}

/** A member of the walked operand, and its value in each operand that has been asked so far. */
interface Row {
  readonly member: Bytes;
  readonly walkedValue: Bytes;
  readonly values: (Bytes | null)[];
}

/** As in Redis, infinities that cancel out give 0. */
function orZero(score: number): number {
  return Number.isNaN(score) ? 0 : score;
}

/** A member's score in the result, from its value in each operand. It follows Redis step by step, for the same rounding. */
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
    else if (aggregate === 'MIN' && score < total) total = score;
    else if (aggregate === 'MAX' && score > total) total = score;
  }
  return total!;
}

/** Looks up a page of one operand in all the others, and gives those of its members that are in the result. */
async function combinePage(
  combination: Combination,
  operands: readonly Operand[],
  walked: Operand,
  page: Element[],
): Promise<Element[]> {
  const { operation, aggregate } = combination;
  if (operation === 'union' && !aggregate) return page.map(([member]) => [member, NO_BYTES]);

  let rows = page.map(([member, walkedValue]): Row => ({ member, walkedValue, values: [] }));
  for (const operand of operands) {
    if (operand === walked) {
      for (const row of rows) row.values.push(row.walkedValue);
      continue;
    }
    const members = rows.map(({ member }) => member);
    const found = await valuesOf(operand.collection, members);
    for (const [at, row] of rows.entries()) row.values.push(found[at]!);
    if (operation === 'inter') rows = rows.filter((_, at) => found[at] !== null);
    if (operation === 'diff') rows = rows.filter((_, at) => found[at] === null);
  }
  return rows.map(({ member, values }) => [
    member,
    aggregate ? scoreText(scoreOf(combination, operands, values)) : NO_BYTES,
  ]);
}

/**
 * Yields the result in pages, in no order. A member may come again, with the same score.
 *
 * Only one page is in memory at a time. An intersection scans its smallest operand, a difference its first, and a union
 * each in turn. Each page is then looked up in the other operands.
 */
export async function* combine(combination: Combination): AsyncGenerator<Element[]> {
  const { operation } = combination;
  const sized = await fanOutOver(combination.operands, async (operand) => ({
    ...operand,
    size: await operand.collection.length(),
  }));
  // Redis adds scores up from the smallest operand, and the order shows in the last digit.
  if (operation !== 'diff') sized.sort((a, b) => a.size - b.size);
  if (operation !== 'union' && sized[0]!.size === 0) return;
  const operands = sized.filter(({ size }) => size > 0);

  const walkedOperands = operation === 'union' ? operands : operands.slice(0, 1);
  for (const walked of walkedOperands) {
    for await (const page of new Scan(walked.collection).pages()) {
      yield await combinePage(combination, operands, walked, page);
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
  await limit.memory?.begin(0);
  for await (const page of combine(combination)) {
    for (const [member, score] of page) {
      if (found.size >= most || found.has(member)) continue;
      found.set(member, score);
      bytes += member.length;
    }
    await makeRoom(limit, found.size, bytes);
    if (found.size === most) break;
  }
  return mapInSlices(found, (element) => element);
}

export async function inScoreOrder(elements: Element[]): Promise<Element[]> {
  const inOrder = await sortInSlices(await mapInSlices(elements, scored), compareScored);
  return mapInSlices(inOrder, ({ element }) => element);
}
