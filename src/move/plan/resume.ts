import { evicts } from '../../layout/eviction';
import type { Copying } from '../../layout/manifest';
import type { StoredKey } from '../../layout/stored-key';
import type { CollectionType } from '../../protocol/collection-types';
import { sum } from '../../quantities';
import type { Bytes } from '../../redis/bytes';
import { fanOut } from '../../redis/fan-out';
import { infoOfPrimaries, type PrimaryInfo } from '../../redis/nodes';
import { forecastBytes } from './memory-model';
import { refusal, shardsOn, worstShortage } from './preflight';
import { packingLimits, surveyKeys } from './survey';

/**
 * Refuses to resume a move if what is left to copy would not fit on a node that evicts keys. Other nodes are not
 * checked, since the runner can safely wait for memory there. Nor is a move that has copied all, or frozen nothing yet.
 */
export async function checkRoomToResume(key: StoredKey, move: Copying, type: CollectionType): Promise<void> {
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
  if (left <= 0) return;

  const limits = await packingLimits(connection, type.name);
  const bytesLeft = (forecastBytes(shape, target.shards, limits) * left) / shape.elements;
  const bytesOn = (node: PrimaryInfo): number =>
    (bytesLeft * shardsOn(node, key, target).length) / target.shards;
  const shortage = worstShortage(evicting, bytesOn, shape.largest);
  if (shortage) throw refusal(key, `the rest of ${shortage} Or go back, with ${key.command('abort')}.`);
}
