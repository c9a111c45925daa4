import type { CollectionType } from '../protocol/collection-types';
import { type Bytes, type Name, toText } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Keyword } from '../redis/command';
import { sortOptionsIn } from '../redis/command-options';
import { type Codec, string } from './codecs';
import { ShardedCollection } from './sharded-collection';
import { Values } from './values';
import type { ShardedOptions } from './wrapper-terms';

/** The arguments whose exact text the compiler knows, such as 'WITHSCORES' written in the call, in upper case. */
export type Literals<Args extends unknown[]> = Uppercase<
  { [At in keyof Args]: string extends Args[At] ? never : Args[At] }[number] & string
>;

/** With STORE the length of the list; with GET the values of its patterns, as text; and otherwise members. */
type Sorted<T, Args extends unknown[]> = Promise<
  'STORE' extends Literals<Args> ? number : 'GET' extends Literals<Args> ? (string | null)[] : T[]
>;

/** What sets and sorted sets have in common. */
export abstract class MemberCollection<T> extends ShardedCollection {
  /** @internal */
  protected readonly codec: Values<T>;

  /** @internal */
  protected constructor(
    type: CollectionType,
    client: RedisClient,
    key: string | Buffer,
    options: ShardedOptions & { codec?: Codec<T> },
    owner: string,
  ) {
    super(type, client, key, options, owner);
    this.codec = new Values(options.codec ?? (string() as Codec<T>), this.key);
  }

  /** Reads every member, and so refuses a key over `maxReadElements`. Members are compared as they are stored. */
  sort<const Args extends Name[]>(...args: Args): Sorted<T, Args> {
    return this.sorted('SORT', args) as Sorted<T, Args>;
  }

  sort_ro<const Args extends Name[]>(...args: Args): Sorted<T, Args> {
    return this.sorted('SORT_RO', args) as Sorted<T, Args>;
  }

  private async sorted(name: Keyword, given: Name[]): Promise<unknown> {
    const args = this.argumentsAcross(name, given, 0);
    const options = sortOptionsIn(args);
    // As in ioredis, patterns get the client's prefix too.
    for (const { name: option, at } of options) {
      const isPattern = option !== 'STORE' && args[at + 1] !== '#';
      if (isPattern) args[at + 1] = (this.terms.connection.prefix + args[at + 1]!) as Bytes;
    }
    const reply = await this.callOn(name, args);
    if (!Array.isArray(reply)) return reply;
    const items = reply as (Bytes | null)[];
    if (!options.some((option) => option.name === 'GET')) return this.codec.decodeAll(items as Bytes[]);
    return items.map((item) => item && toText(item));
  }
}
