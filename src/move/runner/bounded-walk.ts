import type { Load } from '../../pacing/room';
import type { CollectionType } from '../../protocol/collection-types';
import type { Located } from '../../protocol/move-shards';
import { BATCH_BYTES } from '../../redis/batches';
import type { Bytes } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import {
  CursorWalk,
  type Page,
  type ReadPage,
  type ScanReply,
  START,
  type WalkPosition,
} from '../../redis/cursor-walk';
import { defineScript, type Script } from '../../redis/script';
import { bucketScan } from '../plan/bucket-scan';

/**
 * Reads a page of a scan, unless it is too big.
 * KEYS: 1 a shard.  ARGV: 1 the cursor, 2 about how many elements to read, 3 the most bytes to send.
 * Reply: the next cursor and the items, as from a scan; or, if even the first bucket has too many bytes, their number.
 */
const READ_PAGE = `local mostBytes = tonumber(ARGV[3])
local page, size = {}, 0
local cursor = eachBucket(KEYS[1], ARGV[1], tonumber(ARGV[2]), mostBytes, function(items, bytes)
  size = size + bytes
  if size > mostBytes then return end
  for _, item in ipairs(items) do page[#page + 1] = item end
end)
if size > mostBytes then return size end
return { cursor, page }`;

/** Thrown through a CursorWalk when a page was too big to send. It gives the size, and the walk stays where it was. */
class PageTooBig extends Error {
  constructor(readonly bytes: number) {
    super(`The next page has ${bytes} bytes.`);
  }
}

/**
 * Scans a move's source shards on a server that evicts keys. It reads one shard at a time, and knows before each read
 * the most that it can bring, so that the caller can wait for room.
 */
export class BoundedWalk {
  position: WalkPosition;
  private mostBytes = BATCH_BYTES;
  private readonly script: Script;

  constructor(
    private readonly connection: Connection,
    private readonly type: CollectionType,
    private readonly shards: readonly Located[],
    from: WalkPosition = { shard: 0, cursor: START },
  ) {
    this.position = from;
    this.script = defineScript('reads', bucketScan(type), READ_PAGE);
  }

  get isDone(): boolean {
    return this.position.shard >= this.shards.length;
  }

  /** The most that `next(count)` can bring. */
  loadOfNext(count: number): Load {
    return { elements: count, bytes: this.mostBytes };
  }

  /** Reads the next page. If that is bigger than `loadOfNext` said, it gives nothing, and `loadOfNext` learns the true size. */
  async next(count: number): Promise<Page[]> {
    const { connection, type } = this;
    const { shard } = this.position;
    const { slot, name } = this.shards[shard]!;
    const read: ReadPage = async (_shard, cursor: Bytes, _count, delivery) => {
      const args = [cursor, count, this.mostBytes];
      const reply = await connection.run<ScanReply | number>(this.script, slot, [name], args, delivery);
      if (!Array.isArray(reply)) throw new PageTooBig(Number(reply));
      return reply;
    };
    // A CursorWalk reads several shards at once if it can, so it is shown only this one, as its shard 0.
    const from = { ...this.position, shard: 0 };
    const walk = new CursorWalk(connection, 1, type.scanWidth, read, { from });
    try {
      const pages = await walk.next(count);
      this.position = { ...walk.position, shard: shard + walk.position.shard };
      this.mostBytes = BATCH_BYTES;
      return pages.map(({ items }) => ({ shard, items }));
    } catch (error) {
      if (!(error instanceof PageTooBig)) throw error;
      this.mostBytes = error.bytes;
      return [];
    }
  }
}
