import { KeyshardError } from '../errors';
import type { PrimaryInfo } from '../redis/nodes';

export function reportsEviction(node: PrimaryInfo): boolean {
  return node.info?.maxmemory_policy !== undefined;
}

/** The first node that may evict keys of a layout. Only an expiring layout has keys with a TTL. */
export function evictingNode(nodes: readonly PrimaryInfo[], expiring: boolean): PrimaryInfo | undefined {
  return nodes.find(({ info }) => {
    const policy = info?.maxmemory_policy ?? '';
    const applies = policy.startsWith('allkeys-') || (expiring && policy.startsWith('volatile-'));
    return applies && info?.maxmemory !== '0';
  });
}

export function mayEvict(node: PrimaryInfo, label: string, override: string): KeyshardError {
  return new KeyshardError(
    'MAY_EVICT',
    `Redis may evict parts of ${label} unnoticed: maxmemory-policy is ${node.info?.maxmemory_policy} on ${node.address}. ` +
      `Set it to noeviction, or pass ${override} if losing this data is acceptable.`,
  );
}
