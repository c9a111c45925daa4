import { ClusterServers } from './cluster-servers';
import {
  type AnyClient,
  checkInternals,
  type Client,
  type ClientOptions,
  type Cluster,
  optionsOfSentinel,
  type Sentinel,
  unsupportedClient,
} from './internals';
import { Link } from './link';
import { NodeRedisTransport } from './node-redis-transport';
import { OneServer } from './one-server';
import { SentinelServers } from './sentinel-servers';
import type { Servers } from './servers';

const transports = new WeakMap<AnyClient, NodeRedisTransport>();

/** For each kind of client that works only with `withSharding`: the end of the error for any other use. */
const ONLY_WITH_SHARDING = {
  pool: 'a pool here, since calls on it do not keep their order. Give it a client from createClient.',
  lease: 'a lease here, since that ends. Give it the Sentinel client itself.',
  sentinel:
    "node-redis 5's Sentinel client here, since that does not say which database it uses. Upgrade to node-redis 6.",
};

/** The options that a client was made with. They are empty for a pool, a lease and version 5's Sentinel client, which hide theirs. */
export function optionsOf(client: AnyClient): ClientOptions {
  const kind = checkInternals(client);
  if (kind === 'client') return (client as Client).options;
  if (kind === 'cluster') return (client as Cluster)._options;
  return kind === 'sentinel' && 'duplicate' in client ? optionsOfSentinel(client as Sentinel) : {};
}

function serversOf(client: AnyClient): Servers {
  const kind = checkInternals(client);
  if (kind === 'client') return new OneServer(Link.to(client as Client));
  if (kind === 'cluster') return new ClusterServers(client as Cluster);
  if (kind === 'sentinel' && 'duplicate' in client) return new SentinelServers(client as Sentinel);
  throw unsupportedClient(ONLY_WITH_SHARDING[kind]);
}

/**
 * The transport of a client, which all its views share. A client that has been lent takes the key prefix and the
 * scripts of its `lender`.
 */
export function nodeRedisTransportOf(view: AnyClient, lender = view): NodeRedisTransport {
  const client = view._self;
  let transport = transports.get(client);
  if (!transport) {
    checkInternals(view);
    const settings = { ...optionsOf(client), ...optionsOf(lender), keyPrefix: lender._keyPrefix };
    transport = new NodeRedisTransport(serversOf(client), settings);
    transports.set(client, transport);
  }
  return transport;
}
