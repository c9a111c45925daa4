import { LRUCache } from 'lru-cache';
import type { Bytes } from '../redis/bytes';
import type { Scope } from './scope';

const MOST_REMEMBERED = 1000;

/**
 * Remembers the keys on which the Redis user has been allowed to run a transaction's guard. The guard is a script
 * that writes, so it is denied on a key that the user may only read, and the transaction behind it would then run
 * unguarded.
 */
export class GuardRights {
  /** Keyed by likeness, such as cart:* for cart:1, since an ACL gives rights by patterns. */
  private allowed: LRUCache<Bytes, true> | undefined;

  constructor(private readonly scope: Scope) {}

  areKnownFor(keys: readonly Bytes[]): boolean {
    return keys.every((key) => this.allowed?.has(this.scope.likenessOf(key).like));
  }

  noteAllowed(keys: readonly Bytes[]): void {
    this.allowed ??= new LRUCache({ maxSize: MOST_REMEMBERED, sizeCalculation: () => 1 });
    for (const key of keys) this.allowed.set(this.scope.likenessOf(key).like, true);
  }

  /** For when a guard has been denied, or the user may have changed. */
  forget(): void {
    this.allowed = undefined;
  }
}
