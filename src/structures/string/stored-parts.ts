import { createHash } from 'node:crypto';
import { invalidArgument } from '../../arguments';
import { KeyshardError, messageOf } from '../../errors';
import { KeyNames } from '../../layout/names';
import { shardOf } from '../../layout/routing';
import type { Barrier } from '../../protocol/barrier';
import { sum } from '../../quantities';
import type { Bytes } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { fanOut, fanOutOver } from '../../redis/fan-out';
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
export const DIGEST_LENGTH = 64;

/** Stored format. A template may have a million keys, and the index must not become a big key itself. */
const BUCKETS = 64;
const LOOK_AGAIN_MS = 3_600_000;
const PARTS_PER_STEP = 100;
const INDEX_SUFFIX = 'stored.';
/** Stored format: the fraction of a score whose part has been found to be no version's. */
const FOUND_GONE = 0.5;

/** KEYS: an index.  ARGV: the latest time, how many to pass over.  Reply: entries and their scores. */
const dueParts = defineScript(
  'reads',
  `return redis.call('ZRANGEBYSCORE', KEYS[1], 0, ARGV[1], 'WITHSCORES', 'LIMIT', ARGV[2], ${PARTS_PER_STEP})`,
);

export function checkStore(store: ValueStore | undefined): void {
  if (
    store !== undefined &&
    !(['put', 'getBytes', 'delete'] as const).every((method) => typeof store?.[method] === 'function')
  ) {
    throw invalidArgument('store must have the methods put, getBytes and delete.');
  }
}

function digestOf(bytes: Uint8Array): Bytes {
  return createHash('sha256').update(bytes).digest('hex') as Bytes;
}

function nameOf(id: string, index: number | string): string {
  return `keyshard-${id}-${index}`;
}

/** Stored format. A name with no colon, such as report-7, is cut before the word that has its first digit. */
function templateFor(connection: Connection, key: Bytes): Bytes {
  const name = key.slice(connection.prefix.length);
  if (name.includes(':') || !/\d/.test(name)) return siblingsName(connection, key);
  return `${connection.prefix}${/^(\D*[^a-zA-Z\d]|\D*)/.exec(name)![0]}*` as Bytes;
}

export function isIndexSuffix(suffix: string): boolean {
  return suffix.startsWith(INDEX_SUFFIX);
}

export interface Sweep {
  /** Answers as PTTL does, for a version. */
  leftMs(key: Bytes, id: string): Promise<number>;
  /** How long a part stays once its version has been found gone. Redis may yet lose the write that replaced it. */
  readonly graceMs: number;
  /** Other keys may have another store. */
  includes?(key: Bytes): boolean;
  /** A part's grace has begun. */
  onGone?(): void;
  /** With one it looks at every part, due or not, and waits for the replicas in place of the grace. */
  readonly barrier?: Barrier;
}

/**
 * The parts of one key's versions in a store. Each is entered in an index before it is written, with the time to look
 * at it next. Keys of one template share that index, so that any of them removes what an expired one has left.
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

  get ownBucket(): Bytes {
    return this.bucket(shardOf(this.key, BUCKETS));
  }

  get allBuckets(): Bytes[] {
    return Array.from({ length: BUCKETS }, (_, index) => this.bucket(index));
  }

  /** Resolves to its digest. */
  async put(id: string, index: number, bytes: Uint8Array): Promise<Bytes> {
    await this.connection.call('ZADD', this.ownBucket, 0, this.entry(id, index));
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

  /** For a version whose time may have come, or changed. */
  async lookAtSoon(id: string, count: number): Promise<void> {
    const entries = Array.from({ length: count }, (_, index) => [0, this.entry(id, index)]);
    if (count > 0) await this.connection.call('ZADD', this.ownBucket, 'XX', ...entries.flat());
  }

  /** Removes the parts whose versions are gone, and resolves to their number. */
  async sweep(buckets: Bytes[], sweep: Sweep): Promise<number> {
    const now = await serverTime(this.connection, slotOf(this.key));
    return sum(await fanOutOver(buckets, (bucket) => this.sweepBucket(bucket, now, sweep), 16));
  }

  private async sweepBucket(bucket: Bytes, now: number, sweep: Sweep): Promise<number> {
    const { connection, store } = this;
    const { barrier } = sweep;
    let [removed, stayed] = [0, 0];
    const look = async (entry: Bytes, score: Bytes): Promise<void> => {
      const [id, index, key] = /^(\w+) (\d+) (.*)$/s.exec(entry)!.slice(1) as [string, string, Bytes];
      const left = sweep.includes?.(key) === false ? undefined : await sweep.leftMs(key, id);
      const staysGone = async (): Promise<boolean> =>
        barrier
          ? (await barrier.after(() => sweep.leftMs(key, id))) === -2
          : Number(score) % 1 === FOUND_GONE;
      if (left === -2 && (await staysGone())) {
        await this.asking(() => store.delete(nameOf(id, index)));
        await connection.call('ZREM', bucket, entry);
        return void removed++;
      }
      if (left === undefined || barrier) return void stayed++;
      const wait =
        left === -2
          ? sweep.graceMs + FOUND_GONE
          : 1 + (left < 0 ? LOOK_AGAIN_MS : Math.min(left, LOOK_AGAIN_MS));
      await connection.call('ZADD', bucket, 'XX', now + wait, entry);
      if (left === -2) sweep.onGone?.();
    };
    const latest = barrier ? '+INF' : now;
    for (;;) {
      const [entries, scores] = columnsOf(
        await connection.run<Bytes[]>(dueParts, slotOf(bucket), [bucket], [latest, stayed]),
      );
      await fanOut(entries.length, (at) => look(entries[at]!, scores[at]!), 4);
      if (entries.length < PARTS_PER_STEP) return removed;
    }
  }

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
    return new KeyNames(this.template).companion(`${INDEX_SUFFIX}${index}`);
  }
}
