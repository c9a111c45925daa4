import { invalidArgument, listFrom } from '../arguments';
import { type Element, elementsOf, fieldOf, flatElements } from '../collections/placement';
import { SORTED_SET } from '../protocol/collection-types';
import { type Bytes, toText } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Keyword } from '../redis/command';
import { andThen, type Codec, string } from './codecs';
import { columnsOf, interleaved } from './pairs';
import { type KeysAndOptions, type ScanArgument, ShardedCollection, word, words } from './sharded-collection';
import { type Input, Values } from './values';
import type { ShardedOptions } from './wrapper-terms';

export interface ShardedSortedSetOptions<T> extends ShardedOptions {
  /** For members. Default: strings. Ties order by the stored bytes. */
  codec?: Codec<T>;
}

export type Score = number | string;
export type RangeArgument = 'WITHSCORES' | 'BYSCORE' | 'BYLEX' | 'REV' | 'LIMIT' | (string & {}) | number;

/** A rank, a score or a lexical bound. Lexical ones are compared with members as they are stored. */
type Bound = Score | Buffer;
type Word<Text extends string> = Text | Lowercase<Text>;
type Flag = Word<'NX' | 'XX' | 'GT' | 'LT' | 'CH'>;
/** Of the arguments, those whose text is known. */
type Literals<Args extends unknown[]> = {
  [At in keyof Args]: string extends Args[At] ? never : Args[At];
}[number];
type Members<T> = Input<T>[] | [readonly Input<T>[]];
/** Members; with WITHSCORES, each is followed by its score. */
type Ranged<T, Args extends unknown[]> = Promise<
  'WITHSCORES' extends Uppercase<Literals<Args> & string> ? (T | string)[] : T[]
>;

const FLAG = /^(NX|XX|GT|LT|CH|INCR)$/i;

function asksForScores(args: unknown[]): boolean {
  return args.some((arg) => typeof arg === 'string' && arg.toUpperCase() === 'WITHSCORES');
}

/**
 * A Redis sorted set that may be plain, sharded or on the move. Methods are ioredis's, minus the key, and
 * scores come back as text. Counts, ranks, ranges and pops visit every shard.
 */
export class ShardedSortedSet<T = string> extends ShardedCollection {
  private readonly codec: Values<T>;

  constructor(client: RedisClient, key: string | Buffer, options: ShardedSortedSetOptions<T> = {}) {
    super(SORTED_SET, client, key, options, 'ShardedSortedSet');
    this.codec = new Values(options.codec ?? (string() as Codec<T>), this.key);
  }

  /** Flags, then scores and members. For very many, pass them all as one array. */
  zadd(
    ...args: [...flags: Flag[], incr: Word<'INCR'>, score: Score, member: Input<T>]
  ): Promise<string | null>;
  zadd(
    incr: Word<'INCR'>,
    ...args: [...flags: Flag[], score: Score, member: Input<T>]
  ): Promise<string | null>;
  zadd(...args: (Score | Input<T>)[] | [readonly (Score | Input<T>)[]]): Promise<number>;
  async zadd(...args: unknown[]): Promise<unknown> {
    const given = listFrom('zadd', args);
    const first = given.findIndex((arg) => typeof arg !== 'string' || !FLAG.test(arg));
    if (first < 0) return 0;
    if ((given.length - first) % 2 !== 0) {
      throw invalidArgument('zadd takes flags, then pairs of a score and a member.');
    }
    const [scores, members] = columnsOf(given.slice(first));
    const [flags, texts] = [given.slice(0, first).map(word), scores.map(word)];
    return await this.call(
      'ZADD',
      andThen(this.codec.encodeAll(members), (encoded) => flags.concat(interleaved(texts, encoded))),
    );
  }

  zincrby(increment: Score, member: Input<T>): Promise<string> {
    return this.call('ZINCRBY', () => {
      const amount = word(increment);
      return andThen(this.codec.encode(member), (encoded) => [amount, encoded]);
    });
  }

  zscore(member: Input<T>): Promise<string | null> {
    return this.call('ZSCORE', () => this.codec.encodeOne(member));
  }

  async zmscore(...members: Members<T>): Promise<(string | null)[]> {
    const list = listFrom('zmscore', members);
    return list.length === 0 ? [] : this.call('ZMSCORE', this.codec.encodeAll(list));
  }

  async zrem(...members: Members<T>): Promise<number> {
    const list = listFrom('zrem', members);
    return list.length === 0 ? 0 : await this.call('ZREM', this.codec.encodeAll(list));
  }

  zcard(): Promise<number> {
    return this.call('ZCARD', []);
  }

  async zcount(min: Score, max: Score): Promise<number> {
    return this.call('ZCOUNT', [word(min), word(max)]);
  }

  async zlexcount(min: Bound, max: Bound): Promise<number> {
    return this.call('ZLEXCOUNT', [word(min), word(max)]);
  }

  zrank(member: Input<T>): Promise<number | null>;
  zrank(member: Input<T>, withScore: 'WITHSCORE'): Promise<[rank: number, score: string] | null>;
  zrank(member: Input<T>, withScore?: string): Promise<unknown> {
    return this.rank('ZRANK', member, withScore);
  }

  zrevrank(member: Input<T>): Promise<number | null>;
  zrevrank(member: Input<T>, withScore: 'WITHSCORE'): Promise<[rank: number, score: string] | null>;
  zrevrank(member: Input<T>, withScore?: string): Promise<unknown> {
    return this.rank('ZREVRANK', member, withScore);
  }

  /** By rank; or with BYSCORE or BYLEX, and then perhaps LIMIT. REV reverses it, as in Redis. */
  zrange<const Args extends RangeArgument[]>(start: Bound, stop: Bound, ...args: Args): Ranged<T, Args> {
    return this.range('ZRANGE', [start, stop], args);
  }

  zrevrange<const Args extends RangeArgument[]>(start: Score, stop: Score, ...args: Args): Ranged<T, Args> {
    return this.range('ZREVRANGE', [start, stop], args);
  }

  zrangebyscore<const Args extends RangeArgument[]>(min: Score, max: Score, ...args: Args): Ranged<T, Args> {
    return this.range('ZRANGEBYSCORE', [min, max], args);
  }

  zrevrangebyscore<const Args extends RangeArgument[]>(
    max: Score,
    min: Score,
    ...args: Args
  ): Ranged<T, Args> {
    return this.range('ZREVRANGEBYSCORE', [max, min], args);
  }

  zrangebylex(min: Bound, max: Bound, ...args: RangeArgument[]): Promise<T[]> {
    return this.range('ZRANGEBYLEX', [min, max], args);
  }

  zrevrangebylex(max: Bound, min: Bound, ...args: RangeArgument[]): Promise<T[]> {
    return this.range('ZREVRANGEBYLEX', [max, min], args);
  }

  /** Replaces this sorted set by a range of `source`. */
  zrangestore(source: string | Buffer, start: Bound, stop: Bound, ...args: RangeArgument[]): Promise<number> {
    return this.callAcross('ZRANGESTORE', [source, start, stop, ...args]);
  }

  /** Many members go in batches, so not atomically. The same holds for the other two removals. */
  async zremrangebyscore(min: Score, max: Score): Promise<number> {
    return this.call('ZREMRANGEBYSCORE', [word(min), word(max)]);
  }

  async zremrangebylex(min: Bound, max: Bound): Promise<number> {
    return this.call('ZREMRANGEBYLEX', [word(min), word(max)]);
  }

  async zremrangebyrank(start: number | string, stop: number | string): Promise<number> {
    return this.call('ZREMRANGEBYRANK', [word(start), word(stop)]);
  }

  /** Each member goes to one caller. Beside other clients' writes, it may not be the very lowest. */
  zpopmin(count: number | string = 1): Promise<(T | string)[]> {
    return this.pop('ZPOPMIN', count);
  }

  zpopmax(count: number | string = 1): Promise<(T | string)[]> {
    return this.pop('ZPOPMAX', count);
  }

  /** `numkeys` counts this sorted set too, here and below. It is the first to be tried. */
  async zmpop(
    numkeys: number | string,
    ...args: KeysAndOptions
  ): Promise<[key: string, popped: [member: T, score: string][]] | null> {
    const command = this.argumentsAcross('ZMPOP', [numkeys, ...args], 1);
    const keys = command.slice(1, 1 + Number(numkeys));
    let from = this.key;
    const pop = async (): Promise<Element[]> => {
      const reply = (await this.callOn('ZMPOP', command)) as [Bytes, Element[]] | null;
      if (!reply) return [];
      from = reply[0];
      return reply[1];
    };
    const popped = await this.popped(
      pop,
      (elements) => this.entriesOf(elements),
      (elements) => this.putBack(from, elements),
      { keys, chosen: () => from },
    );
    return popped.length === 0 ? null : [toText(from), popped];
  }

  zrandmember(): Promise<T | null>;
  zrandmember(count: number | string): Promise<T[]>;
  zrandmember(count: number | string, withScores: Word<'WITHSCORES'>): Promise<(T | string)[]>;
  async zrandmember(count?: number | string, withScores?: string): Promise<unknown> {
    const reply = await this.call<Bytes | Bytes[] | null>('ZRANDMEMBER', words(count, withScores));
    return Array.isArray(reply)
      ? this.decoded(reply, withScores !== undefined)
      : this.codec.decodeOrNull(reply);
  }

  /** The others may be sets or sorted sets. It walks the smallest. */
  zinter<const Args extends KeysAndOptions>(numkeys: number | string, ...args: Args): Ranged<T, Args> {
    return this.combined('ZINTER', numkeys, args);
  }

  zunion<const Args extends KeysAndOptions>(numkeys: number | string, ...args: Args): Ranged<T, Args> {
    return this.combined('ZUNION', numkeys, args);
  }

  zdiff<const Args extends KeysAndOptions>(numkeys: number | string, ...args: Args): Ranged<T, Args> {
    return this.combined('ZDIFF', numkeys, args);
  }

  zintercard(numkeys: number | string, ...args: KeysAndOptions): Promise<number> {
    return this.callAcross('ZINTERCARD', [numkeys, ...args], 1);
  }

  /** Replaces this sorted set. `numkeys` counts only the sources, here and in the other two. */
  zinterstore(numkeys: number | string, ...args: KeysAndOptions): Promise<number> {
    return this.callAcross('ZINTERSTORE', [numkeys, ...args]);
  }

  zunionstore(numkeys: number | string, ...args: KeysAndOptions): Promise<number> {
    return this.callAcross('ZUNIONSTORE', [numkeys, ...args]);
  }

  zdiffstore(numkeys: number | string, ...args: KeysAndOptions): Promise<number> {
    return this.callAcross('ZDIFFSTORE', [numkeys, ...args]);
  }

  /** The cursor is opaque. A member that is there throughout comes at least once, and may come again. */
  async zscan(
    cursor: string | number,
    ...args: ScanArgument[]
  ): Promise<[cursor: string, elements: (T | string)[]]> {
    const [next, items] = await this.call<[Bytes, Bytes[]]>('ZSCAN', words(cursor, ...args));
    return [next, await this.decoded(items, true)];
  }

  /** In no order, with no size limit. As with `zscan`, a member may come more than once. */
  async *entries(): AsyncGenerator<[member: T, score: string]> {
    for await (const page of this.pages()) yield* await this.entriesOf(page);
  }

  private async rank(name: Keyword, member: unknown, withScore: string | undefined): Promise<unknown> {
    const rest = words(withScore);
    return this.call(
      name,
      andThen(this.codec.encode(member), (encoded) => [encoded, ...rest]),
    );
  }

  private async range<Args extends unknown[]>(name: Keyword, ends: unknown[], args: Args): Ranged<T, Args> {
    return this.decoded(await this.call(name, [...ends, ...args].map(word)), asksForScores(args)) as Ranged<
      T,
      Args
    >;
  }

  private async combined<Args extends unknown[]>(
    name: Keyword,
    numkeys: unknown,
    args: Args,
  ): Ranged<T, Args> {
    const options = args.flat().slice(Number(numkeys) - 1);
    return this.decoded(await this.callAcross(name, [numkeys, ...args], 1), asksForScores(options)) as Ranged<
      T,
      Args
    >;
  }

  private async pop(name: Keyword, count: unknown): Promise<(T | string)[]> {
    return this.popped(
      () => this.call<Bytes[]>(name, [word(count)]).then((items) => elementsOf(items, 2)),
      (elements) => this.decoded(flatElements(elements, true), true),
      (elements) => this.putBack(this.key, elements),
    );
  }

  private putBack(key: Bytes, elements: Element[]): Promise<unknown> {
    const args = [key, 'NX' as Bytes].concat(elements.flatMap(([member, score]) => [score, member]));
    return this.callOn('ZADD', args);
  }

  private async entriesOf(elements: Element[]): Promise<[member: T, score: string][]> {
    return (await this.codec.decodeAll(elements.map(fieldOf))).map((member, at) => [
      member,
      elements[at]![1],
    ]);
  }

  private decoded(items: Bytes[], withScores: boolean): (T | string)[] | Promise<(T | string)[]> {
    if (!withScores) return this.codec.decodeAll(items);
    const [members, scores] = columnsOf(items);
    return andThen(this.codec.decodeAll(members), (values) => interleaved(values, scores));
  }
}
