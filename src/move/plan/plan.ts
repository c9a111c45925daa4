import { wholeNumber } from '../../arguments';
import { ObservedCollection } from '../../collections/observed';
import { KeyshardError } from '../../errors';
import { evictingNode, mayEvict, reportsEviction } from '../../layout/eviction';
import { farProbe, isOneServer } from '../../layout/hidden-shards';
import {
  destination,
  freshGeneration,
  type Generation,
  isDraining,
  isInOneSlot,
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
import { type Bytes, toName } from '../../redis/bytes';
import { isReplyError } from '../../redis/failures';
import { infoOfPrimaries, type PrimaryInfo } from '../../redis/nodes';
import { forecastBytes, fullestShard, type PackingLimits, peakInPlace, type Shape } from './memory-model';
import {
  checkNotRebalancing,
  checkRights,
  IN_PLACE,
  memoryNotice,
  missingRight,
  refusal,
  shardsOn,
  worstShortage,
} from './preflight';
import { checkRoomToResume } from './resume';
import { isShardRule, recommendShards, type ShardRule } from './shard-count';
import { packingLimits, surveyShape } from './survey';

export interface Goal {
  /** 1 to 65,536, where 1 is a plain key; or the fewest under the limits, or the fewest that stay listpacks. */
  shards: number | ShardRule;
  /**
   * True keeps the shards in one slot, and false spreads them over all. By default they are together on one server. On a
   * cluster they are spread, unless they are together already.
   */
  together?: boolean;
  /** The data may be lost: allow a server that evicts keys, giving up every guarantee. The move must still fit. */
  cache?: boolean;
}

export interface Forecast {
  elements: number;
  fullestShard: number;
  bytesNow: number;
  /** The most that it takes during the move. For a move by a copy that is both copies, until cleanup. */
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
  /** One script will reach all its shards. True for a plain key too, unless it gets there by a copy. */
  together: boolean;
  /** The move takes the data out of the old layout as it goes, and so keeps no old copy. */
  inPlace: boolean;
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

/** The type of a key's collection. It throws for a key that does not exist, or is of a type that cannot be split. */
export function typeOfLayout({ key, manifest, keyType }: Layout): CollectionType {
  const isPlain = restsOnPlain(manifest);
  const isEmptyPlain = isPlain && keyType === 'none';
  // The manifest knows the type of a sharded key, and may remember that of a plain one which is gone.
  const type = collectionType(isPlain && !isEmptyPlain ? keyType : manifest.type);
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

/** Whether the key is on its way back from an aborted move. */
export function isBeingAborted(manifest: Manifest): boolean {
  // The end of an abort has two outgoing generations: the move's source and its target.
  return manifest.phase === 'reverting' || (manifest.phase === 'closing' && manifest.outgoing.length > 1);
}

/** Whether a key that lives in `place`, or is moving there, is as the goal wants it. Any count satisfies a rule. */
function satisfies(manifest: Manifest, place: Generation | null, goal: Goal): boolean {
  if (!isShardRule(goal.shards) && goal.shards !== (place?.shards ?? 1)) return false;
  // Only a move can make a sharded key a cache.
  const isSharded = place !== null && !place.plain;
  const mustBecomeCache = isSharded && goal.cache && !manifest.cache;
  const isPlacedOtherwise =
    isSharded && goal.together !== undefined && goal.together !== (place.together ?? false);
  return !mustBecomeCache && !isPlacedOtherwise;
}

function refuseOtherMove({ key, manifest }: Layout, goal: Goal): void {
  if (isBeingAborted(manifest)) {
    throw new KeyshardError(
      'MOVE_IN_PROGRESS',
      `A move of ${key.label} is being aborted. Finish that first, with ${key.command('abort')}.`,
    );
  }
  const home = destination(manifest);
  if (manifest.phase !== 'rest' && !satisfies(manifest, home, goal)) {
    throw new KeyshardError(
      'MOVE_IN_PROGRESS',
      `${key.label} is already moving to ${plural(home!.shards, 'shard')}, with other settings. ` +
        `Finish that with ${key.command('split', `--shards ${home!.shards}`)}, or run ${key.command('abort')}.`,
    );
  }
}

/** Where the shards of a new move from `home` go, and whether that move can be in place. */
export async function placementFor(
  key: StoredKey,
  home: Generation | null,
  { together: wanted }: Goal,
): Promise<Pick<SplitPlan, 'together' | 'inPlace'>> {
  const isOne = await isOneServer(key.connection, key.names).catch((error: unknown) => {
    throw isReplyError(error, 'NOPERM') ? missingRight(key, 'EVAL', farProbe(key.names)) : error;
  });
  const together = wanted ?? (isOne || home?.together === true);
  return { together, inPlace: together && (isOne || !home || isInOneSlot(home)) };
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
    together: isDraining(manifest) || home?.together === true,
    inPlace: isDraining(manifest),
    expiring: layout.ttl !== null,
    cache: Boolean(goal.cache) || (manifest.cache && !restsOnPlain(manifest)),
    notices: [],
  };
  refuseOtherMove(layout, goal);
  if (manifest.phase === 'copying' && !manifest.drains) await checkRoomToResume(key, manifest, type);
  if (manifest.phase !== 'rest') return { ...plan, action: 'resume' };
  if (!isShardRule(goal.shards) && satisfies(manifest, home, goal)) return plan;
  if (layout.keyType === 'none') throw missingKey(key);
  // After a move, nothing would show any more that a shard had been lost.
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

  Object.assign(plan, await placementFor(key, home, goal));
  plan.notices.push(...(await refuseUnfitSharding(key, type.name, generationFor(plan))));
  const nodes = await infoOfPrimaries(key.connection, 'MEMORY');
  const forecast = forecastOf(key, plan, shape, limits, nodes);
  plan.notices.push(...(await checkServers(key, type, plan, forecast, shape.largest, nodes)));
  return { ...plan, action: 'move', forecast };
}

/** A new generation of the size and the placement that the plan asks for. */
export function generationFor(plan: Pick<SplitPlan, 'shards' | 'together'>): Generation {
  return freshGeneration(plan.shards, plan);
}

function forecastOf(
  key: StoredKey,
  plan: SplitPlan,
  shape: Shape,
  limits: PackingLimits,
  nodes: PrimaryInfo[],
): Forecast {
  const bytesNow = forecastBytes(shape, plan.fromShards, limits);
  const bytesAfter = forecastBytes(shape, plan.shards, limits);
  const bytesOfData = plan.inPlace
    ? peakInPlace(shape, plan.fromShards, plan.shards, limits)
    : bytesNow + bytesAfter;
  return {
    elements: shape.elements,
    fullestShard: fullestShard(shape.elements, plan.shards),
    bytesNow,
    bytesDuring: bytesOfData + plan.fromShards * BYTES_PER_FROZEN_SHARD,
    bytesAfter,
    nodes: nodes.map((node) => {
      const shards = shardsOn(node, key, plan).length;
      return { address: node.address, shards, bytes: Math.round((bytesAfter * shards) / plan.shards) };
    }),
  };
}

/** Names like those that the move uses on a node, for asking about the rights to them. */
function sampleNames(key: StoredKey, node: PrimaryInfo, plan: SplitPlan): Bytes[] {
  const example = generationFor(plan);
  const onNode = shardsOn(node, key, plan);
  const sampled = [...onNode.slice(0, 2), ...onNode.slice(-1)];
  const shardNames = sampled.flatMap((shard) => {
    const { data, gate } = key.names.shardKeys(example, shard);
    return [data, gate];
  });
  return [key.name, key.names.manifest, key.names.progress, ...shardNames];
}

/** Throws if some node cannot take the move. Resolves to notices of what could not be checked. */
async function checkServers(
  key: StoredKey,
  type: CollectionType,
  plan: SplitPlan,
  forecast: Forecast,
  largest: Load,
  nodes: PrimaryInfo[],
): Promise<string[]> {
  const evicting = evictingNode(nodes, false);
  const bytesOn = (node: PrimaryInfo): number => {
    const { shards, bytes } = forecast.nodes[nodes.indexOf(node)]!;
    if (!plan.inPlace) return bytes;
    return shards > 0 ? forecast.bytesDuring - forecast.bytesNow : 0;
  };
  const shortage = worstShortage(nodes, bytesOn, largest, plan.inPlace ? IN_PLACE : undefined);
  if (evicting && !plan.cache) throw mayEvict(evicting, key.label, '--cache', shortage);
  if (shortage) throw refusal(key, shortage);

  const notices = nodes.every(reportsEviction)
    ? []
    : ['The eviction policy could not be checked: INFO does not show it.'];
  for (const node of nodes) {
    await checkRights(key, type, node, sampleNames(key, node, plan));
    const found = [await checkNotRebalancing(key, node), memoryNotice(node)];
    notices.push(...found.filter((notice) => notice !== undefined));
  }
  return [...new Set(notices)];
}
