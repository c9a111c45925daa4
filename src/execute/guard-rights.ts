import { LRUCache } from 'lru-cache';
import type { Bytes } from '../redis/bytes';
import type { Scope } from './scope';

const MOST_REMEMBERED = 1000;

/**
 * For which keys the Redis user has been seen to be allowed a transaction's guard. That is a script which writes, so a
 * user who may only read a key is denied it, and the transaction behind it runs all the same.
 */
export class GuardRights {
  /** By the keys' likeness, since rights are given by patterns. */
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
