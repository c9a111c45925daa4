import type { Interceptor, Relay } from '../../redis/transport';
import { ClusterServers } from './cluster-servers';
import { Diversion } from './diversion';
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
import { lenderStandInFor } from './lender-stand-in';
import { Link } from './link';
import { NodeRedisTransport } from './node-redis-transport';
import { OneServer } from './one-server';
import { SentinelServers } from './sentinel-servers';
import type { Servers } from './servers';
import { standInFor } from './stand-in';

// The two ways into this adapter: a transport for any client, and a stand-in for `withSharding`.

const transports = new WeakMap<AnyClient, NodeRedisTransport>();

/** Why some clients serve `withSharding`, and nothing else. */
const ONLY_WITH_SHARDING = {
  pool: 'a pool here, since calls on it do not keep their order. Give it a client from createClient.',
  lease: 'a lease here, since that ends. Give it the Sentinel client itself.',
  sentinel:
    "node-redis 5's Sentinel client here, since that does not say which database it uses. Upgrade to node-redis 6.",
};

function optionsOf(client: AnyClient): ClientOptions {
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

/** All views of a client share one. A client that has been lent has the prefix and the scripts of its `lender`. */
export function nodeRedisTransportOf(view: AnyClient, lender = view): NodeRedisTransport {
  checkInternals(view);
  const client = view._self;
  let transport = transports.get(client);
  if (!transport) {
    const settings = { ...optionsOf(client), ...optionsOf(lender), keyPrefix: lender._keyPrefix };
    transport = new NodeRedisTransport(serversOf(client), settings);
    transports.set(client, transport);
  }
  return transport;
}

/** Redis would report a change under the name of a shard, so what is cached under the key's own name would never go. */
function refuseTracking(client: AnyClient): void {
  const { clientSideCache, emitInvalidate, defaults, nodeClientOptions } = optionsOf(
    client,
  ) as ClientOptions & Partial<Record<'defaults' | 'nodeClientOptions', ClientOptions>>;
  const ofNodes = defaults ?? nodeClientOptions;
  const hasCache = clientSideCache ?? ofNodes?.clientSideCache ?? (client as ClientOptions).clientSideCache;
  if (!hasCache && !emitInvalidate && !ofNodes?.emitInvalidate) return;
  throw unsupportedClient(
    'client-side caching, since Redis would not tell the cache when a sharded key changes. Give withSharding a client with no `clientSideCache` or `emitInvalidate`.',
  );
}

export interface InterceptHooks {
  /** It is asked once for a cluster, and otherwise for each connection. */
  interceptorOn(relay: Relay<unknown>): Interceptor<unknown>;
  /** Wraps a duplicate of the client, or a pool that it has made. */
  wrapAnother(another: AnyClient): unknown;
}

/** Lends stand-ins: one for each connection, for as long as that lasts. */
function interceptLender(lender: AnyClient, hooks: InterceptHooks): unknown {
  const ofCluster = checkInternals(lender) === 'cluster' ? nodeRedisTransportOf(lender) : undefined;
  const clusterInterceptor = ofCluster && hooks.interceptorOn(ofCluster);
  const standIns = new WeakMap<AnyClient, Client>();
  const diversions = new Set<Diversion>();

  const wrapClient = (client: Client): Client => {
    const transport = ofCluster ?? nodeRedisTransportOf(client, lender);
    const diversion = new Diversion(
      Link.to(client),
      transport,
      clusterInterceptor ?? hooks.interceptorOn(transport),
    );
    const standIn = standInFor(client, diversion, (another) =>
      ofCluster ? another : hooks.wrapAnother(another),
    );
    standIns.set(client, standIn);
    diversions.add(diversion);
    client._self.on('end', () => diversions.delete(diversion));
    return standIn;
  };

  const wrap = (view: AnyClient): unknown =>
    lenderStandInFor(view, {
      wrapLent: (lent) =>
        standIns.get(lent) ?? (checkInternals(lent) === 'client' ? wrapClient(lent as Client) : wrap(lent)),
      wrapDuplicate: (copy) => hooks.wrapAnother(copy),
      whenIdle(step) {
        const idle = Array.from(
          diversions,
          (diversion) => new Promise<void>((resolve) => diversion.whenIdle(resolve)),
        );
        void Promise.all(idle).then(step);
      },
    });
  return wrap(lender);
}

/** A client like `client`, on the same connections, whose commands go to an interceptor. The original works as before. */
export function interceptNodeRedis(client: AnyClient, hooks: InterceptHooks): unknown {
  refuseTracking(client);
  if (checkInternals(client) !== 'client') return interceptLender(client, hooks);
  const transport = nodeRedisTransportOf(client);
  const diversion = new Diversion(Link.to(client as Client), transport, hooks.interceptorOn(transport));
  return standInFor(client as Client, diversion, (another) => hooks.wrapAnother(another));
}
