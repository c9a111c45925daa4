import { getHeapStatistics } from 'node:v8';
import type { FrameMemory } from '../adapters/sockets/partial-reply';
import { KeyshardError } from '../errors';
import { formatBytes } from '../quantities';
import { Turnstile } from './turnstile';

const DEFAULT_LIMIT = 512_000_000;
/** A client that holds memory, and has read nothing for this long, is closed when another needs that memory. */
const STALLED_MS = 5000;
/** A stalled client is closed only if it holds more than this. Closing one that holds less would not help. */
const WORTH_CLOSING_BYTES = 1_000_000;
/**
 * One read of unknown size may be under way for each this many bytes of the limit. Such a read already holds a few
 * pages by the time that it turns out to be big.
 */
const LIMIT_PER_BEGUN_READ = 32_000_000;

/** The most that Node's heap is sure to have room for. */
export function largestReplyMemory(): number {
  return Math.floor(getHeapStatistics().heap_size_limit / 2);
}

/** The memory of the replies that the proxy is putting together, or that clients have yet to read. All clients share it. */
export class ReplyMemory {
  used = 0;
  /** Big reads go one at a time. The proxy has one thread, so side by side they would end no sooner. */
  readonly bigReads = new Turnstile(1);
  /** Limits the reads in pages that have begun, and are either still small or waiting for `bigReads`. */
  readonly begunReads: Turnstile;
  /** The clients that are behind with their replies, and since when. */
  readonly slowClients = new Map<ClientMemory, number>();

  constructor(readonly limit = Math.min(DEFAULT_LIMIT, largestReplyMemory())) {
    this.begunReads = new Turnstile(Math.ceil(limit / LIMIT_PER_BEGUN_READ));
  }

  closeStalledClients(): void {
    for (const [client, since] of this.slowClients) {
      const isStalled = performance.now() - since > STALLED_MS;
      if (isStalled && client.used > WORTH_CLOSING_BYTES) client.evict();
    }
  }
}

/** One client's part of that memory. */
export class ClientMemory implements FrameMemory {
  used = 0;
  /** Whether the client's connection has closed. */
  isGone = false;
  /** How many of the client's writes have yet to be answered. */
  writesOwed = 0;
  /**
   * Lets only one of the client's commands gather elements at a time, so that none lacks room because another is half
   * done.
   */
  readonly reads = new Turnstile(1);

  constructor(
    readonly shared: ReplyMemory,
    private readonly closeClient: () => void,
  ) {}

  get isSlow(): boolean {
    return this.shared.slowClients.has(this);
  }

  setSlow(isSlow: boolean): void {
    if (isSlow) this.shared.slowClients.set(this, performance.now());
    else this.shared.slowClients.delete(this);
  }

  evict(): void {
    this.setSlow(false);
    this.closeClient();
  }

  add(bytes: number): void {
    this.used += bytes;
    this.shared.used += bytes;
  }

  /**
   * The error for a reply from Redis that there is no room for. While the client is owed the reply to a write, the
   * limit may be passed, up to `largestReplyMemory`: that reply may be all that is left of what a pop has removed.
   */
  reasonToDrop(total: number, more: number): KeyshardError | undefined {
    const isKept = this.writesOwed > 0 && this.shared.used + more <= largestReplyMemory();
    return isKept ? undefined : this.errorIfOverLimit(total, more);
  }

  /** The error for a reply that would pass the limit by growing `more` bytes, to a `total`. */
  errorIfOverLimit(total: number, more: number): KeyshardError | undefined {
    const { shared } = this;
    if (shared.used + more <= shared.limit && total <= shared.limit) return undefined;
    const memory = `the ${formatBytes(shared.limit)} that the proxy has for replies`;
    if (total > shared.limit || this.used + more > shared.limit) {
      const remedy = 'Read in parts, as with HSCAN, or raise --max-reply-memory.';
      return new KeyshardError(
        'TOO_LARGE',
        `This client's replies would take more than ${memory}. ${remedy}`,
      );
    }
    shared.closeStalledClients();
    const remedy = 'Read it again later, or raise --max-reply-memory.';
    return new KeyshardError('OVERLOADED', `Other replies are taking ${memory}. ${remedy}`);
  }
}
