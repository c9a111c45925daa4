import type { Socket } from 'node:net';
import { type Bytes, toBuffer, toBytes } from '../redis/bytes';
import { perClient } from '../redis/client-state';
import type { Connection } from '../redis/connection';
import { isReplyError } from '../redis/failures';

export interface Listener {
  onMessage(message: Bytes): void;
  /** The subscription has begun or ended, so messages may have been missed. */
  onGap(): void;
  onRefused(error: Error): void;
}

/** The little of ioredis's Redis class that a subscriber needs. */
interface Subscriber {
  readonly stream?: Socket;
  duplicate(options: object): Subscriber;
  subscribe(channel: Buffer): Promise<unknown>;
  unsubscribe(channel: Buffer): Promise<unknown>;
  ping(): Promise<unknown>;
  disconnect(): void;
  on(event: 'messageBuffer', listener: (channel: Buffer, message: Buffer) => void): unknown;
  on(event: string, listener: () => void): unknown;
}

interface Channel {
  /** Weak, so that a cache which is dropped without `close` does not stay in memory. */
  readonly listeners: Set<WeakRef<Listener>>;
  subscribing?: Promise<void>;
  isLive: boolean;
}

const RETRY_MS = 250;
const PING_MS = 1000;
const SILENCE_MS = 2000;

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

export const busOf = perClient((connection) => new Bus(connection));
const forgetter = new FinalizationRegistry<() => void>((forget) => forget());

/** One subscribing connection for all caches of a client. It is made, checked and remade only by their use. */
export class Bus {
  private subscriber: Subscriber | undefined;
  private readonly channels = new Map<Bytes, Channel>();
  private lostAt = -Infinity;
  private pingedAt = 0;
  private awaitsAnswerSince: number | undefined;

  constructor(private readonly connection: Connection) {
    connection.onEnd(() => this.drop());
  }

  /** Returns the function that ends it. */
  listen(name: Bytes, listener: Listener): () => void {
    const channel = this.channels.get(name) ?? { listeners: new Set(), isLive: false };
    const reference = new WeakRef(listener);
    this.channels.set(name, channel);
    channel.listeners.add(reference);
    const forget = this.forgetting(name, channel, reference);
    forgetter.register(listener, forget);
    return forget;
  }

  isLive(name: Bytes): boolean {
    return this.channels.get(name)?.isLive ?? false;
  }

  /** Settles when the present attempt does. Undefined if the last one failed a moment ago. */
  subscribe(name: Bytes): Promise<void> | undefined {
    const channel = this.channels.get(name);
    if (!channel || channel.subscribing) return channel?.subscribing;
    if (performance.now() - this.lostAt < RETRY_MS || this.connection.hasEnded) return undefined;
    const subscriber = (this.subscriber ??= this.connect());
    if (!subscriber) return undefined;
    const request = subscriber.subscribe(toBuffer(name)).catch((error: Error) => {
      for (const listener of isReplyError(error) ? channel.listeners : []) listener.deref()?.onRefused(error);
      throw error;
    });
    return (channel.subscribing = this.answered(subscriber, request).then(() => {
      if (this.subscriber !== subscriber) return;
      channel.isLive = true;
      for (const listener of channel.listeners) listener.deref()?.onGap();
    }));
  }

  /** Called while a cache is in use: a connection can die without closing. */
  check(): void {
    const now = performance.now();
    if (this.awaitsAnswerSince !== undefined && now - this.awaitsAnswerSince > SILENCE_MS) return this.drop();
    if (!this.subscriber || now - this.pingedAt < PING_MS) return;
    this.pingedAt = now;
    void this.answered(this.subscriber, this.subscriber.ping());
  }

  private forgetting(name: Bytes, channel: Channel, reference: WeakRef<Listener>): () => void {
    return () => {
      if (!channel.listeners.delete(reference) || channel.listeners.size > 0) return;
      this.channels.delete(name);
      if (this.channels.size === 0) this.drop(false);
      else this.subscriber?.unsubscribe(toBuffer(name)).catch(() => undefined);
    };
  }

  private async answered(subscriber: Subscriber, request: Promise<unknown>): Promise<void> {
    this.awaitsAnswerSince ??= performance.now();
    const isAnswered = await request.then(
      () => true,
      () => false,
    );
    if (this.subscriber !== subscriber) return;
    this.awaitsAnswerSince = undefined;
    if (isAnswered) subscriber.stream?.unref();
    else this.drop();
  }

  private connect(): Subscriber | undefined {
    const { client } = this.connection;
    // A message reaches every node of a cluster, and ioredis's own cluster subscriber hides its reconnects.
    const nodes = (client.isCluster
      ? [...this.connection.nodeClients.values()]
      : [client]) as unknown as Subscriber[];
    const subscriber = nodes[Math.floor(Math.random() * nodes.length)]?.duplicate(SUBSCRIBER_OPTIONS);
    subscriber?.on('error', () => undefined);
    subscriber?.on('close', () => this.subscriber === subscriber && this.drop());
    subscriber?.on('messageBuffer', (name, message) => {
      for (const listener of this.channels.get(toBytes(name))?.listeners ?? []) {
        listener.deref()?.onMessage(toBytes(message));
      }
    });
    return subscriber;
  }

  private drop(isFailure = true): void {
    const { subscriber } = this;
    this.subscriber = this.awaitsAnswerSince = undefined;
    if (isFailure) this.lostAt = performance.now();
    subscriber?.disconnect();
    for (const channel of this.channels.values()) {
      const wasLive = channel.isLive;
      [channel.isLive, channel.subscribing] = [false, undefined];
      for (const listener of wasLive ? channel.listeners : []) listener.deref()?.onGap();
    }
  }
}
