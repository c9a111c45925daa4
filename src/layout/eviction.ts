import { KeyshardError } from '../errors';
import { perClient } from '../redis/client-state';
import type { Connection } from '../redis/connection';
import { infoOfPrimaries, type PrimaryInfo } from '../redis/nodes';

const POLICY_FRESH_MS = 1000;
const KNOWN_POLICY = /^(allkeys|volatile)-(lru|lfu|lrm|random|ttl)$/;

export function reportsEviction(node: PrimaryInfo): boolean {
  return node.info?.maxmemory_policy !== undefined;
}

/** A policy of another name may evict anything, whatever `maxmemory` says: some services have their own. */
export function evicts({ info }: PrimaryInfo, hasTtl: boolean): boolean {
  const policy = info?.maxmemory_policy ?? 'noeviction';
  if (policy === 'noeviction') return false;
  const [, scope] = KNOWN_POLICY.exec(policy) ?? [];
  return !scope || (info?.maxmemory !== '0' && (scope === 'allkeys' || hasTtl));
}

export function evictingNode(nodes: readonly PrimaryInfo[], hasTtl: boolean): PrimaryInfo | undefined {
  return nodes.find((node) => evicts(node, hasTtl));
}

/** `shortage` is a lack of memory that would get the work refused even with `override`. */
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

async function recentPolicies(connection: Connection): Promise<PrimaryInfo[]> {
  const known = lastRead(connection);
  if (performance.now() - known.at >= POLICY_FRESH_MS || evictingNode(known.nodes, false)) {
    Object.assign(known, { nodes: await infoOfPrimaries(connection, 'MEMORY'), at: performance.now() });
  }
  return known.nodes;
}

/** Whether the server may evict a key that has a TTL, and leave the keys beside it. Where INFO does not say, it may. */
export async function mayEvictKeysWithTtl(connection: Connection): Promise<boolean> {
  const { at, nodes } = lastRead(connection);
  const recent = performance.now() - at < POLICY_FRESH_MS ? nodes : await recentPolicies(connection);
  return recent.some((node) => !reportsEviction(node) || (evicts(node, true) && !evicts(node, false)));
}

/** Whether a key with a TTL that is gone too early may have been evicted. */
export async function mayHaveEvicted(connection: Connection): Promise<boolean> {
  const nodes = await infoOfPrimaries(connection, 'STATS');
  return nodes.some(({ info }) => info?.evicted_keys !== '0');
}

/** For a wrapper that is about to spread a new value over several keys. */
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
