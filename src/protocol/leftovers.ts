import { amend, type Dropped, type Transfer } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { repeatLostTransfers, shortenFences } from './shard-transfer';
import { freeGenerations, STEPS_IN_FLIGHT } from './transitions';
import { tended } from './upkeep';

// What deletions and renames leave for later, because a failover could still undo them.

function nameOf(leftover: Dropped | Transfer): string {
  return 'to' in leftover ? `to ${leftover.to.generation.id}` : leftover.id;
}

/**
 * Frees what `before` had dropped, and forgets the transfers that it had yet to confirm. A barrier must have been
 * passed since `before` was loaded. Resolves to the layout after that.
 */
export async function confirmLeftovers(before: Layout): Promise<Layout> {
  const { key } = before;
  // What a failover has undone meanwhile is no longer named.
  let layout = await tended(key);
  const known = new Set([...before.manifest.dropped, ...before.manifest.unconfirmed].map(nameOf));
  const dropped = layout.manifest.dropped.filter((generation) => known.has(nameOf(generation)));
  const transfers = layout.manifest.unconfirmed.filter((transfer) => known.has(nameOf(transfer)));
  // What is repeated now has to wait for the next barrier.
  if (await repeatLostTransfers(key.connection, layout.manifest.unconfirmed)) return layout;
  for (const transfer of transfers) await shortenFences(key.connection, transfer);
  for (const generation of dropped) {
    await freeGenerations(key, [generation], generation.fenceMs, STEPS_IN_FLIGHT);
  }

  const done = new Set([...dropped, ...transfers].map(nameOf));
  const isLeft = (item: Dropped | Transfer): boolean => !done.has(nameOf(item));
  for (; ; layout = await tended(key)) {
    const { manifest } = layout;
    if ([...manifest.dropped, ...manifest.unconfirmed].every(isLeft)) return layout;
    const changes = {
      dropped: manifest.dropped.filter(isLeft),
      unconfirmed: manifest.unconfirmed.filter(isLeft),
    };
    await key.swap(layout, amend(manifest, changes));
  }
}
