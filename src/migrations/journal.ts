import { type Element, elementsOf } from '../collections/placement';
import type { KeyNames } from '../layout/names';
import { shardOf } from '../layout/routing';
import { BATCH_ELEMENTS } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { CursorWalk } from '../redis/cursor-walk';
import { defineScript } from '../redis/script';

/**
 * How many hashes a journal is spread over: a pattern may match a million keys, and the journal must not become a big
 * key itself. The number is a part of the stored format.
 */
const BUCKETS = 128;

/**
 * Writes a note even on a server that is full, since the migration may be about to free memory.
 * KEYS: 1 the bucket.  ARGV: 1 the user's key, 2 its note.
 */
const setNote = defineScript('frees', `redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])`);

/**
 * The list, in Redis, of the keys that a migration has changed. Each key has a note: a short text with what `down`
 * needs to know, which is written before the key is changed.
 */
export class Journal {
  constructor(
    private readonly connection: Connection,
    private readonly ledger: KeyNames,
    private readonly migrationId: string,
  ) {}

  /**
   * Writes a key's note, unless it has one already. The first note must stand, because a resumed run may find the key
   * already changed, and would note the wrong starting state.
   */
  async note(key: Bytes, text: string): Promise<void> {
    if (!(await this.get(key))) await this.set(key, text);
  }

  /** Null for a key that was never noted, and '' for one whose change has been undone. */
  get(key: Bytes): Promise<string | null> {
    return this.connection.call('HGET', this.bucket(shardOf(key, BUCKETS)), key);
  }

  async set(key: Bytes, text: string): Promise<void> {
    const bucket = this.bucket(shardOf(key, BUCKETS));
    await this.connection.run(setNote, this.ledger.slot, [bucket], [key, text as Bytes]);
  }

  /**
   * Records that a key's change has been undone. The key stays listed, with an empty note, so that cleanup still finds
   * it.
   */
  async markUndone(key: Bytes): Promise<void> {
    await this.set(key, '');
  }

  /** Removes a key from the journal. Use it only once the key is gone, with everything that keyshard kept for it. */
  async forget(key: Bytes): Promise<void> {
    await this.connection.call('HDEL', this.bucket(shardOf(key, BUCKETS)), key);
  }

  /** Pages of keys, each with its note. */
  async *pages(): AsyncGenerator<Element[]> {
    const walk = new CursorWalk(this.connection, BUCKETS, 2, (index, cursor, count, delivery) =>
      this.connection.send(this.ledger.slot, 'HSCAN', [this.bucket(index), cursor, 'COUNT', count], delivery),
    );
    while (!walk.isDone) {
      const pages = await walk.next(BATCH_ELEMENTS);
      const items = pages.flatMap((page) => page.items);
      const notes = elementsOf(items, 2);
      if (notes.length > 0) yield notes;
    }
  }

  async isEmpty(): Promise<boolean> {
    return (await this.pages().next()).done === true;
  }

  async erase(): Promise<void> {
    const buckets = Array.from({ length: BUCKETS }, (_, index) => this.bucket(index));
    await this.connection.send(this.ledger.slot, 'UNLINK', buckets);
  }

  private bucket(index: number): Bytes {
    return this.ledger.companion(`journal.${this.migrationId}.${index}`);
  }
}
