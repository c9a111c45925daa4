import { Cluster, Redis, type RedisOptions } from 'ioredis';
import { KeyshardError, messageOf } from '../errors';
import { tlsFor } from '../redis/tls';
import { type Address, describeAddress } from './address';

export type Client = Redis | Cluster;

const CONNECT_MS = 3500;
const COMMAND_MS = 15_000;
const RECONNECT_MS = 250;
const CLUSTER_RECONNECTS = 120;

export interface ConnectOptions {
  keyPrefix?: string;
  /** Accept the address of a replica. Set it for a command that only reads. */
  takesReplica?: boolean;
}

function nodeOptions(
  { username, password, tls, endpoints, db, family, path }: Address,
  nodeNames = (): string[] => [],
): RedisOptions {
  return {
    username,
    password,
    db,
    path,
    ...(family !== undefined && { family }),
    tls: tls ? tlsFor(endpoints[0]!.host, () => [endpoints[0]!.host, ...nodeNames()]) : undefined,
    protocol: 2,
    connectTimeout: CONNECT_MS,
    commandTimeout: COMMAND_MS,
    disconnectTimeout: 100,
    // The ready check needs INFO, which an ACL may block. `checkServer` sends HELLO instead.
    enableReadyCheck: false,
  };
}

/**
 * A client for one server, directly or through Sentinels. It retries a connection only after `isConnected` has become
 * true, so that a wrong address fails at once.
 */
function singleServer(address: Address, keyPrefix: string, isConnected: () => boolean): Redis {
  const { sentinel, endpoints, tls } = address;
  const reconnect = (): number | null => (isConnected() ? RECONNECT_MS : null);
  const viaSentinels: RedisOptions | undefined = sentinel && {
    sentinels: [...endpoints],
    name: sentinel.name,
    sentinelUsername: sentinel.username,
    sentinelPassword: sentinel.password,
    sentinelRetryStrategy: reconnect,
    sentinelCommandTimeout: 1000,
    failoverDetector: true,
    ...(tls && { enableTLSForSentinelMode: true, tls: {}, sentinelTLS: {} }),
  };
  return new Redis({
    ...nodeOptions(address),
    ...(viaSentinels ?? endpoints[0]),
    keyPrefix,
    lazyConnect: true,
    enableOfflineQueue: false,
    maxRetriesPerRequest: 0,
    retryStrategy: reconnect,
    // After a failover the old primary may still answer, as a replica.
    reconnectOnError: (error) => error.message.startsWith('READONLY'),
  });
}

function cluster(address: Address, keyPrefix: string, isConnected: () => boolean): Cluster {
  const client: Cluster = new Cluster([...address.endpoints], {
    keyPrefix,
    lazyConnect: true,
    // The ready check asks any one node, and a dead one would hide that the others can be reached.
    enableReadyCheck: false,
    redisOptions: nodeOptions(address, () => client.nodes().map(({ options }) => options.host!)),
    clusterRetryStrategy: (attempts) =>
      isConnected() && attempts <= CLUSTER_RECONNECTS ? RECONNECT_MS : null,
    // A certificate names the host, not its address.
    ...(address.tls && { dnsLookup: (host, found) => found(null, host) }),
  });
  return client;
}

/** Connects, or rejects with the real cause. ioredis says "Connection is closed", and emits the cause as an event. */
async function open(client: Client): Promise<void> {
  let cause: Error | undefined;
  client.on('error', (error: Error & { lastNodeError?: Error }) => {
    cause ??= error.lastNodeError ?? error;
  });
  await client.connect().catch((error: Error) => {
    cause ??= error;
  });
  if (!cause) return;
  // ioredis reports a refused SELECT only as an event too, and leaves the client ready in database 0. So an error reply
  // fails the connection even if the client is ready.
  if (client.status !== 'ready' || cause.name === 'ReplyError') throw cause;
}

/** The fields of the reply to HELLO. */
async function greet(client: Redis): Promise<Record<string, unknown>> {
  const reply = (await client.call('HELLO')) as unknown[];
  const fields: Record<string, unknown> = {};
  for (let at = 0; at < reply.length; at += 2) fields[String(reply[at])] = reply[at + 1];
  return fields;
}

/** Rejects with the reason if keyshard cannot work with this server. */
async function checkServer(
  client: Redis,
  address: Address,
  { takesReplica }: ConnectOptions,
): Promise<{ isCluster: boolean }> {
  const { mode, role, version } = await greet(client);
  const isCluster = mode === 'cluster';
  if (parseInt(String(version), 10) < 7) {
    throw new Error(`keyshard needs Redis 7.0 or later, and this is ${String(version)}`);
  }
  if (mode === 'sentinel') throw new Error('it is a Sentinel; use redis+sentinel://host:port/name');
  if (!isCluster && role !== 'master' && !takesReplica) {
    throw new Error("it is a replica; give the primary's address");
  }
  if (isCluster && address.path) throw new Error('it is a node of a cluster; give its host and port');
  return { isCluster };
}

function reasonFor(error: unknown): string {
  const message = messageOf(error) || ((error as NodeJS.ErrnoException).code ?? 'no answer');
  if (/WRONGPASS|invalid password/.test(message)) return 'the user name or password is wrong';
  if (message.startsWith('NOAUTH')) return 'it needs a password; put it in the URL';
  // The server knows no HELLO. Its reply is not shown, since it repeats the command's arguments.
  if (message.startsWith('ERR unknown command')) return 'keyshard needs Redis 7.0 or later, or Valkey';
  return message.replace(/\.$/, '');
}

/** Connects, or fails after CONNECT_MS. If the address is a node of a cluster, the result is a cluster client. */
export async function connect(
  address: Address,
  { keyPrefix = '', takesReplica = false }: ConnectOptions = {},
): Promise<Client> {
  let isConnected = false;
  let client: Client = singleServer(address, keyPrefix, () => isConnected);
  const establish = async (first: Redis): Promise<void> => {
    await open(first);
    const { isCluster } = await checkServer(first, address, { takesReplica });
    if (!isCluster) return;
    first.disconnect();
    client = cluster(address, keyPrefix, () => isConnected);
    await open(client);
  };

  let timer: NodeJS.Timeout | undefined;
  const deadline = new Promise<never>((_, reject) => {
    timer = setTimeout(reject, CONNECT_MS, new Error(`no answer within ${CONNECT_MS / 1000} s`));
  });
  try {
    await Promise.race([establish(client), deadline]);
    isConnected = true;
    return client;
  } catch (error) {
    client.disconnect();
    throw new KeyshardError(
      'UNAVAILABLE',
      `Cannot connect to ${describeAddress(address)}: ${reasonFor(error)}.`,
    );
  } finally {
    clearTimeout(timer);
  }
}
