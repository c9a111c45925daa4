import { restsOnPlain } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { isRefusal } from '../protocol/move';
import { recoverLostSwitch } from '../protocol/switching';
import { reloadLayout } from './layout-cache';

/**
 * Keeps a refused call from being retried for ever. `refused` is the layout that the call went by, and `layout` is the
 * one that was loaded afterwards. If they differ, it resolves to false, and the call can simply try again.
 *
 * If they are the same, a failover has lost a change of the manifest. A lost deletion or rename is recovered, and it
 * resolves to true. For any other loss it rejects with LAYOUT_DAMAGED.
 */
export async function recoverIfUnchanged(layout: Layout, refused: Layout | null): Promise<boolean> {
  if (restsOnPlain(layout.manifest) || layout.stored !== refused?.stored) return false;
  if (await recoverLostSwitch(layout)) return true;
  throw layout.key.damaged('its shards are ahead of its manifest, as after a failover');
}

/** Resolves to what `look` finds, or to undefined if the shards refuse it and the caller should load the layout again. */
export async function unlessRefused<Found>(layout: Layout, look: Promise<Found>): Promise<Found | undefined> {
  try {
    return await look;
  } catch (error) {
    if (!isRefusal(error)) throw error;
  }
  await recoverIfUnchanged(await reloadLayout(layout.key.connection, layout.key.name), layout);
  return undefined;
}
