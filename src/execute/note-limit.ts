import { LRUCache } from 'lru-cache';

const MOST_REMEMBERED = 10_000;
/** Keys that are all unlike each other, or scripts that are made for each call, must not cost a note for each. */
const MOST_A_SECOND = 50;

/** Keeps the clients of one `withSharding`, or of one proxy, from writing notes often. */
export class NoteLimit {
  /** By the kind of call: when it may be noted again. */
  private readonly dueAt = new LRUCache<string, number>({
    maxSize: MOST_REMEMBERED,
    sizeCalculation: () => 1,
  });
  private secondEndsAt = -Infinity;
  private leftThisSecond = 0;

  /** Whether this kind of call is to be noted now. If so, it is not again for `restMs`. */
  admits(kind: string, restMs: number): boolean {
    const now = performance.now();
    if (now < (this.dueAt.get(kind) ?? -Infinity)) return false;
    if (now >= this.secondEndsAt) {
      this.secondEndsAt = now + 1000;
      this.leftThisSecond = MOST_A_SECOND;
    }
    if (this.leftThisSecond === 0) return false;
    this.leftThisSecond--;
    this.dueAt.set(kind, now + restMs);
    return true;
  }

  /** For a note that could not be written this time. */
  admitAgainIn(kind: string, ms: number): void {
    this.dueAt.set(kind, performance.now() + ms);
  }
}
