import { isUtf8 } from 'node:buffer';
import { setMaxListeners } from 'node:events';
import { type Bytes, toBuffer, toBytes, toText } from '../../redis/bytes';
import { CommandError, noteCommandFailure } from '../../redis/failures';
import type { Endpoint, Monitor, Subscriber, SubscriberListener } from '../../redis/transport';
import { outsideAnyRequest } from '../outside-any-request';
import type { AnyClient, Client, ClientOptions } from './internals';
import { Link } from './link';

// The connections that keyshard opens for itself, beside the application's and with its settings.

/** The least timeout of a second connection. Its commands may wait, and a short timeout would cut them off. */
const LEAST_TIMEOUT_MS = 15_000;
const REPLICA_CONNECT_MS = 1000;

/** The error for a command that is given to a client that has ended, or has not begun to connect. */
export function closedError(cause?: unknown): Error {
  const error = new Error('The client is closed', { cause });
  noteCommandFailure(error);
  return error;
}

/**
 * Ends the sockets of one client of keyshard's own. The client's `destroy` would miss a socket that is still
 * connecting.
 */
export class SocketCloser {
  private readonly controller = new AbortController();

  constructor() {
    // A cluster has a socket for each node.
    setMaxListeners(0, this.controller.signal);
  }

  /** Options for a connection of keyshard's own, based on the application's `original`. `close` ends its socket. */
  optionsLike(original: ClientOptions = {}, socket: object = {}): object {
    const { timeout } = original.commandOptions ?? {};
    return {
      ...original,
      // node-redis has already copied the URL's parts into the options, and the URL would override any change to them.
      url: undefined,
      socket: { ...original.socket, ...socket, signal: this.controller.signal },
      commandOptions: timeout ? { timeout: Math.max(timeout, LEAST_TIMEOUT_MS) } : {},
      disableOfflineQueue: false,
      commandsQueueMaxLength: undefined,
      clientSideCache: undefined,
      emitInvalidate: false,
    };
  }

  close(client: AnyClient & { destroy(): unknown }): void {
    if (client.isOpen) client.destroy();
    this.controller.abort();
  }
}

export interface SideClient {
  readonly link: Link;
  /** Rejects if the client gives up connecting. Commands may be sent before it has settled. */
  readonly connected: Promise<unknown>;
  close(): void;
}

export function openSideClient({ client: original }: Link, overrides: object, socket?: object): SideClient {
  const closer = new SocketCloser();
  const client = original.duplicate({ ...closer.optionsLike(original.options, socket), ...overrides });
  // Failures reach the caller through its commands.
  client.on('error', () => undefined);
  const connected = outsideAnyRequest(() => client.connect());
  connected.catch(() => undefined);
  return { link: Link.to(client), connected, close: () => closer.close(client) };
}

/**
 * Opens a side client that neither reconnects nor follows a handoff, since either could hide a gap in what it receives.
 */
export function openOnce(node: Link, socket?: object): SideClient {
  const overrides = { maintNotifications: 'disabled', pingInterval: undefined };
  return openSideClient(node, overrides, { ...socket, reconnectStrategy: false });
}

function onLoss(client: Client, listener: (cause: unknown) => void): void {
  client.on('error', listener);
  client.on('end', () => listener('it was closed'));
}

export function subscriberOn(node: Link, listener: SubscriberListener): Subscriber {
  const side = openOnce(node);
  const { link } = side;
  const { client } = link;
  onLoss(client, () => listener.onClose());
  const onMessage = (message: Buffer, channel: Buffer): void =>
    listener.onMessage(toBytes(channel), toBytes(message));
  const letProcessExit = (): void => client.unref();
  const fail = (error: Error): never => {
    throw link.failureOf(error);
  };
  // node-redis finds a message's listeners by the channel's name as text.
  const subscribe = async (channel: Bytes): Promise<void> => {
    if (!isUtf8(toBuffer(channel))) {
      throw new CommandError('node-redis cannot listen to a name that is not UTF-8');
    }
    await client.subscribe(toText(channel), onMessage, true).then(letProcessExit, fail);
  };
  return {
    subscribe,
    unsubscribe: (channel) => client.unsubscribe(toText(channel)),
    ping: () => link.send(['PING']).then(letProcessExit),
    close: () => side.close(),
  };
}

export function monitorOn(node: Link, replica: Endpoint | undefined): Monitor {
  const side = openOnce(node, replica && { ...replica, connectTimeout: REPLICA_CONNECT_MS });
  const { link } = side;
  const start = async (onLine: (line: string) => void): Promise<boolean> => {
    await side.connected;
    try {
      await link.client.monitor((line) => onLine(String(line)));
      return true;
    } catch (error) {
      if (link.isReplyError(error as Error)) return false;
      throw error;
    }
  };
  return { start, loss: new Promise((resolve) => onLoss(link.client, resolve)), close: () => side.close() };
}
