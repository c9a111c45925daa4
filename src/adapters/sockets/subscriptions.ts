import type { Bytes } from '../../redis/bytes';
import type { Keyword } from '../../redis/command';
import { decode } from './resp';

/**
 * The commands that Redis answers by confirmations alone, each with its kind of subscription: `p` for patterns, `s` for
 * shard channels, and none for ordinary channels. A confirmation's name starts with that letter.
 */
const KIND_BY_COMMAND = new Map([
  ['PSUBSCRIBE', 'p'],
  ['PUNSUBSCRIBE', 'p'],
  ['SSUBSCRIBE', 's'],
  ['SUNSUBSCRIBE', 's'],
  ['SUBSCRIBE', ''],
  ['UNSUBSCRIBE', ''],
]);

export function changesSubscriptions(name: Keyword): boolean {
  return KIND_BY_COMMAND.has(name);
}

const MESSAGE = /^\*[34]\r\n\$[78]\r\n[ps]?message\r\n/;
const CONFIRMATION = /^[*>]3\r\n\$\d+\r\n([ps]?)(un)?subscribe\r\n/;
const MONITOR_LINE = /^\+\d+\.\d+ \[/;

/** What one connection has subscribed to, which tells its messages from its replies. */
export class Subscriptions {
  isMonitoring = false;
  private readonly channels = new Map(['', 'p', 's'].map((kind) => [kind, new Set<Bytes>()]));
  private count = 0;
  private awaited: { left: number; done: () => void } | undefined;

  get isActive(): boolean {
    return this.count > 0 || this.isMonitoring || this.awaited !== undefined;
  }

  /** `kind` is 'p' for a pattern, and empty for a channel. */
  has(kind: string, name: Bytes): boolean {
    return this.channels.get(kind)!.has(name);
  }

  /**
   * Calls `done` once a command that names this many `channels` has all its confirmations. Redis confirms each channel.
   * An unsubscription that names none is confirmed for each that it ends, and at least once.
   */
  expect(name: Keyword, channels: number, done: () => void): void {
    const all = this.channels.get(KIND_BY_COMMAND.get(name)!)!.size;
    this.awaited = { left: channels || Math.max(1, all), done };
  }

  stopExpecting(): void {
    this.awaited = undefined;
  }

  reset(): void {
    for (const channels of this.channels.values()) channels.clear();
    this.count = 0;
    this.isMonitoring = false;
  }

  /** Passes the frame to `deliver` and returns true, unless it is an ordinary reply. */
  take(frame: Buffer, isUnasked: boolean, protocol: number, deliver: (frame: Buffer) => void): boolean {
    const start = frame.toString('latin1', 0, 32);
    const confirmation = (isUnasked || this.awaited) && CONFIRMATION.exec(start);
    const isMessage =
      (protocol === 2 && this.count > 0 && MESSAGE.test(start)) ||
      (this.isMonitoring && MONITOR_LINE.test(start));
    if (!confirmation && !isUnasked && !isMessage) return false;
    deliver(frame);
    if (confirmation) this.confirm(confirmation[1]!, !confirmation[2], (decode(frame) as Bytes[])[1]!);
    return true;
  }

  private confirm(kind: string, isSubscribed: boolean, channel: Bytes): void {
    const channels = this.channels.get(kind)!;
    this.count -= channels.size;
    if (isSubscribed) channels.add(channel);
    else channels.delete(channel);
    this.count += channels.size;
    const { awaited } = this;
    if (!awaited) return;
    awaited.left--;
    if (awaited.left > 0) return;
    this.awaited = undefined;
    awaited.done();
  }
}
