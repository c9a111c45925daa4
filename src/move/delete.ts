import { onlyKnownOptions } from '../arguments';
import { removeKey } from '../collections/life';
import { LiveKey } from '../collections/live-key';
import { hasCode } from '../errors';
import {
  allGenerations,
  decodeManifest,
  type Generation,
  restsOnPlain,
  type StoredManifest,
} from '../layout/manifest';
import type { StoredKey } from '../layout/stored-key';
import { checkPaceOptions, Pacer, stopOn } from '../pacing/pacer';
import { listerOf } from '../protocol/collector/collector';
import type { Subject } from '../protocol/collector/entries';
import { indexOf } from '../protocol/collector/key-index';
import { leftoversOf, lifeOf } from '../protocol/listing';
import { STEPS_IN_FLIGHT } from '../protocol/transitions';
import { tended } from '../protocol/upkeep';
import { type Bytes, toName } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import { fanOut } from '../redis/fan-out';
import { structureOf } from '../structures/structure-of';
import { abortStoredKey } from './abort';
import { cleanupStoredKey, dataKeysOf } from './cleanup';
import { deleteInBatches } from './batched-deletion';
import { onKey } from './on-key';

export interface DeleteOptions {
  /** Also remove the manifest and the fences, which would otherwise expire. It works on a damaged key too. */
  purge?: boolean;
  /** Remove elements in small, paced batches, for servers on which UNLINK itself is slow. */
  batches?: boolean;
  /** Elements a second. Implies `batches`. */
  rate?: number;
  signal?: AbortSignal;
}

export interface DeleteResult {
  key: string | Buffer;
  /** False if there was no such key. */
  deleted: boolean;
}

/** Empties one Redis key in paced batches. It is undefined for a deletion that goes by UNLINK alone. */
type Emptier = (name: Bytes) => Promise<void>;

/** Removes a key of any type or layout, with its old copies, without blocking the server. */
export function deleteKey(
  client: RedisClient,
  key: string | Buffer,
  options: DeleteOptions = {},
): Promise<DeleteResult> {
  return onKey(client, key, async (stored) => {
    onlyKnownOptions('deleteKey', options, ['purge', 'batches', 'rate', 'signal']);
    checkPaceOptions(options);
    return { key: toName(stored.name), deleted: await deleteStoredKey(stored, options) };
  });
}

export async function deleteStoredKey(
  key: StoredKey,
  { purge, batches, rate, signal }: DeleteOptions,
): Promise<boolean> {
  const pacer = new Pacer(key.connection, { rate, ignoreMemory: true });
  const checkpoint = stopOn(signal, `${key.label} is partly deleted; run the same command again.`);
  const emptyInBatches: Emptier | undefined =
    batches || rate !== undefined
      ? (name) => deleteInBatches(key.connection, name, pacer, checkpoint)
      : undefined;

  const { stored, inFence, keyType } = await key.snapshot();
  const manifestText = stored ?? inFence;
  if (manifestText === null) return deleteUnsharded(key, emptyInBatches, { purge });
  // A purge has to work on a damaged key too, so it asks nothing of the protocol.
  if (purge) await purgeSharded(key, decodeManifest(manifestText, key.name), emptyInBatches);
  else await deleteSharded(key, emptyInBatches);
  return purge || keyType !== 'none';
}

/** Deletes a plain key, or a counter, chunked string or split object with all its pieces. Resolves to whether it existed. */
async function deleteUnsharded(
  key: StoredKey,
  emptyInBatches: Emptier | undefined,
  { purge }: Pick<DeleteOptions, 'purge'> = {},
): Promise<boolean> {
  const { connection } = key;
  const structure = await structureOf(key);
  const names = structure ? [...structure.keys] : [key.name];
  if (purge) names.push(...(structure?.layoutKeys ?? []));
  let existed = false;
  for (const name of names) {
    existed ||= Number(await connection.call('EXISTS', name)) === 1;
    await emptyInBatches?.(name);
    await connection.call('UNLINK', name);
  }
  // Even a plain key may be in the collector's index: a move that could not start has listed it, and left no manifest.
  if (purge) await unlist(key, [structure?.subject ?? lifeOf(key)]);
  else if (structure) await listerOf(connection).noteGone(structure.subject);
  return existed;
}

async function unlist({ connection }: StoredKey, subjects: Subject[]): Promise<void> {
  for (const subject of subjects) await indexOf(connection).remove(subject);
}

async function emptyGenerations(
  key: StoredKey,
  generations: readonly Generation[],
  emptyInBatches: Emptier,
): Promise<void> {
  for (const generation of generations) {
    for (const name of dataKeysOf(key, generation)) await emptyInBatches(name);
  }
}

async function deleteSharded(key: StoredKey, emptyInBatches: Emptier | undefined): Promise<void> {
  if (emptyInBatches) {
    // A move is aborted first, since it would take the vanishing elements for a fault.
    await abortStoredKey(key, {}).catch((error: unknown) => {
      if (!hasCode(error, 'MOVE_REFUSED')) throw error;
    });
    const { manifest } = await tended(key);
    await emptyGenerations(key, allGenerations(manifest), emptyInBatches);
  }
  const { manifest } = await tended(key);
  if (restsOnPlain(manifest)) await deleteUnsharded(key, emptyInBatches);
  else await removeKey(new LiveKey(key.connection, key.name));
  await cleanupStoredKey(key);
}

/** The manifest goes last, so that a killed purge can be run again. */
async function purgeSharded(
  key: StoredKey,
  manifest: StoredManifest | undefined,
  emptyInBatches: Emptier | undefined,
): Promise<void> {
  const { connection, names } = key;
  const generations = manifest ? allGenerations(manifest) : [];
  if (emptyInBatches) await emptyGenerations(key, generations, emptyInBatches);
  // These have no data left, but their fences and gates may not have expired yet.
  const emptied = manifest ? [...manifest.cleaned, ...manifest.ended] : [];
  for (const generation of [...generations, ...emptied]) {
    const unlink = (shard: number): Promise<unknown> => {
      const { slot, data, gate, frozen, touched, count } = names.shardKeys(generation, shard);
      return connection.send(slot, 'UNLINK', [data, gate, frozen, touched, count]);
    };
    await fanOut(generation.shards, unlink, STEPS_IN_FLIGHT);
  }
  await emptyInBatches?.(key.name);
  await connection.send(names.slot, 'UNLINK', [key.name, names.progress, names.refused, names.manifest]);
  await unlist(key, [lifeOf(key), leftoversOf(key)]);
}
