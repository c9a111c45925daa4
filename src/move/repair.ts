import { invalidArgument } from '../arguments';
import { KeyshardError } from '../errors';
import {
  decodeManifest,
  destination,
  encodeManifest,
  freshGeneration,
  type Generation,
  generationsInUse,
  restsOnPlain,
  revise,
  type StoredManifest,
} from '../layout/manifest';
import { KEY_FENCE } from '../layout/manifest-scripts';
import { findDamage, type StoredKey } from '../layout/stored-key';
import { liveMark, markGate } from '../protocol/gates';
import {
  countEvictedShards,
  describeMissing,
  findMissingShards,
  lostShards,
  missingShards,
} from '../protocol/missing-shards';
import { onComeback, recoverLostSwitch } from '../protocol/switching';
import { publish } from '../protocol/transitions';
import { tended } from '../protocol/upkeep';
import { toName } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Arg } from '../redis/command';
import { fanOut, fanOutOver } from '../redis/fan-out';
import { defineScript } from '../redis/script';
import { assertStructureWhole } from '../structures/structure-of';
import { onKey } from './on-key';
import { missingKey, typeOfLayout } from './plan/plan';
import { hasRemains, restoreRemains, retireRemains } from './remains';
import type { Observers } from './runner/supervisor';
import { Split } from './split';

export interface Diagnosis {
  key: string | Buffer;
  /** Null if there is nothing to repair. */
  damage: string | null;
  /** The key, or some of its shards, are gone, and only an operator can say whether to accept that. */
  needsChoice: boolean;
  /** Only for a cache that has lost shards. Redis may evict them, so that is no damage. */
  missingShards?: number;
}

export interface RepairOptions extends Observers {
  /** `restore` brings back the shards' data. `accept-delete` keeps what the key is now, without what was deleted. */
  choice?: 'restore' | 'accept-delete';
}

export interface RepairResult extends Diagnosis {
  /** Where `restore` put what had been written to the key since. */
  setAside?: string | Buffer;
}

const FENCED_SHARDS = 'shards are fenced for a move, a deletion or a rename that a failover lost';
const DELETED = 'a raw command deleted or replaced it, or it expired, and its shards are still there';

/** KEYS: user key, manifest.  ARGV: the manifest as read, the one to store, '1' to fence the key.  Reply: 0 if it has changed. */
const rewrite = defineScript(
  'frees',
  KEY_FENCE,
  `if (redis.call('GET', KEYS[2]) or '') ~= ARGV[1] or not manifestInFence(KEYS[1]) then return 0 end
if ARGV[3] == '1' then redis.call('SET', KEYS[1], KEY_FENCE .. ARGV[2], 'KEEPTTL') else redis.call('DEL', KEYS[1]) end
redis.call('SET', KEYS[2], ARGV[2])
return 1`,
);

interface Finding extends Diagnosis {
  /** Only where the fence and the manifest disagree. */
  rewrite?: Arg[];
  /** No repair can bring their elements back. */
  hasLostShards?: boolean;
}

/** The newer of the two wins, unless the key was renamed away and back. */
function survivor(own: StoredManifest | undefined, copy: StoredManifest): StoredManifest {
  if (own?.remains && restsOnPlain(own)) return revise(own, own.remains.phase, onComeback(own, own.remains));
  return own && own.revision >= copy.revision ? own : copy;
}

async function examine(key: StoredKey): Promise<Finding> {
  const { stored, inFence, keyType } = await key.snapshot();
  if (stored === null && keyType === 'none') throw missingKey(key);
  const [own, copy] = [stored, inFence].map((text) =>
    text === null ? undefined : decodeManifest(text, key.name),
  );
  if (stored !== null && !own && !copy) {
    throw new KeyshardError(
      'LAYOUT_DAMAGED',
      `${key.label} has no readable manifest left. Restore it from a backup; see docs/format.md.`,
    );
  }
  const sound = { key: toName(key.name), damage: null, needsChoice: false };
  if (inFence !== null && inFence !== stored) {
    const next = copy ? survivor(own, copy) : own!;
    const text = next === copy ? inFence : next === own ? stored! : encodeManifest(next);
    const damage =
      own || stored === null ? findDamage({ stored, inFence }, next)! : 'its manifest is not readable';
    const rewrite: Arg[] = [stored ?? '', text, Number(!restsOnPlain(next))];
    const loss = await lossBesideFence(key, next, stored !== null);
    if (loss) return { ...sound, damage: loss, needsChoice: true, hasLostShards: true, rewrite };
    return { ...sound, damage, rewrite };
  }
  const layout = await key.load();
  const { manifest, unfinished } = layout;
  if (
    !unfinished &&
    manifest.phase === 'rest' &&
    manifest.home &&
    (await anyShardFenced(key, manifest.home))
  ) {
    return { ...sound, damage: FENCED_SHARDS };
  }
  const loss = await findMissingShards(layout);
  if (loss) return { ...sound, damage: loss, needsChoice: true, hasLostShards: true };
  const isRestorable = (unfinished && unfinished.phase !== 'switching') || (await hasRemains(key, manifest));
  if (isRestorable) return { ...sound, damage: DELETED, needsChoice: true };
  // No repair can bring back a piece of a counter, a chunked string or a split object.
  if (restsOnPlain(manifest)) await assertStructureWhole(key);
  const evicted = await countEvictedShards(layout);
  return evicted > 0 ? { ...sound, missingShards: evicted } : sound;
}

/** A fence with no manifest and no trace of a shard was copied here by itself, as by DUMP or MIGRATE. */
async function lossBesideFence(
  key: StoredKey,
  manifest: StoredManifest,
  hasManifest: boolean,
): Promise<string | undefined> {
  const home = manifest.phase === 'switching' ? null : (generationsInUse(manifest)[0] ?? null);
  if (!home) return undefined;
  const deliveries = await fanOut(home.shards, (shard) => {
    const { slot, data, gate } = key.names.shardKeys(home, shard);
    return key.connection.send<number>(slot, 'EXISTS', [data, gate]);
  });
  const isAlone = !hasManifest && deliveries.every((count) => Number(count) === 0);
  const missing = isAlone ? [...deliveries.keys()] : await missingShards(key, manifest);
  return missing.length > 0 ? describeMissing(key, home, missing) : undefined;
}

/** Gives each lost shard a gate again, so that it counts as empty. */
async function acceptLostShards(key: StoredKey): Promise<void> {
  const { manifest } = await tended(key);
  const missing = await missingShards(key, manifest);
  await fanOutOver(missing, (shard) => markGate(key, destination(manifest)!, shard, liveMark(manifest)));
}

async function anyShardFenced(key: StoredKey, home: Generation): Promise<boolean> {
  const types = await fanOut(home.shards, (shard) =>
    key.connection.call<string>('TYPE', key.names.shard(home, shard).data),
  );
  return types.includes('string');
}

/** A lost deletion or rename is undone. The shards that a lost move froze are valid sources, so a new move frees them. */
async function moveAgain(key: StoredKey, observers: Observers): Promise<void> {
  const layout = await tended(key);
  if (await recoverLostSwitch(layout)) {
    await tended(key);
    return;
  }
  const { manifest } = layout;
  const { shards } = destination(manifest)!;
  if (manifest.phase === 'rest') {
    await publish(layout, manifest.home, {
      type: typeOfLayout(layout),
      target: freshGeneration(shards),
      cache: manifest.cache,
    });
  }
  await new Split(key, { ...observers, shards }).run();
}

/** What is wrong with a key, if anything. Rejects with LAYOUT_DAMAGED if no repair can mend it. Writes nothing. */
export function diagnoseKey(client: RedisClient, key: string | Buffer): Promise<Diagnosis> {
  return onKey(client, key, async (stored) => {
    const { key, damage, needsChoice, missingShards } = await examine(stored);
    return { key, damage, needsChoice, ...(missingShards !== undefined && { missingShards }) };
  });
}

/** Mends a key whose manifest was removed, or undoes a raw DEL. It deletes no data. */
export function repairKey(
  client: RedisClient,
  key: string | Buffer,
  options: RepairOptions = {},
): Promise<RepairResult> {
  return onKey(client, key, (stored) => repairStoredKey(stored, options));
}

export async function repairStoredKey(
  key: StoredKey,
  { choice, ...observers }: RepairOptions,
): Promise<RepairResult> {
  if (choice !== undefined && choice !== 'restore' && choice !== 'accept-delete') {
    throw invalidArgument(`choice must be 'restore' or 'accept-delete'.`);
  }
  const { rewrite: args, hasLostShards, ...diagnosis } = await examine(key);
  if (diagnosis.damage === null) return diagnosis;
  if (diagnosis.damage === FENCED_SHARDS) return moveAgain(key, observers).then(() => diagnosis);
  if (hasLostShards && choice !== 'accept-delete') throw lostShards(key, diagnosis.damage);
  if (args && Number(await key.run(rewrite, args)) === 0) {
    return repairStoredKey(key, { choice, ...observers });
  }
  if (hasLostShards) return acceptLostShards(key).then(() => diagnosis);
  if (args) return tended(key).then(() => diagnosis);
  if (!choice) {
    throw invalidArgument(
      `${key.label}: ${diagnosis.damage}. Pass --restore to bring it back, or --accept-delete to let it go.`,
    );
  }
  if (choice === 'accept-delete') return retireRemains(key).then(() => diagnosis);
  const aside = await restoreRemains(key);
  return aside === undefined ? diagnosis : { ...diagnosis, setAside: toName(aside) };
}
