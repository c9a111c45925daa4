import { LRUCache } from 'lru-cache';
import { quickTestOf } from '../layout/likeness';
import type { Bytes } from '../redis/bytes';

const MOST_REMEMBERED = 10_000;
const MOST_CALLS_COVERED = 1000;
const MOST_LIKES_COVERED = 8;
/** Keys that are all unlike each other, or scripts that are made for each call, must not cost a note for each. */
const MOST_A_SECOND = 50;

/** Keeps the clients of one `withSharding`, or of one proxy, from writing notes often. */
export class NoteLimit {
  /** By the kind of call: when it may be noted again. */
  private readonly dueAt = new LRUCache<string, number>({
    maxSize: MOST_REMEMBERED,
    sizeCalculation: () => 1,
  });
  /** By a call: the keys on which it needs no note for now. This spares a frequent call the work of finding its kind. */
  private readonly covered = new Map<string, { keys: RegExp; until: number }[]>();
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

  covers(call: string, key: Bytes): boolean {
    return (
      this.covered.get(call)?.some(({ keys, until }) => keys.test(key) && performance.now() < until) ?? false
    );
  }

  /** For `ms`, this call needs no note on keys that are `like` that. */
  cover(call: string, like: Bytes, ms: number): void {
    const keys = quickTestOf(like);
    if (!keys) return;
    if (this.covered.size >= MOST_CALLS_COVERED) this.covered.clear();
    const others = this.covered.get(call)?.filter((other) => other.keys.source !== keys.source) ?? [];
    this.covered.set(call, [{ keys, until: performance.now() + ms }, ...others].slice(0, MOST_LIKES_COVERED));
  }

  /** For a note that could not be written this time. */
  admitAgainIn(kind: string, ms: number): void {
    this.dueAt.set(kind, performance.now() + ms);
  }
}
