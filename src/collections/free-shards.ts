import { amend, generationsInUse, type Manifest, type StoredManifest } from '../layout/manifest';
import type { StoredKey } from '../layout/stored-key';
import { collectorOf } from '../protocol/collector/collector';
import { leftoversOf } from '../protocol/listing';
import { beginDeletion } from '../protocol/switching';
import { reloadLayout } from './layout-cache';

/**
 * Frees the shards of a key whose fence was deleted or replaced on purpose. `ended` is the manifest that the fence had.
 *
 * Another client may have noticed the missing fence first. That client takes it for a raw DEL, which could be a
 * mistake, and keeps the shards as remains. Those are freed too.
 */
export async function freeShards(key: StoredKey, ended: StoredManifest): Promise<void> {
  const endedIds = new Set(generationsInUse(ended as Manifest).map(({ id }) => id));
  // A step fails if another client has changed the manifest since it was read. Then it is read again.
  let isDone = false;
  while (!isDone) {
    const layout = await key.load();
    const { unfinished, manifest } = layout;
    const kept = manifest.remains ? generationsInUse(manifest.remains.phase) : [];
    if (unfinished && unfinished.phase !== 'switching') {
      isDone = await beginDeletion({ ...layout, manifest: unfinished });
    } else if (!unfinished && kept.some(({ id }) => endedIds.has(id))) {
      const freeAtOnce = { remains: { ...manifest.remains!, freeAt: 0 } };
      isDone = await key.swap(layout, amend(manifest, freeAtOnce));
      if (isDone) collectorOf(key.connection).collectSoon(leftoversOf(key));
    } else {
      isDone = true;
    }
  }
  await reloadLayout(key.connection, key.name);
}
