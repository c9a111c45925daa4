import { wholeNumber } from '../../arguments';
import { ObservedCollection } from '../../collections/observed';
import { KeyshardError } from '../../errors';
import { evictingNode, mayEvict, reportsEviction } from '../../layout/eviction';
import {
  destination,
  freshGeneration,
  type Generation,
  type Manifest,
  restsOnPlain,
} from '../../layout/manifest';
import { MAX_SHARDS } from '../../layout/routing';
import { refuseUnfitSharding } from '../../layout/server-fitness';
import type { Layout, StoredKey } from '../../layout/stored-key';
import type { Load } from '../../pacing/room';
import { type CollectionType, collectionType } from '../../protocol/collection-types';
import { assertNoShardMissing } from '../../protocol/missing-shards';
import { plural } from '../../quantities';
import { toName } from '../../redis/bytes';
import { infoOfPrimaries, type PrimaryInfo } from '../../redis/nodes';
import { forecastBytes, fullestShard } from './memory-model';
import { checkMemory, checkNotRebalancing, checkRights, refusal, shardsOn, worstShortage } from './preflight';
import { checkRoomToResume } from './resume';
import { isShardRule, recommendShards, type ShardRule } from './shard-count';
import { packingLimits, surveyShape } from './survey';

export interface Goal {
  /** 1 to 65,536, where 1 is a plain key; or the fewest under the limits, or the fewest that stay listpacks. */
  shards: number | ShardRule;
  /** The data may be lost: allow a server that evicts keys, giving up every guarantee. The second copy must still fit. */
  cache?: boolean;
}

export interface Forecast {
  elements: number;
  fullestShard: number;
  bytesNow: number;
  /** The old copy and the new, until cleanup. */
  bytesDuring: number;
  bytesAfter: number;
  nodes: { address: string; shards: number; bytes: number }[];
}

export interface SplitPlan {
  key: string | Buffer;
  type: CollectionType['name'];
  /** `resume` finishes a move that is under way. Only a migration will `create` a key. */
  action: 'move' | 'resume' | 'create' | 'none';
  fromShards: number;
  shards: number;
  /** The key has a TTL. */
  expiring: boolean;
  cache: boolean;
  /** Why `auto` or `compact` chose this count. */
  reason?: string;
  /** What each of the two would give. A length sends one command to each shard. */
  choices?: Record<ShardRule, { shards: number; bytes: number }>;
  /** Only for a new move. */
  forecast?: Forecast;
  /** For how long the key was watched, with no caller seen that the move would break. */
  rehearsedMs?: number;
  /** What could not be checked. */
  notices: string[];
}

/** Each source shard leaves a gate and a fence. */
const BYTES_PER_FROZEN_SHARD = 300;

export function checkShardCount(shards: unknown): void {
  if (!isShardRule(shards)) wholeNumber('shards', shards, 1, MAX_SHARDS);
}

export function typeOfLayout({ key, manifest, keyType }: Layout): CollectionType {
  const isEmptyPlain = restsOnPlain(manifest) && keyType === 'none';
  const type = collectionType(restsOnPlain(manifest) && !isEmptyPlain ? keyType : manifest.type);
  if (type) return type;
  if (isEmptyPlain) throw missingKey(key);
  const remedy = {
    list: ' Bound it with a boundList migration.',
    string: ' Use a splitObjects or chunkString migration.',
  }[keyType];
  throw new KeyshardError(
    'WRONG_TYPE',
    `${key.label} is a ${keyType}, and only a hash, set or sorted set can be split.${remedy ?? ''}`,
  );
}

export function missingKey(key: StoredKey): KeyshardError {
  return new KeyshardError(
    'KEY_NOT_FOUND',
    `${key.label} does not exist. Check the database, and give the key in full or pass --key-prefix. For a pattern, write a migration.`,
  );
}

export function satisfies(manifest: Manifest, place: Generation | null, goal: Goal): boolean {
  if (!isShardRule(goal.shards) && goal.shards !== (place?.shards ?? 1)) return false;
  return !place || place.plain || manifest.cache || !goal.cache;
}

/** Writes nothing. Throws if the move would be refused. */
export async function planMove(layout: Layout, goal: Goal): Promise<SplitPlan> {
  const { key, manifest } = layout;
  const type = typeOfLayout(layout);
  const home = destination(manifest);
  const plan: SplitPlan = {
    key: toName(key.name),
    type: type.name,
    action: 'none',
    fromShards: (manifest.phase === 'copying' ? manifest.source : home)?.shards ?? 1,
    shards: isShardRule(goal.shards) ? (home?.shards ?? 1) : goal.shards,
    expiring: layout.ttl !== null,
    cache: Boolean(goal.cache) || (manifest.cache && !restsOnPlain(manifest)),
    notices: [],
  };
  if (manifest.phase === 'reverting' || (manifest.phase === 'closing' && manifest.outgoing.length > 1)) {
    throw new KeyshardError(
      'MOVE_IN_PROGRESS',
      `A move of ${key.label} is being aborted. Finish that first, with ${key.command('abort')}.`,
    );
  }
  if (manifest.phase !== 'rest' && !satisfies(manifest, home, goal)) {
    throw new KeyshardError(
      'MOVE_IN_PROGRESS',
      `${key.label} is already moving to ${plural(home!.shards, 'shard')}, with other settings. ` +
        `Finish that with ${key.command('split', `--shards ${home!.shards}`)}, or run ${key.command('abort')}.`,
    );
  }
  if (manifest.phase === 'copying') await checkRoomToResume(key, manifest, type);
  if (manifest.phase !== 'rest') return { ...plan, action: 'resume' };
  if (!isShardRule(goal.shards) && satisfies(manifest, home, goal)) return plan;
  if (layout.keyType === 'none') throw missingKey(key);
  // The new shards would show no sign of the loss.
  await assertNoShardMissing(layout);

  const shape = await surveyShape(new ObservedCollection(key.connection, key.name, type));
  const limits = await packingLimits(key.connection, type.name);
  if (limits.isAssumed) {
    plan.notices.push('CONFIG is blocked, so the forecast assumes the default listpack limits.');
  }
  if (isShardRule(goal.shards)) Object.assign(plan, recommendShards(shape, limits, goal.shards));
  const choice = (rule: ShardRule): { shards: number; bytes: number } => {
    const { shards } = recommendShards(shape, limits, rule);
    return { shards, bytes: forecastBytes(shape, shards, limits) };
  };
  plan.choices = { auto: choice('auto'), compact: choice('compact') };
  if (satisfies(manifest, home, { ...goal, shards: plan.shards })) return plan;

  plan.notices.push(...(await refuseUnfitSharding(key, type.name, plan.shards)));
  const nodes = await infoOfPrimaries(key.connection, 'MEMORY');
  const [bytesNow, bytesAfter] = [
    forecastBytes(shape, plan.fromShards, limits),
    forecastBytes(shape, plan.shards, limits),
  ];
  const forecast: Forecast = {
    elements: shape.elements,
    fullestShard: fullestShard(shape.elements, plan.shards),
    bytesNow,
    bytesDuring: bytesNow + bytesAfter + plan.fromShards * BYTES_PER_FROZEN_SHARD,
    bytesAfter,
    nodes: nodes.map((node) => {
      const shards = shardsOn(node, key, plan.shards).length;
      return { address: node.address, shards, bytes: Math.round((bytesAfter * shards) / plan.shards) };
    }),
  };
  plan.notices.push(...(await checkServers(key, type, plan, forecast, shape.largest, nodes)));
  return { ...plan, action: 'move', forecast };
}

async function checkServers(
  key: StoredKey,
  type: CollectionType,
  plan: SplitPlan,
  forecast: Forecast,
  largest: Load,
  nodes: PrimaryInfo[],
): Promise<string[]> {
  const evicting = evictingNode(nodes, false);
  const shortage = worstShortage(nodes, (node) => forecast.nodes[nodes.indexOf(node)]!.bytes, largest);
  if (evicting && !plan.cache) throw mayEvict(evicting, key.label, '--cache', shortage);
  if (shortage) throw refusal(key, shortage);

  const example = freshGeneration(plan.shards);
  const notices = nodes.every(reportsEviction)
    ? []
    : ['The eviction policy could not be checked: INFO does not show it.'];
  for (const [index, node] of nodes.entries()) {
    const shards = shardsOn(node, key, plan.shards);
    const shardNames = [...shards.slice(0, 2), ...shards.slice(-1)].map((shard) =>
      key.names.shardKeys(example, shard),
    );
    const names = [
      key.name,
      key.names.manifest,
      key.names.progress,
      ...shardNames.flatMap(({ data, gate }) => [data, gate]),
    ];
    const found = [
      await checkRights(key, type, node, names),
      await checkNotRebalancing(key, node),
      checkMemory(key, node, forecast.nodes[index]!.bytes, largest),
    ];
    notices.push(...found.filter((notice) => notice !== undefined));
  }
  return [...new Set(notices)];
}
