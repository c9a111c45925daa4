import { restsOnPlain } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { isRefusal } from '../protocol/move';
import { recoverLostSwitch } from '../protocol/switching';
import { reloadLayout } from './layout-cache';

/**
 * Takes the layout that was loaded after shards refused a call which went by `refused`. If the two are the same, trying
 * again would never end: a failover has lost a change of the manifest. A lost switch is then recovered, and it resolves
 * to true. Any other loss rejects.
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
