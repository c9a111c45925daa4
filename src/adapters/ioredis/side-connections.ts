import { once } from 'node:events';
import type { Socket } from 'node:net';
import { createInterface } from 'node:readline';
import { toBuffer, toBytes } from '../../redis/bytes';
import { encodeCommand } from '../../redis/command';
import { unlessBlocked } from '../../redis/failures';
import type { Endpoint, Monitor, Subscriber, SubscriberListener } from '../../redis/transport';
import { outsideAnyRequest } from '../outside-any-request';
import type { Client } from './internals';

// Connections to one node, beside the application's, that Redis writes to unasked.

interface SubscribingClient extends Client {
  subscribe(channel: Buffer): Promise<unknown>;
  unsubscribe(channel: Buffer): Promise<unknown>;
  ping(): Promise<unknown>;
}

const REPLICA_CONNECT_MS = 1000;

// No reconnecting by ioredis: its timers would keep the process alive, and a gap could pass unseen.
const SUBSCRIBER_OPTIONS = {
  lazyConnect: true,
  retryStrategy: null,
  sentinelRetryStrategy: null,
  failoverDetector: false,
  enableOfflineQueue: true,
  enableAutoPipelining: false,
  enableReadyCheck: false,
  disconnectTimeout: 0,
  keyPrefix: '',
};

const MONITOR_OPTIONS = {
  lazyConnect: false,
  retryStrategy: null,
  enableReadyCheck: false,
  protocol: 2,
  replyMapping: 'legacy',
};

export function subscriberOn(node: Client, listener: SubscriberListener): Subscriber {
  const client = node.duplicate(SUBSCRIBER_OPTIONS) as SubscribingClient;
  client.on('error', () => undefined);
  client.on('close', () => listener.onClose());
  client.on('messageBuffer', (channel: Buffer, message: Buffer) => {
    listener.onMessage(toBytes(channel), toBytes(message));
  });
  const letProcessExit = (): unknown => (client.stream as Socket | undefined)?.unref();
  return {
    subscribe: (channel) => outsideAnyRequest(() => client.subscribe(toBuffer(channel))).then(letProcessExit),
    unsubscribe: (channel) => client.unsubscribe(toBuffer(channel)),
    ping: () => outsideAnyRequest(() => client.ping()).then(letProcessExit),
    close: () => client.disconnect(),
  };
}

/**
 * A MONITOR connection with the settings of `node`. ioredis only opens the socket and logs in, and the lines are read
 * from the socket here. ioredis 5's own `monitor` throws where nothing can catch it, if lines come just as it starts or
 * ends. `ping` sends a PING on the new client.
 */
export function monitorOn(
  node: Client,
  replica: Endpoint | undefined,
  ping: (client: Client) => Promise<unknown>,
): Monitor {
  const elsewhere = replica && {
    ...replica,
    sentinels: undefined,
    path: undefined,
    connectTimeout: REPLICA_CONNECT_MS,
  };
  const client = node.duplicate({ ...MONITOR_OPTIONS, ...elsewhere });
  const loss = new Promise((resolve) => {
    client.on('error', resolve);
    client.on('end', () => resolve('it was closed'));
  });
  const start = async (onLine: (line: string) => void): Promise<boolean> => {
    await new Promise<void>((resolve) => client.on('ready', resolve));
    // Once the PING is answered, so is the handshake, and ioredis needs no more of the socket's data.
    await unlessBlocked(ping(client));
    const socket = (client.stream as Socket).removeAllListeners('data');
    const lines = createInterface({ input: socket, crlfDelay: Infinity }).on('error', () => undefined);
    // The first line is the reply to MONITOR itself.
    lines.once('line', () => lines.on('line', onLine));
    socket.write(encodeCommand('MONITOR', []));
    const [reply] = (await once(lines, 'line')) as [string];
    return reply === '+OK';
  };
  return { start, loss, close: () => client.disconnect() };
}
