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

// Renaming shards. A cluster's nodes fail over one by one, so any of these steps may be lost while the others are
// kept. Each therefore leaves a fence that says where the data went, by which the step can be repeated or undone.

const FORWARDS = `${FENCE}>`;

/**
 * How long a renamed shard's fence stays, once no failover can need it. A key that keeps its name is usually about
 * to end, so its fences go as soon as a deleted key's do.
 */
function fenceMsAfter({ from, to }: Transfer): number {
  return from.key === to.key ? DELETED_FENCE_MS : 3_600_000;
}

/** Defines forwardedTo(name): where a shard's data went, if its fence says so. */
const FORWARDED_TO = `
local function forwardedTo(name)
  local fence = isFence(name) and redis.call('GET', name) or ''
  return string.sub(fence, 1, ${FORWARDS.length}) == '${FORWARDS}' and string.sub(fence, ${FORWARDS.length + 1})
end`;

/**
 * Renames a shard at rest, whatever a lost move has done to it, unless that has been done.
 * KEYS: 1 data, 2 gate, 3 frozen, 4 the new data, 5 the new gate.  ARGV: 1 how long the fence stays.
 * Reply: where the data went instead, if it has gone elsewhere.
 */
const transfer = defineScript(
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
 * Turns all callers away from a shard of a key that has ended, and keeps its data for the collector.
 * KEYS: 1 data, 2 gate, 3 frozen.
 */
const setAside = defineScript(
  'frees',
  BASICS,
  FORWARDED_TO,
  `if forwardedTo(KEYS[1]) then return end
if typeOf(KEYS[1]) ~= 'none' and not isFence(KEYS[1]) then redis.call('RENAME', KEYS[1], KEYS[3]) end
redis.call('UNLINK', KEYS[2])
redis.call('SET', KEYS[1], '${FORWARDS}' .. KEYS[3])`,
);

/** KEYS: 1 a shard's earlier name.  ARGV: 1 how long its fence stays.  Reply: where its data went, if its fence says so. */
const shortenFence = defineScript(
  'frees',
  BASICS,
  FORWARDED_TO,
  `local elsewhere = forwardedTo(KEYS[1])
if elsewhere then redis.call('PEXPIRE', KEYS[1], ARGV[1], 'LT') end
return elsewhere`,
);

function shardAt(connection: Connection, { key, generation }: Transfer['from'], shard: number): ShardKeys {
  return new StoredKey(connection, toBytes(Buffer.from(key, 'hex'))).names.shardKeys(generation, shard);
}

/** With `searches` it fetches the data from wherever later steps have put it. */
async function transferShard(
  connection: Connection,
  { from, to }: Transfer,
  shard: number,
  searches: boolean,
): Promise<void> {
  const target = shardAt(connection, to, shard);
  const fenceMs = connection.client.isCluster ? FENCE_MS : fenceMsAfter({ from, to });
  let source: Bytes | null = shardAt(connection, from, shard).data;
  do {
    const keys = [source, `${source}:gate`, `${source}:frozen`, target.data, target.gate] as Bytes[];
    source = await connection.run<Bytes | null>(transfer, target.slot, keys, [fenceMs]);
  } while (searches && source !== null);
}

export async function transferShards(
  connection: Connection,
  transfer: Transfer,
  searches: boolean,
): Promise<void> {
  await fanOut(transfer.to.generation.shards, (shard) =>
    transferShard(connection, transfer, shard, searches),
  );
}

export function unconfirmedInto(
  { unconfirmed }: Pick<Manifest, 'unconfirmed'>,
  { id }: Generation,
): Transfer | undefined {
  return unconfirmed.find(({ to }) => to.generation.id === id);
}

/** Renames a shard again if a failover has lost that. Resolves to whether it had. */
export async function repeatIfLost(
  connection: Connection,
  transfer: Transfer,
  shard: number,
): Promise<boolean> {
  const { data, gate } = shardAt(connection, transfer.to, shard);
  if (Number(await connection.call('EXISTS', gate)) === 1) return false;
  if ((await connection.call<string>('TYPE', data)) === 'string') return false;
  await transferShard(connection, transfer, shard, true);
  return true;
}

/** Resolves to whether anything was lost. */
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

/** For a transfer that every replica has. */
export async function shortenFences(connection: Connection, { from, to }: Transfer): Promise<void> {
  await fanOut(to.generation.shards, async (shard) => {
    const { slot, data: last } = shardAt(connection, to, shard);
    let name: Bytes | null = shardAt(connection, from, shard).data;
    while (name !== null && name !== last)
      name = await connection.run<Bytes | null>(shortenFence, slot, [name], [fenceMsAfter({ from, to })]);
  });
}

export async function setShardsAside(key: StoredKey, generations: readonly Generation[]): Promise<void> {
  for (const generation of generations) {
    await fanOut(generation.shards, (shard) => {
      const { slot, data, gate, frozen } = key.names.shardKeys(generation, shard);
      return key.connection.run(setAside, slot, [data, gate, frozen]);
    });
  }
}

/** Whether a deletion or a rename has reached a shard of this generation. */
export async function hasForwardingFence(key: StoredKey, generation: Generation): Promise<boolean> {
  const starts = await fanOut(generation.shards, (shard) =>
    unlessWrongType(
      key.connection.call<Bytes>('GETRANGE', key.names.shard(generation, shard).data, 0, FORWARDS.length - 1),
    ),
  );
  return starts.includes(FORWARDS as Bytes);
}
