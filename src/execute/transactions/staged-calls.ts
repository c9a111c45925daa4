import { Collection } from '../../collections/collection';
import type { Whereabouts } from '../../collections/layout-cache';
import { changeTtl, isEmptyKey } from '../../collections/life';
import { LiveKey } from '../../collections/live-key';
import { scanPage } from '../../collections/scan';
import type { Call, Caller, Staged, Staging } from '../../commands/command';
import { isWord } from '../../commands/parsing';
import { ttlStaging } from '../../commands/staging';
import { COMMANDS, prepare } from '../../commands/table';
import type { Layout } from '../../layout/stored-key';
import { groupBy } from '../../protocol/routes';
import { collectionType } from '../../protocol/collection-types';
import { isRefusal, staleLayout } from '../../protocol/move';
import type { Bytes } from '../../redis/bytes';
import type { Keyword } from '../../redis/command';
import { START } from '../../redis/cursor-walk';
import { CommandError } from '../../redis/failures';
import type { Reply, Shape } from '../../redis/replies';

const PERSIST = { name: 'PERSIST', args: [] } as const;
const CHANGES = { grow: 'adds', shrink: 'removes', read: undefined } as const;
/** A script is given no more shards than this to look at. */
const MOST_SHARDS_SEEN = 1024;

/** A transaction's call on a sharded key. */
export interface StageableCall {
  readonly layout: Layout;
  readonly shape: Shape;
  /** A TTL command has none. */
  readonly fields: readonly Bytes[];
  /** What it does to each of its fields. */
  readonly change: 'adds' | 'removes' | undefined;
  readonly staging: Staging;
  /** By itself, outside any transaction. */
  run(): Promise<Reply>;
}

/**
 * Undefined for a call that takes steps, and so cannot be atomic with others. An error is the call's result: Redis
 * runs the rest of a transaction in which one command has a bad argument.
 */
export function stageable(
  caller: Caller,
  name: Keyword,
  args: Bytes[],
  layout: Layout,
): StageableCall | CommandError | undefined {
  let call: Call;
  try {
    call = prepare(caller, name, args);
  } catch (error) {
    if (error instanceof CommandError) return error;
    throw error;
  }
  const { staging, shape } = call;
  if (!staging || call.direct?.key.isOtherType(layout)) return undefined;
  const { fields } = staging;
  const onlyUpdates = name === 'ZADD' && args.slice(1, -2 * fields.length).some((flag) => isWord(flag, 'XX'));
  const change = CHANGES[COMMANDS.get(name)!.effect];
  return { layout, shape, fields, staging, change: onlyUpdates ? undefined : change, run: () => call.run() };
}

/** Whether a key has no field but these. It stops at the first other one, which in a big key is on the first page. */
async function hasOnly(layout: Layout, fields: Set<Bytes>): Promise<boolean> {
  if (fields.size === 0) return isEmptyKey(layout);
  const { key, manifest } = layout;
  const collection = new Collection(key.connection, key.name, collectionType(manifest.type)!);
  let cursor = START;
  do {
    const [next, elements] = await scanPage(collection, cursor, { count: fields.size + 1 });
    if (elements.some(([field]) => !fields.has(field))) return false;
    cursor = next;
  } while (cursor !== START);
  return true;
}

/**
 * Whether a script inside the transaction can tell if the key is empty. Otherwise a look goes ahead of the
 * transaction, and another client's write can come between them.
 */
function scriptSeesEmptiness({ key, manifest }: Layout): boolean {
  return !key.connection.obeysSlots && manifest.phase === 'rest' && manifest.home!.shards <= MOST_SHARDS_SEEN;
}

/** Redis deletes a key the moment it is empty, and its TTL with it. These are the calls on one key that may notice. */
async function findingEmpty(layout: Layout, calls: StageableCall[]): Promise<Set<StageableCall>> {
  const found = new Set<StageableCall>();
  const added = new Set<Bytes>();
  const removed = new Set<Bytes>();
  for (const call of calls) {
    const isOnTtl = call.fields.length === 0;
    const wouldNotice = isOnTtl || (call.change === 'adds' && removed.size > 0);
    const mayBeEmpty = added.size === 0;
    if (wouldNotice && mayBeEmpty && (scriptSeesEmptiness(layout) || (await hasOnly(layout, removed)))) {
      found.add(call);
    }
    for (const field of call.fields) {
      if (call.change === 'adds') added.add(field);
      else if (call.change === 'removes') {
        removed.add(field);
        added.delete(field);
      }
    }
  }
  return found;
}

/** For a call that adds to a key which the transaction may have emptied. The key then starts again with no TTL. */
async function stageAfterLosingTtl(call: StageableCall, layout: Layout): Promise<Staged> {
  const key = new LiveKey(layout.key.connection, layout.key.name);
  // On a cluster the fence is not on the shard's node.
  if (key.connection.obeysSlots) {
    return changeTtl(key, PERSIST).then(() => call.staging.stage(layout, 'always'));
  }
  const [first, own] = await Promise.all([
    ttlStaging(key, PERSIST, 0).stage(layout, scriptSeesEmptiness(layout) ? 'if empty' : 'always'),
    call.staging.stage(layout, 'always'),
  ]);
  return {
    pieces: [...first.pieces, ...own.pieces],
    finish: (replies) => first.finish(replies).then(() => own.finish(replies.slice(1))),
  };
}

/** Turns each call into commands for a MULTI. `placeOf` says where each call's key is now. */
export async function stageAll(
  calls: readonly StageableCall[],
  placeOf = (call: StageableCall): Whereabouts => call.layout,
): Promise<Map<StageableCall, Staged>> {
  const plans = new Map<StageableCall, Staged>();
  const stageOnOneKey = async (own: StageableCall[]): Promise<void> => {
    const place = placeOf(own[0]!);
    const found = place && (await findingEmpty(place, own));
    const stage = (call: StageableCall): Promise<Staged> => {
      if (!found?.has(call)) return call.staging.stage(place, 'always');
      if (call.change === 'adds') return stageAfterLosingTtl(call, place!);
      return call.staging.stage(place, scriptSeesEmptiness(place!) ? 'unless empty' : 'never');
    };
    await Promise.all(own.map(async (call) => plans.set(call, await stage(call))));
  };
  try {
    await Promise.all(groupBy(calls, placeOf).map(stageOnOneKey));
  } catch (error) {
    throw isRefusal(error) ? staleLayout() : error;
  }
  return plans;
}
