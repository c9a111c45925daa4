import { list, onlyKnownOptions, optionalBoolean, wholeNumber } from '../arguments';
import type { Creation } from '../collections/creation';
import type { Caller } from '../commands/command';
import { keysAmong, type Traits } from '../commands/traits';
import type { EvictionOptions } from '../layout/eviction';
import { globToRegExp, literalStart } from '../layout/key-pattern';
import { type Likeness, likenessOf } from '../layout/likeness';
import { MAX_SHARDS } from '../layout/routing';
import { type Bytes, nameToBytes, NO_BYTES } from '../redis/bytes';
import { canReach, type SortPattern } from '../redis/command-options';
import type { Connection } from '../redis/connection';
import { escapeGlob } from '../redis/keyspace';
import type { CommandWords } from '../redis/transport';
import { NoteLimit } from './note-limit';
import { UnknownCommands } from './unknown-commands';

export interface ShardingOptions extends EvictionOptions {
  /** Names or SCAN patterns of the keys that may be sharded, without the client's `keyPrefix`. */
  keys: readonly (string | Buffer)[];
  /** A matching hash, set or sorted set gets this many shards from its first write. Default 1, a plain key. */
  shards?: number;
  /** With `shards`: keep them in one slot, so that any transaction works. Default true on one server, and false on a cluster. */
  together?: boolean;
  /** How long a rename waits for a move to end. Default 5,000. */
  moveWaitMs?: number;
}

const WILDCARD = /[*?[\\]/;
/** A pattern such as `cart:*`, which needs no regular expression. */
const START_AND_STAR = /^[^*?[\\]*\*$/;

/** Which keys may be sharded, and on what terms. A key is *in scope* if it matches the option `keys`. */
export class Scope {
  readonly creation: Creation | undefined;
  readonly moveWaitMs: number;
  readonly unknownCommands = new UnknownCommands();
  readonly noteLimit = new NoteLimit();
  /** How the names that match each of `keys` begin. */
  readonly literalStarts: readonly Bytes[];
  private readonly names: Set<Bytes>;
  /** For each pattern whose only wildcard is a final star, the text before that star. */
  private readonly starts: Bytes[];
  private readonly patterns: RegExp[];
  /** `keys`, where a pattern with a wildcard other than the star is cut down to its start and a star. */
  private readonly starGlobs: string[];
  /** For each key with a wildcard, the text before the first one. */
  private readonly fixedStarts: Bytes[];

  constructor(
    options: ShardingOptions,
    private readonly prefix = NO_BYTES,
  ) {
    onlyKnownOptions('withSharding', options, [
      'keys',
      'shards',
      'together',
      'cache',
      'assumeNoEviction',
      'moveWaitMs',
    ]);
    const keys = list('keys', options.keys).map((key) => nameToBytes('Each of keys', key));
    const { cache, assumeNoEviction } = options;
    const shards = wholeNumber('shards', options.shards ?? 1, 1, MAX_SHARDS);
    const together = optionalBoolean('together', options.together);
    this.creation = shards > 1 ? { shards, together, cache, assumeNoEviction } : undefined;
    this.moveWaitMs = wholeNumber('moveWaitMs', options.moveWaitMs ?? 5000, 0);
    this.literalStarts = keys.map((glob) => (prefix + literalStart(glob)) as Bytes);
    this.names = new Set(keys.map((key) => (prefix + key) as Bytes));
    const isStart = (glob: Bytes): boolean => START_AND_STAR.test(glob);
    this.starts = keys.filter(isStart).map((glob) => (prefix + glob.slice(0, -1)) as Bytes);
    this.patterns = keys
      .filter((key) => WILDCARD.test(key) && !isStart(key))
      .map((glob) => globToRegExp((escapeGlob(prefix) + glob) as Bytes));
    this.starGlobs = keys.map((glob) => (/[?[\\]/.test(glob) ? `${literalStart(glob)}*` : glob));
    this.fixedStarts = keys.flatMap((key) => {
      const wildcardAt = key.search(WILDCARD);
      return wildcardAt < 0 ? [] : [(prefix + key.slice(0, wildcardAt)) as Bytes];
    });
  }

  includes(key: Bytes): boolean {
    for (const start of this.starts) if (key.startsWith(start)) return true;
    for (const pattern of this.patterns) if (pattern.test(key)) return true;
    return this.names.has(key);
  }

  /** The pattern, such as cart:*, of the keys that differ from this one only in an id. `key` must be in scope. */
  likenessOf(key: Bytes): Likeness {
    return likenessOf(key, this.starGlobs, this.prefix);
  }

  /** False only if no key in scope can start with `text`. */
  mayHaveKeyThatStarts(text: Bytes): boolean {
    return this.literalStarts.some((start) => start.startsWith(text) || text.startsWith(start));
  }

  /** False only if no element could lead the pattern to a key in scope. */
  mayBeReachedBy(pattern: SortPattern): boolean {
    const overlaps = (start: Bytes): boolean =>
      start.startsWith(pattern.start) || pattern.start.startsWith(start);
    return this.fixedStarts.some(overlaps) || [...this.names].some((name) => canReach(pattern, name));
  }

  /** All of a command's keys, in scope or not. For an unknown command, every argument that could be one. */
  possibleKeysOf({ name, args }: CommandWords, traits: Traits): Bytes[] {
    return keysAmong(args, traits.isKnown ? traits.keys : this.unknownCommands.descriptionOf(name).keys);
  }

  /** A command's keys that are in scope, each once. */
  keysOf(command: CommandWords, traits: Traits): Bytes[] {
    const inScope = this.possibleKeysOf(command, traits).filter((key) => this.includes(key));
    return inScope.length > 1 ? [...new Set(inScope)] : inScope;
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
