/** An ioredis 5 or 6 client: standalone, Sentinel or Cluster. Structural, so that any copy of ioredis fits. */
export interface RedisClient {
  readonly isCluster: boolean;
  readonly options: object;
  readonly status: string;
  sendCommand(command: never): unknown;
  // eslint-disable-next-line @typescript-eslint/no-explicit-any -- Redis and Cluster take different overrides
  duplicate(...overrides: any[]): RedisClient;
  disconnect(): void;
  on(event: string, listener: () => void): unknown;
}
