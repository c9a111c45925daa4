import type { Collection } from '../collections/collection';
import { valuesOf } from '../collections/fields';
import type { Whereabouts } from '../collections/layout-cache';
import { flatElements, type Placement } from '../collections/placement';
import { bytesOf, makeRoom, type ReadLimit, SMALL_KEY } from '../collections/read-all';
import { randomFields } from '../collections/sample';
import { libraryCursors, scanPage } from '../collections/scan';
import type { CollectionType } from '../protocol/collection-types';
import { MAX_REPEATS } from '../protocol/together/whole-commands';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { type ScanReply, START } from '../redis/cursor-walk';
import type { Reply, Shape } from '../redis/replies';
import { serverAt } from '../redis/server-identity';
import {
  type Call,
  type Caller,
  checkSize,
  collectionAt,
  type Command,
  nativeOnPlain,
  type Translation,
} from './command';
import { nativeIfSmall } from './native-if-small';
import { integerIn, isWord, refuse, syntaxError } from './parsing';

// Commands on a key as a whole that hashes, sets and sorted sets have in common: length, reading all, scans,
// random elements and pops.

/** The COUNT of a scan that gives none, as in Redis. */
const REDIS_SCAN_COUNT = 10;

/** HLEN, SCARD and ZCARD. */
export function lengthCommand(type: CollectionType): Command {
  return {
    arity: 2,
    effect: 'read',
    prepare(args, caller, name) {
      const key = collectionAt(caller, args[0]!, type);
      return { shape: 'integer', direct: nativeOnPlain(key, name, args), run: () => key.length() };
    },
  };
}

export type WholeRead = (collection: Collection, limit: ReadLimit) => Promise<Bytes[]>;

/** A command that returns all of a key, such as HGETALL. */
export function wholeRead(
  type: CollectionType,
  shape: Shape,
  read: WholeRead,
  readPlain: WholeRead,
): Command {
  return {
    arity: 2,
    effect: 'read',
    prepare(args, caller) {
      const key = collectionAt(caller, args[0]!, type);
      return { shape, run: () => read(key, caller.limit), whilePlain: () => readPlain(key, caller.limit) };
    },
  };
}

interface ScanOptions {
  match?: Bytes;
  onlyFields?: boolean;
  count: number;
}

function scanOptionsIn(words: Bytes[], { onlyFields }: CollectionType): ScanOptions {
  const options: ScanOptions = { count: REDIS_SCAN_COUNT };
  for (let at = 0; at < words.length; at++) {
    if (onlyFields && isWord(words[at], onlyFields)) {
      options.onlyFields = true;
    } else if (isWord(words[at], 'MATCH')) {
      at++;
      options.match = words[at] ?? syntaxError();
    } else if (isWord(words[at], 'COUNT')) {
      at++;
      options.count = integerIn(words[at] ?? syntaxError());
      if (options.count < 1) syntaxError();
    } else {
      syntaxError();
    }
  }
  return options;
}

/**
 * Gets the server's own error for a scan's bad options. Redis reads the options only if the key exists, so each part
 * is tried in turn.
 */
async function rejectionOfScan(placement: Placement, options: Bytes[]): Promise<void> {
  for (let part = 0; part < placement.parts; part++) {
    await placement.query(part, placement.type.scan, [START, ...options]);
  }
}

/** HSCAN, SSCAN and ZSCAN. */
export function scanCommand(type: CollectionType): Command {
  return {
    arity: -3,
    effect: 'read',
    prepare([key, cursor, ...rest], caller, name) {
      if (!/^\d{1,40}$/.test(cursor!)) refuse('invalid cursor');
      const collection = collectionAt(caller, key!, type);
      const run = async (): Promise<Reply> => {
        let options: ScanOptions;
        try {
          options = scanOptionsIn(rest, type);
        } catch (error) {
          // Redis reads the options only if the key exists.
          if ((await collection.length()) === 0) return [START, []];
          // Servers differ in what they say of an option that is for another type.
          await collection.runWhole('read', (placement) => rejectionOfScan(placement, rest));
          throw error;
        }
        const [next, elements] = await scanPage(collection, cursor!, options);
        const withValues = type.scanWidth === 2 && !options.onlyFields;
        return [next, flatElements(elements, withValues)];
      };
      const translate = async (whereabouts: Whereabouts): Promise<Translation> => {
        const server = await serverAt(collection.connection, collection.name);
        const cursors = libraryCursors(collection.placementIn(whereabouts), server);
        const finish = (reply: Reply): Reply => {
          const [next, items] = reply as ScanReply;
          return [cursors.pack(next), items];
        };
        return { words: [name, key!, cursors.unpack(cursor!), ...rest], finish };
      };
      return { shape: 'page', run, translate };
    },
  };
}

/** What a call for several random elements asks for. A negative count lets elements repeat. */
interface Sample {
  readonly count: number;
  readonly withValues: boolean;
}

/** The word by which a command for random elements asks for their values too, and the shape of that reply. */
interface ValuesOption {
  readonly word: Keyword;
  readonly shape: Shape;
}

/** Reads the arguments that follow the key. */
function sampleIn([countText, word, ...extra]: Bytes[], valuesOption: ValuesOption | undefined): Sample {
  const withValues = word !== undefined;
  if (withValues && !valuesOption) syntaxError();
  const count = integerIn(countText);
  if (extra.length > 0 || (withValues && !isWord(word, valuesOption!.word))) syntaxError();
  if (withValues && Math.abs(count) >= 2 ** 62) refuse('value is out of range');
  return { count, withValues };
}

async function randomElements(
  collection: Collection,
  { count, withValues }: Sample,
  limit: ReadLimit,
): Promise<Bytes[]> {
  const mostElements = count > SMALL_KEY ? Math.min(count, await collection.length()) : Math.abs(count);
  limit(mostElements, 0);
  if (count < -MAX_REPEATS) refuse('value is out of range');
  await makeRoom(limit, mostElements, 0);
  let bytesInMemory = 0;
  const countInMemory = (batch: (Bytes | null)[]): void => {
    bytesInMemory += bytesOf(batch);
    limit.memory?.take(mostElements, bytesInMemory);
  };
  const fields = await randomFields(collection, count, countInMemory);
  if (!withValues) return fields;

  let bytes = 0;
  const values = await valuesOf(collection, fields, (batch) => {
    bytes += bytesOf(batch);
    limit(0, bytes);
    countInMemory(batch);
  });
  // A field that was removed since it was picked has no value, and is left out.
  return fields.flatMap((field, at) => (values[at] === null ? [] : [field, values[at]!]));
}

/** HRANDFIELD, SRANDMEMBER and ZRANDMEMBER. */
export function randomCommand(type: CollectionType, valuesOption?: ValuesOption): Command {
  return {
    arity: -2,
    effect: 'read',
    prepare(args, caller, name) {
      const key = collectionAt(caller, args[0]!, type);
      if (args.length === 1) {
        const pickOne = async (): Promise<Reply> => {
          const [field] = await randomFields(key, 1);
          return field ?? null;
        };
        return { shape: 'text', direct: nativeOnPlain(key, name, args), run: pickOne };
      }

      const sample = sampleIn(args.slice(1), valuesOption);
      const shape = sample.withValues ? valuesOption!.shape : 'texts';
      const inSteps = (): Promise<Reply> => randomElements(key, sample, caller.limit);
      if (Math.abs(sample.count) <= SMALL_KEY) {
        const direct = nativeOnPlain(key, name, args, (reply) => checkSize(caller, shape, reply));
        return { shape, direct, run: inSteps };
      }
      // With repeats, even a small key gives a reply as long as the count, so Redis is never left to build it.
      if (sample.count < 0) return { shape, run: inSteps };
      return nativeIfSmall(caller, { name, args, effect: 'read' }, shape, inSteps);
    },
  };
}

interface Pop {
  readonly key: Collection;
  readonly count: number;
  readonly shape: Shape;
  /** Pops from a key in any state. */
  readonly inSteps: () => Promise<Reply>;
}

/** A call of SPOP, ZPOPMIN or ZPOPMAX. A plain key gets the command itself if the count or the key is small. */
export function popCall(
  caller: Caller,
  name: Keyword,
  args: Bytes[],
  { key, count, shape, inSteps }: Pop,
): Call {
  if (count <= SMALL_KEY) return { shape, direct: nativeOnPlain(key, name, args), run: inSteps };
  return nativeIfSmall(caller, { name, args, effect: 'shrink' }, shape, inSteps);
}

/**
 * Throws if a pop would return more than the caller's limit. Call it before the pop, so that such a pop removes
 * nothing.
 */
export async function checkPopSize(collection: Collection, count: number, { limit }: Caller): Promise<void> {
  if (count <= 1) return;
  const elements = count > SMALL_KEY ? Math.min(count, await collection.length()) : 0;
  await makeRoom(limit, elements, 0);
}
