import { hashField } from '../layout/routing';
import { type CursorStamps, OWN_CURSOR, STAMPS } from '../protocol/cursors';
import { BATCH_ELEMENTS } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import { type CursorWalk, START, type WalkPosition } from '../redis/cursor-walk';
import type { Collection } from './collection';
import type { Element, Placement } from './placement';
import { type ScanFilter, startWalk } from './walk';

const ROUND_TRIPS_PER_PAGE = 8;

/** Whether a cursor came from `scanPage`, and not from Redis. */
export function isOwnCursor(cursor: string): boolean {
  return /^\d{16}$/.test(cursor) && BigInt(cursor) >= OWN_CURSOR;
}

/** Makes the cursor that the application gets. protocol/cursors.ts describes its parts. */
function packCursor({ shard, cursor, stamp }: Required<WalkPosition>, parts: number): Bytes {
  const place = BigInt(cursor) * BigInt(parts) + BigInt(shard);
  return String(OWN_CURSOR + place * STAMPS + BigInt(stamp)) as Bytes;
}

/** The inverse of `packCursor`. One of Redis's own cursors unpacks as the start, with a stamp that no layout has. */
function unpackCursor(packed: string, parts: number): Required<WalkPosition> {
  const number = BigInt(packed) < OWN_CURSOR ? 0n : BigInt(packed) - OWN_CURSOR;
  const place = number / STAMPS;
  return {
    shard: Number(place % BigInt(parts)),
    cursor: String(place / BigInt(parts)) as Bytes,
    stamp: String(number % STAMPS),
  };
}

/** About `wanted` elements from a walk. As with SCAN, an empty page is not the end. */
async function nextPage(placement: Placement, walk: CursorWalk, wanted: number): Promise<Element[]> {
  let items: Bytes[] = [];
  for (let trip = 0; trip < ROUND_TRIPS_PER_PAGE && !walk.isDone && items.length < wanted; trip++) {
    const pages = await walk.next(wanted);
    items = items.concat(...pages.map((page) => page.items));
  }
  return placement.current(items);
}

/** A scan that follows the layout: it starts again whenever that changes, so it may repeat elements but misses none. */
export class Scan {
  /** Set if the scan has started again after it had given elements, so that some may have come twice. */
  hasStartedAgain = false;
  private hasGivenElements = false;
  private walk: CursorWalk | undefined;
  private tag: string | undefined;

  constructor(private readonly collection: Collection) {}

  async *pages(): AsyncGenerator<Element[]> {
    while (!this.walk?.isDone) {
      const walkBefore = this.walk;
      const positionBefore = this.walk?.position;
      const elements = await this.collection.runWhole('read', async (placement) => {
        const walk = this.walkOver(placement);
        // An attempt that was refused may have moved the walk on, though its page went to nobody.
        walk.position = walk === walkBefore ? positionBefore! : { shard: 0, cursor: START };
        const page = await nextPage(placement, walk, BATCH_ELEMENTS);
        this.hasStartedAgain ||= walk.restarts > 0;
        return page;
      });
      this.hasGivenElements ||= elements.length > 0;
      yield elements;
    }
  }

  /** The walk under way, or a new one if the key's parts have changed. */
  private walkOver(placement: Placement): CursorWalk {
    if (this.walk && placement.tag === this.tag) return this.walk;
    this.hasStartedAgain ||= this.hasGivenElements;
    this.tag = placement.tag;
    this.walk = startWalk(placement);
    return this.walk;
  }
}

function stampFor({ tag }: Placement, server: string): string {
  const checksum = BigInt(hashField(`${tag} ${server}` as Bytes));
  return String(1n + (checksum % (STAMPS - 1n)));
}

/** What a script needs to unpack and pack keyshard's cursors. `server` is the process that will run the script. */
export function cursorStamps(placement: Placement, server: string): CursorStamps {
  return { parts: placement.parts, atStart: stampFor(placement, ''), inside: stampFor(placement, server) };
}

interface CursorTranslation {
  unpack(cursor: Bytes): Bytes;
  pack(cursor: Bytes): Bytes;
}

/**
 * Translates between the application's cursors and those of a scan by the library. The library's cursor is only the
 * position, with no stamp. `server` is the process that will run the scan. A cursor whose stamp is no longer good
 * starts the scan again.
 */
export function libraryCursors(placement: Placement, server: string): CursorTranslation {
  const { parts, atStart, inside } = cursorStamps(placement, server);
  const stampAt = (place: bigint): bigint => BigInt(place < parts ? atStart : inside);
  return {
    unpack(cursor: Bytes): Bytes {
      const number = BigInt(cursor) - OWN_CURSOR;
      const place = number / STAMPS;
      return number >= 0n && number % STAMPS === stampAt(place) ? (String(place) as Bytes) : START;
    },
    pack(cursor: Bytes): Bytes {
      const place = BigInt(cursor);
      return cursor === START ? START : (String(OWN_CURSOR + place * STAMPS + stampAt(place)) as Bytes);
    },
  };
}

/** One step of HSCAN, SSCAN or ZSCAN. A cursor that is no longer good starts the scan again. */
export function scanPage(
  collection: Collection,
  cursor: string,
  { count, ...filter }: ScanFilter & { count: number },
): Promise<[cursor: Bytes, elements: Element[]]> {
  return collection.runWhole('read', async (placement) => {
    const { parts } = placement;
    const stampOf = (server: string): string => stampFor(placement, server);
    // The start of a shard is good on any server, so its stamp covers only the layout. The walk checks all other stamps.
    const layoutStamp = stampOf('');
    const given = unpackCursor(cursor, parts);
    const from = given.cursor !== START || given.stamp === layoutStamp ? given : undefined;

    const walk = startWalk(placement, { ...filter, from, firstCount: count, stampOf });
    const elements = await nextPage(placement, walk, Math.min(count, BATCH_ELEMENTS));
    // The stamp does not say whether the server or the layout has changed, so every shard starts again.
    if (walk.restarts > 0) return [packCursor({ shard: 0, cursor: START, stamp: layoutStamp }, parts), []];
    if (walk.isDone) return [START, elements];
    const next = { ...walk.position, stamp: walk.position.stamp ?? layoutStamp };
    return [packCursor(next, parts), elements];
  });
}
