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
import { type Bytes, toName } from '../redis/bytes';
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

/**
 * Makes a key's fence and its manifest agree. A key that is plain by that manifest loses its fence.
 * KEYS: 1 the user's key, 2 its manifest.  ARGV: 1 the manifest as read, 2 the one to store, 3 '1' to keep the key fenced.
 * Reply: 0 if the manifest has changed or the fence is gone, otherwise 1.
 */
const rewriteManifest = defineScript(
  'frees',
  KEY_FENCE,
  `local key, manifest = KEYS[1], KEYS[2]
local expected, replacement, staysFenced = ARGV[1], ARGV[2], ARGV[3] == '1'
if (redis.call('GET', manifest) or '') ~= expected or not manifestInFence(key) then return 0 end
if staysFenced then redis.call('SET', key, KEY_FENCE .. replacement, 'KEEPTTL') else redis.call('DEL', key) end
redis.call('SET', manifest, replacement)
return 1`,
);

interface Finding extends Diagnosis {
  /** The arguments of `rewriteManifest`, if the fence and the manifest disagree. */
  rewriteArgs?: Arg[];
  /** Some shards are missing, and no repair can bring their elements back. */
  hasLostShards?: boolean;
}

/** A sharded key's manifest is stored twice: in a key of its own, and in the fence. This is one of the two. */
interface ManifestCopy {
  readonly text: Bytes;
  readonly manifest: StoredManifest;
}

/** Undefined if the text is missing or not readable. */
function readCopy(key: StoredKey, text: Bytes | null): ManifestCopy | undefined {
  if (text === null) return undefined;
  const manifest = decodeManifest(text, key.name);
  return manifest && { text, manifest };
}

/** Which manifest a repair keeps, given at least one. The newer wins, unless the key was renamed away and back. */
function manifestToKeep(own: ManifestCopy | undefined, inFence: ManifestCopy | undefined): ManifestCopy {
  if (!own || !inFence) return (own ?? inFence)!;
  const { remains } = own.manifest;
  if (remains && restsOnPlain(own.manifest)) {
    const manifest = revise(own.manifest, remains.phase, onComeback(own.manifest, remains));
    return { text: encodeManifest(manifest), manifest };
  }
  return own.manifest.revision >= inFence.manifest.revision ? own : inFence;
}

function noDamage(key: StoredKey): Finding {
  return { key: toName(key.name), damage: null, needsChoice: false };
}

function shardsLost(key: StoredKey, damage: string): Finding {
  return { key: toName(key.name), damage, needsChoice: true, hasLostShards: true };
}

async function examine(key: StoredKey): Promise<Finding> {
  const { stored, inFence, keyType } = await key.snapshot();
  if (stored === null && keyType === 'none') throw missingKey(key);
  const ownCopy = readCopy(key, stored);
  const fenceCopy = readCopy(key, inFence);
  const hasAnyCopy = stored !== null || inFence !== null;
  if (hasAnyCopy && !ownCopy && !fenceCopy) {
    throw new KeyshardError(
      'LAYOUT_DAMAGED',
      `${key.label} has no readable manifest left. Restore it from a backup; see docs/format.md.`,
    );
  }
  if (inFence === null || inFence === stored) return examineShards(key);

  const { text, manifest } = manifestToKeep(ownCopy, fenceCopy);
  const isUnreadable = stored !== null && !ownCopy;
  const damage = isUnreadable ? 'its manifest is not readable' : findDamage({ stored, inFence }, manifest)!;
  const staysFenced = !restsOnPlain(manifest);
  const rewriteArgs: Arg[] = [stored ?? '', text, Number(staysFenced)];
  const loss = await lossBesideFence(key, manifest, { hasManifest: stored !== null });
  return loss ? { ...shardsLost(key, loss), rewriteArgs } : { ...noDamage(key), damage, rewriteArgs };
}

/** For a key whose manifest is in order: looks for damage to what the manifest names. */
async function examineShards(key: StoredKey): Promise<Finding> {
  const sound = noDamage(key);
  const layout = await key.load();
  const { manifest, unfinished } = layout;
  const restingHome = !unfinished && manifest.phase === 'rest' ? manifest.home : null;
  if (restingHome && (await anyShardFenced(key, restingHome))) return { ...sound, damage: FENCED_SHARDS };
  const loss = await findMissingShards(layout);
  if (loss) return shardsLost(key, loss);
  const isRestorable = (unfinished && unfinished.phase !== 'switching') || (await hasRemains(key, manifest));
  if (isRestorable) return { ...sound, damage: DELETED, needsChoice: true };
  // No repair can bring back a piece of a counter, a chunked string or a split object.
  if (restsOnPlain(manifest)) await assertStructureWhole(key);
  const evicted = await countEvictedShards(layout);
  return evicted > 0 ? { ...sound, missingShards: evicted } : sound;
}

async function hasSignOfShard(key: StoredKey, generation: Generation): Promise<boolean> {
  const keysFound = await fanOut(generation.shards, (shard) => {
    const { slot, data, gate } = key.names.shardKeys(generation, shard);
    return key.connection.send<number>(slot, 'EXISTS', [data, gate]);
  });
  return keysFound.some((count) => Number(count) > 0);
}

/** Describes the shards that `manifest` names and that are missing, if any are. */
async function lossBesideFence(
  key: StoredKey,
  manifest: StoredManifest,
  { hasManifest }: { hasManifest: boolean },
): Promise<string | undefined> {
  const generations = manifest.phase === 'switching' ? [] : generationsInUse(manifest);
  const [home] = generations;
  if (!home) return undefined;
  // A move in place may have emptied its source already.
  const isAnyHere = await fanOutOver(generations, (generation) => hasSignOfShard(key, generation));
  // A fence with no manifest and no sign of a shard was copied here by itself, as by DUMP or MIGRATE.
  const isAlone = !hasManifest && !isAnyHere.includes(true);
  const missing = isAlone ? [...Array(home.shards).keys()] : await missingShards(key, manifest);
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

/**
 * Mends shards that are fenced for a step which a failover then lost. A lost deletion or rename is undone. The shards
 * that a lost move froze are valid sources, so a new move to the same count takes the data out of them.
 */
async function redoLostStep(key: StoredKey, observers: Observers): Promise<void> {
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
      target: freshGeneration(shards, manifest.home!),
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

async function repairStoredKey(
  key: StoredKey,
  { choice, ...observers }: RepairOptions,
): Promise<RepairResult> {
  if (choice !== undefined && choice !== 'restore' && choice !== 'accept-delete') {
    throw invalidArgument(`choice must be 'restore' or 'accept-delete'.`);
  }
  const { rewriteArgs, hasLostShards, ...diagnosis } = await examine(key);
  if (diagnosis.damage === null) return diagnosis;
  if (diagnosis.damage === FENCED_SHARDS) {
    await redoLostStep(key, observers);
    return diagnosis;
  }
  if (hasLostShards && choice !== 'accept-delete') throw lostShards(key, diagnosis.damage);
  if (rewriteArgs) {
    const isRewritten = Number(await key.run(rewriteManifest, rewriteArgs)) !== 0;
    if (!isRewritten) return repairStoredKey(key, { choice, ...observers });
  }
  if (hasLostShards) {
    await acceptLostShards(key);
    return diagnosis;
  }
  if (rewriteArgs) {
    await tended(key);
    return diagnosis;
  }

  // The only damage left is that of a raw DEL.
  if (!choice) {
    throw invalidArgument(
      `${key.label}: ${diagnosis.damage}. Pass --restore to bring it back, or --accept-delete to let it go.`,
    );
  }
  if (choice === 'accept-delete') {
    await retireRemains(key);
    return diagnosis;
  }
  const aside = await restoreRemains(key);
  return aside === undefined ? diagnosis : { ...diagnosis, setAside: toName(aside) };
}
