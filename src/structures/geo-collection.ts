import { invalidArgument, listFrom } from '../arguments';
import type { Bytes, Name } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import type { Reply } from '../redis/replies';
import { toArgument } from './command-arguments';
import { andThen } from './maybe-promise';
import { type Literals, MemberCollection } from './member-collection';
import type { Input } from './values';

type Figure = number | string;
export type Position = [longitude: string, latitude: string];

/** With STORE a count; with a WITH option a list for each member, in Redis's order; and otherwise members. */
type Found<T, Args extends unknown[]> = Promise<
  [Extract<Literals<Args>, 'STORE' | 'STOREDIST'>] extends [never]
    ? [Extract<Literals<Args>, 'WITHCOORD' | 'WITHDIST' | 'WITHHASH'>] extends [never]
      ? T[]
      : [member: T, ...details: (string | number | Position)[]][]
    : number
>;

function isAmong(arg: unknown, ...words: string[]): boolean {
  return typeof arg === 'string' && words.includes(arg.toUpperCase());
}

/** The members for GEOPOS or GEOHASH. Unlike other commands, these may be given none at all. */
function membersIn(method: string, given: readonly unknown[]): readonly unknown[] {
  return given.length === 0 ? given : listFrom(method, given);
}

/** The index of the member that follows FROMMEMBER in the options of a search, or -1. */
function centreAmong(options: unknown[]): number {
  const at = options.findIndex((option) => isAmong(option, 'FROMMEMBER'));
  return at < 0 ? at : at + 1;
}

/** The GEO commands of a sorted set. A search visits every shard. */
export abstract class GeoCollection<T> extends MemberCollection<T> {
  /** Flags, then a longitude, a latitude and a member for each. For very many, pass them all as one array. */
  async geoadd(...args: (Figure | Input<T>)[] | [readonly (Figure | Input<T>)[]]): Promise<number> {
    const given = listFrom('geoadd', args);
    const flagCount = given.findIndex((arg) => !isAmong(arg, 'NX', 'XX', 'CH'));
    if (flagCount < 0) return 0;
    if ((given.length - flagCount) % 3 !== 0) {
      throw invalidArgument('geoadd takes flags, then a longitude, a latitude and a member for each.');
    }
    const isMember = (at: number): boolean => at >= flagCount && (at - flagCount) % 3 === 2;
    const others = given.map((arg, at) => (isMember(at) ? undefined : toArgument(arg)));
    const encoding = this.codec.encodeAll(given.filter((_, at) => isMember(at)));
    const command = andThen(encoding, (members) =>
      others.map((arg, at) => arg ?? members[(at - flagCount - 2) / 3]!),
    );
    return await this.call('GEOADD', command);
  }

  async geopos(...members: Input<T>[] | [readonly Input<T>[]]): Promise<(Position | null)[]> {
    return await this.call('GEOPOS', this.codec.encodeAll(membersIn('geopos', members)));
  }

  async geohash(...members: Input<T>[] | [readonly Input<T>[]]): Promise<(string | null)[]> {
    return await this.call('GEOHASH', this.codec.encodeAll(membersIn('geohash', members)));
  }

  async geodist(one: Input<T>, other: Input<T>, unit = 'm'): Promise<string | null> {
    const unitWord = toArgument(unit);
    return await this.call(
      'GEODIST',
      andThen(this.codec.encodeAll([one, other]), (members) => [...members, unitWord]),
    );
  }

  geosearch<const Args extends (Name | Input<T>)[]>(...args: Args): Found<T, Args> {
    return this.search('GEOSEARCH', args, centreAmong(args)) as Found<T, Args>;
  }

  /** Replaces this sorted set by what a search of `source` finds. */
  geosearchstore(source: string | Buffer, ...args: (Name | Input<T>)[]): Promise<number> {
    const centreAt = centreAmong(args);
    return this.search(
      'GEOSEARCHSTORE',
      [source, ...args],
      centreAt < 0 ? centreAt : centreAt + 1,
    ) as Promise<number>;
  }

  georadius<const Args extends Name[]>(longitude: Figure, latitude: Figure, ...args: Args): Found<T, Args> {
    return this.search('GEORADIUS', [longitude, latitude, ...args], -1) as Found<T, Args>;
  }

  georadius_ro<const Args extends Name[]>(
    longitude: Figure,
    latitude: Figure,
    ...args: Args
  ): Found<T, Args> {
    return this.search('GEORADIUS_RO', [longitude, latitude, ...args], -1) as Found<T, Args>;
  }

  georadiusbymember<const Args extends Name[]>(member: Input<T>, ...args: Args): Found<T, Args> {
    return this.search('GEORADIUSBYMEMBER', [member, ...args], 0) as Found<T, Args>;
  }

  georadiusbymember_ro<const Args extends Name[]>(member: Input<T>, ...args: Args): Found<T, Args> {
    return this.search('GEORADIUSBYMEMBER_RO', [member, ...args], 0) as Found<T, Args>;
  }

  /**
   * Runs a search and decodes the members that it finds. `memberAt` is the index in `given` of a member that the codec
   * has to encode, or -1.
   */
  private async search(name: Keyword, given: unknown[], memberAt: number): Promise<unknown> {
    const hasMember = memberAt >= 0 && memberAt < given.length;
    const args = this.argumentsAcross(name, hasMember ? given.with(memberAt, '') : given, 0);
    const whole = hasMember
      ? andThen(this.codec.encode(given[memberAt]), (member) => args.with(memberAt + 1, member))
      : args;
    const request = whole instanceof Promise ? this.callOn(name, args, whole) : this.callOn(name, whole);
    const reply = await request;
    if (!Array.isArray(reply)) return reply;
    const hits = reply.map((hit): Reply[] => (Array.isArray(hit) ? hit : [hit]));
    const members = await this.codec.decodeAll(hits.map(([member]) => member as Bytes));
    return hits.map((hit, at) => (hit.length > 1 ? [members[at], ...hit.slice(1)] : members[at]));
  }
}
