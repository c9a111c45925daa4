import { evicts } from '../../layout/eviction';
import type { Common, Copying, Draining } from '../../layout/manifest';
import type { StoredKey } from '../../layout/stored-key';
import { MOVE_MEMORY_CEILING } from '../../pacing/health';
import type { CollectionType } from '../../protocol/collection-types';
import { sum } from '../../quantities';
import type { Bytes } from '../../redis/bytes';
import { fanOut } from '../../redis/fan-out';
import { infoOfPrimaries, type PrimaryInfo } from '../../redis/nodes';
import { netGainOn, type OldCopy } from './forecast';
import { forecastBytes, tableBytesPerElement } from './memory-model';
import { FREEING, moveRefused, worstShortage } from './preflight';
import { packingLimits, surveyKeys } from './survey';

// Whether there is room to go on with a move that is under way, or to go back.

/**
 * Refuses to go on with a copy that has kept its source so far, if the rest does not fit with that `oldCopy`. It checks
 * only nodes that evict keys, since elsewhere the runner can safely wait for memory.
 */
export async function checkRoomToResume(
  key: StoredKey,
  move: Common & Copying,
  type: CollectionType,
  oldCopy: OldCopy,
): Promise<void> {
  const { connection, names } = key;
  const { source, target } = move;
  const evicting = (await infoOfPrimaries(connection, 'MEMORY')).filter((node) => evicts(node, true));
  if (evicting.length === 0) return;

  const frozen = Array.from({ length: source.shards }, (_, shard) => names.shardKeys(source, shard).frozen);
  const shape = await surveyKeys(connection, type, frozen);
  const counts = await fanOut(target.shards, (shard) =>
    connection.call<Bytes | null>('GET', names.shardKeys(target, shard).count),
  );
  const left = shape.elements - sum(counts.map(Number));
  // The move has copied everything, or has frozen nothing yet.
  if (left <= 0) return;

  const limits = await packingLimits(connection, type.name);
  const bytesLeft = (forecastBytes(shape, target.shards, limits) * left) / shape.elements;
  const arriving = { layout: target, bytes: bytesLeft };
  const whole = { layout: source, bytes: forecastBytes(shape, source.shards, limits) };
  const leaving = oldCopy === 'free' ? whole : undefined;
  const gainOn = (node: PrimaryInfo): number => netGainOn(node, key, arriving, leaving);
  const atRisk = move.cache ? [] : evicting.filter((node) => gainOn(node) > 0);
  const shortage =
    oldCopy === 'keep'
      ? worstShortage(evicting, gainOn, shape.largest)
      : worstShortage(atRisk, gainOn, shape.largest, FREEING);
  if (!shortage) return;
  const orFree = oldCopy === 'keep' ? ' Or pass --old-copy free.' : '';
  throw moveRefused(key, `the rest of ${shortage}${orFree} Or go back, with ${key.command('abort')}.`);
}

/**
 * Says why there is no room to abort a move that frees its source, in place or not: the elements that have moved would
 * not fit back on their old nodes. Undefined if they would.
 */
export async function shortageOfAbort(
  key: StoredKey,
  { source, target, cache, drains }: Common & (Copying | Draining),
  type: CollectionType,
): Promise<string | undefined> {
  const { connection, names } = key;
  const nodes = await infoOfPrimaries(connection, 'MEMORY');
  const shape = await surveyKeys(connection, type, names.dataKeys(target));
  const limits = await packingLimits(connection, type.name);
  const bytesThere = forecastBytes(shape, target.shards, limits);
  // A copy's source shard keeps its table, and is never packed again, so only the elements come back. A move in place
  // removes the shards that it has emptied.
  const bytesBack = drains
    ? forecastBytes(shape, source.shards, limits)
    : shape.elements * tableBytesPerElement(shape);
  const gainOn = (node: PrimaryInfo): number =>
    netGainOn(node, key, { layout: source, bytes: bytesBack }, { layout: target, bytes: bytesThere });
  const gaining = nodes.filter((node) => gainOn(node) > 0 && !(cache && evicts(node, true)));
  return worstShortage(gaining, gainOn, shape.largest, {
    ...FREEING,
    what: 'going back',
    ceiling: MOVE_MEMORY_CEILING,
  });
}
