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
  /** For a command that only reads. */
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
    // The check needs INFO, which an ACL may block; HELLO below does its job.
    enableReadyCheck: false,
  };
}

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
    // The check asks any node, and a dead one would hide that the others can be reached.
    enableReadyCheck: false,
    redisOptions: nodeOptions(address, () => client.nodes().map(({ options }) => options.host!)),
    clusterRetryStrategy: (attempts) =>
      isConnected() && attempts <= CLUSTER_RECONNECTS ? RECONNECT_MS : null,
    // A certificate names the host, not its address.
    ...(address.tls && { dnsLookup: (host, found) => found(null, host) }),
  });
  return client;
}

/** ioredis rejects with "Connection is closed", and gives the cause only as an event. */
async function open(client: Client): Promise<void> {
  let cause: unknown;
  client.on('error', (error: Error & { lastNodeError?: Error }) => (cause ??= error.lastNodeError ?? error));
  await client.connect().catch((error: unknown) => (cause ??= error));
  // A failed SELECT is only an event too, and would leave the client in database 0.
  if (cause !== undefined && (client.status !== 'ready' || (cause as Error).name === 'ReplyError')) {
    throw cause as Error;
  }
}

async function greet(client: Redis): Promise<Record<string, unknown>> {
  const reply = (await client.call('HELLO')) as unknown[];
  return Object.fromEntries(
    reply.flatMap((item, index) => (index % 2 === 0 ? [[item, reply[index + 1]]] : [])),
  ) as Record<string, unknown>;
}

function reasonFor(error: unknown): string {
  const message = messageOf(error) || ((error as NodeJS.ErrnoException).code ?? 'no answer');
  if (/WRONGPASS|invalid password/.test(message)) return 'the user name or password is wrong';
  if (message.startsWith('NOAUTH')) return 'it needs a password; put it in the URL';
  // This reply repeats the command's arguments.
  return message.startsWith('ERR unknown command')
    ? 'keyshard needs Redis 7.0 or later, or Valkey'
    : message.replace(/\.$/, '');
}

/** Connects within five seconds, and finds out whether the address is a cluster. */
export async function connect(
  address: Address,
  { keyPrefix = '', takesReplica = false }: ConnectOptions = {},
): Promise<Client> {
  let isConnected = false;
  let client: Client = singleServer(address, keyPrefix, () => isConnected);
  const establish = async (first: Redis): Promise<void> => {
    await open(first);
    const { mode, role, version } = await greet(first);
    if (parseInt(String(version), 10) < 7) {
      throw new Error(`keyshard needs Redis 7.0 or later, and this is ${String(version)}`);
    }
    if (mode === 'sentinel') throw new Error('it is a Sentinel; use redis+sentinel://host:port/name');
    if (mode !== 'cluster' && role !== 'master' && !takesReplica) {
      throw new Error("it is a replica; give the primary's address");
    }
    if (mode !== 'cluster') return;
    if (address.path) throw new Error('it is a node of a cluster; give its host and port');
    first.disconnect();
    await open((client = cluster(address, keyPrefix, () => isConnected)));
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
