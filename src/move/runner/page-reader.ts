import { type BatchQueue, BatchSizer } from '../../pacing/batch-sizer';
import type { Move } from '../../protocol/move';
import { sum } from '../../quantities';
import { BATCH_ELEMENTS } from '../../redis/batches';
import { type Bytes, NO_BYTES } from '../../redis/bytes';
import { CursorWalk, type Page, type ReadPage, START, type WalkPosition } from '../../redis/cursor-walk';
import { fanOutOver } from '../../redis/fan-out';
import { BoundedWalk } from './bounded-walk';
import type { Pacing } from './pacing';
import { withDeadlines } from './page-deadlines';

export interface ReaderTerms {
  /** The source shards to read, in order. */
  readonly shards: readonly number[];
  /** The length of every source shard. */
  readonly lengths: readonly number[];
  /** Whether the server evicts keys, so that a big reply could make it do so. */
  readonly isEvicting: boolean;
  /** It must be set for a move that carries per-field TTLs, and for one that may meet any. */
  readonly readsFieldTtls: boolean;
  readonly queue: BatchQueue;
  readonly from?: WalkPosition;
}

/** Scans some source shards of a move, at the pace that the servers allow. */
export class PageReader {
  private readonly walk: CursorWalk | BoundedWalk;
  private readonly sizer: BatchSizer;

  constructor(
    private readonly move: Move,
    private readonly pacing: Pacing,
    private readonly terms: ReaderTerms,
  ) {
    const { key, type } = move;
    const { shards, lengths, from } = terms;
    const sources = shards.map((shard) => move.sourceData(shard));
    // A plain scan, which does not check the move's phase: if the move has ended meanwhile, the targets refuse what it read.
    const read: ReadPage = async (at, cursor, count, delivery) => {
      if (cursor === START && lengths[shards[at]!] === 0) return [START, []];
      const { slot, name } = sources[at]!;
      return key.connection.send(slot, type.scan, [name, cursor, 'COUNT', count], delivery);
    };
    this.walk = terms.isEvicting
      ? new BoundedWalk(key.connection, type, sources, from)
      : new CursorWalk(key.connection, shards.length, type.scanWidth, read, { from });
    this.sizer = new BatchSizer(2 * BATCH_ELEMENTS, terms.queue);
  }

  get isDone(): boolean {
    return this.walk.isDone;
  }

  get position(): WalkPosition {
    return this.walk.position;
  }

  /** Reads up to about `most` elements, and resolves to their number. `take` gets each, with its source shard. */
  async next(take: (field: Bytes, value: Bytes, shard: number) => void, most = Infinity): Promise<number> {
    const { scanWidth } = this.move.type;
    let count = 0;
    for (const { shard, items } of await this.nextPages(most)) {
      for (let at = 0; at < items.length; at += scanWidth) {
        take(items[at]!, scanWidth === 2 ? items[at + 1]! : NO_BYTES, shard);
      }
      count += items.length / scanWidth;
    }
    return count;
  }

  /** Reads when the pacer allows. Where a reply could make Redis evict keys, it also waits until the reply fits. */
  private async nextPages(most: number): Promise<Page[]> {
    const { move, walk, sizer, terms } = this;
    const { pacer, checkpoint, need, addresses } = this.pacing;
    await pacer.untilDue(0, checkpoint, need, addresses);
    const count = Math.min(most, pacer.sizeFrom(sizer));
    const read = async (): Promise<Page[]> => {
      const found = await walk.next(count);
      const pages = found.map(({ shard, items }) => ({ shard: terms.shards[shard]!, items }));
      return terms.readsFieldTtls ? fanOutOver(pages, (page) => withDeadlines(move, page)) : pages;
    };
    const sizeOf = (pages: Page[]): number =>
      sum(pages.map(({ items }) => items.length / move.type.scanWidth));
    const timedRead = (): Promise<Page[]> => pacer.timed(sizer, read, sizeOf, checkpoint);
    if (walk instanceof CursorWalk || move.frees) return timedRead();
    return pacer.sendWhenItFits(walk.loadOfNext(count), checkpoint, timedRead);
  }
}
