import type { Collection } from '../collections/collection';
import {
  byDistance,
  centreAt,
  findHits,
  type Hit,
  positionsOf,
  type Search,
} from '../collections/sorted/geo';
import { store } from '../collections/store';
import { SORTED_SET } from '../protocol/collection-types';
import { sum } from '../quantities';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { keyFinder } from '../redis/command-keys';
import type { Reply } from '../redis/replies';
import { type Caller, collectionAt, type Command, type Commands } from './command';
import { type NativeForm, nativeOr } from './native-if-small';
import { tryOut } from './trial';

// GEOSEARCH and its older relatives. The server judges their arguments, so nothing here has to.

/** How many words follow each option. */
const OPERANDS = new Map([
  ['FROMMEMBER', 1],
  ['FROMLONLAT', 2],
  ['BYRADIUS', 2],
  ['BYBOX', 3],
  ['COUNT', 1],
]);

/**
 * A search's options, each with the words that follow it. Of two that conflict, such as ASC and DESC, the later is
 * kept.
 */
type Options = Map<string, Bytes[]>;

/** What a command's name settles. */
interface Form {
  readonly arity: number;
  /** The options of GEOSEARCH that the command gives by position, in the arguments just after the source key. */
  readonly fixed: readonly string[];
  readonly sourceAt?: 1;
  readonly mayStore?: true;
}

const BY_POSITION = ['FROMLONLAT', 'BYRADIUS'];
const BY_MEMBER = ['FROMMEMBER', 'BYRADIUS'];

const RIVALS: Partial<Record<string, string>> = {
  ASC: 'DESC',
  DESC: 'ASC',
  STORE: 'STOREDIST',
  STOREDIST: 'STORE',
};

function optionsIn(args: Bytes[], { fixed, sourceAt }: Form): Options {
  const words = args.slice((sourceAt ?? 0) + 1);
  const options: Options = new Map(fixed.map((option) => [option, words.splice(0, OPERANDS.get(option))]));
  for (let at = 0; at < words.length;) {
    const option = words[at]!.toUpperCase();
    const namesDestination = option.startsWith('STORE') && !sourceAt;
    const count =
      option === 'BYPOLYGON'
        ? 1 + 2 * Number(words[at + 1])
        : (OPERANDS.get(option) ?? Number(namesDestination));
    options.delete(RIVALS[option] ?? option);
    options.set(option, words.slice(at + 1, at + 1 + count));
    // The count of a polygon's corners may be anything, until the server has judged it.
    at += 1 + (count > 0 ? Math.floor(count) : 0);
  }
  return options;
}

function searchIn(options: Options, centre: Bytes[] | undefined): Search {
  const shape = (['BYRADIUS', 'BYBOX', 'BYPOLYGON'] as const).find((option) => options.has(option))!;
  const count = options.has('COUNT') ? Math.min(Number(options.get('COUNT')), 2 ** 32) : undefined;
  const isAny = options.has('ANY');
  const given = (['ASC', 'DESC'] as const).find((option) => options.has(option));
  const order = given ?? (count === undefined || isAny ? undefined : 'ASC');
  return {
    area: [...(centre ? ['FROMLONLAT' as const, ...centre] : []), shape, ...options.get(shape)!],
    order,
    count,
    isAny,
  };
}

function replyOf(hits: Hit[], options: Options): Reply[] {
  return hits.map(({ member, distance, score, position }) => {
    const item: Reply[] = [member];
    if (options.has('WITHDIST')) item.push(distance);
    if (options.has('WITHHASH')) item.push(score);
    if (options.has('WITHCOORD')) item.push(position);
    return item.length > 1 ? item : member;
  });
}

function storeHits(destination: Collection, hits: Hit[], byDistanceIn: Search | undefined): Promise<number> {
  return store(destination, async (add) => {
    if (!byDistanceIn) return add(hits.map(({ member, score }) => [member, String(score) as Bytes]));
    for await (const batch of byDistance(destination, byDistanceIn, hits)) await add(batch);
  });
}

async function searchInSteps(
  caller: Caller,
  name: Keyword,
  args: Bytes[],
  form: Form,
  keyPlaces: number[],
): Promise<Reply> {
  const sourceAt = form.sourceAt ?? 0;
  const set = collectionAt(caller, args[sourceAt]!, SORTED_SET);
  const options = optionsIn(args, form);
  // The checks come in Redis's order. Redis looks at a member and its radius only if the key exists.
  const [member] = options.get('FROMMEMBER') ?? [];
  const [firstOption] = options.keys();
  if (member !== undefined && firstOption !== 'FROMMEMBER') await tryOut(caller, name, args, keyPlaces);
  const centre = member === undefined ? options.get('FROMLONLAT') : await centreAt(set, member);
  if (member === undefined) await positionsOf(set, [NO_BYTES]);
  if (centre && form.fixed === BY_MEMBER) {
    await tryOut(caller, 'GEOSEARCH', [set.name, ...(searchIn(options, centre).area as Bytes[])]);
  }
  await tryOut(caller, name, args, keyPlaces);
  const search = searchIn(options, centre);
  const hits = member !== undefined && !centre ? [] : await findHits(set, search, caller.limit.memory);

  const destinationAt = keyPlaces.find((place) => place !== sourceAt);
  if (destinationAt === undefined) {
    caller.limit(hits.length, sum(hits.map(({ member }) => member.length)));
    return replyOf(hits, options);
  }
  const destination = collectionAt(caller, args[destinationAt]!, SORTED_SET);
  return storeHits(destination, hits, options.has('STOREDIST') ? search : undefined);
}

function searchCommand(name: Keyword, form: Form): Command {
  const findKeys = keyFinder(name.toLowerCase())!;
  const stores = form.mayStore || form.sourceAt;
  const keys = (args: readonly Bytes[]): number[] => [...findKeys(args)];
  return {
    arity: form.arity,
    effect: stores ? 'grow' : 'read',
    keys: stores ? keys : undefined,
    prepare(args, caller) {
      const keyPlaces = stores ? keys(args) : [0];
      const inSteps = (): Promise<Reply> => searchInSteps(caller, name, args, form, keyPlaces);
      const isStored = keyPlaces.length > 1;
      const destinationFirst = form.sourceAt ? keyPlaces : keyPlaces.toReversed();
      const native: NativeForm = {
        name,
        args,
        keys: destinationFirst.map((place) => args[place]!),
        effect: stores ? 'grow' : 'read',
        destination: isStored ? { index: 0, type: SORTED_SET } : undefined,
        costsLike: isStored ? 'union' : undefined,
      };
      return nativeOr(caller, native, isStored ? 'integer' : 'hits', inSteps);
    },
  };
}

const FORMS: Record<Keyword, Form> = {
  GEORADIUS: { arity: -6, fixed: BY_POSITION, mayStore: true },
  GEORADIUSBYMEMBER: { arity: -5, fixed: BY_MEMBER, mayStore: true },
  GEORADIUSBYMEMBER_RO: { arity: -5, fixed: BY_MEMBER },
  GEORADIUS_RO: { arity: -6, fixed: BY_POSITION },
  GEOSEARCH: { arity: -7, fixed: [] },
  GEOSEARCHSTORE: { arity: -8, fixed: [], sourceAt: 1 },
};

export const SEARCH_COMMANDS: Commands = Object.fromEntries(
  Object.entries(FORMS).map(([name, form]) => [name, searchCommand(name as Keyword, form)]),
);
