import { inServerOrder } from '../collections/collation';
import { ascending, forEachInSlices, mapInSlices, sortInSlices } from '../collections/in-slices';
import { typeOfKey } from '../collections/life';
import { LiveKey } from '../collections/live-key';
import { bytesOf } from '../collections/read-all';
import { elementsToSort, valuesByPattern } from '../collections/sort';
import { parseFloatAsRedis } from '../collections/sorted/scores';
import { storeList } from '../collections/store';
import { NOT_A_NUMBER } from '../protocol/together/sort-commands';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { keyFinder } from '../redis/command-keys';
import { optionAt, sortOptionsIn, sortPatternOf, sortPatternsIn } from '../redis/command-options';
import type { Reply } from '../redis/replies';
import type { Caller, Command, Commands } from './command';
import { type NativeForm, nativeOr } from './native-if-small';
import { refuse } from './parsing';
import { tryOut } from './trial';

// SORT in steps: the client reads the elements in pages, and sorts them. The server judges the arguments first.

interface Sort {
  by?: Bytes;
  /** Some BY has a pattern that reads no key, such as `BY nosort`. Redis then does not sort. */
  isUnsorted: boolean;
  gets: Bytes[];
  offset: number;
  /** Negative if there is no limit. */
  count: number;
  isReversed: boolean;
  isAlpha: boolean;
  destination?: Bytes;
}

const THE_ELEMENT = '#' as Bytes;

function sortIn(args: Bytes[]): Sort {
  const sort: Sort = { isUnsorted: false, gets: [], offset: 0, count: -1, isReversed: false, isAlpha: false };
  for (let at = 1; at < args.length; at++) {
    const option = optionAt(args, at);
    const operand = args[at + 1]!;
    if (option === 'ASC' || option === 'DESC') sort.isReversed = option === 'DESC';
    if (option === 'ALPHA') sort.isAlpha = true;
    if (option === 'GET') sort.gets.push(operand);
    if (option === 'STORE') sort.destination = operand;
    if (option === 'BY') {
      sort.by = operand;
      sort.isUnsorted ||= !sortPatternOf('BY', operand);
    }
    if (option === 'LIMIT') {
      sort.offset = Math.max(0, Number(operand));
      sort.count = Number(args[at + 2]);
      at += 2;
    }
    if (option === 'BY' || option === 'GET' || option === 'STORE') at++;
  }
  return sort;
}

/** Gives the value that a pattern leads to, for each element. */
type LookUp = (pattern: Bytes, elements: Bytes[]) => Promise<(Bytes | null)[]>;

/**
 * Makes the LookUp for one sort. The values that it reads count against the caller's memory, on top of `ofKey`, the
 * key's own elements.
 */
function lookingUp({ connection, limit: { memory } }: Caller, ofKey: Bytes[]): LookUp {
  let count = ofKey.length;
  let bytes = bytesOf(ofKey);
  const onValue = (value: Bytes | null): void => {
    bytes += value?.length ?? 0;
    memory?.take(count, bytes);
  };
  return async (pattern, elements) => {
    count += elements.length;
    await memory?.reserve(count, bytes);
    const reading = sortPatternOf('GET', pattern);
    if (reading) return valuesByPattern(connection, reading, elements, onValue);
    return elements.map((element) => (pattern === THE_ELEMENT ? element : null));
  };
}

/** As C's strtod reads it. A value that is missing or empty counts as 0. */
function numberIn(value: Bytes | null): number {
  const text = value?.split('\0', 1)[0] ?? '';
  const number = text === '' ? 0 : parseFloatAsRedis(text.replace(/^[ \t-\r]+/, ''), true);
  return Number.isNaN(number) ? refuse(NOT_A_NUMBER) : number;
}

/**
 * The rank of each value in an ALPHA sort. A missing value comes first. As in Redis, a result that is stored is
 * ordered by bytes, and any other by the server's collation.
 */
async function ranksOf(
  { connection, name }: LiveKey,
  values: (Bytes | null)[],
  sort: Sort,
): Promise<number[]> {
  const ranks = new Map<Bytes | null, number>();
  await forEachInSlices(values, (value) => ranks.set(value, -1));
  const distinct = [...ranks.keys()].filter((value) => value !== null);
  const isStored = sort.destination !== undefined;
  const inOrder = await (isStored
    ? sortInSlices(distinct, ascending)
    : inServerOrder(connection, name, distinct));
  await forEachInSlices(inOrder, (value, rank) => ranks.set(value, rank));
  return mapInSlices(values, (value) => ranks.get(value)!);
}

async function sorted(key: LiveKey, elements: Bytes[], sort: Sort, lookUp: LookUp): Promise<Bytes[]> {
  const values = await lookUp(sort.by ?? THE_ELEMENT, elements);
  const weights = await (sort.isAlpha ? ranksOf(key, values, sort) : mapInSlices(values, numberIn));
  const breakTie = (a: number, b: number): number => (sort.isAlpha ? 0 : ascending(elements[a], elements[b]));
  const sign = sort.isReversed ? -1 : 1;
  const places = await sortInSlices(
    [...elements.keys()],
    (a, b) => sign * (ascending(weights[a], weights[b]) || breakTie(a, b)),
  );
  return places.map((place) => elements[place]!);
}

/**
 * Puts the elements in the order of the reply. Even with `BY nosort`, Redis sorts a set's members as texts if they
 * are to be stored, since a set has no order of its own.
 */
function inOrder(
  key: LiveKey,
  type: string,
  elements: Bytes[],
  sort: Sort,
  lookUp: LookUp,
): Bytes[] | Promise<Bytes[]> {
  if (!sort.isUnsorted) return sorted(key, elements, sort, lookUp);
  if (type === 'set' && sort.destination !== undefined) {
    return sorted(key, elements, { ...sort, by: undefined, isAlpha: true }, lookUp);
  }
  return sort.isReversed ? elements.reverse() : elements;
}

async function sortInSteps(caller: Caller, name: Keyword, args: Bytes[]): Promise<Reply> {
  const { connection, limit } = caller;
  const destinations = sortOptionsIn(args).flatMap((option) =>
    option.name === 'STORE' ? [option.at + 1] : [],
  );
  await tryOut(caller, name, args, [0, ...destinations]);
  const sort = sortIn(args);
  const key = new LiveKey(connection, args[0]!, caller.onlyType);
  const type = await typeOfKey(key);
  const elements = await elementsToSort(key, type, limit);
  const lookUp = lookingUp(caller, elements);
  const all = await inOrder(key, type, elements, sort, lookUp);
  const chosen = all.slice(sort.offset, sort.count < 0 ? undefined : sort.offset + sort.count);

  const columns: (Bytes | null)[][] = [];
  for (const pattern of sort.gets.length > 0 ? sort.gets : [THE_ELEMENT]) {
    columns.push(await lookUp(pattern, chosen));
  }
  const results: (Bytes | null)[] = [];
  await forEachInSlices(chosen, (_, at) => {
    for (const column of columns) results.push(column[at] as Bytes | null);
  });
  if (sort.destination === undefined) {
    limit(results.length, bytesOf(results));
    return results;
  }
  await storeList(
    connection,
    sort.destination,
    results.map((result) => result ?? NO_BYTES),
  );
  return results.length;
}

function sortCommand(effect: 'read' | 'grow'): Command {
  const findKeys = keyFinder('sort')!;
  const keys = (args: readonly Bytes[]): number[] => [...findKeys(args)];
  return {
    arity: -2,
    effect,
    keys,
    prepare(args, caller, name) {
      const names = keys(args).map((at) => args[at]!);
      const shape = names.length > 1 ? 'integer' : 'texts';
      const run = (): Promise<Reply> => sortInSteps(caller, name, args);
      // A native SORT will not do in two cases. It would take a sharded hash behind a pattern for a missing one, and
      // it would not refuse a key of another type for a typed wrapper.
      if (sortPatternsIn(args).length > 0 || caller.onlyType) return { shape, run };
      const form: NativeForm = { name, args, keys: names, effect, costsLike: 'union' };
      return nativeOr(caller, form, shape, run);
    },
  };
}

export const SORT_COMMANDS: Commands = { SORT: sortCommand('grow'), SORT_RO: sortCommand('read') };
