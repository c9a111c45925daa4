import { ioredisTransportOf } from '../adapters/connection-of';
import { standInFor } from '../adapters/ioredis/stand-in';
import { interceptNodeRedis } from '../adapters/node-redis/intercept';
import { type AnyClient, isNodeRedis, keyPrefixOf } from '../adapters/node-redis/internals';
import { invalidArgument } from '../arguments';
import { Router } from '../execute/router';
import { Scope, type ShardingOptions } from '../execute/scope';
import { toBytes } from '../redis/bytes';
import { originalOf, type RedisClient } from '../redis/client';
import { CONNECTION_COMMANDS } from './connection-commands';
import { NodeListing } from './node-listing';

function wrapIoredis(client: RedisClient, options: ShardingOptions): unknown {
  const transport = ioredisTransportOf(client);
  const router = new Router(transport, new Scope(options, transport.prefix), CONNECTION_COMMANDS);
  return standInFor(transport, router, {
    wrapDuplicate: (copy) => withSharding(copy, options),
    wrapNode(node) {
      const nodeTransport = ioredisTransportOf(node);
      return standInFor(nodeTransport, new NodeListing(router.session, nodeTransport));
    },
  });
}

function wrapNodeRedis(client: AnyClient, options: ShardingOptions): unknown {
  const scope = new Scope(options, toBytes(keyPrefixOf(client)));
  return interceptNodeRedis(client, {
    interceptorOn: (relay) => new Router(relay, scope, CONNECTION_COMMANDS),
    wrapAnother: (another) => wrapNodeRedis(another, options),
  });
}

/**
 * A client of the same type, on the same connection, for which the keys that match `keys` may be sharded.
 * The client that is passed works as before.
 */
export function withSharding<Client extends RedisClient>(client: Client, options: ShardingOptions): Client {
  if (originalOf(client)) {
    throw invalidArgument('This client already comes from withSharding. Give all the keys to one call.');
  }
  return (isNodeRedis(client) ? wrapNodeRedis(client, options) : wrapIoredis(client, options)) as Client;
}
