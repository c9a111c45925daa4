import { hashField } from '../layout/routing';
import { BATCH_ELEMENTS } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import { CursorWalk, type ReadPage, START, type WalkOptions } from '../redis/cursor-walk';
import type { Collection } from './collection';
import type { Element, Placement } from './placement';

const ROUND_TRIPS_PER_PAGE = 8;
/** A cursor's lowest bits are a checksum of the layout and the server process that it is good for. */
const STAMPS = 2n ** 24n;

/** Is added to a cursor that is handed out. Redis's own are far smaller, and a double still holds ours. */
const OWN_CURSOR = 2n ** 52n;

export function isOwnCursor(cursor: string): boolean {
  return /^\d{16}$/.test(cursor) && BigInt(cursor) >= OWN_CURSOR;
}

/** Over the parts from `first` up to `end`. */
export function startWalk(
  placement: Placement,
  {
    match,
    first = 0,
    end = placement.parts,
    ...options
  }: WalkOptions & { match?: Bytes; first?: number; end?: number } = {},
): CursorWalk {
  const read: ReadPage = (part, cursor, count, delivery) =>
    placement.scan(
      first + part,
      match === undefined ? [cursor, 'COUNT', count] : [cursor, 'MATCH', match, 'COUNT', count],
      delivery,
    );
  return new CursorWalk(placement.connection, end - first, placement.type.scanWidth, read, options);
}

/** As with SCAN, an empty page is not the end. */
async function nextPage(placement: Placement, walk: CursorWalk, wanted: number): Promise<Element[]> {
  let items: Bytes[] = [];
  for (let trip = 0; trip < ROUND_TRIPS_PER_PAGE && !walk.isDone && items.length < wanted; trip++) {
    items = items.concat(...(await walk.next(wanted)).map((page) => page.items));
  }
  return placement.current(items);
}

/** A scan that follows the layout: it starts again whenever that changes, so it may repeat elements but misses none. */
export class Scan {
  hasStartedAgain = false;
  private walk: CursorWalk | undefined;
  private tag: string | undefined;

  constructor(private readonly collection: Collection) {}

  async *pages(): AsyncGenerator<Element[]> {
    while (!this.walk?.isDone) {
      const [walk, position] = [this.walk, this.walk?.position];
      yield await this.collection.runWhole('read', async (placement) => {
        const { tag } = placement;
        // An attempt that was refused has given its page to nobody.
        if (tag === this.tag) {
          this.walk!.position = this.walk === walk ? position! : { shard: 0, cursor: START };
        } else {
          this.hasStartedAgain ||= this.walk !== undefined;
          [this.tag, this.walk] = [tag, startWalk(placement)];
        }
        const page = await nextPage(placement, this.walk!, BATCH_ELEMENTS);
        this.hasStartedAgain ||= this.walk!.restarts > 0;
        return page;
      });
    }
  }
}

/** One step of HSCAN, SSCAN or ZSCAN. A cursor that is no longer good starts the scan again. */
export function scanPage(
  collection: Collection,
  cursor: string,
  { match, count }: { match?: Bytes; count: number },
): Promise<[cursor: Bytes, elements: Element[]]> {
  return collection.runWhole('read', async (placement) => {
    const parts = BigInt(placement.parts);
    const stampOf = (server: string): string =>
      String(1n + (BigInt(hashField(`${placement.tag} ${server}` as Bytes)) % (STAMPS - 1n)));
    const number = BigInt(cursor) < OWN_CURSOR ? 0n : BigInt(cursor) - OWN_CURSOR;
    const [place, stamp] = [number / STAMPS, String(number % STAMPS)];
    const given = { shard: Number(place % parts), cursor: String(place / parts) as Bytes, stamp };
    const from = given.cursor !== START || stamp === stampOf('') ? given : undefined;

    const walk = startWalk(placement, { match, from, firstCount: count, stampOf });
    const elements = await nextPage(placement, walk, Math.min(count, BATCH_ELEMENTS));
    // The stamp does not say whether the server or the layout has changed, so every shard starts again.
    if (walk.restarts > 0) return [String(OWN_CURSOR + BigInt(stampOf(''))) as Bytes, []];
    const next = walk.position;
    const nextPlace = BigInt(next.cursor) * parts + BigInt(next.shard);
    const nextCursor = String(OWN_CURSOR + nextPlace * STAMPS + BigInt(next.stamp ?? stampOf(''))) as Bytes;
    return [walk.isDone ? START : nextCursor, elements];
  });
}
