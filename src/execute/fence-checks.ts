import { peekLayout, reloadLayout } from '../collections/layout-cache';
import { decodeManifest, restsOnPlain, type StoredManifest } from '../layout/manifest';
import { KEY_FENCE } from '../layout/manifest-scripts';
import { KeyNames } from '../layout/names';
import { BATCH_ELEMENTS, inBatchesByCount } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { fanOutOver } from '../redis/fan-out';
import { defineScript } from '../redis/script';
import { slotOf } from '../redis/slots';

// Cheap ways to learn whether keys that are taken to be plain are sharded. Each sends all its commands before it
// returns, so they go ahead of whatever the caller sends next.

/**
 * Reads the manifests that fences hold.
 * KEYS: 1 and up, the user's keys.  Reply: for each, the manifest in its fence, or nil if it is no fence.
 */
const readFences = defineScript(
  'reads',
  `${KEY_FENCE}
local manifests = {}
for i, key in ipairs(KEYS) do manifests[i] = typeOf(key) == 'string' and manifestInFence(key) end
return manifests`,
);

type Found = (Bytes | null)[];

function readInBatches(
  connection: Connection,
  keys: readonly Bytes[],
  read: (batch: readonly Bytes[], slot: number) => Promise<Found>,
): Promise<Found> {
  const slotFor = (key: Bytes): number => (connection.isCluster ? slotOf(key) : 0);
  if (keys.length === 1) return read(keys, slotFor(keys[0]!));
  const batchSize = connection.obeysSlots ? 1 : BATCH_ELEMENTS;
  const batches = inBatchesByCount(keys, batchSize);
  return Promise.all(batches.map((batch) => read(batch, slotFor(batch[0]!)))).then(
    (found) => found.flat(),
    (error: unknown) => {
      connection.learnsOfSlots(error);
      throw error;
    },
  );
}

/**
 * Each key's stored manifest, or null. This is cheaper than `manifestsInFences` but not exact, since a key that was
 * once sharded may still have a manifest.
 */
export function manifestsBeside(connection: Connection, keys: readonly Bytes[]): Promise<Found> {
  return readInBatches(connection, keys, (batch, slot) => {
    const names = batch.map((key) => new KeyNames(key).manifest);
    return connection.send(slot, 'MGET', names);
  });
}

/** The manifest in each key's fence, or null. This is exact: only a key that is a fence right now gives one. */
export function manifestsInFences(connection: Connection, keys: readonly Bytes[]): Promise<Found> {
  return readInBatches(connection, keys, (batch, slot) => connection.run(readFences, slot, [...batch]));
}

/** Makes the client's cache right about each key. That takes one round trip, unless a key is newly found sharded. */
export async function confirmLayouts(connection: Connection, keys: readonly Bytes[]): Promise<void> {
  const reloadAll = (names: readonly Bytes[]): Promise<unknown> =>
    fanOutOver(names, (key) => reloadLayout(connection, key), BATCH_ELEMENTS);
  const plain: Bytes[] = [];
  const others: Bytes[] = [];
  for (const key of keys) {
    if (peekLayout(connection, key) === null) plain.push(key);
    else others.push(key);
  }
  const [manifests] = await Promise.all([manifestsBeside(connection, plain), reloadAll(others)]);
  await reloadAll(plain.filter((key, at) => liveManifestIn(manifests[at]!, key)));
}

/**
 * Decodes a stored manifest. Undefined if there is none, or it says that the key is plain. It throws for a manifest
 * that a later release wrote.
 */
export function liveManifestIn(stored: Bytes | null, key: Bytes): StoredManifest | undefined {
  const manifest = stored === null ? undefined : decodeManifest(stored, key);
  return manifest && !restsOnPlain(manifest) ? manifest : undefined;
}
