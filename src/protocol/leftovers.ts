import { amend, type Dropped, type Transfer } from '../layout/manifest';
import type { Layout, StoredKey } from '../layout/stored-key';
import { repeatLostTransfers, shortenFences } from './shard-transfer';
import { freeGenerations, STEPS_IN_FLIGHT } from './transitions';
import { tended } from './upkeep';

// On a cluster, a deletion or a rename leaves some work until the replicas have it, since a failover could still undo it.

/** A generation that is yet to be freed, or a rename of shards that may yet have to be repeated. */
type Leftover = Dropped | Transfer;

function leftoversIn({ manifest }: Layout): Leftover[] {
  return [...manifest.dropped, ...manifest.unconfirmed];
}

function nameOf(leftover: Leftover): string {
  return 'to' in leftover ? `to ${leftover.to.generation.id}` : leftover.id;
}

/**
 * Frees the generations that `before` lists as dropped, and takes its unconfirmed transfers off the manifest. A barrier
 * must have been passed since `before` was loaded. Resolves to the layout after that.
 */
export async function confirmLeftovers(before: Layout): Promise<Layout> {
  const { key } = before;
  // Only leftovers that both manifests name are safe: a failover may have undone an older one, and a newer one came
  // after the barrier.
  const layout = await tended(key);
  const known = new Set(leftoversIn(before).map(nameOf));
  const dropped = layout.manifest.dropped.filter((generation) => known.has(nameOf(generation)));
  const transfers = layout.manifest.unconfirmed.filter((transfer) => known.has(nameOf(transfer)));
  // A rename that had to be repeated must wait for the next barrier.
  if (await repeatLostTransfers(key.connection, layout.manifest.unconfirmed)) return layout;
  for (const transfer of transfers) await shortenFences(key.connection, transfer);
  for (const generation of dropped) {
    await freeGenerations(key, [generation], generation.fenceMs, STEPS_IN_FLIGHT);
  }
  return takeOffManifest(key, layout, [...dropped, ...transfers]);
}

async function takeOffManifest(key: StoredKey, first: Layout, done: Leftover[]): Promise<Layout> {
  const doneNames = new Set(done.map(nameOf));
  const isLeft = (leftover: Leftover): boolean => !doneNames.has(nameOf(leftover));
  let layout = first;
  while (!leftoversIn(layout).every(isLeft)) {
    const { manifest } = layout;
    const changes = {
      dropped: manifest.dropped.filter(isLeft),
      unconfirmed: manifest.unconfirmed.filter(isLeft),
    };
    await key.swap(layout, amend(manifest, changes));
    layout = await tended(key);
  }
  return layout;
}
