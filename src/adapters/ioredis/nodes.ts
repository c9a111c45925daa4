import { unreachableNode } from '../../redis/failures';
import type { Endpoint } from '../../redis/transport';
import type { Client, Cluster } from './internals';

// Finds the clients of a cluster's nodes. A single server's client is its own only node.

function isCluster(client: Client): client is Cluster {
  return client.isCluster;
}

export function nodesOf(client: Client): Client[] {
  return isCluster(client) ? client.nodes() : [client];
}

export function addressOfNode({ options }: Client): string {
  return `${options.host}:${options.port}`;
}

/** The address of a slot's primary, as ioredis last heard it. */
export function ownerOf(client: Client, slot: number): string | undefined {
  return isCluster(client) ? client.slots[slot]?.[0] : undefined;
}

/** The primary of `slot` if that is known, or else any node. */
export function likelyNode(client: Client, slot?: number | null): Client | undefined {
  if (!isCluster(client)) return client;
  const nodes = client.nodes();
  const owner = ownerOf(client, slot ?? 0);
  return nodes.find((node) => addressOfNode(node) === owner) ?? nodes[0];
}

function mappedFrom({ options: { natMap } }: Cluster, address: string): Endpoint | undefined {
  const mapped = typeof natMap === 'function' ? natMap(address) : natMap?.[address];
  return mapped ? { host: mapped.host!, port: mapped.port! } : undefined;
}

/** Where the client can reach the node that announces `node`. */
export function reachedAt(client: Client, node: Endpoint): Endpoint {
  return (isCluster(client) ? mappedFrom(client, `${node.host}:${node.port}`) : undefined) ?? node;
}

/**
 * The client of the node that announces `address`. It throws if ioredis has forgotten that node, as it does with one
 * that it cannot reach. The Cluster would give the command to any other node, whose answer would pass for the right
 * one.
 */
export function nodeAt(client: Client, address: string): Client {
  // A node that announces no host is reached through the address that the cluster was given.
  if (!isCluster(client) || address.startsWith(':')) return client;
  const mapped = mappedFrom(client, address);
  const byAddress = new Map(client.nodes().map((node) => [addressOfNode(node), node]));
  const node = byAddress.get(address) ?? (mapped && byAddress.get(`${mapped.host}:${mapped.port}`));
  if (node) return node;
  client.refreshSlotsCache();
  throw unreachableNode(address);
}
