import { evicts } from '../../layout/eviction';
import type { Common, Copying } from '../../layout/manifest';
import type { StoredKey } from '../../layout/stored-key';
import type { CollectionType } from '../../protocol/collection-types';
import { sum } from '../../quantities';
import type { Bytes } from '../../redis/bytes';
import { fanOut } from '../../redis/fan-out';
import { infoOfPrimaries, type PrimaryInfo } from '../../redis/nodes';
import { type OldCopy, shareOn } from './forecast';
import { forecastBytes, tableBytesPerElement } from './memory-model';
import { FREEING, refusal, worstShortage } from './preflight';
import { packingLimits, surveyKeys } from './survey';

// Whether there is room to go on with a copy that is under way, or to go back.

/**
 * Chooses how a copy that has kept its source so far goes on. By default it begins to free that if the rest does not fit.
 * It refuses only where Redis would evict keys, since elsewhere the runner can safely wait for memory.
 */
export async function oldCopyOnResume(
  key: StoredKey,
  move: Common & Copying,
  type: CollectionType,
  wanted: OldCopy | undefined,
): Promise<OldCopy> {
  const { connection, names } = key;
  const { source, target } = move;
  const nodes = await infoOfPrimaries(connection, 'MEMORY');
  const frozen = Array.from({ length: source.shards }, (_, shard) => names.shardKeys(source, shard).frozen);
  const shape = await surveyKeys(connection, type, frozen);
  const counts = await fanOut(target.shards, (shard) =>
    connection.call<Bytes | null>('GET', names.shardKeys(target, shard).count),
  );
  const left = shape.elements - sum(counts.map(Number));
  // It has copied all, or frozen nothing yet.
  if (left <= 0) return wanted ?? 'keep';

  const limits = await packingLimits(connection, type.name);
  const bytesLeft = (forecastBytes(shape, target.shards, limits) * left) / shape.elements;
  const arriving = (node: PrimaryInfo): number => bytesLeft * shareOn(node, key, target);
  const oldCopy = wanted ?? (worstShortage(nodes, arriving, shape.largest) ? 'free' : 'keep');

  const bytesOfSource = forecastBytes(shape, source.shards, limits);
  const gainOn = (node: PrimaryInfo): number => arriving(node) - bytesOfSource * shareOn(node, key, source);
  const evicting = nodes.filter((node) => evicts(node, true));
  const atRisk = move.cache ? [] : evicting.filter((node) => gainOn(node) > 0);
  const shortage =
    oldCopy === 'keep'
      ? worstShortage(evicting, arriving, shape.largest)
      : worstShortage(atRisk, gainOn, shape.largest, FREEING);
  if (shortage) throw refusal(key, `the rest of ${shortage} Or go back, with ${key.command('abort')}.`);
  return oldCopy;
}

/** For a move that frees its source: why what it has moved would not fit where it came from. Undefined if it would. */
export async function shortageOfAbort(
  key: StoredKey,
  { source, target, cache }: Common & Copying,
  type: CollectionType,
): Promise<string | undefined> {
  const { connection, names } = key;
  const nodes = await infoOfPrimaries(connection, 'MEMORY');
  const shape = await surveyKeys(connection, type, names.dataKeys(target));
  const limits = await packingLimits(connection, type.name);
  const bytesThere = forecastBytes(shape, target.shards, limits);
  // A source shard keeps its table, and is never packed again, so only the elements come back.
  const bytesBack = shape.elements * tableBytesPerElement(shape);
  const gainOn = (node: PrimaryInfo): number =>
    bytesBack * shareOn(node, key, source) - bytesThere * shareOn(node, key, target);
  const gaining = nodes.filter((node) => gainOn(node) > 0 && !(cache && evicts(node, true)));
  return worstShortage(gaining, gainOn, shape.largest, { ...FREEING, what: 'going back', ceiling: 1 });
}
