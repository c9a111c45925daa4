import { KeyshardError } from '../errors';
import { BATCH_BYTES } from './batches';
import type { Bytes } from './bytes';
import type { Delivery } from './command';
import type { Connection } from './connection';
import { fanOut } from './fan-out';
import { serverBehind } from './server-identity';

export const START = '0' as Bytes;

export type ScanReply = [cursor: Bytes, items: Bytes[]];
/**
 * Reads one page of a shard. It must pass `delivery` with the command that takes the cursor, so that the walk can tell
 * which server answered.
 */
export type ReadPage = (
  shard: number,
  cursor: Bytes,
  count: number,
  delivery: Delivery,
) => Promise<ScanReply>;

export interface WalkPosition {
  readonly shard: number;
  readonly cursor: Bytes;
  /** Identifies the server process that gave the cursor. */
  readonly stamp?: string;
}

export interface WalkOptions {
  from?: WalkPosition;
  firstCount?: number;
  /** About how many bytes a reply may have. */
  pageBytes?: number;
  /** No read of this shard or a later one is sent until all the shards before it have been read. */
  breakAt?: number;
  /** Shortens a server's identity, for a position that is handed out. */
  stampOf?: (server: string) => string;
}

export interface Page {
  readonly shard: number;
  readonly items: Bytes[];
}

const FIRST_COUNT = 4;
const GROWTH = 4;
const MAX_WINDOW = 64;
const MAX_RESTARTS = 10;

/**
 * Scans a row of shards in order. It learns as it goes how many elements fit in a reply of BATCH_BYTES,
 * and how many small shards can be read at once.
 *
 * Every cursor goes through here. A cursor means nothing to another server process, which takes it without
 * an error and skips elements. So after a restart, a failover or a slot migration, that shard starts again.
 */
export class CursorWalk {
  position: WalkPosition;
  /** How often a shard has been started again. If it is above 0, elements may have come twice. */
  restarts = 0;
  private restartsOfShard = 0;
  /** How many shards are read at once. */
  private window = 1;
  private countThatFits: number;

  constructor(
    private readonly connection: Connection,
    private readonly shards: number,
    private readonly itemsPerElement: number,
    private readonly read: ReadPage,
    private readonly options: WalkOptions = {},
  ) {
    this.position = options.from ?? { shard: 0, cursor: START };
    this.countThatFits = options.firstCount ?? FIRST_COUNT;
  }

  get isDone(): boolean {
    return this.position.shard >= this.shards;
  }

  /** About `wanted` elements or fewer, in one round trip. */
  async next(wanted: number): Promise<Page[]> {
    const { shard: first, cursor, stamp } = this.position;
    const count = Math.max(1, Math.min(wanted, this.countThatFits));
    const { breakAt = 0 } = this.options;
    const window = Math.min(this.window, (first < breakAt ? breakAt : this.shards) - first);
    const deliveries = Array.from({ length: window }, (): Delivery => ({}));
    const replies = await fanOut(window, (offset) =>
      this.read(first + offset, offset === 0 ? cursor : START, count, deliveries[offset]!),
    );
    if (cursor !== START && stamp !== (await this.stampFor(deliveries[0]!))) return this.startShardAgain();

    const pages: Page[] = [];
    for (const [offset, [next, items]] of replies.entries()) {
      const shard = first + offset;
      pages.push({ shard, items });
      if (next !== START) {
        this.position = { shard, cursor: next, stamp: await this.stampFor(deliveries[offset]!) };
        break;
      }
      this.position = { shard: shard + 1, cursor: START };
      this.restartsOfShard = 0;
    }
    this.learn(pages, count, cursor === START && this.position.cursor === START);
    return pages;
  }

  private async stampFor(delivery: Delivery): Promise<string> {
    const server = await serverBehind(this.connection, delivery);
    return this.options.stampOf?.(server) ?? server;
  }

  private startShardAgain(): Page[] {
    this.restarts++;
    this.restartsOfShard++;
    if (this.restartsOfShard > MAX_RESTARTS) {
      throw new KeyshardError(
        'UNAVAILABLE',
        `A scan was cut short ${MAX_RESTARTS} times by a restart, a failover or a slot migration. Run it again when Redis has settled.`,
      );
    }
    this.position = { shard: this.position.shard, cursor: START };
    return [];
  }

  /** Sizes the next read by what this one brought. */
  private learn(pages: Page[], count: number, wereWholeShards: boolean): void {
    let items = 0;
    let bytes = 0;
    for (const page of pages) {
      items += page.items.length;
      for (const item of page.items) bytes += item.length;
    }
    const elements = items / this.itemsPerElement;
    const { pageBytes = BATCH_BYTES } = this.options;
    if (elements > 0) {
      this.countThatFits = Math.min(count * GROWTH, Math.ceil((pageBytes * elements) / (bytes + 1)));
    }
    const shardsThatFit = Math.floor((count * pages.length) / (elements + 1));
    this.window = wereWholeShards
      ? Math.max(1, Math.min(shardsThatFit, this.window * GROWTH, MAX_WINDOW))
      : 1;
    // Empty shards say nothing of value sizes, so only the window may grow.
    if (elements === 0 && wereWholeShards) this.window = Math.min(pages.length * GROWTH, MAX_WINDOW);
  }
}

export function fieldsOf(items: Bytes[], itemsPerElement: number): Bytes[] {
  return itemsPerElement === 1 ? items : items.filter((_, index) => index % 2 === 0);
}
