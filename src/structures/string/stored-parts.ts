import { createHash } from 'node:crypto';
import { invalidArgument } from '../../arguments';
import { KeyshardError, messageOf } from '../../errors';
import { KeyNames } from '../../layout/names';
import { shardOf } from '../../layout/routing';
import type { Barrier } from '../../protocol/barrier';
import { sum } from '../../quantities';
import type { Bytes } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { fanOutOver } from '../../redis/fan-out';
import { serverTime } from '../../redis/nodes';
import { neutralize, quoted } from '../../redis/quoting';
import { defineScript } from '../../redis/script';
import { slotOf } from '../../redis/slots';
import { columnsOf } from '../pairs';
import { siblingsName } from './siblings';

/** Object storage, or a disk. A flydrive `Disk` is one as it is. Each name is written once, and is safe in a path. */
export interface ValueStore {
  put(name: string, bytes: Uint8Array): Promise<unknown>;
  getBytes(name: string): Promise<Uint8Array>;
  /** It must succeed for a name that is not there. */
  delete(name: string): Promise<unknown>;
}

export const PART_BYTES = 8_000_000;
const DIGEST_LENGTH = 64;

/**
 * The list of a template's parts is spread over this many sorted sets, its *buckets*: a template may have a million
 * keys, and the list must not become a big key itself. This is part of the stored format.
 */
const BUCKETS = 64;
const PART_LIST_SUFFIX = 'stored.';
/** The fraction that a part's score gains once its version has been found gone. This is part of the stored format. */
const FOUND_GONE = 0.5;
/** The longest time between two looks at a part. */
const LOOK_AGAIN_MS = 3_600_000;
const PARTS_PER_PAGE = 100;
const BUCKETS_IN_FLIGHT = 16;
const PARTS_IN_FLIGHT = 4;

/** What PTTL answers for a key that does not exist, and for one with no TTL. */
export const GONE = -2;
export const NO_TTL = -1;

/**
 * KEYS: 1 a bucket.  ARGV: 1 the latest score, 2 how many entries to skip.
 * Reply: a page of entries, each followed by its score.
 */
const dueParts = defineScript(
  'reads',
  `return redis.call('ZRANGEBYSCORE', KEYS[1], 0, ARGV[1], 'WITHSCORES', 'LIMIT', ARGV[2], ${PARTS_PER_PAGE})`,
);

export function checkStore(store: ValueStore | undefined): void {
  if (store === undefined) return;
  const methods = ['put', 'getBytes', 'delete'] as const;
  if (methods.every((method) => typeof store?.[method] === 'function')) return;
  throw invalidArgument('store must have the methods put, getBytes and delete.');
}

/** Where a part's digest starts in its version's chunk, which is a space and then all the digests. */
export function digestOffset(index: number): number {
  return 1 + index * DIGEST_LENGTH;
}

function digestOf(bytes: Uint8Array): Bytes {
  return createHash('sha256').update(bytes).digest('hex') as Bytes;
}

/** A part's name in the store. */
function nameOf(id: string, index: number | string): string {
  return `keyshard-${id}-${index}`;
}

/**
 * The template whose list has this key's parts. A name with a digit and no colon is cut before the word that has its
 * first digit, so report-a7 gives report-*. This is part of the stored format.
 */
function templateFor(connection: Connection, key: Bytes): Bytes {
  const name = key.slice(connection.prefix.length);
  if (name.includes(':') || !/\d/.test(name)) return siblingsName(connection, key);
  const [start] = /^(\D*[^a-zA-Z\d]|\D*)/.exec(name)!;
  return `${connection.prefix}${start}*` as Bytes;
}

/** Whether a key with this suffix is a bucket of some template's list. */
export function isPartListSuffix(suffix: string): boolean {
  return suffix.startsWith(PART_LIST_SUFFIX);
}

/** How to decide which parts are to be removed from a store. */
export interface Sweep {
  /** How long a version of a key has left, as PTTL would say it. */
  leftMs(key: Bytes, id: string): Promise<number>;
  /** How long a part stays once its version has been found gone. Redis may yet lose the write that replaced it. */
  readonly graceMs: number;
  /** Limits the sweep to some keys, since others may have another store. */
  includes?(key: Bytes): boolean;
  /** Called when a part's grace begins. */
  onGone?(): void;
  /**
   * With a barrier, the sweep looks at every part, due or not. It then waits for the replicas instead of for `graceMs`.
   */
  readonly barrier?: Barrier;
}

/** One entry of a bucket. */
interface ListedPart {
  readonly entry: Bytes;
  /** The id of the part's version. */
  readonly id: string;
  readonly index: string;
  readonly key: Bytes;
  /** An earlier sweep found its version gone, and so began its grace. */
  readonly wasFoundGone: boolean;
}

function parseEntry(entry: Bytes, score: Bytes): ListedPart {
  const [id, index, key] = /^(\w+) (\d+) (.*)$/s.exec(entry)!.slice(1) as [string, string, Bytes];
  return { entry, id, index, key, wasFoundGone: Number(score) % 1 === FOUND_GONE };
}

async function partsOfGoneVersions(parts: ListedPart[], sweep: Sweep): Promise<ListedPart[]> {
  const timesLeft = await fanOutOver(parts, ({ key, id }) => sweep.leftMs(key, id), PARTS_IN_FLIGHT);
  return parts.filter((_, at) => timesLeft[at] === GONE);
}

/**
 * The parts whose versions are gone for good, so that no failover can bring them back. They are checked a second time
 * inside the barrier, which vouches only for what is read within it.
 */
async function goneOnEveryReplica(
  parts: ListedPart[],
  sweep: Sweep,
  barrier: Barrier,
): Promise<ListedPart[]> {
  const gone = await partsOfGoneVersions(parts, sweep);
  if (gone.length === 0) return gone;
  return barrier.after(() => partsOfGoneVersions(gone, sweep));
}

/**
 * How far from now to score a part that is not removed yet. `leftMs` is how long its version has left, as PTTL would
 * say it.
 */
function untilNextLook(leftMs: number, graceMs: number): number {
  if (leftMs === GONE) return graceMs + FOUND_GONE;
  const wait = leftMs === NO_TTL ? LOOK_AGAIN_MS : Math.min(leftMs, LOOK_AGAIN_MS);
  return wait + 1;
}

/**
 * The parts of one key's versions in a store. Each part is listed in Redis before it is written, scored by when to look
 * at it next. All keys of one template share that list, so using any of them also removes the parts that an expired one
 * has left.
 */
export class StoredParts {
  readonly template: Bytes;

  constructor(
    private readonly connection: Connection,
    private readonly key: Bytes,
    private readonly store: ValueStore,
  ) {
    this.template = templateFor(connection, key);
  }

  get ownPartList(): Bytes {
    return this.bucket(shardOf(this.key, BUCKETS));
  }

  get allBuckets(): Bytes[] {
    return Array.from({ length: BUCKETS }, (_, index) => this.bucket(index));
  }

  /** Lists a part and writes it to the store. Resolves to the part's digest. */
  async put(id: string, index: number, bytes: Uint8Array): Promise<Bytes> {
    await this.connection.call('ZADD', this.ownPartList, 0, this.entry(id, index));
    await this.asking(() => this.store.put(nameOf(id, index), bytes));
    return digestOf(bytes);
  }

  async get(id: string, index: number, digest: string): Promise<Buffer> {
    const bytes = await this.asking(() => this.store.getBytes(nameOf(id, index)));
    if (digestOf(bytes) === digest) return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
    throw new KeyshardError(
      'LAYOUT_DAMAGED',
      `${quoted(this.key)} is damaged: ${nameOf(id, index)} in its store does not match its digest. Set it again.`,
    );
  }

  /** Makes a version's parts due for the next sweep, because it may have ended or got another deadline. */
  async lookAtSoon(id: string, count: number): Promise<void> {
    const entries = Array.from({ length: count }, (_, index) => [0, this.entry(id, index)]);
    if (count > 0) await this.connection.call('ZADD', this.ownPartList, 'XX', ...entries.flat());
  }

  /** Removes the parts whose versions are gone, and resolves to their number. */
  async sweep(buckets: Bytes[], sweep: Sweep): Promise<number> {
    const now = await serverTime(this.connection, slotOf(this.key));
    const sweepOne = (bucket: Bytes): Promise<number> => this.sweepBucket(bucket, now, sweep);
    return sum(await fanOutOver(buckets, sweepOne, BUCKETS_IN_FLIGHT));
  }

  private async sweepBucket(bucket: Bytes, now: number, sweep: Sweep): Promise<number> {
    const { barrier } = sweep;
    let removed = 0;
    // Entries that stay in the range which is being read. The next page starts after them.
    let skipped = 0;
    for (;;) {
      const page = await this.readPage(bucket, barrier ? '+INF' : now, skipped);
      const included = page.filter(({ key }) => sweep.includes?.(key) ?? true);
      const gone = barrier
        ? await goneOnEveryReplica(included, sweep, barrier)
        : await this.goneAfterGrace(bucket, included, now, sweep);
      await fanOutOver(gone, (part) => this.remove(bucket, part), PARTS_IN_FLIGHT);
      removed += gone.length;
      if (page.length < PARTS_PER_PAGE) return removed;
      const leftTheRange = barrier ? gone.length : included.length;
      skipped += page.length - leftTheRange;
    }
  }

  private async readPage(bucket: Bytes, latest: number | '+INF', skipped: number): Promise<ListedPart[]> {
    const reply = await this.connection.run<Bytes[]>(dueParts, slotOf(bucket), [bucket], [latest, skipped]);
    const [entries, scores] = columnsOf(reply);
    return entries.map((entry, at) => parseEntry(entry, scores[at]!));
  }

  /**
   * Looks at parts that are due, and resolves to those whose versions are found gone for the second time. The others
   * get a later score.
   */
  private async goneAfterGrace(
    bucket: Bytes,
    parts: ListedPart[],
    now: number,
    sweep: Sweep,
  ): Promise<ListedPart[]> {
    const gone: ListedPart[] = [];
    const look = async (part: ListedPart): Promise<void> => {
      const leftMs = await sweep.leftMs(part.key, part.id);
      if (leftMs === GONE && part.wasFoundGone) {
        gone.push(part);
        return;
      }
      await this.connection.call(
        'ZADD',
        bucket,
        'XX',
        now + untilNextLook(leftMs, sweep.graceMs),
        part.entry,
      );
      if (leftMs === GONE) sweep.onGone?.();
    };
    await fanOutOver(parts, look, PARTS_IN_FLIGHT);
    return gone;
  }

  private async remove(bucket: Bytes, { entry, id, index }: ListedPart): Promise<void> {
    await this.asking(() => this.store.delete(nameOf(id, index)));
    await this.connection.call('ZREM', bucket, entry);
  }

  /** Makes a request to the store, and turns its failure into STORE_FAILED. */
  private async asking<Result>(request: () => Promise<Result>): Promise<Result> {
    try {
      return await request();
    } catch (cause) {
      throw new KeyshardError(
        'STORE_FAILED',
        `The store of ${quoted(this.key)} failed: ${neutralize(messageOf(cause))}`,
        { cause },
      );
    }
  }

  private entry(id: string, index: number): Bytes {
    return `${id} ${index} ${this.key}` as Bytes;
  }

  private bucket(index: number): Bytes {
    return new KeyNames(this.template).companion(`${PART_LIST_SUFFIX}${index}`);
  }
}
