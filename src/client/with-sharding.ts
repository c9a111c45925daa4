import { transportOf } from '../adapters/connection-of';
import { standInFor } from '../adapters/ioredis/stand-in';
import { invalidArgument } from '../arguments';
import { Router } from '../execute/router';
import { Scope, type ShardingOptions } from '../execute/scope';
import type { RedisClient } from '../redis/client';
import { NodeListing } from './node-listing';

/**
 * A client of the same type, on the same connection, for which the keys that match `keys` may be sharded.
 * The client that is passed is not changed.
 */
export function withSharding<Client extends RedisClient>(client: Client, options: ShardingOptions): Client {
  const transport = transportOf(client);
  if ((transport.client as RedisClient) !== client) {
    throw invalidArgument('This client already comes from withSharding. Give all the keys to one call.');
  }
  const router = new Router(transport, new Scope(options, transport.prefix));
  return standInFor(transport, router, {
    wrapDuplicate: (copy) => withSharding(copy, options),
    wrapNode(node) {
      const nodeTransport = transportOf(node);
      return standInFor(nodeTransport, new NodeListing(router.session, nodeTransport));
    },
  }) as Client;
}
