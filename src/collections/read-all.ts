import { setImmediate as yieldToIo } from 'node:timers/promises';
import type { LuaCommand } from '../protocol/lua';
import { BATCH_ELEMENTS } from '../redis/batches';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import { type CursorWalk, type ScanReply, START } from '../redis/cursor-walk';
import { fanOut } from '../redis/fan-out';
import type { ReadMemory } from '../redis/transport';
import type { Collection } from './collection';
import { flatInSlices } from './in-slices';
import type { Element, Placement } from './placement';
import { startWalk } from './walk';

export interface ReadLimit {
  /** Throws if a result of this size is more than the caller wants. */
  (elements: number, bytes: number): void;
  /** Set where calls share a limited memory, as those of the proxy's clients do. */
  readonly memory?: ReadMemory | undefined;
}

/**
 * A limit that allows any size, but still waits for `memory`. It is for elements that are gathered on the way to a
 * result, and are not the result themselves.
 */
export function onlyOnMemory(memory: ReadMemory | undefined): ReadLimit {
  const anyResult = (): void => undefined;
  anyResult.memory = memory;
  return anyResult;
}

/** Checks the size of a result that is being gathered, and waits until there is memory for it. */
export async function makeRoom(limit: ReadLimit, elements: number, bytes: number): Promise<void> {
  limit(elements, bytes);
  await limit.memory?.reserve(elements, bytes);
}

/** A plain key of up to about this many elements is read by one command. */
export const SMALL_KEY = 512;

// A whole read is bound by round trips, so its pages are larger than a scan's: about 2 ms of the server's time.
const MAX_PAGE = 4000;
const PAGE_BYTES = 1_000_000;
const PAGES_PER_READ = 12;
/** How many shards are scanned side by side. */
const MAX_WALKS = 4;
/** The first page is small, since nothing is known yet of how long the values are. */
export const FIRST_PAGE = 16;

/** Arguments: none.  Reply: the fields of a small hash, or nil for a bigger one. */
const SMALL_HASH_FIELDS: LuaCommand = {
  onlyReads: true,
  lua: `local function own(key) return redis.call('HLEN', key) <= ${SMALL_KEY} and redis.call('HKEYS', key) end`,
};

export function bytesOf(items: readonly (Bytes | null)[]): number {
  let bytes = 0;
  for (const item of items) bytes += item?.length ?? 0;
  return bytes;
}

interface PagedRead {
  readonly limit: ReadLimit;
  readonly withValues: boolean;
  /** How many elements to ask for in the first page. */
  readonly firstCount: number;
}

/** The items of each step of a walk. The next step travels while the caller takes one in, unless `shouldStop`. */
async function* readingAhead(
  walk: CursorWalk,
  pageSize: number,
  shouldStop: () => boolean,
): AsyncGenerator<Bytes[]> {
  const nextItems = async (): Promise<Bytes[]> => {
    const pages = await walk.next(pageSize);
    return ([] as Bytes[]).concat(...pages.map((page) => page.items));
  };
  let request: Promise<Bytes[]> | undefined = nextItems();
  while (request) {
    const items: Bytes[] = await request;
    request = walk.isDone || shouldStop() ? undefined : nextItems();
    // If the caller throws, nobody awaits this request, and its failure must not be an unhandled rejection.
    request?.catch(() => undefined);
    await yieldToIo();
    yield items;
  }
}

/** Reads each field with its value. It misses no field that was there throughout, even if the value changes. */
export async function readInPages(
  placement: Placement,
  { limit, withValues, firstCount }: PagedRead,
): Promise<Map<Bytes, Bytes>> {
  const size = await placement.length();
  limit(size, 0);
  await limit.memory?.begin(size);
  // Parts that shrink need a single walk. With several, an element could pass from an unread part to a read one.
  const walks = placement.shrinkingParts ? 1 : Math.min(placement.parts, MAX_WALKS);
  const largestPage = Math.min(MAX_PAGE, (2 * MAX_PAGE) / walks);
  const pageSize = Math.ceil(Math.min(Math.max(size / PAGES_PER_READ, BATCH_ELEMENTS), largestPage));
  const firstPartOf = (share: number): number => Math.floor((share * placement.parts) / walks);

  const elements = new Map<Bytes, Bytes>();
  let bytes = 0;
  let hasFailed = false;
  const takeIn = (found: Element[]): void => {
    for (const [field, given] of found) {
      const value = withValues ? given : NO_BYTES;
      if (!elements.has(field)) bytes += field.length + value.length;
      elements.set(field, value);
    }
  };
  await fanOut(walks, async (share) => {
    const first = firstPartOf(share);
    const end = firstPartOf(share + 1);
    const walk = startWalk(placement, { first, end, firstCount, pageBytes: PAGE_BYTES });
    try {
      for await (const items of readingAhead(walk, pageSize, () => hasFailed)) {
        takeIn(await placement.current(items));
        await makeRoom(limit, elements.size, bytes);
      }
    } catch (error) {
      hasFailed = true;
      throw error;
    }
  });
  return elements;
}

/** Every element once, flat, as a scan gives them. */
export function readAll(collection: Collection, limit: ReadLimit, firstCount = FIRST_PAGE): Promise<Bytes[]> {
  return collection.runWhole('read', async (placement) => {
    const elements = await readInPages(placement, { limit, withValues: true, firstCount });
    return flatInSlices(elements, collection.type.scanWidth === 2);
  });
}

/** As `readAll`, by one command if the key is small. It rejects with a refusal if the key is not plain. */
export function readAllOfPlain(collection: Collection, limit: ReadLimit): Promise<Bytes[]> {
  const { connection, name, type } = collection;
  const afterFirstPage = ([cursor, items]: ScanReply): Bytes[] | Promise<Bytes[]> => {
    const count = items.length / type.scanWidth;
    const bytes = bytesOf(items);
    limit(count, bytes);
    if (cursor === START) return items;
    const countThatFits = Math.ceil((PAGE_BYTES * (count + 1)) / (bytes + 1));
    return readAll(collection, limit, countThatFits);
  };
  const firstPage = connection.send<ScanReply>(collection.slot, type.scan, [name, START, 'COUNT', SMALL_KEY]);
  return firstPage.then(afterFirstPage);
}

/** The fields of a hash. Its values are neither kept nor counted. */
export function readFields(hash: Collection, limit: ReadLimit): Promise<Bytes[]> {
  return hash.runWhole('read', async (placement) => {
    const elements = await readInPages(placement, { limit, withValues: false, firstCount: FIRST_PAGE });
    return [...elements.keys()];
  });
}

/** As `readFields`, by one command if the hash is small. It rejects with a refusal if the hash is not plain. */
export async function readFieldsOfPlain(hash: Collection, limit: ReadLimit): Promise<Bytes[]> {
  const fields = await hash.placementIn(null).query<Bytes[] | null>(0, SMALL_HASH_FIELDS, []);
  if (!fields) return readFields(hash, limit);
  limit(fields.length, bytesOf(fields));
  return fields;
}
