import { KeyshardError } from '../../errors';
import { evictingNode, mayEvict, reportsEviction } from '../../layout/eviction';
import { freshGeneration, revise } from '../../layout/manifest';
import { create } from '../../layout/manifest-scripts';
import type { Layout } from '../../layout/stored-key';
import type { Connection } from '../../redis/connection';
import { infoOfPrimaries, type PrimaryInfo } from '../../redis/nodes';
import type { CollectionType } from '../protocol/collection-types';

export interface Creation {
  readonly shards: number;
  readonly expiring: boolean;
  readonly cache: boolean;
  readonly assumeNoEviction: boolean;
}

const POLICY_FRESH_MS = 1000;
const policies = new WeakMap<Connection, { readAt: number; nodes: PrimaryInfo[] }>();

export function isAbsent(layout: Layout): boolean {
  return layout.keyType === 'none' && layout.stored === '';
}

/** Makes an absent key sharded, unless someone else creates it first. */
export async function createSharded(layout: Layout, type: CollectionType, creation: Creation): Promise<void> {
  const { shards, expiring, cache } = creation;
  if (!cache) await refuseEviction(layout, creation);
  // A fixed id lets clients meet on the same shards after a FLUSHALL. A cache cannot have one: once its
  // manifest is evicted, nothing says whether that generation has been retired and fenced.
  const home = cache
    ? freshGeneration(shards, expiring)
    : { id: `c${shards}`, shards, plain: false, expiring };
  await layout.key.swap(
    layout,
    revise(layout.manifest, { phase: 'rest', home }, { type: type.name, cache }),
    create,
  );
}

async function refuseEviction({ key }: Layout, { expiring, assumeNoEviction }: Creation): Promise<void> {
  const known = policies.get(key.connection);
  const isFresh = known !== undefined && performance.now() - known.readAt < POLICY_FRESH_MS;
  const nodes =
    isFresh && !evictingNode(known.nodes, expiring)
      ? known.nodes
      : await infoOfPrimaries(key.connection, 'MEMORY');
  if (nodes !== known?.nodes) policies.set(key.connection, { readAt: performance.now(), nodes });

  const evicting = evictingNode(nodes, expiring);
  if (evicting) throw mayEvict(evicting, key.label, '`cache: true`');
  if (!assumeNoEviction && !nodes.every(reportsEviction)) {
    throw new KeyshardError(
      'MAY_EVICT',
      `${key.label} was not created: INFO does not show whether Redis evicts keys. Allow INFO, or pass \`assumeNoEviction: true\`.`,
    );
  }
}
