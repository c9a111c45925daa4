import { amend, awaitsReplicas, generationsInUse, restsOnPlain } from '../layout/manifest';
import { DAY_MS } from '../layout/manifest-scripts';
import { type Layout, namesNothing, StoredKey } from '../layout/stored-key';
import { type Entry, nextLook } from '../protocol/collector/entries';
import { indexOf } from '../protocol/collector/key-index';
import { type AfterBarrier, defineKeeper, LINGER_MS, type Verdict } from '../protocol/collector/looks';
import { confirmLeftovers } from '../protocol/leftovers';
import { COLLECTION, LEFTOVERS, leftoversOf, whenLeftoversAreDue } from '../protocol/listing';
import { isRefusal } from '../protocol/move';
import { dropping } from '../protocol/switching';
import { tend, tended } from '../protocol/upkeep';
import type { Connection } from '../redis/connection';
import { defineScript } from '../redis/script';
import { deleteIfEmpty } from './emptiness';
import { placementOf } from './placement-of';

// The collector's look at a hash, set or sorted set.

/** KEYS: 1 the user's key, 2 its manifest.  ARGV: 1 the manifest as read. */
const expireManifest = defineScript(
  'frees',
  `if redis.call('GET', KEYS[2]) == ARGV[1] then redis.call('PEXPIRE', KEYS[2], ${LINGER_MS}, 'LT') end`,
);

/** Gives up what a raw DEL left once its day has passed, and the old copies of a plain key that is gone. */
async function dropWhatIsDue(layout: Layout, now: number): Promise<Layout> {
  const { key, manifest, keyType } = layout;
  const { remains, retired } = manifest;
  if (remains && remains.freeAt === undefined) {
    await key.swap(
      layout,
      amend(manifest, { remains: { ...remains, freeAt: remains.until ?? now + DAY_MS } }),
    );
  } else if (remains && remains.freeAt! <= now) {
    const dropped = dropping(manifest, generationsInUse(remains.phase));
    await key.swap(layout, amend(manifest, { remains: null, dropped }));
  } else if (keyType === 'none' && retired.length > 0) {
    await key.swap(layout, amend(manifest, { retired: [], dropped: dropping(manifest, retired) }));
  } else return layout;
  return dropWhatIsDue(await tended(key), now);
}

async function isEmptyAtRest(layout: Layout): Promise<boolean> {
  if (layout.manifest.phase !== 'rest' || restsOnPlain(layout.manifest)) return false;
  try {
    return await placementOf(layout).isEmpty();
  } catch (error) {
    if (isRefusal(error)) return false;
    throw error;
  }
}

/** A client that uses the key lists it again each hour, so an entry that still says 'empty' is that of an idle key. */
async function verdictOnLife(layout: Layout, entry: Entry, now: number): Promise<Verdict> {
  const { key, manifest, ttl } = layout;
  const leftoversDue = whenLeftoversAreDue(layout);
  if (leftoversDue) await indexOf(key.connection).put(leftoversOf(key), leftoversDue);
  if (namesNothing(manifest)) return 'not found';
  if (restsOnPlain(manifest) && manifest.retired.length === 0) return { at: now + DAY_MS, reason: 'gone' };
  if (ttl || !(await isEmptyAtRest(layout))) return nextLook(ttl?.deadline ?? null, now);
  if (entry.reason !== 'empty') return { at: now + DAY_MS, reason: 'empty' };
  await deleteIfEmpty(key);
  return { at: now + LINGER_MS, reason: 'gone' };
}

async function look(connection: Connection, entry: Entry, now: number): Promise<Verdict | AfterBarrier> {
  const key = new StoredKey(connection, entry.key);
  const found = await key.load();
  const conclude = async (layout: Layout): Promise<Verdict> => {
    if (found.unfinished && namesNothing(layout.manifest)) {
      // No client noticed its end, so none needs a day in which to make it again as it was.
      await key.run(expireManifest, [layout.stored]);
      return 'freed';
    }
    if (entry.kind === LEFTOVERS) return whenLeftoversAreDue(layout) ?? 'freed';
    return verdictOnLife(layout, entry, now);
  };
  const layout = await dropWhatIsDue(await tend(found), now);
  if (!awaitsReplicas(layout.manifest)) return conclude(layout);
  return async () => conclude(await confirmLeftovers(layout));
}

defineKeeper(COLLECTION, look);
defineKeeper(LEFTOVERS, look);
