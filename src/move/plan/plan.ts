import { invalidArgument, wholeNumber } from '../../arguments';
import { ObservedCollection } from '../../collections/observed';
import { Plain } from '../../collections/plain';
import { hasCode, KeyshardError } from '../../errors';
import { evictingNode, mayEvict, reportsEviction } from '../../layout/eviction';
import { farProbe, isOneServer } from '../../layout/hidden-shards';
import {
  destination,
  freshGeneration,
  type Generation,
  isDraining,
  isFreeing,
  isInOneSlot,
  type Manifest,
  restsOnPlain,
} from '../../layout/manifest';
import { MAX_SHARDS } from '../../layout/routing';
import { refuseUnfitSharding } from '../../layout/server-fitness';
import type { Layout, StoredKey } from '../../layout/stored-key';
import { type CollectionType, collectionType } from '../../protocol/collection-types';
import { assertNoShardMissing } from '../../protocol/missing-shards';
import { type IsOfOneKind, readNotes } from '../../protocol/notes';
import { plural } from '../../quantities';
import { type Bytes, toName } from '../../redis/bytes';
import { isReplyError, unlessWrongType } from '../../redis/failures';
import { infoOfPrimaries, type PrimaryInfo } from '../../redis/nodes';
import { hasFieldTtls } from './field-ttls';
import { type Forecast, forecastOf, type OldCopy, type Outlook, shortageOf } from './forecast';
import { forecastBytes } from './memory-model';
import { describeNotes, refuseIfNoted } from './noted-needs';
import {
  checkNotRebalancing,
  checkRights,
  memoryNotice,
  missingRight,
  moveRefused,
  shardsOn,
} from './preflight';
import { checkRoomToResume } from './resume';
import { isShardRule, recommendShards, type ShardRule } from './shard-count';
import { packingLimits, surveyShape } from './survey';

export interface Goal {
  /**
   * A count from 1 to 65,536, where 1 is a plain key. Or a rule: `auto` for the fewest shards under the size limits,
   * and `compact` for the fewest that stay listpacks.
   */
  shards: number | ShardRule;
  /**
   * True keeps the shards in one slot, and false spreads them over all. By default they are together on one server. On a
   * cluster they are spread, unless they are together already, or clients have noted calls that need them to be.
   */
  together?: boolean;
  /** For a move that is not in place. By default the old copy is kept if there is room for it, and freed as the move goes if not. */
  oldCopy?: OldCopy;
  /** The data may be lost: allow a server that evicts keys, giving up every guarantee. A move that frees may then evict. */
  cache?: boolean;
}

export interface SplitPlan {
  key: string | Buffer;
  type: CollectionType['name'];
  /** `resume` finishes a move that is under way. Only a migration will `create` a key. */
  action: 'move' | 'resume' | 'create' | 'none';
  fromShards: number;
  shards: number;
  /** Whether one script will reach all the shards. For a merge to a plain key it is true unless the merge is a copy. */
  together: boolean;
  /** The noted calls that need the shards together. Given only if the shards would otherwise have been spread. */
  whyTogether?: string;
  /** Each step of the move is atomic, since all its shards are within one script's reach. */
  inPlace: boolean;
  /** Whether the old layout's data is kept until cleanup, or freed as the move goes. In place it is always freed. */
  oldCopy: OldCopy;
  /** Only if the old copy is freed for want of room: what keeping it would take. */
  whyNotKept?: string;
  /** The key has a TTL. */
  expiring: boolean;
  /** Some of its fields have, or have had, TTLs of their own. */
  fieldTtls?: true;
  cache: boolean;
  /** Why `auto` or `compact` chose this count. */
  reason?: string;
  /** What `auto` and `compact` would each give. Reading the key's length sends one command to each shard. */
  choices?: Record<ShardRule, { shards: number; bytes: number }>;
  /** Only for a new move. */
  forecast?: Forecast;
  /** For how long the key was watched, with no caller seen that the move would break. */
  rehearsedMs?: number;
  /** What could not be checked. */
  notices: string[];
}

export function checkOldCopy(oldCopy: unknown): void {
  if (oldCopy !== undefined && oldCopy !== 'keep' && oldCopy !== 'free') {
    throw invalidArgument(`oldCopy must be 'keep' or 'free'.`);
  }
}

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
    list: ' A queue needs more consumers, and would lose work if it were cut. Only if old elements may go, as in a feed, use a boundList migration.',
    string: ' `keyshard scan` says whether a migration fits it. None does for a bitmap or a HyperLogLog.',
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

/** What the move that is under way does with its old copy. */
export function oldCopyOf(manifest: Manifest): OldCopy {
  return isDraining(manifest) || isFreeing(manifest) ? 'free' : 'keep';
}

function refuseOtherMove({ key, manifest }: Layout, goal: Goal): void {
  if (isBeingAborted(manifest)) {
    throw new KeyshardError(
      'MOVE_IN_PROGRESS',
      `A move of ${key.label} is being aborted. Finish that first, with ${key.command('abort')}.`,
    );
  }
  const home = destination(manifest);
  const cannotKeep = goal.oldCopy === 'keep' && oldCopyOf(manifest) === 'free';
  if (manifest.phase !== 'rest' && (cannotKeep || !satisfies(manifest, home, goal))) {
    throw new KeyshardError(
      'MOVE_IN_PROGRESS',
      `${key.label} is already moving to ${plural(home!.shards, 'shard')}, ${cannotKeep ? 'and has freed a part of its old copy' : 'with other settings'}. ` +
        `Finish that with ${key.command('split', `--shards ${home!.shards}`)}, or run ${key.command('abort')}.`,
    );
  }
}

export interface MoveRequest extends Goal {
  /** The move may break the calls that clients have noted. */
  allowDirectCalls?: boolean;
  /** Tests a name against the pattern of the migration that asks for the move. Notes about such keys count too. */
  isOfItsKind?: IsOfOneKind;
}

/**
 * Decides where the shards of a new move from `home` go, and whether the move can be in place. Throws if the move would
 * break a noted call.
 */
export async function decideOnSlots(
  key: StoredKey,
  type: CollectionType,
  home: Generation | null,
  { shards, together: wanted, allowDirectCalls, isOfItsKind }: MoveRequest,
): Promise<Pick<SplitPlan, 'together' | 'inPlace' | 'whyTogether' | 'notices'>> {
  const isOne = await isOneServer(key.connection, key.names).catch((error: unknown) => {
    throw isReplyError(error, 'NOPERM') ? missingRight(key, 'EVAL', farProbe(key.names)) : error;
  });
  // Notes do not matter to a merge, since a plain key takes every call. Nor do they if the shards are spread already,
  // since the noted calls are then refused already.
  const isHarmless = shards === 1 || (home !== null && !home.together);
  const { notes, doubts } = isHarmless
    ? { notes: [], doubts: [] }
    : await readNotes(key, type.name, isOfItsKind);
  const askingForTogether = notes.filter(({ needs }) => needs === 'together');
  const usually = wanted ?? (isOne || home?.together === true);
  const isForNotes = !usually && wanted === undefined && askingForTogether.length > 0;
  const together = usually || isForNotes;
  if (!allowDirectCalls) refuseIfNoted(key, notes, { isPlainNow: !home, together });
  return {
    together,
    inPlace: together && (isOne || !home || isInOneSlot(home)),
    notices: allowDirectCalls ? [] : doubts,
    ...(isForNotes && { whyTogether: describeNotes(askingForTogether) }),
  };
}

/** Whether any field has a TTL. A sharded key's manifest records that, and a plain key has to be scanned. */
async function findFieldTtls(
  layout: Layout,
  type: CollectionType,
  beforePage: WaitForPage,
): Promise<boolean> {
  const { key, manifest } = layout;
  if (!restsOnPlain(manifest)) return manifest.fieldTtls === true;
  // A key that is no longer plain is found out when the move is published.
  const found = await unlessWrongType(
    hasFieldTtls(key, new Plain(key.connection, type, key.name), beforePage),
  );
  return found ?? false;
}

/** Resolves when the next page of a key may be read. */
type WaitForPage = () => Promise<void>;

/** Works out what a split would do. It writes nothing, and throws if the move would be refused. */
export async function planMove(
  layout: Layout,
  goal: MoveRequest,
  beforePage: WaitForPage,
): Promise<SplitPlan> {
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
    oldCopy: oldCopyOf(manifest),
    expiring: layout.ttl !== null,
    cache: Boolean(goal.cache) || (manifest.cache && !restsOnPlain(manifest)),
    notices: [],
  };
  refuseOtherMove(layout, goal);
  if (manifest.phase === 'copying' && !manifest.drains && !manifest.frees) {
    // A move that has kept its old copy so far starts to free it only on request.
    plan.oldCopy = goal.oldCopy ?? 'keep';
    await checkRoomToResume(key, manifest, type, plan.oldCopy);
  }
  if (manifest.phase !== 'rest') return { ...plan, action: 'resume' };
  if (!isShardRule(goal.shards) && satisfies(manifest, home, goal)) return plan;
  if (layout.keyType === 'none') throw missingKey(key);
  const rebalancing = await checkNotRebalancing(key);
  if (rebalancing !== undefined) plan.notices.push(rebalancing);
  // A lost shard has to be found now: a move would erase every sign of the loss.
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

  const { notices, ...placement } = await decideOnSlots(key, type, home, { ...goal, shards: plan.shards });
  Object.assign(plan, placement);
  plan.notices.push(...notices);
  plan.notices.push(...(await refuseUnfitSharding(key, type.name, generationFor(plan))));
  const nodes = await infoOfPrimaries(key.connection, 'MEMORY');
  const outlook: Outlook = {
    key,
    home,
    target: plan,
    inPlace: plan.inPlace,
    cache: plan.cache,
    shape,
    limits,
    nodes,
  };
  if (await findFieldTtls(layout, type, beforePage)) plan.fieldTtls = true;
  Object.assign(plan, { action: 'move' }, chooseOldCopy(outlook, plan, goal.oldCopy));
  plan.forecast = forecastOf(outlook, plan.oldCopy);
  plan.notices.push(...(await checkServers(outlook, type, plan).catch((error) => refuseWith(plan, error))));
  return plan;
}

function chooseOldCopy(
  outlook: Outlook,
  { fieldTtls }: SplitPlan,
  wanted: OldCopy | undefined,
): Pick<SplitPlan, 'oldCopy' | 'whyNotKept'> {
  if (outlook.inPlace && wanted === 'keep') {
    throw moveRefused(
      outlook.key,
      'a move of shards that are together keeps no old copy. To keep one, pass --spread too.',
    );
  }
  if (fieldTtls && wanted === 'keep') {
    throw moveRefused(
      outlook.key,
      'its fields have TTLs of their own, so no old copy can be kept. Leave out --old-copy.',
    );
  }
  if (outlook.inPlace || fieldTtls || wanted) return { oldCopy: wanted ?? 'free' };
  const whyNotKept = shortageOf(outlook, 'keep');
  return whyNotKept === undefined ? { oldCopy: 'keep' } : { oldCopy: 'free', whyNotKept };
}

/** Throws `error` again. An error that refuses the move gets the plan as a hidden property, which is not logged. */
function refuseWith(plan: SplitPlan, error: unknown): never {
  if (hasCode(error, 'MOVE_REFUSED', 'MAY_EVICT')) Object.defineProperty(error, 'plan', { value: plan });
  throw error;
}

/** A new generation of the size and the placement that the plan asks for. */
export function generationFor(plan: Pick<SplitPlan, 'shards' | 'together'>): Generation {
  return freshGeneration(plan.shards, plan);
}

const COMMANDS_OF_FIELD_TTLS = ['HPEXPIRETIME KEY FIELDS 1 0', 'HPEXPIREAT KEY 0 FIELDS 1 0'];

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
async function checkServers(outlook: Outlook, type: CollectionType, plan: SplitPlan): Promise<string[]> {
  const { key, nodes } = outlook;
  const evicting = evictingNode(nodes, false);
  if (evicting && !plan.cache) {
    const evenAsCache = shortageOf({ ...outlook, cache: true }, plan.oldCopy);
    throw mayEvict(evicting, key.label, '--cache', evenAsCache);
  }
  const shortage = shortageOf(outlook, plan.oldCopy);
  const wouldFitIfFreed = plan.oldCopy === 'keep' && shortageOf(outlook, 'free') === undefined;
  if (shortage) {
    throw moveRefused(key, wouldFitIfFreed ? `${shortage} With --old-copy free it fits now.` : shortage);
  }

  const notices = nodes.every(reportsEviction)
    ? []
    : ['The eviction policy could not be checked: INFO does not show it.'];
  const commands = plan.fieldTtls ? [...type.commands, ...COMMANDS_OF_FIELD_TTLS] : type.commands;
  for (const node of nodes) {
    await checkRights(key, commands, node, sampleNames(key, node, plan));
    const unknownMemory = memoryNotice(node);
    if (unknownMemory !== undefined) notices.push(unknownMemory);
  }
  return notices;
}
