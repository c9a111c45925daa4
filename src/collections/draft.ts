import { randomBytes } from 'node:crypto';
import { KeyshardError } from '../errors';
import { KIND_OF } from '../layout/kinds';
import { KeyNames } from '../layout/names';
import { STORING_ENTRIES } from '../protocol/entries';
import type { Bytes } from '../redis/bytes';
import type { Arg, Keyword } from '../redis/command';
import type { Connection } from '../redis/connection';
import { quoted } from '../redis/quoting';
import { defineScript } from '../redis/script';
import { HASH } from '../protocol/collection-types';

/** A draft's TTL, so that the draft of a caller that was killed expires. */
const DRAFT_MS = 600_000;

/**
 * Adds to a draft, unless it has lost elements.
 * KEYS: 1 the draft.
 * ARGV: 1 the command that gives its length, 2 how many elements it must have at least, 3 the command that adds, or
 * ENTRIES for pairs of a field and an entry, 4… what follows the key in that command.
 * Reply: the draft's new length, or nil if it had too few elements.
 */
const extend = defineScript(
  'grows',
  HASH.lua,
  STORING_ENTRIES,
  `if redis.call(ARGV[1], KEYS[1]) < tonumber(ARGV[2]) then return false end
if ARGV[3] == 'ENTRIES' then
  for at = 4, #ARGV, 2 do storeEntry(KEYS[1], ARGV[at], ARGV[at + 1]) end
else
  redis.call(ARGV[3], KEYS[1], unpack(ARGV, 4))
end
redis.call('PEXPIRE', KEYS[1], ${DRAFT_MS})
return redis.call(ARGV[1], KEYS[1])`,
);

/**
 * Replaces a plain destination by the draft.
 * KEYS: 1 the destination, 2 the draft.
 * ARGV: 1 and 2 as for `extend`, 3 the deadline that it is to get, or -1, 4 '1' if it must be absent.
 * Reply: 'placed', 'sharded' or 'taken', or nil if the draft has too few elements.
 */
const putInPlace = defineScript(
  'frees',
  KIND_OF,
  `if redis.call(ARGV[1], KEYS[2]) < tonumber(ARGV[2]) then return false end
local kind = kindOf(KEYS[1])
if kind == 'sharded key' then return 'sharded' end
if kind ~= 'none' and ARGV[4] == '1' then return 'taken' end
redis.call('UNLINK', KEYS[1])
if redis.call('EXISTS', KEYS[2]) == 1 then
  redis.call('RENAME', KEYS[2], KEYS[1])
  if ARGV[3] == '-1' then redis.call('PERSIST', KEYS[1]) else redis.call('PEXPIREAT', KEYS[1], ARGV[3]) end
end
return 'placed'`,
);

/** How a result takes its destination's place. */
export interface Placing {
  /** The deadline that it gets, in epoch milliseconds. By default it has no TTL. */
  readonly deadline?: number | undefined;
  /** A destination that exists is left as it is. */
  readonly ifAbsent?: boolean;
}

/** A result that is gathered on the server, in a plain key beside its destination, which may be one of its operands. */
export class Draft {
  readonly name: Bytes;
  size = 0;
  /** Set if the draft's fields have TTLs. It may then get shorter without having been evicted or lost. */
  mayShrink = false;
  private readonly slot: number;

  /** `length` is the command that counts the elements of its type. */
  constructor(
    private readonly connection: Connection,
    private readonly destination: Bytes,
    private readonly length: Keyword,
  ) {
    const names = new KeyNames(destination);
    this.slot = names.slot;
    this.name = names.companion(`draft.${randomBytes(6).toString('hex')}`);
  }

  /** Adds elements by `command`. `args` follow the command's key, and must fit in one batch. */
  async add(command: Keyword, args: Arg[]): Promise<void> {
    const size = await this.connection.run(
      extend,
      this.slot,
      [this.name],
      [...this.expectation, command, ...args],
    );
    if (size === null) throw this.lost();
    this.size = Number(size);
  }

  /** Renews the draft's TTL, and throws if the draft has lost elements. */
  async assertWhole(): Promise<void> {
    await this.connection.call('PEXPIRE', this.name, DRAFT_MS);
    const size = Number(await this.connection.call(this.length, this.name));
    if (size < this.size && !this.mayShrink) throw this.lost();
  }

  /** Renames the draft to its destination. A destination that is sharded is left as it is. */
  async putInPlace({ deadline = -1, ifAbsent = false }: Placing = {}): Promise<
    'placed' | 'sharded' | 'taken'
  > {
    const keys = [this.destination, this.name];
    const args = [...this.expectation, deadline, Number(ifAbsent)];
    const outcome = await this.connection.run<'placed' | 'sharded' | 'taken' | null>(
      putInPlace,
      this.slot,
      keys,
      args,
    );
    if (outcome === null) throw this.lost();
    return outcome;
  }

  async discard(): Promise<void> {
    await this.connection.call('UNLINK', this.name).catch(() => undefined);
  }

  private get expectation(): Arg[] {
    return [this.length, this.mayShrink ? 0 : this.size];
  }

  private lost(): KeyshardError {
    return new KeyshardError(
      'UNAVAILABLE',
      `The result for ${quoted(this.destination)} was evicted or lost before it was stored. Try again.`,
    );
  }
}
