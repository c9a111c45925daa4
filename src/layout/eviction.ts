import { KeyshardError } from '../errors';
import { perClient } from '../redis/client-state';
import type { Connection } from '../redis/connection';
import { infoOfPrimaries, type PrimaryInfo } from '../redis/nodes';

// Redis evicts one key at a time, so it could take a part of data that is spread over several and leave the rest.
// These functions read a server's eviction policy, and refuse to spread data where that may happen.

const POLICY_FRESH_MS = 1000;
const KNOWN_POLICY = /^(allkeys|volatile)-(lru|lfu|lrm|random|ttl)$/;

/** Whether the node's INFO shows its eviction policy. Some services block INFO, or leave the policy out. */
export function reportsEviction(node: PrimaryInfo): boolean {
  return node.info?.maxmemory_policy !== undefined;
}

/** Whether the node may evict a key that has a TTL, or one that has none. */
export function evicts({ info }: PrimaryInfo, hasTtl: boolean): boolean {
  const policy = info?.maxmemory_policy ?? 'noeviction';
  if (policy === 'noeviction') return false;
  const scope = KNOWN_POLICY.exec(policy)?.[1];
  // Some services have policies of their own, which may evict anything, whatever `maxmemory` says.
  if (!scope) return true;
  const hasMemoryLimit = info?.maxmemory !== '0';
  return hasMemoryLimit && (scope === 'allkeys' || hasTtl);
}

export function evictingNode(nodes: readonly PrimaryInfo[], hasTtl: boolean): PrimaryInfo | undefined {
  return nodes.find((node) => evicts(node, hasTtl));
}

/**
 * The error for data, named by `label`, that `node` may evict. `override` is the option or flag that accepts the risk.
 * `shortage` describes a lack of memory, if that would stop the work even with the override.
 */
export function mayEvict(
  node: PrimaryInfo,
  label: string,
  override: string,
  shortage?: string,
): KeyshardError {
  const caveat = shortage === undefined ? '' : ` Neither is enough by itself: ${shortage}`;
  return new KeyshardError(
    'MAY_EVICT',
    `Redis may evict parts of ${label} unnoticed: maxmemory-policy is ${node.info?.maxmemory_policy} on ${node.address}. ` +
      `Set it to noeviction, or pass ${override} if losing this data is acceptable.${caveat}`,
  );
}

export interface EvictionOptions {
  /** The data may be lost: spread it over several keys even on a server that evicts keys. */
  cache?: boolean;
  /** Spread it even where INFO is blocked, so that the eviction policy cannot be checked. */
  assumeNoEviction?: boolean;
}

const lastRead = perClient(() => ({ at: -Infinity, nodes: [] as PrimaryInfo[] }));

/**
 * The primaries' memory settings, at most a second old. A cached answer by which Redis may evict any key is always read
 * again, so that a corrected policy counts at once.
 */
async function recentPolicies(connection: Connection): Promise<PrimaryInfo[]> {
  const known = lastRead(connection);
  if (performance.now() - known.at >= POLICY_FRESH_MS || evictingNode(known.nodes, false)) {
    known.nodes = await infoOfPrimaries(connection, 'MEMORY');
    known.at = performance.now();
  }
  return known.nodes;
}

function evictsOnlyKeysWithTtl(node: PrimaryInfo): boolean {
  return evicts(node, true) && !evicts(node, false);
}

/**
 * Whether some primary may evict a key that has a TTL, and keep the keys that have none. That would take a fence and
 * leave its shards. It is true too if INFO does not show the policy.
 */
export async function mayEvictKeysWithTtl(connection: Connection): Promise<boolean> {
  const { at, nodes } = lastRead(connection);
  const recent = performance.now() - at < POLICY_FRESH_MS ? nodes : await recentPolicies(connection);
  return recent.some((node) => !reportsEviction(node) || evictsOnlyKeysWithTtl(node));
}

/**
 * Whether any primary has evicted a key, or its INFO does not say. If so, a key that is gone before its deadline may
 * have been evicted and not deleted.
 */
export async function mayHaveEvicted(connection: Connection): Promise<boolean> {
  const nodes = await infoOfPrimaries(connection, 'STATS');
  return nodes.some(({ info }) => info?.evicted_keys !== '0');
}

/** Throws if Redis may evict keys that have no TTL. A wrapper calls it before it spreads a new value over several. */
export async function refuseEviction(
  connection: Connection,
  label: string,
  { cache, assumeNoEviction }: EvictionOptions,
): Promise<void> {
  if (cache) return;
  const nodes = await recentPolicies(connection);
  const evicting = evictingNode(nodes, false);
  if (evicting) throw mayEvict(evicting, label, '`cache: true`');
  if (!assumeNoEviction && !nodes.every(reportsEviction)) {
    throw new KeyshardError(
      'MAY_EVICT',
      `${label} was not created: INFO does not show whether Redis evicts keys. Allow INFO, or pass \`assumeNoEviction: true\`.`,
    );
  }
}
