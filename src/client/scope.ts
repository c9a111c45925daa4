import { list, onlyKnownOptions, wholeNumber } from '../arguments';
import type { Creation } from '../collections/creation';
import type { Caller } from '../commands/command';
import type { EvictionOptions } from '../layout/eviction';
import { globToRegExp, literalStart } from '../layout/key-pattern';
import { MAX_SHARDS } from '../layout/routing';
import { type Bytes, nameToBytes, NO_BYTES, toBytes } from '../redis/bytes';
import { canReach, type SortPattern } from '../redis/command-options';
import type { Connection } from '../redis/connection';
import { escapeGlob } from '../redis/keyspace';
import type { Request } from './request';
import type { Traits } from './traits';
import { UnknownCommands } from './unknown-commands';

export interface ShardingOptions extends EvictionOptions {
  /** Names or SCAN patterns of the keys that may be sharded, without the client's `keyPrefix`. */
  keys: readonly (string | Buffer)[];
  /** A matching hash, set or sorted set gets this many shards from its first write. Default 1, a plain key. */
  shards?: number;
  /** How long a rename waits for a move to end. Default 5,000. */
  moveWaitMs?: number;
}

export const NO_KEYS: Bytes[] = [];

/** Which keys may be sharded, and on what terms. */
export class Scope {
  readonly creation: Creation | undefined;
  readonly moveWaitMs: number;
  readonly unknownCommands = new UnknownCommands();
  /** How the names that match each of `keys` begin. */
  readonly literalStarts: readonly Bytes[];
  private readonly names: Set<Bytes>;
  private readonly starts: Bytes[];
  private readonly patterns: RegExp[];
  /** For each key with a wildcard, the text before the first one. */
  private readonly fixedStarts: Bytes[];

  constructor(options: ShardingOptions, prefix = NO_BYTES) {
    onlyKnownOptions('withSharding', options, ['keys', 'shards', 'cache', 'assumeNoEviction', 'moveWaitMs']);
    const keys = list('keys', options.keys).map((key) => nameToBytes('Each of keys', key));
    const { cache, assumeNoEviction } = options;
    const shards = wholeNumber('shards', options.shards ?? 1, 1, MAX_SHARDS);
    this.creation = shards > 1 ? { shards, cache, assumeNoEviction } : undefined;
    this.moveWaitMs = wholeNumber('moveWaitMs', options.moveWaitMs ?? 5000, 0);
    this.literalStarts = keys.map((glob) => (prefix + literalStart(glob)) as Bytes);
    this.names = new Set(keys.map((key) => (prefix + key) as Bytes));
    const isStart = (glob: Bytes): boolean => /^[^*?[\\]*\*$/.test(glob);
    this.starts = keys.filter(isStart).map((glob) => (prefix + glob.slice(0, -1)) as Bytes);
    this.patterns = keys
      .filter((key) => /[*?[\\]/.test(key) && !isStart(key))
      .map((glob) => globToRegExp((escapeGlob(prefix) + glob) as Bytes));
    this.fixedStarts = keys.flatMap((key) => {
      const wildcardAt = key.search(/[*?[\\]/);
      return wildcardAt < 0 ? [] : [(prefix + key.slice(0, wildcardAt)) as Bytes];
    });
  }

  includes(key: Bytes): boolean {
    for (const start of this.starts) if (key.startsWith(start)) return true;
    for (const pattern of this.patterns) if (pattern.test(key)) return true;
    return this.names.has(key);
  }

  /** False only if no element could lead the pattern to a key in scope. */
  mayBeReachedBy(pattern: SortPattern): boolean {
    const overlaps = (start: Bytes): boolean =>
      start.startsWith(pattern.start) || pattern.start.startsWith(start);
    return this.fixedStarts.some(overlaps) || [...this.names].some((name) => canReach(pattern, name));
  }

  /** A command's keys that are in scope, each once. */
  keysOf({ name, args }: Pick<Request<unknown>, 'name' | 'args'>, traits: Traits): Bytes[] {
    const findKeys = traits.isKnown ? traits.keys : this.unknownCommands.descriptionOf(name).keys;
    let found = NO_KEYS;
    for (const at of findKeys?.(args) ?? []) {
      const key = at < args.length ? toBytes(args[at]!) : undefined;
      if (key === undefined || !this.includes(key)) continue;
      if (found === NO_KEYS) found = [key];
      else found.push(key);
    }
    return found.length > 1 ? [...new Set(found)] : found;
  }

  callerOn(connection: Connection): Caller {
    const { moveWaitMs } = this;
    return {
      connection,
      moveWaitMs,
      limit: () => undefined,
      creationFor: (key) => (this.creation && this.includes(key) ? this.creation : undefined),
    };
  }
}
