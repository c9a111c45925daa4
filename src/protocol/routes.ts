import { inBatches } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import { fanOutOver } from '../redis/fan-out';
import type { Answers, Move } from './move';

export function groupBy<Item>(items: Iterable<Item>, groupOf: (item: Item) => unknown): Item[][] {
  const groups = new Map<unknown, Item[]>();
  for (const item of items) {
    const group = groupOf(item);
    const members = groups.get(group);
    if (members) members.push(item);
    else groups.set(group, [item]);
  }
  return [...groups.values()];
}

/** Cuts `fields` into batches that each share a route. */
export function routedBatches(move: Move, fields: readonly Bytes[]): Bytes[][] {
  return groupBy(fields, (field) => move.routeOf(field)).flatMap((route) => [
    ...inBatches(route, (field) => field.length),
  ]);
}

/** Asks the sources about any fields, and hands each batch of answers to `use`. */
export function withAnswers<Result>(
  move: Move,
  fields: readonly Bytes[],
  use: (answers: Answers) => Promise<Result>,
): Promise<Result[]> {
  const batches = routedBatches(move, fields);
  return fanOutOver(batches, async (batch) => use(await move.answer(batch)));
}
