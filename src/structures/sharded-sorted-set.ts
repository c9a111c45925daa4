import { invalidArgument, listFrom } from '../arguments';
import { type Element, elementsOf, fieldOf, flatElements } from '../collections/placement';
import { COMMANDS, keyIndexes } from '../commands/table';
import { SORTED_SET } from '../protocol/collection-types';
import { type Bytes, toText } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Keyword } from '../redis/command';
import type { Codec } from './codecs';
import { scansOnlyFields, toArgument, toArguments } from './command-arguments';
import { GeoCollection } from './geo-collection';
import { andThen } from './maybe-promise';
import type { Literals } from './member-collection';
import { columnsOf, interleaved } from './pairs';
import type { KeysAndOptions, ScanArgument } from './sharded-collection';
import type { Input } from './values';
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
type PoppedFrom<T> = [key: string, popped: [member: T, score: string][]];
type Members<T> = Input<T>[] | [readonly Input<T>[]];
/** Members; with WITHSCORES, each is followed by its score. */
type Ranged<T, Args extends unknown[]> = Promise<'WITHSCORES' extends Literals<Args> ? (T | string)[] : T[]>;

const ZADD_FLAGS = new Set(['NX', 'XX', 'GT', 'LT', 'CH', 'INCR']);

function isZaddFlag(arg: unknown): boolean {
  return typeof arg === 'string' && ZADD_FLAGS.has(arg.toUpperCase());
}

function asksForScores(args: unknown[]): boolean {
  return args.some((arg) => typeof arg === 'string' && arg.toUpperCase() === 'WITHSCORES');
}

/**
 * A Redis sorted set that may be plain, sharded or on the move. Methods are ioredis's, minus the key, and
 * scores come back as text. Counts, ranks, ranges and pops visit every shard.
 */
export class ShardedSortedSet<T = string> extends GeoCollection<T> {
  constructor(client: RedisClient, key: string | Buffer, options: ShardedSortedSetOptions<T> = {}) {
    super(SORTED_SET, client, key, options, 'ShardedSortedSet');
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
    const flagCount = given.findIndex((arg) => !isZaddFlag(arg));
    if (flagCount < 0) return 0;
    const pairs = given.slice(flagCount);
    if (pairs.length % 2 !== 0) {
      throw invalidArgument('zadd takes flags, then pairs of a score and a member.');
    }
    const flags = given.slice(0, flagCount).map(toArgument);
    const [givenScores, members] = columnsOf(pairs);
    const scores = givenScores.map(toArgument);
    const encoding = this.codec.encodeAll(members);
    const command = andThen(encoding, (encoded) => flags.concat(interleaved(scores, encoded)));
    return await this.call('ZADD', command);
  }

  zincrby(increment: Score, member: Input<T>): Promise<string> {
    return this.call('ZINCRBY', () => {
      const amount = toArgument(increment);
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
    return this.call('ZCOUNT', [toArgument(min), toArgument(max)]);
  }

  async zlexcount(min: Bound, max: Bound): Promise<number> {
    return this.call('ZLEXCOUNT', [toArgument(min), toArgument(max)]);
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
    return this.call('ZREMRANGEBYSCORE', [toArgument(min), toArgument(max)]);
  }

  async zremrangebylex(min: Bound, max: Bound): Promise<number> {
    return this.call('ZREMRANGEBYLEX', [toArgument(min), toArgument(max)]);
  }

  async zremrangebyrank(start: number | string, stop: number | string): Promise<number> {
    return this.call('ZREMRANGEBYRANK', [toArgument(start), toArgument(stop)]);
  }

  /** Each member goes to one caller. Beside other clients' writes, it may not be the very lowest. */
  zpopmin(count: number | string = 1): Promise<(T | string)[]> {
    return this.pop('ZPOPMIN', count);
  }

  zpopmax(count: number | string = 1): Promise<(T | string)[]> {
    return this.pop('ZPOPMAX', count);
  }

  /**
   * `numkeys` counts this sorted set too, which is the first key to be tried. The same goes for `bzmpop`. `zinter`,
   * `zunion`, `zdiff` and `zintercard` also count it.
   */
  zmpop(numkeys: number | string, ...args: KeysAndOptions): Promise<PoppedFrom<T> | null> {
    return this.popFromAny('ZMPOP', [numkeys, ...args], 1);
  }

  /** As in ioredis, a pop that waits holds up every other command of its client. */
  bzmpop(timeout: Score, numkeys: number | string, ...args: KeysAndOptions): Promise<PoppedFrom<T> | null> {
    return this.popFromAny('BZMPOP', [timeout, numkeys, ...args], 2);
  }

  /** Any other keys to try after this one, and then the timeout in seconds. */
  bzpopmin(...keysAndTimeout: KeysAndOptions): Promise<[key: string, member: T, score: string] | null> {
    return this.popOneFromAny('BZPOPMIN', keysAndTimeout);
  }

  bzpopmax(...keysAndTimeout: KeysAndOptions): Promise<[key: string, member: T, score: string] | null> {
    return this.popOneFromAny('BZPOPMAX', keysAndTimeout);
  }

  zrandmember(): Promise<T | null>;
  zrandmember(count: number | string): Promise<T[]>;
  zrandmember(count: number | string, withScores: Word<'WITHSCORES'>): Promise<(T | string)[]>;
  async zrandmember(count?: number | string, withScores?: string): Promise<unknown> {
    const reply = await this.call<Bytes | Bytes[] | null>('ZRANDMEMBER', toArguments(count, withScores));
    if (!Array.isArray(reply)) return this.codec.decodeOrNull(reply);
    return withScores === undefined ? this.codec.decodeAll(reply) : this.decodeWithScores(reply);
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
    return this.callAcross('ZINTERCARD', [numkeys, ...args], { keyAt: 1 });
  }

  /** Replaces this sorted set. `numkeys` counts only the sources. The same goes for `zunionstore` and `zdiffstore`. */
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
    const [next, items] = await this.call<[Bytes, Bytes[]]>('ZSCAN', toArguments(cursor, ...args));
    const hasScores = !scansOnlyFields(args, SORTED_SET);
    return [next, await (hasScores ? this.decodeWithScores(items) : this.codec.decodeAll(items))];
  }

  /** In no order, with no size limit. As with `zscan`, a member may come more than once. */
  async *entries(): AsyncGenerator<[member: T, score: string]> {
    for await (const page of this.pages()) yield* await this.entriesOf(page);
  }

  private async rank(name: Keyword, member: unknown, withScore: string | undefined): Promise<unknown> {
    const options = toArguments(withScore);
    const args = andThen(this.codec.encode(member), (encoded) => [encoded, ...options]);
    return this.call(name, args);
  }

  private async range<Args extends unknown[]>(name: Keyword, ends: unknown[], args: Args): Ranged<T, Args> {
    const items = await this.call<Bytes[]>(name, [...ends, ...args].map(toArgument));
    return this.decodeRange(items, args) as Ranged<T, Args>;
  }

  /** ZINTER, ZUNION or ZDIFF of this sorted set and the others that `args` starts with. */
  private async combined<Args extends unknown[]>(
    name: Keyword,
    numkeys: unknown,
    args: Args,
  ): Ranged<T, Args> {
    const otherKeyCount = Number(numkeys) - 1;
    const options = args.flat().slice(otherKeyCount);
    const items = await this.callAcross<Bytes[]>(name, [numkeys, ...args], { keyAt: 1 });
    return this.decodeRange(items, options) as Ranged<T, Args>;
  }

  private pop(name: Keyword, count: unknown): Promise<(T | string)[]> {
    return this.popAndDecode<T | string>({
      remove: async () => {
        const items = await this.call<Bytes[]>(name, [toArgument(count)]);
        return { key: this.key, elements: elementsOf(items, 2) };
      },
      decode: (elements) => this.decodeWithScores(flatElements(elements, true)),
      putBack: (key, elements) => this.putBack(key, elements),
    });
  }

  /**
   * Runs a pop that takes from the first of several keys that has members. This wrapper's key is inserted among `given`
   * at `keyAt`.
   */
  private async popFromAny(name: Keyword, given: unknown[], keyAt: number): Promise<PoppedFrom<T> | null> {
    const command = this.argumentsAcross(name, given, keyAt);
    let from = this.key;
    const popped = await this.popAndDecode({
      keys: keyIndexes(COMMANDS.get(name)!, command).map((at) => command[at]!),
      remove: async () => {
        const reply = (await this.callOn(name, command)) as [Bytes, Element[]] | [Bytes, ...Element] | null;
        if (!reply) return { key: from, elements: [] };
        from = reply[0];
        return { key: from, elements: reply.length === 2 ? reply[1] : [[reply[1], reply[2]]] };
      },
      decode: (elements) => this.entriesOf(elements),
      putBack: (key, elements) => this.putBack(key, elements),
    });
    return popped.length === 0 ? null : [toText(from), popped];
  }

  private async popOneFromAny(name: Keyword, given: unknown[]): Promise<[string, T, string] | null> {
    const found = await this.popFromAny(name, given, 0);
    return found && [found[0], ...found[1][0]!];
  }

  /** A member that someone has added again since the pop keeps its newer score. */
  private putBack(key: Bytes, elements: Element[]): Promise<unknown> {
    const scoresAndMembers = elements.flatMap(([member, score]) => [score, member]);
    return this.callOn('ZADD', [key, 'NX' as Bytes].concat(scoresAndMembers));
  }

  private async entriesOf(elements: Element[]): Promise<[member: T, score: string][]> {
    const members = await this.codec.decodeAll(elements.map(fieldOf));
    return elements.map(([, score], at) => [members[at]!, score]);
  }

  /** For a reply that has scores only if the command's `options` asked for them. */
  private decodeRange(items: Bytes[], options: unknown[]): (T | string)[] | Promise<(T | string)[]> {
    return asksForScores(options) ? this.decodeWithScores(items) : this.codec.decodeAll(items);
  }

  /** For a reply in which each member is followed by its score. */
  private decodeWithScores(items: Bytes[]): (T | string)[] | Promise<(T | string)[]> {
    const [members, scores] = columnsOf(items);
    return andThen(this.codec.decodeAll(members), (values) => interleaved(values, scores));
  }
}
