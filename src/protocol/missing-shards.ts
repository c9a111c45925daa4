import { KeyshardError } from '../errors';
import type { Generation, StoredManifest } from '../layout/manifest';
import type { Layout, StoredKey } from '../layout/stored-key';
import { formatCount } from '../quantities';
import type { Bytes } from '../redis/bytes';
import { fanOut, fanOutOver } from '../redis/fan-out';
import { quoted } from '../redis/quoting';

// Redis keeps no empty hash, so an empty shard has no key, just like a lost one. Only the empty one still has its gate.

/** The generation of a key at rest, if its gates can be relied on. They cannot while they are being made, or in a cache. */
function gatedHome(manifest: StoredManifest): Generation | undefined {
  if (manifest.phase !== 'rest' || manifest.cache || !manifest.horizon.isApplied) return undefined;
  return manifest.home ?? undefined;
}

/** Whether the manifest alone shows that every shard was given a gate. Earlier releases left some keys without. */
export function promisesGates(manifest: StoredManifest): boolean {
  const home = gatedHome(manifest);
  if (!home) return false;
  return home.gated || manifest.horizon.at !== null;
}

/** The numbers of the shards that are known to be lost. */
export async function missingShards(key: StoredKey, manifest: StoredManifest): Promise<number[]> {
  const home = gatedHome(manifest);
  if (!home) return [];
  const gates = await fanOut(home.shards, (shard) =>
    key.connection.call<Bytes[]>('HKEYS', key.names.shardKeys(home, shard).gate),
  );
  // A move gives every shard a gate with a state, so one such gate shows that all should have one.
  const hasMoved = gates.some((fields) => fields.includes('state' as Bytes));
  if (!hasMoved && !promisesGates(manifest)) return [];
  return [...gates.keys()].filter((shard) => gates[shard]!.length === 0);
}

/** How many shards of a cache at rest have neither data nor a gate. Redis may evict them, so that is no damage. */
export async function countEvictedShards({ key, manifest, unfinished }: Layout): Promise<number> {
  if (!manifest.cache || manifest.phase !== 'rest' || unfinished) return 0;
  const ungated = await missingShards(key, { ...manifest, cache: false });
  const found = await fanOutOver(ungated, (shard) =>
    key.connection.call('EXISTS', key.names.shard(manifest.home!, shard).data),
  );
  return found.filter((count) => Number(count) === 0).length;
}

/** Says which shards are missing, as part of a sentence. */
export function describeMissing(key: StoredKey, home: Generation, missing: number[]): string {
  if (missing.length === home.shards) return `none of its ${formatCount(home.shards)} shards is here`;
  const first = quoted(key.names.shard(home, missing[0]!).data);
  const count = `${formatCount(missing.length)} of its ${formatCount(home.shards)} shards`;
  return missing.length === 1 ? `${count} is missing, ${first}` : `${count} are missing, such as ${first}`;
}

export function lostShards(key: StoredKey, description: string): KeyshardError {
  return new KeyshardError(
    'LAYOUT_DAMAGED',
    `${key.label} is damaged: ${description}. Restore what is missing from a backup, or go on without it by ${key.command('repair', '--accept-delete')}.`,
  );
}

/** Describes the shards that a key has lost, if it has. */
export async function findMissingShards({
  key,
  manifest,
  stored,
  unfinished,
}: Layout): Promise<string | undefined> {
  const missing = unfinished ? [] : await missingShards(key, manifest);
  if (missing.length === 0) return undefined;
  // A deletion or a move may have taken the gates meanwhile.
  const latest = await key.load();
  if (latest.stored !== stored || latest.unfinished) return undefined;
  return describeMissing(key, gatedHome(manifest)!, missing);
}

export async function assertNoShardMissing(layout: Layout): Promise<void> {
  const description = await findMissingShards(layout);
  if (description) throw lostShards(layout.key, description);
}
