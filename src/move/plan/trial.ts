import { randomBytes } from 'node:crypto';
import { Collection } from '../../collections/collection';
import { hasCode, messageOf } from '../../errors';
import { freshGeneration } from '../../layout/manifest';
import { StoredKey } from '../../layout/stored-key';
import { Barrier } from '../../protocol/barrier';
import type { CollectionType } from '../../protocol/collection-types';
import { readRecord } from '../../protocol/progress-record';
import { beginRevert, publish } from '../../protocol/transitions';
import { tended } from '../../protocol/upkeep';
import type { Bytes } from '../../redis/bytes';
import { perClient } from '../../redis/client-state';
import type { Connection } from '../../redis/connection';
import { isTransient } from '../../redis/failures';
import { neutralize } from '../../redis/quoting';
import { cleanupStoredKey } from '../cleanup';
import { deleteStoredKey } from '../delete';
import { Runner } from '../runner/runner';
import { refusal } from './preflight';

const SCRATCH_TTL_MS = 600_000;
/** For how long a trial that went well spares a client's later moves another. */
const GOOD_FOR_MS = 600_000;

const ADD = { hash: 'HSET', set: 'SADD', zset: 'ZADD' } as const;

interface Trial {
  readonly outcome: Promise<void>;
  readonly until: number;
}

/** A client's last trial of each type. */
const trialsOf = perClient(() => new Map<string, Trial>());

/** For tests that step through a move, and must not meet the trial's steps first. */
export function assumeTried(connection: Connection): void {
  for (const type of Object.keys(ADD)) {
    trialsOf(connection).set(type, { outcome: Promise.resolve(), until: Infinity });
  }
}

async function driveToRest(key: StoredKey): Promise<void> {
  // Waiting for replicas at each step would take seconds on some servers, so a trial tries that only once, at its end.
  const runner = new Runner(key, { allowDirectCalls: true, ignoreReplicas: true, ignoreHealth: true });
  await runner.drive(({ manifest }) =>
    Promise.resolve(manifest.phase === 'rest' ? { result: undefined } : 'advance'),
  );
}

/** Makes a key of one element, and takes every kind of step of a move on it, with a client's write in between. */
async function moveAndAbort(key: StoredKey, type: CollectionType, cache: boolean): Promise<void> {
  const { connection, name } = key;
  const collection = new Collection(connection, name, type);
  const write = (field: Bytes): Promise<unknown> => {
    const args = type.name === 'set' ? [field] : [field, field];
    return collection.run('grow', (placement) =>
      placement.apply({ name: ADD[type.name], effect: 'grow' }, [field], args),
    );
  };
  await write('1' as Bytes);
  await connection.call('PEXPIRE', name, SCRATCH_TTL_MS);
  for (const ending of ['abort', 'commit']) {
    const target = freshGeneration(2);
    await publish(await tended(key), null, { type, target, cache });
    await write('2' as Bytes);
    await readRecord(key, target.id);
    const layout = await tended(key);
    if (ending === 'abort' && layout.manifest.phase === 'copying') await beginRevert(layout, layout.manifest);
    await driveToRest(key);
  }
  await cleanupStoredKey(key);
  const barrier = new Barrier(key);
  await barrier.after(() => collection.length()).finally(() => barrier.close());
}

function startTrial(beside: StoredKey, type: CollectionType, cache: boolean): Trial {
  const name = beside.names.companion(`trial.${randomBytes(4).toString('hex')}`);
  const scratch = new StoredKey(beside.connection, name);
  // The scratch key has a TTL, so the collector frees what a failed purge leaves.
  const purge = (): Promise<unknown> => deleteStoredKey(scratch, { purge: true }).catch(() => undefined);
  return {
    outcome: moveAndAbort(scratch, type, cache).finally(purge),
    until: performance.now() + GOOD_FOR_MS,
  };
}

/**
 * Takes a scratch key beside `key` through a move that is aborted and one that ends, since a server may refuse a step
 * that no question reveals. One trial serves a client's moves for a while.
 */
export async function tryOnScratchKey(key: StoredKey, type: CollectionType, cache: boolean): Promise<void> {
  const trials = trialsOf(key.connection);
  let trial = trials.get(type.name);
  if (!trial || performance.now() >= trial.until) {
    trial = startTrial(key, type, cache);
    trials.set(type.name, trial);
  }
  try {
    await trial.outcome;
  } catch (error) {
    trials.delete(type.name);
    if (isTransient(error) || hasCode(error, 'UNSUPPORTED_SERVER')) throw error;
    const cause = neutralize(messageOf((error as Error).cause ?? error)).replace(/ script: .*/s, '');
    throw refusal(
      key,
      `this server refused a step of a trial move on a scratch key (${cause}). See docs/services.md.`,
    );
  }
}
