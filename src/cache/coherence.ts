import { setTimeout as sleep } from 'node:timers/promises';
import { type Bytes, toText } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { type Bus, busOf, type Listener } from './bus';
import type { Copies } from './copies';
import { joined } from './joined';
import { nodeCallerOf } from './node-caller';
import type { Tuning } from './options';
import type { Problems } from './problems';

export interface WatchedRead {
  /** A write, or a gap in the subscription, came after this read began. Its result must not be kept. */
  isOvertaken: boolean;
  readonly startedAt: number;
}

/** The first reads wait for the subscription for this share of `timeoutMs`. */
const SUBSCRIBE_SHARE_OF_WAIT = 1 / 4;

/** Keeps a process's copies in step with other processes' writes, which are announced on a Pub/Sub channel. */
export class Coherence<Result> implements Listener {
  /** By id, the read under way whose result a new caller may share. */
  private readonly joinable = new Map<string, Promise<Result>>();
  /** By id, all reads under way, oldest first. */
  private readonly reading = new Map<string, Set<WatchedRead>>();
  private bus: Bus | undefined;
  private stopListening: (() => void) | undefined;
  /** Set only while the first reads wait for the subscription to begin. */
  private firstSubscription: Promise<unknown> | undefined;

  constructor(
    private readonly connection: Connection,
    private readonly channel: Bytes,
    private readonly tuning: Tuning,
    private readonly copies: Copies,
    private readonly problems: Problems,
  ) {}

  get isLive(): boolean {
    return this.bus?.isLive(this.channel) ?? false;
  }

  /**
   * Lets concurrent callers share one read of an id. A caller must not join a read that began before a write, so reads
   * are shared only while the subscription, which tells of writes, is live or just starting.
   */
  join(id: string, start: () => Promise<Result>): Promise<Result> {
    this.subscribe();
    if (!this.isLive && !this.firstSubscription) return start();
    // A subscription can break in silence, so a read is joined for no longer than a local copy would last.
    const [oldest] = this.reading.get(id) ?? [];
    if (oldest && performance.now() - oldest.startedAt > this.tuning.localTtlMs) this.joinable.delete(id);
    return joined(this.joinable, id, start);
  }

  /** Runs a read, and marks it as overtaken if the id is written meanwhile. */
  async watch(id: string, work: (read: WatchedRead) => Promise<Result>): Promise<Result> {
    this.subscribe();
    if (this.firstSubscription) await this.firstSubscription;
    const read = { isOvertaken: false, startedAt: performance.now() };
    const reads = this.reading.get(id) ?? new Set();
    reads.add(read);
    this.reading.set(id, reads);
    try {
      return await work(read);
    } finally {
      reads.delete(read);
      if (reads.size === 0) this.reading.delete(id);
    }
  }

  forget(id: string): void {
    this.copies.forget(id);
    this.overtake(id);
  }

  /** A write is announced as `<version> <id>`. */
  onMessage(message: Bytes): void {
    const space = message.indexOf(' ');
    const version = Number(message.slice(0, space));
    const id = toText(message.slice(space + 1) as Bytes);
    this.forget(id);
    this.copies.onWrite(id, version);
  }

  onGap(): void {
    this.copies.onGap();
    for (const id of this.reading.keys()) this.overtake(id);
  }

  onRefused(error: Error): void {
    this.problems.onError(error, 'may not subscribe, so it keeps no local copies');
  }

  check(): void {
    this.bus?.check();
  }

  close(): void {
    this.stopListening?.();
  }

  private overtake(id: string): void {
    this.joinable.delete(id);
    for (const read of this.reading.get(id) ?? []) read.isOvertaken = true;
  }

  /**
   * Subscribes to the announcements of writes, if this cache keeps local copies. A copy may be kept only if its read
   * was sent after the subscription began, so the first reads wait briefly.
   */
  private subscribe(): void {
    const { channel, tuning } = this;
    const keepsCopies = tuning.localTtlMs > 0 || tuning.staleIfErrorMs > 0;
    if (this.isLive || !keepsCopies) return;
    if (this.bus) {
      void this.bus.subscribe(channel);
      return;
    }

    const bus = busOf(this.connection);
    this.bus = bus;
    this.stopListening = bus.listen(channel, this);
    const subscribed = bus.subscribe(channel) ?? this.subscribeOnceConnected(bus);
    const patience = sleep(tuning.timeoutMs * SUBSCRIBE_SHARE_OF_WAIT, undefined, { ref: false });
    this.firstSubscription = Promise.race([subscribed.catch(() => undefined), patience]).finally(() => {
      this.firstSubscription = undefined;
    });
  }

  /** A cluster client knows no node to subscribe on until it has connected. Asking for the topology waits for that. */
  private async subscribeOnceConnected(bus: Bus): Promise<void> {
    await nodeCallerOf(this.connection).topology.refresh();
    await bus.subscribe(this.channel);
  }
}
