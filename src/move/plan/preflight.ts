import { KeyshardError } from '../../errors';
import { evicts } from '../../layout/eviction';
import { shardSlot } from '../../layout/routing';
import type { StoredKey } from '../../layout/stored-key';
import { MEMORY_CEILING } from '../../pacing/health';
import { enoughMaxmemory, type Load, withMargin, workingBytes } from '../../pacing/room';
import type { CollectionType } from '../../protocol/collection-types';
import { formatBytes } from '../../quantities';
import { type Bytes, toText } from '../../redis/bytes';
import { isReplyError, unlessBlocked } from '../../redis/failures';
import { type Info, owns, type Primary, type PrimaryInfo } from '../../redis/nodes';
import { printable } from '../../redis/quoting';
import { defineScript } from '../../redis/script';

// Each check throws a refusal with its remedy, and returns a notice if it could not be made.

export function refusal(key: StoredKey, reason: string): KeyshardError {
  return new KeyshardError('MOVE_REFUSED', `${key.label} was not moved: ${reason}`);
}

export function freeMemory(info: Info | undefined): number | undefined {
  const [limit, machine] = [Number(info?.maxmemory), Number(info?.total_system_memory)];
  const free =
    limit > 0
      ? limit * MEMORY_CEILING - Number(info?.used_memory)
      : machine * MEMORY_CEILING - Number(info?.used_memory_rss);
  return (limit > 0 || machine > 0) && !Number.isNaN(free) ? free : undefined;
}

export function shardsOn(node: PrimaryInfo, key: StoredKey, shards: number): number[] {
  return Array.from({ length: shards }, (_, shard) => shard).filter((shard) =>
    owns(node, shardSlot(key.names.slot, shards, shard)),
  );
}

/**
 * Why `bytesKept` more do not fit on a node, and what would be enough. Undefined if they fit, or INFO does not say.
 * A node that evicts must also have room for the `largest` batch on its way, even if it keeps nothing.
 */
export function memoryShortage(
  node: PrimaryInfo,
  bytesKept: number,
  largest?: Load,
  what = 'the second copy',
): string | undefined {
  const isEvicting = evicts(node, true);
  const bytesNeeded = bytesKept + (isEvicting ? workingBytes(largest) : 0);
  const free = freeMemory(node.info);
  if (free === undefined || bytesNeeded === 0 || bytesNeeded <= free) return undefined;

  const need = `${what} needs about ${formatBytes(bytesNeeded)} on ${node.address}, which has ${formatBytes(Math.max(0, free))} of memory to spare`;
  const freeing = `${formatBytes(withMargin(bytesNeeded) - free)} there (\`keyshard status\` lists copies that await cleanup)`;
  if (!(Number(node.info?.maxmemory) > 0)) return `${need}. Add memory to its machine, or free ${freeing}.`;
  const shortage = `${need} below ${MEMORY_CEILING * 100}% of its maxmemory. Raise maxmemory to ${enoughMaxmemory(node, bytesNeeded)}, or free ${freeing}.`;
  return isEvicting
    ? `${shortage} Redis would otherwise evict keys to make room. A cache that is always full soon fills up again, so do it just before the move.`
    : shortage;
}

/** The shortage of the node that would be fullest, so that the maxmemory it advises is enough for all of them. */
export function worstShortage(
  nodes: readonly PrimaryInfo[],
  bytesOn: (node: PrimaryInfo) => number,
  largest: Load,
  what?: string,
): string | undefined {
  const usedAfter = (node: PrimaryInfo): number => Number(node.info?.used_memory ?? 0) + bytesOn(node);
  const fullestFirst = [...nodes].sort((a, b) => usedAfter(b) - usedAfter(a));
  return fullestFirst.map((node) => memoryShortage(node, bytesOn(node), largest, what)).find(Boolean);
}

export function checkMemory(
  key: StoredKey,
  node: PrimaryInfo,
  bytesKept: number,
  largest?: Load,
): string | undefined {
  if (freeMemory(node.info) === undefined) {
    return `Free memory on ${node.address} could not be checked: INFO does not show it.`;
  }
  const shortage = memoryShortage(node, bytesKept, largest);
  if (shortage) throw refusal(key, shortage);
  return undefined;
}

export async function checkNotRebalancing(key: StoredKey, node: Primary): Promise<string | undefined> {
  if (!key.connection.isCluster) return undefined;
  const table = await unlessBlocked(key.connection.send<Bytes>(node, 'CLUSTER', ['NODES']));
  if (table === undefined) {
    return 'Whether the cluster is rebalancing could not be checked: CLUSTER NODES is blocked.';
  }
  const [, slot] = /\[(\d+)-[<>]-/.exec(toText(table)) ?? [];
  if (slot === undefined) return undefined;
  throw refusal(
    key,
    `the cluster is rebalancing (slot ${slot} is migrating on ${node.address}). Wait for it to finish.`,
  );
}

/** ARGV: n, n keys, then commands, each as one string with KEY for its key.  Reply: the first denied pair. */
const firstDenied = defineScript(
  'reads',
  `local n = tonumber(ARGV[1])
for c = n + 2, #ARGV do
  for k = 2, n + 1 do
    local words = {}
    for word in string.gmatch(ARGV[c], '%S+') do words[#words + 1] = word == 'KEY' and ARGV[k] or word end
    if not redis.acl_check_cmd(unpack(words)) then return { words[1], ARGV[k] } end
  end
end`,
);

const COMMANDS_OF_ANY_MOVE = [
  ...['TYPE', 'EXISTS', 'GET', 'DEL', 'UNLINK', 'PTTL', 'PEXPIRETIME', 'PERSIST', 'SCARD'].map(
    (name) => `${name} KEY`,
  ),
  ...['SET', 'HGET', 'HMGET', 'SADD', 'SMISMEMBER', 'SSCAN', 'INCRBY', 'PEXPIREAT'].map(
    (name) => `${name} KEY 0`,
  ),
  ...['GETRANGE KEY 0 0', 'HSET KEY 0 0', 'RENAME KEY KEY', 'EVAL 0 1 KEY', 'TIME'],
];

/** `names` are samples of the keys that the move will make on this node. */
export async function checkRights(
  key: StoredKey,
  type: CollectionType,
  node: Primary,
  names: Bytes[],
): Promise<undefined> {
  const commands = [...COMMANDS_OF_ANY_MOVE, ...type.commands] as Bytes[];
  // Some services run no script without a key.
  const probe = key.names.companion('probe', node.slot);
  const denied = await key.connection
    .run<[Bytes, Bytes] | null>(firstDenied, node, [probe], [names.length, ...names, ...commands])
    .catch((error: unknown) =>
      isReplyError(error, 'NOPERM') ? (['EVAL' as Bytes, probe] as const) : Promise.reject(error),
    );
  if (!denied) return undefined;
  const [command, name] = denied;
  throw refusal(
    key,
    `this Redis user may not run ${command} on ${printable(name)} at ${node.address}. Grant it by ACL: see docs/runbook.md.`,
  );
}

/** For when the user may not even load the layout. */
export function explainDenial(key: StoredKey, error: unknown): unknown {
  const cause = error instanceof KeyshardError ? error.cause : error;
  const isDenied = isReplyError(cause) && /^NOPERM|ACL|can't (run|access)/.test(cause.message);
  if (!isDenied) return error;
  const answer = cause.message.replace(/ script: .*/s, '');
  return refusal(key, `this Redis user lacks a right (${answer}). Grant it by ACL: see docs/runbook.md.`);
}
