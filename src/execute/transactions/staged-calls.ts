import { Collection } from '../../collections/collection';
import { reloadLayout, type Whereabouts } from '../../collections/layout-cache';
import { changeTtl, isEmptyKey } from '../../collections/life';
import { LiveKey } from '../../collections/live-key';
import { scanPage } from '../../collections/scan';
import type { Staged } from '../../commands/command';
import { EVALS } from '../../commands/command-lists';
import { isWord } from '../../commands/parsing';
import { ttlStaging } from '../../commands/staging';
import { traitsOf } from '../../commands/traits';
import { generationsInUse } from '../../layout/manifest';
import type { Layout } from '../../layout/stored-key';
import { collectionType } from '../../protocol/collection-types';
import { RELOAD } from '../../protocol/lua';
import { isRefusal, staleLayout } from '../../protocol/move';
import { groupBy } from '../../protocol/routes';
import type { Bytes } from '../../redis/bytes';
import { START } from '../../redis/cursor-walk';
import { isReplyError } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';
import type { RawReplies, Relay } from '../../redis/transport';
import { asRedisWould } from '../unsupported';
import { argumentsOf } from '../session';
import type { Portion, StepOf } from './steps';

// A transaction on spread shards. Its commands on fields, and its TTL commands, are *staged*: each becomes commands
// on single shards, or on the fence. A staged command cannot see whether the whole key is empty, so where that
// matters the client finds out before the transaction.

export type StagedStep<Raw> = StepOf<Raw, 'staged'>;

const REMOVALS: ReadonlySet<string> = new Set(['HDEL', 'HGETDEL', 'SREM', 'ZREM']);
/** For the writes that have flags: how many words each field takes after those. */
const GROUP_WIDTHS: Partial<Record<string, number>> = { GEOADD: 3, HSETEX: 2, ZADD: 2 };

const PERSIST = { name: 'PERSIST', args: [] } as const;

/** The fields that a step names. A TTL command has none. */
export function fieldsOfStep({ call }: StagedStep<unknown>): readonly Bytes[] {
  return call.staging!.fields;
}

/** What a step does to each of its fields. */
function changeBy(step: StagedStep<unknown>): 'adds' | 'removes' | undefined {
  const { request } = step;
  const { effect } = traitsOf(request.name).command!;
  if (effect !== 'grow') return REMOVALS.has(request.name) ? 'removes' : undefined;
  const width = GROUP_WIDTHS[request.name];
  const flags = width ? argumentsOf(request).slice(1, -width * fieldsOfStep(step).length) : [];
  return flags.some((flag) => isWord(flag, 'XX') || isWord(flag, 'FXX')) ? undefined : 'adds';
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
 * The steps on one key that will find it empty, and that this affects. Redis deletes a key the moment it is empty,
 * and its TTL with it. That affects a TTL command, and a write that fills the key again after removals.
 */
async function stepsOnEmptyKey<Raw>(layout: Layout, steps: StagedStep<Raw>[]): Promise<Set<StagedStep<Raw>>> {
  const found = new Set<StagedStep<Raw>>();
  const added = new Set<Bytes>();
  const removed = new Set<Bytes>();
  for (const step of steps) {
    const fields = fieldsOfStep(step);
    const change = changeBy(step);
    const wouldNotice = fields.length === 0 || (change === 'adds' && removed.size > 0);
    if (wouldNotice && added.size === 0 && (await hasOnly(layout, removed))) found.add(step);
    for (const field of fields) {
      if (change === 'adds') added.add(field);
      else if (change === 'removes') {
        removed.add(field);
        added.delete(field);
      }
    }
  }
  return found;
}

/**
 * Stages a step that will find its key empty. A TTL command does nothing, and a write starts the key again with no
 * TTL.
 */
async function stageOnEmptyKey({ call }: StagedStep<unknown>, layout: Layout): Promise<Staged> {
  const staging = call.staging!;
  const { replyIfAbsent } = staging;
  if (replyIfAbsent !== undefined) return { pieces: [], finish: () => Promise.resolve(replyIfAbsent) };
  const key = new LiveKey(layout.key.connection, layout.key.name);
  // On a cluster the fence is not on the shard's node.
  if (key.connection.obeysSlots) return changeTtl(key, PERSIST).then(() => staging.stage(layout));
  const [first, own] = await Promise.all([ttlStaging(key, PERSIST, 0).stage(layout), staging.stage(layout)]);
  return {
    pieces: [...first.pieces, ...own.pieces],
    finish: (replies) => first.finish(replies).then(() => own.finish(replies.slice(1))),
  };
}

function portionOf<Raw>(relay: Relay<Raw>, step: StagedStep<Raw>, staged: Staged): Portion<Raw> {
  const { replies } = relay;
  const resultsFrom = async (own: (Raw | Error)[]): Promise<(Raw | Error)[]> => {
    const failure = own.find((result) => result instanceof Error);
    if (failure) return [failure];
    const reply = await staged.finish(own.map((result) => replies.decode(result as Raw)));
    return [replies.encode(reply, step.call.shape)];
  };
  const commands = staged.pieces.map(({ name, args }) => relay.prepare(name, [...args]));
  return { steps: [step], commands, resultsFrom };
}

/** A portion of staged commands, and a key of theirs by which they find their node. */
export type StagedPortion<Raw> = Portion<Raw> & { readonly key: Bytes | undefined };

/** Turns each step into commands for a MULTI. `placeOf` says where each one's key is now. */
export async function stageAll<Raw>(
  relay: Relay<Raw>,
  steps: readonly StagedStep<Raw>[],
  placeOf = (step: StagedStep<Raw>): Whereabouts => step.layout,
): Promise<Map<StagedStep<Raw>, StagedPortion<Raw>>> {
  const portions = new Map<StagedStep<Raw>, StagedPortion<Raw>>();
  const stageOnOneKey = async (own: StagedStep<Raw>[]): Promise<void> => {
    const place = placeOf(own[0]!);
    const onEmptyKey = place && (await stepsOnEmptyKey(place, own));
    const stage = async (step: StagedStep<Raw>): Promise<void> => {
      const staged = await (onEmptyKey?.has(step)
        ? stageOnEmptyKey(step, place!)
        : step.call.staging!.stage(place));
      const [first] = staged.pieces;
      const key = first?.args[EVALS.has(first.name) ? 2 : 0] as Bytes | undefined;
      portions.set(step, { ...portionOf(relay, step, staged), key });
    };
    await Promise.all(own.map(stage));
  };
  try {
    await Promise.all(groupBy(steps, placeOf).map(stageOnOneKey));
  } catch (error) {
    throw isRefusal(error) ? staleLayout() : error;
  }
  return portions;
}

/** Runs a step outside the transaction. An error of Redis's is its result. Any other fails the whole transaction. */
export function runByItself<Raw>(replies: RawReplies<Raw>, { call }: StagedStep<Raw>): Promise<Raw | Error> {
  const asResult = (error: unknown): Error => {
    const failure = asRedisWould(error);
    if (isReplyError(failure)) return failure;
    throw failure;
  };
  return call.run().then((reply) => replies.encode(reply, call.shape), asResult);
}

/**
 * The staged steps whose work is lost, because their key expired or was deleted by a raw command after the guard had
 * run. Only a TTL command notices that, by being refused. A key cannot expire during a transaction, so all the steps
 * on that key are lost.
 */
export async function lostWithTheirKey<Raw>(
  portions: readonly Portion<Raw>[],
  resultLists: readonly (Raw | Error)[][],
): Promise<Set<StagedStep<Raw>>> {
  const staged = portions.map(({ steps: [step] }) => (step!.kind === 'staged' ? step! : undefined));
  const refused = staged.filter((_, at) => resultLists[at]!.some((result) => isReplyError(result, RELOAD)));
  const ended = new Set(refused.flatMap((step) => step?.layout ?? []));
  // A key that has only moved on to another layout still has what was written.
  await fanOutOver([...ended], async (layout) => {
    const now = await reloadLayout(layout.key.connection, layout.key.name);
    const ids = generationsInUse(layout.manifest).map(({ id }) => id);
    if (generationsInUse(now.manifest).some(({ id }) => ids.includes(id))) ended.delete(layout);
  });
  return new Set(staged.flatMap((step) => (step && ended.has(step.layout) ? [step] : [])));
}
