import { listFrom } from '../arguments';
import { elementsOf, fieldOf } from '../collections/placement';
import { SET } from '../protocol/collection-types';
import type { Bytes } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Keyword } from '../redis/command';
import type { Codec } from './codecs';
import { toArguments } from './command-arguments';
import { MemberCollection } from './member-collection';
import type { KeysAndOptions, ScanArgument } from './sharded-collection';
import { type Input, observed } from './values';
import type { ShardedOptions } from './wrapper-terms';

export interface ShardedSetOptions<T> extends ShardedOptions {
  /** Default: strings. Members are compared as stored, so the order of a JSON object's fields matters. */
  codec?: Codec<T>;
}

type Members<T> = Input<T>[] | [readonly Input<T>[]];

/** A Redis set that may be plain, sharded or on the move. Methods are ioredis's, minus the key. */
export class ShardedSet<T = string> extends MemberCollection<T> {
  constructor(client: RedisClient, key: string | Buffer, options: ShardedSetOptions<T> = {}) {
    super(SET, client, key, options, 'ShardedSet');
  }

  /** As in ioredis, a single array is a list of members. Wrap a member that is itself an array in another. */
  sadd(...members: Members<T>): Promise<number> {
    return this.onMembers('SADD', members, 0);
  }

  srem(...members: Members<T>): Promise<number> {
    return this.onMembers('SREM', members, 0);
  }

  sismember(member: Input<T>): Promise<number> {
    return this.call('SISMEMBER', () => this.codec.encodeOne(member));
  }

  smismember(...members: Members<T>): Promise<number[]> {
    return this.onMembers('SMISMEMBER', members, []);
  }

  /** Visits every shard. */
  scard(): Promise<number> {
    return this.call('SCARD', []);
  }

  /** Visits every shard, so that all members are equally likely. */
  srandmember(): Promise<T | null>;
  srandmember(count: number | string): Promise<T[]>;
  srandmember(count?: number | string): Promise<T[] | T | null>;
  async srandmember(count?: number | string): Promise<T[] | T | null> {
    const reply = await this.call<Bytes | Bytes[] | null>('SRANDMEMBER', toArguments(count));
    return Array.isArray(reply) ? this.codec.decodeAll(reply) : this.codec.decodeOrNull(reply);
  }

  /** Each member goes to one caller. */
  spop(): Promise<T | null>;
  spop(count: number | string): Promise<T[]>;
  spop(count?: number | string): Promise<T[] | T | null>;
  async spop(count?: number | string): Promise<T[] | T | null> {
    const members = await this.popAndDecode({
      remove: async () => {
        const reply = await this.call<Bytes[]>('SPOP', toArguments(count ?? 1));
        return { key: this.key, elements: elementsOf(reply, 1) };
      },
      decode: (elements) => this.codec.decodeAll(elements.map(fieldOf)),
      putBack: (_key, elements) => this.call('SADD', elements.map(fieldOf)),
    });
    if (count !== undefined) return members;
    return members.length > 0 ? members[0]! : null;
  }

  /** The cursor is opaque. A member that is there throughout comes at least once, and may come again. */
  async sscan(cursor: string | number, ...args: ScanArgument[]): Promise<[cursor: string, members: T[]]> {
    const [next, members] = await this.call<[Bytes, Bytes[]]>('SSCAN', toArguments(cursor, ...args));
    return [next, await this.codec.decodeAll(members)];
  }

  /** Reads in pages, with no size limit. As with `sscan`, a member may come more than once. */
  async *values(): AsyncGenerator<T> {
    for await (const page of this.pages()) yield* await this.codec.decodeAll(page.map(fieldOf));
  }

  /** Reads a big set in pages, and refuses one over `maxReadElements` or `maxReadBytes`. */
  smembers(): Promise<T[]> {
    return this.call('SMEMBERS', [], (members: Bytes[]) => this.codec.decodeAll(members));
  }

  /** Walks the smallest set. */
  sinter(...others: KeysAndOptions): Promise<T[]> {
    return this.combined('SINTER', others);
  }

  sunion(...others: KeysAndOptions): Promise<T[]> {
    return this.combined('SUNION', others);
  }

  sdiff(...others: KeysAndOptions): Promise<T[]> {
    return this.combined('SDIFF', others);
  }

  /** `numkeys` counts this set too. */
  sintercard(numkeys: number | string, ...others: KeysAndOptions): Promise<number> {
    return this.callAcross('SINTERCARD', [numkeys, ...others], { keyAt: 1 });
  }

  /** Replaces this set. So do `sunionstore` and `sdiffstore`. */
  sinterstore(...sources: KeysAndOptions): Promise<number> {
    return this.callAcross('SINTERSTORE', sources);
  }

  sunionstore(...sources: KeysAndOptions): Promise<number> {
    return this.callAcross('SUNIONSTORE', sources);
  }

  sdiffstore(...sources: KeysAndOptions): Promise<number> {
    return this.callAcross('SDIFFSTORE', sources);
  }

  /** With a sharded key, the member is in both sets for a moment. */
  async smove(destination: string | Buffer, member: Input<T>): Promise<number> {
    const encoded = observed(this.codec.encode(member));
    return this.callAcross('SMOVE', [destination], { member: encoded });
  }

  /** Runs a command on a list of members. Redis refuses an empty list, so that is answered with `ifNone`. */
  private onMembers<Result>(name: Keyword, given: readonly unknown[], ifNone: Result): Promise<Result> {
    const isEmptyList = given.length === 1 && Array.isArray(given[0]) && given[0].length === 0;
    if (isEmptyList) return Promise.resolve(ifNone);
    return this.call(name, () => this.codec.encodeAll(listFrom(name, given)));
  }

  private async combined(name: Keyword, others: KeysAndOptions): Promise<T[]> {
    return this.codec.decodeAll(await this.callAcross(name, others));
  }
}
