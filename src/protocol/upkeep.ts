import { restsOnPlain } from '../layout/manifest';
import type { Layout, LoadOptions, StoredKey } from '../layout/stored-key';
import { unlessLocked } from '../pacing/lock';
import { bury } from './burial';
import { openGates } from './gates';
import { holdHorizon, mayHaveLostShards, outlivesShards, upgradeDeadline } from './old-expiry';
import { beginDeletion, finishSwitch } from './switching';

type Chore = (layout: Layout) => Promise<unknown>;

function choreOf(layout: Layout): Chore | undefined {
  const { unfinished, manifest } = layout;
  if (unfinished?.phase === 'switching') return () => finishSwitch(layout, unfinished);
  if (unfinished) return () => bury(layout, unfinished);
  const { at, isApplied } = manifest.horizon;
  if (restsOnPlain(manifest) || (isApplied && typeof at !== 'number')) return undefined;
  if (manifest.format === 1) return upgradeDeadline;
  const step = typeof at === 'number' ? holdHorizon : openGates;
  return async () => ((await mayHaveLostShards(layout)) ? beginDeletion(layout) : step(layout));
}

/** Calls would be right without it. */
function canWait(layout: Layout): boolean {
  const { unfinished, manifest } = layout;
  if (unfinished) return unfinished.phase !== 'switching';
  return manifest.format > 1 && !outlivesShards(layout);
}

/**
 * Finishes whatever a raw command, an expiry or a killed process has left to do, and resolves to the layout after that.
 * A lazy caller goes on without what can wait, if another is at it or if it fails.
 */
export async function tend(found: Layout, isLazy = false): Promise<Layout> {
  const { key } = found;
  for (let layout = found; ; layout = await key.load()) {
    if (!choreOf(layout)) return layout;
    const work = unlessLocked(key.connection, key.names.companion('upkeep'), async () => {
      for (let now = await key.load(), chore; ; now = await key.load()) {
        if (!(chore = choreOf(now))) return now;
        await chore(now);
      }
    });
    if (isLazy && canWait(layout)) return (await work.catch(() => undefined)) ?? layout;
    const result = await work;
    if (result) return result;
  }
}

/** Loads a layout, and tends it. */
export async function tended(
  key: StoredKey,
  options: LoadOptions & { isLazy?: boolean } = {},
): Promise<Layout> {
  return tend(await key.load(options), options.isLazy);
}
