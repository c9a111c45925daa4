import type { RedisClient } from '../redis/client';
import { Connection } from '../redis/connection';

export function connectionOf(client: RedisClient): Connection {
  return Connection.of(client);
}
