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
const GOOD_FOR_MS = 600_000;

const ADD = { hash: 'HSET', set: 'SADD', zset: 'ZADD' } as const;

const trialsOf = perClient(() => new Map<string, { outcome: Promise<void>; until: number }>());

/** For tests that step through a move, and must not meet the trial's steps first. */
export function assumeTried(connection: Connection): void {
  for (const type of Object.keys(ADD)) {
    trialsOf(connection).set(type, { outcome: Promise.resolve(), until: Infinity });
  }
}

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
  for (const isAborted of [true, false]) {
    const target = freshGeneration(2);
    await publish(await tended(key), null, { type, target, cache });
    await write('2' as Bytes);
    await readRecord(key, target.id);
    const layout = await tended(key);
    if (isAborted && layout.manifest.phase === 'copying') await beginRevert(layout, layout.manifest);
    // Waiting for replicas at each step would take seconds on some servers, so that is tried once, below.
    await new Runner(key, { allowDirectCalls: true, ignoreReplicas: true, ignoreHealth: true }).drive(
      ({ manifest }) => Promise.resolve(manifest.phase === 'rest' ? { result: undefined } : 'advance'),
    );
  }
  await cleanupStoredKey(key);
  const barrier = new Barrier(key);
  await barrier.after(() => collection.length()).finally(() => barrier.close());
}

/**
 * Takes a scratch key beside `key` through a move that is aborted and one that ends, since a server may refuse a step
 * that no question reveals. One trial serves a client's moves for a while.
 */
export async function tryOnScratchKey(key: StoredKey, type: CollectionType, cache: boolean): Promise<void> {
  const trials = trialsOf(key.connection);
  if (!(performance.now() < (trials.get(type.name)?.until ?? 0))) {
    const scratch = new StoredKey(
      key.connection,
      key.names.companion(`trial.${randomBytes(4).toString('hex')}`),
    );
    // The scratch key has a TTL, so the collector frees what a failed purge leaves.
    const outcome = moveAndAbort(scratch, type, cache).finally(() =>
      deleteStoredKey(scratch, { purge: true }).catch(() => undefined),
    );
    trials.set(type.name, { outcome, until: performance.now() + GOOD_FOR_MS });
  }
  try {
    await trials.get(type.name)!.outcome;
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
