import { LRUCache } from 'lru-cache';

const MOST_REMEMBERED = 10_000;
/**
 * Caps the notes across all subjects. Otherwise keys that are all unlike each other, or scripts that are generated
 * for each call, would cost a note for each call.
 */
const MOST_A_SECOND = 50;

/**
 * Keeps the clients of one `withSharding`, or of one proxy, from writing notes often. A *subject* is a text that is the
 * same for all the calls that would lead to the same note, such as each DUMP of a key like cart:*.
 */
export class NoteLimit {
  /** By subject: when it may be noted again. */
  private readonly dueAt = new LRUCache<string, number>({
    maxSize: MOST_REMEMBERED,
    sizeCalculation: () => 1,
  });
  private secondEndsAt = -Infinity;
  private leftThisSecond = 0;

  /** Whether this subject has not been noted lately. */
  isDue(subject: string): boolean {
    return performance.now() >= (this.dueAt.get(subject) ?? -Infinity);
  }

  /** Whether this subject is to be noted now. If so, it is not admitted again for `restMs`. */
  admits(subject: string, restMs: number): boolean {
    if (!this.isDue(subject)) return false;
    const now = performance.now();
    if (now >= this.secondEndsAt) {
      this.secondEndsAt = now + 1000;
      this.leftThisSecond = MOST_A_SECOND;
    }
    if (this.leftThisSecond === 0) return false;
    this.leftThisSecond--;
    this.dueAt.set(subject, now + restMs);
    return true;
  }

  /** For a note that could not be written this time. */
  admitAgainIn(subject: string, ms: number): void {
    this.dueAt.set(subject, performance.now() + ms);
  }
}
