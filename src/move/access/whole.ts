import { sum } from '../../format';
import { trackerFor } from '../../layout/layout-cache';
import { fanOut } from '../../redis/fan-out';
import { Move } from '../protocol/move';
import type { Collection } from './collection';
import { countOnFields } from './fields';
import type { Placement, Shards } from './placement';
import { Scan } from './scan';

// Calls that visit every shard. They are exact when no write overlaps them.

const LENGTHS_IN_FLIGHT = 256;

export function shardLengths(shards: Shards): Promise<number[]> {
  const lengthOf = (shard: number): Promise<number> =>
    shards.send<number>(shard, shards.type.length).then(Number);
  return fanOut(shards.count, lengthOf, LENGTHS_IN_FLIGHT);
}

export async function lengthIn(placement: Placement): Promise<number> {
  if (!(placement instanceof Move)) return sum(await shardLengths(placement));
  const before = sum((await placement.frozenShards()).map((shard) => shard.length));
  const change = sum((await placement.tallies()).map((tally) => tally.length - tally.settled));
  return Math.max(0, before + change);
}

export function length(collection: Collection): Promise<number> {
  return collection.runWhole('read', lengthIn);
}

/** Leaves the layout and the deadline alone. */
export function clear(collection: Collection): Promise<void> {
  return collection.runWhole('shrink', async (placement) => {
    if (!(placement instanceof Move)) {
      await fanOut(placement.count, (shard) => placement.sendTypeChecked(shard, 'UNLINK'));
      // A plain key is now absent, and the next write may have to create it sharded.
      if (!placement.home) await trackerFor(collection.connection, collection.name).reload();
      return;
    }
    const remove = { name: collection.type.remove, effect: 'shrink' } as const;
    for await (const page of new Scan(collection).pages()) {
      await countOnFields(collection, remove, { fields: page.map(([field]) => field) });
    }
  });
}
