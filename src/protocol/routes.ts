import { inBatches } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import type { MoveShards } from './move-shards';

/** The items in groups, in the order in which each group first appears. */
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

/** Cuts `fields` into batches that each share a route, and are small enough for one script. */
export function routedBatches(move: MoveShards, fields: readonly Bytes[]): Bytes[][] {
  const routes = groupBy(fields, (field) => move.routeOf(field));
  return routes.flatMap((route) => [...inBatches(route, (field) => field.length)]);
}
