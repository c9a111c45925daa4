import type { Bytes } from '../redis/bytes';
import { perClient } from '../redis/client-state';
import type { Connection } from '../redis/connection';
import { isReplyError } from '../redis/failures';
import type { Subscriber } from '../redis/transport';

export interface Listener {
  onMessage(message: Bytes): void;
  /** The subscription has begun or ended, so messages may have been missed. */
  onGap(): void;
  onRefused(error: Error): void;
}

interface Channel {
  /** Weak, so that a cache which is dropped without `close` does not stay in memory. */
  readonly listeners: Set<WeakRef<Listener>>;
  subscribing?: Promise<void>;
  isLive: boolean;
  /** When the ACL last denied the subscription. */
  deniedAt?: number;
}

const RETRY_MS = 250;
const PING_MS = 1000;
const SILENCE_MS = 2000;

export const busOf = perClient((connection) => new Bus(connection));
const forgetter = new FinalizationRegistry<() => void>((forget) => forget());

/**
 * The one Pub/Sub connection that all caches of a client share. It has no timer: it is opened, checked and reopened
 * only when a cache is used.
 */
export class Bus {
  private subscriber: Subscriber | undefined;
  private readonly channels = new Map<Bytes, Channel>();
  private lostAt = -Infinity;
  private pingedAt = 0;
  private awaitsAnswerSince: number | undefined;

  constructor(private readonly connection: Connection) {
    connection.onEnd(() => this.drop());
  }

  /** Adds a listener to a channel, without subscribing yet. Returns a function that removes the listener. */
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

  /**
   * Subscribes to a channel that has a listener, or joins the attempt that was already made. Undefined if no attempt
   * can be made now, as when the last one failed a moment ago or the client has not connected.
   */
  subscribe(name: Bytes): Promise<void> | undefined {
    const channel = this.channels.get(name);
    if (!channel || channel.subscribing) return channel?.subscribing;
    const failedAt = Math.max(this.lostAt, channel.deniedAt ?? -Infinity);
    if (performance.now() - failedAt < RETRY_MS || this.connection.hasEnded) return undefined;
    this.subscriber ??= this.connect();
    const { subscriber } = this;
    if (!subscriber) return undefined;
    let isDenied = false;
    const request = subscriber.subscribe(name).catch((error: Error) => {
      if (isReplyError(error)) for (const listener of channel.listeners) listener.deref()?.onRefused(error);
      // A denial concerns this channel alone, so the connection stays open for the others.
      isDenied = isReplyError(error, 'NOPERM');
      if (!isDenied) throw error;
    });
    channel.subscribing = this.answered(subscriber, request).then(() => {
      if (this.subscriber !== subscriber) return;
      if (isDenied) {
        channel.deniedAt = performance.now();
        channel.subscribing = undefined;
        return;
      }
      channel.isLive = true;
      for (const listener of channel.listeners) listener.deref()?.onGap();
    });
    return channel.subscribing;
  }

  /**
   * Pings the connection, and drops it if it has been silent for too long, since a connection can die without closing.
   * It is called now and then while a cache is in use.
   */
  check(): void {
    const now = performance.now();
    if (this.awaitsAnswerSince !== undefined && now - this.awaitsAnswerSince > SILENCE_MS) this.drop();
    if (!this.subscriber || now - this.pingedAt < PING_MS) return;
    this.pingedAt = now;
    void this.answered(this.subscriber, this.subscriber.ping());
  }

  /**
   * Makes the function that removes a listener. It is made here, outside `listen`, so that its closure does not hold
   * the listener, which could then never be garbage-collected.
   */
  private forgetting(name: Bytes, channel: Channel, reference: WeakRef<Listener>): () => void {
    return () => {
      if (!channel.listeners.delete(reference) || channel.listeners.size > 0) return;
      this.channels.delete(name);
      if (this.channels.size === 0) this.drop(false);
      else this.subscriber?.unsubscribe(name).catch(() => undefined);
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
    if (!isAnswered) this.drop();
  }

  private connect(): Subscriber | undefined {
    const subscriber: Subscriber | undefined = this.connection.transport.openSubscriber!({
      onMessage: (name, message) => {
        for (const listener of this.channels.get(name)?.listeners ?? []) listener.deref()?.onMessage(message);
      },
      onClose: () => {
        if (this.subscriber === subscriber) this.drop();
      },
    });
    return subscriber;
  }

  private drop(isFailure = true): void {
    const { subscriber } = this;
    this.subscriber = undefined;
    this.awaitsAnswerSince = undefined;
    if (isFailure) this.lostAt = performance.now();
    subscriber?.close();
    for (const channel of this.channels.values()) {
      const wasLive = channel.isLive;
      channel.isLive = false;
      channel.subscribing = undefined;
      if (wasLive) for (const listener of channel.listeners) listener.deref()?.onGap();
    }
  }
}
