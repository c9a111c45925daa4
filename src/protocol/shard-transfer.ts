import { FENCE } from '../layout/kinds';
import type { Generation, Manifest, Transfer } from '../layout/manifest';
import type { ShardKeys } from '../layout/names';
import { StoredKey } from '../layout/stored-key';
import { type Bytes, toBytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { unlessWrongType } from '../redis/failures';
import { fanOut } from '../redis/fan-out';
import { defineScript } from '../redis/script';
import { BASICS, DELETED_FENCE_MS, FENCE_MS } from './lua';

// Renaming and deleting shards. A cluster's nodes fail over one by one, so any of these steps may be lost while the
// others are kept. Each step therefore leaves a fence that says where the data went, so that it can be repeated or
// undone.

/** The start of such a fence. The name that the data went to follows it, or nothing if the data was freed. */
const FORWARDS = `${FENCE}>`;

/**
 * How long a renamed shard's fence stays, once no failover can need it. A key that keeps its name is usually about
 * to end, so its fences go as soon as a deleted key's do.
 */
function fenceMsAfter({ from, to }: Transfer): number {
  return from.key === to.key ? DELETED_FENCE_MS : 3_600_000;
}

/** Whether a failover could lose a transfer's steps and keep its swap. On one node, replicas get both in order. */
export function mayBeLostAlone({ isCluster }: Connection, { to }: Transfer): boolean {
  return isCluster && !to.generation.together;
}

/** Defines forwardedTo(name): where a shard's data went, if its fence says so. That is '' if it was freed. */
const FORWARDED_TO = `
local function forwardedTo(name)
  local fence = isFence(name) and redis.call('GET', name) or ''
  local isForwarding = string.sub(fence, 1, ${FORWARDS.length}) == '${FORWARDS}'
  return isForwarding and string.sub(fence, ${FORWARDS.length + 1})
end`;

/**
 * Renames a shard at rest, unless that has been done. If a move that a failover lost has frozen the shard, the frozen
 * key is renamed.
 * KEYS: 1 data, 2 gate, 3 frozen, 4 the new data, 5 the new gate.
 * ARGV: 1 how many milliseconds the fence stays.
 * Reply: where the data went instead, if it has gone elsewhere; otherwise nil.
 */
const renameShard = defineScript(
  'frees',
  BASICS,
  FORWARDED_TO,
  `if redis.call('EXISTS', KEYS[5]) == 1 or isFence(KEYS[4]) then return false end
local elsewhere = forwardedTo(KEYS[1])
if elsewhere and elsewhere ~= KEYS[4] then return elsewhere end
if not elsewhere then
  local holder = isFence(KEYS[1]) and KEYS[3] or KEYS[1]
  if redis.call('EXISTS', holder) == 1 then redis.call('RENAME', holder, KEYS[4]) end
  redis.call('UNLINK', KEYS[2])
  redis.call('SET', KEYS[1], '${FORWARDS}' .. KEYS[4], 'PX', ARGV[1])
end
redis.call('HSET', KEYS[5], 'deadline', '')`,
);

/**
 * Turns all callers away from a shard of a key that has ended. The collector shortens its fence later.
 * KEYS: 1 data, 2 gate, 3 frozen, 4 touched, 5 count.
 * ARGV: 1 '1' to keep the data, at the frozen name.
 * Reply: nothing of use.
 */
const endShard = defineScript(
  'frees',
  BASICS,
  FORWARDED_TO,
  `if forwardedTo(KEYS[1]) then return end
if ARGV[1] ~= '1' then
  redis.call('UNLINK', unpack(KEYS))
  return redis.call('SET', KEYS[1], '${FORWARDS}', 'PX', ${FENCE_MS})
end
if typeOf(KEYS[1]) ~= 'none' and not isFence(KEYS[1]) then redis.call('RENAME', KEYS[1], KEYS[3]) end
redis.call('UNLINK', KEYS[2])
redis.call('SET', KEYS[1], '${FORWARDS}' .. KEYS[3])`,
);

/**
 * Shortens the life of the fence that a rename left.
 * KEYS: 1 a shard's earlier name.
 * ARGV: 1 how many milliseconds the fence stays.
 * Reply: where its data went, if its fence says so; otherwise nil.
 */
const shortenFence = defineScript(
  'frees',
  BASICS,
  FORWARDED_TO,
  `local elsewhere = forwardedTo(KEYS[1])
if elsewhere then redis.call('PEXPIRE', KEYS[1], ARGV[1], 'LT') end
return elsewhere`,
);

/** A shard's keys at one end of a transfer. */
function shardAt(connection: Connection, { key, generation }: Transfer['from'], shard: number): ShardKeys {
  const name = toBytes(Buffer.from(key, 'hex'));
  return new StoredKey(connection, name).names.shardKeys(generation, shard);
}

interface TransferOptions {
  /** If a shard's data has been renamed elsewhere, fetch it from there. This undoes steps whose swap a failover lost. */
  readonly followsFences: boolean;
}

async function transferShard(
  connection: Connection,
  { from, to }: Transfer,
  shard: number,
  { followsFences }: TransferOptions,
): Promise<void> {
  const next = shardAt(connection, to, shard);
  const fenceMs = mayBeLostAlone(connection, { from, to }) ? FENCE_MS : fenceMsAfter({ from, to });
  let currentName: Bytes | null = shardAt(connection, from, shard).data;
  do {
    const keys = [
      currentName,
      `${currentName}:gate`,
      `${currentName}:frozen`,
      next.data,
      next.gate,
    ] as Bytes[];
    currentName = await connection.run<Bytes | null>(renameShard, next.slot, keys, [fenceMs]);
  } while (followsFences && currentName);
}

/** Renames each shard of one generation to its place in another. */
export async function transferShards(
  connection: Connection,
  transfer: Transfer,
  options: TransferOptions,
): Promise<void> {
  await fanOut(transfer.to.generation.shards, (shard) => transferShard(connection, transfer, shard, options));
}

/** The transfer that brought a generation's shards, while a failover could still lose it. */
export function unconfirmedInto(
  { unconfirmed }: Pick<Manifest, 'unconfirmed'>,
  { id }: Generation,
): Transfer | undefined {
  return unconfirmed.find(({ to }) => to.generation.id === id);
}

/** Renames a shard again if a failover has lost its rename. Resolves to whether the rename was lost. */
export async function repeatIfLost(
  connection: Connection,
  transfer: Transfer,
  shard: number,
): Promise<boolean> {
  const { data, gate } = shardAt(connection, transfer.to, shard);
  if (Number(await connection.call('EXISTS', gate)) === 1) return false;
  if ((await connection.call<string>('TYPE', data)) === 'string') return false;
  await transferShard(connection, transfer, shard, { followsFences: true });
  return true;
}

/** As `repeatIfLost`, for every shard of these transfers. Resolves to whether any was lost. */
export async function repeatLostTransfers(
  connection: Connection,
  transfers: readonly Transfer[],
): Promise<boolean> {
  let wasAnyLost = false;
  for (const transfer of transfers) {
    const repeated = await fanOut(transfer.to.generation.shards, (shard) =>
      repeatIfLost(connection, transfer, shard),
    );
    wasAnyLost ||= repeated.includes(true);
  }
  return wasAnyLost;
}

/** Lets the fences of a transfer expire soon, along its whole chain of names. Every replica must have the transfer. */
export async function shortenFences(connection: Connection, { from, to }: Transfer): Promise<void> {
  await fanOut(to.generation.shards, async (shard) => {
    const { slot, data: last } = shardAt(connection, to, shard);
    let name: Bytes | null = shardAt(connection, from, shard).data;
    while (name && name !== last) {
      name = await connection.run<Bytes | null>(shortenFence, slot, [name], [fenceMsAfter({ from, to })]);
    }
  });
}

/** Fences every shard of generations that have ended. With `keepsData`, their data stays until the collector frees it. */
export async function endShards(
  key: StoredKey,
  generations: readonly Generation[],
  { keepsData }: { keepsData: boolean },
): Promise<void> {
  for (const generation of generations) {
    await fanOut(generation.shards, (shard) => {
      const { slot, data, gate, frozen, touched, count } = key.names.shardKeys(generation, shard);
      return key.connection.run(endShard, slot, [data, gate, frozen, touched, count], [Number(keepsData)]);
    });
  }
}

export type Fate = 'in place' | 'renamed' | 'freed';

/** What deletions and renames have done to each shard of a generation. */
export function fatesOf({ connection, names }: StoredKey, generation: Generation): Promise<Fate[]> {
  const fateOf = async (name: Bytes, isForwarded: boolean): Promise<Fate> => {
    const fence = await unlessWrongType(connection.call<Bytes | null>('GET', name));
    if (!fence) return isForwarded ? 'renamed' : 'in place';
    if (fence === FORWARDS) return 'freed';
    if (fence.startsWith(FORWARDS)) return fateOf(fence.slice(FORWARDS.length) as Bytes, true);
    // This fence does not forward. At the shard's own name a move left it, and further on a cleanup did.
    return isForwarded ? 'freed' : 'in place';
  };
  return fanOut(generation.shards, (shard) => fateOf(names.shard(generation, shard).data, false));
}
