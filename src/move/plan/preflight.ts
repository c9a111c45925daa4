import { KeyshardError } from '../../errors';
import { evicts } from '../../layout/eviction';
import { shardSlot } from '../../layout/routing';
import type { StoredKey } from '../../layout/stored-key';
import { CEILING_IF_FREEING, DRIFT_IF_FREEING, MEMORY_CEILING } from '../../pacing/health';
import { enoughMaxmemory, type Load, withMargin, workingBytes } from '../../pacing/room';
import { formatBytes } from '../../quantities';
import { type Bytes } from '../../redis/bytes';
import { isReplyError } from '../../redis/failures';
import { type Info, owns, type Primary, type PrimaryInfo } from '../../redis/nodes';
import { printable } from '../../redis/quoting';
import { defineScript } from '../../redis/script';
import { adviceOn, openSlots } from './open-slots';

// The checks before a move. Each throws MOVE_REFUSED with a remedy, or returns a notice if it could not be made.

export function moveRefused(key: StoredKey, reason: string): KeyshardError {
  return new KeyshardError('MOVE_REFUSED', `${key.label} was not moved: ${reason}`);
}

/** The bytes that a move may take on a node: by its maxmemory, or else by its machine. Undefined if INFO does not say. */
export function freeMemory(info: Info | undefined, ceiling = MEMORY_CEILING): number | undefined {
  const hasMaxmemory = Number(info?.maxmemory) > 0;
  const limit = Number(hasMaxmemory ? info?.maxmemory : info?.total_system_memory);
  const used = Number(hasMaxmemory ? info?.used_memory : info?.used_memory_rss);
  return limit > 0 && !Number.isNaN(used) ? limit * ceiling - used : undefined;
}

/** The numbers of the shards that a node would get, with the given shard count and placement. */
export function shardsOn(
  node: Primary,
  { names }: StoredKey,
  { shards, together }: { shards: number; together?: boolean },
): number[] {
  return Array.from({ length: shards }, (_, shard) => shard).filter((shard) =>
    owns(node, together ? names.slot : shardSlot(names.slot, shards, shard)),
  );
}

/** What needs the memory, and what it may take. */
export interface MemoryTerms {
  readonly what: string;
  /** The share of maxmemory up to which the node may be filled. */
  readonly ceiling?: number;
  /** The share of maxmemory that may be taken however full the node is, unless the node evicts keys. */
  readonly alwaysAllowed?: number;
}

/** For a move that frees its source as it goes, in place or not. */
export const FREEING: MemoryTerms = {
  what: 'the move',
  ceiling: CEILING_IF_FREEING,
  alwaysAllowed: DRIFT_IF_FREEING,
};

/**
 * Says why a node has no room for `bytesKept` more bytes, and what would be enough. Undefined if it has room, or INFO
 * does not say. A node that evicts must also have room for the `largest` batch in transit, even if it keeps nothing.
 */
export function memoryShortage(
  node: PrimaryInfo,
  bytesKept: number,
  largest?: Load,
  { what, ceiling = MEMORY_CEILING, alwaysAllowed = 0 }: MemoryTerms = { what: 'the second copy' },
): string | undefined {
  const isEvicting = evicts(node, true);
  const bytesNeeded = bytesKept + (isEvicting ? workingBytes(largest) : 0);
  const free = freeMemory(node.info, ceiling);
  const allowed = isEvicting ? 0 : alwaysAllowed * Number(node.info?.maxmemory ?? 0);
  if (free === undefined || bytesNeeded <= Math.max(free, allowed)) return undefined;

  const need = `${what} needs about ${formatBytes(bytesNeeded)} on ${node.address}, which has ${formatBytes(Math.max(0, free))} of memory to spare`;
  const freeing = `${formatBytes(withMargin(bytesNeeded) - free)} there (\`keyshard status\` lists copies that await cleanup)`;
  if (!(Number(node.info?.maxmemory) > 0)) return `${need}. Add memory to its machine, or free ${freeing}.`;
  const shortage = `${need} below ${ceiling * 100}% of its maxmemory. Raise maxmemory to ${enoughMaxmemory(node, bytesNeeded)}, or free ${freeing}.`;
  return isEvicting
    ? `${shortage} Redis would otherwise evict keys to make room. A cache that is always full soon fills up again, so do it just before the move.`
    : shortage;
}

/** The shortage of the node that would be fullest, so that the maxmemory it advises is enough for all of them. */
export function worstShortage(
  nodes: readonly PrimaryInfo[],
  bytesOn: (node: PrimaryInfo) => number,
  largest: Load | undefined,
  terms?: MemoryTerms,
): string | undefined {
  const usedAfter = (node: PrimaryInfo): number => Number(node.info?.used_memory ?? 0) + bytesOn(node);
  const fullestFirst = [...nodes].sort((a, b) => usedAfter(b) - usedAfter(a));
  return fullestFirst.map((node) => memoryShortage(node, bytesOn(node), largest, terms)).find(Boolean);
}

export function memoryNotice({ address, info }: PrimaryInfo): string | undefined {
  const isKnown = freeMemory(info) !== undefined;
  return isKnown ? undefined : `Free memory on ${address} could not be checked: INFO does not show it.`;
}

export function checkMemory(
  key: StoredKey,
  node: PrimaryInfo,
  bytesKept: number,
  largest?: Load,
): string | undefined {
  const shortage = memoryShortage(node, bytesKept, largest);
  if (shortage) throw moveRefused(key, shortage);
  return memoryNotice(node);
}

/**
 * Refuses a move while a slot is open, or with `onlyOwn` while the key's own is. Resolves to a notice if that cannot be
 * checked.
 */
export async function checkNotRebalancing(
  key: StoredKey,
  { onlyOwn = false } = {},
): Promise<string | undefined> {
  const all = await openSlots(key.connection);
  if (!all) return 'Whether the cluster is rebalancing could not be checked: CLUSTER NODES is blocked.';
  const open = all.find(({ slot }) => slot === key.names.slot) ?? (onlyOwn ? undefined : all[0]);
  if (!open) return undefined;
  const { problem, commands } = await adviceOn(key.connection, open);
  throw Object.assign(moveRefused(key, `the cluster is rebalancing. ${problem}`), { commands });
}

/**
 * Asks the ACL whether this user may run each command on each key. It runs none of them.
 * KEYS: 1 any key of the node, which is not used: some services run no script without one.
 * ARGV: 1 a count n, 2 to n + 1 the names of keys, and after those the commands, each as one string with KEY for its key.
 * Reply: the first command and key that are denied, or nil.
 */
const firstDenied = defineScript(
  'reads',
  `local lastKey = tonumber(ARGV[1]) + 1
for c = lastKey + 1, #ARGV do
  for k = 2, lastKey do
    local command, key, words = ARGV[c], ARGV[k], {}
    for word in string.gmatch(command, '%S+') do words[#words + 1] = word == 'KEY' and key or word end
    if not redis.acl_check_cmd(unpack(words)) then return { words[1], key } end
  end
end`,
);

/** A well-formed call of each command that a move needs, whatever the key's type. */
const COMMANDS_OF_ANY_MOVE = [
  'TYPE KEY',
  'EXISTS KEY',
  'GET KEY',
  'DEL KEY',
  'UNLINK KEY',
  'PTTL KEY',
  'PEXPIRETIME KEY',
  'PERSIST KEY',
  'SCARD KEY',
  'SET KEY 0',
  'HGET KEY 0',
  'HMGET KEY 0',
  'SADD KEY 0',
  'SMISMEMBER KEY 0',
  'SSCAN KEY 0',
  'INCRBY KEY 0',
  'PEXPIREAT KEY 0',
  'GETRANGE KEY 0 0',
  'HSET KEY 0 0',
  'RENAME KEY KEY',
  'EVAL 0 1 KEY',
  'TIME',
];

/** Refuses a move for which this Redis user lacks a right. `names` are samples of the keys that it will make on this node. */
export async function checkRights(
  key: StoredKey,
  ofItsType: readonly string[],
  node: Primary,
  names: Bytes[],
): Promise<void> {
  const commands = [...COMMANDS_OF_ANY_MOVE, ...ofItsType] as Bytes[];
  const probe = key.names.companion('probe', node.slot);
  const denied = await key.connection
    .run<[Bytes, Bytes] | null>(firstDenied, node, [probe], [names.length, ...names, ...commands])
    .catch((error: unknown): [Bytes, Bytes] => {
      if (!isReplyError(error, 'NOPERM')) throw error;
      return ['EVAL' as Bytes, probe];
    });
  if (!denied) return;
  const [command, name] = denied;
  throw missingRight(key, command, name, node.address);
}

export function missingRight(
  key: StoredKey,
  command: string,
  name: Bytes,
  address = 'the server',
): KeyshardError {
  return moveRefused(
    key,
    `this Redis user lacks a right: it may not run ${command} on ${printable(name)} at ${address}. Grant it by ACL: see docs/runbook.md.`,
  );
}

/**
 * Turns a denial by the ACL into MOVE_REFUSED with a remedy. A user may be denied a command that is sent before
 * `checkRights` can run.
 */
export function explainDenial(key: StoredKey, error: unknown): unknown {
  const cause = error instanceof KeyshardError ? error.cause : error;
  const isDenied = isReplyError(cause) && /^NOPERM|ACL|can't (run|access)/.test(cause.message);
  if (!isDenied) return error;
  const answer = cause.message.replace(/ script: .*/s, '');
  return moveRefused(key, `this Redis user lacks a right (${answer}). Grant it by ACL: see docs/runbook.md.`);
}
