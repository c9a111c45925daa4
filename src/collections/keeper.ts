import { amend, awaitsReplicas, generationsInUse, type Manifest, restsOnPlain } from '../layout/manifest';
import { DAY_MS } from '../layout/manifest-scripts';
import { type Layout, namesNothing, StoredKey } from '../layout/stored-key';
import { type IndexEntry, nextLook } from '../protocol/collector/entries';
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

// The collector's keeper for hashes, sets and sorted sets. It looks at one key, and frees what is left of the key if
// the key has ended.

/**
 * Lets a manifest expire soon, unless it has changed.
 * KEYS: 1 the user's key, 2 its manifest.
 * ARGV: 1 the manifest as read.
 * Reply: nil.
 */
const expireManifest = defineScript(
  'frees',
  `if redis.call('GET', KEYS[2]) == ARGV[1] then redis.call('PEXPIRE', KEYS[2], ${LINGER_MS}, 'LT') end`,
);

/** The manifest after the next step towards dropping the key's remains or old copies. Undefined if no step is due. */
function withNextDropped({ manifest, keyType }: Layout, now: number): Manifest | undefined {
  const { remains, retired } = manifest;
  if (remains && remains.freeAt === undefined) {
    // An earlier release left these remains, and did not say when to free them.
    const freeAt = remains.until ?? now + DAY_MS;
    return amend(manifest, { remains: { ...remains, freeAt } });
  }
  if (remains && remains.freeAt! <= now) {
    const dropped = dropping(manifest, generationsInUse(remains.phase));
    return amend(manifest, { remains: null, dropped });
  }
  if (keyType === 'none' && retired.length > 0) {
    return amend(manifest, { retired: [], dropped: dropping(manifest, retired) });
  }
  return undefined;
}

/** Gives up what a raw DEL left once its day has passed, and the old copies of a plain key that is gone. */
async function dropWhatIsDue(layout: Layout, now: number): Promise<Layout> {
  const next = withNextDropped(layout, now);
  if (!next) return layout;
  await layout.key.swap(layout, next);
  return dropWhatIsDue(await tended(layout.key), now);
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

/**
 * Decides when to look at the key again, and deletes an idle key that is empty and has no TTL.
 *
 * The first look that finds such a key empty notes 'empty' in the index. A client that uses the key lists it again each
 * hour, which clears that note. So if the note is still there a day later, the key is idle.
 */
async function verdictOnLife(layout: Layout, entry: IndexEntry, now: number): Promise<Verdict> {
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

async function look(connection: Connection, entry: IndexEntry, now: number): Promise<Verdict | AfterBarrier> {
  const key = new StoredKey(connection, entry.key);
  const found = await key.load();
  const conclude = async (layout: Layout): Promise<Verdict> => {
    if (found.unfinished && namesNothing(layout.manifest)) {
      // A manifest normally stays for a day, so that a key in use comes back sharded. No client noticed that this key
      // had ended, so it was not in use, and its manifest can go soon.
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
