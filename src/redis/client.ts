// The clients that keyshard takes. Their types are structural, so that any copy of either library fits.

/** From ioredis or iovalkey: standalone, Sentinel or Cluster. */
export interface IoredisClient {
  readonly isCluster: boolean;
  readonly options: object;
  readonly status: string;
  sendCommand(command: never): unknown;
  // eslint-disable-next-line @typescript-eslint/no-explicit-any -- Redis and Cluster take different overrides
  duplicate(...overrides: any[]): IoredisClient;
  disconnect(): void;
  on(event: string, listener: () => void): unknown;
}

/** From node-redis: `createClient`, `createCluster` or `createSentinel`. */
export interface NodeRedisClient {
  readonly isOpen: boolean;
  hGetAll(key: never): unknown;
  HGETALL(key: never): unknown;
}

export type RedisClient = IoredisClient | NodeRedisClient;

/**
 * The property under which a client from `withSharding` keeps the client that it wraps. The symbol is a registered one,
 * since a process may have two copies of keyshard.
 */
export const ORIGINAL_CLIENT: unique symbol = Symbol.for('keyshard.client');

/** The client that `withSharding` has wrapped. Undefined if `client` does not come from `withSharding`. */
export function originalOf(client: RedisClient): RedisClient | undefined {
  return (client as { [ORIGINAL_CLIENT]?: RedisClient } | undefined)?.[ORIGINAL_CLIENT];
}
