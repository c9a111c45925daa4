import { ObservedCollection } from '../../collections/observed';
import { evicts } from '../../layout/eviction';
import type { Copying } from '../../layout/manifest';
import type { StoredKey } from '../../layout/stored-key';
import type { CollectionType } from '../../protocol/collection-types';
import { sum } from '../../quantities';
import type { Bytes } from '../../redis/bytes';
import { fanOut } from '../../redis/fan-out';
import { infoOfPrimaries } from '../../redis/nodes';
import { forecastBytes } from './memory-model';
import { memoryShortage, refusal, shardsOn } from './preflight';
import { packingLimits, surveyShape } from './survey';

/** Refuses to resume a move whose rest would not fit on a node that evicts. Elsewhere the runner can safely wait. */
export async function checkRoomToResume(key: StoredKey, move: Copying, type: CollectionType): Promise<void> {
  const evicting = (await infoOfPrimaries(key.connection, 'MEMORY')).filter((node) => evicts(node, true));
  if (evicting.length === 0) return;
  const bytes = await bytesLeftToCopy(key, move, type);
  const { shards } = move.target;
  for (const node of evicting) {
    const shortage = memoryShortage(node, (bytes * shardsOn(node, key, shards).length) / shards);
    if (shortage) throw refusal(key, `the rest of ${shortage} Or go back, with ${key.command('abort')}.`);
  }
}

/** Shards are much alike, so the first stands for all. Until it is frozen, this gives 0. */
async function bytesLeftToCopy(
  key: StoredKey,
  { source, target }: Copying,
  type: CollectionType,
): Promise<number> {
  const { connection, names } = key;
  const { frozen } = names.shardKeys(source, 0);
  const shape = await surveyShape(new ObservedCollection(connection, frozen, type));
  const elements = shape.elements * source.shards;
  const counts = await fanOut(target.shards, (shard) =>
    connection.call<Bytes | null>('GET', names.shardKeys(target, shard).count),
  );
  const left = elements - sum(counts.map(Number));
  if (left <= 0) return 0;
  const limits = await packingLimits(connection, type.name);
  return (forecastBytes({ ...shape, elements }, target.shards, limits) * left) / elements;
}
