import { createSharded, isAbsent } from '../../collections/creation';
import { ObservedCollection } from '../../collections/observed';
import { hasCode } from '../../errors';
import { destination } from '../../layout/manifest';
import type { Layout, StoredKey } from '../../layout/stored-key';
import type { Goal, MoveRequest, SplitPlan } from '../../move/plan/plan';
import { Split, type SplitOptions, type SplitResult } from '../../move/split';
import type { CollectionType } from '../../protocol/collection-types';
import { fanOutOver } from '../../redis/fan-out';
import type { MigrationContext } from '../migration';
import { matcherOf, type Selection } from '../selection';

// How shardHash, shardSet and shardSortedSet move their keys, both in `up` and in `maintain`.

/** What one such migration asks for. */
export interface Sharding {
  readonly type: CollectionType;
  readonly selection: Selection;
  readonly goal: Goal;
  /** A plain key with fewer elements is left as it is. */
  readonly minSize: number;
}

/** A key that may need a move. */
export interface Candidate {
  readonly key: StoredKey;
  readonly layout: Layout;
  /** Infinity for a key that was not counted, because it is on the move. */
  readonly elements: number;
}

// The move of a small key is mostly waiting for round trips, so many small keys are moved at the same time.
const SMALL_KEY_ELEMENTS = 10_000;
export const SMALL_KEYS_AT_ONCE = 64;
/** How many keys have their old copies freed at the same time. */
export const CLEANUPS_AT_ONCE = 4;

/** Swallows the error of a key that has expired, been deleted or been replaced, which may happen at any time. */
export function unlessDeleted(error: unknown): undefined {
  if (hasCode(error, 'KEY_NOT_FOUND', 'WRONG_TYPE')) return undefined;
  throw error;
}

export function countElements(key: StoredKey, type: CollectionType): Promise<number> {
  return new ObservedCollection(key.connection, key.name, type).length();
}

function isSmall({ elements }: Candidate): boolean {
  return elements <= SMALL_KEY_ELEMENTS;
}

/** Visits the small keys side by side, and then the others one at a time. */
export async function visitAll(
  candidates: Candidate[],
  visit: (candidate: Candidate) => Promise<void>,
): Promise<void> {
  await fanOutOver(candidates.filter(isSmall), visit, SMALL_KEYS_AT_ONCE);
  for (const candidate of candidates) {
    if (!isSmall(candidate)) await visit(candidate);
  }
}

/** Notes in the journal how many shards a key has before its move, for `down`. */
export function noteShards({ journal }: MigrationContext, { key, manifest }: Layout): Promise<void> {
  const before = manifest.phase === 'copying' ? manifest.source : destination(manifest);
  return journal.note(key.name, String(before?.shards ?? 1));
}

/** The request from which the move of one of the migration's keys is planned. */
export function requestFor(
  context: MigrationContext,
  { goal, selection }: Sharding,
  key: StoredKey,
): MoveRequest {
  const { allowDirectCalls } = context.runnerOptions(key.name);
  return { ...goal, allowDirectCalls, isOfItsKind: matcherOf(key.connection, selection).matches };
}

/** Carries out the plan for one key, unless it is deleted meanwhile. */
export async function moveKey(
  context: MigrationContext,
  sharding: Sharding,
  candidate: Candidate,
  plan: SplitPlan,
): Promise<SplitResult | undefined> {
  const { type, selection } = sharding;
  const { key, layout } = candidate;
  const { shards, together, cache } = plan;
  await noteShards(context, layout);
  if (isAbsent(layout)) await createSharded(key, type, { shards, together, cache, assumeNoEviction: true });

  const options: SplitOptions = {
    ...context.runnerOptions(key.name),
    ...requestFor(context, sharding, key),
    shards,
    onlyType: type,
  };
  const isOneOfMany = selection.match !== undefined && isSmall(candidate);
  if (isOneOfMany) {
    // A runner's own watch for direct calls takes seconds, which is too long for each of many small keys. The
    // migration's one watch over all its keys is used instead.
    options.isWatched = true;
    options.onProgress = undefined;
  }
  const known = plan.action === 'move' ? { plan, layout } : undefined;
  return new Split(key, options, known).run().catch(unlessDeleted);
}
