import { describe, invalidArgument } from '../arguments';
import { originalOf, type RedisClient } from '../redis/client';
import { Connection } from '../redis/connection';
import type { Transport } from '../redis/transport';
import { isIoredis } from './ioredis/internals';
import { IoredisTransport } from './ioredis/ioredis-transport';
import { isNodeRedis } from './node-redis/internals';
import { nodeRedisTransportOf } from './node-redis/transport-of';

const transports = new WeakMap<RedisClient, IoredisTransport>();

function describeClient(client: unknown): string {
  if (client instanceof Promise) return "a promise. Await the client's connect() first";
  const isOfAnotherLibrary = typeof (client as { get?: unknown } | undefined)?.get === 'function';
  if (!isOfAnotherLibrary) return describe(client);
  return 'a client of another library. Connect that one through `keyshard proxy`';
}

export function ioredisTransportOf(client: RedisClient): IoredisTransport {
  let transport = transports.get(client);
  if (transport) return transport;
  if (!isIoredis(client)) {
    throw invalidArgument(
      `The first argument must be an ioredis or node-redis client, not ${describeClient(client)}.`,
    );
  }
  transport = new IoredisTransport(client);
  transports.set(client, transport);
  return transport;
}

/**
 * The transport of one of the application's clients. A client from `withSharding` shares the transport of the client
 * that it wraps.
 */
function transportOf(given: RedisClient): Transport {
  const client = originalOf(given) ?? given;
  return isNodeRedis(client) ? nodeRedisTransportOf(client) : ioredisTransportOf(client);
}

export function connectionOf(client: RedisClient): Connection {
  return Connection.over(transportOf(client));
}
