import { randomBytes } from 'node:crypto';
import { Collection } from '../../collections/collection';
import { addElements, removeFields } from '../../collections/fields';
import { hasCode, messageOf } from '../../errors';
import { freshGeneration } from '../../layout/manifest';
import { StoredKey } from '../../layout/stored-key';
import { Barrier } from '../../protocol/barrier';
import type { CollectionType } from '../../protocol/collection-types';
import { beginDrain } from '../../protocol/drain';
import { readRecord } from '../../protocol/progress-record';
import { beginRevert, publish } from '../../protocol/transitions';
import { tended } from '../../protocol/upkeep';
import type { Bytes } from '../../redis/bytes';
import { perClient } from '../../redis/client-state';
import type { Connection } from '../../redis/connection';
import { isTransient } from '../../redis/failures';
import { neutralize } from '../../redis/quoting';
import { defineScript } from '../../redis/script';
import { cleanupStoredKey } from '../cleanup';
import { deleteStoredKey } from '../delete';
import { Runner } from '../runner/runner';
import type { SplitPlan } from './plan';
import { moveRefused } from './preflight';

const SCRATCH_TTL_MS = 600_000;
/** For how long a successful trial also counts for the same client's later moves. */
const GOOD_FOR_MS = 600_000;

interface Trial {
  readonly outcome: Promise<void>;
  readonly until: number;
}

/** The kinds of move that a trial can be of. */
type Kind = 'in place' | 'keeping' | 'freeing';

/** Whether a client's moves have been tried, and how that went, by type and kind. */
const trialsOf = perClient(() => ({ isAssumed: false, byKind: new Map<string, Trial>() }));

/**
 * Adds one element, even when memory is full, and gives the key a TTL.
 * KEYS: 1 the key.  ARGV: 1 the command, 2… what follows its key.  Reply: 1.
 */
const seed = defineScript(
  'frees',
  `redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2))
return redis.call('PEXPIRE', KEYS[1], ${SCRATCH_TTL_MS})`,
);

/** For tests that step through a move, and must not meet the trial's steps first. */
export function assumeTried(connection: Connection): void {
  trialsOf(connection).isAssumed = true;
}

async function driveToRest(key: StoredKey): Promise<void> {
  // Waiting for replicas at each step would take seconds on some servers, so a trial tries that only once, at its end.
  const runner = new Runner(key, { allowDirectCalls: true, ignoreReplicas: true, ignoreHealth: true });
  await runner.drive(({ manifest }) =>
    Promise.resolve(manifest.phase === 'rest' ? { result: undefined } : 'advance'),
  );
}

/** Makes a key of one element, and takes every kind of step of a move on it, with a client's call in between. */
async function moveAndAbort(key: StoredKey, type: CollectionType, kind: Kind, cache: boolean): Promise<void> {
  const { connection, name, names } = key;
  const collection = new Collection(connection, name, type);
  const [first, second] = ['1', '2'] as [Bytes, Bytes];
  // Only a move that keeps its source is sure of room for a write. The others may begin on a full server, so their call
  // is a removal.
  const call = (): Promise<unknown> =>
    kind === 'keeping' ? addElements(collection, [[second, second]]) : removeFields(collection, [second]);
  await connection.run(seed, names.slot, [name], [type.add, ...type.addArgs(first, first)]);
  for (const ending of ['abort', 'commit']) {
    const target = freshGeneration(2, { together: kind === 'in place' });
    const begin = kind === 'in place' ? beginDrain : publish;
    await begin(await tended(key), null, {
      type,
      target,
      cache,
      frees: kind === 'freeing' ? true : undefined,
    });
    await call();
    await readRecord(key, target.id);
    const layout = await tended(key);
    if (ending === 'abort' && layout.manifest.phase === 'copying') await beginRevert(layout, layout.manifest);
    await driveToRest(key);
  }
  await cleanupStoredKey(key);
  const barrier = new Barrier(key);
  await barrier.after(() => collection.length()).finally(() => barrier.close());
}

function startTrial(beside: StoredKey, type: CollectionType, kind: Kind, cache: boolean): Trial {
  const name = beside.names.companion(`trial.${randomBytes(4).toString('hex')}`);
  const scratch = new StoredKey(beside.connection, name);
  // The scratch key has a TTL, so the collector frees what a failed purge leaves.
  const purge = (): Promise<unknown> => deleteStoredKey(scratch, { purge: true }).catch(() => undefined);
  return {
    outcome: moveAndAbort(scratch, type, kind, cache).finally(purge),
    until: performance.now() + GOOD_FOR_MS,
  };
}

/**
 * Takes a scratch key beside `key` through a move that is aborted and one that ends, since only trying a step shows
 * whether the server allows it. If the shards will be together, a move in place is tried even when this move is a copy:
 * such shards need all that a move in place needs.
 */
export async function tryOnScratchKey(
  key: StoredKey,
  type: CollectionType,
  { together, inPlace, oldCopy, cache }: Pick<SplitPlan, 'together' | 'inPlace' | 'oldCopy' | 'cache'>,
): Promise<void> {
  if (together) await tryKind(key, type, 'in place', cache);
  if (!inPlace) await tryKind(key, type, oldCopy === 'free' ? 'freeing' : 'keeping', cache);
}

/** Runs a trial of one kind, unless this client has a recent one whose outcome it can use. */
async function tryKind(key: StoredKey, type: CollectionType, kind: Kind, cache: boolean): Promise<void> {
  const { isAssumed, byKind } = trialsOf(key.connection);
  if (isAssumed) return;
  const id = `${type.name} ${kind}`;
  let trial = byKind.get(id);
  if (!trial || performance.now() >= trial.until) {
    trial = startTrial(key, type, kind, cache);
    byKind.set(id, trial);
  }
  try {
    await trial.outcome;
  } catch (error) {
    byKind.delete(id);
    if (isTransient(error) || hasCode(error, 'UNSUPPORTED_SERVER')) throw error;
    const cause = neutralize(messageOf((error as Error).cause ?? error)).replace(/ script: .*/s, '');
    throw moveRefused(
      key,
      `this server refused a step of a trial move on a scratch key (${cause}). See docs/services.md.`,
    );
  }
}
