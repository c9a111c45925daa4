import type { Interceptor, Relay } from '../../redis/transport';
import { Diversion } from './diversion';
import {
  type AnyClient,
  checkInternals,
  type Client,
  type ClientOptions,
  unsupportedClient,
} from './internals';
import { type LenderHooks, lenderStandInFor } from './lender-stand-in';
import { Link } from './link';
import { standInFor } from './stand-in';
import { nodeRedisTransportOf, optionsOf } from './transport-of';

export interface InterceptHooks {
  /** Makes an interceptor. It is called once for a whole cluster, and otherwise once for each connection. */
  readonly interceptorOn: (relay: Relay<unknown>) => Interceptor<unknown>;
  /** Wraps a duplicate of the client, or a pool that it has made. */
  readonly wrapAnother: (another: AnyClient) => unknown;
}

/**
 * Throws for a client with client-side caching. Redis would report a change under the name of a shard, so what is
 * cached under the key's own name would never be invalidated.
 */
function refuseTracking(client: AnyClient): void {
  const options = optionsOf(client);
  const ofNodes = options.defaults ?? options.nodeClientOptions ?? {};
  const tracks = ({ clientSideCache, emitInvalidate }: ClientOptions): boolean =>
    Boolean(clientSideCache ?? emitInvalidate);
  if (!client.clientSideCache && !tracks(options) && !tracks(ofNodes)) return;
  throw unsupportedClient(
    'client-side caching, since Redis would not tell the cache when a sharded key changes. Give withSharding a client with no `clientSideCache` or `emitInvalidate`.',
  );
}

/**
 * The stand-ins for the clients that one lender lends (see `lender-stand-in.ts`). Each connection has one, for as long
 * as it lasts.
 */
class Loans implements LenderHooks {
  private readonly standIns = new WeakMap<AnyClient, Client>();
  private readonly diversions = new Set<Diversion>();
  /** The interceptor that all the nodes of a cluster share, since a call on one node may need the others. */
  private readonly ofCluster: Interceptor<unknown> | undefined;

  constructor(
    private readonly lender: AnyClient,
    private readonly hooks: InterceptHooks,
  ) {
    const isCluster = checkInternals(lender) === 'cluster';
    this.ofCluster = isCluster ? hooks.interceptorOn(nodeRedisTransportOf(lender)) : undefined;
  }

  wrapLent(lent: AnyClient): unknown {
    const known = this.standIns.get(lent);
    if (known) return known;
    return checkInternals(lent) === 'client' ? this.wrapClient(lent as Client) : lenderStandInFor(lent, this);
  }

  wrapDuplicate(copy: AnyClient): unknown {
    return this.hooks.wrapAnother(copy);
  }

  whenIdle(step: () => void): void {
    const idle = (diversion: Diversion): Promise<void> =>
      new Promise((resolve) => diversion.whenIdle(resolve));
    void Promise.all(Array.from(this.diversions, idle)).then(step);
  }

  private wrapClient(client: Client): Client {
    const { lender, hooks, ofCluster } = this;
    const transport = nodeRedisTransportOf(ofCluster ? lender : client, lender);
    const diversion = new Diversion(Link.to(client), transport, ofCluster ?? hooks.interceptorOn(transport));
    // A duplicate of a node's client knows nothing of the cluster, and so could not reach the shards.
    const standIn = standInFor(client, diversion, ofCluster ? (another) => another : hooks.wrapAnother);
    this.standIns.set(client, standIn);
    this.diversions.add(diversion);
    client._self.on('end', () => this.diversions.delete(diversion));
    return standIn;
  }
}

/** A client like `client`, on the same connections, whose commands go to an interceptor. The original works as before. */
export function interceptNodeRedis(client: AnyClient, hooks: InterceptHooks): unknown {
  refuseTracking(client);
  if (checkInternals(client) !== 'client') return lenderStandInFor(client, new Loans(client, hooks));
  const transport = nodeRedisTransportOf(client);
  const diversion = new Diversion(Link.to(client as Client), transport, hooks.interceptorOn(transport));
  return standInFor(client as Client, diversion, hooks.wrapAnother);
}
