import { describe, invalidArgument } from '../arguments';
import type { RedisClient } from '../redis/client';
import { Connection } from '../redis/connection';
import { isIoredis, ORIGINAL_CLIENT } from './ioredis/internals';
import { IoredisTransport } from './ioredis/ioredis-transport';

const transports = new WeakMap<RedisClient, IoredisTransport>();

function describeClient(client: unknown): string {
  const isOfAnotherLibrary = typeof (client as Partial<RedisClient> | undefined)?.duplicate === 'function';
  if (!isOfAnotherLibrary) return describe(client);
  return 'a client of another library, such as node-redis. Connect that one through `keyshard proxy`';
}

/** The transport of one of the application's clients. A client from `withSharding` shares that of its original. */
export function transportOf(client: RedisClient): IoredisTransport {
  let transport = transports.get(client);
  if (transport) return transport;
  if (!isIoredis(client)) {
    throw invalidArgument(`The first argument must be an ioredis client, not ${describeClient(client)}.`);
  }
  const original = (client as { [ORIGINAL_CLIENT]?: RedisClient })[ORIGINAL_CLIENT];
  transport = original ? transportOf(original) : new IoredisTransport(client);
  transports.set(client, transport);
  return transport;
}

export function connectionOf(client: RedisClient): Connection {
  return Connection.over(transportOf(client));
}
